"""Normalizes the Arrow types that writers and drivers produce to those that the parsers accept."""

from typing import Any

import pyarrow as pa

from offab.sources.parsing import Column


def to_plain_column(column: Column) -> Column:
    """Return `column` without view types or JSON and opaque extension types, at any depth.

    Many Arrow kernels, including `take` and `filter`, have no implementation for these.
    """
    plain_type = _to_plain_type(column.type)
    return column if plain_type == column.type else column.cast(plain_type)


def make_prototype(data_type: pa.DataType, is_top_level: bool = False) -> Any:
    """Return a value that has every field of `data_type`.

    Raises LookupError for maps and JSON text, whose fields only the data shows.
    """
    data_type = _to_plain_type(data_type)
    may_be_json = is_top_level and data_type in (pa.string(), pa.large_string())
    if pa.types.is_map(data_type) or may_be_json:
        raise LookupError
    if pa.types.is_struct(data_type):
        return {field.name: make_prototype(field.type) for field in data_type}
    return [make_prototype(data_type.value_type)] if pa.types.is_nested(data_type) else None


def _to_plain_type(data_type: pa.DataType) -> pa.DataType:
    def convert_field(field: pa.Field) -> pa.Field:
        return field.with_type(_to_plain_type(field.type))

    match data_type:
        case pa.JsonType() | pa.OpaqueType():
            return _to_plain_type(data_type.storage_type)
        case pa.StructType():
            return pa.struct(map(convert_field, data_type))
        case pa.MapType():
            return pa.map_(convert_field(data_type.key_field), convert_field(data_type.item_field))
        case pa.ListType():
            return pa.list_(convert_field(data_type.value_field))
        case pa.LargeListType():
            return pa.large_list(convert_field(data_type.value_field))
        case pa.FixedSizeListType():
            return pa.list_(convert_field(data_type.value_field), data_type.list_size)
        case pa.DictionaryType():
            value_type = _to_plain_type(data_type.value_type)
            return pa.dictionary(data_type.index_type, value_type, data_type.ordered)
    if pa.types.is_string_view(data_type):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(data_type) else data_type
