"""Reuses a model's scores of the pools that its last run scored.

A pool's key is a hash of the model's digest and of the feature values that the model receives. It
doesn't depend on where these came from, so no change to a source or a setting can go unnoticed.

The cache is a ZIP file, whose checksums detect damage. Each batch has two members: START.STOP.N
holds the pools' keys and offsets, and START.STOP.N.scores holds their scores. START and STOP bound
the batch's buckets, so that a lookup reads only a few members.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from zipfile import ZipFile

import numpy as np
import pyarrow as pa

from offab.kernels import hashing
from offab.kernels.arrays import to_read_only
from offab.kernels.jit import kernel
from offab.storage.files import compute_digest
from offab.storage.partitioning import BucketRange
from offab.storage.score_store import ScoreStore

type Predictor = Callable[[pa.Table], np.ndarray]

_SCORES_SUFFIX = ".scores"
_INDEX_MULTIPLIER = 0x5851F42D4C957F2D  # any large odd number
_PROBE_ROWS = 256
_PROBE_TOLERANCE = 1e-13  # of the largest score; threads may sum a forest's trees in any order


class ScoreCache:
    """Reads the last run's scores of one policy, and writes this run's."""

    def __init__(self, reader: ZipFile | None, open_writer: Callable[[], ZipFile]) -> None:
        self.reused_count = 0  # of entries
        self._reader, self._open_writer = reader, lru_cache(1)(open_writer)
        self._bucket_ranges = _list_bucket_ranges(reader) if reader else {}
        self._read_member = lru_cache(8)(self._read_member_uncached)
        self._is_reusable: dict[str, bool] = {}  # by model digest
        self._batch_count = 0

    def compute_scores(
        self,
        model_digest: str,
        predict: Predictor,
        features: pa.Table,
        offsets: np.ndarray,
        buckets: BucketRange,
    ) -> np.ndarray:
        """Return `predict(features)`, calling it only for the pools that aren't in the cache.

        Args:
            model_digest: Covers everything but `features` on which a prediction depends.
            offsets: The first row of each pool, followed by the row count.
            buckets: The range of the pools' buckets.
        """
        if not self._is_reusable.get(model_digest, True):
            return predict(features)
        keys = _hash_pools(model_digest, features, offsets)
        scores, is_cached = self._lookup_scores(keys, offsets, buckets)
        if not is_cached.any():
            scores = predict(features)
        elif not is_cached.all():
            scores[~is_cached] = predict(features.filter(~is_cached))
        if model_digest not in self._is_reusable:
            self._is_reusable[model_digest] = _is_reproducible(predict, features, scores)
            if not self._is_reusable[model_digest]:
                return predict(features) if is_cached.any() else scores
        self.reused_count += int(np.count_nonzero(is_cached))
        self._write_batch(keys, offsets, scores, buckets)
        return scores

    def _lookup_scores(
        self, keys: np.ndarray, offsets: np.ndarray, buckets: BucketRange
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's score, which is undefined unless cached, and whether it is cached."""
        scores, is_cached = np.empty(offsets[-1]), np.zeros(offsets[-1], bool)
        for member, (start, stop) in self._bucket_ranges.items():
            if start >= buckets[1] or stop <= buckets[0]:
                continue
            stored_keys, stored_starts = np.frombuffer(self._read_member(member), np.int64).reshape(
                2, -1
            )
            indices = hashing.search_sorted_exact(keys, stored_keys)
            if (indices >= 0).any() and (content := self._read_member(member + _SCORES_SUFFIX)):
                starts = np.where(indices >= 0, stored_starts[indices], -1)
                _copy_pools(np.frombuffer(content), starts, offsets, scores, is_cached)
        return scores, is_cached

    def _read_member_uncached(self, member: str) -> bytes:
        """Return no bytes if the member is damaged, or if another run has removed the file."""
        assert self._reader
        with suppress(Exception):  # zipfile raises many types, depending on the damaged field
            return self._reader.read(member)
        return b""

    def _write_batch(
        self, keys: np.ndarray, offsets: np.ndarray, scores: np.ndarray, buckets: BucketRange
    ) -> None:
        writer, order = self._open_writer(), np.argsort(keys)
        member = f"{buckets[0]}.{buckets[1]}.{self._batch_count}"
        writer.writestr(member, np.stack([keys[order], offsets[order]]).tobytes())
        writer.writestr(member + _SCORES_SUFFIX, scores.data.cast("B"))
        self._batch_count += 1


