"""Factor analysis of the policies' scores.

Each policy's score is a noisy measurement of a few latent factors, such as true relevance and
errors shared with the logging policy. A top-k log barely identifies the effect of the logging
policy's own score, but the candidates' scores still vary on it and identify each factor's effect.
"""

import numpy as np

_MAX_FACTORS = 3
_ITERATION_COUNT = 40
_MIN_NOISE_SHARE = 0.01  # of a score's variance
_DUPLICATE_CORRELATION = 0.95


def compute_factor_weights(covariance: np.ndarray) -> np.ndarray:
    """Return the weights that map scores to factors, with shape (factors, policies).

    Only the first of a set of nearly equal policies is used, or each set would become a factor.
    """
    distinct = select_distinct_policies(covariance)
    distinct_weights = _fit_factors(covariance[np.ix_(distinct, distinct)])
    weights = np.zeros((len(distinct_weights), len(covariance)))
    weights[:, distinct] = distinct_weights
    return weights


def select_distinct_policies(covariance: np.ndarray) -> list[int]:
    """Return the indices of the policies whose scores vary, and differ from all earlier ones'."""
    deviations = np.sqrt(np.diag(covariance))
    distinct: list[int] = []
    for policy, row in enumerate(covariance):
        limits = _DUPLICATE_CORRELATION * deviations[policy] * deviations[distinct]
        if deviations[policy] and (row[distinct] < limits).all():
            distinct.append(policy)
    return distinct


def _fit_factors(covariance: np.ndarray) -> np.ndarray:
    """Return regression weights of maximum likelihood factors, each with a variance near 1.

    scikit-learn's FactorAnalysis decomposes all rows in every iteration; the covariance is enough.
    """
    factor_count = min(_MAX_FACTORS, (len(covariance) - 1) // 2)
    if factor_count < 1:
        return np.zeros((0, len(covariance)))
    variance = np.maximum(np.diag(covariance), 1e-9)
    noise = variance / 2
    for _ in range(_ITERATION_COUNT):
        deviation = np.sqrt(noise)[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(covariance / deviation / deviation.T)
        lengths = np.sqrt(np.maximum(eigenvalues[-factor_count:] - 1, 0))
        loadings = deviation * eigenvectors[:, -factor_count:] * lengths
        noise = np.maximum(variance - (loadings**2).sum(axis=1), _MIN_NOISE_SHARE * variance)
    return np.linalg.solve(loadings @ loadings.T + np.diag(noise), loadings).T
