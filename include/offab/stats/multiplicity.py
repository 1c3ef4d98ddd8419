"""Corrections for testing many hypotheses, and for selecting the best of many estimates."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np
from scipy import stats


def apply_benjamini_hochberg(p_values: np.ndarray, false_discovery_rate: float) -> np.ndarray:
    """Return a mask of the rejected hypotheses. Valid for positively dependent tests too.

    A NaN p-value counts as 1.
    """
    adjusted = stats.false_discovery_control(np.nan_to_num(p_values, nan=1.0), method="bh")
    return np.atleast_1d(adjusted) <= false_discovery_rate


def adjust_holm[Key](p_values: Mapping[Key, float]) -> dict[Key, float]:
    """Return Holm's adjusted p-values, which are valid under any dependence between the tests."""
    keys = sorted(p_values, key=p_values.__getitem__)
    scaled = (min(1.0, p_values[key] * (len(keys) - rank)) for rank, key in enumerate(keys))
    return dict(zip(keys, accumulate(scaled, max), strict=True))


def compute_posterior_means(gains: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return `gains` shrunk towards 0 by empirical Bayes, which removes the winner's curse.

    Each true gain has the prior N(0, (tau * scale)**2), and tau is integrated out on a grid. The
    scale is the gain's standard error, up to the root mean square of `errors`. An unusually small
    error indicates a candidate close to the baseline, so its small gain isn't evidence that tau is
    small.
    """
    if not errors.any():
        return gains
    errors = np.maximum(errors, 1e-9 * errors.max())
    scales = np.minimum(errors, np.sqrt(np.mean(errors**2)))
    max_standardized_gain = max(float(np.abs(gains / scales).max()), 1)
    tau = np.geomspace(1e-3, 3, 120)[:, None] * max_standardized_gain
    prior_variance = (tau * scales) ** 2
    variance = prior_variance + errors**2
    deviance = (gains**2 / variance + np.log(variance)).sum(axis=1, keepdims=True)
    # The prior on tau is flat, so a point of the geometric grid has a mass proportional to tau.
    log_posterior = np.log(tau) - deviance / 2
    posterior = np.exp(log_posterior - log_posterior.max())
    return gains * (posterior * prior_variance / variance).sum(axis=0) / posterior.sum()