@contextmanager
def open_score_cache(store: ScoreStore, name: str) -> Iterator[ScoreCache]:
    """Yield the cache `name`. Its new content is stored if the block ends without an error."""
    with ExitStack() as stack:
        reader = None
        with suppress(Exception):  # it is absent or damaged
            reader = ZipFile(stack.enter_context(store.open_latest(name)))

        def open_writer() -> ZipFile:
            sink = stack.enter_context(store.replace_latest(name))
            return stack.enter_context(ZipFile(sink, "w"))

        yield ScoreCache(reader, open_writer)


def _list_bucket_ranges(reader: ZipFile) -> dict[str, BucketRange]:
    """Return the buckets of each member that holds keys, except those with a damaged name."""
    ranges = {}
    for member in reader.namelist():
        with suppress(ValueError):
            start, stop, _ = map(int, member.split("."))
            ranges[member] = start, stop
    return ranges


def _is_reproducible(predict: Predictor, features: pa.Table, scores: np.ndarray) -> bool:
    """Whether a sample of the rows gets the same scores in another order, without the others.

    That fails for a model that is random, or that standardizes each batch of its input.
    """
    rows = np.arange(len(scores))[:: -max(2, len(scores) // _PROBE_ROWS)]
    expected = scores[rows]
    tolerance = _PROBE_TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(predict(features.take(rows)), expected, rtol=0, atol=tolerance)


def _hash_pools(model_digest: str, features: pa.Table, offsets: np.ndarray) -> np.ndarray:
    """Return an int64 for each pool, from the model and the types, values and order of its rows."""
    columns = [
        column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
        for column in features.columns
    ]
    seed = compute_digest(
        model_digest, features.column_names, [str(column.type) for column in columns]
    )
    keys = np.diff(offsets) + (int(seed, 16) >> 1)
    for column in columns:
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        _update_keys(keys, to_read_only(_encode_values(array)), offsets)
    return keys


def _encode_values(values: pa.Array) -> np.ndarray:
    """Return an integer for each value: its bits, or a hash of text. A null has its own code."""
    if pa.types.is_null(values.type):
        return np.zeros(len(values), np.int64)
    if pa.types.is_boolean(values.type):
        values = values.cast(pa.int8())
    if pa.types.is_primitive(values.type):
        data = np.frombuffer(
            values.buffers()[1], f"i{values.type.byte_width}", values.offset + len(values)
        )
        codes = data[values.offset :].astype(np.promote_types(data.dtype, np.int32), copy=False)
    else:
        is_binary = "binary" in str(values.type)  # which may not be valid UTF-8
        codes = hashing.encode_ids(
            values.cast(pa.large_binary()).view(pa.large_string()) if is_binary else values
        )
    if values.null_count:
        is_null = values.is_null().to_numpy(zero_copy_only=False)
        codes = np.where(is_null, np.int64(hashing.encode_id("\0null")), codes)
    return codes


@kernel
def _update_keys(keys: np.ndarray, codes: np.ndarray, offsets: np.ndarray) -> None:
    """Mix one column into each pool's key. A sum of hashes has no serial dependency."""
    for pool in range(len(keys)):
        pool_codes, total = codes[offsets[pool] : offsets[pool + 1]], 0
        for index in range(len(pool_codes)):
            total += hashing.hash64(pool_codes[index] + index * _INDEX_MULTIPLIER)
        keys[pool] = hashing.hash64(keys[pool] + total)


@kernel
def _copy_pools(
    source: np.ndarray,
    starts: np.ndarray,
    offsets: np.ndarray,
    scores: np.ndarray,
    is_cached: np.ndarray,
) -> None:
    """Copy the scores of each pool whose start in `source` isn't -1, and mark its rows."""
    for pool in range(len(starts)):
        size = offsets[pool + 1] - offsets[pool]
        if 0 <= starts[pool] <= len(source) - size:
            source_start, start = np.uint64(starts[pool]), np.uint64(offsets[pool])
            for index in range(np.uint64(size)):
                scores[start + index], is_cached[start + index] = source[source_start + index], True
