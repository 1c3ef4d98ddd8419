"""Plackett-Luce marginals for short lists, by the integral in the package's docstring.

The product is truncated at the list's length (`depth`), and items are divided out of it from the
lowest power up. That amplifies rounding error for the highest rates, so a pool has three groups:

- Leaders have the highest rates, and use prefix and suffix products, which are stable but slower.
  Their number is estimated first, and increased if the measured amplification is too large.
- Light items are represented by a few proxies; see `light_items`.
- Exact items are the rest, and are divided out one by one.

"Trailing" items are all but the leaders. "Tracked" items are the proxies and the exact items.
"""

import math
from typing import NamedTuple

import numpy as np

from offab.kernels.jit import inline_kernel, kernel
from offab.kernels.plackett_luce.light_items import (
    MIN_ITEM_COUNT,
    MIN_RATE_LIMIT,
    PROXY_COUNT,
    compute_rate_limit,
    fit_proxies,
    interpolate,
    multiply_by_proxies,
)
from offab.kernels.plackett_luce.quadrature import FIRST_NODE, compute_max_step, fill_nodes
from offab.kernels.simd import (
    SHORT_WIDTH,
    WIDTH,
    allocate_vectors,
    clip_above,
    clip_below,
    compute_clipped_exp,
    compute_exp_and_expm1,
    count_set_bits,
    count_vectors,
    find_lowest_set_bit,
    load,
    mask_less,
    select_if_less,
    store,
    sum_lanes,
)
from offab.kernels.top_k import find_top_k

# Two items whose log rates differ by more than this swap with a probability under 1e-17.
_MAX_GAP = 40.0
_MAX_AMPLIFICATION = 1e7  # of a rounding error of about 1e-16
_MAX_ALWAYS_SHORT_DEPTH = 12
_MAX_USUALLY_STABLE_DEPTH = 32
_MAX_DEPTH = 64  # above this, `long_lists` is faster on any pool
_DONE, _UNSTABLE, _TOO_SLOW = range(3)


class _Workspace(NamedTuple):
    """Scratch arrays, reused for each pool. All are one-dimensional, to be cheap to pass."""

    scores: np.ndarray  # the pool's scores, padded to whole vectors
    leaders: np.ndarray
    leader_log_rates: np.ndarray  # all rates are relative to that of the item at rank `depth`
    rates: np.ndarray  # by item; 0 for leaders
    exact_items: np.ndarray
    tracked_rates: np.ndarray  # the proxies, if any, and then the exact items
    proxy_counts: np.ndarray  # the number of light items that each proxy represents
    odds: np.ndarray  # for each tracked item, a vector of p / q over nodes
    values: np.ndarray  # marginals / rate for the tracked items, then the leaders' marginals
    error_bounds: np.ndarray  # the heaviest tracked item's values without cancellation
    scratch: np.ndarray  # polynomials, with a vector over nodes for each coefficient


@kernel
def fill_marginals(
    offsets: np.ndarray,
    scores: np.ndarray,
    inverse_temperature: float,
    max_pool_size: int,
    out: np.ndarray,
) -> np.ndarray:
    """Write marginals to `out`, and return a mask of the pools deferred to `long_lists`."""
    position_count, is_deferred = out.shape[1], np.ones(len(offsets) - 1, np.bool_)
    if position_count > _MAX_DEPTH:
        return is_deferred
    vector_count = max_pool_size // WIDTH + 1
    workspace = _Workspace(
        scores=allocate_vectors(vector_count),
        leaders=np.empty(2 * position_count, np.int64),
        leader_log_rates=np.empty(2 * position_count),
        rates=allocate_vectors(vector_count),
        exact_items=np.empty(max_pool_size, np.int64),
        tracked_rates=np.empty(PROXY_COUNT + max_pool_size),
        proxy_counts=np.empty(PROXY_COUNT),
        odds=allocate_vectors(PROXY_COUNT + max_pool_size),
        values=np.zeros((PROXY_COUNT + max_pool_size) * position_count + SHORT_WIDTH),
        error_bounds=np.empty(position_count),
        scratch=allocate_vectors((2 * position_count + 8 + vector_count) * position_count + 4),
    )
    _fill_pools(offsets, scores, inverse_temperature, workspace, out, is_deferred)
    return is_deferred


