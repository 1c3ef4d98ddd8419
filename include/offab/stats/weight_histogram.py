"""The distribution of a candidate's importance weights."""

from dataclasses import dataclass, field

import numpy as np

from offab.kernels.jit import kernel
from offab.stats.mergeable import KEEP_MAX, Mergeable

# The inclusive upper edges. One more bin holds the larger weights.
WEIGHT_BIN_EDGES = (
    *(0.1, 0.2, 0.5, 1.0, 2.0, 3.0, 5.0),
    *(10.0, 20.0, 50.0, 100.0, 200.0, 500.0, 1000.0),
)


@dataclass(frozen=True)
class WeightHistogram(Mergeable):
    """The moments of the weights w within each bin."""

    bins: np.ndarray  # (bins, 3): the sums of 1, w and w**2
    max_weight: float = field(metadata=KEEP_MAX)

    @classmethod
    def from_weights(cls, weights: np.ndarray, zero_count: int = 0) -> WeightHistogram:
        """Return the histogram of `weights` and of `zero_count` more weights that are 0."""
        bins = _sum_by_bin(weights)
        bins[0, 0] += zero_count
        return cls(bins, float(weights.max(initial=0)))

    @property
    def row_count(self) -> int:
        return int(self.bins[:, 0].sum())

    def compute_moments(self, cap: float) -> tuple[float, float, float]:
        """Return the sums of 1, v and v**2, where v = min(w, cap). Exact if `cap` is an edge."""
        uncapped_bins = int(np.searchsorted(WEIGHT_BIN_EDGES, cap)) + 1
        sums = self.bins[:uncapped_bins].sum(axis=0)
        if capped_count := self.bins[uncapped_bins:, 0].sum():
            sums = sums + capped_count * cap ** np.arange(3.0)
        return float(sums[0]), float(sums[1]), float(sums[2])

    def compute_mean(self, cap: float) -> float:
        row_count, total, _ = self.compute_moments(cap)
        return total / row_count

    def compute_effective_sample_size(self, cap: float) -> float:
        """Return Kish's effective sample size of the capped weights: sum(v)**2 / sum(v**2)."""
        _, total, sum_of_squares = self.compute_moments(cap)
        return total**2 / sum_of_squares if sum_of_squares else 0.0


@kernel
def _sum_by_bin(weights: np.ndarray) -> np.ndarray:
    bin_indices = np.zeros(len(weights), np.uint8)
    for row in range(len(weights)):
        bin_index = 0
        for edge in WEIGHT_BIN_EDGES:
            bin_index += weights[row] > edge
        bin_indices[row] = bin_index
    # Adjacent rows often share a bin. Four accumulators break the additions' dependency chain.
    bins = np.zeros((4, len(WEIGHT_BIN_EDGES) + 1, 3))
    for row in range(len(weights)):
        bins[row & 3, bin_indices[row], 0] += 1
        bins[row & 3, bin_indices[row], 1] += weights[row]
        bins[row & 3, bin_indices[row], 2] += weights[row] * weights[row]
    return bins[0] + bins[1] + bins[2] + bins[3]
