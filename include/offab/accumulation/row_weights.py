"""A policy's importance weights on a block, stored only for the rows where they may be non-zero."""

from dataclasses import dataclass, replace

import numpy as np

from offab.propensity.fallback import BaselineFallback


@dataclass(frozen=True, eq=False)
class RowWeights:
    """One policy's inputs to the paired estimator.

    The arrays have an element for each of `nonzero_rows`, unless noted, and are 0 on other rows.
    """

    nonzero_rows: np.ndarray  # ascending, as uint32
    weight: np.ndarray  # the gate's importance weight, w
    contrast: np.ndarray  # the per-position weight, minus its mean over the item's positions
    direct_value: np.ndarray  # dm, the policy's predicted reward, with shape (contexts, positions)
    # (caps, contexts): the part of dm that the capped weights cover. None stands for all of it.
    covered_value: np.ndarray | None = None
    # Added to dm, where the policy is known on the logged rows only: w times the row's prediction.
    row_direct_value: np.ndarray | None = None

    @classmethod
    def from_dense(cls, weight: np.ndarray, direct_value: np.ndarray) -> RowWeights:
        """`weight` has an element for every row of the block."""
        rows = find_nonzero_rows(weight)
        return cls(rows, weight[rows], np.zeros(len(rows)), direct_value)

    def with_dense_weights(self, weight: np.ndarray) -> RowWeights:
        """Replace the weights by `weight`, which has an element for every row of the block."""
        contrast = expand_rows(self.nonzero_rows, self.contrast, len(weight))
        rows = find_nonzero_rows(weight, contrast)
        return replace(self, nonzero_rows=rows, weight=weight[rows], contrast=contrast[rows])

    def apply_fallback(
        self, fallback: BaselineFallback, baseline: RowWeights, row_contexts: np.ndarray
    ) -> RowWeights:
        """Return the weights with those of `baseline` in the fallback contexts."""
        if not fallback.is_used:
            return self
        columns = fallback.apply(
            self._expand_columns(len(row_contexts)),
            baseline._expand_columns(len(row_contexts)),
            row_contexts,
            axis=1,
        )
        rows, covered_value = find_nonzero_rows(*columns), None
        weight, contrast, row_direct_value = columns.take(rows, axis=1)
        if self.covered_value is not None and baseline.covered_value is not None:
            covered_value = fallback.apply(self.covered_value, baseline.covered_value, axis=1)
        direct_value = fallback.apply(self.direct_value, baseline.direct_value)
        return RowWeights(rows, weight, contrast, direct_value, covered_value, row_direct_value)

    def _expand_columns(self, row_count: int) -> np.ndarray:
        """Return `weight`, `contrast` and `row_direct_value`, with shape (3, row_count)."""
        columns = self.weight, self.contrast, self.row_direct_value
        expanded = np.zeros((len(columns), row_count))
        for out, values in zip(expanded, columns, strict=True):
            out[self.nonzero_rows] = 0 if values is None else values
        return expanded


def find_nonzero_rows(*columns: np.ndarray) -> np.ndarray:
    """Return, as uint32, the indices at which any of `columns` isn't 0."""
    return np.flatnonzero(np.any([column != 0 for column in columns], axis=0)).astype(np.uint32)


def expand_rows(rows: np.ndarray, values: np.ndarray, row_count: int) -> np.ndarray:
    """Return `values` at the ascending indices `rows`, and 0 elsewhere. It may not be a copy."""
    if len(rows) == row_count:
        return values
    expanded = np.zeros(row_count)
    expanded[rows] = values
    return expanded


def find_user_offsets(rows: np.ndarray, user_offsets: np.ndarray) -> np.ndarray:
    """Return the offsets that delimit each user's part of the ascending indices `rows`."""
    if len(rows) == user_offsets[-1]:
        return user_offsets
    return rows.searchsorted(user_offsets.astype(rows.dtype))
