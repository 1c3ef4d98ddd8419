"""Reads the log in canonical form: one row for each item shown, with fixed names and types."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.errors import InputError
from offab.log.columns import ColumnSpec, LogColumnKind, build_column_specs, resolve_columns
from offab.log.item_lists import ItemLists
from offab.log.scan import SourceBatch, filter_keeping_nulls, scan_partition
from offab.log.source_days import SourceDays
from offab.log.spec import LogSpec
from offab.sources.base import Partition
from offab.sources.formats.reader import Reader
from offab.sources.parsing import (
    Column,
    ColumnValueError,
    find_first_value,
    is_list,
    to_ids,
    to_keys,
    to_numbers,
    to_text,
    with_columns,
)
from offab.sources.parsing.timestamps import to_timestamps
from offab.sources.time_range import TimeRange
from offab.storage.partitioning import LOGGED_POSITION_COLUMN, UNMATCHED_COLUMN_PREFIX

_ROWS_PER_BATCH, _REQUESTS_PER_BATCH = 2**18, 2**16
_PER_ITEM_KINDS = ("number", "position", "flag", "optional_number")


def read_log(
    spec: LogSpec, partition: Partition, source_days: SourceDays | None = None
) -> Iterator[pa.Table]:
    """Yield the partition's rows in the window, without those at log.pinned_positions.

    Empty values are nulls, which the quality checks report. Metrics under log.responses are added
    later, by `attribution.append_responses`. `source_days` is as in `scan_partition`.
    """
    settings = spec.settings
    pinned = np.unique(settings.pinned_positions).astype(np.int32) + 1 - settings.first_position
    for table in read_impressions(spec, [partition], spec.window, source_days):
        if len(pinned):
            table = _drop_pinned_positions(table, pinned)
        if len(table):
            yield table


def read_impressions(
    spec: LogSpec,
    partitions: Iterable[Partition],
    time_range: TimeRange | None,
    source_days: SourceDays | None = None,
) -> Iterator[pa.Table]:
    """Yield every impression in `time_range`, pinned or not, in non-empty tables."""
    settings, columns = spec.settings, build_column_specs(spec)
    expected_columns = [column.source_column for column in columns.values()]
    expected_columns += filter(None, [settings.columns.timestamp, settings.items])
    for partition in partitions:
        tables = scan_partition(
            spec,
            settings,
            partition,
            time_range,
            partial(_resolve_columns_in_range, spec, columns, time_range),
            partial(_to_canonical_table, spec, columns),
            _REQUESTS_PER_BATCH if settings.items else _ROWS_PER_BATCH,
            expected_columns,
            source_days=source_days,
        )
        yield from filter(len, tables)


def read_timestamps(
    spec: LogSpec, time_range: TimeRange | None, ends_only: bool = False
) -> Iterator[Column]:
    """Yield the non-null timestamps of all partitions or, with `ends_only`, the first and last."""
    partitions = spec.list_partitions(spec.settings, time_range)
    if ends_only:
        partitions = [*partitions[:1], *partitions[1:][-1:]]
    for table in read_impressions(spec.minimal, partitions, time_range):
        if "timestamp" in table.column_names:
            yield table["timestamp"].drop_null()


def require_unambiguous_column(spec: LogSpec, partitions: Iterable[Partition], name: str) -> None:
    """Raise InputError if `name` matches several columns of the first file that has rows."""
    probe_spec = replace(spec.minimal, optional_label_columns=[name])
    next(read_impressions(probe_spec, partitions, spec.window), None)


def _resolve_columns_in_range(
    spec: LogSpec, columns: dict[str, ColumnSpec], time_range: TimeRange | None, reader: Reader
) -> dict[str, str]:
    """As `resolve_columns`, but a file with no row in `time_range` needs only its timestamp."""
    try:
        return resolve_columns(spec, columns, reader)
    except InputError:
        names = resolve_columns(spec, {}, reader)
        if "timestamp" in names:
            is_outside = time_range and not _has_row_in_range(spec, reader, names, time_range)
        else:
            is_outside = bool(reader.day and spec.days and reader.day not in spec.days)
        if is_outside:
            return names
        raise


def _has_row_in_range(
    spec: LogSpec, reader: Reader, names: dict[str, str], time_range: TimeRange
) -> bool:
    """A null or unparsable timestamp counts as in range."""
    timezone, column = spec.get_source_timezone(spec.settings), names["timestamp"]
    for table in reader.read_batches([column]):
        try:
            timestamps = to_timestamps(table[column], timezone, spec.settings.timestamp_format)
        except ColumnValueError:
            return True
        is_outside = pc.or_(
            pc.less(timestamps, time_range.start), pc.greater_equal(timestamps, time_range.end)
        )
        if not pc.all(is_outside.fill_null(False)).as_py():
            return True
    return False


def to_positions(column: Column, first_position: int) -> Column:
    """Return int32 positions counted from 1, for a column that counts from `first_position`."""
    if pa.types.is_integer(column.type):
        with suppress(pa.ArrowInvalid):
            return pc.add(column.cast(pa.int32()), pa.scalar(1 - first_position, pa.int32()))
    numbers = to_numbers(column)
    numbers = pc.if_else(pc.is_nan(numbers), None, numbers)
    is_invalid = pc.or_(
        pc.not_equal(pc.floor(numbers), numbers), pc.greater(pc.abs(numbers), 2.0**30)
    )
    if (example := find_first_value(column, is_invalid)) is not None:
        raise ColumnValueError(
            f"holds {example}, which isn't a position in a list. "
            f"Use integers from {first_position}."
        )
    return pc.add(numbers, 1.0 - first_position).cast(pa.int32())


def _drop_pinned_positions(table: pa.Table, pinned: np.ndarray) -> pa.Table:
    """`position` becomes the rank among the other positions. `pinned` is sorted."""
    table = filter_keeping_nulls(table, pc.invert(pc.is_in(table["position"], pa.array(pinned))))
    logged = table["position"]
    pinned_above = pa.array(pinned.searchsorted(logged.fill_null(0).to_numpy()), pa.int32())
    return with_columns(
        table, position=pc.subtract(logged, pinned_above), **{LOGGED_POSITION_COLUMN: logged}
    )


def _to_canonical_table(
    spec: LogSpec, column_specs: dict[str, ColumnSpec], batch: SourceBatch
) -> pa.Table:
    settings, table, decimal_comma = spec.settings, batch.table, batch.decimal_comma
    items_column = settings.items and batch.source_columns["item_id"]
    lists = batch.convert_column("item_id", ItemLists, items_column)
    columns = {
        name: lists.repeat_per_item(table[name])
        for name in table.column_names
        if name == "timestamp" or name not in batch.source_columns  # these need no conversion
    }

    def convert_to_items(column: Column, name: str) -> dict[str, Column]:
        kind = column_specs[name].kind
        if kind == "chosen":
            responses, unmatched = lists.match_chosen_items(columns["item_id"], column)
            return {name: responses, UNMATCHED_COLUMN_PREFIX + name: unmatched}
        if settings.items and (name == "item_id" or _is_per_item(column, kind, decimal_comma)):
            values = lists.flatten_aligned(column, decimal_comma and name != "item_id")
            return {name: _convert_values(values, kind, spec, decimal_comma)}
        return {name: lists.repeat_per_item(_convert_values(column, kind, spec, decimal_comma))}

    for name, column_spec in column_specs.items():
        if name not in batch.source_columns:
            continue
        try:
            columns |= batch.convert_column(name, convert_to_items, name)
        except InputError:
            if column_spec.remedy or name == "position":
                raise
            # An invalid optional column belongs to one candidate, and must not stop the others.
            data_type = "float64" if column_spec.kind == "optional_number" else "str"
            columns[name] = pa.nulls(len(lists.row_indices), data_type)
    if "" in settings.anonymous_users and columns["user_id"].null_count:
        columns["user_id"] = columns["user_id"].cast(pa.string()).fill_null("")
    if "position" not in columns:
        columns["position"] = lists.compute_positions()
    return pa.table(columns)


def _is_per_item(column: Column, kind: LogColumnKind, decimal_comma: bool) -> bool:
    """Return whether a column of requests holds a list with one value for each item."""
    if kind in _PER_ITEM_KINDS or is_list(column):
        return True
    if kind != "request_or_item_number":
        return False
    return to_numbers(column, decimal_comma=decimal_comma, lenient=True).null_count == len(column)


def _convert_values(
    column: Column, kind: LogColumnKind, spec: LogSpec, decimal_comma: bool
) -> Column:
    match kind:
        case "raw":
            return column
        case "key":
            return to_keys(column)
        case "label":
            return to_ids(column)
        case "feature":
            return to_text(column)
        case "position":
            return to_positions(column, spec.settings.first_position)
    numbers = to_numbers(column, decimal_comma=decimal_comma, lenient=kind == "optional_number")
    return pc.greater(pc.abs(numbers), 0).fill_null(False) if kind == "flag" else numbers
