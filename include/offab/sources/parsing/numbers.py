"""Parses numbers in any locale's notation, and rejects those that are ambiguous."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from offab.sources.parsing.columns import (
    PROBE_ROWS,
    Column,
    ColumnValueError,
    decode_dictionary,
    find_first_value,
    is_text,
    matches_all,
    to_text,
)

_NUMBER_PATTERN = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
_THOUSANDS_PATTERN = r"^[+-]?[1-9]\d{0,2}([,.]\d{3})+$"
_NULL_WORDS = ("na", "n/a", "#n/a", "null", "none", "<na>", "\\n")
_BOOLEAN_WORDS = {"1": ("true", "t", "yes", "y"), "0": ("false", "f", "no", "n")}


def to_numbers(column: Column, *, decimal_comma: bool = False, lenient: bool = False) -> Column:
    """Return float64 values, with null for an empty value.

    Args:
        decimal_comma: Whether a comma is known to be the decimal mark.
        lenient: Return null for an unparsable value, instead of raising ColumnValueError.
    """
    column = decode_dictionary(column)
    data_type = column.type
    if not (is_text(column) or pa.types.is_nested(data_type) or pa.types.is_temporal(data_type)):
        with suppress(pa.ArrowException):
            return column.cast(pa.float64(), safe=False)
    try:
        return _parse_numbers(to_text(column), decimal_comma, lenient)
    except ColumnValueError:
        if lenient:
            return pa.nulls(len(column), pa.float64())
        raise


def _parse_numbers(text: Column, decimal_comma: bool, lenient: bool) -> Column:
    if decimal_comma and not pc.any(pc.match_substring(text, ",")).as_py():
        _reject_ambiguous_mark(text.filter(pc.match_substring(text, ".")), "point")
    with suppress(pa.ArrowInvalid):
        text[:PROBE_ROWS].cast(pa.float64())
        return text.cast(pa.float64())
    normalized = pc.replace_substring(pc.utf8_lower(text), "\N{MINUS SIGN}", "-")
    normalized = pc.if_else(pc.is_in(normalized, pa.array(_NULL_WORDS)), None, normalized)
    for digit, words in _BOOLEAN_WORDS.items():
        normalized = pc.if_else(pc.is_in(normalized, pa.array(words)), digit, normalized)
    normalized = _replace_decimal_commas(_remove_thousands_separators(normalized), decimal_comma)
    is_number = pc.match_substring_regex(normalized, _NUMBER_PATTERN)
    example = find_first_value(text, pc.invert(is_number))
    if example is None or lenient:
        return pc.if_else(is_number, normalized, None).cast(pa.float64())
    if example.endswith("%"):
        raise ColumnValueError(f"holds percentages such as {example!r}. Write 0.25 for 25%.")
    raise ColumnValueError(
        f"holds {example!r}, which isn't a number. Write plain numbers such as 1234.5, "
        "with no units."
    )


def _remove_thousands_separators(text: Column) -> Column:
    """Only if a value such as 1,234.5 or 1 234 identifies the separator."""
    for separator, fraction in ((",", r"\.\d+"), (r"\.", r",\d+"), (r"[\p{Zs}']", r"([.,]\d+)?")):
        integer = rf"^[+-]?[1-9]\d{{0,2}}({separator}\d{{3}})+"
        if pc.any(pc.match_substring_regex(text, f"{integer}{fraction}$")).as_py():
            is_grouped = pc.match_substring_regex(text, f"{integer}({fraction})?$")
            return pc.if_else(is_grouped, pc.replace_substring_regex(text, separator, ""), text)
    return text


def _replace_decimal_commas(text: Column, decimal_comma: bool) -> Column:
    comma_values = text.filter(pc.match_substring_regex(text, r"^[+-]?\d*,\d+(e[+-]?\d+)?$"))
    if not len(comma_values):
        return text
    if point_value := find_first_value(text, pc.match_substring(text, ".")):
        raise ColumnValueError(
            f"mixes numbers such as '{comma_values[0]}' and '{point_value}'. "
            "Use one decimal mark, and no thousands separators."
        )
    if not decimal_comma:
        _reject_ambiguous_mark(comma_values, "comma")
    return pc.replace_substring(text, ",", ".")


def _reject_ambiguous_mark(values: Column, mark_name: str) -> None:
    if len(values) and matches_all(values, _THOUSANDS_PATTERN):
        raise ColumnValueError(
            f"holds '{values[0]}', whose {mark_name} may mark decimals or thousands. Write no "
            "thousands separators; write decimals with a comma between semicolons, and otherwise "
            "a point."
        )
