"""Stages the kinds that have no scores: lists, probabilities, Thompson sampling and uniform."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from offab.errors import InputError
from offab.kernels import hashing
from offab.policies.retrievers.base import Retriever
from offab.policies.retrievers.table import TableRetriever
from offab.policies.staged import StagedTable
from offab.policies.staging import ScoredEntries, StagingContext
from offab.policies.validation import raise_for_invalid_rows
from offab.sources.tables import ColumnKind

_POSITION_LIMIT = 2**15  # positions are staged as int16


def stage_items(staging: StagingContext, _policy: object, retriever: Retriever) -> StagedTable:
    """Stage the retriever's pools with no values."""
    batches = retriever.iter_batches()
    return staging.write_pools(ScoredEntries(batch.select_entries(), {}) for batch in batches)


def stage_lists(staging: StagingContext, _policy: object, retriever: TableRetriever) -> StagedTable:
    """Stage the values `position` and `draw` of a table of sampled lists."""
    return _stage_with_positions(
        staging,
        retriever,
        {"draw": "id"},
        lambda table: {"draw": hashing.encode_ids(table["draw"])},
    )


def stage_probabilities(
    staging: StagingContext, _policy: object, retriever: TableRetriever
) -> StagedTable:
    """Stage the values `position` and `probability`."""

    def extract_probabilities(table: pa.Table) -> dict[str, np.ndarray]:
        values = table["probability"].to_numpy()
        for is_invalid, cause, remedy in (
            (values < 0, "negative", "If these are log-probabilities, take exp."),
            (values > 1 + 1e-6, "above 1", "If these are percentages, divide by 100."),
            (np.isnan(values), "NaN", "Give a number from 0 to 1."),
        ):
            problem = f"column 'probability' is {cause}"
            raise_for_invalid_rows(retriever.source, table, is_invalid, problem, remedy)
        return {"probability": values}

    return _stage_with_positions(
        staging, retriever, {"probability": "number"}, extract_probabilities
    )


def stage_beta_parameters(
    staging: StagingContext, _policy: object, retriever: TableRetriever
) -> StagedTable:
    """Stage the values `alpha` and `beta` of each item's Beta posterior."""
    columns: dict[str, ColumnKind] = {"alpha": "number", "beta": "number"}

    def iter_entries() -> Iterator[ScoredEntries]:
        for batch in retriever.with_columns(columns).iter_batches():
            table = batch.select_entries()
            values = {name: table[name].to_numpy() for name in columns}
            for name, column in values.items():
                is_invalid = ~((column >= 1e-6) & (column <= 1e12))
                problem = f"column '{name}' isn't between 1e-6 and 1e12"
                remedy = "Give the Beta distribution's parameters, the prior included."
                raise_for_invalid_rows(retriever.source, table, is_invalid, problem, remedy)
            yield ScoredEntries(table, values)

    return staging.write_pools(iter_entries())


def _stage_with_positions(
    staging: StagingContext,
    retriever: TableRetriever,
    columns: dict[str, ColumnKind],
    extract_values: Callable[[pa.Table], dict[str, np.ndarray]],
) -> StagedTable:
    """Stage `position` along with the values that `extract_values` takes from `columns`."""
    optional = ["position"] if staging.log.position_count == 1 else []
    retriever = retriever.with_columns({"position": "number", **columns}, optional)
    min_positions: list[int] = []

    def iter_entries() -> Iterator[ScoredEntries]:
        for batch in retriever.iter_batches():
            table = batch.select_entries()
            has_positions = "position" in table.column_names
            positions = table["position"].to_numpy() if has_positions else np.ones(len(table))
            is_in_range = (positions >= 0) & (positions < _POSITION_LIMIT)
            is_invalid = ~(is_in_range & (positions == np.floor(positions)))
            problem = f"column 'position' isn't an integer from 0 to {_POSITION_LIMIT - 1:,}"
            remedy = "Count positions in whole numbers from the top of the list."
            raise_for_invalid_rows(retriever.source, table, is_invalid, problem, remedy)
            min_positions.append(int(positions.min(initial=_POSITION_LIMIT)))
            values = {"position": positions.astype(np.int16), **extract_values(table)}
            yield ScoredEntries(table, values)

    staged = staging.write_pools(iter_entries())
    # Every list has a top position, so the minimum shows whether the table counts from 0 or 1.
    first_position = min(min_positions, default=1)
    if staged.files and first_position > 1:
        raise InputError(
            f"{retriever.source}: column 'position' starts at {first_position}. "
            "Add the top positions."
        )
    return staged.model_copy(update={"first_position": first_position})
