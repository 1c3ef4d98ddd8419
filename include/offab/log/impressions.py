"""A shard's impressions in memory, grouped by unit. Imports no code that accesses files.

The unit is what intervals are clustered by: the user, or else the request, or else the row.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa

from offab.kernels.hashing import (
    SHARED_BUCKET,
    assign_buckets,
    combine_codes,
    encode_ids,
    find_run_offsets,
    hash_values,
)
from offab.kernels.ragged import gather_runs
from offab.storage.partitioning import (
    LOGGED_POSITION_COLUMN,
    WEIGHT_COLUMN,
    LogLayout,
    get_unit_column,
)


class Impressions:
    """Canonical log rows as NumPy arrays of shape (row_count,).

    Args:
        table: Sorted by `_bucket` and then by `_unit`.
    """

    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self._codes: dict[str, np.ndarray] = {}

    @classmethod
    def from_unsorted_table(cls, table: pa.Table) -> Impressions:
        """Sort `table`. If it has no user or request id, equal rows become separate units."""
        # A request's rows are usually adjacent, so there are far fewer runs than rows to sort.
        units, buckets = table["_unit"].to_numpy(), table["_bucket"].to_numpy()
        run_offsets = find_run_offsets(units)
        run_order = np.lexsort((units[run_offsets[:-1]], buckets[run_offsets[:-1]]))
        sizes = np.diff(run_offsets)[run_order]
        order = gather_runs(np.arange(len(units)), run_offsets[run_order], sizes)
        table = table.take(order).combine_chunks()
        if not get_unit_column(table.column_names):
            units = table["_unit"].to_numpy()
            offsets = find_run_offsets(units)
            occurrences = np.arange(len(units)) - np.repeat(offsets[:-1], np.diff(offsets))
            distinct_units = pa.array(combine_codes([units, occurrences], len(units)))
            table = table.set_column(table.column_names.index("_unit"), "_unit", distinct_units)
        return cls(table)

    def __len__(self) -> int:
        return len(self.table)

    def has_column(self, column: str) -> bool:
        return column in self.table.column_names

    def get_codes(self, column: str) -> np.ndarray:
        """Return the int64 code of each id in `column`. The result is cached."""
        if column not in self._codes:
            self._codes[column] = encode_ids(self.table[column])
        return self._codes[column]

    def get_values(self, column: str) -> np.ndarray:
        return self.table[column].to_numpy()

    def describe_row(self, row: int, columns: list[str]) -> str:
        """Return the row's values in `columns`, formatted for a message."""
        return ", ".join(f"{name} '{self.table[name][row].as_py()}'" for name in columns)

    @cached_property
    def position(self) -> np.ndarray:
        """The rank among the positions that the policy fills, counted from 0."""
        return self.get_codes("position") - 1

    @property
    def logged_position(self) -> np.ndarray:
        """The rank among all positions, pinned or not, counted from 0."""
        if self.has_column(LOGGED_POSITION_COLUMN):
            return self.get_codes(LOGGED_POSITION_COLUMN) - 1
        return self.position

    @cached_property
    def sample_weight(self) -> np.ndarray:
        """The inverse of each row's probability of being logged."""
        if self.has_column(WEIGHT_COLUMN):
            return self.get_values(WEIGHT_COLUMN)
        return np.ones(len(self))

    @cached_property
    def unit_offsets(self) -> np.ndarray:
        """The first row of each unit, followed by the row count. Shape (unit_count + 1,)."""
        return find_run_offsets(self.get_values("_unit"))

    @property
    def bucket_range(self) -> tuple[int, int]:
        """The half-open range of the rows' buckets."""
        buckets = self.get_values("_bucket")
        return int(buckets[0]), int(buckets[-1]) + 1

    def compute_row_hashes(self) -> np.ndarray:
        """Return a hash of each row that is independent of the files' order and format."""
        columns = ["_unit", "request_id", "timestamp", "position", "item_id"]
        return hash_values(encode_rows(self.table, columns))

    def split(self, count: int) -> Iterator[Impressions]:
        """Yield up to `count` slices of about equal length, each of whole buckets."""
        offsets = find_run_offsets(self.get_values("_bucket"))
        bounds = np.unique(offsets[offsets.searchsorted(np.linspace(0, len(self), count + 1))])
        for start, stop in pairwise(bounds):
            length = stop - start
            yield self if length == len(self) else Impressions(self.table.slice(start, length))


def assign_units(
    table: pa.Table, first_row: int, anonymous_users: Sequence[str] = ()
) -> tuple[pa.Table, np.ndarray]:
    """Return `table` with `_row` (counted from `first_row`) and `_unit`, and each row's bucket.

    Duplicate rows share a bucket. Each request of one of `anonymous_users` is a unit.
    """
    row_indices = np.arange(first_row, first_row + len(table))
    if unit_column := get_unit_column(table.column_names):
        units = encode_ids(table[unit_column])
        if anonymous_users:
            columns = get_request_columns(table.column_names)
            requests = row_indices if columns == ["user_id"] else encode_rows(table, columns)
            units = np.where(_are_anonymous(units, anonymous_users), requests, units)
    elif "timestamp" in table.column_names:
        units = encode_rows(table, ["timestamp", "position", "item_id"])
    else:
        units = row_indices
    table = table.append_column("_row", pa.array(row_indices))
    return table.append_column("_unit", pa.array(units)), assign_buckets(units)


def compute_table_buckets(table: pa.Table, layout: LogLayout) -> np.ndarray:
    """Return the bucket of the log rows that match each row of a table with the log's unit column.

    An anonymous user's rows get SHARED_BUCKET unless the table identifies their request.
    """
    units = encode_ids(table[layout.unit_column])
    buckets = assign_buckets(units)
    if layout.anonymous_users:
        columns = get_request_columns(layout.columns)
        has_request = "request_id" in columns and "request_id" in table.column_names
        request_buckets = (
            assign_buckets(encode_rows(table, columns)) if has_request else SHARED_BUCKET
        )
        buckets = np.where(_are_anonymous(units, layout.anonymous_users), request_buckets, buckets)
    return buckets


def get_request_columns(columns: Collection[str]) -> list[str]:
    """Return those of `columns` that identify a request: the user, and the request id or time."""
    names = ("user_id", "request_id" if "request_id" in columns else "timestamp")
    return [name for name in names if name in columns]


def encode_rows(table: pa.Table, columns: list[str]) -> np.ndarray:
    """Return an int64 code for each row, from those of `columns` that the table has."""

    def encode_column(column: pa.ChunkedArray) -> np.ndarray:
        if pa.types.is_timestamp(column.type) or pa.types.is_integer(column.type):
            return column.cast(pa.int64()).fill_null(0).to_numpy()
        return encode_ids(column)

    codes = [encode_column(table[name]) for name in columns if name in table.column_names]
    return combine_codes(codes, len(table))


def _are_anonymous(user_codes: np.ndarray, anonymous_users: Sequence[str]) -> np.ndarray:
    return np.isin(user_codes, encode_ids(pa.array(anonymous_users)))
