"""The default reward model: a ridge Poisson regression with user and item effects."""

from typing import NamedTuple

import numpy as np
from sklearn.linear_model import PoissonRegressor

from offab.kernels import hashing
from offab.reward.newton import ItemPrior, compute_linear_predictor, refit
from offab.stats.constants import FEATURE_EFFECT, ITEM_ERROR, ITEM_PRIOR_COUNT

_WARM_START_ROWS = 2**16
_ALTERNATION_COUNT = 2
# With more responses than this in the warm start, one Newton step for each alternation is enough.
_SINGLE_STEP_RESPONSES = 1_000
_MAX_NEWTON_STEPS = 20
_MIN_EFFECT_VARIANCE = 1e-6


class ItemEffects(NamedTuple):
    items: np.ndarray  # codes, ascending
    factors: np.ndarray  # multiplicative
    deviation: float  # of the factors' prior


def make_poisson_regressor(target: np.ndarray, sample_weight: np.ndarray) -> PoissonRegressor:
    """Return an unfitted regressor whose penalty is the prior N(0, FEATURE_EFFECT**2).

    `target` must have a mean of 1, so that its variance is the number of rows for each response.
    The log link is used for binary responses too, because it makes position a factor.
    """
    dispersion = np.average((target - 1) ** 2, weights=sample_weight)
    alpha = dispersion / sample_weight.sum() / FEATURE_EFFECT**2
    return PoissonRegressor(alpha=alpha, solver="newton-cholesky", tol=1e-3)


def fit_with_effects(
    inputs: np.ndarray,
    target: np.ndarray,
    sample_weight: np.ndarray,
    user: np.ndarray,
    items: np.ndarray,
) -> tuple[PoissonRegressor, ItemEffects]:
    """Alternate between multiplicative user effects, and the regression with item effects.

    The user effects absorb each user's base response rate, which would otherwise bias the item
    effects. They aren't returned. The rows must be in random order.

    Args:
        inputs: The design matrix, with shape (rows, columns).
        target: The response, scaled to a mean of 1.
        sample_weight: Each row's weight.
        user: Each row's user index, from 0.
        items: Each row's item code.
    """
    item, first_rows = hashing.factorize(items)
    head = slice(_WARM_START_ROWS)
    regressor = make_poisson_regressor(target, sample_weight)
    regressor.fit(inputs[head], target[head], sample_weight[head])
    steps = 1 if np.count_nonzero(target[head]) > _SINGLE_STEP_RESPONSES else _MAX_NEWTON_STEPS
    item_effects, predictor = np.ones(len(first_rows)), compute_linear_predictor(regressor, inputs)
    for _ in range(_ALTERNATION_COUNT):
        prediction = np.exp(predictor)
        user_effects = _fit_user_effects(
            user, target, prediction * item_effects[item], sample_weight
        )
        # Dividing the target by an offset and weighting by it equals adding its log to the link.
        offset = user_effects[user]
        pseudo_count, variance = _fit_gamma_prior(
            item, target, prediction * offset, sample_weight, ITEM_PRIOR_COUNT
        )
        predictor, item_effects = refit(
            regressor,
            inputs,
            predictor,
            target / offset,
            sample_weight * offset,
            ItemPrior(item, pseudo_count),
            steps,
        )
    order = np.argsort(items[first_rows])
    factors = item_effects[order].astype(np.float32)
    return regressor, ItemEffects(items[first_rows][order], factors, variance**0.5)


def _fit_user_effects(
    user: np.ndarray, target: np.ndarray, prediction: np.ndarray, sample_weight: np.ndarray
) -> np.ndarray:
    """Return each user's observed total over their expected one, shrunk by a fitted gamma prior."""
    pseudo_count, _ = _fit_gamma_prior(user, target, prediction, sample_weight)
    observed, expected = (
        np.bincount(user, total * sample_weight) for total in (target, prediction)
    )
    return (observed + pseudo_count) / (expected + pseudo_count)


def _fit_gamma_prior(
    group: np.ndarray,
    target: np.ndarray,
    prediction: np.ndarray,
    sample_weight: np.ndarray,
    prior_group_count: float = 0,
) -> tuple[float, float]:
    """Return the pseudo-count and the variance of the groups' effects, by the method of moments.

    A few groups can't show their effects' variance, since the regression fits them exactly. So it
    is averaged with ITEM_ERROR**2, which counts as `prior_group_count` groups.
    """
    residuals = (target - prediction) * sample_weight
    expected, noise = np.bincount(group, prediction * sample_weight), float(residuals @ residuals)
    variance = max(np.sum(np.bincount(group, residuals) ** 2) - noise, 0) / (expected @ expected)
    group_count = expected.sum() ** 2 / (expected @ expected)
    variance = np.average([variance, ITEM_ERROR**2], weights=[group_count, prior_group_count])
    dispersion = max(noise / expected.sum(), 1e-9)
    return float(dispersion / max(variance, _MIN_EFFECT_VARIANCE)), float(variance)
