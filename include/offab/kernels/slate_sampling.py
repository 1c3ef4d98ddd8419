"""Samples one slate for each request, for the metrics of whole slates.

Random numbers depend only on the request's seed and the item (common random numbers), so two equal
policies sample the same slate.
"""

import math

import numpy as np

from offab.kernels.hashing import hash64
from offab.kernels.jit import kernel
from offab.kernels.monte_carlo import draw_uniform


@kernel
def sample_from_scores(
    offsets: np.ndarray,
    items: np.ndarray,
    scores: np.ndarray,
    temperature: float,
    epsilon: float,
    slot_mask: np.ndarray,
    pool_indices: np.ndarray,
    seeds: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the sampled entries to `out`, of shape (request_count, position_count).

    The policy is Plackett-Luce (by the Gumbel-max trick) if `epsilon` is negative, and otherwise
    epsilon-greedy, with `slot_mask` as in `greedy.fill_marginals`. Requests whose pool index is -1
    are skipped.
    """
    is_per_slot = len(slot_mask) > 0
    for request in np.flatnonzero(pool_indices >= 0):
        start, stop = offsets[pool_indices[request]], offsets[pool_indices[request] + 1]
        keys, uniforms = scores[start:stop].astype(np.float64), np.empty(stop - start)
        for item in range(len(keys)):
            uniforms[item] = draw_uniform(hash64(items[start + item]) ^ seeds[request])
            if epsilon < 0:
                keys[item] = keys[item] / temperature - math.log(-math.log(uniforms[item]))
        for position in range(out.shape[1]):
            can_explore = not is_per_slot or slot_mask[position]
            if can_explore and draw_uniform(seeds[request] + position * is_per_slot) < epsilon:
                best = _select_by_tie_breaker(keys, -np.inf, uniforms)
            else:
                best = _select_by_tie_breaker(keys, keys.max(), uniforms)
            if best < 0:
                break
            out[request, position], keys[best] = start + best, -np.inf
            for item in range(len(keys) if is_per_slot else 0):
                uniforms[item] = draw_uniform(
                    hash64(items[start + item]) ^ hash64(seeds[request] + position)
                )


@kernel
def _select_by_tie_breaker(keys: np.ndarray, min_key: float, uniforms: np.ndarray) -> int:
    """Return the item with the largest uniform among finite keys of at least `min_key`, or -1."""
    best = -1
    for item in range(len(keys)):
        if (
            keys[item] >= min_key
            and keys[item] > -np.inf
            and (best < 0 or uniforms[item] > uniforms[best])
        ):
            best = item
    return best


@kernel
def sample_from_marginals(
    offsets: np.ndarray,
    marginals: np.ndarray,
    pool_indices: np.ndarray,
    seeds: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the sampled entries to `out`, of shape (request_count, position_count).

    Positions are sampled independently, which gives the policy's joint distribution only if the
    policy is deterministic.
    """
    for request in np.flatnonzero(pool_indices >= 0):
        for position in range(out.shape[1]):
            remaining = draw_uniform(seeds[request] + position)
            for entry in range(offsets[pool_indices[request]], offsets[pool_indices[request] + 1]):
                remaining -= marginals[entry, position]
                if remaining < 0:
                    out[request, position] = entry
                    break
