"""Points of a model's front as a batch of candidates for the offline gate."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from offab.config.base import validate_settings
from offab.config.batch import Batch
from offab.config.evaluation import PRODUCTION
from offab.errors import InputError
from offab.limits import MAX_POOL
from offab.pareto.recommender import Recommender, TopKBlock
from offab.sessions.clicks import UNKNOWN, Sessions, find_item_indices, to_datetime
from offab.sessions.front import Preference
from offab.storage.files import open_atomic, to_safe_name

_SCHEMA = pa.schema({"user_id": pa.string(), "item_id": pa.string(), "score": pa.float32()})


def export(
    model: Recommender,
    sessions: Sessions,
    preferences: Mapping[str, Preference],
    project: Path | str,
    batch: str,
    *,
    pool: int = 200,
    items: Collection[str] | None = None,
    temperature: float = 1.0,
    replace: bool = False,
) -> Path:
    """Write a `scores` table for each named vector, and batches/BATCH.yaml, whose path is returned.

    A user's rows are the `pool` best items after their latest click, among `items` if it is set.
    """
    if not re.fullmatch(r"\w[\w.-]{0,99}", batch):
        raise InputError(
            f"batch {batch!r} isn't a valid file name. Use letters, digits, '-', '_' and '.'."
        )
    if not 1 <= pool <= MAX_POOL:
        raise InputError(f"pool must be from 1 to {MAX_POOL:,}, not {pool:,}.")
    root = Path(project)
    file = root / "batches" / f"{batch}.yaml"
    if file.exists() and not replace:
        raise InputError(f"{file} exists. Choose another name, or give --replace (replace=True).")
    paths = {name: f"models/{batch}/{to_safe_name(name)}.parquet" for name in preferences}
    # The scores depend on these sessions, so the gate must exclude their days to avoid leakage.
    seen_until = max(model.trained_until, to_datetime(sessions.times.max())).date()
    common_settings = {"sampling": "softmax", "temperature": temperature, "fallback": PRODUCTION}
    candidates = {
        name: {"kind": "scores", "path": path, **common_settings, "trained_until": str(seen_until)}
        for name, path in paths.items()
    }
    validate_settings(Batch, {"candidates": candidates}, str(file))
    for preference in preferences.values():
        model.check_preference(preference)
    latest = _find_latest_sessions(sessions)
    allowed_items = None if items is None else _find_known_items(model, items)
    users, last_clicks = sessions.users.take(latest), sessions.last_clicks[latest]
    for name, preference in preferences.items():
        blocks = model.iter_top_k(sessions, last_clicks, preference, pool, allowed_items)
        _write_scores(root / paths[name], blocks, users, model.catalogue)
    comments = [
        f"# {name}: {_describe_preference(model, vector)}\n" for name, vector in preferences.items()
    ]
    text = "".join(comments) + yaml.safe_dump({"candidates": candidates}, sort_keys=False)
    with open_atomic(file) as output:
        output.write(text.encode())
    return file


def _find_latest_sessions(sessions: Sessions) -> np.ndarray:
    newest_first = np.argsort(sessions.times[sessions.last_clicks], kind="stable")[::-1]
    users = sessions.users.dictionary_encode().indices.to_numpy()
    return newest_first[np.unique(users[newest_first], return_index=True)[1]]


def _find_known_items(model: Recommender, items: Collection[str]) -> np.ndarray:
    indices = find_item_indices(model.catalogue, pa.array(map(str, items), pa.string()))
    if (indices == UNKNOWN).all():
        raise InputError(
            "The model knows none of the ids in `items`. Its ids look like "
            f"'{model.catalogue[0]}'; use the same ids."
        )
    return np.unique(indices[indices != UNKNOWN])


def _write_scores(
    path: Path, blocks: Iterable[TopKBlock], users: pa.Array, items: pa.Array
) -> None:
    with open_atomic(path) as file, pq.ParquetWriter(file, _SCHEMA) as writer:
        for block in blocks:
            row_users = users.take(np.repeat(block.rows, block.items.shape[1]))
            columns = [row_users, items.take(block.items.ravel()), block.scores.ravel()]
            writer.write_table(pa.table(columns, schema=_SCHEMA))


def _describe_preference(model: Recommender, preference: Preference) -> str:
    weights = zip(model.settings.objectives, preference, strict=True)
    return ", ".join(f"{objective} {weight:g}" for objective, weight in weights)
