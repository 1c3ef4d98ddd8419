"""A quasi-Poisson regression on categorical and piecewise linear terms, clustered by user."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offab.kernels import hashing
from offab.kernels.jit import kernel

_MAX_NEWTON_STEPS = 30
_STEP_TOLERANCE = 1e-3  # of the step's squared length, in standard errors
_CONTROL_PRECISION = 0.01  # a nearly flat prior, which resolves collinear controls


class Regressor(NamedTuple):
    """A non-negative integer for each row. It is categorical unless it has `knots`."""

    values: np.ndarray
    knots: np.ndarray | None = None  # ascending from 0; the effect is constant beyond the last

    @property
    def size(self) -> int:
        return int(self.values.max()) + 1 if self.knots is None else len(self.knots)


class CurveEstimate(NamedTuple):
    """A log response at each knot but the first, relative to the first."""

    values: np.ndarray
    covariance: np.ndarray


def interpolate_knots(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return the linear interpolation weights of `values`, with shape (values, knots)."""
    return np.column_stack([np.interp(values, knots, column) for column in np.eye(len(knots))])


def fit_curve(
    curve: Regressor,
    controls: Sequence[Regressor],
    response: np.ndarray,
    offset: np.ndarray,
    user: np.ndarray,
    step_deviation: float,
) -> CurveEstimate:
    """Fit E[response] = offset x exp(curve + controls), and return the curve's posterior.

    Args:
        response: Non-negative, with a positive sum.
        offset: Positive, with about the same sum as `response`.
        user: Each row's user index, from 0. Clustering by it can only increase the covariance.
        step_deviation: The prior standard deviation of the curve's change between two knots.
    """
    regressors = [curve, *controls]
    codes = hashing.combine_codes([regressor.values for regressor in regressors], len(response))
    cells, first_rows = hashing.factorize(codes)
    indices, weights = _build_design(regressors, first_rows)
    observed, cell_offsets = np.bincount(cells, response), np.bincount(cells, offset)
    dispersion = max(float(((response - offset) ** 2).sum() / offset.sum()), 1e-12)

    knot_count, size = curve.size, sum(regressor.size for regressor in regressors)
    differences = np.diff(np.eye(knot_count), axis=0)
    precision = np.eye(size) * _CONTROL_PRECISION
    precision[:knot_count, :knot_count] += differences.T @ differences / step_deviation**2
    coefficients = np.zeros(size)
    for _ in range(_MAX_NEWTON_STEPS):
        factors, gradient, hessian = _compute_derivatives(
            indices, weights, coefficients, observed, cell_offsets
        )
        gradient = gradient / dispersion - precision @ coefficients
        covariance = np.linalg.inv(hessian / dispersion + precision)
        step = covariance @ gradient
        coefficients += step / max(np.abs(step).max(), 1)
        if step @ gradient < _STEP_TOLERANCE:
            break

    contrasts = np.eye(size)[1:knot_count] - np.eye(size)[0]
    projection = covariance @ contrasts.T
    curve_covariance = contrasts @ projection
    scores = (response - offset * factors[cells]) / dispersion
    influences = _sum_influences(indices, weights, projection, cells, scores, user)
    design_effect = np.trace(np.linalg.solve(curve_covariance, influences.T @ influences))
    design_effect = max(design_effect / len(contrasts), 1)
    return CurveEstimate(contrasts @ coefficients, curve_covariance * design_effect)


def _build_design(
    regressors: Sequence[Regressor], rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the column indices and the values of the non-zero elements of each of `rows`."""
    indices, weights, start = [], [], 0
    for regressor in regressors:
        values, knots = regressor.values[rows], regressor.knots
        if knots is None:
            indices.append(start + values)
            weights.append(np.ones(len(rows)))
        else:
            coordinates = np.interp(values, knots, np.arange(len(knots)))
            lower = np.minimum(coordinates.astype(np.int64), len(knots) - 2)
            indices += [start + lower, start + lower + 1]
            weights += [1 + lower - coordinates, coordinates - lower]
        start += regressor.size
    return np.column_stack(indices).astype(np.uint32), np.column_stack(weights)


@kernel
def _compute_derivatives(
    indices: np.ndarray,
    weights: np.ndarray,
    coefficients: np.ndarray,
    observed: np.ndarray,
    offsets: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each cell's exp(predictor), and the log likelihood's gradient and negated Hessian."""
    size, width = len(coefficients), indices.shape[1]
    factors, gradient, hessian = np.empty(len(indices)), np.zeros(size), np.zeros((size, size))
    for cell in range(len(indices)):
        predictor = 0.0
        for i in range(width):
            predictor += weights[cell, i] * coefficients[indices[cell, i]]
        factors[cell] = np.exp(predictor)
        expected = offsets[cell] * factors[cell]
        for i in range(width):
            column, weight = indices[cell, i], weights[cell, i]
            gradient[column] += weight * (observed[cell] - expected)
            for j in range(width):
                hessian[column, indices[cell, j]] += weight * expected * weights[cell, j]
    return factors, gradient, hessian


@kernel
def _sum_influences(
    indices: np.ndarray,
    weights: np.ndarray,
    projection: np.ndarray,
    cells: np.ndarray,
    scores: np.ndarray,
    user: np.ndarray,
) -> np.ndarray:
    """Return each user's sum of score x (design row @ projection)."""
    size = projection.shape[1]
    by_cell, by_user = np.zeros((len(indices), size)), np.zeros((user.max() + 1, size))
    for cell in range(len(indices)):
        for i in range(indices.shape[1]):
            for k in range(size):
                by_cell[cell, k] += weights[cell, i] * projection[indices[cell, i], k]
    for row in range(len(cells)):
        for k in range(size):
            by_user[user[row], k] += scores[row] * by_cell[cells[row], k]
    return by_user
