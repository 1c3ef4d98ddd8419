"""Validates the return value of a user's function, and converts it to columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from . import ModelError
from .arrays import PackedArray, pack_array


def parse_scores(
    output: Any, keys: list[str], context_count: int, pool_row_count: int | None
) -> dict[str, PackedArray]:
    """Return the columns for each of the three accepted forms of `output`.

    A DataFrame gives `keys`, item_id and score. A mapping for each context gives sizes, item_id and
    score. A sequence aligned with the pool gives score alone.
    """
    try:
        if isinstance(output, pd.DataFrame | Mapping):
            columns = {name: _parse_keys(name, output[name]) for name in (*keys, "item_id")}
            values = output["score"]
        elif pool_row_count is not None and not isinstance(next(iter(output), None), Mapping):
            columns, values = {}, _align_with_pool(output, pool_row_count)
        else:
            _require_length(output, context_count, "contexts")
            sizes = np.array(list(map(len, output)))
            columns = {
                "sizes": sizes,
                "item_id": _parse_ids([item for item_scores in output for item in item_scores]),
            }
            values = [score for item_scores in output for score in item_scores.values()]
        columns["score"] = np.asarray(values, np.float64)
        if columns["score"].shape != (len(columns.get("item_id", values)),):
            raise ValueError("it doesn't hold one number for each item")
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        pool_option = "" if pool_row_count is None else "a score for each row of the pool, "
        cause = f"it has no column {error}" if isinstance(error, KeyError) else error
        raise ModelError(
            f"the function's output isn't scores ({cause}). With `sampling`, return "
            f"{pool_option}an {{item: score}} for each context, or a DataFrame of the key columns, "
            "item_id and score."
        ) from None
    return {name: pack_array(column) for name, column in columns.items()}


def _align_with_pool(output: Any, row_count: int) -> Any:
    """A Series is aligned by its index, so the function may reorder the pool."""
    _require_length(output, row_count, "rows of the pool")
    if not isinstance(output, pd.Series):
        return output
    output = output.sort_index()
    if not np.array_equal(output.index, np.arange(row_count)):
        raise ValueError("its index isn't the pool's")
    return output


def parse_lists(output: Any, context_count: int) -> dict[str, PackedArray]:
    """Return the columns `sizes`, with each list's length, and item_id, with all their items."""
    try:
        _require_length(output, context_count, "contexts")
        if getattr(output, "ndim", 1) == 2:
            sizes, items = np.full(context_count, output.shape[1]), np.ravel(output)
        elif any(isinstance(slate, str | Mapping) for slate in output):
            raise TypeError("text or a dict instead of a list")
        else:
            sizes = np.array(list(map(len, output)))
            items = np.array([item for slate in output for item in slate], object)
        return {"sizes": pack_array(sizes), "item_id": pack_array(_parse_ids(items))}
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"the function's output isn't lists ({error}). Return a list of item ids for each "
            "context; or, to return scores, set `sampling`."
        ) from None


def _require_length(output: Any, expected: int, unit: str) -> None:
    if len(output) != expected:
        raise ValueError(f"{len(output):,} results for {expected:,} {unit}")


def _parse_keys(name: str, values: Any) -> np.ndarray:
    return np.asarray(values, "datetime64[D]") if name == "day" else _parse_ids(values)


def _parse_ids(values: Any) -> np.ndarray:
    array = np.array(values, object) if isinstance(values, list) else np.asarray(values)
    kind = pd.api.types.infer_dtype(array, skipna=False)
    if not len(array):
        return np.empty(0, np.int64)
    if array.ndim != 1 or kind not in ("integer", "string"):
        raise TypeError(f"ids must be all integers or all text, and never empty; got {kind}")
    if kind == "integer" and int(array.min()) >= -(2**63) and int(array.max()) < 2**63:
        return array.astype(np.int64)
    return np.array(
        list(map(str, array)), object
    )  # an integer beyond int64 equals its text as an id
