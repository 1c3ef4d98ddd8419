"""Writes an offab project whose models are trained on real interactions. The clicks are simulated.

Half of each user's likes train the models, and the other half set the click probabilities. The
likes are the ratings of 4 or more in the MovieLens-100K file that OFFAB_MOVIELENS names (Harper and
Konstan, 2015). The seed chooses the split, production's model, the examination curve and the batch.
"""

import os
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.utils.extmath import randomized_svd

from benchmarks.worlds.make_world import DAYS, write_settings_and_truth
from benchmarks.worlds.tables import write_log, write_scores

MOVIELENS = Path(os.environ.get("OFFAB_MOVIELENS", "u.data"))
PRODUCTIONS = {"strong": ("knn-0.5", "ease-100", "svd-16"), "weak": ("popular", "svd-64")}
# `declared` is `greedy` with log.position_bias, and `unknown` is `greedy` without its scores.
SERVINGS = ("unknown", "greedy", "declared", "epsilon")
EXAMINATION_EXPONENTS = (0.3, 0.6, 1.0)
REQUEST_COUNT, POSITION_COUNT, POOL_SIZE, EPSILON = 20_000, 5, 100, 0.1


def read_likes() -> np.ndarray:
    """Return a users x items matrix of 0 and 1. A header line is ignored."""
    table = pd.read_csv(MOVIELENS, sep="\t", header=None, usecols=range(3), dtype=str)
    liked = table[pd.to_numeric(table[2], errors="coerce") >= 4]
    users, items = (pd.factorize(liked[column])[0] for column in (0, 1))
    likes = np.zeros((users.max() + 1, items.max() + 1), np.float32)
    likes[users, items] = 1
    return likes


def train_models(history: np.ndarray) -> dict[str, np.ndarray]:
    """Return the users x items scores of popularity, EASE, item neighbours and truncated SVD."""
    counts, gram = history.sum(axis=0) + 1, history.T @ history
    identity = np.eye(len(gram), dtype=np.float32)
    models = {"popular": np.broadcast_to(counts, history.shape)}
    for penalty in (10, 100, 1000):
        inverse = np.linalg.inv(gram + penalty * identity)
        models[f"ease-{penalty}"] = history @ (identity - inverse / np.diag(inverse))
    for power in (0.25, 0.5, 0.75):
        similarity = gram * (1 - identity) / (counts[:, None] ** (1 - power) * counts**power + 2)
        models[f"knn-{power}"] = history @ similarity
    basis = randomized_svd(history, 64, random_state=0)[2]
    for rank in (4, 8, 16, 32, 64):
        models[f"svd-{rank}"] = history @ basis[:rank].T @ basis[:rank]
    models["ease-100-tail"] = models["ease-100"] / counts**0.4
    return models


@lru_cache(maxsize=16)
def build_pools(split: int) -> tuple[dict[str, tuple[np.ndarray, np.ndarray]], np.ndarray]:
    """Return each model's top items and their scores by user, and the click probabilities."""
    likes, rng, pools = read_likes(), np.random.default_rng(split), {}
    history = likes * (rng.random(likes.shape) < 0.5)
    for name, scores in train_models(history).items():
        untied = scores / scores.std() + 1e-5 * rng.random(scores.shape)
        items = np.argsort(np.where(history > 0, np.inf, -untied), axis=1)[:, :POOL_SIZE]
        pools[name] = items.copy(), np.take_along_axis(untied, items, axis=1)
    return pools, 0.01 + 0.3 * (likes - history)


def make_project(directory: Path, strength: str, serving: str, batch_size: int, seed: int) -> None:
    (pools, click), rng = build_pools(seed), np.random.default_rng([seed, 1])
    production = str(rng.choice(PRODUCTIONS[strength]))
    examination = np.arange(1, POSITION_COUNT + 1) ** -rng.choice(EXAMINATION_EXPONENTS)
    batch = map(str, rng.permutation([name for name in pools if name != production])[:batch_size])
    models = {"production": pools[production]} | {name: pools[name] for name in batch}
    users = rng.integers(len(click), size=REQUEST_COUNT)

    (directory / "batches").mkdir(parents=True, exist_ok=True)
    policies, truth = {}, {}
    for name, (items, scores) in models.items():
        policies[name] = write_scores(directory / f"{name}.parquet", items, scores)
        rates = click[users[:, None], items[users, :POSITION_COUNT]] * examination
        truth[name] = {"click": float(rates.mean())}

    ranks = np.tile(np.arange(POSITION_COUNT), (REQUEST_COUNT, 1))
    declared = policies.pop("production")
    if serving == "epsilon":
        explores = rng.random(REQUEST_COUNT) < EPSILON
        ranks[explores] = rng.random((explores.sum(), POOL_SIZE)).argsort()[:, :POSITION_COUNT]
        declared |= {"sampling": "epsilon_greedy", "epsilon": EPSILON}
    lists = models["production"][0][users[:, None], ranks]
    clicks = rng.random(lists.shape) < click[users[:, None], lists] * examination
    write_log(directory / "log.parquet", users, lists, clicks)

    log_settings: dict[str, object] = {"path": "log.parquet", "window_days": DAYS}
    if serving == "declared":
        log_settings["position_bias"] = examination.tolist()
    settings = {
        "log": log_settings,
        "metrics": {"click": {"role": "goal"}},
        "production": {"kind": "unknown"} if serving == "unknown" else declared,
    }
    write_settings_and_truth(directory, settings, policies, truth)
