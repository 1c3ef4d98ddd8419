"""The kernels of exposure.py. They visit only the actions in the target policy's support.

a and b are the logging and the target policy's marginals. The *exposure* of marginals is their sum
over positions, weighted by `position_exposure`. The `support_*` arguments are the fields of a
`PolicySupport`.
"""

import numpy as np

from offab.accumulation.statistics import ITEM_HASH_BUCKETS
from offab.kernels.jit import kernel
from offab.kernels.simd import (
    FLOAT32_WIDTH,
    broadcast_float32,
    clip_above,
    clip_below,
    get_prefetch_index,
    load_float32_masked,
    prefetch,
    store_masked,
    sum_lanes,
)


@kernel
def sum_support(
    support_offsets: np.ndarray,
    support_actions: np.ndarray,
    support_entries: np.ndarray,
    marginals: np.ndarray,
    logging_marginals: np.ndarray,
    action_mask: np.ndarray,
    relevance: np.ndarray,
    position_exposure: np.ndarray,
    cap: np.float32,
    caps: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Sum over the actions that are in the support and in `action_mask`.

    Returns:
        An array of shape (3, contexts, positions): the sums over items of b x relevance, of b, and
        of min(b, cap a). And an array with a row for each action of the support: the exposure of
        b, that of min(b, cap a), and that of max(b - c a, 0) for each c in `caps`, if given.
    """
    width, context_count = len(position_exposure), len(support_offsets) - 1
    context_sums = np.empty((3, context_count, width), np.float32)
    exposures = np.zeros((len(support_actions), 2 if caps is None else 4), np.float32)
    flat_b, flat_a, flat_sums = marginals.ravel(), logging_marginals.ravel(), context_sums.ravel()
    for context in range(context_count):
        start, stop = np.uint64(support_offsets[context]), np.uint64(support_offsets[context + 1])
        for first in range(0, width, FLOAT32_WIDTH):  # one vector of positions at a time
            count, exposure = width - first, load_float32_masked(position_exposure, first, width, 0)
            value = mass = capped_mass = broadcast_float32(0)
            for index in range(start, stop):
                action = support_actions[index]
                next_action = np.int64(get_prefetch_index(support_actions, index))
                prefetch(flat_a, next_action * width + first)
                prefetch(flat_a, next_action * width + first + FLOAT32_WIDTH - 1)
                prefetch(flat_b, get_prefetch_index(support_entries, index) * width + first)
                prefetch(relevance, next_action)
                b_start = support_entries[index] * width + first
                a_start = np.int64(action) * width + first
                b = load_float32_masked(flat_b, b_start, b_start + count * action_mask[action], 0)
                a = load_float32_masked(flat_a, a_start, a_start + count, 0)
                capped = clip_above(b, a * cap)
                value = value + b * relevance[action]
                mass, capped_mass = mass + b, capped_mass + capped
                exposures[index, 0] += sum_lanes(b * exposure)
                exposures[index, 1] += sum_lanes(capped * exposure)
                if caps is not None:
                    for cap_index in range(2):
                        excess = clip_below(b - a * caps[cap_index], 0)
                        exposures[index, 2 + cap_index] += sum_lanes(excess * exposure)
            offset, stride = context * width + first, context_count * width
            store_masked(flat_sums, offset, offset + count, value)
            store_masked(flat_sums, offset + stride, offset + stride + count, mass)
            store_masked(flat_sums, offset + 2 * stride, offset + 2 * stride + count, capped_mass)
    return context_sums, exposures


@kernel
def sum_uncovered_exposure(
    support_offsets: np.ndarray,
    support_actions: np.ndarray,
    exposures: np.ndarray,
    logging_exposure: np.ndarray,
    relevance: np.ndarray,
    item_buckets: np.ndarray,
    context_weights: np.ndarray,
    pooled_caps: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split the `exposures` of `sum_support` into what the capped weights cover, and the rest.

    Returns:
        Three arrays, each by cap: the covered value by context, the total uncovered exposure, and
        the uncovered value by item bucket.
    """
    covered_values = np.empty((2, len(support_offsets) - 1))
    bucket_values = np.zeros((2, ITEM_HASH_BUCKETS))
    ranking_total = proof_total = 0.0
    for context in range(len(support_offsets) - 1):
        weight, ranking_value, proof_value = context_weights[context], np.float32(0), np.float32(0)
        start, stop = np.uint64(support_offsets[context]), np.uint64(support_offsets[context + 1])
        for index in range(start, stop):
            action = support_actions[index]
            prefetch(logging_exposure, get_prefetch_index(support_actions, index))
            exposure, item_relevance = exposures[index, 0], relevance[action]
            if pooled_caps is None:
                ranking_excess, proof_excess = exposures[index, 2], exposures[index, 3]
            else:
                ranking_excess = exposure - min(exposure, pooled_caps[0] * logging_exposure[action])
                proof_excess = exposure - min(exposure, pooled_caps[1] * logging_exposure[action])
            ranking_value += (exposure - ranking_excess) * item_relevance
            proof_value += (exposure - proof_excess) * item_relevance
            ranking_total += ranking_excess * weight
            proof_total += proof_excess * weight
            bucket_values[0, item_buckets[action]] += ranking_excess * item_relevance * weight
            bucket_values[1, item_buckets[action]] += proof_excess * item_relevance * weight
        covered_values[0, context], covered_values[1, context] = ranking_value, proof_value
    return covered_values, np.array([ranking_total, proof_total]), bucket_values


@kernel
def compute_row_weights(
    row_actions: np.ndarray,
    positions: np.ndarray,
    support_index_by_action: np.ndarray,
    support_entries: np.ndarray,
    marginals: np.ndarray,
    exposures: np.ndarray,
    inverse_propensities: np.ndarray,
    inverse_exposures: np.ndarray,
    cap: np.float32,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the importance weights of the rows whose action is in the support.

    Returns:
        The indices of those rows. And an array of shape (3, those rows): the per-position weight,
        the pooled weight, and the contrast between the two under `cap`.
    """
    rows, indices = np.empty(len(row_actions), np.uint32), np.empty(len(row_actions), np.uint32)
    count = np.uint64(0)
    for candidate_row in range(len(row_actions)):
        support_index = support_index_by_action[row_actions[candidate_row]]
        rows[count], indices[count] = candidate_row, support_index
        count += np.uint64(support_index >= 0)
    rows, indices, weights = rows[:count], indices[:count], np.empty((3, np.int64(count)))
    for step in range(count):
        next_entry = support_entries[get_prefetch_index(indices, step)]
        next_position = positions[get_prefetch_index(rows, step)]
        prefetch(marginals, next_entry * marginals.shape[1] + next_position)
        row, index = rows[step], indices[step]
        b = marginals[np.uint32(support_entries[index]), positions[row]]
        position_weight = weights[0, step] = b * inverse_propensities[row]
        weights[1, step] = exposures[index, 0] * inverse_exposures[row]  # the pooled weight, w
        capped_weight = position_weight if position_weight < cap else cap
        weights[2, step] = capped_weight - exposures[index, 1] * inverse_exposures[row]
    return rows, weights
