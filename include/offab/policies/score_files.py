"""Scores stored separately from their pools, so that policies with equal pools store them once.

The pools are spill files whose column `start` holds the offset of each pool's scores. A policy's
score file is a raw array in the same order, so a range of buckets is one contiguous range for each
batch that was staged.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import IO
from uuid import uuid4

import numpy as np
import pyarrow as pa

from offab.errors import InputError
from offab.kernels.ragged import gather_runs, take_rows
from offab.policies.pools import Pools
from offab.policies.staged import StagedTable
from offab.policies.staging import ScoredEntries, StagingContext
from offab.storage.files import Directory

_RUN_SCHEMA = pa.schema([("start", pa.int32()), ("size", pa.int32())])
_MAX_GAP = 2**12  # reading and discarding this many scores is cheaper than another read call


@dataclass(frozen=True)
class SharedPools:
    """Pools that were staged without values, for which any number of policies can write scores."""

    staged: StagedTable
    permutation_file: str  # for each batch: its input rows in stored order, run-length encoded


def stage_shared_pools(staging: StagingContext, tables: Iterable[pa.Table]) -> SharedPools:
    """Stage `tables`, which have one row per entry with the key columns and item_id."""
    prefix, written_count = f"models/pools-{uuid4().hex}", 0
    permutation_file = f"{prefix}.order"

    def serialize(pools: Pools, buckets: np.ndarray) -> pa.Table:
        nonlocal written_count
        table, order = pools.to_arrow(), np.argsort(buckets, kind="stable")
        input_rows = take_rows(table["row"], order)
        starts = np.empty(len(order), np.int64)
        starts[order] = input_rows.offsets.to_numpy()[:-1].astype(np.int64) + written_count
        written_count += len(pools.items)
        permutation_writer.write_batch(_encode_runs(input_rows.values.to_numpy()))
        return table.drop_columns("row").append_column("start", pa.array(starts))

    batches = (
        ScoredEntries(table, {"row": np.arange(len(table), dtype=np.int32)}) for table in tables
    )
    with (
        staging.work_directory.create(permutation_file) as sink,
        pa.ipc.new_stream(sink, _RUN_SCHEMA) as permutation_writer,
    ):
        return SharedPools(staging.write_pools(batches, prefix, serialize), permutation_file)


def write_identity_permutation(work_directory: Directory, batch_sizes: list[int]) -> SharedPools:
    """Return pools with no files, for a `ScoreWriter` that keeps the scores in their order."""
    permutation_file = f"models/pools-{uuid4().hex}.order"
    with (
        work_directory.create(permutation_file) as sink,
        pa.ipc.new_stream(sink, _RUN_SCHEMA) as writer,
    ):
        for size in batch_sizes:
            writer.write_batch(pa.record_batch([[0], [size]], schema=_RUN_SCHEMA))
    return SharedPools(StagedTable(), permutation_file)


def _encode_runs(indices: np.ndarray) -> pa.RecordBatch:
    """Return the first value and the size of each run of consecutive integers."""
    offsets = np.r_[0, np.flatnonzero(np.diff(indices) != 1) + 1, len(indices)]
    columns = [indices[offsets[:-1]], np.diff(offsets).astype(np.int32)]
    return pa.record_batch(columns, schema=_RUN_SCHEMA)


class ScoreWriter:
    """Accepts scores in the row order of the pools' input, and writes them in stored order."""

    def __init__(
        self, staged: StagedTable, sink: IO[bytes], permutations: Iterable[pa.RecordBatch]
    ) -> None:
        self._staged, self._sink, self._permutations = staged, sink, iter(permutations)
        self._permutation = next(self._permutations, None)
        self._buffer = np.empty(0, np.float32)

    def write(self, scores: np.ndarray) -> None:
        """Append `scores`, whose length needn't match that of a staged batch."""
        self._buffer = np.concatenate([self._buffer, scores]) if len(self._buffer) else scores
        while self._permutation is not None:
            starts, sizes = (column.to_numpy() for column in self._permutation.columns)
            if len(self._buffer) < (count := sizes.sum()):
                break
            batch, self._buffer = self._buffer[:count], self._buffer[count:]
            self._sink.write((batch if len(sizes) == 1 else gather_runs(batch, starts, sizes)).data)
            self._permutation = next(self._permutations, None)

    def finish(self) -> StagedTable:
        """Return the policy's record. Raise InputError unless each entry got exactly one score."""
        if self._permutation is not None or len(self._buffer):
            comparison = "more" if self._permutation is None else "fewer"
            raise InputError(
                f"there are {comparison} scores than staged pool entries, so the input files "
                "changed after the run began. Start a new run."
            )
        return self._staged.model_copy(update={"score_type": self._buffer.dtype.name})


@contextmanager
def open_score_writer(work_directory: Directory, pools: SharedPools) -> Iterator[ScoreWriter]:
    """Create a score file for `pools`."""
    name = f"models/scores-{uuid4().hex}"
    with work_directory.create(name) as sink, work_directory.open(pools.permutation_file) as source:
        staged = pools.staged.model_copy(update={"score_file": name})
        yield ScoreWriter(staged, sink, pa.ipc.open_stream(source))


@dataclass(frozen=True)
class ScoreIndex:
    """The location of some pools' scores, valid for the file of any policy with those pools."""

    read_ranges: list[tuple[int, int]]  # (start, stop) in the file, counted in scores
    starts: np.ndarray  # each pool's offset in the concatenation of `read_ranges`
    sizes: np.ndarray

    @classmethod
    def from_ranges(cls, starts: np.ndarray, sizes: np.ndarray) -> ScoreIndex:
        """Coalesce the pools' ranges of the file into few reads."""
        order = np.argsort(starts)
        sorted_starts, sorted_stops = starts[order], starts[order] + sizes[order]
        gaps = sorted_starts[1:] - sorted_stops[:-1]
        boundaries = np.r_[0, np.flatnonzero(gaps > _MAX_GAP) + 1, len(order)]
        buffer_starts, read_ranges, buffer_size = np.empty(len(order), np.int32), [], 0
        for low, high in pairwise(boundaries):
            start, stop = int(sorted_starts[low]), int(sorted_stops[high - 1])
            buffer_starts[order[low:high]] = sorted_starts[low:high] - start + buffer_size
            read_ranges.append((start, stop))
            buffer_size += stop - start
        return cls(read_ranges, buffer_starts, sizes)

    def read_scores(self, work_directory: Directory, staged: StagedTable) -> np.ndarray:
        """Return one score per entry, with the pools in the order given to `from_ranges`."""
        assert staged.score_file
        buffer = np.empty(sum(stop - start for start, stop in self.read_ranges), staged.score_type)
        offset = 0
        with work_directory.open(staged.score_file) as file:
            for start, stop in self.read_ranges:
                file.seek(start * buffer.itemsize)
                file.readinto(buffer[offset : offset + stop - start].data)  # type: ignore[attr-defined]
                offset += stop - start
        return gather_runs(buffer, self.starts, self.sizes)
