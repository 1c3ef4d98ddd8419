"""Maps the canonical columns of a `LogSpec` to the columns of a source."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from offab.errors import InputError
from offab.log.scan import SOURCE_COLUMN
from offab.log.spec import LogSpec
from offab.sources.formats.reader import Reader
from offab.storage.partitioning import PINNED_COLUMN, WEIGHT_COLUMN

RAW_PREFIX = "_raw "  # precedes the name of each of `LogSpec.raw_columns`
_REQUEST_COLUMNS = ("timestamp", "request_id", "user_id")

type LogColumnKind = Literal[
    "key",  # an id; integers stay integers
    "label",  # an id, as text
    "feature",  # text
    "position",  # int32, counted from 1
    "flag",  # a boolean
    "number",  # float64, one for each item
    "optional_number",  # as number, with null where it is unparsable
    "request_or_item_number",  # float64, one for each request or one for each item
    "chosen",  # the ids of the items that got a response, which become 0 or 1 for each item
    "raw",  # not converted
]


class ColumnSpec(NamedTuple):
    """How one canonical column is read."""

    kind: LogColumnKind
    source_column: str
    remedy: str | None  # ends the error message if the column is absent; None if it is optional


def build_column_specs(spec: LogSpec) -> dict[str, ColumnSpec]:
    """Return each column to read except the timestamp, by its canonical name."""
    settings, columns = spec.settings, {}
    for name, source_column in settings.columns:
        if source_column and name != "timestamp":
            remedy = f"Give its name as log.columns.{name}"
            remedy += "." if name == "item_id" else ", or null there if the log has none."
            is_optional = name == "position" and settings.items
            columns[name] = ColumnSpec(
                "position" if name == "position" else "key",
                source_column,
                None if is_optional else remedy,
            )
    if settings.weight:
        columns[WEIGHT_COLUMN] = ColumnSpec(
            "request_or_item_number", settings.weight, "Correct log.weight."
        )
    if settings.pinned:
        columns[PINNED_COLUMN] = ColumnSpec("flag", settings.pinned, "Correct log.pinned.")
    for name, metric in spec.metrics.items():
        if name in settings.chosen:
            columns[name] = ColumnSpec("chosen", settings.chosen[name], "Correct log.chosen.")
        elif name not in settings.responses:
            columns[name] = ColumnSpec(
                "request_or_item_number" if metric.per in ("request", "user") else "number",
                name,
                "Correct its name in `metrics`.",
            )
    for name in spec.raw_columns:
        columns[RAW_PREFIX + name] = ColumnSpec("raw", name, "Correct log.expectations.")

    def add_columns(kind: LogColumnKind, names: Sequence[str], remedy: str | None) -> None:
        for name in names:
            if name not in (*columns, *spec.metrics, "timestamp", "position", SOURCE_COLUMN):
                columns[name] = ColumnSpec(kind, name, None if name == "day" else remedy)

    add_columns("number", spec.propensity_columns, "Correct production's `column`.")
    add_columns(
        "label", spec.label_columns, "Production depends on it; correct its `key` or `column`."
    )
    for responses in settings.responses.values():
        add_columns(
            "label", settings.get_match_columns(responses), "Correct `match` under log.responses."
        )
    add_columns("optional_number", spec.optional_number_columns, None)
    add_columns("feature", spec.feature_columns, "Correct reward_model.features.")
    add_columns("label", spec.optional_label_columns, None)
    return columns


def resolve_columns(
    spec: LogSpec, columns: dict[str, ColumnSpec], reader: Reader
) -> dict[str, str]:
    """Return the reader's names for the timestamp and `columns`, without absent optional ones."""
    items_setting = spec.settings.items
    names = {"timestamp": _resolve_timestamp(spec, reader)}
    if names["timestamp"] or reader.day:  # `day` is then derived, and not read
        columns = {name: column for name, column in columns.items() if name != "day"}
    items = reader.require_column(items_setting, "Correct log.items.") if items_setting else None
    for name, (_, source_column, remedy) in columns.items():
        try:
            path = _qualify_column(reader, items, name, source_column) if items else source_column
            names[name] = (
                reader.require_column(path, remedy, items) if remedy else reader.find_column(path)
            )
        except InputError:
            if remedy or name not in spec.candidate_columns:
                raise
    return {name: column for name, column in names.items() if column is not None}


def resolve_request_columns(spec: LogSpec, reader: Reader) -> dict[str, str]:
    """Return the reader's names for the timestamp, the request id and the user id."""
    columns = {
        name: column
        for name, column in build_column_specs(spec).items()
        if name in _REQUEST_COLUMNS
    }
    return resolve_columns(spec, columns, reader)


def _resolve_timestamp(spec: LogSpec, reader: Reader) -> str | None:
    settings, column = spec.settings, spec.settings.columns.timestamp
    if column and (settings.window_days or settings.responses or column != "timestamp"):
        alternative = ", or null there to go by the file's day" if reader.day else ""
        return reader.require_column(
            column, f"Give its name as log.columns.timestamp{alternative}."
        )
    if column:
        return reader.find_column(column)
    if settings.window_days and not reader.day:
        raise InputError(
            "log.window_days needs a timestamp or a day in each file's name, and "
            f"{reader.name} has neither. Set log.columns.timestamp, or remove window_days."
        )
    return None


def _qualify_column(reader: Reader, items: str, name: str, source_column: str) -> str:
    """With one row per request, `source_column` names either a column or a field of `items`."""
    if name == "item_id" and not reader.list_fields(items):
        return items
    if source_column.startswith(".") and not reader.find_column(source_column):
        return source_column[1:]
    field = reader.find_column(f"{items}.{source_column.removeprefix('items.')}")
    if field and reader.find_column(source_column) not in (None, field):
        if name in _REQUEST_COLUMNS:
            return source_column
        raise InputError(
            f"{reader.name}: '{source_column}' is both a column and a field of '{items}'. Write "
            f"'{field}' for each item's, or '.{source_column}' for the request's."
        )
    return field or source_column
