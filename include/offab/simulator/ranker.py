"""The ranker that every model shares in a two-stage world, and its tables of features."""

import numpy as np
import pyarrow as pa

from offab.simulator.shop import DEPARTMENT_COUNT, UserPools, generate_products, make_rng
from offab.simulator.world import World

USER_TABLE, ITEM_TABLE = "users.parquet", "items.parquet"
_FEATURE_NOISE = 0.8  # the standard deviation of a feature's error; the true values have 1
_CASES = " ".join(f"WHEN {index} THEN affinity_{index}" for index in range(DEPARTMENT_COUNT))
FORMULA = f"quality + CASE department {_CASES} END"


def make_item_features(world: World) -> pa.Table:
    """Return `quality` and `department`, in a table whose row index is the item's id."""
    products = generate_products(world)
    quality = products.quality.repeat(2)  # a product has two variants
    quality = quality + _FEATURE_NOISE * make_rng(world, 7).normal(size=len(quality))
    departments = products.department.repeat(2)
    item_ids = np.arange(len(quality))
    return pa.table({"item_id": item_ids, "quality": quality, "department": departments})


def estimate_affinities(world: World, pools: UserPools, block: int) -> np.ndarray:
    """Return each user's feature for each department, of shape (user_count, DEPARTMENT_COUNT)."""
    effects = pools.department_effects
    return effects + _FEATURE_NOISE * make_rng(world, 8, block).normal(size=effects.shape)


def make_user_features(user_ids: np.ndarray, affinities: np.ndarray) -> pa.Table:
    columns = {f"affinity_{index}": column for index, column in enumerate(affinities.T)}
    return pa.table({"user_id": user_ids, **columns})


def compute_ranker_scores(world: World, pools: UserPools, affinities: np.ndarray) -> np.ndarray:
    """Return FORMULA for each slot of `pools`."""
    items = make_item_features(world)
    departments = items["department"].to_numpy()[pools.item_id]
    affinity = np.take_along_axis(affinities, departments, axis=1)
    return items["quality"].to_numpy()[pools.item_id] + affinity
