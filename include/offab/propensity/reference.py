"""A candidate's *reference*: production's ranking, served as the candidate serves its own.

A softmax has no greedy part to remove, so the baseline explores, and a candidate could beat it
merely by exploring less. The reference gives production's item of rank j the probabilities that the
candidate gives to its own item of rank j. That needs no common scale for their scores.
"""

from dataclasses import replace

import numpy as np

from offab.kernels import hashing
from offab.kernels.jit import kernel
from offab.kernels.ordering import order_lists
from offab.policies.distributions import ScoreDistribution
from offab.propensity import marginal_kernels
from offab.propensity.fallback import BaselineFallback
from offab.propensity.logging_policy import Baseline
from offab.propensity.policy import AlignedPolicy, PolicyPropensities, PolicySupport


class ProductionRanking:
    """The order of the items under production's main policy, on one block.

    Threads may share it: a race repeats some work, and changes no result.

    Attributes:
        ordered_actions: Each context's actions, by descending score.
        ranked_counts: By context, how many of them have a score. It is 0 if all scores are equal.
    """

    def __init__(self, ordered_actions: np.ndarray, ranked_counts: np.ndarray) -> None:
        self.ordered_actions, self.ranked_counts = ordered_actions, ranked_counts
        self._last_top_k: tuple[bytes, PolicyPropensities] | None = None

    @classmethod
    def from_baseline(cls, baseline: Baseline) -> ProductionRanking | None:
        """Return None unless production's main policy samples by softmax or in proportion."""
        if baseline.mixture is None:
            return None
        policy = baseline.mixture.components[0].propensities.policy
        distribution, block = policy.distribution, policy.block
        if not isinstance(distribution, ScoreDistribution) or distribution.epsilon is not None:
            return None
        scores = np.append(distribution.scores, -np.inf).take(policy.score_entries)
        # Ties are broken at random for each user, so that no item gains from them.
        users = hashing.hash_values(block.rows.get_values("_unit")[block.contexts.first_rows])
        tie_keys = hashing.hash_values(block.actions.items ^ users[block.actions.context_indices])
        offsets = block.actions.offsets
        ordered = order_lists(offsets, scores, ~tie_keys)
        counts = np.add.reduceat(scores > -np.inf, offsets[:-1], dtype=np.int64)
        lowest = scores[ordered[offsets[:-1] + np.maximum(counts - 1, 0)]]
        return cls(ordered, counts * (scores[ordered[offsets[:-1]]] > lowest))

    def build_reference(self, candidate: PolicyPropensities) -> PolicyPropensities:
        """Return the reference, which shares the candidate's marginals.

        It is the baseline where production has no ranking, or the candidate falls back. If the
        candidate has more items than production, the probability of the surplus is unlisted.

        Consecutive top-k candidates with no ties, and equally long slates in every context, have
        the same reference. They get the same object, so that its sums can be reused.
        """
        if not candidate.top_k or candidate.is_random:
            return self._match_candidate(candidate)
        joined = candidate.policy.joined
        slate_lengths = np.append(np.diff(candidate.top_k.offsets), -1)[joined.pool_indices]
        key = slate_lengths.tobytes() + joined.uses_fallback.tobytes()
        if (last := self._last_top_k) is None or last[0] != key:
            last = self._last_top_k = key, self._match_candidate(candidate)
        return last[1]

    def _match_candidate(self, candidate: PolicyPropensities) -> PolicyPropensities:
        policy, top_k = candidate.policy, candidate.top_k
        actions, distribution = policy.block.actions, policy.distribution
        entry_count, is_unranked = len(distribution.pools.items), self.ranked_counts == 0
        joined = replace(
            policy.joined,
            pool_indices=np.where(is_unranked, -1, policy.pool_indices),
            uses_fallback=policy.joined.uses_fallback | is_unranked,
        )
        kept_entries = top_k.entries if top_k else np.arange(entry_count, dtype=np.int32)
        pool_offsets = (top_k or distribution.pools).offsets
        scores = distribution.scores[top_k.entries] if top_k else distribution.scores
        ordered_entries = order_lists(pool_offsets, scores)
        if top_k:
            ordered_entries = top_k.entries[ordered_entries].astype(np.int64)
        score_entries = _match_by_rank(
            actions.offsets,
            self.ordered_actions,
            self.ranked_counts,
            joined.pool_indices,
            pool_offsets,
            ordered_entries,
        )
        support = marginal_kernels.find_support(
            actions.offsets, score_entries, kept_entries, entry_count
        )
        return replace(
            candidate,
            policy=AlignedPolicy(policy.block, joined, score_entries),
            support=PolicySupport(*support),
            mass=candidate.mass * ~is_unranked[:, None],
            fallback=BaselineFallback.from_policy(joined),
        )


@kernel
def _match_by_rank(
    action_offsets: np.ndarray,
    ordered_actions: np.ndarray,
    ranked_counts: np.ndarray,
    pool_indices: np.ndarray,
    pool_offsets: np.ndarray,
    ordered_entries: np.ndarray,
) -> np.ndarray:
    """Return, by action, the candidate's entry that has the same rank, or -1.

    `pool_offsets` delimits `ordered_entries`, which are in descending order of score.
    """
    result = np.full(len(ordered_actions), -1, np.int32)
    for context, pool in enumerate(pool_indices):
        if pool < 0:
            continue
        first_action, first_entry = (
            np.uint64(action_offsets[context]),
            np.uint64(pool_offsets[pool]),
        )
        count = min(pool_offsets[pool + 1] - pool_offsets[pool], ranked_counts[context])
        for rank in range(np.uint64(count)):
            action = np.uint64(ordered_actions[first_action + rank])
            result[action] = ordered_entries[first_entry + rank]
    return result
