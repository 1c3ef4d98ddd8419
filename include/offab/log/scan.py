"""Reads the rows of one partition that lie in a time range, as batches of unconverted columns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from itertools import groupby
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from offab.config.source import SourceSettings
from offab.errors import InputError
from offab.log.source_days import SourceDays
from offab.log.spec import LogSpec
from offab.sources.base import Partition
from offab.sources.formats.reader import BATCH_ROWS, Reader
from offab.sources.parsing import (
    Column,
    ColumnValueError,
    add_column_context,
    find_first_value,
    with_columns,
)
from offab.sources.parsing.timestamps import to_days, to_timestamps
from offab.sources.time_range import TimeRange

SOURCE_COLUMN = "_source"  # the name of each row's file or query
_MIN_CONVERSION_ROWS = 2**16


@dataclass(frozen=True)
class SourceBatch:
    """Rows under their canonical column names, with the source's values and types."""

    source_name: str  # for messages
    source_columns: dict[str, str]  # the source's name for each column
    decimal_comma: bool
    table: pa.Table  # also has SOURCE_COLUMN and, if it is known, `day`
    excluded_timestamps: Column | None = None  # unparsed, of the rows that `where` excludes

    def convert_column[T](
        self, name: str, convert: Callable[..., T], *args: Any, **kwargs: Any
    ) -> T:
        """Return `convert(column, ...)`, naming the source and the column in any error."""
        with add_column_context(self.source_name, self.source_columns[name]):
            return convert(self.table[name], *args, **kwargs)


def scan_partition[T](
    spec: LogSpec,
    source_settings: SourceSettings,
    partition: Partition,
    time_range: TimeRange | None,
    resolve_columns: Callable[[Reader], dict[str, str]],
    convert: Callable[[SourceBatch], T],
    batch_size: int = BATCH_ROWS,
    expected_columns: Sequence[str] = (),
    convert_excluded: Callable[[Column], T] | None = None,
    source_days: SourceDays | None = None,
) -> Iterator[T]:
    """Yield `convert(batch)` for the rows in `time_range` that the source's `where` selects.

    Rows with a null timestamp are kept, so that the quality checks can report them. No value of a
    row that `where` excludes can cause an error.

    Args:
        resolve_columns: Returns the source's name for each column to read. The column that it
            calls `timestamp` is parsed before `convert` gets it.
        expected_columns: Helps to find a CSV header below a title.
        convert_excluded: If given, its results for the parsable timestamps of the rows that
            `where` excludes are yielded too.
        source_days: Is widened to the days of the rows, whether in `time_range` or not.
    """
    source_days = source_days or SourceDays()
    expected_columns = [*expected_columns, *source_settings.where]
    readers = spec.create_source(source_settings).open_readers(partition, expected_columns)
    reader_names = pa.array(list(readers))

    def read_batches() -> Iterator[SourceBatch]:
        for index, reader_context in enumerate(readers.values()):
            with reader_context as reader:
                if reader.is_empty:
                    continue
                names, day = resolve_columns(reader), reader.day
                if "timestamp" in names:
                    if time_range and reader.push_down_time_range(names["timestamp"], time_range):
                        source_days.include()
                elif day:
                    source_days.include(day, day)
                    if spec.days and day not in spec.days:
                        continue
                for columns, excluded_timestamps in _read_selected_rows(
                    reader, names, source_settings.where, batch_size, bool(convert_excluded)
                ):
                    row_count = len(next(iter(columns.values())))
                    indices = pa.repeat(pa.scalar(index, pa.int16()), row_count)
                    columns[SOURCE_COLUMN] = pa.DictionaryArray.from_arrays(
                        indices, reader_names, safe=False
                    )
                    if day:
                        columns["day"] = pa.repeat(pa.scalar(day, pa.date32()), row_count)
                    yield SourceBatch(
                        reader.name,
                        names,
                        reader.decimal_comma,
                        pa.table(columns),
                        excluded_timestamps,
                    )
                reader.raise_if_changed()

    def convert_excluded_rows(batch: SourceBatch) -> Iterator[T]:
        if convert_excluded and batch.excluded_timestamps is not None:
            with suppress(InputError):
                excluded = replace(batch, table=pa.table({"timestamp": batch.excluded_timestamps}))
                excluded = _filter_by_time(spec, source_settings, partition, excluded, time_range)
                yield convert_excluded(excluded.table["timestamp"].drop_null())

    def convert_together(batches: list[SourceBatch]) -> list[T]:
        merged = replace(batches[0], table=pa.concat_tables(batch.table for batch in batches))
        try:
            merged = _filter_by_time(
                spec, source_settings, partition, merged, time_range, source_days
            )
            return [convert(merged)] if len(merged.table) else []
        except InputError:
            if len(batches) == 1:
                raise
        # Separately, the batches may be valid. If one isn't, the error then names its file.
        return [result for batch in batches for result in convert_together([batch])]

    # Each conversion has a fixed cost, so the batches of small files are concatenated.
    for _, compatible_batches in groupby(
        read_batches(),
        lambda batch: (batch.source_columns, batch.decimal_comma, batch.table.schema),
    ):
        buffer, row_count = [], 0
        for batch in compatible_batches:
            yield from convert_excluded_rows(batch)
            if not len(batch.table):
                continue
            buffer.append(replace(batch, excluded_timestamps=None))
            row_count += len(batch.table)
            if row_count >= min(batch_size, _MIN_CONVERSION_ROWS):
                yield from convert_together(buffer)
                buffer, row_count = [], 0
        if buffer:
            yield from convert_together(buffer)


