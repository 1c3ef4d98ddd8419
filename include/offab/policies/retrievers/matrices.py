"""Reads embeddings that NumPy saved: a matrix with a row for each id, and a file of the ids."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from offab.config.policies.retrieval import is_numpy_file
from offab.errors import InputError
from offab.sources.files import require_files
from offab.sources.parsing import Column, add_column_context, to_ids
from offab.sources.patterns import has_date_placeholder
from offab.sources.tables import read_table
from offab.storage.spill import concat_tables

_VALUES_PER_BATCH = 2**22


def read_matrix(
    path: str, ids_path: str | None, id_column: str, root: Path, rename: Mapping[str, str]
) -> Iterator[pa.Table]:
    """Yield the columns `id_column` and `vector`. Without `ids_path`, a row's index is its id."""
    matrix = _load_array(path, root)
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiu" or not matrix.size:
        raise InputError(
            f"{path} holds an array of {matrix.dtype} with the shape {matrix.shape}. Save a matrix "
            f"of numbers, with a row for each {id_column}."
        )
    ids = read_ids(ids_path, id_column, root, rename) if ids_path else np.arange(len(matrix))
    if len(ids) != len(matrix):
        raise InputError(
            f"{path} has {len(matrix):,} rows, and {ids_path} has {len(ids):,} ids. Give the id of "
            "each row, in the same order."
        )
    batch_rows = max(_VALUES_PER_BATCH // matrix.shape[1], 1)
    for start in range(0, len(matrix), batch_rows):
        values = matrix[start : start + batch_rows].astype(np.float32, copy=False).ravel()
        vectors = pa.FixedSizeListArray.from_arrays(values, matrix.shape[1])
        yield pa.table({id_column: ids[start : start + batch_rows], "vector": vectors})


def read_ids(path: str, id_column: str, root: Path, rename: Mapping[str, str]) -> Column:
    """Return the ids of a .npy vector, or the column `id_column` of a table, in their order."""
    if not is_numpy_file(path):
        table = concat_tables(read_table(path, root, {id_column: "id"}, rename=rename))
        assert table is not None
        return table[id_column]
    ids = _load_array(path, root)
    if ids.ndim != 1 or ids.dtype.kind not in "fiuSU":
        raise InputError(
            f"{path} holds an array of {ids.dtype} with the shape {ids.shape}. Save one dimension "
            "of integers or of text."
        )
    with add_column_context(path, id_column):
        column = pa.array(ids.astype(ids.dtype.newbyteorder("=")))
        return column if ids.dtype.kind in "iu" else to_ids(column)


def _load_array(path: str, root: Path) -> np.ndarray:
    file, *other_files = require_files(path, root)
    if other_files or has_date_placeholder(path):
        raise InputError(
            f"{path} must name one file. For vectors in parts or by day, export tables instead."
        )
    try:
        with file.open() as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{path} can't be read: {error}. Write it with numpy.save, and convert an array of "
            "objects first, as in ids.astype(str)."
        ) from None
