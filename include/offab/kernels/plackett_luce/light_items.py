"""Interpolation for light items: those whose rates are small relative to the pool's total.

Every quantity that `short_lists` needs of such an item, divided by its rate, is a smooth function
of that rate. So eight weighted proxy items at Chebyshev points replace any number of light items,
with a relative error of 1e-9.
"""

import numpy as np

from offab.kernels.jit import inline_kernel
from offab.kernels.simd import (
    SHORT_WIDTH,
    load,
    load_short,
    select_if_less,
    store,
    store_short,
    sum_lanes,
)

PROXY_COUNT = 8
MIN_ITEM_COUNT = 32  # with fewer light items, interpolation is slower than exact division
MIN_RATE_LIMIT = 1e-30  # below this, the polynomial coefficients would overflow
_CHEBYSHEV_POINTS = (1 + np.cos(np.pi * (np.arange(PROXY_COUNT) + 0.5) / PROXY_COUNT)) / 2
_TO_COEFFICIENTS = np.linalg.inv(np.vander(_CHEBYSHEV_POINTS, increasing=True))


@inline_kernel
def compute_rate_limit(trailing_rate: float, depth: int) -> float:
    """Return the largest light rate, well below the functions' pole near trailing_rate / depth."""
    return min(1.0, 0.7 * trailing_rate / (depth + 2))


@inline_kernel
def fit_proxies(
    rates: np.ndarray,
    vector_count: int,
    rate_limit: float,
    proxy_rates: np.ndarray,
    proxy_counts: np.ndarray,
) -> None:
    """Write each proxy's rate, and the number of items it represents, by matching moments."""
    m0 = m1 = m2 = m3 = m4 = m5 = m6 = m7 = load(rates, 0) * 0.0
    for vector_index in range(vector_count):
        rate = select_if_less(rate_limit, load(rates, vector_index), 0.0, load(rates, vector_index))
        u = rate * (1 / rate_limit)
        u2 = u * u
        m0, m1, m2, m3 = m0 + rate, m1 + rate * u, m2 + rate * u2, m3 + rate * u * u2
        rate = rate * u2 * u2
        m4, m5, m6, m7 = m4 + rate, m5 + rate * u, m6 + rate * u2, m7 + rate * u * u2
    low, high = (
        (sum_lanes(m0), sum_lanes(m1), sum_lanes(m2), sum_lanes(m3)),
        (sum_lanes(m4), sum_lanes(m5), sum_lanes(m6)),
    )
    moments = (*low, *high, sum_lanes(m7))
    weights = load_short(_TO_COEFFICIENTS, 0) * moments[0]
    for power in range(1, PROXY_COUNT):
        weights = weights + load_short(_TO_COEFFICIENTS, power * PROXY_COUNT) * moments[power]
    store_short(proxy_rates, 0, load_short(_CHEBYSHEV_POINTS, 0) * rate_limit)
    store_short(proxy_counts, 0, weights / load_short(proxy_rates, 0))


@inline_kernel
def multiply_by_proxies(
    odds: np.ndarray,
    proxy_counts: np.ndarray,
    polynomials: np.ndarray,
    product_start: int,
    power_sum_start: int,
    depth: int,
) -> None:
    """Multiply a constant by each proxy's (1 + odds x)**count, using Newton's identities.

    `product_start` and `power_sum_start` are vector indices into `polynomials`.
    """
    for m in range(1, depth):
        store(polynomials, power_sum_start + m, 0.0)
    for point in range(0, PROXY_COUNT, 2):
        x, y = load(odds, point) * -1.0, load(odds, point + 1) * -1.0
        first, second = x * -proxy_counts[point], y * -proxy_counts[point + 1]
        for m in range(1, depth):
            store(
                polynomials,
                power_sum_start + m,
                load(polynomials, power_sum_start + m) + first + second,
            )
            first, second = first * x, second * y
    for k in range(1, depth):
        coefficient = load(polynomials, product_start) * load(polynomials, power_sum_start + k)
        for m in range(1, k):  # the most recent coefficient is used last, to hide its latency
            coefficient = coefficient + load(polynomials, product_start + m) * load(
                polynomials, power_sum_start + k - m
            )
        store(polynomials, product_start + k, coefficient * (1 / k))


@inline_kernel
def interpolate(
    rates: np.ndarray, rate_limit: float, values: np.ndarray, scratch: np.ndarray, out: np.ndarray
) -> None:
    """Write the light items' marginals to `out`, from the proxies' rows of `values`.

    The other items' rows get meaningless values, which the caller must overwrite.
    """
    items, depth = out.shape
    marginals = scratch[PROXY_COUNT * SHORT_WIDTH :]
    # A short vector overruns into the next item's first positions, so those are written last.
    for k in range((depth - 1) // SHORT_WIDTH * SHORT_WIDTH, -1, -SHORT_WIDTH):
        scale = 1.0
        for power in range(PROXY_COUNT):
            coefficient = load_short(values, k) * _TO_COEFFICIENTS[power, 0]
            for point in range(1, PROXY_COUNT):
                value = load_short(values, point * depth + k)
                coefficient = coefficient + value * _TO_COEFFICIENTS[power, point]
            store_short(scratch, power * SHORT_WIDTH, coefficient * scale)
            scale *= 1 / rate_limit
        c0, c1 = load_short(scratch, 0), load_short(scratch, SHORT_WIDTH)
        c2, c3 = load_short(scratch, 2 * SHORT_WIDTH), load_short(scratch, 3 * SHORT_WIDTH)
        c4, c5 = load_short(scratch, 4 * SHORT_WIDTH), load_short(scratch, 5 * SHORT_WIDTH)
        c6, c7 = load_short(scratch, 6 * SHORT_WIDTH), load_short(scratch, 7 * SHORT_WIDTH)
        for item in range(items):
            s = rates[item]
            value = ((((((c7 * s + c6) * s + c5) * s + c4) * s + c3) * s + c2) * s + c1) * s + c0
            store_short(marginals, item * depth + k, value * s)
    flat = out.flat
    for index in range(items * depth):
        flat[index] = marginals[index]
