"""Serves a policy to each user's logged requests in order, so that it repeats its own items.

A policy's *repeat factor* on an action is the expectation of `RepeatCurve.factors` over the
policy's own earlier impressions, averaged over the requests of the action's context. Lists are
drawn independently, so the repeat count has a Poisson binomial distribution, computed exactly.
"""

from dataclasses import dataclass

import numpy as np

from offab.kernels import hashing
from offab.kernels.jit import kernel
from offab.propensity.block import Block
from offab.propensity.history import RequestHistory
from offab.propensity.policy import PolicyPropensities
from offab.reward.predictions import RewardPredictions


@dataclass(frozen=True, eq=False)
class Replay:
    """One policy's repeat factors, for one response."""

    relevance: np.ndarray  # by action: the model's, times the policy's repeat factor
    # By row: the policy's repeat factor on the row's action, over that action's mean logged factor.
    row_ratios: np.ndarray
    value_by_count: np.ndarray  # by repeat count: the policy's total predicted response


class PolicyReplayer:
    """Replays policies on the rows with a non-zero `sample_weight`.

    On the other rows, such as those of a candidate's training days, users keep their logged
    impressions. They also keep them where a policy has no pool.

    Attributes:
        logged: The replay of the logged lists themselves.
        row_counts: Each row's index in the curve's factors.
    """

    def __init__(
        self,
        block: Block,
        history: RequestHistory,
        predictions: RewardPredictions,
        sample_weight: np.ndarray,
    ) -> None:
        curve, relevance = predictions.summary.repeat_curve, predictions.relevance
        assert curve
        assert relevance is not None
        self._block, self._history, self._curve, self._relevance = block, history, curve, relevance
        self._examination = predictions.summary.examination.by_position
        self._item_indices = hashing.factorize(block.actions.items)[0]
        self._is_evaluated = sample_weight != 0
        self._evaluated_count = max(np.count_nonzero(sample_weight), 1)
        self.row_counts = curve.clip_counts(history.counts.earlier_impressions)

        exposure, row_actions = self._examination[block.rows.position], block.actions.index_by_row
        totals = np.bincount(row_actions, exposure, len(relevance))
        weighted = np.bincount(row_actions, exposure * curve.factors[self.row_counts], len(totals))
        factors = np.divide(weighted, totals, out=np.ones(len(totals)), where=totals > 0)
        self._logged_row_factors = factors[row_actions]
        values = predictions.prediction * sample_weight
        self.logged = self._build_replay(
            factors, np.bincount(self.row_counts, values, len(curve.factors))
        )

    def replay_policy(self, policy: PolicyPropensities) -> Replay:
        block, history, support = self._block, self._history, policy.support
        row_contexts = block.contexts.index_by_row
        support_factors, value_by_count = _replay_requests(
            history.user_offsets,
            history.request_offsets,
            history.ordered_rows,
            self._is_evaluated & (policy.policy.pool_indices >= 0)[row_contexts],
            row_contexts,
            block.rows.position,
            block.actions.index_by_row,
            self._item_indices,
            support.offsets,
            support.actions,
            support.entries,
            policy.marginals,
            self._relevance,
            self._examination,
            self._curve.factors,
        )
        factors = np.ones(len(block.actions))
        factors[support.actions] = support_factors
        return self._build_replay(factors, value_by_count)

    def replay_candidate(self, candidate: PolicyPropensities, baseline: Replay) -> Replay:
        """Replay a candidate, which is the baseline in its fallback contexts."""
        replay, fallback = self.replay_policy(candidate), candidate.fallback
        if not fallback.is_used:
            return replay
        row_contexts = self._block.contexts.index_by_row
        ratios = fallback.apply(replay.row_ratios, baseline.row_ratios, row_contexts)
        share = fallback.is_active[row_contexts[self._is_evaluated]].sum() / self._evaluated_count
        return Replay(
            replay.relevance, ratios, replay.value_by_count + share * baseline.value_by_count
        )

    def _build_replay(self, factors: np.ndarray, value_by_count: np.ndarray) -> Replay:
        row_ratios = factors[self._block.actions.index_by_row] / self._logged_row_factors
        return Replay((self._relevance * factors).astype(np.float32), row_ratios, value_by_count)


@kernel
def _replay_requests(
    user_offsets: np.ndarray,
    request_offsets: np.ndarray,
    ordered_rows: np.ndarray,
    is_replayed: np.ndarray,
    row_contexts: np.ndarray,
    positions: np.ndarray,
    row_actions: np.ndarray,
    item_indices: np.ndarray,
    support_offsets: np.ndarray,
    support_actions: np.ndarray,
    support_entries: np.ndarray,
    marginals: np.ndarray,
    relevance: np.ndarray,
    examination: np.ndarray,
    factors: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the repeat factor of each action of the support, and `Replay.value_by_count`."""
    item_count, size = item_indices.max() + 1, len(factors)
    # Each item that the current user may have seen has a slot. It holds the distribution of the
    # repeat count, whose first `lengths[slot]` elements are in use. Those before `minima[slot]` are
    # 0, so a deterministic policy takes constant time for each item that it shows.
    minima = np.empty(item_count, np.int64)
    slots, slot_users = np.zeros(item_count, np.int64), np.full(item_count, -1)
    distributions, lengths = np.empty((item_count, size)), np.empty(item_count, np.int64)
    exposures, weighted_factors = np.zeros(len(support_actions)), np.zeros(len(support_actions))
    value_by_count = np.zeros(size)
    for user in range(len(user_offsets) - 1):
        slot_count = 0
        for request in range(user_offsets[user], user_offsets[user + 1]):
            first, last = request_offsets[request], request_offsets[request + 1]
            context, uses_policy = (
                row_contexts[ordered_rows[first]],
                is_replayed[ordered_rows[first]],
            )
            start, stop = first, last
            if uses_policy:
                start, stop = support_offsets[context], support_offsets[context + 1]
            for index in range(start, stop):
                probability, exposure = 1.0, 0.0
                if uses_policy:
                    action, probability = np.int64(support_actions[index]), 0.0
                    for row in ordered_rows[first:last]:
                        marginal = marginals[support_entries[index], positions[row]]
                        probability += marginal
                        exposure += marginal * examination[positions[row]]
                else:
                    action = row_actions[ordered_rows[index]]
                item = item_indices[action]
                if slot_users[item] != user:
                    slots[item], slot_users[item] = slot_count, user
                    distributions[slot_count, 0], minima[slot_count], lengths[slot_count] = 1, 0, 1
                    slot_count += 1
                slot = slots[item]
                length, factor, moved = lengths[slot], 0.0, 0.0
                for count in range(minima[slot], length):
                    mass = distributions[slot, count]
                    factor += mass * factors[count]
                    value_by_count[count] += mass * exposure * relevance[action]
                    distributions[slot, count] += moved - mass * probability
                    moved = mass * probability
                if length < size:
                    distributions[slot, length], lengths[slot] = moved, length + 1
                else:
                    distributions[slot, size - 1] += moved
                minima[slot] += distributions[slot, minima[slot]] == 0 and minima[slot] < size - 1
                if uses_policy:
                    exposures[index] += exposure
                    weighted_factors[index] += exposure * factor
    for index in range(len(exposures)):
        weighted_factors[index] = (
            weighted_factors[index] / exposures[index] if exposures[index] else 1
        )
    return weighted_factors, value_by_count * factors
