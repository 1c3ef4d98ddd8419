"""Sessions from OTTO's JSON Lines format, or from a table of events."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.errors import InputError, format_suggestion
from offab.sessions.clicks import NEVER, Sessions
from offab.sources.factory import open_table_readers
from offab.sources.formats.reader import Reader, require_column
from offab.sources.parsing import (
    ColumnValueError,
    add_column_context,
    find_first_value,
    is_list,
    to_ids,
)
from offab.sources.parsing.timestamps import to_timestamps
from offab.sources.tables import ColumnKind, read_table

_COLUMNS: dict[str, ColumnKind] = {
    "session_id": "id",
    "item_id": "id",
    "timestamp": "timestamp",
    "type": "id",
    "user_id": "id",
}
_OTTO_NAMES = {"session_id": "session", "item_id": "aid", "timestamp": "ts"}
_CLICK_TYPES = ("click", "clicks", "view", "views")
_ORDER_TYPES = ("order", "orders", "purchase", "purchases", "transaction", "buy")
_CART_TYPES = ("cart", "carts", "addtocart", "add_to_cart")


def read_sessions(
    path: str | Path, root: Path = Path(), columns: Mapping[str, str | None] = {}
) -> Sessions:
    """Read the sessions in a file, a directory or a glob. Events may be in any order.

    `columns` maps session_id, item_id, timestamp, type and user_id to the table's column names.
    `type: None` declares that every event is a click.
    """
    path = str(path)
    for name in columns:
        if name not in _COLUMNS:
            raise InputError(
                f"Sessions have no column '{name}'. {format_suggestion(name, _COLUMNS)}"
            )
    tables = [_normalize_events(events, path) for events in _iter_events(path, root, columns)]
    if not any(pc.any(table["is_click"]).as_py() for table in tables):
        raise InputError(f"{path} holds no clicks. Export the sessions with their clicks.")
    return _build_sessions(pa.concat_tables(tables), path)


def _detect_otto_names(reader: Reader) -> dict[str, str]:
    """Return OTTO's name for each column that the file has only under that name."""
    return {
        name: source_name
        for name, source_name in _OTTO_NAMES.items()
        if not reader.find_column(name) and reader.find_column(source_name)
    }


def _iter_events(path: str, root: Path, columns: Mapping[str, str | None]) -> Iterator[pa.Table]:
    column_mapping = {name: source_name for name, source_name in columns.items() if source_name}
    expected_columns = [*_COLUMNS, *_OTTO_NAMES.values(), *column_mapping.values()]
    if (first_reader := next(open_table_readers(path, root, expected_columns), None)) is None:
        raise InputError(f"{path} is empty: it has no rows. Export it again.")
    with first_reader as reader:
        is_nested = reader.find_column("events") and not reader.find_column(
            column_mapping.get("type", "type")
        )
        names = _detect_otto_names(reader) | column_mapping
    if is_nested:
        for reader_context in open_table_readers(path, root, []):
            yield from _iter_nested_events(reader_context, names.get("session_id", "session_id"))
        return
    absent = {"type", "user_id"} & (columns.keys() - column_mapping.keys())
    column_types = {name: kind for name, kind in _COLUMNS.items() if name not in absent}
    yield from read_table(path, root, column_types, optional=["user_id"], rename=names)


def _iter_nested_events(
    reader_context: AbstractContextManager[Reader], session_column: str
) -> Iterator[pa.Table]:
    hint = 'A line should be {"session": 1, "events": [{"aid": 7, "ts": ..., "type": "clicks"}]}.'
    with reader_context as reader:
        session, events = (reader.require_column(name, hint) for name in (session_column, "events"))
        for table in reader.read_batches([session, events]):
            lists = table[events].combine_chunks()
            if not is_list(lists) or not pa.types.is_struct(lists.type.value_type):
                raise InputError(f"{reader.name}: '{events}' isn't a list of records. {hint}")
            fields = pa.Table.from_struct_array(lists.flatten())
            columns = {"session_id": table[session].take(pc.list_parent_indices(lists))}
            for name in ("item_id", "timestamp", "type"):
                field = _OTTO_NAMES.get(name, name)
                columns[name] = fields[
                    require_column(field, fields.column_names, reader.name, hint)
                ]
            yield pa.table({name: _parse_column(columns[name], name, reader) for name in columns})


