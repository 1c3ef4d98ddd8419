"""The estimates that a run reports beside its verdicts."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from offab.accumulation.slices import estimate_slice_uplift
from offab.accumulation.statistics import (
    COUNT,
    DENOMINATOR,
    GAINS,
    LOGGED,
    RESPONDED,
    CandidateStatistics,
)
from offab.estimation.any_response import AnyResponseCurve
from offab.estimation.bias_bounds import compute_shared_draws_bound
from offab.estimation.estimators import ESTIMATORS, Formula
from offab.estimation.evidence import CandidateEvidence, MetricEvidence
from offab.estimation.inputs import EstimationInputs
from offab.estimation.metric import compute_baseline_value, compute_coverage
from offab.results import CapPoint, Diagnostics, Estimate, Slice, WeightBin
from offab.stats.clustered import ClusteredSums, Term
from offab.stats.intervals import BiasBound, UpliftEstimate
from offab.stats.linearized import LinearizedValue
from offab.stats.weight_histogram import WEIGHT_BIN_EDGES


def compute_metric_levels(inputs: EstimationInputs) -> tuple[dict[str, float], dict[str, float]]:
    """Return each metric's value on the log, and under the baseline, unless it is undefined."""
    logging, logged_levels, baseline_levels = inputs.statistics.logging, {}, {}
    for name, sums in logging.sums.items():
        if inputs.metrics[name].coverage:
            logged_levels[name] = compute_coverage(logging.slate_metrics[name])
            baseline_levels[name] = compute_coverage(logging.baseline_slate_metrics[name])
            continue
        with suppress(ZeroDivisionError):
            logged_levels[name] = (sums.compute_mean(LOGGED) / sums.compute_mean(COUNT)).value
            baseline_levels[name] = compute_baseline_value(sums).value
    return logged_levels, baseline_levels


def iter_estimates(inputs: EstimationInputs, candidate: CandidateEvidence) -> Iterator[Estimate]:
    """Yield, for each metric, every standard estimator that applies and then the gate's."""
    for metric, evidence in candidate.metrics.items():
        yield from _iter_standard_estimates(inputs, candidate.name, evidence)
        estimate = evidence.estimate
        yield Estimate(
            candidate=candidate.name,
            metric=metric,
            estimator=estimate.estimator,
            value=estimate.baseline + estimate.best.value,
            **dict(estimate.best.as_uplift()),
        )


def _iter_standard_estimates(
    inputs: EstimationInputs, name: str, evidence: MetricEvidence
) -> Iterator[Estimate]:
    """Their intervals cover sampling noise, and not the bounds of the gate's estimate."""
    if not (responses := inputs.metric_responses[evidence.name]):
        return
    candidate = inputs.statistics.candidates[name]
    sums = candidate.sums[evidence.name]
    can_replay = inputs.statistics.logging.is_uniform and not candidate.is_random
    # Synthetic propensities give no valid interval, and a user count of 0 suppresses it.
    user_count = 0 if inputs.has_synthetic_propensities else sums.user_count
    draws_bound = _compute_draws_bound(inputs, candidate, evidence)
    for estimator, build_formula in ESTIMATORS.items():
        formula = build_formula(inputs.estimator_options)
        is_computable = all(formula.is_computable(sums, response) for response in responses)
        if not is_computable or (estimator == "replay" and not can_replay):
            continue
        fields = {}
        if value := _compute_metric_value(formula, sums, responses):
            level = compute_baseline_value(sums)
            if evidence.metric.any and evidence.estimate.estimator != "is_lists":
                uplift = _estimate_any_uplift(value, sums, user_count, draws_bound)
            else:
                uplift = UpliftEstimate.from_linearized(value - level, user_count, draws_bound)
            fields = {"value": level.value + uplift.value, **dict(uplift.as_uplift())}
        yield Estimate(candidate=name, metric=evidence.name, estimator=estimator, **fields)


def _compute_metric_value(
    formula: Formula, sums: ClusteredSums, responses: Sequence[str]
) -> LinearizedValue | None:
    """Return the ratio of the candidate's means by `formula`; None if it is undefined."""
    numerator = formula(sums, responses[0])
    denominator = formula(sums, responses[1]) if responses[1:] else sums.compute_mean(COUNT)
    if not (numerator and denominator and denominator.value):
        return None
    value = numerator / denominator
    return value if math.isfinite(value.value) else None


def _estimate_any_uplift(
    responses_per_request: LinearizedValue,
    sums: ClusteredSums,
    user_count: float,
    draws_bound: BiasBound,
) -> UpliftEstimate:
    """Convert a standard estimator's value, which counts every response, to an `any` uplift."""
    baseline = sums.compute_mean(RESPONDED) / sums.compute_mean(DENOMINATOR)
    change = UpliftEstimate.from_linearized(
        responses_per_request - baseline, user_count, draws_bound
    )
    return AnyResponseCurve.from_sums(sums).convert_estimate(change)


def _compute_draws_bound(
    inputs: EstimationInputs, candidate: CandidateStatistics, evidence: MetricEvidence
) -> BiasBound:
    response, cap = inputs.metric_responses[evidence.name][0], inputs.estimator_options.cap
    variance = inputs.compute_monte_carlo_variance(candidate, response, cap)
    return compute_shared_draws_bound(variance, evidence.estimate.baseline)


def build_diagnostics(inputs: EstimationInputs, evidence: CandidateEvidence) -> Diagnostics | None:
    """Return the weights' distribution, and the uplift on the goal by cap and by slice.

    Returns None if the candidate has no estimate, or if the goal is a slate metric.
    """
    response = inputs.goal_response
    if not evidence.has_estimate or response is None:
        return None
    candidate, estimate = inputs.statistics.candidates[evidence.name], evidence.goal.estimate
    sums, statistics = candidate.sums[inputs.goal], candidate.responses[response]
    histogram = statistics.weight_histogram
    draws_bound = _compute_draws_bound(inputs, candidate, evidence.goal)
    uplift_by_cap = {
        cap: UpliftEstimate.from_linearized(
            sums.compute_mean(Term(column, response=response)), sums.user_count, draws_bound
        )
        for cap, column in zip(statistics.caps, GAINS, strict=True)
        if candidate.slices
    }
    return Diagnostics(
        candidate=evidence.name,
        rows=histogram.row_count,
        effective_sample_size=histogram.compute_effective_sample_size(math.inf),
        mean_weight=histogram.compute_mean(math.inf),
        max_weight=histogram.max_weight,
        cap=statistics.caps[estimate.cap_index],
        model_share=estimate.model_share,
        weights=[
            WeightBin(upper=edge, rows=int(row_count))
            for edge, row_count in zip((*WEIGHT_BIN_EDGES, None), histogram.bins[:, 0], strict=True)
        ],
        by_cap=[
            CapPoint(cap=cap, **dict(uplift.as_uplift())) for cap, uplift in uplift_by_cap.items()
        ],
        slices=list(_iter_slices(inputs, candidate, draws_bound)),
    )


def _iter_slices(
    inputs: EstimationInputs, candidate: CandidateStatistics, draws_bound: BiasBound
) -> Iterator[Slice]:
    for dimension, sums_by_label in candidate.slices.items():
        for label, slice_sums in zip(inputs.slice_labels[dimension], sums_by_label, strict=True):
            if row_count := slice_sums[1]:
                yield Slice(
                    dimension=dimension,
                    label=label or "(empty)",
                    rows=round(row_count),
                    **dict(estimate_slice_uplift(slice_sums, draws_bound).as_uplift()),
                )
