"""Plackett-Luce marginals for long lists, by the integral in the package's docstring.

At each quadrature node, the distribution of the number of arrivals is built and truncated to its
non-negligible counts. An item is divided out of it from the lowest count up if the item has
probably not arrived, and from the highest count down otherwise. Neither direction amplifies
rounding error, so an item costs one pass over those counts. Probabilities under 1e-16 may be
returned as 0.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from offab.kernels.jit import inline_kernel, kernel
from offab.kernels.plackett_luce.quadrature import FIRST_NODE, compute_max_step, fill_nodes
from offab.kernels.simd import (
    WIDTH,
    allocate_vectors,
    clip_above,
    compute_clipped_exp,
    compute_exp_and_expm1,
    count_vectors,
    inlined,
    load,
    select_if_less,
    store,
    sum_lanes,
)

_CERTAIN_ARRIVAL = 40.0  # rate * time above which P(not arrived) < 1e-17
_MIN_COUNT_PROBABILITY = 1e-16  # less probable counts are truncated
_TAIL_PROBABILITY = 1e-9  # P(the last position is unfilled) at which the integral ends
_GROUP_SIZE = 4  # items multiplied into the distribution in one pass


class _Workspace(NamedTuple):
    """Scratch arrays, reused for each pool. Items are sorted by descending score."""

    log_rates: np.ndarray  # by item, padded to whole vectors
    rates: np.ndarray  # by item: rate * the time of the block's last node
    nodes: np.ndarray  # a vector of times relative to the last node's, then one of weights
    distribution: np.ndarray  # a vector over nodes for each count from -_GROUP_SIZE up
    min_counts: np.ndarray  # by node: the range of non-negligible counts
    max_counts: np.ndarray
    sums: np.ndarray  # for each vector of items, a vector of marginals for each position


@kernel
def fill_marginals(
    offsets: np.ndarray,
    scores: np.ndarray,
    inverse_temperature: float,
    max_pool_size: int,
    pool_indices: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the marginals of the pools in `pool_indices` to `out`."""
    vector_count = count_vectors(max_pool_size) + 1
    workspace = _Workspace(
        log_rates=allocate_vectors(vector_count),
        rates=allocate_vectors(vector_count),
        nodes=allocate_vectors(2),
        distribution=allocate_vectors(max_pool_size + 3 * _GROUP_SIZE),
        min_counts=np.empty(WIDTH, np.int64),
        max_counts=np.empty(WIDTH, np.int64),
        sums=allocate_vectors(vector_count * out.shape[1]),
    )
    for pool in pool_indices:
        start, stop = offsets[pool], offsets[pool + 1]
        order = np.argsort(-scores[start:stop], kind="mergesort")
        _fill_pool(scores[start:stop], order, inverse_temperature, workspace, out[start:stop])


