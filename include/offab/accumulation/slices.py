"""A candidate's uplift within each day, position or segment."""

import numpy as np

from offab.accumulation.user_counts import SparseCounts
from offab.kernels import hashing
from offab.kernels.jit import kernel
from offab.stats.clustered import ROWS, ClusteredSums, Term
from offab.stats.intervals import BiasBound, UpliftEstimate

_GAIN = Term("gain")


class SliceAccumulator:
    """Groups the rows by user and label, once for all candidates."""

    def __init__(
        self,
        user_offsets: np.ndarray,
        label_indices: np.ndarray,
        label_count: int,
        sample_weight: np.ndarray,
        context_positions: np.ndarray,
    ) -> None:
        """The arrays other than `user_offsets` are by row; see `Block.context_position_by_row`."""
        row_groups, first_rows = hashing.factorize(label_indices, user_offsets)
        self._counts = SparseCounts.from_rows(
            user_offsets, row_groups, context_positions, sample_weight
        )
        self._row_groups = row_groups.astype(np.uint32)
        self._group_labels = label_indices[first_rows].astype(np.uint32)
        self._group_sizes = sizes = np.bincount(row_groups, sample_weight)
        self._shared_sums = np.zeros((label_count, 6))
        for column, values in ((0, sizes > 0), (1, sizes), (3, sizes * sizes)):
            self._shared_sums[:, column] = np.bincount(self._group_labels, values, label_count)

    def sum_by_group(
        self, direct_value: np.ndarray, rows: np.ndarray, corrections: np.ndarray
    ) -> np.ndarray:
        """Return a policy's total value for each (user, label). See `PolicyValues`."""
        group_values = self._counts.sum_values(direct_value)
        _add_by_group(group_values, self._row_groups, rows, corrections)
        return group_values

    def compute_sums(self, group_gains: np.ndarray) -> np.ndarray:
        """Return, for each label, the sums over its users of 1, n, g, n n, n g and g g.

        n is the user's row count within the label, and g is their total gain, which is the
        difference between two results of `sum_by_group`.
        """
        sums = self._shared_sums.copy()
        _add_gains(sums, group_gains, self._group_labels, self._group_sizes)
        return sums


@kernel
def _add_by_group(
    totals: np.ndarray, row_groups: np.ndarray, rows: np.ndarray, values: np.ndarray
) -> None:
    """Adjacent rows often share a group, so both halves advance together, as independent chains."""
    half = len(rows) // 2
    for index in range(half):
        totals[row_groups[rows[index]]] += values[index]
        totals[row_groups[rows[np.uint64(half + index)]]] += values[np.uint64(half + index)]
    if len(rows) % 2:
        totals[row_groups[rows[-1]]] += values[-1]


@kernel
def _add_gains(
    sums: np.ndarray, group_gains: np.ndarray, group_labels: np.ndarray, group_sizes: np.ndarray
) -> None:
    for group in range(len(group_labels)):
        gain, label = group_gains[group], group_labels[group]
        sums[label, 2] += gain
        sums[label, 4] += group_sizes[group] * gain
        sums[label, 5] += gain * gain


def estimate_slice_uplift(sums: np.ndarray, *bounds: BiasBound) -> UpliftEstimate:
    """Return the mean gain of one label, from its row of `SliceAccumulator.compute_sums`."""
    user_count, row_count, gain, row_squares, cross_product, gain_squares = sums
    products = np.array([[row_squares, cross_product], [cross_product, gain_squares]])
    clustered = ClusteredSums((ROWS, _GAIN), np.array([row_count, gain]), products, int(user_count))
    mean_gain = clustered.compute_mean(_GAIN)
    return UpliftEstimate.from_linearized(mean_gain, clustered.user_count, *bounds)
