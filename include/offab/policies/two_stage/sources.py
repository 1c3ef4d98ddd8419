"""Stages one source of `retrieval`, and reads its top items for some contexts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from uuid import uuid4

import numpy as np
import pyarrow as pa

from offab.config.policies import EmbeddingPolicy, KeyedPolicy, TablePolicy
from offab.config.policies.retrieval import (
    LOGGED_POOL,
    RETRIEVAL_RANK,
    RETRIEVAL_SCORE,
    EmbeddingRetrieval,
    RetrievalSource,
    TableRetrieval,
)
from offab.errors import InputError
from offab.kernels import hashing
from offab.kernels.merge import argsort_lists
from offab.kernels.ragged import find_first_duplicate, gather_runs
from offab.limits import MAX_POOL
from offab.log.impressions import Impressions
from offab.policies.context_keys import get_period_starts
from offab.policies.pools import Pools
from offab.policies.retrievers.embeddings import EmbeddingRetriever
from offab.policies.retrievers.logged import retrieve_logged_pools
from offab.policies.retrievers.table import MAX_MASKED_SCORE, find_padding_items
from offab.policies.side_tables import require_current_day_column
from offab.policies.staged import StagedTable
from offab.policies.staging import ScoredEntries, StagingContext
from offab.policies.two_stage.contexts import ContextChunk, TextIds
from offab.policies.validation import raise_for_invalid_rows, validate_scores
from offab.sources.parsing import with_columns
from offab.sources.tables import ColumnKind


class _RetrievalTable(TablePolicy):
    """A `TableRetrieval` as a policy's table, so that it is read like one."""

    VALUES = ("score", "rank")


@dataclass(frozen=True)
class StagedSource:
    """A source's pools, with the values `score`, `rank` or both, before any cut at `top_n`."""

    description: str  # for error messages
    staged: StagedTable
    text_ids: TextIds
    has_scores: bool
    fallback: str | None = None
    top_n: int = MAX_POOL

    def read_top_items(self, chunk: ContextChunk) -> Pools:
        """Return a pool for each context, best first, with the two retrieval features as values.

        A context that the source lacks gets an empty pool. Raises InputError for a repeated item.
        """
        contexts, staged = Impressions(chunk.table), self.staged
        has_periods = staged.days or staged.valid_from_times
        period = [get_period_starts(staged, contexts)] if has_periods else []
        keys = hashing.combine_codes([*map(contexts.get_codes, staged.keys), *period], len(chunk))
        fallback_keys = keys
        if self.fallback:
            codes = [np.full(len(keys), hashing.encode_id(self.fallback))] * len(staged.keys)
            fallback_keys = hashing.combine_codes([*codes, *period], len(keys))
        pools = chunk.read_pools(staged, np.r_[keys, fallback_keys], _RetrievalTable.VALUES)
        indices = hashing.search_sorted_exact(keys, pools.contexts)
        indices[indices < 0] = hashing.search_sorted_exact(
            fallback_keys[indices < 0], pools.contexts
        )
        self._require_distinct_items(pools, indices, contexts)

        scores = pools.values.get("score", np.full(len(pools.items), np.nan, np.float32))
        order = argsort_lists(pools.offsets, pools.values.get("rank", -scores))
        sizes = np.append(pools.sizes, 0)[indices].clip(max=self.top_n)
        entries, offsets = (
            gather_runs(order, pools.offsets[indices], sizes),
            np.r_[0, sizes.cumsum()],
        )
        ranks = np.arange(1, len(entries) + 1) - np.repeat(offsets[:-1], sizes)
        values = {RETRIEVAL_SCORE: scores[entries], RETRIEVAL_RANK: ranks.astype(np.int32)}
        return Pools(chunk.codes, offsets, pools.items[entries], values)

    def _require_distinct_items(
        self, pools: Pools, pool_indices: np.ndarray, contexts: Impressions
    ) -> None:
        if (entry := find_first_duplicate(pools.offsets, pools.items)) >= 0:
            row = int((pool_indices == pools.entry_pool_indices[entry]).argmax())
            item = self.text_ids.decode(pools.items[entry : entry + 1])[0]
            details = contexts.describe_row(row, self.staged.keys), f"item_id '{item}'"
            raise InputError(
                f"{self.description}: an item of column 'item_id' is listed twice. Keep one row "
                "for each; if another column tells them apart, add it to the source's `key`."
                f"\nExample: {', '.join(filter(None, details))}"
            )


