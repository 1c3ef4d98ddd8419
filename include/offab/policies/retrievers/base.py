"""The interface between retrievers and scorers."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.errors import InputError, format_suggestion
from offab.kernels import hashing
from offab.log.pool_features import resolve_untyped
from offab.policies.joined_features import JoinedFeatures
from offab.policies.logged_contexts import PLACEHOLDER_COLUMN
from offab.policies.score_files import SharedPools
from offab.storage.files import Directory
from offab.storage.spill import open_arrow_file

_ENTRIES_PER_BATCH = 2**17


@dataclass(frozen=True)
class PoolBatch:
    """Some retrieved entries, each a (context, item) pair, with their features.

    `table` has the key columns, item_id and the features, in one of two layouts:

    - flat: a row is one entry, and a pool may continue in another batch;
    - nested: a row is one context with its whole pool. item_id and the per-item features are
      large lists, and any other column applies to all of the row's entries.
    """

    table: pa.Table
    joined_features: JoinedFeatures | None = None  # supplies the item features that `table` lacks
    integer_ids: Collection[str] = ()  # the id columns to deliver as int64
    keeps_untyped: bool = False  # whether UNTYPED columns are delivered as such, or as numbers

    @cached_property
    def entry_rows(self) -> np.ndarray:
        """The row of `table` for each entry. In the nested layout, this identifies its pool."""
        if self._is_list("item_id"):
            return pc.list_parent_indices(self.table["item_id"]).to_numpy()
        return np.arange(len(self.table))

    def select_contexts(self, keys: Sequence[str]) -> pa.Table:
        """Return the columns `keys`, with one row per row of `table`."""
        return pa.table({name: self._flatten_column(name) for name in keys})

    def select_entries(self, names: Sequence[str] | None = None) -> pa.Table:
        """Return one row per entry, with the columns `names`, or else all those of `table`."""
        is_nested = self._is_list("item_id")
        if names is None:
            if not (is_nested or self.integer_ids):
                return self.table
            names = self.table.column_names
        columns = {}
        if item_features := [name for name in names if name not in self.table.column_names]:
            assert self.joined_features
            item_ids = self._flatten_column("item_id")
            columns = self.joined_features.lookup_item_features(
                item_ids, item_features, self.keeps_untyped
            )
        for name in names:
            if name not in columns:
                column = self._flatten_column(name)
                is_per_context = is_nested and not self._is_list(name)
                columns[name] = column.take(self.entry_rows) if is_per_context else column
        entries = pa.table({PLACEHOLDER_COLUMN: self.entry_rows} | columns)
        return entries.select(list(dict.fromkeys(names)))

    def _is_list(self, name: str) -> bool:
        return pa.types.is_large_list(self.table[name].type)

    def _flatten_column(self, name: str) -> pa.ChunkedArray:
        column = pc.list_flatten(self.table[name]) if self._is_list(name) else self.table[name]
        if name in self.integer_ids:
            return column.cast(pa.int64())
        return column if self.keeps_untyped else resolve_untyped(column)


class Retriever(Protocol):
    """A source of pools."""

    @property
    def source(self) -> str:
        """Its description in error messages, such as a path."""

    def iter_batches(self) -> Iterator[PoolBatch]: ...


@dataclass(frozen=True)
class MaterializedPools:
    """A retriever whose pools are stored with their features, for any number of scorers to read.

    Expressions, models and functions score these. The batches have the nested layout, and come in
    the order in which a `ScoreWriter` for `shared_pools` expects its scores.
    """

    source: str
    work_directory: Directory
    files: list[str]  # Arrow streams, with one record batch per PoolBatch
    keys: list[str]
    shared_pools: SharedPools
    pool_feature_names: list[str]  # the features that came with the pools
    joined_features: JoinedFeatures
    integer_ids: set[str]  # the id columns whose values are all integers
    errors_by_feature: dict[str, str]  # why a feature can't be used
    source_feature_names: set[str]  # includes those that no policy requested; for suggestions
    has_typed_items: bool = False  # whether item_id's type is the source's, unlike in a CSV file

    @property
    def joined_feature_names(self) -> list[str]:
        """The features that come from the user and item feature tables."""
        return [name for name in self.joined_features.names if name not in self.pool_feature_names]

    @property
    def column_names(self) -> list[str]:
        """Every column that a scorer may select."""
        names = [*self.keys, "item_id", *self.pool_feature_names, *self.joined_feature_names]
        return [name for name in names if name not in self.errors_by_feature]

    def require_columns(self, names: Sequence[str], scorer_name: str) -> None:
        """Raise InputError if one of `names` is missing or unusable."""
        for name in names:
            if name in self.errors_by_feature:
                raise InputError(f"{scorer_name} needs '{name}'. {self.errors_by_feature[name]}")
            if name not in self.column_names:
                known_names = [*self.column_names, *sorted(self.source_feature_names)]
                raise InputError(
                    f"{scorer_name} needs '{name}', which is neither in the pool ({self.source}) "
                    f"nor among the user and item features. {format_suggestion(name, known_names)}"
                )

    def iter_batches(self) -> Iterator[PoolBatch]:
        for file in self.files:
            with open_arrow_file(self.work_directory, file) as stream:
                for record_batch in pa.ipc.open_stream(stream):
                    table = pa.Table.from_batches([record_batch])
                    yield PoolBatch(table, self.joined_features, self.integer_ids)


def write_pool_batches(work_directory: Directory, name: str, table: pa.Table) -> list[pa.Table]:
    """Write a nested `table` as a file of `MaterializedPools`, and return its batches.

    Each holds whole pools, with about _ENTRIES_PER_BATCH entries in all.
    """
    cumulative_sizes = pc.list_value_length(table["item_id"]).to_numpy().cumsum()
    offsets = hashing.find_run_offsets(cumulative_sizes // _ENTRIES_PER_BATCH)
    batches = [
        table.slice(start, stop - start).combine_chunks() for start, stop in pairwise(offsets)
    ]
    with work_directory.create(name) as sink, pa.ipc.new_stream(sink, table.schema) as writer:
        for batch in batches:
            writer.write_table(batch)
    return batches
