"""Sums by user of values that depend on the context and position, and not on the logged item."""

from typing import NamedTuple

import numpy as np

from offab.accumulation.row_weights import RowWeights
from offab.kernels import hashing
from offab.kernels.jit import kernel
from offab.propensity.block import Block


class SparseCounts(NamedTuple):
    """The total sample weight of each (group of rows, column), in compressed sparse row format."""

    offsets: np.ndarray  # delimits each group's entries
    columns: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_rows(
        cls, user_offsets: np.ndarray, groups: np.ndarray, columns: np.ndarray, weight: np.ndarray
    ) -> SparseCounts:
        """`groups`, `columns` and `weight` are by row. The rows of a group have one user."""
        codes = groups * (columns.max() + 1) + columns
        entry_indices, first_rows = hashing.factorize(codes, user_offsets)
        entry_groups = groups[first_rows]
        order = np.argsort(entry_groups, kind="stable")
        return cls(
            np.r_[0, np.bincount(entry_groups).cumsum()],
            columns[first_rows[order]].astype(np.uint32),
            np.bincount(entry_indices, weight)[order],
        )

    def sum_values(self, values: np.ndarray) -> np.ndarray:
        """Return each group's weighted sum of `values`, which are by column when flattened."""
        return _multiply_sparse(values.ravel(), *self)


class UserContextCounts:
    """The total sample weight of each (user, context, position), as a sparse matrix.

    Multiplying it by an array of values gives their sums by user without a pass over the rows.
    """

    def __init__(self, block: Block, user_indices: np.ndarray, sample_weight: np.ndarray) -> None:
        self.sample_weight = sample_weight  # by row
        self._user_indices = user_indices
        self.totals = block.sum_by_context_position(sample_weight)  # (contexts, positions)
        self._by_context_position, self._by_context = (
            SparseCounts.from_rows(block.rows.unit_offsets, user_indices, columns, sample_weight)
            for columns in (block.context_position_by_row, block.contexts.index_by_row)
        )

    def sum_context_position_values(self, values: np.ndarray) -> np.ndarray:
        """Return each user's weighted sum of `values`, whose shape is (contexts, positions)."""
        return self._by_context_position.sum_values(values)

    def sum_direct_values(self, policy: RowWeights) -> np.ndarray:
        """Return each user's weighted sum of the policy's dm."""
        sums, rows = self.sum_context_position_values(policy.direct_value), policy.nonzero_rows
        if policy.row_direct_value is not None:
            values = policy.row_direct_value * self.sample_weight[rows]
            sums += np.bincount(self._user_indices[rows], values, len(sums))
        return sums

    def sum_context_values(self, values: np.ndarray) -> np.ndarray:
        """Return each user's weighted sum of `values`, which are by context."""
        return self._by_context.sum_values(values)


@kernel
def _multiply_sparse(
    values: np.ndarray, offsets: np.ndarray, columns: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    result = np.empty(len(offsets) - 1)
    for group in range(len(result)):
        total = 0.0
        for entry in range(np.uint64(offsets[group]), np.uint64(offsets[group + 1])):
            total += weights[entry] * values[columns[entry]]
        result[group] = total
    return result
