"""Typed columns from any source: model tables, features, online results and the like."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from offab.config.source import SourceSettings
from offab.errors import InputError
from offab.sources.base import Partition, TableSource
from offab.sources.factory import create_snapshot_source, create_source
from offab.sources.files import File, require_files
from offab.sources.formats.reader import Reader
from offab.sources.parsing import (
    Column,
    ColumnValueError,
    add_column_context,
    decode_dictionary,
    find_first_value,
    replace_list_values,
    to_ids,
    to_lists,
    to_numbers,
    to_text,
    with_columns,
)
from offab.sources.parsing.explode import explode_lists
from offab.sources.parsing.timestamps import to_days, to_timestamps
from offab.sources.patterns import has_date_placeholder
from offab.sources.versions import require_current_versions

ColumnKind = Literal["id", "number", "number_or_nan", "day", "timestamp", "vector", "feature"]


def read_table(
    location: str | SourceSettings,
    root: Path,
    columns: Mapping[str, ColumnKind],
    *,
    optional: Collection[str] = (),
    rename: Mapping[str, str] = {},
    other_columns_kind: ColumnKind | None = None,
    days: Sequence[date] | None = None,
    remedy: str = "Rename the column, or give its name under `columns`.",
    zone: str = "UTC",
    allow_empty: bool = False,
    explode: str | None = None,
) -> Iterator[pa.Table]:
    """Yield `columns` of a table, in batches of up to about a million rows.

    | Kind | Arrow type |
    | id | an integer type unchanged, or else string |
    | number | float32 unchanged, or else float64; NaN and infinity aren't rejected |
    | number_or_nan | as number, with NaN for null |
    | day, timestamp | date32; timestamp[us, UTC] |
    | vector | a list of numbers |
    | feature | float64 if numeric, or else string; the only kind that may hold nulls |

    Args:
        location: A path or pattern, or the settings of any source.
        root: The directory that relative paths start at.
        columns: The kind of each column. Names match in any letter case, and a dotted name
            selects a field of a record.
        optional: Columns that are left out if the table lacks them.
        rename: The table's name for a requested column.
        other_columns_kind: If set, the remaining columns are read too, as this kind.
        days: For a daily table, read only the versions in effect on these days. A daily table
            always gets a `day` column.
        remedy: Ends the error message about a missing column.
        zone: The time zone of timestamps that have no offset.
        allow_empty: Whether a table with no rows is valid.
        explode: A column that may hold lists. Each element then becomes a row, with the elements
            of the parallel lists.
    """
    source, row_count = create_source(location, root), 0
    first_schema: tuple[str, list[str]] | None = None
    kinds = {
        name: kind for name, kind in columns.items() if not (source.is_daily and name == "day")
    }
    expected_columns = [rename.get(name, name) for name in kinds]
    for partition in _list_effective_partitions(source, days):
        for reader_context in source.open_readers(partition, expected_columns).values():
            with reader_context as reader:
                if reader.is_empty:
                    continue
                reader.set_where({} if isinstance(location, str) else location.where)
                source_columns = {
                    name: reader.require_column(rename.get(name, name), remedy)
                    for name in kinds
                    if name not in optional or name in rename or reader.find_column(name)
                }
                if other_columns_kind:
                    source_columns |= _resolve_other_columns(reader, source_columns)
                first_schema = first_schema or (reader.name, list(source_columns))
                _require_same_columns(*first_schema, reader.name, source_columns)
                selection = {
                    name: (source_columns[name], kinds.get(name) or other_columns_kind)
                    for name in first_schema[1]
                }
                for table in _read_converted(reader, selection, zone, explode):
                    row_count += len(table)
                    if source.is_daily:
                        table = with_columns(table, day=pa.repeat(reader.day, len(table)))
                    yield table
                reader.raise_if_changed()
    if not (row_count or allow_empty):
        raise InputError(f"{source.name} is empty: it has no rows. Export it again.")


def list_table_files(path: str, root: Path, days: Sequence[date] | None) -> list[File]:
    """Return the files that `path` matches or, for a {date} pattern, those in effect on `days`.

    A Delta or Iceberg table has none, since its data files alone don't give its rows.
    """
    if create_snapshot_source(path, root):
        return []
    files = require_files(path, root)
    if not (days and has_date_placeholder(path)):
        return files
    effective_days = _select_effective_days(path, {file.day for file in files if file.day}, days)
    return [file for file in files if file.day in effective_days]


def _list_effective_partitions(source: TableSource, days: Sequence[date] | None) -> list[Partition]:
    partitions = source.list_partitions()
    if not (days and source.is_daily):
        return partitions
    version_days = {day for partition in partitions for day in partition.days or ()}
    effective_days = _select_effective_days(source.name, version_days, days)
    return [partition for partition in partitions if effective_days & set(partition.days or ())]


def _select_effective_days(name: str, version_days: set[date], days: Sequence[date]) -> set[date]:
    """Return the dates of the versions in effect on `days`. Each lasts until the next one."""
    first_day, last_day = min(days), max(days)
    start = max((day for day in version_days if day <= first_day), default=first_day)
    effective_days = {day for day in version_days if start <= day <= last_day}
    if not effective_days:
        raise InputError(
            f"{name} has no table for {last_day} or an earlier day; the first is for "
            f"{min(version_days)}. Export the tables that were in use during the window."
        )
    require_current_versions(name, version_days, days)
    return effective_days


def _resolve_other_columns(reader: Reader, source_columns: Mapping[str, str]) -> dict[str, str]:
    return {
        column.strip(): reader.require_column(column, "")
        for column in reader.stored_columns
        if not _is_dataframe_index(column)
        and column not in source_columns.values()
        and column.strip() not in source_columns
    }


def _is_dataframe_index(column: str) -> bool:
    return not column.strip() or column.startswith(("Unnamed: ", "__index_level_"))


def _require_same_columns(
    first_name: str, first_columns: Collection[str], name: str, columns: Collection[str]
) -> None:
    if mismatched := set(columns).symmetric_difference(first_columns):
        raise InputError(
            f"Only one of {first_name} and {name} has the column '{min(mismatched)}'. "
            "Give the files of one table the same columns."
        )


def _read_converted(
    reader: Reader,
    selection: Mapping[str, tuple[str, ColumnKind | None]],
    timezone: str,
    explode: str | None,
) -> Iterator[pa.Table]:
    """`selection` gives each output column's name in the source, and its kind."""
    row_offset = 0
    for batch in reader.read_batches(source_column for source_column, _ in selection.values()):
        if explode:
            batch = explode_lists(batch, selection[explode][0], reader.name)
        columns = {}
        for name, (source_column, kind) in selection.items():
            with add_column_context(reader.name, source_column):
                column = _convert_column(batch[source_column], kind, reader.decimal_comma, timezone)
                if column.null_count and kind != "feature":
                    row = row_offset + pc.index(column.is_null(), True).as_py() + 1
                    raise ColumnValueError(
                        f"is empty in row {row:,}. Fill it in, or remove the row."
                    )
            columns[name] = column
        row_offset += len(batch)
        yield pa.table(columns)


