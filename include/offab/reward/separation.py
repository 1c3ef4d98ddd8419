"""Finds the policies whose scores encode the logging policy's choices (docs/method.md).

A re-ranker of production's first items is one, and so is a rule that demotes them. The reward model
would fit such a score's coefficient among the logged items, and extrapolate it to all the others.
"""

from dataclasses import dataclass

import numpy as np

from offab.stats.constants import (
    MAX_RANK_STEP,
    MAX_SEPARATED_SHARE,
    SEPARATION_QUANTILE,
    UNSCORED_RANK_FACTOR,
)
from offab.stats.mergeable import Mergeable

_STEP_STANDARD_ERRORS = 3
_STEP_DEVIATIONS = 2  # of the scores at one rank, which items' own effects rarely exceed


@dataclass(frozen=True)
class SeparationStatistics(Mergeable):
    """Sums over the actions of whole blocks. Ranks are the logging policy's, from 1."""

    # By policy: the unlogged actions that it scores below nearly all the logged ones.
    separated_counts: np.ndarray
    unlogged_count: int
    rank_counts: np.ndarray  # (ranks,)
    rank_moments: np.ndarray  # (policies, 2, ranks): the sums of the scores and of their squares

    @classmethod
    def from_block(
        cls, scores: np.ndarray, log_ranks: np.ndarray, logged: np.ndarray, position_count: int
    ) -> SeparationStatistics:
        """`scores` has shape (policies, actions), and `logged` has each row's action index."""
        is_unlogged = np.ones(scores.shape[1], bool)
        is_unlogged[logged] = False
        # Unscored items may share the rank `rank_count + 1`, and tied ones a fractional rank.
        rank_count = int(UNSCORED_RANK_FACTOR * position_count) - 1
        ranks = 2 * np.exp(log_ranks) - 1
        actions = np.flatnonzero((ranks < rank_count + 0.25) & (abs(ranks - ranks.round()) < 0.25))
        bins = ranks[actions].round().astype(np.int64) - 1
        counts, moments = np.zeros(len(scores), np.int64), np.zeros((len(scores), 2, rank_count))
        for index, policy_scores in enumerate(scores):
            cutoff = np.float32(np.quantile(policy_scores[logged], SEPARATION_QUANTILE))
            counts[index] = np.count_nonzero((policy_scores < cutoff) & is_unlogged)
            values = policy_scores[actions]
            moments[index] = [np.bincount(bins, values**power, rank_count) for power in (1, 2)]
        return cls(counts, int(is_unlogged.sum()), np.bincount(bins, minlength=rank_count), moments)

    def find_separating(self) -> np.ndarray:
        """Return, by policy, whether it separates the logged items or jumps between two ranks."""
        counts = np.maximum(self.rank_counts, 1)
        means, squares = (self.rank_moments / counts).transpose(1, 0, 2)
        variances = np.maximum(squares - means**2, 0)
        steps = abs(np.diff(means)) - _STEP_STANDARD_ERRORS * np.sqrt(
            1 / counts[1:] + 1 / counts[:-1]
        )
        deviations = np.sqrt(np.minimum(variances[:, 1:], variances[:, :-1]))
        has_step = steps > np.maximum(MAX_RANK_STEP, _STEP_DEVIATIONS * deviations)
        is_separated = self.separated_counts > MAX_SEPARATED_SHARE * self.unlogged_count
        return is_separated | has_step.any(axis=1)
