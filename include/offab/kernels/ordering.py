"""Sorts each list of a ragged array. Short lists take no unpredictable branch."""

import numpy as np

from offab.kernels.jit import inline_kernel, kernel

_MAX_COUNTED_SIZE = 400  # above it, NumPy's vectorized sort is faster than counting


def order_lists(
    offsets: np.ndarray, values: np.ndarray, tie_keys: np.ndarray | None = None
) -> np.ndarray:
    """Return indices into `values` that put each list in descending order.

    Args:
        offsets: List i is `values[offsets[i]:offsets[i + 1]]`. No value may be NaN.
        tie_keys: Equal values come in descending order of these, which must differ within a list.
            By default their order is arbitrary.
    """
    order = _order_short_lists(offsets, values, tie_keys)
    for index in np.flatnonzero(np.diff(offsets) > _MAX_COUNTED_SIZE):
        entries = slice(offsets[index], offsets[index + 1])
        ascending = np.argsort(values[entries])
        if tie_keys is not None:
            ascending = _break_ties(ascending, values[entries], tie_keys[entries])
        order[entries] = entries.start + ascending[::-1]
    return order


def _break_ties(ascending: np.ndarray, values: np.ndarray, tie_keys: np.ndarray) -> np.ndarray:
    """Sort each run of equal values by key. np.lexsort is stable, and so several times slower."""
    sorted_values = values[ascending]
    if (is_new := sorted_values[1:] != sorted_values[:-1]).all():
        return ascending
    key_ranks = np.empty(len(values), np.int64)
    key_ranks[np.argsort(tie_keys)] = np.arange(len(values))
    return ascending[np.argsort(np.r_[0, is_new.cumsum()] * len(values) + key_ranks[ascending])]


@kernel
def _order_short_lists(
    offsets: np.ndarray, values: np.ndarray, tie_keys: np.ndarray | None
) -> np.ndarray:
    """An entry's rank is the count of the higher values. Long lists' entries are left at -1."""
    order = np.full(len(values), -1, np.int64)
    for index in range(len(offsets) - 1):
        start, stop = np.uint64(offsets[index]), np.uint64(offsets[index + 1])
        if stop - start > _MAX_COUNTED_SIZE:
            continue
        for entry in range(start, stop):
            value = values[entry]
            slot = start + _count_higher(values, start, stop, value)
            if tie_keys is not None:
                for other in range(start, stop):
                    is_ahead = (values[other] == value) & (tie_keys[other] > tie_keys[entry])
                    slot += np.uint64(is_ahead)
            elif order[slot] >= 0:  # it follows the earlier entries with an equal value
                for other in range(start, entry):
                    slot += np.uint64(values[other] == value)
            order[slot] = entry
    return order


@inline_kernel
def _count_higher(values: np.ndarray, start: np.uint64, stop: np.uint64, value: float) -> np.uint64:
    count = np.int32(0)  # with 32-bit lanes, the loop compiles to the widest vectors
    for other in range(start, stop):
        count = np.int32(count + np.int32(values[other] > value))
    return np.uint64(count)
