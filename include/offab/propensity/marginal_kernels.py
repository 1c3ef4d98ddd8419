"""Kernels over marginals: arrays with a row for each pool entry or action, by position.

`offsets` delimits each context's actions, and `entries` gives each action's row of a policy's
`marginals`, or -1 if the policy never shows it.
"""

import numpy as np

from offab.kernels.jit import kernel
from offab.kernels.simd import SHORT_WIDTH, load_short_masked, store_masked


@kernel
def gather_support_values(
    values: np.ndarray,
    support_entries: np.ndarray,
    index_by_action: np.ndarray,
    row_actions: np.ndarray,
    columns: np.ndarray,
) -> np.ndarray:
    """Return values[entry, column] for each row's action, or 0 if that isn't in the support."""
    result = np.zeros(len(row_actions))
    for row in range(len(row_actions)):
        index = index_by_action[np.uint64(row_actions[row])]
        if index >= 0:
            entry = np.uint32(support_entries[np.uint32(index)])
            result[row] = values[entry, np.uint64(columns[row])]
    return result


@kernel
def add_action_marginals(
    support_offsets: np.ndarray,
    support_actions: np.ndarray,
    support_entries: np.ndarray,
    marginals: np.ndarray,
    shares: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add a policy's marginals, times each context's share, to `out`: (actions, positions)."""
    for context in range(len(shares)):
        share = np.float32(shares[context])
        if share == 0:
            continue
        start, stop = np.uint64(support_offsets[context]), np.uint64(support_offsets[context + 1])
        for index in range(start, stop):
            action, entry = support_actions[index], np.uint32(support_entries[index])
            for position in range(marginals.shape[1]):
                out[action, position] += np.float32(marginals[entry, position]) * share


@kernel
def mark_pool_actions(
    offsets: np.ndarray,
    entries: np.ndarray,
    scores: np.ndarray,
    shares: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set `out` on the actions with a score above -inf, in the contexts with a positive share."""
    for context in np.flatnonzero(shares > 0):
        for action in range(np.uint64(offsets[context]), np.uint64(offsets[context + 1])):
            if not out[action] and entries[action] >= 0:
                out[action] = scores[np.uint32(entries[action])] > -np.inf


@kernel
def sum_over_positions(
    offsets: np.ndarray, action_marginals: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return each action's weighted sum of marginals. `weights` is (contexts, positions)."""
    result = np.empty(len(action_marginals), np.float32)
    for context in range(len(offsets) - 1):
        for action in range(np.uint64(offsets[context]), np.uint64(offsets[context + 1])):
            total = np.float32(0)
            for position in range(action_marginals.shape[1]):
                total += action_marginals[action, position] * np.float32(weights[context, position])
            result[action] = total
    return result


@kernel
def sum_group_marginals(
    pool_offsets: np.ndarray,
    entry_groups: np.ndarray,
    marginals: np.ndarray,
    row_pools: np.ndarray,
    row_groups: np.ndarray,
    positions: np.ndarray,
) -> np.ndarray:
    """Return, for each row, the probability of any item of the row's group at its position."""
    result = np.zeros(len(row_pools))
    for row in np.flatnonzero(row_pools >= 0):
        for entry in range(pool_offsets[row_pools[row]], pool_offsets[row_pools[row] + 1]):
            is_in_group = entry_groups[entry] == row_groups[row]
            result[row] += marginals[entry, positions[row]] * is_in_group
    return result


@kernel
def find_support(
    offsets: np.ndarray, entries: np.ndarray, kept_entries: np.ndarray, entry_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of a `PolicySupport`: the actions whose entry is in `kept_entries`.

    The entries in the result are indices into `kept_entries`.
    """
    kept_indices = np.full(entry_count + 1, -1, np.int32)  # shifted by 1, for the entry -1
    for index in range(len(kept_entries)):
        kept_indices[np.uint32(kept_entries[index] + 1)] = index
    actions, support_entries = np.empty(len(entries), np.uint32), np.empty(len(entries), np.int32)
    support_offsets, size = np.zeros(len(offsets), np.int64), np.uint64(0)
    for context in range(len(offsets) - 1):
        for action in range(np.uint64(offsets[context]), np.uint64(offsets[context + 1])):
            kept_index = kept_indices[np.uint32(entries[action] + 1)]
            actions[size], support_entries[size] = action, kept_index
            size += np.uint64(kept_index >= 0)
        support_offsets[context + 1] = size
    index_by_action = np.full(len(entries), -1, np.int32)
    for support_index in range(size):
        index_by_action[actions[support_index]] = support_index
    return support_offsets, actions[:size], support_entries[:size], index_by_action


@kernel
def compute_inverse_expected_weight(
    offsets: np.ndarray,
    entries: np.ndarray,
    marginals: np.ndarray,
    logging_marginals: np.ndarray,
    draw_counts: np.ndarray,
    epsilon: float,
    cap: float,
    zero_capping: bool,
) -> np.ndarray:
    """Return 1 / z, or 0 where z is 0, with shape (contexts, positions).

    z is the sum over items of a v, where a is the logging policy's marginal, b is the target's,
    w = b / (a + epsilon), and v is w capped.

    Where b is estimated from n Monte Carlo draws, 1 / z is biased upwards. The Midzuno-Sen scheme
    takes one more draw, accepts it with probability v / w, and returns (n + 1) / sum(v / w). This
    returns the expectation of that over the accepted draw.
    """
    result = np.zeros((len(offsets) - 1, marginals.shape[1]))
    for context in range(len(result)):
        n = draw_counts[context]
        for position in range(marginals.shape[1]):
            z = inverse = 0.0
            for is_second_pass in range(2 if n else 1):
                for action in range(offsets[context], offsets[context + 1]):
                    a = logging_marginals[action, position]
                    b = marginals[max(entries[action], 0), position]
                    if entries[action] < 0 or a <= 0 or b <= 0:
                        continue
                    w = b / (a + epsilon)
                    term = a * (w if w <= cap else 0.0 if zero_capping else cap)
                    if is_second_pass:
                        inverse += term / z * (n + 1) / (n * z + term / b)
                    else:
                        z += term
            if z > 0:
                result[context, position] = inverse if n else 1 / z
    return result


@kernel
def compute_marginal_moments(
    offsets: np.ndarray, action_marginals: np.ndarray, log_marginals: np.ndarray
) -> np.ndarray:
    """Return the sums over items of a, a**2, a log a and a (log a)**2: (4, contexts, positions)."""
    width, context_count = action_marginals.shape[1], len(offsets) - 1
    result = np.empty((4, context_count, width))
    flat_a, flat_logs, flat_result = action_marginals.ravel(), log_marginals.ravel(), result.ravel()
    for context in range(context_count):
        for first in range(0, width, SHORT_WIDTH):  # one vector of positions at a time
            count = width - first
            mass = square = log_sum = squared_log_sum = load_short_masked(flat_a, 0, 0, 0)
            for action in range(offsets[context], offsets[context + 1]):
                start = action * width + first
                a = load_short_masked(flat_a, start, start + count, 0)
                log_a = load_short_masked(flat_logs, start, start + count, 0)
                mass, square = mass + a, square + a * a
                log_sum, squared_log_sum = log_sum + a * log_a, squared_log_sum + a * log_a * log_a
            for moment, total in enumerate((mass, square, log_sum, squared_log_sum)):
                start = (moment * context_count + context) * width + first
                store_masked(flat_result, start, start + count, total)
    return result
