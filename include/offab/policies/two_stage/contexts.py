"""The logged contexts in chunks of bounded size, and the text of item ids."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.config.policies import KeyedPolicy
from offab.kernels import hashing
from offab.policies.logged_contexts import select_distinct_rows
from offab.policies.pools import Pools
from offab.policies.staged import StagedTable
from offab.policies.staging import StagingContext
from offab.sources.parsing import Column
from offab.storage.files import Directory
from offab.storage.partitioning import BucketRange
from offab.storage.spill import concat_tables, read_spill

_ENTRIES_PER_CHUNK = 2**21


@dataclass(frozen=True)
class ContextChunk:
    """Distinct contexts of the log, in ascending order of bucket."""

    table: pa.Table  # a row for each, with the key columns, and `timestamp` if it is a request
    codes: np.ndarray
    buckets: np.ndarray
    work_directory: Directory

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def bucket_range(self) -> BucketRange:
        """It leaves out SHARED_BUCKET, which every read includes."""
        buckets = self.buckets[self.buckets != hashing.SHARED_BUCKET]
        return (int(buckets[0]), int(buckets[-1]) + 1) if len(buckets) else (0, 0)

    def read_pools(
        self, staged: StagedTable, keys: np.ndarray, value_names: Sequence[str]
    ) -> Pools:
        """Return the pools of `staged` whose codes are in `keys`, with any of `value_names`."""
        keys = np.sort(keys)
        table = concat_tables(
            read_spill(self.work_directory, staged.files, self.bucket_range, keys)
        )
        if table is not None:
            names = [name for name in value_names if name in table.column_names]
            table = table.select(["context", "item", *names])
        return Pools.from_arrow(table, keys)


def iter_context_chunks(
    staging: StagingContext, columns: Sequence[str], entries_per_context: float
) -> Iterator[ContextChunk]:
    """Yield each distinct value of `columns` in the log, in an order that only they determine."""
    staging = replace(staging, policy=KeyedPolicy(key=list(columns)))
    has_timestamp = "request_id" in columns and "timestamp" in staging.log.columns
    chunk_size = max(int(_ENTRIES_PER_CHUNK / max(entries_per_context, 1)), 1)
    for table in staging.iter_logged_contexts([*columns, *["timestamp"] * has_timestamp]):
        if has_timestamp:  # a request's rows may differ in it
            table = select_distinct_rows([table.sort_by("timestamp")], list(columns))
        buckets = staging.compute_buckets(table)
        order = np.argsort(buckets, kind="stable")
        for start in range(0, len(order), chunk_size):
            rows = order[start : start + chunk_size]
            chunk = table.take(rows)
            codes = staging.encode_contexts(chunk)
            yield ContextChunk(chunk, codes, buckets[rows], staging.work_directory)


@dataclass(frozen=True)
class TextIds:
    """The ids that differ from their codes, because they aren't integers."""

    codes: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # ascending
    ids: pa.Array = field(default_factory=lambda: pa.array([], pa.string()))

    @classmethod
    def from_columns(cls, columns: Iterable[Column]) -> TextIds:
        text_ids = cls()
        for column in columns:
            ids = pc.unique(column).cast(pa.string())
            codes = hashing.encode_ids(ids)
            is_text = pc.not_equal(pa.array(codes).cast(pa.string()), ids)
            text_ids |= cls(codes[is_text.to_numpy(zero_copy_only=False)], ids.filter(is_text))
        return text_ids

    def __or__(self, other: TextIds) -> TextIds:
        codes, indices = np.unique(np.r_[self.codes, other.codes], return_index=True)
        return TextIds(codes, pa.concat_arrays([self.ids, other.ids]).take(indices))

    def decode(self, codes: np.ndarray) -> pa.Array:
        """Return the ids of `codes`: as int64 if no id is text, and otherwise all as text."""
        if not len(self.codes):
            return pa.array(codes)
        indices = hashing.search_sorted_exact(codes, self.codes)
        ids = self.ids.take(pa.array(indices, mask=indices < 0))
        return pc.coalesce(ids, pa.array(codes).cast(pa.string())) if ids.null_count else ids
