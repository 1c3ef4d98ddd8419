"""Each action's rank under the logging policy, which is a feature of the reward model.

Position bias and the logging policy's rank both lower the responses down a slate. Once the
examination curve is fixed, this feature takes the rest of that decline, and extrapolates it to the
items that the logging policy ranks below its slate.
"""

from typing import NamedTuple

import numpy as np

from offab.kernels.jit import kernel
from offab.kernels.ordering import order_lists
from offab.propensity.block import Block
from offab.propensity.logging_policy import LoggingPolicy
from offab.stats.constants import UNSCORED_RANK_FACTOR


class RankProxies(NamedTuple):
    """The actions outside the logging policy's pool, and the core action that stands in for each.

    The logging policy never scored them, which doesn't show that it would have ranked them last.
    So they take the score and the rank of the last item of its slate. The reward model is then
    about as optimistic as if only the slates were known.
    """

    actions: np.ndarray
    proxy_actions: np.ndarray

    @classmethod
    def from_log_ranks(cls, block: Block, log_ranks: np.ndarray) -> RankProxies:
        actions, target = block.actions, np.log((block.position_count + 1) / 2)
        return cls(*_find_proxies(actions.offsets, actions.core_ends, log_ranks, target))


@kernel
def _find_proxies(
    offsets: np.ndarray, core_ends: np.ndarray, log_ranks: np.ndarray, target: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fields of `RankProxies`. A proxy's log rank is the nearest to `target`."""
    result, count = np.empty((2, (offsets[1:] - core_ends).sum()), np.int64), 0
    for context in range(len(core_ends)):
        start, core_end, stop = offsets[context], core_ends[context], offsets[context + 1]
        if core_end < stop:
            proxy = start + np.abs(log_ranks[start:core_end] - target).argmin()
            for action in range(core_end, stop):
                result[0, count], result[1, count] = action, proxy
                count += 1
    return result[0], result[1]


def compute_log_ranks(logging_policy: LoggingPolicy) -> np.ndarray:
    """Return log((rank + 1) / 2) for each action, as float32. It is 0 for a context's top item.

    If only the slates are known, items are ranked by their expected reciprocal position. All values
    are 0 if only the logged rows' propensities are known.
    """
    actions, baseline = logging_policy.block.actions, logging_policy.baseline.propensities
    if baseline is None:
        return np.zeros(len(actions), np.float32)
    policy = baseline.policy
    scores = np.append(policy.distribution.scores, -np.inf).take(policy.score_entries)
    ranks = _rank_within_contexts(actions.offsets, scores, UNSCORED_RANK_FACTOR)
    return np.log((ranks + 1) / 2)


def _rank_within_contexts(
    offsets: np.ndarray, scores: np.ndarray, unscored_factor: float
) -> np.ndarray:
    """Return descending mid-ranks from 1.

    Items with the score -inf rank no lower than `unscored_factor` times the number of the others.
    """
    return _compute_mid_ranks(offsets, scores, order_lists(offsets, scores), unscored_factor)


@kernel
def _compute_mid_ranks(
    offsets: np.ndarray, scores: np.ndarray, order: np.ndarray, unscored_factor: float
) -> np.ndarray:
    ranks = np.empty(len(scores), np.float32)
    for context in range(len(offsets) - 1):
        actions, first = order[offsets[context] : offsets[context + 1]], 0
        while first < len(actions):
            score, stop = scores[actions[first]], first + 1
            while stop < len(actions) and scores[actions[stop]] == score:
                stop += 1
            rank = (first + stop + 1) / 2
            if score == -np.inf:
                rank = min(rank, max(unscored_factor * first, 1.0))
            for index in range(first, stop):
                ranks[actions[index]] = rank
            first = stop
    return ranks
