"""Spill files: Arrow IPC files from which a range of buckets can be read without a scan.

NAME.arrow holds record batches that are each sorted by bucket. NAME.index holds the minimum and
maximum bucket of each batch, as uint16.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from offab.kernels.hashing import SHARED_BUCKET, search_sorted_exact
from offab.kernels.ragged import take_rows
from offab.storage.files import Directory
from offab.storage.partitioning import BucketRange

_BATCH_BYTES = 2**19
_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


def write_spill(
    directory: Directory,
    name: str,
    chunks: Iterable[tuple[pa.Table, np.ndarray]],
    shards: Sequence[BucketRange] = (),
) -> list[str]:
    """Write `chunks` to one spill file for each distinct schema, and return the files' names.

    Args:
        chunks: Tables, each with the bucket of every row.
        shards: If known, no record batch spans two of them.
    """
    shard_starts = [*(first_bucket for first_bucket, _ in shards), SHARED_BUCKET]
    files: dict[pa.Schema, tuple[str, pa.ipc.RecordBatchFileWriter, list[np.ndarray]]] = {}
    with ExitStack() as stack:
        for table, buckets in chunks:
            if not len(table):
                continue
            order = np.argsort(buckets, kind="stable")
            buckets = buckets[order]
            columns = {name: take_rows(table[name], order) for name in table.column_names}
            table = pa.table(columns | {"_bucket": buckets})
            if table.schema not in files:
                file = f"{name}.{len(files)}"
                sink = stack.enter_context(directory.create(f"{file}.arrow"))
                writer = stack.enter_context(pa.ipc.new_file(sink, table.schema))
                files[table.schema] = (file, writer, [])
            _, writer, index = files[table.schema]
            batch_rows = max(1, len(table) * _BATCH_BYTES // table.nbytes)
            boundaries = np.unique(
                np.r_[0 : len(table) : batch_rows, buckets.searchsorted(shard_starts), len(table)]
            )
            for start, stop in pairwise(boundaries):
                writer.write_table(table.slice(start, stop - start))
            index.append(np.column_stack([buckets[boundaries[:-1]], buckets[boundaries[1:] - 1]]))
    for file, _, index in files.values():
        directory.write(f"{file}.index", np.concatenate(index).tobytes())
    return [file for file, _, _ in files.values()]


def read_spill(
    directory: Directory,
    files: Sequence[str],
    buckets: BucketRange,
    contexts: np.ndarray | None = None,
) -> Iterator[pa.Table]:
    """Yield the rows in the range `buckets` and in SHARED_BUCKET, with a `_bucket` column.

    Args:
        contexts: Sorted values of the `context` column. Rows with other values may be omitted.
    """
    first_bucket, stop_bucket = buckets
    for file in files:
        min_buckets, max_buckets = (
            np.frombuffer(directory.read(f"{file}.index"), np.uint16).reshape(-1, 2).T
        )
        batch_indices = np.flatnonzero(
            ((max_buckets >= first_bucket) & (min_buckets < stop_bucket))
            | (min_buckets == SHARED_BUCKET)
        )
        if not len(batch_indices):
            continue
        with open_arrow_file(directory, f"{file}.arrow") as source:
            reader = pa.ipc.open_file(source, options=_READ_OPTIONS)
            for batch_index in batch_indices:
                batch = reader.get_batch(batch_index)
                if min_buckets[batch_index] != SHARED_BUCKET and (
                    min_buckets[batch_index] < first_bucket
                    or max_buckets[batch_index] >= stop_bucket
                ):
                    start, stop = (
                        batch["_bucket"].to_numpy().searchsorted([first_bucket, stop_bucket])
                    )
                    batch = batch.slice(start, stop - start)
                if contexts is not None:
                    is_requested = search_sorted_exact(batch["context"].to_numpy(), contexts) >= 0
                    # A few extra rows cost less than a copy of the others.
                    batch = (
                        batch
                        if is_requested.sum() > 0.8 * len(is_requested)
                        else batch.filter(is_requested)
                    )
                yield pa.Table.from_batches([batch])


def remove_spill(directory: Directory, files: Sequence[str]) -> None:
    """Remove the files that `write_spill` returned."""
    for file in files:
        for extension in ("arrow", "index"):
            (directory / f"{file}.{extension}").remove()


def open_arrow_file(directory: Directory, name: str) -> Any:
    """Arrow reads a local file itself, with no copy and without the GIL."""
    return pa.memory_map(directory.get_path(name)) if directory.is_local else directory.open(name)


def concat_tables(tables: Iterable[pa.Table]) -> pa.Table | None:
    """Concatenate tables whose types may differ. Return None if there are no rows."""
    nonempty_tables = [table for table in tables if len(table)]
    schemas = {table.schema for table in nonempty_tables}
    # One file may have integer ids where another has text.
    text_columns = {
        field.name for schema in schemas for field in schema if field.type == pa.string()
    }
    if len(schemas) > 1:
        nonempty_tables = [
            table.cast(
                pa.schema(
                    field.with_type(pa.string()) if field.name in text_columns else field
                    for field in table.schema
                )
            )
            for table in nonempty_tables
        ]
    return (
        pa.concat_tables(nonempty_tables, promote_options="permissive") if nonempty_tables else None
    )