def _convert_column(
    column: Column, kind: ColumnKind | None, decimal_comma: bool, timezone: str = "UTC"
) -> Column:
    column = decode_dictionary(column)
    match kind:
        case "id":
            return column if pa.types.is_integer(column.type) else to_ids(column)
        case "number":
            is_float = column.type in (pa.float32(), pa.float64())
            return column if is_float else to_numbers(column, decimal_comma=decimal_comma)
        case "number_or_nan":
            return _convert_column(column, "number", decimal_comma).fill_null(float("nan"))
        case "day":
            return _to_dates(column)
        case "timestamp":
            return to_timestamps(column, timezone)
        case "vector":
            return _to_vectors(to_lists(column, decimal_comma=decimal_comma), decimal_comma)
    try:
        return to_numbers(column, decimal_comma=decimal_comma)
    except ColumnValueError:
        return to_text(column)


def _to_dates(column: Column) -> Column:
    days = to_days(to_timestamps(column), getattr(column.type, "tz", None) or "UTC")
    if not pa.types.is_temporal(column.type):
        # A small number, such as a weekday index, would be parsed as epoch seconds.
        example = find_first_value(column, pc.equal(days, date(1970, 1, 1)))
        if example is not None:
            raise ColumnValueError(
                f"holds {example}, which isn't a date. Write dates such as 2026-03-01."
            )
    return days


def _to_vectors(lists: Column, decimal_comma: bool) -> Column:
    if lists.null_count:
        return lists
    numbers = _convert_column(pc.list_flatten(lists), "number", decimal_comma)
    if numbers.null_count:
        raise ColumnValueError("holds a vector with a null element. Fill it in, or remove the row.")
    return replace_list_values(lists, numbers)
