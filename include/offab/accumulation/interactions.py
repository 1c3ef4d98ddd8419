"""Measures how an item's response depends on the other items of its slate.

The gate's weight on a row, w, corrects for that row's item alone. Correcting for the other rows of
its request too would multiply it by their weights, which to first order adds

    w (r - q) sum over the other rows of (w' - 1).

This term has a mean of 0 if responses don't depend on the other items. It is the cross term of the
pseudoinverse estimator for slates (Swaminathan et al., 2017).

Over a request, with sample weights n, it sums to

    sum(n w (r - q)) (sum(n w) - sum(n)) - sum(n w (r - q) n (w - 1)),

so gains.py computes it in its own pass over the rows.
"""

from typing import NamedTuple

import numpy as np

from offab.metrics.columns import MetricColumns


class InteractionInputs(NamedTuple):
    """What the cross term needs, for one response on one block."""

    residuals: np.ndarray  # by row: n (r - q), without the factor of repeats
    row_requests: np.ndarray  # by row: its request's index among those of its user, as uint32
    request_offsets: np.ndarray  # delimits each user's requests
    request_weights: np.ndarray  # by request: sum(n)

    @classmethod
    def from_columns(
        cls, columns: MetricColumns, sample_weight: np.ndarray, residual: np.ndarray
    ) -> InteractionInputs:
        requests = columns.request  # numbered in the order of their first rows
        request_weights = np.bincount(requests, sample_weight)
        offsets = np.r_[requests[columns.rows.unit_offsets[:-1]], len(request_weights)]
        row_requests = (requests - offsets[columns.user]).astype(np.uint32)
        return cls(sample_weight * residual, row_requests, offsets, request_weights)