def stage_source(staging: StagingContext, source: RetrievalSource) -> StagedSource:
    """Return the staged `source`. Tables that differ only in `top_n` are read once."""
    staging, memo = replace(staging, name=f"source-{uuid4().hex}"), staging.shared.memo
    if isinstance(source, str):
        return memo(("source", source), lambda: _stage_logged_pools(staging))
    if isinstance(source, EmbeddingRetrieval):
        key = "source", source.model_dump_json()
        return memo(key, lambda: _stage_embeddings(staging, source))
    key = "source", source.model_dump_json(exclude={"top_n"})
    return replace(memo(key, lambda: _stage_table(staging, source)), top_n=source.top_n or MAX_POOL)


def _stage_table(staging: StagingContext, source: TableRetrieval) -> StagedSource:
    staging = replace(staging, policy=_RetrievalTable(**source.model_dump(exclude={"top_n"})))
    columns: dict[str, ColumnKind] = {"item_id": "id", "score": "number", "rank": "number"}
    tables = staging.read_keyed_table(source.path, columns, _RetrievalTable.VALUES)
    staged_source = _write_source(staging, source.path, tables)
    require_current_day_column(source.path, staged_source.staged, staging.log.days or [])
    return staged_source


def _stage_embeddings(staging: StagingContext, source: EmbeddingRetrieval) -> StagedSource:
    settings = source.model_dump(exclude={"top_n"})
    policy = EmbeddingPolicy(kind="embeddings", sampling="top_k", retrieve=source.top_n, **settings)
    staging = replace(staging, policy=policy)
    retriever = EmbeddingRetriever(staging, policy)
    tables = (batch.select_entries() for batch in retriever.iter_batches())
    staged_source = _write_source(staging, retriever.source, tables)
    return replace(staged_source, text_ids=TextIds.from_columns(retriever.iter_item_ids()))


def _stage_logged_pools(staging: StagingContext) -> StagedSource:
    """A pool's order is its ranking, unless it logs the retrieval features itself."""
    pools = retrieve_logged_pools(staging, staging.policy)
    features = {RETRIEVAL_SCORE: "score", RETRIEVAL_RANK: "rank"}
    features = {name: features[name] for name in pools.pool_feature_names if name in features}
    tables = (
        batch.select_entries([*pools.keys, "item_id", *features]).rename_columns(features)
        for batch in pools.iter_batches()
    )
    return _write_source(replace(staging, policy=KeyedPolicy(key=pools.keys)), LOGGED_POOL, tables)


def _write_source(
    staging: StagingContext, description: str, tables: Iterable[pa.Table]
) -> StagedSource:
    text_ids, has_scores = TextIds(), False

    def iter_entries() -> Iterator[ScoredEntries]:
        nonlocal text_ids, has_scores
        row_count = 0
        for table in tables:
            has_scores = "score" in table.column_names
            if not (has_scores or "rank" in table.column_names):  # the rows' order is the ranking
                table = with_columns(table, rank=pa.array(np.arange(len(table)) + row_count))
            row_count += len(table)
            table = _remove_masked_rows(table)
            names = [name for name in _RetrievalTable.VALUES if name in table.column_names]
            values = {name: table[name].to_numpy() for name in names}
            if has_scores:
                validate_scores(description, table, values["score"], None)
            if "rank" in values:
                problem, remedy = "column 'rank' is NaN", "Number each pool's items from the best."
                is_invalid = np.isnan(values["rank"])
                raise_for_invalid_rows(description, table, is_invalid, problem, remedy)
            if not pa.types.is_signed_integer(table["item_id"].type):
                text_ids |= TextIds.from_columns([table["item_id"]])
            yield ScoredEntries(table, values)

    staged = staging.write_pools(iter_entries())
    return StagedSource(description, staged, text_ids, has_scores, staging.policy.fallback)


def _remove_masked_rows(table: pa.Table) -> pa.Table:
    """Drop the items that a library filtered out, and its padding, which is the item -1."""
    is_masked = find_padding_items(table)
    if "score" in table.column_names:  # FAISS pads a list of distances with the highest float
        scores = table["score"].to_numpy()
        is_masked = (scores <= MAX_MASKED_SCORE) | (is_masked & (scores >= -MAX_MASKED_SCORE))
    return table.filter(~is_masked) if is_masked.any() else table
