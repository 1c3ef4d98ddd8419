"""A screening test's results as the gate's evidence on its contenders.

The test alone gives the proof. The best estimate combines it with the offline estimate, which is
independent of it, because the offline evaluation excludes the arms' rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from offab.estimation.evidence import CandidateEvidence, MetricEvidence
from offab.estimation.metric import MetricEstimate
from offab.estimation.offset_bounds import ARM_BOUND
from offab.results import Reason
from offab.results.screening import ArmProgress, ScreeningEffect, ScreeningProgress
from offab.stats.intervals import BiasBound, UpliftEstimate
from offab.stats.shrinkage import combine_with_predictions

# The other checks concern the offline weights, or training on rows that the arm itself served.
_REMAINING_CHECKS = ("production_mismatch", "few_users", "few_responses")
# The notices that the offline estimates prove nothing.
_OFFLINE_NOTICES = (
    "unknown_production",
    "deterministic_production",
    "arms_not_random",
    "arms_differ",
)
_NORMAL_DEGREES_OF_FREEDOM = 1e9

type _Batch = Mapping[str, CandidateEvidence]


def apply_screenings(
    batch: Sequence[CandidateEvidence], screenings: Sequence[ScreeningProgress]
) -> list[CandidateEvidence]:
    """Return `batch` with the results of the latest of `screenings` that tested each version."""
    offline = {evidence.name: evidence for evidence in batch}
    screened: dict[str, CandidateEvidence] = {}
    for progress in screenings:
        screened |= _apply_test(offline, progress)
    updated = offline | screened
    return [_align_covariances(evidence, updated, offline) for evidence in updated.values()]


def restrict_offline_notices(
    notices: Sequence[Reason], batch: Sequence[CandidateEvidence]
) -> list[Reason]:
    """Return `notices`, with those that deny a proof restricted to the candidates with no arm."""
    are_screened = [bool(evidence.screening) for evidence in batch if evidence.has_estimate]
    if not any(are_screened):
        return list(notices)
    prefix = "This concerns only the candidates that no screening test has measured. "
    return [
        notice.model_copy(update={"message": prefix + notice.message})
        if notice.code in _OFFLINE_NOTICES
        else notice
        for notice in notices
        if not (notice.code in _OFFLINE_NOTICES and all(are_screened))
    ]


def _apply_test(offline: _Batch, progress: ScreeningProgress) -> dict[str, CandidateEvidence]:
    """Return the evidence on the test's contenders."""
    contenders, indices = {}, {}
    for index, arm in enumerate(progress.arms):
        evidence = offline.get(arm.candidate)
        if evidence and _has_result(evidence, arm):
            contenders[arm.candidate], indices[arm.candidate] = _apply_arm(evidence, arm), index
    for metric in {effect.metric for arm in progress.arms for effect in arm.effects}:
        names = [
            name for name in contenders if _can_combine(contenders[name], offline[name], metric)
        ]
        if not names:
            continue
        rows = [indices[name] for name in names]
        measured, predicted = (
            np.array(
                [(best.value, best.total_error) for best in _list_best(source, names, metric)]
            ).T
            for source in (contenders, offline)
        )
        correlations = np.array(progress.correlations)[np.ix_(rows, rows)]
        means, covariance = combine_with_predictions(
            measured[0], measured[1], correlations, predicted[0], predicted[1]
        )
        for index, name in enumerate(names):
            evidence, error = contenders[name], float(np.sqrt(covariance[index, index]))
            best = UpliftEstimate(float(means[index]), error, _NORMAL_DEGREES_OF_FREEDOM)
            entry = evidence.metrics[metric]
            entry = replace(entry, estimate=replace(entry.estimate, best=best))
            evidence = replace(evidence, metrics=evidence.metrics | {metric: entry})
            if entry.metric.role == "goal":
                covariances = dict(zip(names, covariance[index].tolist(), strict=True))
                evidence = replace(evidence, gain_covariances=covariances)
            contenders[name] = evidence
    return contenders


def _list_best(batch: _Batch, names: Sequence[str], metric: str) -> list[UpliftEstimate]:
    return [batch[name].metrics[metric].estimate.best for name in names]


def _can_combine(screened: CandidateEvidence, offline: CandidateEvidence, metric: str) -> bool:
    entry = screened.metrics.get(metric)
    if not (entry and entry.estimate.estimator == "screening") or offline.failed_checks:
        return False
    measured, predicted = entry.estimate.best, offline.metrics[metric].estimate.best
    return not measured.bounds and 0 < measured.total_error * predicted.total_error < np.inf


def _has_result(evidence: CandidateEvidence, arm: ArmProgress) -> bool:
    """Return whether `arm` has an estimate of this version, on today's goal."""
    is_comparable = evidence.version == arm.version and evidence.has_estimate
    return is_comparable and [effect.metric for effect in arm.effects[:1]] == [evidence.goal.name]


def _apply_arm(evidence: CandidateEvidence, arm: ArmProgress) -> CandidateEvidence:
    """Return `evidence` with the arm's own estimates."""
    goal = evidence.goal
    metrics = {
        effect.metric: _convert_effect(effect, evidence.metrics[effect.metric])
        for effect in arm.effects
        if effect.metric in evidence.metrics
    }
    return replace(
        evidence,
        screening=arm,
        metrics=evidence.metrics | metrics,
        ranking_goal=_convert_effect(arm.ranking_effect, goal) if arm.ranking_effect else None,
        failed_checks=[
            check for check in evidence.failed_checks if check.code in _REMAINING_CHECKS
        ],
        log_assumptions=[],
        assumptions=[],
        uncalibrated=None,
        gain_covariances={evidence.name: 1},
    )


def _convert_effect(effect: ScreeningEffect, offline: MetricEvidence) -> MetricEvidence:
    """The best estimate has a 95% interval for a fixed horizon, and the proof the test's own."""
    assert effect.uplift_high is not None
    bounds = [BiasBound(ARM_BOUND, -effect.bias, effect.bias, is_worst_case=True)] * (
        effect.bias > 0
    )
    best = UpliftEstimate(
        effect.uplift, effect.standard_error, effect.degrees_of_freedom, tuple(bounds)
    )
    margin = effect.uplift_high - effect.uplift - effect.bias
    quantile = float(special.stdtrit(effect.degrees_of_freedom, 0.975))
    proof = replace(best, standard_error=margin / quantile)
    # The test's days aren't the window's, so an uplift keeps its relative size.
    baseline = offline.estimate.baseline
    scale = baseline / effect.baseline if baseline > 0 < effect.baseline else 1
    estimate = MetricEstimate("screening", baseline, best.scale(scale), proof.scale(scale))
    return replace(offline, estimate=estimate, has_few_responses=effect.has_few_responses)


def _align_covariances(
    evidence: CandidateEvidence, updated: _Batch, offline: _Batch
) -> CandidateEvidence:
    """Two estimates are independent unless each has a covariance with the other."""
    covariances = {
        name: evidence.gain_covariances.get(name, 0)
        if evidence.name in updated[name].gain_covariances
        else 0
        for name in offline[evidence.name].gain_covariances
    }
    return replace(evidence, gain_covariances=covariances)
