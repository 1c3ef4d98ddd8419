"""Sorts and merges ragged arrays, in which list i is `values[offsets[i]:offsets[i + 1]]`."""

import numpy as np

from offab.kernels.hashing import compute_table_size, hash64
from offab.kernels.jit import kernel


@kernel
def argsort_lists(offsets: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the permutation that sorts each list by ascending key. Ties keep their order."""
    order = np.arange(len(keys))
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        for index in range(start + 1, stop):
            if keys[index] < keys[index - 1]:
                order[start:stop] = start + np.argsort(keys[start:stop], kind="mergesort")
                break
    return order


@kernel
def merge_lists(offsets: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge, row by row, several ragged arrays of int64 keys into lists of distinct keys.

    Args:
        offsets: Of shape (array_count, row_count + 1), and indices into `keys` for every array.

    Returns:
        The offsets of the merged lists, the index in `keys` of each merged key's first occurrence,
        and the merged index of each of `keys`.
    """
    array_count, row_count = offsets.shape[0], offsets.shape[1] - 1
    sizes = (offsets[:, 1:] - offsets[:, :-1]).sum(axis=0)
    buffer = np.empty(compute_table_size(sizes.max()), np.int32)
    merged_offsets, merged_keys = np.zeros(row_count + 1, np.int64), np.empty(len(keys), np.int64)
    first_indices, inverse = np.empty(len(keys), np.int32), np.empty(len(keys), np.int32)
    count = 0
    for row in range(row_count):
        table = buffer[: compute_table_size(sizes[row])]
        table[:] = -1
        mask = len(table) - 1
        for array in range(array_count):
            for index in range(offsets[array, row], offsets[array, row + 1]):
                slot = hash64(keys[index]) & mask
                while table[slot] >= 0 and merged_keys[table[slot]] != keys[index]:
                    slot = (slot + 1) & mask
                if table[slot] < 0:
                    table[slot], merged_keys[count] = count, keys[index]
                    first_indices[count] = index
                    count += 1
                inverse[index] = table[slot]
        merged_offsets[row + 1] = count
    return merged_offsets, first_indices[:count], inverse
