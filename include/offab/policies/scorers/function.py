"""Calls a user's function in a worker process: `kind: python`.

With `sampling`, the function returns scores. Without it, the function returns lists, which are
staged as a count for each item and position.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from offab.config.grid import list_varied_settings
from offab.config.parameters import mask_secrets_in_errors, resolve_parameters
from offab.config.policies import PythonPolicy
from offab.kernels import hashing
from offab.kernels.monte_carlo import MIN_DRAWS, choose_draw_counts
from offab.kernels.ragged import find_first_duplicate
from offab.policies.distributions import derive_policy_seed
from offab.policies.logged_contexts import PLACEHOLDER_COLUMN
from offab.policies.offab_worker.arrays import unpack_array
from offab.policies.process import Worker, pack_table
from offab.policies.retrievers.base import MaterializedPools
from offab.policies.scorers.model_inputs import select_features
from offab.policies.staged import StagedTable
from offab.policies.staging import ScoredEntries, StagingContext
from offab.policies.validation import raise_for_invalid_rows, validate_scores

_MAX_ROWS_PER_CALL = 8_192
_CONTEXTS_PER_BATCH = 1_024
# The function's arguments `contexts` and, if it takes one, `pool`.
type _Arguments = tuple[pa.Table, pa.Table | None]


def stage_function_output(
    staging: StagingContext, policy: PythonPolicy, pools: MaterializedPools | None
) -> StagedTable:
    """Call the function on `pools`, or without a pool on each distinct context of the log."""
    if pools:
        pools.require_columns([*(policy.features or ()), *policy.types], policy.callable)
        policy = policy.model_copy(update={"key": pools.keys})
        staging, arguments = replace(staging, policy=policy), _iter_pool_arguments(pools, policy)
    else:
        arguments = _iter_context_arguments(staging)

    def iter_entries(worker: Worker) -> Iterator[ScoredEntries]:
        for contexts, pool in arguments:
            if pool is not None:
                worker.call("set_pool", table=pack_table(pool))
            if policy.sampling:
                yield _compute_scores(worker, policy, contexts, pool)
            else:
                yield _estimate_counts(worker, policy, contexts, staging)

    with (
        mask_secrets_in_errors(policy.parameters),
        staging.shared.workers.start_worker(staging.root, policy, policy.callable) as worker,
    ):
        worker.call(
            "load_function",
            name=policy.callable,
            parameters=resolve_parameters(policy.parameters),
            position_count=staging.log.position_count,
            # Policies that differ only in sampling share their scores, so no name may seed those.
            seed=derive_policy_seed(staging.seed, "" if policy.sampling else staging.name),
            varied_settings=list_varied_settings(policy, staging.grid_keys),
        )
        return staging.write_pools(iter_entries(worker)).model_copy(update={"first_position": 0})


def _iter_context_arguments(staging: StagingContext) -> Iterator[_Arguments]:
    integer_keys = [
        name
        for name in staging.keys
        if all(hashing.are_integers(table[0]) for table in staging.iter_logged_contexts([name]))
    ]
    for contexts in staging.iter_logged_contexts(staging.policy.key):
        for name in integer_keys:
            index = contexts.column_names.index(name)
            contexts = contexts.set_column(index, name, contexts[name].cast(pa.int64()))
        for start in range(0, len(contexts), _CONTEXTS_PER_BATCH):
            yield contexts.slice(start, _CONTEXTS_PER_BATCH), None


def _iter_pool_arguments(pools: MaterializedPools, policy: PythonPolicy) -> Iterator[_Arguments]:
    columns = [*pools.keys, "item_id", *(policy.features or pools.column_names)]
    kinds = {name: policy.types.get(name) for name in columns}
    for batch in pools.iter_batches():
        for start in range(0, len(batch.table), _CONTEXTS_PER_BATCH):
            chunk = replace(batch, table=batch.table.slice(start, _CONTEXTS_PER_BATCH))
            pool = select_features(chunk, kinds, policy.callable, is_strict=False)
            yield chunk.select_contexts(pools.keys), pool


def _call_function(worker: Worker, method: str, contexts: pa.Table) -> dict[str, np.ndarray]:
    keys = contexts.select([name for name in contexts.column_names if name != PLACEHOLDER_COLUMN])
    output = worker.call(method, contexts=pack_table(keys))
    return {name: unpack_array(column) for name, column in output.items()}


def _compute_scores(
    worker: Worker, policy: PythonPolicy, contexts: pa.Table, pool: pa.Table | None
) -> ScoredEntries:
    output = _call_function(worker, "compute_scores", contexts)
    if "sizes" in output:  # an {item: score} for each context
        table = contexts.take(np.repeat(np.arange(len(contexts)), output["sizes"]))
        table = table.append_column("item_id", pa.array(output["item_id"]))
    elif pool is None or "item_id" in output:  # a DataFrame
        table = pa.table({name: output[name] for name in (*policy.key, "item_id")})
    else:  # a score for each row of the pool
        table = pool.select([*policy.key, "item_id"])
    validate_scores(policy.callable, table, output["score"], policy.sampling, "its score")
    return ScoredEntries(table, {"score": output["score"]})


def _estimate_counts(
    worker: Worker, policy: PythonPolicy, contexts: pa.Table, staging: StagingContext
) -> ScoredEntries:
    """Sample lists in two rounds. A pilot round finds each pool's size, which sets its draws.

    A context whose pilot lists are all equal is taken as deterministic, and gets no more draws.
    """
    position_count = staging.log.position_count
    pilot_draws = np.full(len(contexts), policy.draws or MIN_DRAWS)
    pilot = _sample_counts(worker, contexts, pilot_draws, position_count)
    context_indices, items, _, counts = pilot
    distinct = hashing.factorize(hashing.combine_codes([context_indices, items], len(items)))[1]
    pool_sizes = np.bincount(context_indices[distinct], minlength=len(contexts))
    is_uncertain = counts < pilot_draws[context_indices]
    is_stochastic = np.bincount(context_indices, is_uncertain, len(contexts)) > 0
    required_draws = choose_draw_counts(policy, pool_sizes, staging.is_production, not staging.keys)
    draws = np.where(is_stochastic, required_draws, pilot_draws)
    remainder = _sample_counts(worker, contexts, draws - pilot_draws, position_count)
    context_indices, items, positions, counts = np.hstack([pilot, remainder])
    table = contexts.take(context_indices).append_column("item_id", pa.array(items))
    values = {"position": positions, "count": counts, "draws": draws[context_indices]}
    return ScoredEntries(table, values)


def _sample_counts(
    worker: Worker, contexts: pa.Table, draws: np.ndarray, position_count: int
) -> np.ndarray:
    """Sample `draws[c]` lists for context c, and count each (context, item, position).

    Returns an array of shape (4, n), whose rows are context index, item, position and count. A
    triple may occur once for each call of the function.
    """
    cumulative_draws, results = np.cumsum(draws), [np.empty((4, 0), np.int64)]
    total_draws = cumulative_draws[-1]
    for start in range(0, total_draws, _MAX_ROWS_PER_CALL):
        draw_indices = np.arange(start, min(start + _MAX_ROWS_PER_CALL, total_draws))
        context_indices = cumulative_draws.searchsorted(draw_indices, "right")
        offsets, items = _sample_lists(worker, contexts.take(context_indices))
        lengths = np.diff(offsets)
        positions = np.arange(len(items)) - np.repeat(offsets[:-1], lengths)
        triples = np.stack([np.repeat(context_indices, lengths), items, positions])
        triples = triples[:, positions < position_count]
        codes = hashing.combine_codes(list(triples), triples.shape[1])
        inverse, first_indices = hashing.factorize(codes)
        results.append(np.vstack([triples[:, first_indices], np.bincount(inverse)]))
    return np.hstack(results)


def _sample_lists(worker: Worker, contexts: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets and item codes of one list for each row of `contexts`."""
    output = _call_function(worker, "sample_lists", contexts)
    offsets = np.r_[0, output["sizes"].cumsum()]
    items = hashing.encode_ids(pa.array(output["item_id"]))
    if (duplicate := find_first_duplicate(offsets, items)) >= 0:
        is_invalid = np.arange(len(contexts)) == offsets.searchsorted(duplicate, "right") - 1
        problem = f"item '{output['item_id'][duplicate]}' is repeated in a list"
        remedy = "A list holds each item once."
        raise_for_invalid_rows(worker.source, contexts, is_invalid, problem, remedy)
    return offsets, items
