"""Reads a shard's rows, finds their contexts, and splits them into blocks that fit in memory."""

from collections.abc import Iterator

import numpy as np

from offab.kernels import hashing
from offab.log.impressions import Impressions, encode_rows, get_request_columns
from offab.pipeline.evaluation_inputs import EvaluationInputs
from offab.policies.context_keys import get_context_key_codes
from offab.propensity.actions import MAX_ADDED_ITEMS
from offab.propensity.contexts import Contexts, encode_day
from offab.reward.features import FOLD_COUNT
from offab.storage.partitioning import BucketRange
from offab.storage.spill import concat_tables, read_spill

# A cell is one element of an array of shape (actions, positions).
_MAX_CELLS_PER_BLOCK, _MAX_CELLS_PER_USER = 8_000_000, 12_000_000
_OVERHEAD_CELLS_PER_ACTION = 15  # for the arrays that have no position axis
# Candidates' pools overlap, so their union is assumed to be no larger than this many of them.
_MAX_DISTINCT_POOLS = 8


def read_block_contexts(inputs: EvaluationInputs, shard: BucketRange) -> Iterator[Contexts]:
    """Yield the rows and contexts of each of the shard's blocks."""
    table = concat_tables(read_spill(inputs.work_directory, inputs.log.files, shard))
    assert table is not None
    contexts = _find_contexts(inputs, Impressions.from_unsorted_table(table))
    context_cells = _estimate_cells_per_context(inputs)
    block_count = int(len(contexts) * context_cells // _MAX_CELLS_PER_BLOCK) + 1
    if block_count == 1:
        yield contexts
        return
    for rows in contexts.rows.split(block_count):
        yield from _split_large_users(inputs, _find_contexts(inputs, rows), context_cells)


def has_user_contexts(inputs: EvaluationInputs) -> bool:
    """Return whether a context holds several requests of a single user."""
    keys = {key for policy in inputs.candidates_with_pools.values() for key in policy.key_columns}
    keys.update(_list_context_columns(inputs))
    return "user_id" in keys and "request_id" not in keys


def _find_contexts(inputs: EvaluationInputs, rows: Impressions) -> Contexts:
    user_hashes = hashing.hash_values(rows.get_values("_unit"))
    folds = hashing.hash_values(user_hashes + inputs.settings.seed) % FOLD_COUNT
    keys = [rows.get_codes(column) for column in _list_context_columns(inputs)]
    # Between two of these days, each candidate is evaluated either on all rows or on none.
    last_days = {policy.last_training_day for policy in inputs.valid_candidates.values()}
    if boundaries := sorted(encode_day(day) for day in last_days if day):
        keys.append(np.searchsorted(boundaries, rows.get_codes("day")))
    keys += get_context_key_codes(inputs.staged.values(), rows)
    if inputs.has_request_contexts:
        keys.append(encode_rows(rows.table, get_request_columns(rows.table.column_names)))
    return Contexts.from_keys(rows, folds, keys)


def _list_context_columns(inputs: EvaluationInputs) -> list[str]:
    """Return the log columns that distinguish contexts, besides the staged tables' keys."""
    reward_model, columns = inputs.settings.reward_model, []
    if arm_column := inputs.logging.arm_column:
        columns = [arm_column, "day"] if inputs.log.days else [arm_column]
    if reward_model.user_features:
        columns.append("user_id")
    return list(dict.fromkeys([*columns, *reward_model.features]))


def _estimate_cells_per_context(inputs: EvaluationInputs) -> float:
    has_known_pools = inputs.logging.has_known_pools
    candidate_sizes = sorted(
        inputs.staged[name].mean_pool_size
        for name, policy in inputs.candidates_with_pools.items()
        if policy.key_columns or not has_known_pools
    )
    # If the logging policy's pools are unknown, the actions are the union of the candidates'.
    union_size = sum(candidate_sizes[-1 if has_known_pools else -_MAX_DISTINCT_POOLS :])
    arm_sizes = [inputs.staged[arm].mean_pool_size for arm in inputs.logging.arms]
    size = max([*arm_sizes, union_size]) + (_estimate_added_items(inputs) if has_known_pools else 0)
    return size * (inputs.log.position_count + _OVERHEAD_CELLS_PER_ACTION)


def _estimate_added_items(inputs: EvaluationInputs) -> float:
    """Return the number of actions that candidates and further arms may add to a context."""
    arms, sizes_by_pools = inputs.settings.production_policies, dict[tuple[object, ...], float]()
    baseline_files = inputs.staged[inputs.baseline_arm or next(iter(arms))].files
    other_arms = [name for name in arms if inputs.staged[name].files != baseline_files]
    policies = arms | inputs.candidates
    for name in [*other_arms, *inputs.list_candidates_with_own_pools()]:
        staged = inputs.staged[name]
        # Top-k policies select different items from one pool. Random ones add the same.
        if getattr(policies[name], "sampling", None) == "top_k":
            sizes_by_pools[name,] = min(staged.mean_pool_size, inputs.log.position_count)
        else:
            sizes_by_pools[tuple(staged.files)] = min(staged.mean_pool_size, MAX_ADDED_ITEMS)
    return sum(sorted(sizes_by_pools.values())[-_MAX_DISTINCT_POOLS:])


def _split_large_users(
    inputs: EvaluationInputs, contexts: Contexts, context_cells: float
) -> Iterator[Contexts]:
    """Split, by request, any user whose contexts alone exceed _MAX_CELLS_PER_USER.

    Each part counts as a separate user in the intervals, so there are as few as memory allows.
    """
    rows, max_contexts = contexts.rows, _MAX_CELLS_PER_USER / context_cells
    if len(contexts) <= max_contexts or not rows.has_column("request_id"):
        yield contexts
        return
    user_context_counts = np.diff(np.sort(contexts.first_rows).searchsorted(rows.unit_offsets))
    user_part_counts = np.ceil(user_context_counts / max_contexts).clip(1).astype(int)
    row_part_counts = np.repeat(user_part_counts, np.diff(rows.unit_offsets))
    row_parts = hashing.hash_values(rows.get_codes("request_id")) % row_part_counts
    for part in np.unique(row_parts):
        yield _find_contexts(inputs, Impressions(rows.table.filter(row_parts == part)))
