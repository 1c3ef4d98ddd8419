"""Operations on Arrow columns that all parsers share, and the error that they raise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.errors import InputError

type Column = pa.ChunkedArray | pa.Array

PROBE_ROWS = 50  # tried first, where failing on a whole column is slow


class ColumnValueError(Exception):
    """An invalid value. The message continues the sentence "the column 'x' ...", with a remedy."""


@contextmanager
def add_column_context(source_name: str, column_name: str) -> Iterator[None]:
    """Convert a ColumnValueError to an InputError that names the source and the column."""
    try:
        yield
    except ColumnValueError as error:
        raise InputError(f"{source_name}: the column '{column_name}' {error}") from None


def find_first_value(column: Column, mask: Column) -> Any:
    """Return the first value where `mask` is true, truncated for a message, or None."""
    matches = column.filter(mask)
    value = matches[0].as_py() if len(matches) else None
    return value[:80] if isinstance(value, str) else value


def with_columns(table: pa.Table, /, **columns: Column) -> pa.Table:
    """Return `table` with `columns` replaced or appended."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def matches_all(text: Column, pattern: str) -> bool:
    """Return whether every non-null value matches the regular expression `pattern`."""
    return all(
        pc.all(pc.match_substring_regex(values, pattern), min_count=0).as_py()
        for values in (text[:PROBE_ROWS], text)
    )


def is_text(column: Column) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def is_list(column: Column) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def decode_dictionary(column: Column) -> Column:
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def to_text(column: Column) -> Column:
    """Return strings with outer whitespace removed, and null for an empty string or NaN."""
    column = decode_dictionary(column)
    if pa.types.is_integer(column.type):
        return column.cast(pa.string())
    if pa.types.is_nested(column.type):
        raise ColumnValueError(
            "holds lists or records, where one value a row is needed. "
            "Name a record's field with a dot, as in event.item_id. For a log with one row per "
            "request, set log.items."
        )
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    if column.type == pa.uuid():
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    try:
        text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    except pa.ArrowInvalid:  # bytes that aren't UTF-8, such as hashes
        return pa.array([value and value.hex() for value in column.to_pylist()], pa.string())
    has_empty = pc.min(pc.binary_length(text)).as_py() == 0
    return pc.if_else(pc.equal(text, ""), None, text) if has_empty else text


def get_list_lengths(lists: Column) -> np.ndarray:
    """Return the length of each list as int64, with 0 for null."""
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def replace_list_values(lists: Column, values: Column) -> Column:
    """Return lists with the lengths of `lists`, whose flattened elements are `values`."""
    offsets = pa.array(np.r_[0, get_list_lengths(lists).cumsum()], pa.int32())
    chunked = values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])
    return pa.chunked_array([pa.ListArray.from_arrays(offsets, chunked.combine_chunks())])
