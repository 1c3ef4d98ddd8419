"""Builds each candidate's `CandidateEvidence` from the merged statistics."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from offab.accumulation.statistics import GAINS, CandidateStatistics
from offab.estimation import reasons
from offab.estimation.batch import build_paired_estimators, estimate_model_errors
from offab.estimation.diagnostics import overlap
from offab.estimation.diagnostics.assessment import LogAssessment, check_candidate_weights
from offab.estimation.evidence import CandidateEvidence, MetricEvidence
from offab.estimation.inputs import EstimationInputs
from offab.estimation.metric import estimate_response_metric, estimate_slate_metric
from offab.results import Reason

_MIN_REPORTED_EMPTY_SHARE = 0.001


def build_evidence(inputs: EstimationInputs, assessment: LogAssessment) -> list[CandidateEvidence]:
    """Return the evidence on every candidate of the batch, in the batch's order."""
    model_errors = estimate_model_errors(inputs, assessment)
    batch = [
        _build_candidate_evidence(inputs, assessment, name, model_errors)
        for name in inputs.candidates
    ]
    covariances = _compute_gain_covariances(inputs, batch)
    return [
        replace(evidence, gain_covariances=covariances.get(evidence.name, {})) for evidence in batch
    ]


def _build_candidate_evidence(
    inputs: EstimationInputs,
    assessment: LogAssessment,
    name: str,
    model_errors: Mapping[str, float],
) -> CandidateEvidence:
    info = inputs.candidates[name]
    evidence = CandidateEvidence(name, info.version, variant=info.variant)
    if info.input_error is not None:
        invalid_input = Reason(code="invalid_input", message=info.input_error)
        return replace(evidence, failed_checks=[invalid_input])
    if not inputs.is_evaluated(name):
        return replace(evidence, failed_checks=[reasons.TRAINED_ON_WINDOW])

    candidate, logging = inputs.statistics.candidates[name], inputs.statistics.logging
    sums = candidate.sums[inputs.goal]
    metrics, failed_metric_checks = _estimate_metrics(inputs, assessment, candidate, model_errors)
    checks = [
        assessment.mismatch,
        reasons.LEAKS_RESPONSES if info.is_leaking else None,
        overlap.check_user_count(sums, *logging.get_largest_user_share(inputs.goal)),
        *failed_metric_checks,
        check_candidate_weights(inputs, candidate, assessment.users_per_draw),
    ]
    window_days = len(inputs.slice_labels.get("day", ()))
    return replace(
        evidence,
        metrics=metrics,
        ranking_goal=_estimate_ranking_goal(inputs, assessment, candidate, metrics, model_errors),
        failed_checks=list(filter(None, checks)),
        log_assumptions=list(filter(None, [assessment.no_randomness])),
        assumptions=[reasons.TRAINING_UNDECLARED] if info.can_leak else [],
        notes=list(_iter_notes(candidate, sums.row_count)),
        day_count=window_days * sums.row_count / logging.sums[inputs.goal].row_count or None,
    )


def _estimate_metrics(
    inputs: EstimationInputs,
    assessment: LogAssessment,
    candidate: CandidateStatistics,
    model_errors: Mapping[str, float],
) -> tuple[dict[str, MetricEvidence], list[Reason]]:
    """Return the evidence on each metric that is defined on this log, and the failed checks."""
    metrics, failed_checks = {}, []
    for name, metric in inputs.metrics.items():
        estimators = build_paired_estimators(
            inputs, assessment, candidate, name, model_errors[name]
        )
        try:
            if estimators:
                estimate = estimate_response_metric(metric, estimators)
            else:
                estimate = estimate_slate_metric(
                    candidate.sums[name],
                    candidate.slate_metrics[name],
                    candidate.baseline_slate_metrics[name],
                )
        except ZeroDivisionError:
            if metric.role != "watch":
                failed_checks.append(reasons.explain_zero_denominator(name))
            continue
        has_few_responses = any(map(overlap.has_few_responses, estimators))
        metrics[name] = MetricEvidence(name, metric, estimate, has_few_responses)
        if name == inputs.goal:
            for estimator in estimators:
                failed_checks += overlap.run_overlap_checks(estimator, estimate.cap_index)
    return metrics, failed_checks


def _estimate_ranking_goal(
    inputs: EstimationInputs,
    assessment: LogAssessment,
    candidate: CandidateStatistics,
    metrics: Mapping[str, MetricEvidence],
    model_errors: Mapping[str, float],
) -> MetricEvidence | None:
    """Return the evidence on the goal against the candidate's reference, if it has one."""
    statistics, goal = candidate.against_reference, metrics.get(inputs.goal)
    if not (statistics and goal):
        return None
    statistics = replace(statistics, monte_carlo_noise=candidate.monte_carlo_noise)
    estimators = build_paired_estimators(
        inputs, assessment, statistics, goal.name, model_errors[goal.name]
    )
    return replace(goal, estimate=estimate_response_metric(goal.metric, estimators))


def _compute_gain_covariances(
    inputs: EstimationInputs, batch: list[CandidateEvidence]
) -> dict[str, dict[str, float]]:
    """Return the covariance matrix of the per-user gains on the goal, keyed by candidate names.

    Index 0 of `gain_totals` and `gain_products` is the row count. Each candidate's gain at each cap
    follows, in the batch's order.
    """
    index_by_name = {
        evidence.name: 1 + len(GAINS) * batch_index + evidence.goal.estimate.cap_index
        for batch_index, evidence in enumerate(batch)
        if evidence.has_estimate
    }
    products, totals = inputs.statistics.gain_products, inputs.statistics.gain_totals
    indices = np.array(list(index_by_name.values()), int)
    means = totals[indices] / totals[0]
    cross_terms = np.outer(products[0, indices], means)
    matrix = products[np.ix_(indices, indices)] - cross_terms - cross_terms.T
    matrix += products[0, 0] * np.outer(means, means)
    return {
        name: dict(zip(index_by_name, row, strict=True))
        for name, row in zip(index_by_name, matrix.tolist(), strict=True)
    }


def _iter_notes(candidate: CandidateStatistics, row_count: float) -> Iterator[Reason]:
    uncovered = filter(None, (response.uncovered for response in candidate.responses.values()))
    empty_share = max((mass.empty_rows for mass in uncovered), default=0) / row_count
    if empty_share >= _MIN_REPORTED_EMPTY_SHARE:
        yield reasons.explain_short_lists(empty_share)
    if fallback_share := candidate.fallback_rows / row_count:
        yield reasons.explain_fallback(fallback_share)
