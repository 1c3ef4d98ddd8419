"""Compares two candidates, allowing for the correlation of their per-user gains on the goal."""

from collections.abc import Sequence

import numpy as np

from offab.estimation.evidence import CandidateEvidence
from offab.results import Pairs
from offab.stats.constants import DUPLICATE_SIMILARITY
from offab.stats.intervals import compute_difference_margins


def are_near_duplicates(first: CandidateEvidence, second: CandidateEvidence) -> bool:
    """Return whether the two gain and lose on the same users, by nearly the same amounts."""
    covariance = _get_covariance_matrix([first, second])
    return bool(2 * covariance[0, 1] > DUPLICATE_SIMILARITY * np.trace(covariance))


def is_better_grid_variant(first: CandidateEvidence, second: CandidateEvidence) -> bool:
    """Return whether the two belong to one grid, and `first` is significantly better."""
    if not (first.variant and second.variant and first.variant.sweep == second.variant.sweep):
        return False
    difference = first.goal.gain.value - second.goal.gain.value
    return bool(difference > _compute_margins([first, second])[0, 1])


def compare_pairs(candidates: Sequence[CandidateEvidence]) -> Pairs:
    """Return the margin of error of each difference between candidates that have an interval."""
    comparable = [
        candidate
        for candidate in candidates
        if candidate.has_estimate and candidate.goal.gain.has_interval
    ]
    return Pairs(
        candidates=[candidate.name for candidate in comparable],
        uplifts=[candidate.goal.estimate.best.value for candidate in comparable],
        margins=[
            [float(f"{margin:.4g}") for margin in row[:index]]
            for index, row in enumerate(_compute_margins(comparable))
        ],
    )


def _get_covariance_matrix(candidates: Sequence[CandidateEvidence]) -> np.ndarray:
    rows = [[row.gain_covariances[column.name] for column in candidates] for row in candidates]
    return np.array(rows, float).reshape(len(candidates), len(candidates))


def _compute_margins(candidates: Sequence[CandidateEvidence]) -> np.ndarray:
    covariance = _get_covariance_matrix(candidates)
    deviations = np.sqrt(np.diag(covariance).clip(0))
    scales = np.outer(deviations, deviations)
    correlations = np.divide(covariance, scales, out=np.zeros_like(covariance), where=scales > 0)
    gains = [candidate.goal.gain for candidate in candidates]
    return compute_difference_margins(gains, correlations.clip(-1, 1))
