"""Removes day effects, so that a staggered start or a ramp-up isn't taken for a group effect."""

from dataclasses import replace

import numpy as np
from scipy.sparse.csgraph import connected_components

from offab.study.regression import Floats, Outcomes

_MAX_ITERATIONS, _TOLERANCE = 2_000, 1e-10


def adjust_for_days(totals: Outcomes, successes: Floats, trials: Floats) -> Outcomes | None:
    """Return `totals` adjusted for day effects; None unless shared days connect all the groups.

    `successes` and `trials` have shape (group_count, day_count). Each rate is modelled as a group
    factor times a day factor, and a group's trials are weighted by their days' factors. Groups with
    the same distribution over days keep their totals.
    """
    if not successes.any():
        return totals
    is_shared_day = np.count_nonzero(trials, axis=0) > 1
    successes, trials = successes[:, is_shared_day], trials[:, is_shared_day]
    expected = trials * (successes.sum(axis=0) / trials.sum(axis=0))
    overlap = (expected / expected.sum(axis=0).clip(1e-300)) @ expected.T
    if connected_components(overlap > 0, directed=False)[0] > 1:
        return None
    exposure = trials @ _fit_day_factors(successes, trials)
    exposure *= trials.sum() / exposure.sum()
    group_successes = successes.sum(axis=1)
    exposure = exposure if totals.is_count else np.maximum(exposure, group_successes)
    # The errors of groups that overlap only through others accumulate along the chain, and can
    # resemble a trend. The Fisher information, with the day factors profiled out, quantifies this.
    information = np.diag(overlap.sum(axis=1)) - overlap
    mean_precision = expected.sum() / len(overlap) ** 2  # the mean is in the matrix's null space
    precisions, eigenvectors = np.linalg.eigh(information + mean_precision)
    return replace(
        totals,
        successes=group_successes,
        trials=exposure,
        covariance_eigenpairs=(eigenvectors, 1 / precisions),
    )


def _fit_day_factors(successes: Floats, trials: Floats) -> Floats:
    """Return the maximum likelihood day factors, by iterative proportional fitting."""
    group_totals, day_totals = successes.sum(axis=1), successes.sum(axis=0)
    group_factors = np.ones(len(group_totals))
    for _ in range(_MAX_ITERATIONS):
        day_factors = day_totals / (group_factors @ trials).clip(1e-300)
        group_factors, previous_factors = group_totals / (trials @ day_factors), group_factors
        if np.abs(group_factors - previous_factors).max() < _TOLERANCE:
            break
    return day_factors
