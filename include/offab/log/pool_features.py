"""The types of pools' features, which stay as stored because a model may distinguish "7" from 7.

A format such as CSV stores no types. Text of such a file that parses as numbers is kept in both
forms, as the type UNTYPED, and each scorer selects the form that it needs.
"""

from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from offab.sources.parsing import Column, ColumnValueError, decode_dictionary, is_text, to_numbers

UNTYPED = pa.struct({"text": pa.string(), "number": pa.float64()})


def to_feature(column: Column, is_untyped: bool = False, decimal_comma: bool = False) -> Column:
    """Return a scalar column in its stored type or, for numerals if `is_untyped`, as UNTYPED."""
    column = decode_dictionary(column)
    if pa.types.is_nested(column.type):
        raise ColumnValueError(
            "holds lists or records, where a feature needs one value for each item."
        )
    if pa.types.is_decimal(column.type) or pa.types.is_float16(column.type):
        return to_numbers(column)
    if not is_text(column):
        return column
    text = column.cast(pa.string())
    if is_untyped:
        with suppress(ColumnValueError):
            numbers = to_numbers(text, decimal_comma=decimal_comma)
            return pc.make_struct(text, numbers, field_names=UNTYPED.names)
    return text


def resolve_untyped(column: Column, as_text: bool = False) -> Column:
    """Return the numbers or the text of an UNTYPED column, and any other column unchanged."""
    if column.type != UNTYPED:
        return column
    return pc.struct_field(column, "text" if as_text else "number")


def drop_text_of_fractions(column: Column) -> Column:
    """Return an UNTYPED column's numbers alone if any has a fraction, which is faster to copy.

    Integers keep their text, since a later batch may show that they are categories.
    """
    if column.type != UNTYPED:
        return column
    numbers = resolve_untyped(column)
    return numbers if pc.any(pc.not_equal(pc.floor(numbers), numbers)).as_py() else column


def unify_feature_types(types: Iterable[pa.DataType]) -> pa.DataType:
    """Return the type that holds all `types`, which may be large lists.

    Raises pa.ArrowException if there is none.
    """
    distinct = set(types)
    if len(distinct) == 1:
        return distinct.pop()
    if all(map(pa.types.is_large_list, distinct)):
        return pa.large_list(unify_feature_types(data_type.value_type for data_type in distinct))
    if UNTYPED in distinct and distinct != {UNTYPED, pa.null()}:
        distinct = distinct - {UNTYPED} | {pa.string() if pa.string() in distinct else pa.float64()}
    schemas = [pa.schema({"value": data_type}) for data_type in distinct]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def cast_features(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the columns of `schema`, whose types `unify_feature_types` returned."""
    return pa.table([_cast_column(table[field.name], field.type) for field in schema], schema)


def _cast_column(column: pa.ChunkedArray, data_type: pa.DataType) -> Column:
    if column.type == data_type:
        return column
    if column.type == pa.large_list(UNTYPED):
        lists = column.combine_chunks()
        values = resolve_untyped(lists.values, data_type.value_type == pa.string())
        column = pa.LargeListArray.from_arrays(lists.offsets, values)
    return resolve_untyped(column, data_type == pa.string()).cast(data_type, safe=False)
