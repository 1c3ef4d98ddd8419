"""The distinct (context, item) pairs of several retrievals, as pools for one ranker to score."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce
from itertools import batched
from operator import or_
from uuid import uuid4

import numpy as np
import pyarrow as pa

from offab.config.policies import PythonPolicy
from offab.config.policies.retrieval import RETRIEVAL_FEATURES
from offab.kernels import hashing
from offab.log.pools import to_list_array
from offab.policies.joined_features import JoinedFeatures
from offab.policies.pools import Pools
from offab.policies.retrievers.base import MaterializedPools, write_pool_batches
from offab.policies.score_files import write_identity_permutation
from offab.policies.staged import StagedTable
from offab.policies.staging import StagingContext
from offab.policies.two_stage.contexts import ContextChunk, iter_context_chunks
from offab.policies.two_stage.retrieved_pools import RetrievedPools, merge_pools
from offab.runtime.parallel import iter_in_threads
from offab.sources.parsing import to_numbers, with_columns

_MAX_OPEN_FILES = 64
_MAX_CONCURRENT_CHUNKS = 4  # each takes about 100 MB while it is merged
_INDEX_SCHEMA = pa.schema([("pairs", pa.large_list(pa.int32()))])


@dataclass(frozen=True)
class DistinctPairs:
    """The pairs to score, and each retrieval's entries among them."""

    pools: MaterializedPools
    retrievals: Sequence[RetrievedPools]
    # An Arrow stream with a record batch for each chunk, and in it a row for each retrieval: the
    # indices of its entries among the chunk's pairs.
    index_file: str
    pair_counts: list[int]  # by chunk

    def distribute_scores(self, scored: StagedTable) -> list[StagedTable]:
        """Return each retrieval's pools with their scores, given those of `pools`."""
        directory, records = self.pools.work_directory, []
        assert scored.score_file
        item_size = np.dtype(scored.score_type).itemsize
        for rows in batched(range(len(self.retrievals)), _MAX_OPEN_FILES, strict=False):
            files = {row: f"models/scores-{uuid4().hex}" for row in rows}
            with ExitStack() as stack:
                sinks = {row: stack.enter_context(directory.create(files[row])) for row in rows}
                source = stack.enter_context(directory.open(scored.score_file))
                chunks = pa.ipc.open_stream(stack.enter_context(directory.open(self.index_file)))
                for chunk, pair_count in zip(chunks, self.pair_counts, strict=True):
                    scores = np.frombuffer(source.read(pair_count * item_size), scored.score_type)
                    for row, sink in sinks.items():
                        sink.write(scores.take(chunk["pairs"][row].values.to_numpy()).data)
            update = {"score_type": scored.score_type, "modules": scored.modules}
            records += [
                self.retrievals[row].staged.model_copy(update=update | {"score_file": file})
                for row, file in files.items()
            ]
        return records


def load_joined_features(
    staging: StagingContext, columns: Collection[str]
) -> tuple[JoinedFeatures, dict[str, str]]:
    """Return the feature tables for contexts of `columns`, and why any feature is unusable."""
    own_columns = frozenset({*columns, *RETRIEVAL_FEATURES} - {"user_id", "request_id", "day"})

    def load_tables() -> tuple[JoinedFeatures, dict[str, str]]:
        errors: dict[str, str] = {}
        prefix = f"models/features-{uuid4().hex}"
        return JoinedFeatures(staging, None, own_columns, errors, prefix), errors

    return staging.shared.memo(("joined features", own_columns), load_tables)


def materialize_distinct_pairs(
    staging: StagingContext, retrievals: Sequence[RetrievedPools], retrieval_features: Sequence[str]
) -> DistinctPairs:
    """Write the union of `retrievals` in each context, with the features.

    Args:
        retrieval_features: Those that the ranker reads. Entries that differ in one stay separate.
    """
    directory, prefix = staging.work_directory, f"models/pairs-{uuid4().hex}"
    columns = retrievals[0].columns
    joined_features, errors = load_joined_features(staging, columns)
    sources = [source for retrieval in retrievals for source in retrieval.sources]
    text_ids = reduce(or_, (source.text_ids for source in sources))
    integer_ids = {"user_id", "request_id"}.intersection(columns)
    files: list[str] = []
    pair_counts: list[int] = []
    has_timestamp = False

    def build_table(chunk: ContextChunk, pools: Pools) -> pa.Table:
        rows = np.flatnonzero(pools.sizes)
        table = _convert_request_features(staging, chunk.table.take(rows))
        if "user_id" in columns:
            table = joined_features.join_user_features(table, chunk.bucket_range)
        offsets = np.append(pools.offsets[rows], len(pools.items))
        values = {name: pa.array(pools.values[name]) for name in retrieval_features}
        for name, array in {"item_id": text_ids.decode(pools.items), **values}.items():
            table = table.append_column(name, to_list_array(offsets, array))
        return table

    def merge_chunk(chunk: ContextChunk) -> tuple[pa.Table, pa.Array, int] | None:
        """Return the pairs, each retrieval's indices among them, and their number."""
        parts = [retrieval.read_pools(chunk, retrieval_features) for retrieval in retrievals]
        pools, pair_indices = merge_pools(parts, retrieval_features)
        if not len(pools.items):
            return None
        offsets = np.cumsum([0, *(len(part.items) for part in parts)])
        indices = to_list_array(offsets, pa.array(pair_indices))
        return build_table(chunk, pools), indices, len(pools.items)

    index_file = f"{prefix}.index"
    with directory.create(index_file) as sink, pa.ipc.new_stream(sink, _INDEX_SCHEMA) as writer:
        entries_per_context = sum(retrieval.staged.mean_pool_size for retrieval in retrievals)
        chunks = iter_context_chunks(staging, columns, entries_per_context)
        for table, indices, pair_count in filter(
            None, iter_in_threads(merge_chunk, chunks, _MAX_CONCURRENT_CHUNKS)
        ):
            writer.write_batch(pa.record_batch([indices], schema=_INDEX_SCHEMA))
            pair_counts.append(pair_count)
            has_timestamp = "timestamp" in table.column_names
            integer_ids = {name for name in integer_ids if hashing.are_integers(table[name])}
            files.append(f"{prefix}.{len(files)}")
            write_pool_batches(directory, files[-1], table)

    materialized = MaterializedPools(
        source=" and ".join(dict.fromkeys(source.description for source in sources)),
        work_directory=directory,
        files=files,
        keys=list(columns),
        shared_pools=write_identity_permutation(directory, pair_counts),
        pool_feature_names=[*["timestamp"] * has_timestamp, *retrieval_features],
        joined_features=joined_features,
        integer_ids=integer_ids | (set() if len(text_ids.codes) else {"item_id"}),
        errors_by_feature=errors | _explain_missing_user(joined_features, columns),
        source_feature_names=set(),
    )
    return DistinctPairs(materialized, retrievals, index_file, pair_counts)


def _explain_missing_user(features: JoinedFeatures, columns: Collection[str]) -> dict[str, str]:
    message = "It is a user feature, so add user_id to the policy's `key`."
    return {} if "user_id" in columns else dict.fromkeys(features.user_feature_names, message)


def _convert_request_features(staging: StagingContext, contexts: pa.Table) -> pa.Table:
    """Parse the numeric `reward_model.features`, except for a function, which returns its keys."""
    if isinstance(staging.policy, PythonPolicy):
        return contexts
    names = set(staging.log.numeric_features).intersection(contexts.column_names)
    return with_columns(contexts, **{name: to_numbers(contexts[name]) for name in names})
