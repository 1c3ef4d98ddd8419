"""Compares offab with the usual recipe: propensities from 1,000 draws, in optimized NumPy."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.speed import shapes, whole_runs
from benchmarks.speed.measure import BenchmarkSettings, measure_best_time, measure_run
from offab.kernels import plackett_luce

DRAWS = 1_000
_SAMPLE_CONTEXTS = 500
# Items, positions, and the scores' standard deviation.
_CASES = [
    (100, 5, 1.5),
    (100, 10, 1.5),
    *((200, positions, 1.5) for positions in (1, 10, 20, 30, 50, 70, 100)),
    (200, 10, 3),
    (200, 50, 3),
    (200, 100, 3),
    (200, 100, 10),
    (100, 100, 1.5),
    (1_000, 10, 1.5),
    (1_000, 100, 1.5),
]


def sample_by_partition(rates: np.ndarray, positions: int, rng: np.random.Generator) -> np.ndarray:
    """Sample slates by exponential arrival times in float32, with a partial sort."""
    times = rng.standard_exponential((DRAWS, len(rates)), dtype=np.float32)
    times /= rates
    top = np.argpartition(times, positions - 1)[:, :positions]
    return np.take_along_axis(top, np.take_along_axis(times, top, 1).argsort(1), 1)


def sample_by_packed_sort(
    rates: np.ndarray, positions: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample slates with the item packed in each time's low bits, to use NumPy's SIMD sort."""
    times = rng.random((DRAWS, len(rates)), dtype=np.float32)
    with np.errstate(divide="ignore"):
        np.log(times, out=times)
    times *= -1 / rates
    keys, mask = times.view(np.uint32), np.uint32(2 ** len(rates).bit_length() - 1)
    keys &= ~mask
    keys |= np.arange(len(rates), dtype=np.uint32)
    keys.partition(positions - 1)
    return np.sort(keys[:, :positions]) & mask


def estimate_marginals(
    draw: Callable[..., np.ndarray], scores: np.ndarray, positions: int
) -> np.ndarray:
    """Return sample frequencies of shape (context_count, item_count, positions).

    One context's draws fit the CPU cache, which is faster than batching contexts.
    """
    rng, out = np.random.default_rng(0), np.empty((*scores.shape, positions))
    for rates, marginals in zip(np.exp(scores).astype(np.float32), out, strict=True):
        shown = draw(rates, positions, rng) * positions + np.arange(positions)
        marginals[:] = (
            np.bincount(shown.ravel(), minlength=marginals.size).reshape(marginals.shape) / DRAWS
        )
    return out


def _measure_seconds_per_context(
    function: Callable[..., object], scores: np.ndarray, positions: int
) -> float:
    return measure_best_time(3, partial(function, scores, positions), time.thread_time) / len(
        scores
    )


def measure_recipe_seconds(scores: np.ndarray, positions: int) -> list[float]:
    """Return both sampling methods' seconds for one context on one core, in ascending order."""
    methods = (
        partial(estimate_marginals, draw) for draw in (sample_by_partition, sample_by_packed_sort)
    )
    return sorted(_measure_seconds_per_context(method, scores, positions) for method in methods)


def compute_exact_marginals(scores: np.ndarray, positions: int) -> np.ndarray:
    out = np.zeros((scores.size, positions), np.float32)
    plackett_luce.fill_marginals(
        np.arange(len(scores) + 1) * scores.shape[1], scores.ravel(), 1.0, out
    )
    return out.reshape(*scores.shape, positions)


def benchmark_kernel(bench: BenchmarkSettings) -> Iterator[str]:
    for items, positions, score_std in _CASES:
        scores = (
            np.random.default_rng(1).normal(size=(bench.scale_count(_SAMPLE_CONTEXTS, 20), items))
            * score_std
        )
        max_difference = np.abs(
            estimate_marginals(sample_by_packed_sort, scores, positions)
            - compute_exact_marginals(scores, positions)
        ).max()
        assert max_difference < 0.09, "the recipe and the kernel disagree"
        exact_seconds = _measure_seconds_per_context(compute_exact_marginals, scores, positions)
        recipe_seconds, slower_seconds = measure_recipe_seconds(scores, positions)
        yield (
            f"{items} x {positions}, scores' deviation {score_std}: exact "
            f"{exact_seconds * 1e6:.1f} us, recipe {recipe_seconds * 1e6:.0f} us, "
            f"{recipe_seconds / exact_seconds:.1f} times ({slower_seconds / exact_seconds:.0f} "
            "the slower method)"
        )
    for score_std in (1.5, 10):
        scores = np.random.default_rng(2).normal(size=(bench.scale_count(30), 200)) * score_std
        ratio, positions = min(
            (
                measure_recipe_seconds(scores, length)[0]
                / _measure_seconds_per_context(compute_exact_marginals, scores, length),
                length,
            )
            for length in range(1, 101)
        )
        yield (
            f"200 x every length to 100, scores' deviation {score_std}: "
            f"at least {ratio:.1f} times (at {positions} positions)"
        )


def benchmark_whole_log(bench: BenchmarkSettings) -> Iterator[str]:
    """The whole of `offab run` on `large`, against the recipe's propensities alone."""
    whole_runs.prepare(shapes.SHAPES["large"], bench)
    directory = shapes.prepare_large(bench)
    users = pd.read_parquet(directory / "logs", columns=["user_id"])["user_id"].nunique()
    policies = 1 + len(shapes.read_project(directory)[1])
    scores = pd.read_parquet(directory / "models/production.parquet")["score"][
        : _SAMPLE_CONTEXTS * 100
    ]
    seconds_per_context, slower_seconds = measure_recipe_seconds(
        scores.to_numpy().reshape(-1, 100), 10
    )
    measurement, recipe_seconds = measure_run(directory), seconds_per_context * users * policies
    yield (
        f"offab run {measurement}; the recipe's propensities {recipe_seconds:.0f} s "
        f"({seconds_per_context * 1e6:.0f} us x {users:,} users x {policies} policies, "
        f"from a slice of {len(scores) // 100}); {recipe_seconds / measurement.seconds:.1f} times "
        f"({slower_seconds * users * policies / measurement.seconds:.0f} the slower method)"
    )
