"""Explodes a log with one row per request into one row per item shown."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.kernels.hashing import encode_ids, hash_values
from offab.limits import MAX_POSITIONS
from offab.sources.parsing import (
    Column,
    ColumnValueError,
    get_list_lengths,
    is_list,
    to_keys,
    to_lists,
)


class ItemLists:
    """The number of items in each source row, and the mapping between rows and items.

    Args:
        column: The item ids.
        list_column_name: The name of `column` if it holds lists, or None if each row is one item.
    """

    def __init__(self, column: Column, list_column_name: str | None) -> None:
        self._list_column_name = list_column_name
        self._lengths = (
            get_list_lengths(to_lists(column))
            if list_column_name
            else np.broadcast_to(1, len(column))
        )
        if self._lengths.max() > MAX_POSITIONS:
            raise ColumnValueError(
                f"holds a list of {self._lengths.max():,} items, and the limit is {MAX_POSITIONS}. "
                "Keep the items that were shown."
            )

    @cached_property
    def row_indices(self) -> np.ndarray:
        """The source row of each item. Shape (item_count,)."""
        return np.repeat(np.arange(len(self._lengths)), self._lengths)

    def compute_positions(self) -> Column:
        """Return each item's position in its list, counted from 1."""
        starts, rows = self._lengths.cumsum() - self._lengths, self.row_indices
        return pa.array(np.arange(1, len(rows) + 1) - starts[rows], pa.int32())

    def repeat_per_item(self, column: Column) -> Column:
        """Return each row's value once for each of its items."""
        return column.take(self.row_indices) if self._list_column_name else column

    def flatten_aligned(self, column: Column, decimal_comma: bool) -> Column:
        """Return the elements of lists that must hold one value for each item."""
        lists = to_lists(column, decimal_comma=decimal_comma)
        if len(mismatched := np.flatnonzero(get_list_lengths(lists) != self._lengths)):
            row = mismatched[0]
            raise ColumnValueError(
                f"holds {str(column[row].as_py())[:80]} where '{self._list_column_name}' lists "
                f"{self._lengths[row]} items. Give one value for each item or, if it names the "
                "items that got a response, declare it under log.chosen. A metric of the whole "
                "request needs `per: request`."
            )
        return pc.list_flatten(lists)

    def match_chosen_items(self, item_ids: Column, chosen: Column) -> tuple[Column, Column]:
        """Match each row's `chosen` ids with the flattened `item_ids`.

        Returns:
            For each item, 1 if its row chose it and 0 otherwise; and the item's equal share of
            the number of its row's chosen ids that match no item.
        """
        lists, rows = to_lists(chosen), self.row_indices
        chosen_ids = to_keys(pc.list_flatten(lists))
        chosen_rows = np.repeat(np.arange(len(lists)), get_list_lengths(lists))
        chosen_rows = chosen_rows[np.asarray(chosen_ids.is_valid())]
        item_codes = hash_values(rows) + encode_ids(item_ids)
        chosen_codes = hash_values(chosen_rows) + encode_ids(chosen_ids.drop_null())
        is_chosen = np.isin(item_codes, chosen_codes)
        unmatched_counts = np.bincount(chosen_rows, ~np.isin(chosen_codes, item_codes), len(lists))
        if not is_list(chosen):  # a single id that contains a delimiter was split as a list
            whole_values = self.repeat_per_item(to_keys(chosen).cast("str"))
            is_whole_match = encode_ids(whole_values) == encode_ids(item_ids)
            is_chosen |= is_whole_match
            unmatched_counts[rows[is_whole_match]] = 0
        # With one row per item, an id may match another row of the request, so none is counted.
        shares = unmatched_counts[rows] / self._lengths[rows] * bool(self._list_column_name)
        return pa.array(is_chosen.astype(np.float64)), pa.array(shares, pa.float32(), safe=False)
