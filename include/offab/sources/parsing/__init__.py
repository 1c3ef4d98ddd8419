"""Converts Arrow columns of any source type to ids, numbers, lists and record fields."""

from offab.sources.parsing.columns import (
    Column,
    ColumnValueError,
    add_column_context,
    decode_dictionary,
    find_first_value,
    get_list_lengths,
    is_list,
    is_text,
    replace_list_values,
    to_text,
    with_columns,
)
from offab.sources.parsing.ids import to_ids, to_keys
from offab.sources.parsing.nested import (
    extract_field,
    from_python,
    parse_json,
    parse_literal,
    to_lists,
)
from offab.sources.parsing.numbers import to_numbers

__all__ = [
    "Column",
    "ColumnValueError",
    "add_column_context",
    "decode_dictionary",
    "extract_field",
    "find_first_value",
    "from_python",
    "get_list_lengths",
    "is_list",
    "is_text",
    "parse_json",
    "parse_literal",
    "replace_list_values",
    "to_ids",
    "to_keys",
    "to_lists",
    "to_numbers",
    "to_text",
    "with_columns",
]
