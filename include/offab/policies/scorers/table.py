"""Scores from the retriever's own columns: its column `score`, or an expression over a table."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from offab.config.policies import Sampling, SamplingSettings, ScoreTablePolicy
from offab.errors import InputError
from offab.policies.expressions import Expression, evaluate_expressions, parse_expression
from offab.policies.retrievers.base import Retriever
from offab.policies.retrievers.table import MAX_MASKED_SCORE, TableRetriever, find_padding_items
from offab.policies.score_files import open_score_writer
from offab.policies.staged import StagedTable
from offab.policies.staging import ScoredEntries, StagingContext
from offab.policies.validation import validate_scores
from offab.sources.parsing import with_columns
from offab.sources.tables import ColumnKind


def stage_retrieval_scores(
    staging: StagingContext,
    policy: SamplingSettings,
    retriever: Retriever,
    expression: Expression | None = None,
) -> StagedTable:
    """Stage the retriever's column `score`, or else `expression` over its columns."""
    tables = (batch.select_entries() for batch in retriever.iter_batches())
    return staging.write_pools(_score_tables(retriever.source, tables, expression, policy.sampling))


def stage_table_scores(
    staging: StagingContext, policy: ScoreTablePolicy, retriever: TableRetriever
) -> StagedTable:
    """Stage `kind: scores` with a `path`. If its pools can be shared, only scores are written."""
    expression = parse_expression(policy.score, policy.parameters) if policy.score else None
    columns: dict[str, ColumnKind] = {"score": "number"}
    if expression:
        if expression.has_window:
            raise InputError(f"{expression.source}: a window function works over log.pool alone.")
        columns = {name: retriever.id_kinds.get(name, "feature") for name in expression.columns}
    retriever = retriever.with_columns(columns)
    if columns and (shared_pools := retriever.share_pools()):
        # An invalid table is read again below with its keys, so that the error has an example row.
        with (
            suppress(InputError),
            open_score_writer(staging.work_directory, shared_pools) as writer,
        ):
            tables = retriever.read_value_columns()
            for entries in _score_tables(retriever.source, tables, expression, policy.sampling):
                writer.write(entries.values["score"])
            return writer.finish()
    return stage_retrieval_scores(staging, policy, retriever, expression)


def _remove_padding(table: pa.Table) -> pa.Table:
    """Replace each masked score with -inf, and drop its row if the item is -1."""
    if "score" not in table.column_names or not pa.types.is_floating(table["score"].type):
        return table
    scores = table["score"].to_numpy()
    if scores.min(initial=0) > MAX_MASKED_SCORE:
        return table
    is_masked = scores <= MAX_MASKED_SCORE
    table = with_columns(table, score=pa.array(np.where(is_masked, -np.inf, scores)))
    if "item_id" not in table.column_names:  # the pools are shared, so they have no padding
        return table
    return table.filter(~(is_masked & find_padding_items(table)))


def _score_tables(
    source: str,
    tables: Iterable[pa.Table],
    expression: Expression | None,
    sampling: Sampling | None,
) -> Iterator[ScoredEntries]:
    for table in map(_remove_padding, tables):
        if expression:
            [scores] = evaluate_expressions([expression], table)
            validate_scores(source, table, scores, sampling, expression.source)
        else:
            scores = table["score"].to_numpy()
            validate_scores(source, table, scores, sampling)
        yield ScoredEntries(table, {"score": scores})