def _parse_column(column: pa.ChunkedArray, name: str, reader: Reader) -> pa.ChunkedArray:
    with add_column_context(reader.name, _OTTO_NAMES.get(name, name)):
        converted = to_timestamps(column) if name == "timestamp" else to_ids(column)
        if converted.null_count:
            raise ColumnValueError(
                f"is empty in {converted.null_count:,} of the events. Fill it in."
            )
    return converted


def _normalize_events(events: pa.Table, path: str) -> pa.Table:
    """Keep only clicks and orders, with dictionary-encoded ids and times in milliseconds."""
    is_click = np.ones(len(events), bool)
    if "type" in events.column_names:
        types = pc.utf8_lower(events["type"].cast(pa.string()))
        is_known = pc.is_in(types, pa.array([*_CLICK_TYPES, *_ORDER_TYPES, *_CART_TYPES]))
        if (unknown_type := find_first_value(types, pc.invert(is_known))) is not None:
            raise InputError(
                f"{path}: the column 'type' holds {unknown_type!r}. An event is a click, a cart "
                "or an order; rename the others, or leave them out."
            )
        is_kept = pc.invert(pc.is_in(types, pa.array(_CART_TYPES)))
        events = events.filter(is_kept)
        is_click = pc.is_in(types.filter(is_kept), pa.array(_CLICK_TYPES))
    ids = {
        name: events[name].cast(pa.string()).dictionary_encode()
        for name in ("session_id", "item_id", "user_id")
        if name in events.column_names
    }
    times = pc.divide(events["timestamp"].cast(pa.int64()), 1000)
    return pa.table({**ids, "time": times, "is_click": is_click})


def _build_sessions(events: pa.Table, path: str) -> Sessions:
    (session, ids), (item, catalogue) = (
        _encode_sorted(events["session_id"]),
        _encode_sorted(events["item_id"]),
    )
    time, is_click = events["time"].to_numpy(), events["is_click"].to_numpy()
    users = (
        _find_session_users(events["user_id"], session, ids, path)
        if "user_id" in events.schema.names
        else ids
    )
    pair = session.astype(np.int64) * len(catalogue) + item
    order_time, is_duplicate = _find_next_orders(pair, time, is_click)
    clicks = np.flatnonzero(is_click & ~is_duplicate)
    clicks = clicks[np.lexsort((time[clicks], session[clicks]))]
    lengths = np.bincount(session[clicks], minlength=len(ids))
    return Sessions(
        ids=ids.filter(lengths > 0),
        users=users.filter(lengths > 0),
        lengths=lengths[lengths > 0],
        items=item[clicks],
        times=time[clicks],
        order_times=order_time[clicks],
        catalogue=catalogue,
    )


def _encode_sorted(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Return each row's index in the sorted distinct ids, and those ids, whatever the row order."""
    encoded = column.combine_chunks()
    order = pc.sort_indices(encoded.dictionary).to_numpy()
    sorted_indices = np.argsort(order).astype(np.int32)
    return sorted_indices[encoded.indices.to_numpy()], encoded.dictionary.take(order)


def _find_session_users(
    column: pa.ChunkedArray, session: np.ndarray, ids: pa.Array, path: str
) -> pa.Array:
    user, user_ids = _encode_sorted(column)
    session_users = np.zeros(len(ids), user.dtype)
    session_users[session] = user
    if len(conflicts := np.flatnonzero(session_users[session] != user)):
        example = session[conflicts[0]]
        raise InputError(
            f"{path}: the session '{ids[example]}' has the users '{user_ids[user[conflicts[0]]]}' "
            f"and '{user_ids[session_users[example]]}' in the column 'user_id'. Give each session "
            "its own id."
        )
    return user_ids.take(session_users)


def _find_next_orders(
    pair: np.ndarray, time: np.ndarray, is_click: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return when each event's (session, item) is next ordered, and whether it is a duplicate."""
    rows = np.lexsort((~is_click, time, pair))  # at equal times, an order sorts after a click
    pair, time, is_click = pair[rows], time[rows], is_click[rows]
    orders = np.where(is_click, len(rows) - 1, np.arange(len(rows)))
    next_order = np.minimum.accumulate(orders[::-1])[::-1]
    order_time, is_duplicate = np.empty_like(time), np.zeros(len(rows), bool)
    is_same_pair = (pair[next_order] == pair) & ~is_click[next_order]
    order_time[rows] = np.where(is_same_pair, time[next_order], NEVER)
    is_duplicate[rows[1:]] = (pair[1:] == pair[:-1]) & (time[1:] == time[:-1])
    return order_time, is_duplicate
