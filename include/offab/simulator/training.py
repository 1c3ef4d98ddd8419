"""Models trained on an earlier log's clicks, so that their errors correlate as real ones do."""

from functools import lru_cache

import numpy as np

from offab.simulator.models import Model
from offab.simulator.shop import UserPools, generate_pools, make_rng
from offab.simulator.world import World

_FEATURE_NOISE_STD = np.linspace(1.2, 3.0, 12)  # a feature is the item's relevance plus this noise
_PRODUCTION_FEATURES = [2, 5, 7, 9, 11]
_TRAINING_BLOCK, _TRAINING_USER_COUNT = 2**20, 1_000


def compute_trained_scores(
    world: World, models: list[Model], pools: UserPools, block: int
) -> list[np.ndarray]:
    """Return each model's scores, of shape (user_count, world.pool)."""
    features = _draw_features(world, pools, block)
    return [
        (features @ model_coefficients).astype(np.float32)
        for model_coefficients in _fit_coefficients(world, len(models))
    ]


def _draw_features(world: World, pools: UserPools, block: int) -> np.ndarray:
    relevance = pools.relevance[:, : world.pool, None]
    return relevance + _FEATURE_NOISE_STD * make_rng(world, 7, block).normal(
        size=(*relevance.shape[:2], len(_FEATURE_NOISE_STD))
    )


@lru_cache(maxsize=1)
def _fit_coefficients(world: World, model_count: int) -> np.ndarray:
    """Each candidate toggles a few of production's features, and trains on a separate sample."""
    from sklearn.linear_model import LogisticRegression

    pools, rng = generate_pools(world, _TRAINING_BLOCK, _TRAINING_USER_COUNT), make_rng(world, 8)
    features = _draw_features(world, pools, _TRAINING_BLOCK).reshape(-1, len(_FEATURE_NOISE_STD))
    log_odds = pools.log_odds[:, : world.pool].ravel()
    clicked = rng.random(len(log_odds)) < 1 / (1 + np.exp(-log_odds))
    coefficients = np.zeros((model_count, len(_FEATURE_NOISE_STD)))
    for model_index, model_coefficients in enumerate(coefficients):
        is_used = np.isin(np.arange(len(_FEATURE_NOISE_STD)), _PRODUCTION_FEATURES)
        is_used[
            rng.choice(len(is_used), rng.integers(1, 6) if model_index else 0, replace=False)
        ] ^= True
        rows = rng.permutation(len(clicked))[: len(clicked) // rng.choice([1, 4, 12])]
        model_coefficients[is_used] = (
            LogisticRegression().fit(features[rows][:, is_used], clicked[rows]).coef_[0]
        )
    return coefficients