@inline_kernel
def _fill_pool(
    scores: np.ndarray,
    order: np.ndarray,
    inverse_temperature: float,
    workspace: _Workspace,
    out: np.ndarray,
) -> None:
    """Split the pool into tiers at gaps too wide for any reordering, and integrate each tier."""
    max_gap = _CERTAIN_ARRIVAL + math.log(max(len(scores), 1))
    tier_start = 0
    log_rates = workspace.log_rates
    while tier_start < min(len(scores), out.shape[1]) and scores[order[tier_start]] > -np.inf:
        tier_size, max_score, log_rates[0] = 1, np.float64(scores[order[tier_start]]), 0.0
        while tier_start + tier_size < len(scores):
            log_rates[tier_size] = (
                scores[order[tier_start + tier_size]] - max_score
            ) * inverse_temperature
            if not log_rates[tier_size - 1] - log_rates[tier_size] < max_gap:
                break
            tier_size += 1
        depth = min(tier_size, out.shape[1] - tier_start)
        if tier_size == 1:
            workspace.sums[0] = 1.0
        else:
            _integrate(tier_size, depth, max_gap, workspace)
        for item in range(tier_size):
            marginals = out[order[tier_start + item], tier_start:]
            sums = workspace.sums[item // WIDTH * WIDTH * depth + item % WIDTH :]
            for k in range(depth):
                marginals[k] = max(sums[np.uint64(k * WIDTH)], 0.0)
        tier_start += tier_size


@inline_kernel
def _integrate(size: int, depth: int, max_gap: float, workspace: _Workspace) -> None:
    log_rates, nodes, vector_count = workspace.log_rates, workspace.nodes, count_vectors(size)
    log_rates[size : (vector_count + 1) * WIDTH] = -np.inf
    workspace.sums[: vector_count * depth * WIDTH] = 0
    total_rate = 0.0
    for vector_index in range(vector_count):
        total_rate += sum_lanes(compute_clipped_exp(load(log_rates, vector_index)))

    similar_count = _count_max_similar_rates(log_rates[:size])
    arrival_count = min(depth, 10 + 0.8 * similar_count, 2 * similar_count)
    # The first few arrivals tolerate a coarser step, so dense nodes start later.
    delay = math.log(max(arrival_count / 10, 1))
    node, step = FIRST_NODE - 0.08 * delay, compute_max_step(arrival_count)
    arrived_count, active_count, node_count = 0, 0, WIDTH
    while node_count == WIDTH:
        fill_nodes(node, step, math.log(total_rate) - delay, nodes)
        node += WIDTH * step
        earliest, latest = nodes[0], nodes[WIDTH - 1]
        store(nodes, 0, compute_clipped_exp(load(nodes, 0) - latest))
        while arrived_count < size and log_rates[arrived_count] + earliest > math.log(
            _CERTAIN_ARRIVAL
        ):
            arrived_count += 1
        while active_count < size and log_rates[active_count] + latest > -max_gap:
            active_count += 1
        for vector_index in range(arrived_count // WIDTH, count_vectors(active_count) + 1):
            store(
                workspace.rates,
                vector_index,
                compute_clipped_exp(load(log_rates, vector_index) + latest),
            )

        low, high = _build_count_distribution(arrived_count, active_count, depth, workspace)
        node_count = _find_count_ranges(low, high, depth, workspace)
        for vector_index in range(arrived_count // WIDTH, count_vectors(active_count)):
            _divide_out(vector_index, node_count, depth, math.exp(-max_gap), workspace)


@inline_kernel
def _count_max_similar_rates(log_rates: np.ndarray) -> int:
    """Return the most items with similar rates. More of them make the integrand's peaks sharper."""
    max_count = first = 0
    for item in range(len(log_rates)):
        while log_rates[first] - log_rates[item] > 2.5:
            first += 1
        max_count = max(max_count, item - first + 1)
    return max_count


@inline_kernel
def _build_count_distribution(
    arrived_count: int, active_count: int, depth: int, workspace: _Workspace
) -> tuple[int, int]:
    """Compute the product of (q + p x) over items at WIDTH nodes; return its range of counts."""
    distribution, rates, times = workspace.distribution, workspace.rates, load(workspace.nodes, 0)
    # By a Poisson tail bound, counts above `max_count` are negligible until the integral ends.
    mean = max(depth + 6 * math.sqrt(depth) + 13 - arrived_count, 0)
    low = high = arrived_count + _GROUP_SIZE
    max_count = low + int(mean + 8.5 * math.sqrt(mean) + 12)
    store(distribution, low, 1.0)
    # The lowest rates come first, because they barely widen the range.
    for item in range(
        arrived_count + (active_count - arrived_count - 1) // _GROUP_SIZE * _GROUP_SIZE,
        arrived_count - 1,
        -_GROUP_SIZE,
    ):
        a0, a1, a2 = _compute_pair_distribution(times * rates[item], times * rates[item + 1])
        b0, b1, b2 = _compute_pair_distribution(times * rates[item + 2], times * rates[item + 3])
        c0, c1, c2 = a0 * b0, a0 * b1 + a1 * b0, a0 * b2 + a1 * b1 + a2 * b0
        c3, c4 = a1 * b2 + a2 * b1, a2 * b2
        for k in range(1, _GROUP_SIZE + 1):
            store(distribution, low - k, 0.0)
            store(distribution, high + k, 0.0)
        high = min(high + _GROUP_SIZE, max_count)
        for k in range(high, low - 1, -1):
            value = (
                load(distribution, k) * c0
                + load(distribution, k - 1) * c1
                + load(distribution, k - 2) * c2
            )
            store(
                distribution,
                k,
                value + load(distribution, k - 3) * c3 + load(distribution, k - 4) * c4,
            )
        # The last node has the highest counts, and the first node the lowest.
        threshold = _MIN_COUNT_PROBABILITY / (active_count - arrived_count)
        while low < high < max_count and distribution[high * WIDTH + WIDTH - 1] < threshold:
            high -= 1
        while low < high and distribution[low * WIDTH] < threshold:
            low += 1
    return low - _GROUP_SIZE, high - _GROUP_SIZE


@inlined
def _compute_pair_distribution(first: Any, second: Any) -> tuple[Any, Any, Any]:
    """Return the probabilities of 0, 1 and 2 arrivals, from two items' rate * time."""
    p, q = _compute_arrival_probabilities(first)
    other_p, other_q = _compute_arrival_probabilities(second)
    return q * other_q, p * other_q + q * other_p, p * other_p


@inlined
def _compute_arrival_probabilities(z: Any) -> tuple[Any, Any]:
    """Return p = 1 - exp(-z) and q = exp(-z), where z is rate * time."""
    q, minus_p = compute_exp_and_expm1(clip_above(z, 2 * _CERTAIN_ARRIVAL) * -1.0)
    return minus_p * -1.0, q


@inline_kernel
def _find_count_ranges(min_count: int, max_count: int, depth: int, workspace: _Workspace) -> int:
    """Store each node's range of counts; return the number of nodes before the integral's end."""
    low = high = min_count
    for lane in range(WIDTH):
        probabilities = workspace.distribution[_GROUP_SIZE * WIDTH + lane :]
        while low < max_count and probabilities[low * WIDTH] < _MIN_COUNT_PROBABILITY:
            low += 1
        high = max(high, low)
        while high < max_count and probabilities[(high + 1) * WIDTH] >= _MIN_COUNT_PROBABILITY:
            high += 1
        workspace.min_counts[lane], workspace.max_counts[lane] = low, high
        unfilled = 0.0
        for k in range(low, min(depth, high + 1)):
            unfilled += probabilities[k * WIDTH]
            if unfilled >= _TAIL_PROBABILITY:
                break
        else:
            return lane
    return WIDTH


@inline_kernel
def _divide_out(
    vector_index: int, node_count: int, depth: int, threshold: float, workspace: _Workspace
) -> None:
    """Add the first `node_count` nodes' terms to the marginals of one vector of items."""
    sums, log_two = workspace.sums[vector_index * depth * WIDTH :], math.log(2)
    for lane in range(node_count):
        time, weight = workspace.nodes[lane], workspace.nodes[WIDTH + lane]
        max_z = workspace.rates[vector_index * WIDTH] * time
        min_z = workspace.rates[vector_index * WIDTH + WIDTH - 1] * time
        if max_z < threshold or min_z > _CERTAIN_ARRIVAL:
            continue
        probabilities = workspace.distribution[_GROUP_SIZE * WIDTH + lane :]
        low, high = workspace.min_counts[lane], workspace.max_counts[lane]
        z = clip_above(load(workspace.rates, vector_index) * time, 2 * _CERTAIN_ARRIVAL)
        p, q = _compute_arrival_probabilities(z)
        odds = select_if_less(z, log_two, p, q) / select_if_less(z, log_two, q, p)
        if min_z < log_two:
            factor, quotient = select_if_less(z, log_two, z * weight, 0.0), z * 0.0
            for k in range(low, min(high + 1, depth)):
                quotient = probabilities[np.uint64(k * WIDTH)] - odds * quotient
                store(sums, k, load(sums, k) + factor * quotient)
        if max_z >= log_two:
            factor, quotient = select_if_less(z, log_two, 0.0, z * weight * odds), z * 0.0
            for k in range(high - 1, max(low - 1, 0) - 1, -1):
                quotient = probabilities[np.uint64((k + 1) * WIDTH)] - odds * quotient
                if k < depth:
                    store(sums, k, load(sums, k) + factor * quotient)
