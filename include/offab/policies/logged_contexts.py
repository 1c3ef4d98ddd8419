"""The distinct contexts that occur in the extracted log, and their buckets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from offab.kernels import hashing
from offab.log.impressions import encode_rows
from offab.storage.files import Directory
from offab.storage.partitioning import BucketRange, LogLayout
from offab.storage.spill import concat_tables, read_spill

# Gives a table its row count when it would otherwise have no columns.
PLACEHOLDER_COLUMN = "_"


def iter_logged_contexts(
    work_directory: Directory, log: LogLayout, columns: list[str]
) -> Iterator[pa.Table]:
    """Yield the log's distinct values of `columns`.

    There is one table per shard if `columns` include the log's unit, and otherwise one in all.
    """
    if not columns:
        yield pa.table({PLACEHOLDER_COLUMN: [0]})
        return

    def iter_shard_contexts() -> Iterator[pa.Table]:
        for shard in log.shards:
            yield select_distinct_rows(_read_shard(work_directory, log, shard, columns), columns)

    if log.unit_column not in columns:
        yield select_distinct_rows(iter_shard_contexts(), columns)
    elif not log.anonymous_users or "request_id" in columns:
        yield from iter_shard_contexts()
    else:
        # Anonymous ids occur in every shard. Their contexts are yielded once, with the first.
        anonymous_codes = hashing.encode_ids(pa.array(log.anonymous_users))

        def mask_anonymous(table: pa.Table) -> np.ndarray:
            return np.isin(hashing.encode_ids(table["user_id"]), anonymous_codes)

        shards = iter_shard_contexts()
        anonymous = (table.filter(mask_anonymous(table)) for table in iter_shard_contexts())
        yield select_distinct_rows([next(shards), *anonymous], columns)
        yield from (table.filter(~mask_anonymous(table)) for table in shards)


def select_distinct_rows(tables: Iterable[pa.Table], columns: list[str]) -> pa.Table:
    """Return the first row for each distinct value of `columns`, in ascending order of code."""
    table = concat_tables(tables)
    assert table is not None
    codes = encode_rows(table, columns)
    first_rows = hashing.factorize(codes)[1]
    return table.take(first_rows[np.argsort(codes[first_rows])])


@dataclass(frozen=True)
class ContextBuckets:
    """The bucket of each logged context, for keys that lack the log's unit, such as request_id."""

    keys: list[str]
    contexts: np.ndarray  # codes, in ascending order
    buckets: np.ndarray  # SHARED_BUCKET for a context that occurs in several buckets

    @classmethod
    def from_log(cls, work_directory: Directory, log: LogLayout, keys: list[str]) -> ContextBuckets:
        by_shard = []
        for shard in log.shards:
            table = pa.concat_tables(_read_shard(work_directory, log, shard, [*keys, "_bucket"]))
            by_shard.append(_merge_buckets(encode_rows(table, keys), table["_bucket"].to_numpy()))
        return cls(keys, *_merge_buckets(*map(np.concatenate, zip(*by_shard, strict=True))))

    def lookup_buckets(self, table: pa.Table) -> np.ndarray:
        """Return each row's bucket. A context that the log lacks is never read, so it is hashed."""
        codes = encode_rows(table, self.keys)
        indices = hashing.search_sorted_exact(codes, self.contexts)
        return np.where(indices >= 0, self.buckets[indices], hashing.assign_buckets(codes))


def _merge_buckets(contexts: np.ndarray, buckets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct contexts, each with its only bucket or with SHARED_BUCKET."""
    order = np.argsort(contexts)
    starts = hashing.find_run_offsets(contexts[order])[:-1]
    low, high = (ufunc.reduceat(buckets[order], starts) for ufunc in (np.minimum, np.maximum))
    return contexts[order[starts]], np.where(low == high, low, hashing.SHARED_BUCKET)


def _read_shard(
    work_directory: Directory, log: LogLayout, shard: BucketRange, columns: list[str]
) -> list[pa.Table]:
    return [table.select(columns) for table in read_spill(work_directory, log.files, shard)]
