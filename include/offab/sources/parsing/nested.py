"""Parses lists and records, whether they are native Arrow types or text."""

import ast
import gc
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from offab.limits import MAX_JSON_DEPTH
from offab.sources.parsing.columns import (
    Column,
    ColumnValueError,
    decode_dictionary,
    is_list,
    matches_all,
    replace_list_values,
    to_text,
)

# Text in which a comma separates elements, even if the file uses decimal commas.
_COMMA_LIST_PATTERN = r"^[\[{(]|,[^\s|;]*,|, "


def to_lists(column: Column, *, decimal_comma: bool = False) -> Column:
    """Return a list column unchanged, or parse text such as [1, 2], ["a"], {1,2}, a|b or [1 2]."""
    column = decode_dictionary(column)
    if is_list(column):
        return column
    text = to_text(column)
    if pc.any(pc.match_substring_regex(text, r"""^[\[(]\s*["'{]""")).as_py():
        return from_python([value and _parse_list(value) for value in text.to_pylist()])
    content = to_text(pc.utf8_trim(text, "[]{}()"))
    is_comma_decimal = (
        decimal_comma and not pc.any(pc.match_substring_regex(text, _COMMA_LIST_PATTERN)).as_py()
    )
    for delimiter in "|;" if is_comma_decimal else "|;,":
        if pc.any(pc.match_substring(content, delimiter)).as_py():
            return pc.split_pattern(content, delimiter)
    if matches_all(content, r"^[\d\s.,eE+-]+$"):
        return pc.utf8_split_whitespace(content)
    return pc.split_pattern(content, "|")


def extract_field(column: Column, name: str) -> Column:
    """Return one field of each struct, map or JSON object. A list of records gives a list."""
    column = decode_dictionary(column)
    if is_list(column):
        return replace_list_values(column, extract_field(pc.list_flatten(column), name))
    if pa.types.is_map(column.type):
        return pc.map_lookup(column, pa.scalar(name).cast(column.type.key_type), "first")
    if pa.types.is_struct(column.type):
        has_field = column.type.get_field_index(name) >= 0
        return pc.struct_field(column, [name]) if has_field else pa.nulls(len(column))

    def get_field(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(get_field, value))
        if value is not None and not isinstance(value, dict):
            raise ColumnValueError(
                f"selects a field of {str(value)[:80]!r}, which isn't a JSON object."
            )
        return (value or {}).get(name)

    texts = to_text(column).to_pylist()
    return from_python([get_field(text and parse_literal(text)) for text in texts])


def parse_json(text: str | bytes) -> Any:
    """Parse JSON, and raise RecursionError above MAX_JSON_DEPTH.

    Python accepts depths at which the conversion to Arrow would crash.
    """
    level = [value := json.loads(text)]
    if len(text) > 2 * MAX_JSON_DEPTH:
        for _ in range(MAX_JSON_DEPTH + 1):
            if not (level := gc.get_referents(*level)):  # the children of lists and objects
                break
        else:
            raise RecursionError
    return value


def parse_literal(text: str) -> Any:
    """Return the container that JSON or a Python literal denotes, or any other text unchanged."""
    for parse in (parse_json, ast.literal_eval) if text.lstrip()[:1] in "[{(" else ():
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return parse(text)
    return text


def from_python(values: Sequence[Any]) -> pa.Array:
    """Return `values` as an Arrow array, with text for scalars if types are mixed or overflow."""
    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(values)
        if not isinstance(array.type, pa.BaseExtensionType):
            return array
    return pa.array([_convert_scalars_to_text(value) for value in values])


def _parse_list(text: str) -> list[Any]:
    value = parse_literal(text)
    # Python would concatenate the strings of NumPy's ['a' 'b'] into one element.
    if isinstance(value, list | tuple) and not (len(value) == 1 and "' '" in text):
        return list(value)
    raise ColumnValueError(
        f'holds {text[:80]!r}, which isn\'t a list. Write it as JSON: ["a", "b"].'
    )


def _convert_scalars_to_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_scalars_to_text(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_scalars_to_text(element) for element in value]
    return None if value is None else str(value)
