"""Reads `log.pool`, in any of its accepted layouts, as one row of lists per request."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.config.log import LogSettings
from offab.config.pool import PoolSettings
from offab.config.source import SourceSettings
from offab.errors import InputError
from offab.kernels import hashing
from offab.limits import MAX_POOL
from offab.log.columns import resolve_request_columns
from offab.log.impressions import encode_rows, get_request_columns
from offab.log.pool_features import drop_text_of_fractions, to_feature
from offab.log.scan import SourceBatch, scan_partition
from offab.log.spec import LogSpec
from offab.sources.base import Partition
from offab.sources.formats.reader import Reader, normalize_column_name
from offab.sources.parsing import (
    Column,
    ColumnValueError,
    get_list_lengths,
    is_list,
    is_text,
    to_keys,
    to_lists,
)

# A stored column with one of these names is never a feature.
RESERVED_COLUMNS = frozenset(
    {"user_id", "request_id", "item_id", "timestamp", "day", "context", "_bucket", "_source"}
)
_REQUESTS_PER_READ, _ENTRIES_PER_READ = 2**10, 2**18
_BYTES_PER_TABLE = 2**25
_REMEDY = "Correct log.pool, or give the column's name under log.pool.columns."


@dataclass(frozen=True)
class PoolSpec:
    """What to read from `log.pool`."""

    log: LogSettings
    log_spec: LogSpec
    log_partitions: Sequence[Partition]
    response_columns: Collection[str]  # observed after the request, so they can't be features
    request_features: Collection[str]  # log columns that describe the request and not an item
    requested_features: Collection[str] | None  # None to read all
    needs_text: bool = True  # whether a model or a function may take any feature as text


@dataclass(frozen=True)
class PoolReader:
    """Reads partitions of pools, and records which features exist and which are unusable."""

    pool: PoolSettings
    spec: PoolSpec
    keys: list[str]  # the columns that identify a request
    errors_by_feature: dict[str, str] = field(default_factory=dict)
    feature_names: set[str] = field(default_factory=set)  # including those not requested
    _untyped_files: set[str] = field(default_factory=set)  # all their values are text, as in CSV
    _record_columns: dict[str, str] = field(default_factory=dict)  # by file: the list of records

    @property
    def source(self) -> SourceSettings:
        return SourceSettings(path=self.pool.path) if self.pool.path else self.spec.log

    @property
    def has_untyped_files(self) -> bool:
        return bool(self._untyped_files)

    def get_stored_name(self, name: str) -> str:
        return self.pool.columns.get(name, name)

    def read_partition(self, partition: Partition) -> Iterator[pa.Table]:
        """Yield tables of the keys, and of a list column for item_id and for each feature."""
        log_spec = self.spec.log_spec
        tables = scan_partition(
            log_spec,
            self.source,
            partition,
            log_spec.window,
            self._resolve_columns,
            self._convert_batch,
            _REQUESTS_PER_READ if self.pool.items else _ENTRIES_PER_READ,
            [self._item_column, *(self.spec.requested_features or ())],
        )
        # Reads are small because pools may be wide. They are concatenated because each table that
        # is spilled has a fixed cost.
        for _, same_schema_tables in groupby(filter(len, tables), lambda table: table.schema):
            buffer, byte_count = [], 0
            for table in same_schema_tables:
                buffer.append(table)
                if (byte_count := byte_count + table.nbytes) >= _BYTES_PER_TABLE:
                    yield pa.concat_tables(buffer)
                    buffer, byte_count = [], 0
            if buffer:
                yield pa.concat_tables(buffer)

    @property
    def _item_column(self) -> str:
        return self.pool.items or self.get_stored_name("item_id")

    def _resolve_columns(self, reader: Reader) -> dict[str, str]:
        """Return the stored name of each key, of item_id and of each requested feature."""
        if reader.is_untyped:
            self._untyped_files.add(reader.name)
        if self.pool.path:
            id_columns = {
                name: reader.require_column(self.get_stored_name(name), _REMEDY)
                for name in self.keys
            }
        else:
            id_columns = resolve_request_columns(self.spec.log_spec, reader)
        item_column = reader.require_column(self._item_column, _REMEDY)
        fields = {name: f"{item_column}.{name}" for name in _iter_fields(reader, item_column)}
        if fields:
            self._record_columns[reader.name] = item_column
            log_item_field = self.spec.log.columns.item_id.rpartition(".")[2]
            uses_log_field = log_item_field in fields and "item_id" not in fields
            default_field = log_item_field if uses_log_field else "item_id"
            item_field = self.pool.columns.get("item_id") or default_field
            id_columns["item_id"] = reader.require_column(f"{item_column}.{item_field}", _REMEDY)
        else:
            id_columns["item_id"] = item_column
        columns = {name: name for name in reader.columns if name != item_column} | fields
        columns |= {
            name: columns.pop(stored_name)
            for name, stored_name in self.pool.columns.items()
            if stored_name in columns
        }
        return self._select_features(reader, columns, id_columns.values()) | id_columns

    def _select_features(
        self, reader: Reader, columns: dict[str, str], id_columns: Collection[str]
    ) -> dict[str, str]:
        log, requested, features = self.spec.log, self.spec.requested_features, {}
        outcomes = [*self.spec.response_columns, *log.chosen.values(), log.weight, log.pinned]
        outcomes += [log.columns.position, log.items]
        outcome_names = {_normalize_leaf_name(name) for name in outcomes if name}
        for name, stored_name in columns.items():
            if name in RESERVED_COLUMNS or stored_name in id_columns:
                continue
            if name.startswith("__index_level_"):  # written by pandas
                continue
            if _normalize_leaf_name(stored_name) in outcome_names:
                self.errors_by_feature[name] = (
                    f"Column '{stored_name}' is known only after the request, so no policy may "
                    "use it."
                )
                continue
            self.feature_names.add(name)
            if requested is None or name in requested:
                features[name] = reader.require_column(stored_name, _REMEDY)
        return features

    def _convert_batch(self, batch: SourceBatch) -> pa.Table:
        keys = pa.table({name: batch.convert_column(name, to_keys) for name in self.keys})
        request_codes = encode_rows(keys, self.keys)
        if self.pool.items:
            sizes = get_list_lengths(batch.convert_column("item_id", to_lists))
            # A log with one row per impression may repeat the request's pool on each row.
            nonempty_rows = np.flatnonzero(sizes)
            first_rows = nonempty_rows[hashing.find_run_offsets(request_codes[nonempty_rows])[:-1]]
            if len(first_rows) < len(keys):
                batch = replace(batch, table=batch.table.take(first_rows))
            sizes = sizes[first_rows]
        else:
            offsets = hashing.find_run_offsets(request_codes)
            first_rows, sizes = offsets[:-1], np.diff(offsets)
        table, offsets = keys.take(first_rows), np.r_[0, sizes.cumsum()]
        if not len(table):
            return table
        columns = {"item_id": batch.convert_column("item_id", self._convert_items, sizes)}
        for name in batch.source_columns.keys() - RESERVED_COLUMNS:
            try:
                columns[name] = batch.convert_column(
                    name, self._convert_feature, batch, batch.source_columns[name], sizes
                )
            except InputError as error:
                self.errors_by_feature[name] = str(error)
        for name in batch.source_columns:
            if name in columns:
                values = columns[name]
                values = values if self.spec.needs_text else drop_text_of_fractions(values)
                table = table.append_column(name, to_list_array(offsets, values))
        return table

    def _convert_items(self, column: Column, sizes: np.ndarray) -> Column:
        if sizes.max() > MAX_POOL:
            raise ColumnValueError(
                f"holds a pool of {sizes.max():,} items, and the limit is {MAX_POOL:,}. "
                "Keep only the top-ranked items."
            )
        items = to_keys(pc.list_flatten(to_lists(column)) if self.pool.items else column)
        if items.null_count:
            raise ColumnValueError("holds an item with no id. Fill it in, or remove the item.")
        return items

    def _convert_feature(
        self, column: Column, batch: SourceBatch, stored_name: str, sizes: np.ndarray
    ) -> Column:
        """Return one value for each item of each pool. A per-request value is repeated."""
        is_untyped = batch.source_name in self._untyped_files
        record_column = self._record_columns.get(batch.source_name)
        if not self.pool.items:
            return to_feature(column, is_untyped, batch.decimal_comma)
        if record_column and stored_name.startswith(f"{record_column}."):
            return to_feature(_flatten_parallel_lists(column, sizes))
        if is_list(column):
            if record_column:  # the list may be parallel to the shown items and not to the pool
                raise ColumnValueError("is a list outside the pool's records. Move it into them.")
            return to_feature(_flatten_parallel_lists(column, sizes))
        if is_text(column) and not record_column:
            with suppress(ColumnValueError):  # otherwise it is one string per request
                lists = to_lists(column, decimal_comma=batch.decimal_comma)
                return to_feature(_flatten_parallel_lists(lists, sizes), True, batch.decimal_comma)
        has_row_per_request = self.spec.log.items or self.pool.path
        if not (has_row_per_request or stored_name in self.spec.request_features):
            raise ColumnValueError(
                "may describe the item that was shown, and not the pool's. If it describes the "
                "request, list it under reward_model.features."
            )
        values = to_feature(column, is_untyped, batch.decimal_comma)
        return values.take(np.repeat(np.arange(len(sizes)), sizes))


def create_pool_reader(
    spec: PoolSpec, log_columns: Collection[str]
) -> tuple[PoolReader, Sequence[Partition]]:
    """Return a reader and the partitions that hold the window's pools.

    A separate table of pools is keyed by request_id alone if it has no column user_id.
    """
    if spec.log.pool is None:
        raise InputError(
            "the policy ranks each request's pool, but offab.yaml has no log.pool. Set it to the "
            "column or the table that holds the pools."
        )
    if "request_id" not in log_columns:
        raise InputError(
            "log.pool is keyed by request, but the log has no request_id. Add a column that "
            "identifies each request, and give its name as log.columns.request_id."
        )
    reader = PoolReader(spec.log.pool, spec, get_request_columns(log_columns))
    if not reader.pool.path:
        return reader, spec.log_partitions
    partitions = spec.log_spec.list_partitions(reader.source, spec.log_spec.window)
    source = spec.log_spec.create_source(reader.source)
    expected_columns = [reader.get_stored_name("request_id")]
    for partition in partitions:
        for reader_context in source.open_readers(partition, expected_columns).values():
            with reader_context as file_reader:
                if not file_reader.is_empty:
                    if not file_reader.find_column(reader.get_stored_name("user_id")):
                        reader = replace(reader, keys=["request_id"])
                    return reader, partitions
    return reader, partitions


def to_list_array(offsets: np.ndarray, values: Column) -> pa.Array:
    """Return the large list array whose list i is `values[offsets[i]:offsets[i + 1]]`."""
    array = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    return pa.LargeListArray.from_arrays(offsets, array)


def _normalize_leaf_name(column: str) -> str:
    return normalize_column_name(column.rpartition(".")[2])


def _iter_fields(reader: Reader, column: str) -> Iterator[str]:
    """Yield the leaf fields of the records in `column`, with dotted names for nested ones."""
    for name in reader.list_fields(column):
        children = list(_iter_fields(reader, reader.require_column(f"{column}.{name}", _REMEDY)))
        yield from [f"{name}.{child}" for child in children] or [name]


def _flatten_parallel_lists(lists: Column, pool_sizes: np.ndarray) -> Column:
    lengths = get_list_lengths(lists)
    if len(mismatches := np.flatnonzero(lengths != pool_sizes)):
        row = mismatches[0]
        raise ColumnValueError(
            f"lists {lengths[row]} values for a pool of {pool_sizes[row]} items. "
            "Give one value for each item of the pool."
        )
    return pc.list_flatten(lists)
