"""Staging: writing a policy's pools to the work directory, in the buckets of the log's rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from offab.config.policies import EmbeddingPolicy, ExpressionPolicy, KeyedPolicy
from offab.errors import InputError, format_suggestion
from offab.kernels import hashing
from offab.log.impressions import compute_table_buckets
from offab.log.pools import PoolSpec
from offab.policies.logged_contexts import ContextBuckets, iter_logged_contexts
from offab.policies.pools import Pools
from offab.policies.process import WorkerManager
from offab.policies.staged import StagedTable
from offab.runtime.memo import KeyedMemo
from offab.sources.tables import ColumnKind, read_table
from offab.storage.files import Directory, to_safe_name
from offab.storage.partitioning import LogLayout
from offab.storage.score_store import ScoreStore
from offab.storage.spill import write_spill

VALID_FROM = "valid_from"


class ScoredEntries(NamedTuple):
    """A scorer's output for one batch."""

    table: pa.Table  # one row per entry, with the key columns and item_id
    values: dict[str, np.ndarray]  # the arrays to stage, such as `score`, aligned with the rows


@dataclass(frozen=True)
class SharedResources:
    """The inputs, memoized results and processes that the policies of one task share."""

    timezone: str  # of timestamps without an offset
    pool_spec: PoolSpec
    feature_table_paths: dict[str, str]  # under USER_FEATURES and ITEM_FEATURES
    verify_pool_files: Callable[[], None]  # raises InputError if the files of log.pool changed
    workers: WorkerManager
    score_store: ScoreStore | None = None  # None if scores aren't kept between runs
    memo: KeyedMemo = field(default_factory=KeyedMemo)


