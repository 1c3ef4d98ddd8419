"""Swapping neighbours: an exploration that is applied to a greedy or epsilon-greedy slate.

With probability `swap_probability`, one pair of adjacent positions exchanges its items. The pair is
uniform among those of the filled positions.
"""

import numpy as np

from offab.kernels.hashing import hash64
from offab.kernels.jit import kernel
from offab.kernels.monte_carlo import draw_uniform
from offab.kernels.plackett_luce.prefixes import compute_prefix_log_probabilities


@kernel
def swap_marginals(
    offsets: np.ndarray, scores: np.ndarray, swap_probability: float, marginals: np.ndarray
) -> None:
    """Apply the swap in place to `marginals`, of shape (entry_count, position_count)."""
    for pool in range(len(offsets) - 1):
        start, stop = offsets[pool], offsets[pool + 1]
        pair_count = _count_pairs(scores[start:stop], marginals.shape[1])
        for entry in range(start, stop if pair_count else start):
            unswapped = marginals[entry, 0]
            for pair in range(pair_count):
                flow = (unswapped - marginals[entry, pair + 1]) * swap_probability / pair_count
                unswapped = marginals[entry, pair + 1]
                marginals[entry, pair] -= flow
                marginals[entry, pair + 1] += flow
            for position in range(pair_count + 1):  # rounding can leave a 0 slightly negative
                marginals[entry, position] = max(marginals[entry, position], 0)


@kernel
def swap_slates(seeds: np.ndarray, swap_probability: float, slates: np.ndarray) -> None:
    """Sample the swap in place. `slates` is (request_count, position_count), and -1 where empty."""
    for request in range(len(slates)):
        pair_count = (slates[request] >= 0).sum() - 1
        uniform = draw_uniform(hash64(~seeds[request]))
        if pair_count > 0 and uniform < swap_probability:
            pair, slate = int(uniform / swap_probability * pair_count), slates[request]
            slate[pair], slate[pair + 1] = slate[pair + 1], slate[pair]


@kernel
def compute_swapped_prefix_log_probabilities(
    request_offsets: np.ndarray,
    pool_indices: np.ndarray,
    entries: np.ndarray,
    offsets: np.ndarray,
    scores: np.ndarray,
    epsilon: float,
    slot_mask: np.ndarray,
    swap_probability: float,
    position_count: int,
) -> np.ndarray:
    """As `compute_prefix_log_probabilities`, summed over the pair that may have been swapped."""
    result = np.full(len(entries), -np.inf)
    for request in np.flatnonzero(pool_indices >= 0):
        first_row, start = request_offsets[request], offsets[pool_indices[request]]
        pool_scores = scores[start : offsets[pool_indices[request] + 1]].astype(np.float64)
        slate = entries[first_row : request_offsets[request + 1]] - start
        while len(slate) and slate.min() < 0:  # a prefix with an item outside the pool has none
            slate = slate[:-1]
        pair_count = _count_pairs(pool_scores, position_count)
        unswapped = _compute_prefixes(pool_scores, slate, epsilon, slot_mask)
        total = unswapped * (1 - swap_probability if pair_count else 1.0)
        for pair in range(pair_count):
            prefixes = unswapped.copy()
            if pair + 1 < len(slate):
                original = slate.copy()
                original[pair], original[pair + 1] = slate[pair + 1], slate[pair]
                prefixes = _compute_prefixes(pool_scores, original, epsilon, slot_mask)
            if pair < len(slate):
                prefixes[pair] = _sum_over_displaced_item(
                    pool_scores, slate[: pair + 1], epsilon, slot_mask
                )
            total += prefixes * (swap_probability / pair_count)
        result[first_row : first_row + len(slate)] = np.log(total)
    return result


@kernel
def _count_pairs(pool_scores: np.ndarray, position_count: int) -> int:
    return max(min(int((pool_scores > -np.inf).sum()), position_count) - 1, 0)


@kernel
def _compute_prefixes(
    scores: np.ndarray, slate: np.ndarray, epsilon: float, slot_mask: np.ndarray
) -> np.ndarray:
    """Return the probability of each prefix of `slate` before any swap."""
    rows, pool = np.array([0, len(slate)]), np.array([0, len(scores)])
    return np.exp(
        compute_prefix_log_probabilities(
            rows, np.zeros(1, np.int64), slate, pool, scores, 1.0, epsilon, slot_mask
        )
    )


@kernel
def _sum_over_displaced_item(
    scores: np.ndarray, prefix: np.ndarray, epsilon: float, slot_mask: np.ndarray
) -> float:
    """Return the probability of `prefix` with any one other item before its last, before the swap.

    That item matters only by whether it has the best remaining score, so two terms suffice.
    """
    remaining = scores.copy()
    remaining[prefix[:-1]] = -np.inf
    is_best, is_available = remaining == remaining.max(), remaining > -np.inf
    is_available[prefix[-1]] = False
    slate, total = np.append(prefix, prefix[-1]), 0.0
    for group in (is_available & is_best, is_available & ~is_best):
        if group.any():
            slate[-2] = group.argmax()
            total += group.sum() * _compute_prefixes(scores, slate, epsilon, slot_mask)[-1]
    return total
