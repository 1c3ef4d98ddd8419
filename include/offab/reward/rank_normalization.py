"""The rank-based inverse normal transform of a policy's scores, which keeps only their order."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from offab.kernels.jit import inline_kernel, kernel
from offab.kernels.simd import (
    FLOAT32_WIDTH,
    broadcast_float32,
    load_float32_masked,
    prefetch,
    sum_lanes,
)

# A context's summaries: its scores' mean, their standard deviation, and the expected centered
# score of a logged item.
SUMMARY_COUNT = 3

_KNOT_COUNT = 63  # a binary search takes six steps
_QUANTILES = special.ndtr(np.linspace(-3.1, 3.1, _KNOT_COUNT))
_PREFETCH_DISTANCE = 512
_BIN_COUNT = 2**13  # the lookup table fits in the L1 cache


class _LookupTable(NamedTuple):
    """Equal-width bins between the outermost finite knots, which avoid most binary searches."""

    low: float
    high: float
    bins_per_unit: float
    values: np.ndarray  # NaN for a bin that contains a knot


@dataclass(frozen=True)
class RankNormalizer:
    """A step function from scores to normal quantiles.

    Its knots are scores themselves, so an increasing transform of the scores changes no output.
    """

    knots: np.ndarray
    values: np.ndarray  # for the scores up to each knot, and above the last
    table: _LookupTable

    @classmethod
    def from_scores(cls, scores: np.ndarray) -> RankNormalizer:
        """Fit to a sample of scores, with -inf for an item that the policy doesn't score."""
        ascending = np.sort(scores) if len(scores) else np.zeros(1)
        knots = np.unique(ascending[(_QUANTILES * len(ascending)).astype(int)]).astype(np.float64)
        knots = np.r_[knots, np.full(_KNOT_COUNT - len(knots), np.inf)]
        ranks = np.r_[0, ascending.searchsorted(knots, "right"), len(ascending)]
        mid_ranks = (ranks[:-1] + ranks[1:] + 1) / (2 * len(ascending) + 2)
        values = (special.ndtri(mid_ranks) * (ascending[0] < ascending[-1])).astype(np.float32)
        return cls(knots, values, _build_lookup_table(knots, values))

    def normalize_into(
        self,
        scores: np.ndarray,
        score_indices: np.ndarray,
        offsets: np.ndarray,
        logged_shares: np.ndarray,
        out: np.ndarray,
        core_ends: np.ndarray | None = None,
    ) -> np.ndarray:
        """Write each action's normalized score, less its context's mean, to `out`.

        Args:
            scores: The policy's raw scores.
            score_indices: Each action's index into `scores`, or -1 if it has no score.
            offsets: Context c's actions run from offsets[c] to offsets[c + 1].
            logged_shares: Each action's expected share of its context's logged rows.
            out: float32, with one value for each action.
            core_ends: By context. Later actions don't affect its mean or its other summaries.

        Returns:
            The summaries, with shape (SUMMARY_COUNT, contexts).
        """
        _apply_step_function(scores, score_indices, self.knots, self.values, *self.table, out)
        core_ends = offsets[1:] if core_ends is None else core_ends
        return _center_by_context(offsets, core_ends, logged_shares, out)


def _build_lookup_table(knots: np.ndarray, values: np.ndarray) -> _LookupTable:
    finite = knots[np.isfinite(knots)].tolist() or [0.0]
    low, high = finite[0], finite[-1]
    if not 1e-300 < high - low < np.inf:
        return _LookupTable(0.0, 0.0, 0.0, np.full(1, np.nan, np.float32))
    bins_per_unit = (_BIN_COUNT - 1) / (high - low)
    knot_bins = np.array([_find_bin(knot, low, high, bins_per_unit) for knot in knots], np.int64)
    bin_values = values[knot_bins.searchsorted(np.arange(_BIN_COUNT))]
    bin_values[knot_bins] = np.nan
    return _LookupTable(low, high, bins_per_unit, bin_values)


@inline_kernel
def _find_bin(score: float, low: float, high: float, bins_per_unit: float) -> int:
    score = score if score > low else low
    return int(((score if score < high else high) - low) * bins_per_unit)


@kernel
def _apply_step_function(
    scores: np.ndarray,
    score_indices: np.ndarray,
    knots: np.ndarray,
    values: np.ndarray,
    low: float,
    high: float,
    bins_per_unit: float,
    bin_values: np.ndarray,
    out: np.ndarray,
) -> None:
    bins = np.empty(len(scores), np.uint16)
    for index in range(len(scores)):
        bins[index] = np.int32(_find_bin(scores[index], low, high, bins_per_unit))
    for action in range(len(score_indices)):
        prefetch(out, action + _PREFETCH_DISTANCE)
        score_index = np.uint32(score_indices[action])
        value = bin_values[bins[score_index]] if score_indices[action] >= 0 else values[0]
        if np.isnan(value):
            score, rank = scores[score_index], np.uint64(0)
            for step in (32, 16, 8, 4, 2, 1):
                rank += np.uint64(step) * np.uint64(knots[rank + np.uint64(step - 1)] < score)
            value = values[rank]
        out[action] = value


@kernel
def _center_by_context(
    offsets: np.ndarray, core_ends: np.ndarray, logged_shares: np.ndarray, out: np.ndarray
) -> np.ndarray:
    summaries = np.empty((SUMMARY_COUNT, len(offsets) - 1), np.float32)
    for context in range(len(offsets) - 1):
        start, stop = offsets[context], core_ends[context]
        sums = squares = logged_sums = broadcast_float32(0)
        for index in range(start, stop, FLOAT32_WIDTH):
            sums = sums + load_float32_masked(out, index, stop, 0)
        mean = sum_lanes(sums) / np.float32(stop - start)
        for index in range(start, stop, FLOAT32_WIDTH):
            centered = load_float32_masked(out, index, stop, mean) - mean
            squares = squares + centered * centered
            shares = load_float32_masked(logged_shares, index, stop, 0)
            logged_sums = logged_sums + centered * shares
        # A masked store in the loop above would be slower than this second pass.
        for index in range(np.uint64(start), np.uint64(offsets[context + 1])):
            out[index] -= mean
        summaries[0, context] = mean
        summaries[1, context] = np.sqrt(sum_lanes(squares) / np.float32(stop - start))
        summaries[2, context] = sum_lanes(logged_sums)
    return summaries