@dataclass(frozen=True)
class StagingContext:
    """One policy to stage, with the operations that retrievers and scorers have in common."""

    name: str
    policy: KeyedPolicy
    root: Path  # the project directory
    work_directory: Directory
    log: LogLayout
    seed: int
    is_production: bool
    shared: SharedResources
    # The expression policies that are evaluated in one pass, this one included.
    expression_group: dict[str, ExpressionPolicy] = field(default_factory=dict)
    # With `retrieval`: the policies that share this one's ranker, this one included.
    ranker_group: dict[str, KeyedPolicy] = field(default_factory=dict)
    grid_keys: tuple[str, ...] = ()  # of the grid that the policy is a point of

    @property
    def keys(self) -> list[str]:
        """The policy's key columns except `day`, which is handled as a period."""
        return [column for column in self.policy.key if column != "day"]

    @property
    def file_prefix(self) -> str:
        return f"models/{to_safe_name(self.name)}"

    @property
    def is_keyed_by_unit(self) -> bool:
        """Whether the keys include the column by which the log is bucketed."""
        return self.log.unit_column in self.keys

    @property
    def column_mapping(self) -> dict[str, str]:
        """The column names in the policy's table, by canonical name."""
        return getattr(self.policy, "columns", {})

    @property
    def key_kinds(self) -> dict[str, ColumnKind]:
        """The key and period columns that the policy's tables may have."""
        kinds: dict[str, ColumnKind] = {**dict.fromkeys(self.keys, "id"), "day": "day"}
        if not isinstance(self.policy, EmbeddingPolicy):
            kinds[VALID_FROM] = "timestamp"
        return kinds

    def require_key_columns(self) -> None:
        """Raise InputError unless the log has every column of the policy's `key`."""
        for column in self.policy.key:
            if column not in self.log.columns:
                raise InputError(
                    f"`key` names the column '{column}', which the log doesn't have. "
                    f"{format_suggestion(column, self.log.columns)} If the table applies to all "
                    "users, set key: []."
                )

    def read_keyed_table(
        self,
        path: str,
        columns: dict[str, ColumnKind],
        optional: Iterable[str] = (),
        *,
        other_columns_kind: ColumnKind | None = None,
        allow_empty: bool = False,
        rename: dict[str, str] | None = None,
    ) -> Iterator[pa.Table]:
        """Stream `columns`, the key columns, and `day` or `valid_from` if the table has one.

        A row may hold a list of items, with parallel lists of values. `rename` defaults to the
        policy's `columns`.
        """
        return read_table(
            path,
            self.root,
            self.key_kinds | columns,
            optional={*optional, "day", VALID_FROM} - set(self.policy.key),
            rename=self.column_mapping if rename is None else rename,
            explode="item_id" if "item_id" in columns else None,
            days=self.log.days,
            zone=self.shared.timezone,
            other_columns_kind=other_columns_kind,
            allow_empty=allow_empty,
        )

    def iter_logged_contexts(self, columns: list[str]) -> Iterator[pa.Table]:
        return iter_logged_contexts(self.work_directory, self.log, columns)

    def encode_contexts(self, table: pa.Table) -> np.ndarray:
        """Return one int64 code per row, from the key columns and any period column."""
        columns = [hashing.encode_ids(table[column]) for column in self.keys]
        if period_column := _find_period_column(table):
            columns.append(_encode_periods(table[period_column]))
        return hashing.combine_codes(columns, len(table))

    def compute_buckets(self, table: pa.Table) -> np.ndarray:
        """Return, for each row, the bucket of the log's rows that have the same keys."""
        if not self.keys:
            return np.full(len(table), hashing.SHARED_BUCKET, np.uint16)
        keys = table.select(self.keys)
        if self.is_keyed_by_unit:
            buckets = compute_table_buckets(keys, self.log)
        else:
            context_buckets = self.shared.memo(
                ("buckets", *self.keys),
                lambda: ContextBuckets.from_log(self.work_directory, self.log, self.keys),
            )
            buckets = context_buckets.lookup_buckets(keys)
        if self.policy.fallback:
            is_fallback = hashing.encode_ids(keys[0]) == hashing.encode_id(self.policy.fallback)
            buckets[is_fallback] = hashing.SHARED_BUCKET
        return buckets

    def write_pools(
        self,
        batches: Iterable[ScoredEntries],
        file_prefix: str | None = None,
        serialize: Callable[[Pools, np.ndarray], pa.Table] = lambda pools, _: pools.to_arrow(),
    ) -> StagedTable:
        """Group each batch's entries into pools, and write them as spill files.

        Args:
            file_prefix: The files' name in the work directory. The default is the policy's.
            serialize: Converts a batch's pools and their buckets to one row per pool.
        """
        entry_count = pool_count = 0
        periods: dict[str, set[int]] = {"day": set(), VALID_FROM: set()}

        def iter_bucketed_pools() -> Iterator[tuple[pa.Table, np.ndarray]]:
            nonlocal entry_count, pool_count
            for table, values in batches:
                if not len(table):
                    continue
                items = hashing.encode_ids(table["item_id"])
                pools, first_rows = Pools.from_entries(self.encode_contexts(table), items, values)
                keys = table.take(first_rows)
                if column := _find_period_column(keys):
                    periods[column].update(np.unique(_encode_periods(keys[column])).tolist())
                entry_count += len(pools.items)
                pool_count += len(pools.contexts)
                buckets = self.compute_buckets(keys)
                yield serialize(pools, buckets), buckets

        prefix = file_prefix or self.file_prefix
        files = write_spill(self.work_directory, prefix, iter_bucketed_pools(), self.log.shards)
        for period_column, log_column in (("day", "day"), (VALID_FROM, "timestamp")):
            if periods[period_column] and log_column not in self.log.columns:
                raise InputError(
                    f"the table changes by '{period_column}', but the log has no timestamp. Add "
                    f"one to the log, or give a single table without '{period_column}'."
                )
        return StagedTable(
            files=files,
            keys=self.keys,
            days=sorted(periods["day"]),
            valid_from_times=sorted(periods[VALID_FROM]),
            mean_pool_size=entry_count / max(pool_count, 1),
        )


def _find_period_column(table: pa.Table) -> str | None:
    return next((name for name in (VALID_FROM, "day") if name in table.column_names), None)


def _encode_periods(column: pa.ChunkedArray) -> np.ndarray:
    """Return days since 1970 for a date column, and microseconds for a timestamp column."""
    is_timestamp = pa.types.is_timestamp(column.type)
    return hashing.encode_ids(column.cast(pa.int64()) if is_timestamp else column)
