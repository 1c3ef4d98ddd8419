"""Combines a policy's sources into one pool for each logged context."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from uuid import uuid4

import numpy as np
import pyarrow as pa

from offab.config.policies.retrieval import RETRIEVAL_RANK, RETRIEVAL_SCORE
from offab.errors import InputError
from offab.kernels import hashing
from offab.kernels.merge import merge_lists
from offab.kernels.ragged import gather_runs
from offab.policies.pools import Pools
from offab.policies.staged import StagedTable
from offab.policies.staging import StagingContext
from offab.policies.two_stage.contexts import ContextChunk, iter_context_chunks
from offab.policies.two_stage.sources import StagedSource
from offab.storage.spill import write_spill

_CONCURRENT_RETRIEVALS = 4


@dataclass(frozen=True, eq=False)
class RetrievedPools:
    """The pools of one `retrieval`, which every ranker over it shares.

    Their values are the two retrieval features. The column `start` locates each pool in a score
    file that follows the order of `iter_context_chunks`.
    """

    staged: StagedTable
    sources: Sequence[StagedSource]
    columns: tuple[str, ...]  # of the log, which identify a context

    def read_pools(self, chunk: ContextChunk, value_names: Sequence[str]) -> Pools:
        """Return a pool for each of the chunk's contexts, in their order. It may be empty."""
        pools = chunk.read_pools(self.staged, chunk.codes, value_names)
        indices = hashing.search_sorted_exact(chunk.codes, pools.contexts)
        starts, sizes = pools.offsets[indices], np.append(pools.sizes, 0)[indices]
        values = {name: gather_runs(array, starts, sizes) for name, array in pools.values.items()}
        items = gather_runs(pools.items, starts, sizes)
        return Pools(chunk.codes, np.r_[0, sizes.cumsum()], items, values)


def stage_retrieved_pools(
    staging: StagingContext, sources: Sequence[StagedSource], columns: Sequence[str]
) -> RetrievedPools:
    """Return the union of `sources` for each logged value of `columns`. It is memoized.

    An item that several sources hold has the score and the rank that the first one gives it.
    """
    source_keys = tuple((*source.staged.files, source.top_n) for source in sources)
    return staging.shared.memo(
        ("retrieved pools", source_keys, *columns), lambda: _write_pools(staging, sources, columns)
    )


def merge_pools(
    parts: Sequence[Pools], value_names: Sequence[str] = ()
) -> tuple[Pools, np.ndarray]:
    """Merge the pools of the same contexts, keeping the first of each context's equal entries.

    Entries are equal if they agree in the item and in `value_names`. Also returns the merged index
    of each entry of the concatenated `parts`.
    """
    filled_parts = [part for part in parts if len(part.items)]
    if len(filled_parts) <= 1:
        [pools] = filled_parts or parts[:1]
        return pools, np.arange(len(pools.items), dtype=np.int32)
    items = np.concatenate([part.items for part in filled_parts])
    values = {
        name: np.concatenate([part.values[name] for part in filled_parts])
        for name in filled_parts[0].values
    }
    value_codes = [values[name].astype(np.float64).view(np.int64) for name in value_names]
    starts = np.cumsum([0, *(len(part.items) for part in filled_parts[:-1])])
    offsets, first_entries, inverse = merge_lists(
        np.stack([part.offsets for part in filled_parts]) + starts[:, None],
        hashing.combine_codes([items, *value_codes], len(items)),
    )
    values = {name: array[first_entries] for name, array in values.items()}
    return Pools(parts[0].contexts, offsets, items[first_entries], values), inverse


def _write_pools(
    staging: StagingContext, sources: Sequence[StagedSource], columns: Sequence[str]
) -> RetrievedPools:
    entry_count = pool_count = 0
    days: set[int] = set()
    unmatched_sources = dict(enumerate(sources))

    def iter_bucketed_pools() -> Iterator[tuple[pa.Table, np.ndarray]]:
        nonlocal entry_count, pool_count
        # Several retrievals are staged at once, so together they take the memory of one chunk.
        entries_per_context = _CONCURRENT_RETRIEVALS * sum(
            map(_estimate_entries_per_context, sources)
        )
        for chunk in iter_context_chunks(staging, columns, entries_per_context):
            parts = [source.read_top_items(chunk) for source in sources]
            for index, part in enumerate(parts):
                if len(part.items):
                    unmatched_sources.pop(index, None)
            if "day" in columns:
                days.update(np.unique(hashing.encode_ids(chunk.table["day"])).tolist())
            pools = merge_pools(parts)[0]
            rows = np.flatnonzero(pools.sizes)
            offsets = np.append(pools.offsets[rows], len(pools.items))
            table = Pools(chunk.codes[rows], offsets, pools.items, pools.values).to_arrow()
            starts = pa.array(offsets[:-1] + entry_count)
            entry_count, pool_count = entry_count + len(pools.items), pool_count + len(rows)
            yield table.append_column("start", starts), chunk.buckets[rows]

    prefix = f"models/retrieved-{uuid4().hex}"
    files = write_spill(staging.work_directory, prefix, iter_bucketed_pools(), staging.log.shards)
    for source in unmatched_sources.values():
        raise InputError(
            f"{source.description} has items for none of the log's values of "
            f"{' and '.join(source.staged.keys) or 'day'}. Export it with the log's ids, which "
            "are compared as text, so 007 isn't 7."
        )
    has_one_score = len(sources) == 1 and sources[0].has_scores  # a union's aren't comparable
    staged = StagedTable(
        files=files,
        keys=[name for name in columns if name != "day"],
        days=sorted(days),
        mean_pool_size=entry_count / pool_count,
        retrieval_feature=RETRIEVAL_SCORE if has_one_score else RETRIEVAL_RANK,
    )
    return RetrievedPools(staged, sources, tuple(columns))


def _estimate_entries_per_context(source: StagedSource) -> float:
    """A table with no key is read once for a whole chunk, so only its top items count."""
    size = source.staged.mean_pool_size
    return size if source.staged.keys else min(size, source.top_n)
