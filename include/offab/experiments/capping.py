"""A cap on each user's influence, so that a crawler can't decide a test. It ignores the arm."""

from dataclasses import dataclass

import numpy as np

from offab.stats.mergeable import Mergeable

# A user's total is capped at CAP_MULTIPLE times the 99th percentile of the nonzero totals.
CAP_MULTIPLE = 3
_TAIL_SHARE = 0.01
_MIN_TAIL_USERS = 5  # above that percentile, so that a few crawlers can't set it in a small test
_MIN_USERS = 30  # with a nonzero total; fewer are never capped

_BINS_PER_OCTAVE, _MAX_EXPONENT = 4, 64
_UPPER_EDGES = 2.0 ** np.arange(-_MAX_EXPONENT, _MAX_EXPONENT, 1 / _BINS_PER_OCTAVE)


@dataclass(frozen=True)
class TotalsHistogram(Mergeable):
    """Logarithmic histograms of users' numerators and denominators. `+` merges disjoint users."""

    counts: np.ndarray  # (2, bins): of the nonzero absolute values

    @classmethod
    def from_totals(cls, totals: np.ndarray) -> TotalsHistogram:
        """`totals` has shape (2, users)."""
        bins = (_UPPER_EDGES[:-1].searchsorted(np.abs(part[part != 0])) for part in totals)
        return cls(np.array([np.bincount(part, minlength=len(_UPPER_EDGES)) for part in bins]))

    def compute_caps(self) -> np.ndarray:
        """Return the caps of the numerator and the denominator, which may be infinite."""
        user_counts = self.counts.sum(axis=1)
        tail_counts = np.maximum(_TAIL_SHARE * user_counts, _MIN_TAIL_USERS)
        is_percentile_reached = self.counts.cumsum(axis=1) >= (user_counts - tail_counts)[:, None]
        percentiles = _UPPER_EDGES[is_percentile_reached.argmax(axis=1)]
        return np.where(user_counts < _MIN_USERS, np.inf, CAP_MULTIPLE * percentiles)


def compute_cap_weights(totals: np.ndarray, caps: np.ndarray) -> np.ndarray:
    """Return the largest weight, up to 1, that keeps both of each user's `totals` within `caps`.

    `totals` has shape (2, users). Scaling both by one weight preserves the user's own rate.
    """
    return 1 / (np.abs(totals) / caps[:, None]).max(axis=0, initial=1)
