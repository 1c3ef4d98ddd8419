"""Applies the calibration on online results to the best estimate of the goal."""

import math
from dataclasses import replace

from offab.estimation.bias_bounds import CALIBRATED_BOUNDS
from offab.estimation.evidence import CandidateEvidence, MetricEvidence
from offab.results import OnlineCalibration, UncalibratedEstimate
from offab.stats.intervals import UpliftEstimate


def calibrate_evidence(
    evidence: CandidateEvidence, calibration: OnlineCalibration | None
) -> CandidateEvidence:
    """Return `evidence` with its goal calibrated, and with the estimate from before that."""
    if not evidence.has_estimate or not (best := evidence.goal.estimate.best).has_interval:
        return evidence
    assumed_error = _compute_assumed_error(best)
    uncalibrated = UncalibratedEstimate(
        uplift=best.value,
        assumed_error=assumed_error,
        other_error=math.sqrt(max(best.total_error**2 - assumed_error**2, 0)),
    )
    evidence = replace(evidence, uncalibrated=uncalibrated)
    if calibration is None:
        return evidence
    goal, ranking_goal = evidence.goal, evidence.ranking_goal
    return replace(
        evidence,
        metrics=evidence.metrics | {goal.name: _calibrate_metric(goal, calibration)},
        ranking_goal=ranking_goal and _calibrate_metric(ranking_goal, calibration),
    )


def _compute_assumed_error(estimate: UpliftEstimate) -> float:
    """Return the standard deviation of the bounds in CALIBRATED_BOUNDS alone."""
    bounds = tuple(bound for bound in estimate.bounds if bound.name in CALIBRATED_BOUNDS)
    return UpliftEstimate(0, 0, math.inf, bounds).total_error


def _calibrate_metric(goal: MetricEvidence, calibration: OnlineCalibration) -> MetricEvidence:
    """The proof is unchanged, since it rests on none of the calibrated assumptions."""
    best = goal.estimate.best
    calibrated = replace(
        best,
        value=best.value + calibration.shift * _compute_assumed_error(best),
        bounds=tuple(
            bound.scale(calibration.scale) if bound.name in CALIBRATED_BOUNDS else bound
            for bound in best.bounds
        ),
    )
    return replace(goal, estimate=replace(goal.estimate, best=calibrated))
