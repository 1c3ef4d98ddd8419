"""Marginals of Thompson sampling, which ranks items by draws from their Beta distributions.

P(i at k) = integral over x of  f_i(x) P(exactly k other items drew more than x)
"""

import numpy as np
from scipy import special

from offab.kernels.jit import kernel

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_STANDARD_SCORES = np.sinh(np.linspace(-4, 4, 33))
_ELEMENTS_PER_CHUNK = 2**20


def integrate_marginals(alpha: np.ndarray, beta: np.ndarray, position_count: int) -> np.ndarray:
    """Return the marginals, of shape (item_count, position_count), by numerical integration.

    The Gauss-Legendre panels are in logit(x), where no density has a pole.
    """
    edges = _compute_panel_edges(alpha, beta, position_count)
    half_widths = np.diff(edges)[:, None] / 2
    nodes = (edges[:-1, None] + half_widths * (1 + _NODES)).ravel()
    weights = (half_widths * _WEIGHTS).ravel()
    out = np.zeros((len(alpha), position_count))
    chunk_size = max(1, _ELEMENTS_PER_CHUNK // len(alpha))
    for start in range(0, len(nodes), chunk_size):
        logit = nodes[start : start + chunk_size, None]
        log_density = alpha * special.log_expit(logit) + beta * special.log_expit(-logit)
        density = np.exp(log_density - special.betaln(alpha, beta))
        # Use the tail at the nearer end of (0, 1). Where x underflows, it is a power law.
        near, far = np.where(logit < 0, alpha, beta), np.where(logit < 0, beta, alpha)
        tail = special.betainc(near, far, special.expit(-np.abs(logit)))
        tail = np.where(np.abs(logit) > 500, density / near, tail)
        survival = np.where(logit < 0, 1 - tail, tail)
        _add_nodes(density * weights[start : start + chunk_size, None], survival, out)
    return out


def _compute_panel_edges(alpha: np.ndarray, beta: np.ndarray, position_count: int) -> np.ndarray:
    """Return edges that are dense where any item's density is narrow.

    Edges are rounded to multiples of powers of two, so that items share them.
    """
    mean = special.digamma(alpha) - special.digamma(beta)
    std = np.sqrt(special.polygamma(1, alpha) + special.polygamma(1, beta))
    points = mean[:, None] + std[:, None] * _STANDARD_SCORES
    gaps = std[:, None] * np.gradient(_STANDARD_SCORES) * min(2, 4 / np.sqrt(position_count))
    grid = 2.0 ** np.floor(np.log2(gaps))
    # Resolves the curvature of a wide density near logit 0.
    unit_grid = np.arange(-40.0, 41.0 if std.max() > 2 else -40)
    return np.unique(np.r_[(np.round(points / grid) * grid).ravel(), unit_grid])


@kernel
def _add_nodes(mass: np.ndarray, survival: np.ndarray, out: np.ndarray) -> None:
    items, depth = out.shape
    prefix, suffix = np.zeros((items + 1, depth)), np.empty(depth)
    prefix[0, 0] = 1
    for node in range(len(mass)):
        for item in range(items):
            _multiply_by_bernoulli(prefix[item], survival[node, item], prefix[item + 1])
        suffix[:] = prefix[0]
        for item in range(items - 1, -1, -1):
            if mass[node, item] > 1e-20:
                for k in range(depth):
                    for j in range(k + 1):
                        out[item, k] += mass[node, item] * prefix[item, j] * suffix[k - j]
            _multiply_by_bernoulli(suffix, survival[node, item], suffix)


@kernel
def _multiply_by_bernoulli(source: np.ndarray, p: float, target: np.ndarray) -> None:
    """Set `target` to the polynomial `source` times (1 - p + p x). They may be the same array."""
    for k in range(len(source) - 1, 0, -1):
        target[k] = source[k] * (1 - p) + source[k - 1] * p
    target[0] = source[0] * (1 - p)


def simulate_marginals(
    alpha: np.ndarray,
    beta: np.ndarray,
    position_count: int,
    draw_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return Monte Carlo estimates of the marginals, of shape (item_count, position_count)."""
    counts = np.zeros((len(alpha), position_count))
    chunk_size = max(1, _ELEMENTS_PER_CHUNK // len(alpha))
    for start in range(0, draw_count, chunk_size):
        rates = rng.beta(alpha, beta, (min(chunk_size, draw_count - start), len(alpha)))
        for position, shown in enumerate(np.argsort(-rates)[:, :position_count].T):
            counts[:, position] += np.bincount(shown, minlength=len(alpha))
    return counts / draw_count
