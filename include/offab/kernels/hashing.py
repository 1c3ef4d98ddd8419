"""Ids as int64 codes, and the hashing, grouping and lookup of those codes.

Every worker computes the same codes without a shared dictionary. An integer, or its canonical
decimal string, is its own code: 7 and "7" match, and "007" does not. Other strings are hashed.
Among a billion of them, the probability of any collision is 3%, and of a collision with one given
id 5e-11.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from offab.kernels.arrays import to_read_only
from offab.kernels.buckets import BUCKET_COUNT
from offab.kernels.jit import kernel

SHARED_BUCKET = BUCKET_COUNT  # an extra bucket, for rows that every shard reads


def encode_ids(ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return the int64 code of each id. A null is encoded as 0 or as the empty string."""
    if isinstance(ids, pa.ChunkedArray):
        ids = ids.chunk(0) if ids.num_chunks == 1 else ids.combine_chunks()
    if pa.types.is_date32(ids.type):
        ids = ids.cast(pa.int32())
    if pa.types.is_integer(ids.type) and ids.type != pa.uint64():
        return (ids.fill_null(0) if ids.null_count else ids).cast(pa.int64()).to_numpy()
    text = ids.cast(pa.large_string()).fill_null("")
    _, offset_buffer, data = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[text.offset : text.offset + len(text) + 1]
    return _encode_strings(offsets, np.frombuffer(data or b"", np.uint8))


def encode_id(text: str) -> int:
    return int(encode_ids(pa.array([text]))[0])


def are_integers(ids: pa.ChunkedArray) -> bool:
    """Return whether all string ids are canonical integers, and so can be output as integers."""
    return pa.chunked_array([encode_ids(ids)]).cast(ids.type).equals(ids)


def combine_codes(columns: Sequence[np.ndarray], row_count: int) -> np.ndarray:
    """Return a composite key for each row of `columns`; `row_count` zeros if there is no column."""
    result = columns[0] if columns else np.zeros(row_count, np.int64)
    for column in columns[1:]:
        result = hash_values(result) + column
    return result


def assign_buckets(unit_codes: np.ndarray) -> np.ndarray:
    """Return the hash partition, from 0 to BUCKET_COUNT - 1, of each user's or request's code."""
    return (hash_values(unit_codes) & (BUCKET_COUNT - 1)).astype(np.uint16)


@kernel
def hash64(value: int) -> int:
    """Apply SplitMix64's finalizer, a bijection in which each input bit affects all outputs."""
    bits = np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)))  # type: ignore[return-value]


@kernel
def hash_values(values: np.ndarray) -> np.ndarray:
    """Apply `hash64` to each element."""
    result = np.empty(len(values), np.int64)
    for i in range(len(values)):
        result[i] = hash64(values[i])
    return result


@kernel
def _is_repeat(data: np.ndarray, previous_start: int, start: int, stop: int) -> bool:
    if stop - start != start - previous_start or (
        stop > start and data[stop - 1] != data[start - 1]
    ):
        return False
    previous_bytes, current, differences = data[previous_start:start], data[start:stop], 0
    for byte_index in range(len(current)):
        differences |= previous_bytes[byte_index] ^ current[byte_index]
    return differences == 0


@kernel
def _encode_strings(offsets: np.ndarray, data: np.ndarray) -> np.ndarray:
    result = np.empty(len(offsets) - 1, np.int64)
    for i in range(len(result)):
        start, stop = offsets[i], offsets[i + 1]
        # A request's rows repeat its ids, and comparing is much faster than hashing.
        if i and _is_repeat(data, offsets[i - 1], start, stop):
            result[i] = result[i - 1]
            continue
        is_negative = stop - start > 1 and data[start] == ord("-")
        first_digit = start + is_negative
        is_canonical = 0 < stop - first_digit <= 19 and (
            data[first_digit] != ord("0") or stop - start == 1
        )
        magnitude = np.uint64(0)
        for byte_index in range(first_digit, stop if is_canonical else first_digit):
            is_canonical &= ord("0") <= data[byte_index] <= ord("9")
            magnitude = magnitude * np.uint64(10) + np.uint64(data[byte_index] & 15)
        if is_canonical and magnitude <= np.uint64(2**63 - 1) + np.uint64(is_negative):
            result[i] = -np.int64(magnitude) if is_negative else np.int64(magnitude)
        else:
            hashed = stop - start
            for byte_index in range(start, stop):
                hashed = hash64(hashed) + data[byte_index]
            result[i] = hash64(hashed)
    return result


