"""Learns the sign and the size of the assumed error from online results (docs/method.md)."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from offab.results import CalibrationTest, OnlineCalibration
from offab.stats.constants import (
    CALIBRATION_NOISE_FLOOR,
    CALIBRATION_PRIOR_TESTS,
    MAX_CALIBRATION_ERROR,
    SHARED_ERROR_SHARE,
)

_SQUARED_SCALES = np.geomspace(1e-3, 1e7, 201)  # the grid of k**2


def fit_calibration(tests: Sequence[CalibrationTest]) -> OnlineCalibration:
    """Return the mean and deviation of a new candidate's error, in units of its assumed error.

    Test i's online uplift less its offline one is d_i (b + u_i) + noise_i, where d_i is its assumed
    error. The shared part b and the candidate's own part u_i are normal. Their variances sum to an
    unknown k**2, whose prior is a scaled inverse chi-squared with a mean of 1. So with no tests
    the result is (0, 1).
    """
    errors, assumed, noise = (
        np.array(
            [
                (test.online_uplift - test.offline_uplift, test.assumed_error, test.noise)
                for test in tests
            ]
        )
        .reshape(-1, 3)
        .T
    )
    noise = np.sqrt(np.maximum(noise**2, CALIBRATION_NOISE_FLOOR**2 - assumed**2))
    max_errors = MAX_CALIBRATION_ERROR * np.hypot(assumed, noise)
    errors, total = errors.clip(-max_errors, max_errors), _SQUARED_SCALES
    shared, own = total * SHARED_ERROR_SHARE, total * (1 - SHARED_ERROR_SHARE)
    variances = np.outer(own, assumed**2) + noise**2  # (grid, tests), given b
    # The posterior of b for each k, and the likelihood of each k with b integrated out.
    precision = 1 / shared + (assumed**2 / variances).sum(axis=1)
    mean = (assumed * errors / variances).sum(axis=1) / precision
    deviance = (errors**2 / variances + np.log(variances)).sum(axis=1)
    deviance += np.log(shared * precision) - precision * mean**2
    deviance += CALIBRATION_PRIOR_TESTS * np.log(total) + (CALIBRATION_PRIOR_TESTS - 2) / total
    weights = special.softmax(-deviance / 2)
    shift = float(weights @ mean)
    variance = weights @ (own + 1 / precision + (mean - shift) ** 2)
    return OnlineCalibration(tests=list(tests), shift=shift, scale=math.sqrt(variance))
