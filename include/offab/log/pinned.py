"""Removes the rows that log.pinned marks, each of which moved the later items down one position."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.errors import InputError
from offab.log.impressions import encode_rows, get_request_columns
from offab.storage.partitioning import LOGGED_POSITION_COLUMN, PINNED_COLUMN, WEIGHT_COLUMN

_POSITION_STRIDE = 2**32  # above any position: a slot is request index * stride + position


def drop_pinned_rows(table: pa.Table) -> pa.Table:
    """Return a shard's unpinned rows, with `position` as the rank among them in each request."""
    is_pinned = table[PINNED_COLUMN].to_numpy()
    unpinned = table.filter(~is_pinned).drop_columns(PINNED_COLUMN)
    if LOGGED_POSITION_COLUMN not in unpinned.column_names:
        unpinned = unpinned.append_column(LOGGED_POSITION_COLUMN, unpinned["position"])
    request_columns = get_request_columns(table.column_names)
    for name in request_columns:
        if table[name].filter(is_pinned).null_count:
            raise InputError(
                f"A pinned row has no {name}, so the list that it belongs to is unknown. "
                "Fill it in."
            )
    requests = np.unique(encode_rows(table, request_columns), return_inverse=True)[1]
    positions = table["position"].fill_null(0).to_numpy().clip(0)
    slots = requests * _POSITION_STRIDE + positions
    is_sampled = (
        WEIGHT_COLUMN in table.column_names
        and (table[WEIGHT_COLUMN].to_numpy()[is_pinned] > 1).any()
    )
    if is_sampled and (positions > np.bincount(requests)[requests]).any():
        raise InputError(
            "Pinned rows have a log.weight above 1, and lists have gaps, so the rank of the items "
            "below a gap is unknown. Keep every pinned row with a weight of 1, or sample whole "
            "requests."
        )
    # A pinned row that shares its slot with an unpinned row displaces nothing.
    pinned_slots = np.setdiff1d(slots[is_pinned & (positions > 0)], slots[~is_pinned])
    request_starts = pinned_slots.searchsorted(requests * _POSITION_STRIDE)
    pinned_above = pinned_slots.searchsorted(slots) - request_starts
    ranks = pc.subtract(unpinned["position"], pa.array(pinned_above[~is_pinned], pa.int32()))
    return unpinned.set_column(unpinned.column_names.index("position"), "position", ranks)
