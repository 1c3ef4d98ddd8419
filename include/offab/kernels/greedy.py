"""Exact marginals of greedy (top-k) and epsilon-greedy policies.

Ties are broken uniformly at random, so the order of a table's rows has no effect. An item whose
score is -inf is never shown.
"""

from typing import NamedTuple

import numpy as np

from offab.kernels.jit import inline_kernel, kernel
from offab.kernels.simd import (
    SHORT_WIDTH,
    WIDTH,
    allocate_vectors,
    clip_above,
    clip_below,
    count_set_bits,
    find_lowest_set_bit,
    load,
    load_masked,
    load_short_masked,
    mask_at_least,
    mask_less,
    prefetch_range,
    store,
)

_MIN_FINITE = float(np.finfo(np.float64).min)
_ITEMS_PER_TRANSPOSE = 64


class TopKSupport(NamedTuple):
    """The entries of each pool that a top-k slate can contain, usually a small part of it."""

    offsets: np.ndarray
    entries: np.ndarray
    higher_counts: np.ndarray  # by entry: the number of items in its pool with a higher score
    tie_counts: np.ndarray  # by entry: the number with an equal score, including itself
    position_count: int

    @classmethod
    def from_scores(
        cls, offsets: np.ndarray, scores: np.ndarray, position_count: int
    ) -> TopKSupport:
        support_offsets, entries, support_scores = _select_support(offsets, scores, position_count)
        return cls(
            support_offsets,
            entries,
            *_count_higher_and_tied(support_offsets, support_scores),
            position_count,
        )

    def compute_marginals(self) -> np.ndarray:
        """Return float32 probabilities of shape (len(entries), position_count)."""
        return _compute_top_k_marginals(self.higher_counts, self.tie_counts, self.position_count)


