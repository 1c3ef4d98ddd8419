"""The actions of a block: the (context, item) pairs that the estimates range over.

A context's items begin with its *core*: the logging policy's pool and the logged items, so no
context is empty. A top-k arm other than the baseline contributes only the items that it shows. If
the logging policy's pool isn't known, the core is the union of all policies' pools. The items that
only candidates may show follow, so that the reward model predicts them too.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offab.kernels.greedy import TopKSupport
from offab.kernels.ragged import locate_items, union_pools
from offab.policies.distributions import ScoreDistribution
from offab.policies.pools import Pools
from offab.propensity.contexts import Contexts
from offab.propensity.joined_policy import JoinedPolicy

# The most items that one candidate adds to a context. The probability of any others is unlisted.
MAX_ADDED_ITEMS = 500


class _ItemLists(NamedTuple):
    """Context c has the list `list_indices[c]` of a ragged array, or none if that is negative."""

    list_indices: np.ndarray
    offsets: np.ndarray
    items: np.ndarray


@dataclass(frozen=True, eq=False)
class ActionSpace:
    """Context c has the actions from offsets[c] up to offsets[c + 1]."""

    offsets: np.ndarray
    items: np.ndarray  # by action: the item's code
    context_indices: np.ndarray  # by action
    index_by_row: np.ndarray  # the logged action
    core_ends: np.ndarray  # by context: the index after its core's last action

    @classmethod
    def from_policies(
        cls,
        contexts: Contexts,
        policies: Iterable[JoinedPolicy],
        top_k_arms: Iterable[JoinedPolicy] = (),
    ) -> ActionSpace:
        """Return the policies' pools, the items that `top_k_arms` show, and the logged items."""
        distinct = {policy.pools_identity: policy for policy in policies}
        pools = map(_select_pools, distinct.values())
        shown = (
            _select_shown_items(arm)[0] for arm in top_k_arms if arm.pools_identity not in distinct
        )
        _, offsets, items = _merge_lists(pools, len(contexts))
        if len((added := _merge_lists(shown, len(contexts))).items):
            offsets, items = union_pools(offsets, items, *added)

        order = np.argsort(contexts.index_by_row, kind="stable")
        logged_offsets = np.r_[0, np.cumsum(contexts.row_counts)]
        logged_items = contexts.rows.get_codes("item_id")[order]
        all_contexts = np.arange(len(contexts))
        indices = locate_items(logged_offsets, logged_items, all_contexts, offsets, items)
        if indices.min() < 0:
            offsets, items = union_pools(offsets, items, all_contexts, logged_offsets, logged_items)
            indices = locate_items(logged_offsets, logged_items, all_contexts, offsets, items)
        index_by_row = np.empty(len(order), np.int64)
        index_by_row[order] = indices
        context_indices = np.repeat(all_contexts, np.diff(offsets))
        return cls(offsets, items, context_indices, index_by_row, offsets[1:])

    def add_candidates(self, candidates: Iterable[JoinedPolicy]) -> ActionSpace:
        """Return these actions, followed in each context by the others that `candidates` may show.

        `candidates` is consumed one at a time, so a generator bounds the memory.
        """
        added = _merge_lists(map(_select_likely_items, candidates), len(self.core_ends))
        if not len(added.items):
            return self
        offsets, items = union_pools(self.offsets, self.items, *added)
        if len(items) == len(self):
            return self
        shifts = (offsets - self.offsets)[:-1]
        return ActionSpace(
            offsets,
            items,
            np.repeat(np.arange(len(shifts)), np.diff(offsets)),
            self.index_by_row + shifts[self.context_indices[self.index_by_row]],
            self.core_ends + shifts,
        )

    def compute_core_mask(self) -> np.ndarray:
        """Return, by action, whether it is in its context's core."""
        return np.arange(len(self)) < self.core_ends[self.context_indices]

    def __len__(self) -> int:
        return len(self.items)

    def locate_entries(self, policy: JoinedPolicy) -> np.ndarray:
        """Return each action's index among the entries of the policy's pools, or -1."""
        pools = policy.distribution.pools
        return locate_items(
            self.offsets, self.items, policy.pool_indices, pools.offsets, pools.items
        )

    def to_pools(self) -> Pools:
        """Return the actions as one pool for each context."""
        return Pools(np.arange(len(self.offsets) - 1), self.offsets, self.items)

    def sum_by_context(self, action_values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(action_values, self.offsets[:-1])


def _merge_lists(lists: Iterable[_ItemLists], context_count: int) -> _ItemLists:
    """Return each context's distinct items, in the order of their first occurrence."""
    offsets, items = np.zeros(context_count + 1, np.int64), np.empty(0, np.int64)
    for item_lists in lists:
        offsets, items = union_pools(offsets, items, *item_lists)
    return _ItemLists(np.arange(context_count), offsets, items)


def _select_pools(policy: JoinedPolicy) -> _ItemLists:
    pools = policy.distribution.pools
    return _ItemLists(policy.pool_indices, pools.offsets, pools.items)


def _select_shown_items(policy: JoinedPolicy) -> tuple[_ItemLists, np.ndarray | slice]:
    """Return the items that the policy may show, and their indices among its pools' entries."""
    distribution, pools = policy.distribution, _select_pools(policy)
    if not (isinstance(distribution, ScoreDistribution) and distribution.epsilon == 0):
        return pools, slice(None)
    top_k = TopKSupport.from_scores(pools.offsets, distribution.scores, distribution.position_count)
    return _ItemLists(policy.pool_indices, top_k.offsets, pools.items[top_k.entries]), top_k.entries


def _select_likely_items(policy: JoinedPolicy) -> _ItemLists:
    """Return each pool's MAX_ADDED_ITEMS best items, among those that the policy may show."""
    shown, entries = _select_shown_items(policy)
    if (sizes := np.diff(shown.offsets)).max(initial=0) <= MAX_ADDED_ITEMS:
        return shown
    pool_indices = np.repeat(np.arange(len(sizes)), sizes)
    order = np.lexsort((shown.items, -policy.distribution.scores[entries], pool_indices))
    is_kept = np.arange(len(order)) - shown.offsets[pool_indices] < MAX_ADDED_ITEMS
    offsets = np.r_[0, np.cumsum(np.minimum(sizes, MAX_ADDED_ITEMS))]
    return _ItemLists(shown.list_indices, offsets, shown.items[order[is_kept]])
