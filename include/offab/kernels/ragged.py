"""Operations on ragged arrays, in which list i is `values[offsets[i]:offsets[i + 1]]`."""

import numpy as np
import pyarrow as pa

from offab.kernels.arrays import to_read_only
from offab.kernels.hashing import compute_table_size
from offab.kernels.jit import inline_kernel, kernel
from offab.kernels.simd import prefetch_range

_PREFETCH_RUNS = 12  # how many runs ahead `gather_runs` prefetches


def take_rows(column: pa.ChunkedArray, indices: np.ndarray) -> pa.Array:
    """Return `column.take(indices)`. Arrow's own take is several times slower on list columns."""
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if not _holds_number_lists(array):
        return array.take(indices)
    offsets = array.offsets.to_numpy()
    starts, sizes = offsets[indices], np.diff(offsets)[indices]
    values = gather_runs(array.values.to_numpy(), starts, sizes)
    return type(array).from_arrays(np.r_[0, sizes.cumsum()], values, array.type)


def _holds_number_lists(array: pa.Array) -> bool:
    """Return whether it has lists of integers or floats, with no null at either level."""
    if not (pa.types.is_list(array.type) or pa.types.is_large_list(array.type)):
        return False
    value_type = array.type.value_type
    is_number = pa.types.is_integer(value_type) or pa.types.is_floating(value_type)
    return is_number and not (array.null_count or array.values.null_count)


def gather_runs(values: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the concatenation of `values[starts[i]:starts[i] + sizes[i]]` over all i."""
    bits = to_read_only(values).view(f"u{values.itemsize}")
    runs = to_read_only(starts, np.int64), to_read_only(sizes, np.int64)
    return _gather_runs(bits, *runs).view(values.dtype)


@kernel
def _gather_runs(values: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    result, target = np.empty(sizes.sum(), values.dtype), np.uint64(0)
    for run in range(len(starts)):
        upcoming = min(run + _PREFETCH_RUNS, len(starts) - 1)
        prefetch_range(values, starts[upcoming], starts[upcoming] + min(sizes[upcoming], 128))
        source, size = np.uint64(starts[run]), np.uint64(sizes[run])
        for element in range(size):
            result[target + element] = values[source + element]
        target += size
    return result


@kernel
def find_first_duplicate(offsets: np.ndarray, items: np.ndarray) -> int:
    """Return the index of the first entry whose item occurs earlier in the same list, or -1."""
    buffer = _allocate_hash_table(offsets)
    for pool in range(len(offsets) - 1):
        start, stop = offsets[pool], offsets[pool + 1]
        table = buffer[: compute_table_size(2 * (stop - start))]
        duplicate = _fill_hash_table(items[start:stop], table)
        if duplicate >= 0:
            return start + duplicate
    return -1


@kernel
def locate_items(
    query_offsets: np.ndarray,
    query_items: np.ndarray,
    pool_indices: np.ndarray,
    offsets: np.ndarray,
    items: np.ndarray,
) -> np.ndarray:
    """Look up each item of query list q in the pool `pool_indices[q]`.

    The pools are the lists of `offsets` and `items`. Returns an index into `items` for each of
    `query_items`, or -1 where the pool lacks the item or the pool index is negative.
    """
    entries = np.full(len(query_items), -1, np.int32)
    buffer = _allocate_hash_table(offsets)
    hashed_pool = -1
    for query in np.argsort(pool_indices):
        pool = pool_indices[query]
        if pool < 0:
            continue
        start, stop = offsets[pool], offsets[pool + 1]
        pool_items, table = items[start:stop], buffer[: compute_table_size(2 * (stop - start))]
        first = query_offsets[query]
        for index in range(first, query_offsets[query + 1]):
            # Fast path: models that score the same pool usually list it in the same order.
            if index - first < len(pool_items) and pool_items[index - first] == query_items[index]:
                entries[index] = start + index - first
                continue
            if hashed_pool != pool:
                _fill_hash_table(pool_items, table)
                hashed_pool = pool
            entry = table[_find_slot(pool_items, table, query_items[index])]
            if entry >= 0:
                entries[index] = start + entry
    return entries


@kernel
def union_pools(
    base_offsets: np.ndarray,
    base_items: np.ndarray,
    pool_indices: np.ndarray,
    offsets: np.ndarray,
    items: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Append to base list b the items of the pool `pool_indices[b]` that it lacks.

    A negative pool index leaves the list unchanged. Returns the offsets and items of the unions.
    """
    max_offsets = base_offsets.copy()
    added_count = 0
    for row in range(len(pool_indices)):
        if pool_indices[row] >= 0:
            added_count += offsets[pool_indices[row] + 1] - offsets[pool_indices[row]]
        max_offsets[row + 1] += added_count
    buffer = _allocate_hash_table(max_offsets)
    merged, count = np.empty(max_offsets[-1], np.int64), 0
    merged_offsets = np.zeros(len(max_offsets), np.int64)
    for row in range(len(pool_indices)):
        start, row_items = count, base_items[base_offsets[row] : base_offsets[row + 1]]
        count += len(row_items)
        merged[start:count] = row_items
        pool = pool_indices[row]
        if pool >= 0:
            table = buffer[: compute_table_size(2 * (max_offsets[row + 1] - max_offsets[row]))]
            _fill_hash_table(row_items, table)
            union_items = merged[start:]
            for item in items[offsets[pool] : offsets[pool + 1]]:
                slot = _find_slot(union_items, table, item)
                if table[slot] < 0:
                    table[slot], merged[count] = count - start, item
                    count += 1
        merged_offsets[row + 1] = count
    return merged_offsets, merged[:count].copy()


@kernel
def _allocate_hash_table(offsets: np.ndarray) -> np.ndarray:
    """Return an uninitialised hash table that is large enough for the longest list."""
    capacity = 2 * np.diff(offsets).max() if len(offsets) > 1 else 0
    return np.empty(compute_table_size(capacity), np.int32)


@inline_kernel
def _fill_hash_table(items: np.ndarray, table: np.ndarray) -> int:
    """Insert each item's index into `table`. Stop at a duplicate and return its index, else -1."""
    table[:] = -1
    for entry in range(len(items)):
        slot = _find_slot(items, table, items[entry])
        if table[slot] >= 0:
            return entry
        table[slot] = entry
    return -1


@inline_kernel
def _find_slot(items: np.ndarray, table: np.ndarray, item: int) -> int:
    """Return the slot that holds `item`, or else the empty slot where linear probing ends."""
    mask = len(table) - 1
    slot = ((item * 0x1E3779B97F4A7C15) >> 40) & mask
    while table[slot] >= 0 and items[table[slot]] != item:
        slot = (slot + 1) & mask
    return slot
