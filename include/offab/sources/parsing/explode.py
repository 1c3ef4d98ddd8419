"""Converts rows of parallel lists, as in a top-N export, to one row for each element."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.sources.parsing.columns import (
    ColumnValueError,
    add_column_context,
    get_list_lengths,
    is_list,
)


def explode_lists(table: pa.Table, leading_column: str, source_name: str) -> pa.Table:
    """Return a row for each element of `leading_column`, or `table` if that holds no lists.

    The other list columns must have the same lengths. A scalar is repeated, and a null list gives
    no rows. Raises InputError if the lengths differ.
    """
    if not is_list(table[leading_column]):
        return table
    lengths = get_list_lengths(table[leading_column])
    rows, columns = np.repeat(np.arange(len(table)), lengths), {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        with add_column_context(source_name, name):
            if is_list(column) and (is_unequal := get_list_lengths(column) != lengths).any():
                row = is_unequal.argmax()
                raise ColumnValueError(
                    f"lists {get_list_lengths(column)[row]} values for {lengths[row]} of "
                    f"'{leading_column}'. Give one value for each."
                )
        columns[name] = pc.list_flatten(column) if is_list(column) else column.take(rows)
    return pa.table(columns)
