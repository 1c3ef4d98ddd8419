"""Monte Carlo estimates of marginals: sample slates, and count each item at each position."""

import math
from typing import Protocol

import numpy as np

from offab.kernels.hashing import hash64
from offab.kernels.jit import kernel
from offab.limits import MAX_DRAWS

MIN_DRAWS = 200
_MAX_AUTOMATIC_DRAWS = 50_000


class DrawOptions(Protocol):
    @property
    def draws(self) -> int | None: ...

    @property
    def precision(self) -> float: ...


def choose_draw_counts(
    options: DrawOptions, pool_sizes: np.ndarray, is_production: bool, is_unpersonalized: bool
) -> np.ndarray:
    """Return the number of slates to sample for each pool: `options.draws`, if it is set.

    A logged item's count has a mean relative variance of pool size / draws, and `precision` is the
    target for its square root. That noise biases the importance weights if the policy is
    production; a candidate's noise averages out over users. An unpersonalized policy has a single
    pool, so its noise does not average out, and more draws are cheap.
    """
    if options.draws:
        return np.full(len(pool_sizes), options.draws)
    required = np.maximum(pool_sizes, 20) / options.precision**2
    if is_unpersonalized:
        return np.minimum(required * 50, MAX_DRAWS // 10).astype(np.int64)
    required = required if is_production else required / 10
    return np.clip(required, MIN_DRAWS, _MAX_AUTOMATIC_DRAWS).astype(np.int64)


@kernel
def draw_uniform(state: int) -> float:
    """Return a pseudorandom float in (0, 1) that depends only on `state`."""
    return ((hash64(state) & (2**52 - 1)) + 0.5) * 2.0**-52


@kernel
def fill_marginals(
    offsets: np.ndarray,
    items: np.ndarray,
    scores: np.ndarray,
    temperature: float,
    epsilon: float,
    seeds: np.ndarray,
    draws: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write sample frequencies to the zeroed `out`, of shape (entry_count, position_count).

    Slates are sampled without replacement, in proportion to exp(score / temperature), and a
    fraction `epsilon` of them uniformly. For epsilon-greedy, pass scores far enough apart to make
    the other draws deterministic. Each pool has its own seed, and its items are sorted, so the
    result depends neither on the order of the table nor on the shard.
    """
    sampled = np.empty(out.shape[1] + 1, np.int64)
    for pool in range(len(offsets) - 1):
        order = offsets[pool] + np.argsort(items[offsets[pool] : offsets[pool + 1]])
        order = order[scores[order] > -np.inf]
        order = order[np.argsort(-scores[order], kind="mergesort")]
        depth = min(out.shape[1], len(order))
        score_cumulative = _accumulate_rates(scores[order], temperature, depth)
        uniform_cumulative = _accumulate_rates(np.zeros(len(order)), 1.0, depth if epsilon else 0)
        state = hash64(seeds[pool])
        for _ in range(draws[pool]):
            state += 1
            cumulative = uniform_cumulative if draw_uniform(state) < epsilon else score_cumulative
            position = 0
            while position < depth:
                state += 1
                item = _sample_item(cumulative, sampled, position, draw_uniform(state))
                if item >= 0:
                    out[order[item], position] += 1
                    position += 1
        out[offsets[pool] : offsets[pool + 1]] /= draws[pool]


@kernel
def _accumulate_rates(sorted_scores: np.ndarray, temperature: float, depth: int) -> np.ndarray:
    """Row m is the cumulative sum of rates from item m, relative to m's to avoid underflow."""
    result = np.zeros((depth, len(sorted_scores) + 1))
    for m in range(depth):
        for item in range(m, len(sorted_scores)):
            rate = math.exp((sorted_scores[item] - sorted_scores[m]) / temperature)
            result[m, item + 1] = result[m, item] + rate
    return result


@kernel
def _sample_item(cumulative: np.ndarray, sampled: np.ndarray, count: int, u: float) -> int:
    """Sample an item by inverting the CDF at `u`, and insert it in the sorted `sampled[:count]`.

    Returns the item, or -1 if rounding selected one that is already sampled.
    """
    first_unsampled = 0
    while first_unsampled < count and sampled[first_unsampled] == first_unsampled:
        first_unsampled += 1
    last = cumulative.shape[1] - 1
    remaining_rate = cumulative[first_unsampled, last]
    for index in range(first_unsampled, count):
        remaining_rate -= (
            cumulative[first_unsampled, sampled[index] + 1]
            - cumulative[first_unsampled, sampled[index]]
        )
    target, index = u * remaining_rate, first_unsampled
    while index < count and target >= cumulative[first_unsampled, sampled[index]]:
        target += (
            cumulative[first_unsampled, sampled[index] + 1]
            - cumulative[first_unsampled, sampled[index]]
        )
        index += 1
    item, span = first_unsampled, last - first_unsampled
    while span > 1:
        half = span // 2
        item += half * (cumulative[first_unsampled, item + half] <= target)
        span -= half
    if (index and item <= sampled[index - 1]) or (index < count and item >= sampled[index]):
        return -1
    for shifted in range(count, index, -1):
        sampled[shifted] = sampled[shifted - 1]
    sampled[index] = item
    return item
