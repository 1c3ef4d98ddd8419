"""Reads the pool that a staged policy has for each of a block's contexts."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from threading import Lock
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.config.evaluation import PRODUCTION
from offab.config.policies import KeyedPolicy, SamplingSettings
from offab.config.policies.retrieval import RETRIEVAL_RANK
from offab.kernels import hashing
from offab.kernels.ragged import find_first_duplicate
from offab.pipeline.evaluation_inputs import EvaluationInputs
from offab.pipeline.policy_join_errors import make_invalid_pool_error, make_missing_pool_error
from offab.policies.availability import AvailablePools, remove_unavailable_items
from offab.policies.context_keys import get_period_starts
from offab.policies.distributions import (
    DistributionOptions,
    InvalidPoolError,
    SlateDistribution,
    TabularDistribution,
    derive_policy_seed,
)
from offab.policies.kinds import build_distribution
from offab.policies.pools import Pools
from offab.policies.score_files import ScoreIndex
from offab.policies.staged import UNAVAILABLE, StagedTable
from offab.propensity.contexts import Contexts, encode_day
from offab.propensity.joined_policy import JoinedPolicy
from offab.runtime.memo import KeyedMemo
from offab.storage.files import Directory
from offab.storage.spill import concat_tables, read_spill

_MAX_CACHED_JOINS = 6  # for each block
_MICROSECONDS_PER_DAY = 86_400_000_000
# The distributions that are the same in every block, kept while their run's directory is alive.
_distributions_by_run: WeakKeyDictionary[Directory, KeyedMemo] = WeakKeyDictionary()
_distributions_lock = Lock()


@dataclass(frozen=True)
class _PoolJoin:
    """The part of a join that policies with the same pool files share: all but their scores."""

    pools: Pools
    pool_indices: np.ndarray  # by context
    uses_fallback: np.ndarray  # by context
    score_index: ScoreIndex | None  # if the scores are in a separate file
    duplicate_entry: int  # the first entry whose item is already in its pool, or -1
    available: AvailablePools | None  # if any context has unavailable items


class PolicyJoiner:
    """Joins policies to one block's contexts, and caches the pools that it used last.

    It is thread-safe.
    """

    def __init__(self, inputs: EvaluationInputs, contexts: Contexts) -> None:
        self._inputs, self._contexts = inputs, contexts
        self._cache: dict[Hashable, KeyedMemo] = {}  # from the least recently used
        # A block keeps its arms' pools in any case, and candidates often share them.
        self._max_cached_joins = _MAX_CACHED_JOINS + max(len(inputs.logging.arms) - 1, 0)
        self._lock = Lock()

    def join_policy(self, name: str, policy: KeyedPolicy, is_required: np.ndarray) -> JoinedPolicy:
        """Return the policy on the contexts in the mask `is_required`.

        Raises:
            InputError: A required context has no pool and no fallback, or a pool is invalid.
        """
        inputs, contexts, staged = self._inputs, self._contexts, self._inputs.staged[name]
        fallback_key = None if policy.fallback == PRODUCTION else policy.fallback
        key = (*staged.files, fallback_key, is_required.tobytes())
        join = self._get_or_compute(key, lambda: self._join_pools(staged, policy, is_required))
        is_missing = is_required & (join.pool_indices < 0)
        if policy.fallback != PRODUCTION and is_missing.any():
            raise make_missing_pool_error(name, policy, staged, contexts, is_missing, is_required)

        pools, pool_indices, uses_fallback = join.pools, join.pool_indices, join.uses_fallback
        try:
            _require_distinct_items(join, policy)
            values = pools.values
            if join.score_index:
                scores = join.score_index.read_scores(inputs.work_directory, staged)
                values = {**values, "score": scores}
            if available := join.available:
                pools, pool_indices = available.pools, available.pool_indices
                values = available.select_values(dict(values))
                # A fallback pool with no available item is an empty slate, and not the baseline's.
                uses_fallback = uses_fallback & ((pool_indices >= 0) | (join.pool_indices < 0))
            distribution = self._build_distribution(name, policy, replace(pools, values=values))
        except InvalidPoolError as error:
            raise make_invalid_pool_error(
                error, name, policy, inputs, contexts, pool_indices
            ) from None
        if available and isinstance(distribution, TabularDistribution) and "position" in values:
            # The items that would have replaced the unavailable ones are unknown.
            distribution = replace(distribution, is_complete=False)
        is_shared = not {inputs.log.unit_column, "request_id"}.intersection(staged.keys)
        retrieval_scores = values.get(staged.retrieval_feature or "")
        if retrieval_scores is not None and staged.retrieval_feature == RETRIEVAL_RANK:
            retrieval_scores = -retrieval_scores.astype(np.float32)
        return JoinedPolicy(distribution, pool_indices, uses_fallback, is_shared, retrieval_scores)

    def _get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            memo = self._cache[key] = self._cache.pop(key, KeyedMemo())
            if len(self._cache) > self._max_cached_joins:
                del self._cache[next(iter(self._cache))]
        return memo(key, compute)

    def _read_pool_table(self, staged: StagedTable, sorted_keys: np.ndarray) -> pa.Table | None:
        directory, buckets = self._inputs.work_directory, self._contexts.rows.bucket_range
        return concat_tables(read_spill(directory, staged.files, buckets, sorted_keys))

    def _join_pools(
        self, staged: StagedTable, policy: KeyedPolicy, is_required: np.ndarray
    ) -> _PoolJoin:
        inputs, contexts = self._inputs, self._contexts
        key_codes, period = [contexts.get_codes(column) for column in staged.keys], []
        if staged.days or staged.valid_from_times:
            period = [get_period_starts(staged, contexts.rows, contexts.first_rows)]
        keys = fallback_keys = hashing.combine_codes([*key_codes, *period], len(contexts))
        requested_keys = keys[is_required]
        if policy.fallback not in (None, PRODUCTION):
            code = np.full(len(keys), hashing.encode_id(policy.fallback or ""))
            fallback_keys = hashing.combine_codes([code] * len(key_codes) + period, len(keys))
            requested_keys = np.r_[requested_keys, fallback_keys[is_required]]
        if _is_built_once_per_run(inputs, staged, policy):
            requested_keys = np.r_[requested_keys, _list_window_periods(inputs, staged)]
        requested_keys = np.sort(requested_keys)

        table, score_index = self._read_pool_table(staged, requested_keys), None
        if table is not None and staged.score_file:
            score_index = _build_score_index(table, requested_keys)
            table = table.drop_columns("start")
        pools = Pools.from_arrow(table, requested_keys)
        pool_indices = np.where(is_required, hashing.search_sorted_exact(keys, pools.contexts), -1)
        uses_fallback = is_required & (pool_indices < 0)
        pool_indices[uses_fallback] = hashing.search_sorted_exact(
            fallback_keys[uses_fallback], pools.contexts
        )
        duplicate_entry = -1
        if "position" not in pools.values:
            duplicate_entry = find_first_duplicate(pools.offsets, pools.items)

        available = None
        if UNAVAILABLE in inputs.staged:
            unavailable, set_indices = self._get_or_compute(UNAVAILABLE, self._join_unavailable)
            if (set_indices >= 0).any():
                available = remove_unavailable_items(pools, pool_indices, unavailable, set_indices)
        return _PoolJoin(
            pools, pool_indices, uses_fallback, score_index, duplicate_entry, available
        )

    def _join_unavailable(self) -> tuple[Pools, np.ndarray]:
        """Return the sets of unavailable items, and each context's index among them, or -1."""
        contexts, staged = self._contexts, self._inputs.staged[UNAVAILABLE]
        key_codes = [contexts.get_codes(column) for column in staged.keys]
        if staged.valid_from_times:
            key_codes.append(get_period_starts(staged, contexts.rows, contexts.first_rows))
        elif staged.days:  # a day with no rows has no unavailable item
            key_codes.append(contexts.get_codes("day"))
        keys = hashing.combine_codes(key_codes, len(contexts))
        sorted_keys = np.sort(keys)
        table = self._read_pool_table(staged, sorted_keys)
        unavailable = Pools.from_arrow(table, sorted_keys).deduplicate_items()[0]
        return unavailable, hashing.search_sorted_exact(keys, unavailable.contexts)

    def _build_distribution(
        self, name: str, policy: KeyedPolicy, pools: Pools
    ) -> SlateDistribution:
        inputs, staged = self._inputs, self._inputs.staged[name]
        seed = derive_policy_seed(inputs.settings.seed, name)
        is_production = name not in inputs.candidates
        options = DistributionOptions(
            inputs.log.position_count,
            staged.first_position or 0,
            seed,
            is_production,
            inputs.log.position_labels,
        )
        if not _is_built_once_per_run(inputs, staged, policy):
            return build_distribution(pools, policy, options)
        with _distributions_lock:
            memo = _distributions_by_run.setdefault(inputs.work_directory, KeyedMemo())
        content = (array.tobytes() for array in (pools.contexts, pools.offsets, pools.items))
        return memo((name, *content), lambda: build_distribution(pools, policy, options))


