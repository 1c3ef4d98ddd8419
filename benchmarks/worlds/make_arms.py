"""A simulated screening test: top-k arms with pools of their own, assigned to users at random.

Each arm besides production is also a candidate. Clicks decline with repeats, so a run replays every
policy. The shop has two pages with different pools: if a user always saw one slate, the log
couldn't tell repeats from the user's activity.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.worlds.make_world import DAYS, FIRST_DAY, Shop, World, write_settings_and_truth

POOL_SIZE, POSITION_COUNT, PAGE_COUNT = 40, 5, 2
_RETRIEVABLE_ITEMS = 300  # of each user; every arm's pool is a subset
_TEST_SHARE = 0.2  # of the users, which gives each arm about 100
_FATIGUE = 0.05  # the decline in clicks with each earlier impression


def write_project(
    output_directory: Path, user_count: int, request_count: int, arm_count: int = 20
) -> None:
    """Write the log, each arm's score table and the settings."""
    shop = Shop(World(user_count, request_count, _RETRIEVABLE_ITEMS, POSITION_COUNT, arm_count - 1))
    for directory in ("logs", "models", "batches"):
        (output_directory / directory).mkdir(parents=True, exist_ok=True)
    policies, slates = {}, []
    for name, scores in shop.iter_policies():
        tables, page_slates = [], []
        for page in range(PAGE_COUNT):
            page_scores = scores + shop.rng.standard_normal(scores.shape, np.float32)
            order = np.argsort(-page_scores)
            np.put_along_axis(page_scores, order[:, POOL_SIZE:], -np.inf, axis=1)
            tables.append(shop.make_score_table(page_scores).assign(page=page))
            page_slates.append(order[:, :POSITION_COUNT])
        path, key = f"models/{name}.parquet", ["user_id", "page"]
        pd.concat(tables).to_parquet(output_directory / path, index=False)
        policies[name] = {"kind": "scores", "path": path, "key": key, "sampling": "top_k"}
        slates.append(np.stack(page_slates))
    log = _simulate_log(shop, list(policies), np.stack(slates))
    for day, rows in log.groupby(log["timestamp"].dt.date):
        rows.to_parquet(output_directory / f"logs/{day}.parquet", index=False)
    project = {
        "log": {"path": "logs/*.parquet", "window_days": DAYS},
        "metrics": {"click": {"role": "goal"}},
        "production": {"column": "arm", "policies": policies},
    }
    candidates = {name: policy for name, policy in policies.items() if name != "production"}
    write_settings_and_truth(output_directory, project, candidates, truth={})


def _simulate_log(shop: Shop, arms: list[str], slates: np.ndarray) -> pd.DataFrame:
    """`slates` holds pool slots: (arms, pages, users, positions). Production is arm 0."""
    world, rng = shop.world, np.random.default_rng([shop.world.seed, 3])
    is_tested = rng.random(world.users) < _TEST_SHARE
    user_arms = is_tested * rng.integers(1, len(arms), size=world.users)
    users = rng.choice(world.users, world.requests, p=shop.activity)
    pages = rng.integers(PAGE_COUNT, size=world.requests)
    shown = users[:, None], slates[user_arms[users], pages, users]
    pairs = pd.Series((shown[0] * _RETRIEVABLE_ITEMS + shown[1]).ravel())
    repeat_counts = pairs.groupby(pairs).cumcount().to_numpy().reshape(-1, POSITION_COUNT)
    probability = shop.click[shown] * shop.examination / (1 + _FATIGUE * repeat_counts)
    requests, positions = np.indices(probability.shape).reshape(2, -1)
    seconds = np.sort(rng.integers(DAYS * 86_400, size=world.requests))
    return pd.DataFrame(
        {
            "timestamp": FIRST_DAY + pd.to_timedelta(seconds[requests], "s"),
            "request_id": requests,
            "user_id": users[requests],
            "arm": np.array(arms)[user_arms[users[requests]]],
            "page": pages[requests],
            "position": positions + 1,
            "item_id": shop.items[shown].ravel(),
            "click": (rng.random(probability.shape) < probability).ravel().astype(np.int8),
        }
    )
