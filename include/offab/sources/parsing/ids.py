"""Parses ids so that they compare equal whichever type the source stored them as."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from offab.sources.parsing.columns import (
    Column,
    ColumnValueError,
    decode_dictionary,
    find_first_value,
    matches_all,
    to_text,
)

_EXACT_INTEGER_LIMITS = {16: 2.0**11, 32: 2.0**24, 64: 2.0**53}  # by a float's bit width


def to_keys(column: Column) -> Column:
    """Return the result of `to_ids`, except that integers stay integers, which is faster."""
    column = decode_dictionary(column)
    fits_int64 = pa.types.is_integer(column.type) and column.type != pa.uint64()
    return column if fits_int64 else to_ids(column)


def to_ids(column: Column) -> Column:
    """Return ids as strings. The integer 7, the float 7.0 and "7" are one id; "007" is another."""
    column = decode_dictionary(column)
    if pa.types.is_integer(column.type):
        return to_text(column)
    if pa.types.is_floating(column.type):
        return _format_float_ids(column)
    if pa.types.is_decimal(column.type):
        with suppress(pa.ArrowInvalid):  # raised if a value has a fraction
            column = column.cast(pa.decimal256(76, 0))
    text = to_text(column)
    if _are_float_formatted_integers(text):
        return pc.replace_substring_regex(text, r"[.,]0+$", "")
    if _may_contain(text, "+"):
        _reject_rounded_ids(text, pc.match_substring_regex(text, r"^\d(?:[.,]\d+)?[eE]\+\d\d$"))
    return text


def _may_contain(text: Column, character: str) -> bool:
    """Search the whole data buffer, which is many times faster than searching each value."""
    chunks = text.chunks if isinstance(text, pa.ChunkedArray) else [text]
    return any(character.encode() in bytes(chunk.buffers()[2] or b"") for chunk in chunks)


def _are_float_formatted_integers(text: Column) -> bool:
    """A data frame library writes an integer column as floats if it has a missing value."""
    integer = r"^-?(0|[1-9]\d{0,14})"
    has_suffix = any(pc.any(pc.ends_with(text, suffix)).as_py() for suffix in (".0", ",0"))
    return matches_all(text, integer + (r"([.,]0)?$" if has_suffix else r"\.0+$"))


def _format_float_ids(column: Column) -> Column:
    limit, doubles = _EXACT_INTEGER_LIMITS[column.type.bit_width], column.cast(pa.float64())
    _reject_rounded_ids(doubles, pc.greater_equal(pc.abs(doubles), limit))
    is_integer = pc.equal(pc.floor(doubles), doubles)
    integers = pc.if_else(is_integer, doubles, None).cast(pa.int64()).cast(pa.string())
    return pc.coalesce(integers, to_text(column)) if integers.null_count else integers


def _reject_rounded_ids(column: Column, is_rounded: Column) -> None:
    if (example := find_first_value(column, is_rounded)) is not None:
        raise ColumnValueError(
            "holds ids that lost digits as floating-point numbers. "
            f"Export them again as integers or text.\nExample: {example}"
        )