def filter_keeping_nulls(table: pa.Table, mask: Column) -> pa.Table:
    """Return the rows where `mask` is true or null. The quality checks report the latter."""
    return table if pc.all(mask, min_count=0).as_py() else table.filter(mask.fill_null(True))


def _read_selected_rows(
    reader: Reader,
    names: dict[str, str],
    where: dict[str, str | bool],
    batch_size: int,
    keep_excluded: bool,
) -> Iterator[tuple[dict[str, Column], Column | None]]:
    """Yield the selected rows' columns and, if `keep_excluded`, the other rows' timestamps."""
    reader.set_where(where)
    for table in reader.read_stored_batches(names.values(), batch_size):
        excluded_timestamps = None
        if where:
            is_selected = reader.match_where(table)
            if keep_excluded:
                with suppress(InputError):
                    excluded = table.filter(pc.invert(is_selected))
                    excluded_timestamps = reader.extract_columns(excluded, [names["timestamp"]])[0]
            table = table.filter(is_selected)
        table = reader.extract_columns(table, names.values())
        yield {name: table[column] for name, column in names.items()}, excluded_timestamps


def _filter_by_time(
    spec: LogSpec,
    source_settings: SourceSettings,
    partition: Partition,
    batch: SourceBatch,
    time_range: TimeRange | None,
    source_days: SourceDays | None = None,
) -> SourceBatch:
    """Return the rows in `time_range`, with `timestamp` parsed and `day` derived from it."""
    if "timestamp" not in batch.source_columns:
        return batch
    timestamps = batch.convert_column(
        "timestamp",
        to_timestamps,
        spec.get_source_timezone(source_settings),
        source_settings.timestamp_format,
    )
    if partition.time_range and not pa.types.is_temporal(batch.table["timestamp"].type):
        batch.convert_column("timestamp", _reject_out_of_range, timestamps, partition.time_range)
    if source_days and timestamps.null_count < len(timestamps):
        source_days.include(*_compute_day_range(timestamps, spec.settings.timezone))
    table = with_columns(batch.table, timestamp=timestamps)
    # A query with BETWEEN returns midnight for two days, so its own range is applied again.
    for start, end in filter(None, [time_range, partition.time_range]):
        column = table["timestamp"]
        is_in_range = pc.and_(pc.greater_equal(column, start), pc.less(column, end))
        table = filter_keeping_nulls(table, is_in_range)
    days = to_days(table["timestamp"], spec.settings.timezone)
    return replace(batch, table=with_columns(table, day=days))


def _compute_day_range(timestamps: Column, timezone: str) -> tuple[date, date]:
    """Return the first and the last day, or all days if one is beyond the range of `date`."""
    bounds = pa.array(list(pc.min_max(timestamps).values()), timestamps.type)
    try:
        first, last = (bound.astimezone(ZoneInfo(timezone)).date() for bound in bounds.to_pylist())
    except OverflowError, ValueError:
        return date.min, date.max
    return first, last


def _reject_out_of_range(column: Column, timestamps: Column, time_range: TimeRange) -> None:
    """A database that compares timestamps as text ignores their offsets, which shifts the range."""
    is_outside = pc.or_(
        pc.less(timestamps, time_range.start), pc.greater(timestamps, time_range.end)
    )
    if (example := find_first_value(column, is_outside)) is not None:
        raise ColumnValueError(
            f"holds {example!r}, which isn't between :start ({time_range.start}) and :end "
            f"({time_range.end}), so rows would be lost at the window's edge. Compare it as a "
            "time: in SQLite, write datetime(timestamp), and set log.clock to UTC."
        )
