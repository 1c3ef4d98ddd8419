"""Combining unbiased estimates with a model's predictions of them (the Fay-Herriot model)."""

from itertools import product

import numpy as np

# Each scale's prior has a Cauchy tail, and no density at 0, which would make intervals too narrow.
_PRIOR_SCALE = 1.0
_SCALES = np.geomspace(0.05, 30, 20)
_SLOPE_ERROR = 0.5  # a model may understate or overstate all the differences between predictions
_INDEPENDENT_SHARE = 0.2  # mixed into the estimated correlations, which may be singular


def combine_with_predictions(
    estimates: np.ndarray,
    errors: np.ndarray,
    correlations: np.ndarray,
    predictions: np.ndarray,
    prediction_errors: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mean and covariance of the true values.

    Each true value differs from its prediction by its `prediction_errors` times a common term plus
    a term of its own. The scales of both terms are learned from the estimates, so predictions that
    the estimates contradict lose their weight. The own terms have the noise's `correlations`.
    A third term allows for the slope of the true values in the predictions.
    """
    correlations = (1 - _INDEPENDENT_SHARE) * correlations + _INDEPENDENT_SHARE * np.eye(
        len(errors)
    )
    noise, residuals = correlations * np.outer(errors, errors), estimates - predictions
    prior_scale = np.outer(prediction_errors, prediction_errors)
    slope_term = _SLOPE_ERROR * (predictions - predictions.mean())
    slope_prior = np.outer(slope_term, slope_term)
    log_weights, means, covariances = [], [], []
    for scales in map(np.array, product(_SCALES, repeat=2)):
        prior = slope_prior + prior_scale * (scales[0] ** 2 + scales[1] ** 2 * correlations)
        precision = np.linalg.inv(prior + noise)
        deviance = residuals @ precision @ residuals - np.linalg.slogdet(precision)[1]
        # A point of the geometric grid has a mass proportional to its scale.
        log_prior = np.log(scales**2 / (1 + (scales / _PRIOR_SCALE) ** 2) ** 1.5).sum()
        log_weights.append(log_prior - deviance / 2)
        means.append(prior @ precision @ residuals)
        covariances.append(prior @ precision @ noise)
    weights = np.exp(np.array(log_weights) - max(log_weights))
    weights /= weights.sum()
    mean = weights @ np.array(means)
    deviations = np.array(means) - mean
    covariance = np.tensordot(weights, covariances, 1) + deviations.T * weights @ deviations
    return predictions + mean, covariance
