"""Probabilities of the prefixes of logged slates, for cascade and whole-list weights."""

import math

import numpy as np

from offab.kernels.jit import kernel


@kernel
def compute_prefix_log_probabilities(
    request_offsets: np.ndarray,
    pool_indices: np.ndarray,
    entries: np.ndarray,
    offsets: np.ndarray,
    scores: np.ndarray,
    temperature: float,
    epsilon: float,
    slot_mask: np.ndarray,
) -> np.ndarray:
    """Return, for each row, the log probability of its slate down to and including that row.

    Rows are grouped by request and sorted by position. `entries` holds each row's entry in
    `scores`, or -1 if its item is not in the pool. The policy is Plackett-Luce if `epsilon` is
    negative, and otherwise epsilon-greedy, with `slot_mask` as in `greedy.fill_marginals`.
    """
    result = np.full(len(entries), -np.inf)
    for request in range(len(request_offsets) - 1):
        first_row, pool = request_offsets[request], pool_indices[request]
        if pool < 0:
            continue
        remaining_scores = scores[offsets[pool] : offsets[pool + 1]].astype(np.float64)
        log_exploit, log_explore = 0.0, 0.0
        for vector_index in range(first_row, request_offsets[request + 1]):
            if (
                entries[vector_index] < 0
                or remaining_scores[entries[vector_index] - offsets[pool]] == -np.inf
            ):
                break
            item, max_score = entries[vector_index] - offsets[pool], remaining_scores.max()
            if epsilon >= 0:
                log_step = (
                    -np.inf
                    if remaining_scores[item] < max_score
                    else -math.log((remaining_scores == max_score).sum())
                )
            else:
                log_rates = (remaining_scores - max_score) / temperature
                log_step = log_rates[item] - math.log(np.exp(log_rates).sum())
            if len(slot_mask) and vector_index > first_row:
                log_exploit = log_explore = result[vector_index - 1]
            log_exploit += log_step
            log_explore -= math.log((remaining_scores > -np.inf).sum())
            remaining_scores[item] = -np.inf
            can_explore = not len(slot_mask) or slot_mask[vector_index - first_row]
            explore_probability = max(epsilon, 0.0) * can_explore
            result[vector_index] = np.logaddexp(
                np.log1p(-explore_probability) + log_exploit,
                np.log(explore_probability) + log_explore,
            )
    return result