@kernel
def _select_support(
    offsets: np.ndarray, scores: np.ndarray, position_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the offsets, entries and values of the finite scores in each pool's top k."""
    support_offsets, count = np.zeros(len(offsets), np.int64), np.uint64(0)
    entries, values = np.empty(len(scores), np.int32), np.empty(len(scores))
    top_scores = allocate_vectors(position_count)
    transposed = allocate_vectors(_ITEMS_PER_TRANSPOSE)
    for first_pool in range(0, len(offsets) - 1, WIDTH):
        group_offsets = offsets[first_pool : first_pool + WIDTH + 1]
        _sort_top_scores(group_offsets, scores, position_count, transposed, top_scores)
        for lane in range(len(group_offsets) - 1):
            threshold = max(top_scores[(position_count - 1) * WIDTH + lane], _MIN_FINITE)
            stop = group_offsets[lane + 1]
            for vector_start in range(group_offsets[lane], stop, 2 * WIDTH):
                mask = mask_at_least(load_masked(scores, vector_start, stop, -np.inf), threshold)
                upper_half = load_masked(scores, vector_start + WIDTH, stop, -np.inf)
                mask |= mask_at_least(upper_half, threshold) << WIDTH
                while mask:
                    entry = np.uint64(vector_start + find_lowest_set_bit(mask))
                    entries[count], values[count] = entry, scores[entry]
                    count, mask = count + np.uint64(1), mask & (mask - 1)
            support_offsets[first_pool + lane + 1] = count
    return support_offsets, entries[:count].copy(), values[:count]


@inline_kernel
def _sort_top_scores(
    offsets: np.ndarray,
    scores: np.ndarray,
    position_count: int,
    transposed: np.ndarray,
    top_scores: np.ndarray,
) -> None:
    """Fill `top_scores` with one lane for each pool and one vector for each rank, descending."""
    max_pool_size, group_stride = 0, offsets[-1] - offsets[0]
    for lane in range(len(offsets) - 1):
        max_pool_size = max(max_pool_size, offsets[lane + 1] - offsets[lane])
    for rank in range(position_count):
        store(top_scores, rank, -np.inf)
    for first_item in range(0, max_pool_size, _ITEMS_PER_TRANSPOSE):
        count = min(max_pool_size - first_item, _ITEMS_PER_TRANSPOSE)
        for item in range(count):
            store(transposed, item, -np.inf)
        for lane in range(len(offsets) - 1):
            start = offsets[lane] + first_item
            prefetch_range(scores, start + group_stride, start + group_stride + count)
            for item in range(min(count, offsets[lane + 1] - start)):
                transposed[np.uint64(item * WIDTH + lane)] = scores[np.uint64(start + item)]
        for item in range(count):
            score = load(transposed, item)
            if mask_less(load(top_scores, position_count - 1), score):
                for rank in range(min(first_item + item + 1, position_count)):
                    incumbent = load(top_scores, rank)
                    store(top_scores, rank, clip_below(score, incumbent))
                    score = clip_above(score, incumbent)


@kernel
def _count_higher_and_tied(
    offsets: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each score, count the higher scores and the equal scores in its pool."""
    higher_counts, tie_counts = np.empty((2, len(scores)), np.int32)
    for pool in range(len(offsets) - 1):
        start, stop = offsets[pool], offsets[pool + 1]
        min_score, count_above_min = np.inf, 0
        for index in range(np.uint64(start), np.uint64(stop)):
            score, higher_count, at_least_count = scores[index], 0, 0
            if score == min_score:  # avoids quadratic time if a whole pool ties at the last rank
                higher_count, at_least_count = count_above_min, stop - start
            else:
                for vector_start in range(start, stop, SHORT_WIDTH):
                    others = load_short_masked(scores, vector_start, stop, -np.inf)
                    higher_count += count_set_bits(mask_less(score, others))
                    at_least_count += SHORT_WIDTH - count_set_bits(mask_less(others, score))
                min_score, count_above_min = (
                    (score, higher_count)
                    if at_least_count == stop - start
                    else (min_score, count_above_min)
                )
            higher_counts[index], tie_counts[index] = higher_count, at_least_count - higher_count
    return higher_counts, tie_counts


@kernel
def _compute_top_k_marginals(
    higher_counts: np.ndarray, tie_counts: np.ndarray, position_count: int
) -> np.ndarray:
    out = np.zeros((len(higher_counts), position_count), np.float32)
    for index in range(len(higher_counts)):
        for position in range(
            higher_counts[index], min(higher_counts[index] + tie_counts[index], position_count)
        ):
            out[index, position] = 1 / tie_counts[index]
    return out


def fill_marginals(
    offsets: np.ndarray, scores: np.ndarray, epsilon: float, slot_mask: np.ndarray, out: np.ndarray
) -> None:
    """Write epsilon-greedy marginals to `out`, of shape (entry_count, position_count).

    With probability `epsilon` the whole slate is drawn uniformly. Unless `slot_mask` is empty,
    that choice is made at each position where it is True, among the remaining items.
    """
    _fill_epsilon_greedy(
        offsets,
        scores,
        *TopKSupport.from_scores(offsets, scores, out.shape[1])[:4],
        epsilon,
        slot_mask,
        out,
    )


@kernel
def _fill_epsilon_greedy(
    offsets: np.ndarray,
    scores: np.ndarray,
    support_offsets: np.ndarray,
    entries: np.ndarray,
    higher_counts: np.ndarray,
    tie_counts: np.ndarray,
    epsilon: float,
    slot_mask: np.ndarray,
    out: np.ndarray,
) -> None:
    position_count, cached_count = out.shape[1], -1
    rank_marginals = np.zeros((position_count + 1, position_count))
    for pool in range(len(offsets) - 1):
        eligible_count = 0
        for entry in range(offsets[pool], offsets[pool + 1]):
            eligible_count += scores[entry] > -np.inf
        if eligible_count != cached_count:
            cached_count = eligible_count
            rank_marginals = _compute_rank_marginals(
                eligible_count, position_count, epsilon, slot_mask
            )
        for entry in range(offsets[pool], offsets[pool + 1]):
            for k in range(position_count):
                out[entry, k] = rank_marginals[position_count, k] * (scores[entry] > -np.inf)
        for index in range(support_offsets[pool], support_offsets[pool + 1]):
            for rank in range(
                higher_counts[index], min(higher_counts[index] + tie_counts[index], position_count)
            ):
                for k in range(position_count):
                    out[entries[index], k] += (
                        rank_marginals[rank, k] - rank_marginals[position_count, k]
                    ) / tie_counts[index]


@kernel
def _compute_rank_marginals(
    item_count: int, position_count: int, epsilon: float, slot_mask: np.ndarray
) -> np.ndarray:
    """Return the marginals by score rank, of shape (position_count + 1, position_count).

    The last row applies to every rank that only exploration can show.
    """
    out = np.zeros((position_count + 1, position_count))
    for rank in range(position_count + 1):
        # At index n: the probability that the item is still unshown, with n higher-ranked items.
        unshown = np.zeros(position_count + 2)
        unshown[rank] = 1
        for k in range(min(position_count, item_count)):
            if not len(slot_mask):
                out[rank, k] = epsilon / item_count + (1 - epsilon) * (rank == k)
                continue
            slot_epsilon = epsilon * slot_mask[k]
            explore_probability = slot_epsilon / (item_count - k)
            out[rank, k] = unshown.sum() * explore_probability + unshown[0] * (1 - slot_epsilon)
            for higher_count in range(rank + 1):
                advance_probability = 1 - slot_epsilon + explore_probability * (higher_count + 1)
                stay_probability = slot_epsilon - explore_probability * (higher_count + 1)
                unshown[higher_count] = (
                    unshown[higher_count] * stay_probability
                    + unshown[higher_count + 1] * advance_probability
                )
    return out
