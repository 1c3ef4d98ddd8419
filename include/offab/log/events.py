"""Reads the tables under log.responses as events."""

from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from offab.errors import InputError
from offab.kernels.hashing import encode_ids
from offab.log.impressions import encode_rows
from offab.log.reader import to_positions
from offab.log.scan import SourceBatch, scan_partition
from offab.log.spec import LogSpec
from offab.sources.base import Partition
from offab.sources.formats.reader import Reader
from offab.sources.parsing import Column, ColumnValueError, to_keys, to_numbers
from offab.sources.time_range import DAY

_VALUE_COLUMN = "_value"
_CODE_COLUMNS = ("key", "context", "item", "user_code")


def read_events(spec: LogSpec, metric: str, partition: Partition) -> Iterator[pa.Table]:
    """Yield tables of `key` (a code of the `match` columns), `t` (epoch microseconds) and `value`.

    The code's parts are there too: `item`, and `context` for the request or the user. `user_code`
    is null if the table has no valid user id. Rows that `where` excludes have only `t`, which
    still shows how far the table extends.
    """
    responses, first_position = spec.settings.responses[metric], spec.settings.first_position
    match_columns = spec.settings.get_match_columns(responses)
    remedy = f"Correct `columns`, `match` or `value` under log.responses.{metric}."
    # By default a table of responses names its columns as the log does.
    source_columns = {
        name: responses.columns.get(name) or spec.get_source_name(name)
        for name in ("timestamp", *match_columns)
    }

    def resolve_columns(reader: Reader) -> dict[str, str]:
        value_column = (
            reader.require_column(responses.value, remedy)
            if responses.value
            else reader.find_column(metric)
        )
        names = {
            name: reader.require_column(column, remedy) for name, column in source_columns.items()
        }
        if user_column := responses.columns.get("user_id") or spec.settings.columns.user_id:
            with suppress(InputError):  # optional, unless it is among `match_columns`
                if stored_name := reader.find_column(user_column):
                    names["user_id"] = stored_name
        return names | ({_VALUE_COLUMN: value_column} if value_column else {})

    def to_events(batch: SourceBatch) -> pa.Table:
        times = batch.convert_column("timestamp", _require_non_null).cast(pa.int64())
        keys = {
            name: batch.convert_column(name, to_positions, first_position)
            if name == "position"
            else batch.convert_column(name, to_keys)
            for name in match_columns
        }
        values = pa.repeat(1.0, len(batch.table))
        if _VALUE_COLUMN in batch.source_columns:
            values = batch.convert_column(_VALUE_COLUMN, _to_event_values, batch.decimal_comma)
        key_table, user_codes = pa.table(keys), pa.nulls(len(values), pa.int64())
        if "user_id" in batch.source_columns:
            with suppress(InputError):
                user_codes = encode_ids(batch.convert_column("user_id", to_keys))
        codes = {
            "key": encode_rows(key_table, match_columns),
            "context": encode_rows(key_table, get_context_columns(match_columns)),
            "item": encode_rows(key_table, ["item_id"]),
            "user_code": user_codes,
        }
        return pa.table(codes | {"t": times, "value": values})

    return scan_partition(
        spec,
        responses,
        partition,
        spec.get_event_range(responses),
        resolve_columns,
        to_events,
        expected_columns=list(source_columns.values()),
        convert_excluded=_to_valueless_events,
    )


def get_context_columns(match_columns: list[str]) -> list[str]:
    """Return those of `match_columns` that identify the request or the user, and not the item."""
    return [name for name in match_columns if name not in ("item_id", "position")]


def require_complete_event_days(spec: LogSpec, metric: str) -> None:
    """Raise InputError if a metric's events are stored by day, and a day is missing or partial."""
    responses = spec.settings.responses[metric]
    source = spec.create_source(responses)
    source_days = set(filter(None, source.list_days()))
    if not (source_days and spec.days):
        return
    later_day_count = -(-responses.attribution_window // DAY)
    later_days = [spec.last_day + offset * DAY for offset in range(1, later_day_count + 1)]
    for day in (*spec.days, *later_days):
        is_required = day < max(source_days) or (responses.complete and day not in later_days)
        if is_required and day not in source_days:
            raise InputError(
                f"{source.name} has no file for {day}, so that day's '{metric}' responses would "
                "count as 0. Restore it or, if there were none, add a file with no rows."
            )
    if incomplete_days := source.find_incomplete_days(spec.days):
        raise InputError(
            f"{source.name} is only partly written for {incomplete_days[0]}: its directory has no "
            f"_SUCCESS file. Some '{metric}' responses would count as 0, so run again once it is "
            "complete."
        )


def _to_valueless_events(timestamps: Column) -> pa.Table:
    codes = dict.fromkeys(_CODE_COLUMNS, pa.nulls(len(timestamps), pa.int64()))
    values = pa.nulls(len(timestamps), pa.float64())
    return pa.table(codes | {"t": timestamps.cast(pa.int64()), "value": values})


def _to_event_values(column: Column, decimal_comma: bool) -> Column:
    return _require_non_null(to_numbers(column, decimal_comma=decimal_comma))


def _require_non_null(column: Column) -> Column:
    if pc.any(column.is_null(nan_is_null=True)).as_py():
        raise ColumnValueError("has empty cells, so responses would be lost. Fill them in.")
    return column
