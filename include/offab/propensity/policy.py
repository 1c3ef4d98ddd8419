"""One policy on one block: its scores and its marginals, aligned with the actions and the rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from offab.kernels.greedy import TopKSupport
from offab.metrics.items import ItemTable
from offab.policies.distributions import ScoreDistribution, SlateDistribution, TabularDistribution
from offab.policies.pools import Pools
from offab.propensity import marginal_kernels
from offab.propensity.block import Block
from offab.propensity.fallback import BaselineFallback
from offab.propensity.joined_policy import JoinedPolicy

# The temperature of the softmax that replaces a top-k policy for the reported estimators, in
# standard deviations of its scores.
SURROGATE_TEMPERATURE = 0.5
# A position's marginals that sum to at least this are taken to be a rounded 1.
MIN_ROUNDED_MASS = 0.995


@dataclass(frozen=True, eq=False)
class AlignedPolicy:
    """A policy's pool entries, matched to a block's actions. No marginal is computed yet."""

    block: Block
    joined: JoinedPolicy
    score_entries: np.ndarray  # by action: its index in the distribution's scores, or -1

    @classmethod
    def from_action_distribution(
        cls, block: Block, distribution: SlateDistribution
    ) -> AlignedPolicy:
        """Align a distribution whose pools are `block.actions.to_pools()`."""
        context_count = len(block.contexts)
        joined = JoinedPolicy(
            distribution, np.arange(context_count), np.zeros(context_count, bool), is_shared=False
        )
        return cls(block, joined, np.arange(len(block.actions), dtype=np.int32))

    @property
    def distribution(self) -> SlateDistribution:
        return self.joined.distribution

    @property
    def pool_indices(self) -> np.ndarray:
        return self.joined.pool_indices

    @property
    def is_top_k(self) -> bool:
        """Whether it is declared as top k. Tied scores can still make it random."""
        return isinstance(self.distribution, ScoreDistribution) and self.distribution.is_top_k

    @property
    def shows_only_top_items(self) -> bool:
        """Whether it is top k, apart from swaps, so that it has no evidence on any other item."""
        return isinstance(self.distribution, ScoreDistribution) and self.distribution.epsilon == 0

    def with_distribution(self, distribution: ScoreDistribution) -> AlignedPolicy:
        """Return the policy that samples in another way from the same pools."""
        return replace(self, joined=replace(self.joined, distribution=distribution))

    def mark_pool_actions(self, shares: np.ndarray, out: np.ndarray) -> None:
        """Set `out`, by action, on the items that the policy chooses from where it has a share."""
        distribution, actions = self.distribution, self.block.actions
        if distribution.draw_counts is not None and not isinstance(distribution, ScoreDistribution):
            # The draws may have missed an item, so none can be ruled out.
            out |= ((self.pool_indices >= 0) & (shares > 0))[actions.context_indices]
        else:
            marginal_kernels.mark_pool_actions(
                actions.offsets, self.score_entries, distribution.scores, shares, out
            )

    def get_draw_counts(self) -> np.ndarray:
        """Return, by context, the Monte Carlo draws behind the marginals; 0 if they are exact."""
        draw_counts, pool_indices = self.distribution.draw_counts, self.pool_indices
        if draw_counts is None:
            return np.zeros(len(pool_indices), np.int64)
        return np.where(pool_indices >= 0, draw_counts[pool_indices], 0).astype(np.int64)


class PolicySupport(NamedTuple):
    """The actions that a policy may show."""

    offsets: np.ndarray  # delimits each context's
    actions: np.ndarray
    entries: np.ndarray  # each one's row of the policy's marginals
    index_by_action: np.ndarray  # for every action of the block: its index in `actions`, or -1


@dataclass(frozen=True, eq=False)
class PolicyPropensities:
    """A policy's marginals on a block.

    A top-k policy keeps only the entries that it shows, so that the others cost nothing later.
    """

    policy: AlignedPolicy
    top_k: TopKSupport | None
    marginals: np.ndarray  # (kept entries, positions)
    support: PolicySupport
    # (contexts, positions): the probability of showing any item; below 1 if the pool is short.
    mass: np.ndarray
    is_random: bool  # some marginal is neither 0 nor 1
    fallback: BaselineFallback

    @classmethod
    def from_policy(cls, policy: AlignedPolicy) -> PolicyPropensities:
        """Compute the marginals, which is the expensive step for a softmax."""
        distribution, pools = policy.distribution, policy.distribution.pools
        top_k, entry_count = None, len(pools.items)
        if policy.is_top_k and distribution.draw_counts is None:
            top_k = TopKSupport.from_scores(
                pools.offsets, distribution.scores, policy.block.position_count
            )
        marginals = (top_k or distribution).compute_marginals()
        if not len(marginals):  # a kernel may read a marginal before it checks the entry
            marginals = np.zeros((1, marginals.shape[1]), marginals.dtype)
        kept_entries = top_k.entries if top_k else np.arange(entry_count, dtype=np.int32)
        support = marginal_kernels.find_support(
            policy.block.actions.offsets, policy.score_entries, kept_entries, entry_count
        )
        return cls(
            policy,
            top_k,
            marginals,
            PolicySupport(*support),
            _compute_mass(policy, top_k, marginals),
            _is_random(top_k, marginals),
            BaselineFallback.from_policy(policy.joined),
        )

    def select_kept_pools(self) -> Pools:
        """Return the pools whose entries are the rows of `marginals`."""
        pools, top_k = self.policy.distribution.pools, self.top_k
        return Pools(pools.contexts, top_k.offsets, pools.items[top_k.entries]) if top_k else pools

    def lookup_entries(self) -> np.ndarray:
        """Return each action's row of `marginals`, or -1."""
        if not self.top_k:
            return self.policy.score_entries
        return np.append(self.support.entries, np.int32(-1)).take(self.support.index_by_action)

    def compute_row_propensities(self) -> np.ndarray:
        return self.gather_row_values(self.marginals, self.policy.block.rows.position)

    def gather_row_values(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return each row's element of `values`, whose rows are those of `marginals`, or 0."""
        support, row_actions = self.support, self.policy.block.actions.index_by_row
        return marginal_kernels.gather_support_values(
            values, support.entries, support.index_by_action, row_actions, columns
        )

    def compute_action_marginals(self) -> np.ndarray:
        """Return a new float32 array of shape (actions, positions)."""
        block = self.policy.block
        marginals = np.zeros((len(block.actions), block.position_count), np.float32)
        self.add_action_marginals(np.ones(len(block.contexts)), marginals)
        return marginals

    def add_action_marginals(self, shares: np.ndarray, out: np.ndarray) -> None:
        """Add the marginals, times each context's share, to `out`. Only the support is visited."""
        marginal_kernels.add_action_marginals(*self.support[:3], self.marginals, shares, out)

    def compute_group_propensities(self, groups: ItemTable, row_indices: np.ndarray) -> np.ndarray:
        """Return, for some rows, the probability of any item of the logged item's group."""
        block, pools = self.policy.block, self.select_kept_pools()
        return marginal_kernels.sum_group_marginals(
            pools.offsets,
            groups.lookup_groups(pools.items),
            self.marginals,
            self.policy.pool_indices[block.contexts.index_by_row[row_indices]],
            groups.lookup_groups(block.rows.get_codes("item_id")[row_indices]),
            block.rows.position[row_indices],
        )

    def compute_monte_carlo_noise(self) -> float:
        """Return the sum of row_count**2 / draw_count over the sampled pools that users share.

        If each user has their own pool, the sampling error is independent between users, and the
        interval clustered by user already includes it.
        """
        joined, draw_counts = self.policy.joined, self.policy.distribution.draw_counts
        is_shared = (joined.pool_indices >= 0) & (joined.is_shared | joined.uses_fallback)
        if draw_counts is None or not is_shared.any():
            return 0.0
        context_row_counts = self.policy.block.contexts.row_counts[is_shared]
        row_counts = np.bincount(
            joined.pool_indices[is_shared], context_row_counts, len(draw_counts)
        )
        pool_starts = joined.distribution.pools.offsets[:-1]
        is_random = np.add.reduceat((self.marginals % 1).sum(axis=1), pool_starts) > 0
        return float((row_counts**2 / draw_counts)[is_random].sum())

    def with_distribution(self, distribution: ScoreDistribution) -> PolicyPropensities:
        """Return the propensities of another way of sampling from the same pools."""
        return self.from_policy(self.policy.with_distribution(distribution))

    def to_softmax(self, temperature: float = SURROGATE_TEMPERATURE) -> PolicyPropensities:
        """Return a softmax over the scores. `temperature` is in their standard deviations."""
        assert isinstance(self.policy.distribution, ScoreDistribution)
        return self.with_distribution(self.policy.distribution.to_softmax(temperature))

    def remove_exploration(self) -> PolicyPropensities:
        """Return the top k of a policy with an epsilon or swaps, and any other policy itself."""
        distribution = self.policy.distribution
        if (
            isinstance(distribution, ScoreDistribution)
            and (distribution.epsilon or distribution.swap_probability)
            and distribution.scores.any()
        ):
            return self.with_distribution(distribution.to_top_k())
        return self


def _is_random(top_k: TopKSupport | None, marginals: np.ndarray) -> bool:
    if top_k:
        return bool(top_k.tie_counts.max(initial=1) > 1)
    # The first entry usually decides, which saves a pass over all of them.
    return any((values * values != values).any() for values in (marginals[0], marginals))


def _compute_mass(
    policy: AlignedPolicy, top_k: TopKSupport | None, marginals: np.ndarray
) -> np.ndarray:
    distribution, pool_indices = policy.distribution, policy.pool_indices
    offsets, position_count = (top_k or distribution.pools).offsets, marginals.shape[1]
    starts = offsets[:-1]
    if not len(starts):
        return np.zeros((len(pool_indices), position_count), np.float32)
    if isinstance(distribution, ScoreDistribution):
        eligible_counts = np.diff(offsets)
        if not top_k and distribution.scores.min() == -np.inf:
            eligible_counts = np.add.reduceat(distribution.scores > -np.inf, starts)
        if eligible_counts.min() >= position_count and pool_indices.min() >= 0:
            return np.ones((len(pool_indices), position_count), np.float32)
        pool_mass = np.arange(position_count) < eligible_counts[:, None]
    elif isinstance(distribution, TabularDistribution) and distribution.is_complete:
        pool_mass = np.add.reduceat(marginals, starts)
    else:
        # An incomplete table's missing mass may be on items that it omits, so it isn't "empty".
        sums = np.add.reduceat(marginals, starts)
        pool_mass = np.where(sums > MIN_ROUNDED_MASS, sums, 1)
    return (pool_mass[pool_indices] * (pool_indices >= 0)[:, None]).astype(np.float32)
