"""Twenty retrieval models in front of one LightGBM ranker, against the ranker's own predictions."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.speed.measure import LAST_DAY, BenchmarkSettings, measure_run, measure_time
from benchmarks.speed.shapes import write_project_settings

_USERS, _ITEMS, _MODELS, _POOL_SIZE = 100_000, 1_000_000, 20, 200
_REQUESTS_PER_USER, _POSITIONS, _DAYS = 4, 5, 7
# Each model retrieves from the same items for a user, by a score with this correlation to theirs.
_ELIGIBLE_ITEMS, _SCORE_CORRELATION = 2_000, 0.7
_FEATURES_PER_SIDE, _USERS_PER_BLOCK = 8, 2_000
_FEATURES = [f"{side}{index}" for side in "ui" for index in range(_FEATURES_PER_SIDE)]
_TRAINING_ROWS, _MAX_TIMED_PAIRS = 50_000, 1_000_000


def _compute_click_probability(features: np.ndarray) -> np.ndarray:
    users, items = np.split(features, 2, axis=1)
    return 1 / (1 + np.exp(2.5 - 0.3 * (users * items).sum(axis=1) - 0.3 * items[:, 0]))


def _write_features(path: Path, key: str, names: list[str], values: np.ndarray) -> None:
    pd.DataFrame(values, columns=names).rename_axis(key).reset_index().to_parquet(path)


def _simulate_log(
    users: np.ndarray, items: np.ndarray, probability: np.ndarray, rng: np.random.Generator
) -> pa.Table:
    """Return the impressions of `items`. It and `probability` have the shape (users, positions)."""
    request_users = np.arange(len(users)).repeat(_REQUESTS_PER_USER)
    request, position = np.indices((len(request_users), _POSITIONS)).reshape(2, -1)
    user = request_users[request]
    start = np.datetime64(LAST_DAY - timedelta(days=_DAYS - 1), "s")
    is_clicked = rng.random(len(user)) < probability[user, position] * (position + 1) ** -0.7
    return pa.table(
        {
            "timestamp": (start + rng.integers(_DAYS * 86_400, size=len(request_users)))[request],
            "request_id": users[0] * _REQUESTS_PER_USER + request,
            "user_id": users[user],
            "position": position + 1,
            "item_id": items[user, position],
            "click": is_clicked.astype(np.int8),
        }
    )


def _write_project(directory: Path, user_count: int, item_count: int) -> None:
    """Also write `pairs.npz`: the number of distinct pairs, and the features of the first ones."""
    rng = np.random.default_rng(2_000)
    user_features, item_features = (
        rng.standard_normal((count, _FEATURES_PER_SIDE), np.float32)
        for count in (user_count, item_count)
    )
    user_names, item_names = _FEATURES[:_FEATURES_PER_SIDE], _FEATURES[_FEATURES_PER_SIDE:]
    _write_features(directory / "users.parquet", "user_id", user_names, user_features)
    _write_features(directory / "items.parquet", "item_id", item_names, item_features)
    history = rng.standard_normal((_TRAINING_ROWS, len(_FEATURES)), np.float32)
    clicks = rng.random(len(history)) < _compute_click_probability(history)
    dataset = lightgbm.Dataset(history, clicks, feature_name=_FEATURES)
    ranker = lightgbm.train(
        {"objective": "binary", "verbose": -1}, dataset
    )  # 100 trees of 31 leaves
    ranker.save_model(directory / "ranker.txt")

    def join_features(users: np.ndarray, items: np.ndarray) -> np.ndarray:
        return np.hstack([user_features[users], item_features[items]])

    pair_count, timed_features = 0, None
    (directory / "pools").mkdir()
    with ExitStack() as stack:
        writers: dict[str, pq.ParquetWriter] = {}

        def append_rows(name: str, table: pa.Table) -> None:
            if name not in writers:
                writer = pq.ParquetWriter(
                    directory / name, table.schema, use_dictionary=["user_id"]
                )
                writers[name] = stack.enter_context(writer)
            writers[name].write_table(table)

        for start in range(0, user_count, _USERS_PER_BLOCK):
            users = np.arange(start, min(start + _USERS_PER_BLOCK, user_count))
            shape, pool_users = (len(users), _ELIGIBLE_ITEMS), users.repeat(_POOL_SIZE)
            gaps = rng.integers(1, item_count // _ELIGIBLE_ITEMS + 1, shape)
            eligible = (
                rng.integers(item_count, size=(len(users), 1)) + gaps.cumsum(1)
            ) % item_count
            shared_scores = _SCORE_CORRELATION * rng.standard_normal(shape, np.float32)
            is_retrieved, noise_scale = np.zeros(shape, bool), (1 - _SCORE_CORRELATION**2) ** 0.5
            for model in reversed(range(_MODELS)):  # the last, 0, is production's
                scores = shared_scores + noise_scale * rng.standard_normal(shape, np.float32)
                slots = np.argpartition(-scores, _POOL_SIZE)[:, :_POOL_SIZE]
                np.put_along_axis(is_retrieved, slots, True, 1)
                pools, scores = (
                    np.take_along_axis(array, slots, 1) for array in (eligible, scores)
                )
                rows = {"user_id": pool_users, "item_id": pools.ravel(), "score": scores.ravel()}
                append_rows(f"pools/{model}.parquet" if model else "als.parquet", pa.table(rows))
            pair_count += int(is_retrieved.sum())
            if timed_features is None:
                pair_users, slots = (axis[:_MAX_TIMED_PAIRS] for axis in np.nonzero(is_retrieved))
                timed_features = join_features(users[pair_users], eligible[pair_users, slots])
            scores = np.reshape(
                ranker.predict(join_features(pool_users, pools.ravel())), pools.shape
            )
            shown = np.take_along_axis(pools, np.argsort(-scores)[:, :_POSITIONS], 1)
            features = join_features(users.repeat(_POSITIONS), shown.ravel())
            probability = _compute_click_probability(features).reshape(shown.shape)
            append_rows("log.parquet", _simulate_log(users, shown, probability, rng))
    np.savez(directory / "pairs.npz", count=pair_count, features=np.asarray(timed_features))
    production = {"kind": "model", "path": "ranker.txt", "sampling": "top_k"}
    settings = {
        "log": {"path": "log.parquet", "window_days": _DAYS},
        "metrics": {"click": {"role": "goal"}},
        "production": production | {"retrieval": {"path": "als.parquet"}},
        "reward_model": {"user_features": "users.parquet", "item_features": "items.parquet"},
    }
    grid = {"retrieval.path": "pools/*.parquet"}
    sweep = {"ranker": "production", "trained_until": "earlier", "grid": grid}
    write_project_settings(directory, settings, {"sweep": sweep})


def _get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def benchmark_retrieval(bench: BenchmarkSettings) -> Iterator[str]:
    """`--size` scales the users, and the items only below a tenth. Compile the kernels first."""
    user_count = bench.scale_count(_USERS, 200)
    item_count = min(max(bench.scale_count(10 * _ITEMS), 10 * _ELIGIBLE_ITEMS), _ITEMS)
    write = partial(_write_project, user_count=user_count, item_count=item_count)
    directory = bench.prepare_project("retrieval", write)

    pairs = np.load(directory / "pairs.npz")
    pair_count, features = int(pairs["count"]), pairs["features"]
    ranker, start = lightgbm.Booster(model_file=directory / "ranker.txt"), time.process_time()
    seconds = measure_time(lambda: ranker.predict(features)) * pair_count / len(features)
    cpu_seconds = (time.process_time() - start) * pair_count / len(features)

    start = _get_child_cpu_seconds()
    run = measure_run(directory)
    run_cpu_seconds, result = _get_child_cpu_seconds() - start, json.loads(run.output)
    if len(result["retrieval"]) != _MODELS - 1:
        raise SystemExit(f"{directory} has a candidate with no estimate: {result['decisions'][-1]}")
    yield (
        f"{_MODELS} models with pools of {_POOL_SIZE}, {user_count:,} users, {item_count:,} items "
        f"and {result['rows']:,} rows: {_MODELS * _POOL_SIZE * user_count:,} entries, of which "
        f"{pair_count:,} are distinct pairs"
    )
    yield (
        f"the ranker's own predictions {seconds:.1f} s, and {cpu_seconds:.1f} s of CPU time, "
        f"scaled from {len(features):,} of the pairs"
    )
    yield (
        f"offab run {run}, and {run_cpu_seconds:.1f} s of CPU time: {run.seconds / seconds:.2f} "
        f"times as long, and {run_cpu_seconds / cpu_seconds:.2f} times the CPU time (the aims are "
        "2 times and 2 GB)"
    )