def factorize(
    values: np.ndarray, offsets: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Index the distinct values in order of first appearance.

    Args:
        offsets: Delimits segments of `values`, such as each user's rows. Equal values in different
            segments count as distinct. Each segment's hash table then fits in the CPU cache.

    Returns:
        The index of each row's value, and the first row of each distinct value.
    """
    offsets = np.array([0, len(values)]) if offsets is None else offsets
    return _factorize_segments(to_read_only(values, np.int64), offsets)


@kernel
def _factorize_segments(values: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    table = np.empty(compute_table_size(len(values)), np.int32)
    inverse, first_rows = np.empty(len(values), np.int64), np.empty(len(values), np.int64)
    distinct_count = 0
    for segment in range(len(offsets) - 1):
        start, stop = offsets[segment], offsets[segment + 1]
        # A sparse table avoids the mispredicted branches of collisions.
        mask = min(compute_table_size(4 * (stop - start)), len(table)) - 1
        table[: mask + 1] = -1
        for row in range(start, stop):
            if row > start and values[row] == values[row - 1]:
                inverse[row] = inverse[row - 1]
                continue
            slot = hash64(values[row]) & mask
            while table[slot] >= 0 and values[first_rows[table[slot]]] != values[row]:
                slot = (slot + 1) & mask
            if table[slot] < 0:
                table[slot], first_rows[distinct_count] = distinct_count, row
                distinct_count += 1
            inverse[row] = table[slot]
    return inverse, first_rows[:distinct_count].copy()


@kernel
def compute_table_size(entry_count: int) -> int:
    """Return a power of two that keeps an open-addressing table's load factor under 0.5."""
    size = 8
    while size <= 2 * entry_count:
        size *= 2
    return size


def search_sorted_exact(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Return the first index of each code in `sorted_values`, or -1 where it is absent."""
    if not len(sorted_values):
        return np.full(np.shape(values), -1)
    codes = to_read_only(values, np.int64), to_read_only(sorted_values, np.int64)
    return _search_by_interpolation(*codes).reshape(np.shape(values))


@kernel
def _search_by_interpolation(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Interpolate twice, and then gallop to the first match.

    Codes are mostly dense integers or uniform hashes, so this reads a few cache lines of a large
    array. On other codes it takes at most twice the steps of a binary search.
    """
    last, indices = len(sorted_values) - 1, np.full(len(values), -1)
    slope = last / max(float(sorted_values[last]) - float(sorted_values[0]), 1.0)
    for row, value in enumerate(values):
        low = 0
        for _ in range(2):
            low = int(min(max(low + (float(value) - float(sorted_values[low])) * slope, 0), last))
        high, step = low, 1
        while high < last and sorted_values[high] < value:
            low, high, step = high, min(high + step, last), 2 * step
        while low > 0 and sorted_values[low] >= value:
            low, high, step = max(low - step, 0), low, 2 * step
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if sorted_values[middle] < value else (low, middle)
        if sorted_values[low] == value:
            indices[row] = low
    return indices


def find_run_offsets(values: np.ndarray) -> np.ndarray:
    """Return the start of each run of equal values, followed by `len(values)`."""
    if not len(values):
        return np.zeros(1, np.int64)
    return np.r_[0, np.flatnonzero(values[1:] != values[:-1]) + 1, len(values)]
