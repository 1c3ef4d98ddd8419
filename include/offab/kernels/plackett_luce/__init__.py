"""Exact Plackett-Luce probabilities of each item at each position.

Give item j an exponential arrival time with rate s_j. Item i is at position k (from 0) if exactly
k other items arrive before it (Knyazev and Oosterhuis, ECIR 2026):

    P(i at k) = integral over t of  s_i exp(-s_i t) P(exactly k other items arrived by t)

The last factor is the x**k coefficient of the product over j != i of (q_j + p_j x), where
p_j = 1 - q_j is the probability that j has arrived. Both methods build the product of all items
once, and divide each item out of it. `short_lists` is faster if the list is a small part of the
pool, and defers the other pools to `long_lists`.
"""

import numpy as np

from offab.kernels.plackett_luce import long_lists, short_lists


def fill_marginals(
    offsets: np.ndarray, scores: np.ndarray, temperature: float, out: np.ndarray
) -> None:
    """Write the marginals to the zeroed `out`, of shape (entry_count, position_count).

    Pool c is `scores[offsets[c]:offsets[c + 1]]`. Rates are exp(score / temperature), so an item
    whose score is -inf is never shown. Only differences of scores are divided by `temperature`,
    which keeps very large scores exact. `scores` and `out` may each be float32 or float64.
    """
    max_pool_size = int(np.diff(offsets).max(initial=0))
    is_deferred = short_lists.fill_marginals(offsets, scores, 1 / temperature, max_pool_size, out)
    if is_deferred.any():
        long_lists.fill_marginals(
            offsets, scores, 1 / temperature, max_pool_size, np.flatnonzero(is_deferred), out
        )
