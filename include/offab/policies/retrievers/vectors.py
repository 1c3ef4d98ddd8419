"""Extracts vectors and biases from a table of embeddings."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from offab.errors import InputError
from offab.policies.validation import raise_for_invalid_rows
from offab.sources.tables import ColumnKind

Side = Literal["user", "item"]
_REMEDY = "Give a column 'vector' of equally long lists, or numeric columns alone."


class Embeddings(NamedTuple):
    vectors: np.ndarray  # (row_count, dimension), float32
    biases: np.ndarray | None  # (row_count,), float32
    component_names: list[str]  # the column of each dimension; empty for a column of lists


def get_value_columns(side: Side) -> dict[str, ColumnKind]:
    """Return the optional columns of one side's table, besides its keys."""
    return {"vector": "vector", "bias": "number", f"{side}_bias": "number"}


def extract_embeddings(
    path: str, table: pa.Table, keys: list[str], side: Side, item_components: Sequence[str] = ()
) -> Embeddings:
    """Return the list column `vector`, or else all the columns besides the keys and the bias.

    Args:
        item_components: For the users' table, the items' `component_names` to pair it with.
    """
    biases = _extract_biases(path, table, side)
    other_names = [
        name for name in table.column_names if name not in (*keys, *get_value_columns(side))
    ]
    if unknown_biases := [name for name in other_names if re.search("bias|intercept", name, re.I)]:
        raise InputError(
            f"{path}: the column '{unknown_biases[0]}' may be a bias. If so, set `columns: "
            f"{{{side}_bias: {unknown_biases[0]}}}`; otherwise rename it."
        )
    if "vector" in table.column_names:
        column, names = table["vector"].combine_chunks(), []
        lengths = column.value_lengths().fill_null(0).to_numpy()
        is_invalid = (lengths != lengths[0]) | (lengths == 0)
        problem = "column 'vector' changes its length"
        raise_for_invalid_rows(path, table.select(keys), is_invalid, problem, _REMEDY)
        vectors = column.flatten().to_numpy(zero_copy_only=False).reshape(len(table), -1)
    else:
        names = _order_components(path, other_names, item_components)
        if not names or not all(map(pa.types.is_floating, table.select(names).schema.types)):
            raise InputError(f"{path} has no vectors among its columns. {_REMEDY}")
        vectors = np.column_stack([table[name].to_numpy() for name in names])
    vectors = vectors.astype(np.float32)
    is_valid = np.isfinite(vectors).all(axis=1) & np.isfinite(0 if biases is None else biases)
    problem = "a vector or a bias has an empty, NaN or infinite value"
    raise_for_invalid_rows(path, table.select(keys), ~is_valid, problem, _REMEDY)
    return Embeddings(vectors, biases, names)


def _extract_biases(path: str, table: pa.Table, side: Side) -> np.ndarray | None:
    columns = [table[name] for name in ("bias", f"{side}_bias") if name in table.column_names]
    if len(columns) == 2 and not columns[0].equals(columns[1]):
        raise InputError(f"{path} has both 'bias' and '{side}_bias'. Keep one.")
    return columns[0].to_numpy().astype(np.float32) if columns else None


def _order_components(path: str, names: list[str], item_names: Sequence[str]) -> list[str]:
    """Pair by name if the tables share names, else by final number, else by the files' order."""
    if set(names) & set(item_names):
        if unpaired := set(names) ^ set(item_names):
            raise InputError(
                f"Only one of {path} and the items' table has the column '{min(unpaired)}'. "
                "Give both the same columns of components, and no others."
            )
        return list(item_names)
    numbered = [re.fullmatch(r"(\D*)(\d+)", name) for name in names]
    if all(numbered) and len({match[1] for match in numbered if match}) == 1:
        return sorted(names, key=lambda name: int(re.sub(r"\D", "", name)))
    return names
