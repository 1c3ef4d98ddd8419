"""Newton's method for a ridge Poisson regression with a random effect for each item.

The effects have a gamma prior and are integrated out, which leaves a convex loss in the
coefficients. Alternating between the two would take many rounds if a few items fill the log, and
would meanwhile credit those items' own effects to their features. scikit-learn has no random
effects, so its fit is the warm start.
"""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import PoissonRegressor

from offab.kernels.jit import kernel

_ROWS_PER_CHUNK = 2**11  # a chunk fits in the CPU cache
_MAX_STEP_HALVINGS = 20
_RCOND = 1e-9  # singular values of the Hessian below this share of the largest count as 0
# The Hessian treats rarer items' effects as constants, which only shortens the step.
_MAX_COUPLED_ITEMS = 2**10


@dataclass(frozen=True)
class ItemPrior:
    """A gamma prior with mean 1 on each item's multiplicative effect."""

    index_by_row: np.ndarray  # each row's item, from 0
    pseudo_count: float  # the prior's shape and rate, in units of the weighted target

    def sum_by_item(self, values: np.ndarray) -> np.ndarray:
        """Return each item's total of `values`, plus the pseudo-count."""
        return np.bincount(self.index_by_row, values) + self.pseudo_count


def compute_linear_predictor(regressor: PoissonRegressor, inputs: np.ndarray) -> np.ndarray:
    """Return the logarithm of the regressor's prediction for each row of `inputs`."""
    return _apply_parameters(inputs, np.r_[regressor.coef_, regressor.intercept_])


def refit(
    regressor: PoissonRegressor,
    inputs: np.ndarray,
    predictor: np.ndarray,
    target: np.ndarray,
    sample_weight: np.ndarray,
    prior: ItemPrior,
    max_steps: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Update `regressor` in place by damped Newton steps.

    `predictor` must equal `compute_linear_predictor(regressor, inputs)`.

    Returns:
        The new linear predictor, and the posterior mean of each item's effect.
    """
    total_weight, weighted_target = sample_weight.sum(), sample_weight * target
    parameters = np.r_[regressor.coef_, regressor.intercept_].astype(float)
    penalty = np.r_[np.full(inputs.shape[1], regressor.alpha * total_weight), 0]
    observed = prior.sum_by_item(weighted_target)

    def compute_item_effects(predictor: np.ndarray) -> np.ndarray:
        return observed / prior.sum_by_item(sample_weight * np.exp(predictor))

    def compute_loss(parameters: np.ndarray, predictor: np.ndarray) -> float:
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            log_likelihood = observed @ np.log(compute_item_effects(predictor))
            log_likelihood += weighted_target @ predictor
            return float(penalty @ parameters**2 / 2 - log_likelihood)

    for _ in range(max_steps):
        expected = sample_weight * np.exp(predictor)
        expected *= compute_item_effects(predictor)[prior.index_by_row]
        gradient, hessian = _compute_derivatives(inputs, expected - weighted_target, expected)
        gradient += penalty * parameters
        hessian -= _compute_absorbed_curvature(inputs, expected, prior.index_by_row, observed)
        # A nearly constant response has almost no penalty, which leaves the Hessian singular.
        step = -np.linalg.lstsq(hessian + np.diag(penalty), gradient, rcond=_RCOND)[0]
        predictor_step, loss = _apply_parameters(inputs, step), compute_loss(parameters, predictor)
        for step_size in 0.5 ** np.arange(_MAX_STEP_HALVINGS):
            trial = parameters + step_size * step, predictor + step_size * predictor_step
            if compute_loss(*trial) < loss:
                parameters, predictor = trial
                break
        if -gradient @ step / 2 < regressor.tol**2 * total_weight:  # the Newton decrement
            break
    regressor.coef_, regressor.intercept_ = parameters[:-1], parameters[-1]
    return predictor, compute_item_effects(predictor)


def _compute_absorbed_curvature(
    inputs: np.ndarray, expected: np.ndarray, item_by_row: np.ndarray, observed: np.ndarray
) -> np.ndarray:
    """Return the part of the Hessian that the item effects absorb (its Schur complement's term).

    `expected` is by row, and `observed` is by item, with the pseudo-count.
    """
    coupled = np.argsort(-np.bincount(item_by_row, expected), kind="stable")[:_MAX_COUPLED_ITEMS]
    group_by_item = np.full(len(observed), len(coupled), np.uint16)
    group_by_item[coupled] = np.arange(len(coupled))
    groups, group_count = group_by_item[item_by_row], len(coupled) + 1
    sums = np.vstack(
        [
            _sum_columns_by_group(np.ascontiguousarray(inputs.T), expected, groups, group_count),
            np.bincount(groups, expected, group_count),
        ]
    )[:, :-1]
    return sums / observed[coupled] @ sums.T


@kernel
def _sum_columns_by_group(
    columns: np.ndarray, weights: np.ndarray, groups: np.ndarray, group_count: int
) -> np.ndarray:
    """Return the weighted sums of `columns`, of shape (columns, rows), as (columns, groups)."""
    sums = np.zeros((len(columns), group_count))
    for column in range(len(columns)):
        for row in range(len(groups)):
            if groups[row] < group_count - 1:  # the last group holds the remainder
                sums[column, groups[row]] += columns[column, row] * weights[row]
    return sums


def _apply_parameters(inputs: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """`parameters` holds the coefficients and then the intercept."""
    return (inputs @ parameters[:-1].astype(inputs.dtype)).astype(np.float64) + parameters[-1]


def _compute_derivatives(
    inputs: np.ndarray, slope: np.ndarray, curvature: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient and Hessian in the parameters of a loss that is a sum over rows.

    `slope` and `curvature` are each row's first and second derivative in its linear predictor.
    """
    size, root_curvature = inputs.shape[1] + 1, np.sqrt(curvature).astype(inputs.dtype)
    gradient, hessian = np.zeros(size), np.zeros((size, size))
    for start in range(0, len(inputs), _ROWS_PER_CHUNK):
        rows = slice(start, start + _ROWS_PER_CHUNK)
        chunk = np.empty((size, len(root_curvature[rows])), inputs.dtype)
        chunk[:-1], chunk[-1] = inputs[rows].T, 1
        gradient += chunk @ slope[rows].astype(inputs.dtype)
        chunk *= root_curvature[rows]
        hessian += chunk @ chunk.T
    return gradient, hessian