def _require_distinct_items(join: _PoolJoin, policy: KeyedPolicy) -> None:
    if (entry := join.duplicate_entry) < 0:
        return
    remedy = "Keep one row for each; if another column tells them apart, add it to `key`."
    if policy.uses_pool:
        remedy = "List each item once."
    pool_index, item = join.pools.entry_pool_indices[entry], join.pools.items[entry]
    raise InvalidPoolError(pool_index, item, "is listed twice", remedy)


def _build_score_index(table: pa.Table, sorted_keys: np.ndarray) -> ScoreIndex | None:
    """Return the scores' locations, in the order that `Pools.from_arrow` gives the entries."""
    keys = table["context"].to_numpy()
    order = np.argsort(keys, kind="stable")
    order = order[hashing.search_sorted_exact(keys[order], sorted_keys) >= 0]
    if not len(order):
        return None
    sizes = pc.list_value_length(table["item"]).to_numpy()
    return ScoreIndex.from_ranges(table["start"].to_numpy()[order], sizes[order])


def _is_built_once_per_run(
    inputs: EvaluationInputs, staged: StagedTable, policy: KeyedPolicy
) -> bool:
    """Return whether every block has the same pools, and their distribution is expensive."""
    unavailable = inputs.staged.get(UNAVAILABLE)
    if unavailable and (
        unavailable.keys or unavailable.valid_from_times or staged.valid_from_times
    ):
        return False
    is_exact = isinstance(policy, SamplingSettings) and policy.sampling and policy.method == "exact"
    return not (staged.keys or is_exact)


def _list_window_periods(inputs: EvaluationInputs, staged: StagedTable) -> np.ndarray:
    """Return the start of each of the policy's periods that begins within the log's window."""
    if not inputs.log.days:
        return np.empty(0, np.int64)
    first_day, last_day = encode_day(inputs.log.days[0]), encode_day(inputs.log.days[-1])
    starts = days = np.array(staged.valid_from_times or staged.days, np.int64)
    margin = 0
    if staged.valid_from_times:  # they are in UTC, and the log's days are in its own time zone
        days, margin = starts // _MICROSECONDS_PER_DAY, 1
    return starts[(days >= first_day - margin) & (days <= last_day + margin)]