@inline_kernel
def _fill_pools(
    offsets: np.ndarray,
    scores: np.ndarray,
    inverse_temperature: float,
    workspace: _Workspace,
    out: np.ndarray,
    is_deferred: np.ndarray,
) -> None:
    for pool in range(len(offsets) - 1):
        pool_scores = scores[offsets[pool] : offsets[pool + 1]]
        store(workspace.scores, len(pool_scores) // WIDTH, -np.inf)
        for item in range(len(pool_scores)):
            workspace.scores[item] = pool_scores[item]
        is_deferred[pool] = not _fill_pool(
            inverse_temperature, workspace, out[offsets[pool] : offsets[pool + 1]]
        )


@inline_kernel
def _fill_pool(inverse_temperature: float, workspace: _Workspace, out: np.ndarray) -> bool:
    """Write one pool's marginals. Return False, with nothing written, if `long_lists` is faster."""
    scores = workspace.scores
    leaders = workspace.leaders
    leader_log_rates = workspace.leader_log_rates
    rates = workspace.rates
    top_scores, vector_count = workspace.scratch, count_vectors(len(out))
    depth = find_top_k(scores, len(out), leaders[: out.shape[1]], top_scores)
    if not depth:
        return True
    leader_log_rates[depth - 1] = 0.0
    for k in range(depth - 2, -1, -1):
        leader_log_rates[k] = leader_log_rates[k + 1] + min(
            (top_scores[k] - top_scores[k + 1]) * inverse_temperature, _MAX_GAP
        )
    trailing_rate = _fill_trailing_rates(
        scores, vector_count, inverse_temperature, leaders[:depth], rates
    )
    # At worst, the last position's arrival time is Gamma(depth) at the remaining items' rate.
    last_time = (depth + 5.5 * math.sqrt(depth) + 12) / (1 + trailing_rate)
    rate_limit = compute_rate_limit(trailing_rate, depth)
    leader_count, log_total_rate = _demote_leaders(
        depth, trailing_rate, last_time, leaders, leader_log_rates, rates
    )

    while True:
        outcome = _integrate(
            rate_limit, log_total_rate, last_time, depth, leader_count, workspace, out
        )
        if outcome != _UNSTABLE:
            return outcome == _DONE
        requested_count = depth if leader_count < depth else 2 * depth
        leader_count = find_top_k(scores, len(out), leaders[:requested_count], top_scores)
        for m in range(leader_count):
            if m >= depth:
                leader_log_rates[m] = math.log(rates[leaders[m]])
            rates[leaders[m]] = 0.0


@inline_kernel
def _fill_trailing_rates(
    scores: np.ndarray,
    vector_count: int,
    inverse_temperature: float,
    leaders: np.ndarray,
    rates: np.ndarray,
) -> float:
    """Write rates relative to the last leader's (0 for leaders and -inf), and return their sum."""
    reference = scores[leaders[-1]]
    for vector_index in range(vector_count):
        log_rate = clip_below(
            clip_above((load(scores, vector_index) - reference) * inverse_temperature, 0.0), -690.0
        )
        store(
            rates,
            vector_index,
            select_if_less(
                -np.inf, load(scores, vector_index), compute_exp_and_expm1(log_rate)[0], 0.0
            ),
        )
    for leader in leaders:
        rates[leader] = 0.0
    return _sum_vectors(rates, vector_count)


@inline_kernel
def _sum_vectors(values: np.ndarray, vector_count: int) -> float:
    lane_sums = load(values, 0)
    for vector_index in range(1, vector_count):
        lane_sums = lane_sums + load(values, vector_index)
    return sum_lanes(lane_sums)


@inline_kernel
def _demote_leaders(
    depth: int,
    trailing_rate: float,
    last_time: float,
    leaders: np.ndarray,
    leader_log_rates: np.ndarray,
    rates: np.ndarray,
) -> tuple[int, float]:
    """Reclassify as trailing the leaders whose estimated error amplification is small.

    Returns:
        The number of remaining leaders, and the log of all items' total rate.
    """
    leader_count = depth
    while leader_count:
        rate = math.exp(min(leader_log_rates[leader_count - 1], _MAX_GAP))
        expected_arrivals = (trailing_rate + rate) * last_time
        log_amplification = (depth - leader_count) * rate * last_time - expected_arrivals
        if log_amplification > 15 or rate * last_time > 25 or expected_arrivals > 400:
            break
        leader_count, trailing_rate = leader_count - 1, trailing_rate + rate
        rates[leaders[leader_count]] = rate
    relative_total = trailing_rate * math.exp(-leader_log_rates[0])
    for m in range(leader_count):
        relative_total += math.exp(leader_log_rates[m] - leader_log_rates[0])
    return leader_count, leader_log_rates[0] + math.log(relative_total)


@inline_kernel
def _integrate(
    rate_limit: float,
    log_total_rate: float,
    last_time: float,
    depth: int,
    leader_count: int,
    workspace: _Workspace,
    out: np.ndarray,
) -> int:
    """Write one pool's marginals and return _DONE, or return _UNSTABLE or _TOO_SLOW."""
    end = math.log(last_time) + log_total_rate
    span = end + math.exp(-end) - FIRST_NODE
    block_count = math.ceil((span / compute_max_step(depth) + 1) / WIDTH)
    step, vector_count = span / (block_count * WIDTH - 1), count_vectors(len(out))
    proxy_count, tracked_count = _select_tracked_items(vector_count, rate_limit, workspace)
    # An empirical cost model of each method, in nanoseconds.
    cost = block_count * depth * (0.6 * leader_count**2 + 2.5 * tracked_count + depth)
    attempts = 2 if depth > _MAX_USUALLY_STABLE_DEPTH else 1
    if depth > _MAX_ALWAYS_SHORT_DEPTH and attempts * cost > len(out) * (150 + 2 * depth):
        return _TOO_SLOW

    tracked_rates = workspace.tracked_rates
    values = workspace.values
    trailing_rate = _sum_vectors(workspace.rates, vector_count)
    heaviest = 0
    for index in range(tracked_count):
        heaviest = index if tracked_rates[index] > tracked_rates[heaviest] else heaviest
    values[: (tracked_count + leader_count) * depth] = 0
    workspace.error_bounds[:] = 0
    for block in range(block_count):
        fill_nodes(FIRST_NODE + block * WIDTH * step, step, log_total_rate, workspace.scratch)
        product_start = _add_nodes(
            trailing_rate, depth, leader_count, proxy_count, tracked_count, workspace
        )
        if tracked_count:
            _divide_out(product_start, depth, tracked_count, heaviest, workspace)
    # Division is stable for any item that ranks below 2 * depth leaders.
    for k in range(depth if tracked_count and leader_count < 2 * depth else 0):
        if not workspace.error_bounds[k] <= _MAX_AMPLIFICATION * values[heaviest * depth + k]:
            return _UNSTABLE

    if proxy_count:
        interpolate(workspace.rates, rate_limit, values, workspace.scratch, out)
    for index in range(proxy_count, tracked_count + leader_count):
        is_leader = index >= tracked_count
        item = (
            workspace.leaders[index - tracked_count]
            if is_leader
            else workspace.exact_items[index - proxy_count]
        )
        marginals, item_values = out[item], values[index * depth :]
        factor = 1.0 if is_leader else tracked_rates[index]
        for k in range(depth):
            marginals[k] = factor * item_values[k]
    return _DONE


@inline_kernel
def _select_tracked_items(
    vector_count: int, rate_limit: float, workspace: _Workspace
) -> tuple[int, int]:
    """Fill `tracked_rates` and `exact_items`; return the counts of proxies and of tracked items."""
    rates, light_count = workspace.rates, 0
    for vector_index in range(vector_count):
        light_count += count_set_bits(
            mask_less(0.0, load(rates, vector_index))
            & ~mask_less(rate_limit, load(rates, vector_index))
        )
    use_proxies = light_count >= MIN_ITEM_COUNT and rate_limit > MIN_RATE_LIMIT
    if use_proxies:
        fit_proxies(
            rates, vector_count, rate_limit, workspace.tracked_rates, workspace.proxy_counts
        )
    exact_count = 0
    proxy_count = PROXY_COUNT if use_proxies else 0
    min_rate = rate_limit if use_proxies else 0.0
    for vector_index in range(vector_count):
        mask = mask_less(min_rate, load(rates, vector_index))
        while mask:
            item = vector_index * WIDTH + find_lowest_set_bit(mask)
            workspace.exact_items[exact_count] = item
            workspace.tracked_rates[proxy_count + exact_count] = rates[item]
            exact_count, mask = exact_count + 1, mask & (mask - 1)
    return proxy_count, proxy_count + exact_count


@inline_kernel
def _add_nodes(
    trailing_rate: float,
    depth: int,
    leader_count: int,
    proxy_count: int,
    tracked_count: int,
    workspace: _Workspace,
) -> int:
    """Add WIDTH nodes to the leaders' marginals; return the index of all items' product.

    The first two vectors of `workspace.scratch` hold the nodes' log t and their weights. Every
    `*_start` is a vector index into that array.
    """
    leader_log_rates, odds, scratch = workspace.leader_log_rates, workspace.odds, workspace.scratch
    log_t, weight = load(scratch, 0), load(scratch, 1)
    t = _compute_scaled_time(log_t)
    p_start, q_start, density_start = 2, 2 + leader_count, 2 + 2 * leader_count
    suffix_start, prefix_start = 2 + 3 * leader_count, 2 + 3 * leader_count + depth

    # The trailing items' product, as exp(-t sum of rates) times the product of (1 + odds x).
    store(scratch, prefix_start, compute_exp_and_expm1(t * -trailing_rate)[0] * weight)
    for k in range(1, depth):
        store(scratch, prefix_start + k, 0.0)
    for item in range(tracked_count):
        store(odds, item, compute_exp_and_expm1(t * workspace.tracked_rates[item])[1])
    if proxy_count:
        multiply_by_proxies(
            odds, workspace.proxy_counts, scratch, prefix_start, suffix_start, depth
        )
    for item in range(proxy_count, tracked_count):
        x, lower = load(odds, item), load(scratch, prefix_start)
        for k in range(1, depth):
            current = load(scratch, prefix_start + k)
            store(scratch, prefix_start + k, current + x * lower)
            lower = current

    # Prefix polynomial m + 1 is the trailing items' product times the first m + 1 leaders.
    for m in range(leader_count):
        z = _compute_scaled_time(log_t + leader_log_rates[m])
        q, minus_p = compute_exp_and_expm1(z * -1.0)
        store(scratch, p_start + m, minus_p * -1.0)
        store(scratch, q_start + m, q)
        store(scratch, density_start + m, z * q)
        source = prefix_start + m * depth
        _multiply_by_bernoulli(scratch, source, source + depth, depth, p_start + m, q_start + m)

    store(scratch, suffix_start, 1.0)
    for k in range(1, depth):
        store(scratch, suffix_start + k, 0.0)
    for m in range(leader_count - 1, -1, -1):
        source_start, density = prefix_start + m * depth, load(scratch, density_start + m)
        constant = load(scratch, suffix_start)
        values = workspace.values[(tracked_count + m) * depth :]
        for k in range(depth):
            others = load(scratch, source_start + k) * constant
            for j in range(1, min(k, leader_count - 1 - m) + 1):
                others = others + load(scratch, source_start + k - j) * load(
                    scratch, suffix_start + j
                )
            values[k] += sum_lanes(others * density)
        _multiply_by_bernoulli(
            scratch,
            suffix_start,
            suffix_start,
            min(depth, leader_count - m + 1),
            p_start + m,
            q_start + m,
        )

    product_start = prefix_start + leader_count * depth
    for k in range(depth):
        store(scratch, product_start + k, load(scratch, product_start + k) * t)
    return product_start


@inline_kernel
def _divide_out(
    product_start: int, depth: int, tracked_count: int, heaviest: int, workspace: _Workspace
) -> None:
    """Divide by each tracked item's (1 + odds x), which keeps its density's factor exp(-s t)."""
    odds, scratch = workspace.odds, workspace.scratch
    x, bound = load(odds, heaviest), load(scratch, product_start)
    first = sum_lanes(bound)
    for k in range(1, depth):
        bound = load(scratch, product_start + k) + x * bound
        workspace.error_bounds[np.uint64(k)] += sum_lanes(bound)
    for item in range(tracked_count):
        x = load(odds, item)
        quotient = load(scratch, product_start)
        values = workspace.values[item * depth :]
        values[0] += first
        for k in range(1, depth):
            quotient = load(scratch, product_start + k) - x * quotient
            values[np.uint64(k)] += sum_lanes(quotient)


@inline_kernel
def _multiply_by_bernoulli(
    scratch: np.ndarray, source: int, target: int, depth: int, p_index: int, q_index: int
) -> None:
    """Set polynomial `target` to `source` times (q + p x), truncated to `depth` coefficients."""
    arrived = load(scratch, p_index)
    not_arrived = load(scratch, q_index)
    lower = load(scratch, source)
    store(scratch, target, lower * not_arrived)
    for k in range(1, depth):
        current = load(scratch, source + k)
        store(scratch, target + k, current * not_arrived + lower * arrived)
        lower = current


@inline_kernel
def _compute_scaled_time(log_time):  # type: ignore[no-untyped-def]
    """Return exp(log_time) for a vector, clipped at 665, where arrival is numerically certain."""
    return compute_clipped_exp(clip_above(log_time, 6.5))
