"""Writes the logs and score tables of the generators that serve fixed-length lists."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.worlds.make_world import DAYS, FIRST_DAY


def write_log(
    path: Path,
    users: np.ndarray,
    items: np.ndarray,
    clicks: np.ndarray,
    arms: np.ndarray | None = None,
) -> None:
    """Write requests that are evenly spread over DAYS.

    `items` and `clicks` have the shape (requests, positions), and the others (requests,).
    """
    requests, positions = np.indices(items.shape).reshape(2, -1)
    columns = {
        "timestamp": FIRST_DAY + pd.to_timedelta(requests * DAYS * 86_400 // len(users), "s"),
        "request_id": requests,
        "user_id": users[requests],
        "position": positions + 1,
        "item_id": items.ravel(),
        "click": clicks.ravel().astype(np.int8),
    }
    if arms is not None:
        columns["arm"] = arms[requests]
    pd.DataFrame(columns).to_parquet(path, index=False)


def write_scores(path: Path, items: np.ndarray, scores: np.ndarray) -> dict[str, object]:
    """Write each user's `items` with their `scores`, and return the top-k policy on that table."""
    users = np.arange(len(items)).repeat(items.shape[1])
    columns = {"user_id": users, "item_id": items.ravel(), "score": scores.ravel()}
    pd.DataFrame(columns).to_parquet(path, index=False)
    return {"kind": "scores", "path": path.name, "sampling": "top_k"}
