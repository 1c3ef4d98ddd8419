"""Quadrature nodes for the Plackett-Luce integral over time.

The rule is the trapezoid rule in u, where t = exp(u - exp(-u)) / total rate. Its relative error is
about 1e-7.
"""

import math

import numpy as np

from offab.kernels.jit import inline_kernel
from offab.kernels.simd import WIDTH, compute_clipped_exp, load, store

FIRST_NODE = -2.65


@inline_kernel
def compute_max_step(arrival_count: float) -> float:
    """The n-th arrival's log time has a standard deviation of about 1 / sqrt(n)."""
    return min(0.3, 1 / math.sqrt(arrival_count + 5.5))


@inline_kernel
def fill_nodes(first_node: float, step: float, log_total_rate: float, out: np.ndarray) -> None:
    """Write WIDTH nodes, from u = `first_node`: log t to vector 0 of `out`, weights to vector 1.

    The weights are for an integral over log t.
    """
    for lane in range(WIDTH):
        out[lane] = first_node + lane * step
    u = load(out, 0)
    decay = compute_clipped_exp(u * -1.0)
    store(out, 0, u - decay - log_total_rate)
    store(out, 1, (decay + 1.0) * step)
