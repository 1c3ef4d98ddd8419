"""Sums over rows, clustered by user. Every estimator is a function of a few such sums."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from offab.kernels.jit import kernel
from offab.stats.linearized import LinearizedValue
from offab.stats.mergeable import KEEP_FIRST, Mergeable

_ONE, _CAPPED, _ZEROED, _SHRUNK = range(4)


class WeightTransform(NamedTuple):
    """A function of the importance weight w. Create one with a `make_*_weight` function."""

    kind: int
    cap: float


def make_capped_weight(cap: float) -> WeightTransform:
    """Return the transform min(w, cap)."""
    return WeightTransform(_CAPPED, cap)


def make_zeroed_weight(cap: float) -> WeightTransform:
    """Return the transform that is w up to `cap`, and 0 above it."""
    return WeightTransform(_ZEROED, cap)


def make_shrunk_weight(cap: float) -> WeightTransform:
    """Return the transform w L / (w**2 + L), with L = (2 cap)**2 so that its maximum is `cap`."""
    return WeightTransform(_SHRUNK, cap)


UNWEIGHTED = WeightTransform(_ONE, math.inf)
RAW_WEIGHT = make_capped_weight(math.inf)


class Term(NamedTuple):
    """Identifies one sum over rows: a column times a transform of the importance weight."""

    column: str
    weight: WeightTransform = UNWEIGHTED
    response: str = ""  # the response that the column belongs to, where sums span several

    def with_response(self, response: str) -> Term:
        return Term(self.column, self.weight, response)


ROWS = Term("1")


@dataclass(frozen=True)
class ClusteredSums(Mergeable):
    """Sufficient statistics for the means of some terms and their user-clustered covariance.

    `+` is valid only for disjoint sets of users.
    """

    terms: tuple[Term, ...] = field(metadata=KEEP_FIRST)  # the first is ROWS
    totals: np.ndarray  # (terms,)
    products: np.ndarray  # (terms, terms): outer products of each user's sums, summed over users
    user_count: int

    @classmethod
    def from_user_sums(cls, terms: Sequence[Term], by_user: np.ndarray) -> ClusteredSums:
        """`by_user` has shape (terms, users). The first term must be ROWS."""
        user_count = int(np.count_nonzero(by_user[0]))
        return cls(tuple(terms), by_user.sum(axis=1), by_user @ by_user.T, user_count)

    @property
    def row_count(self) -> float:
        """The total sample weight, which is the number of rows unless the log is sampled."""
        return float(self.totals[0])

    @property
    def effective_user_count(self) -> float:
        """Kish's effective sample size of the users, weighted by their rows."""
        return self.compute_effective_user_count(ROWS)

    def compute_effective_user_count(self, term: Term) -> float:
        """Return Kish's effective sample size of the users, weighted by their sums of `term`."""
        index = self.terms.index(term)
        return float(self.totals[index]) ** 2 / (float(self.products[index, index]) or 1)

    def has_terms(self, terms: Sequence[Term]) -> bool:
        return set(terms) <= set(self.terms)

    def compute_mean(self, term: Term) -> LinearizedValue:
        """Return the term's total divided by `row_count`."""
        index, row_count = self.terms.index(term), self.row_count
        value = float(self.totals[index]) / row_count
        gradient = np.zeros(len(self.terms))
        gradient[index] += 1 / row_count
        gradient[0] -= value / row_count
        bessel_correction = math.sqrt(1 + 1 / max(self.user_count - 1, 1))
        return LinearizedValue(value, gradient * bessel_correction, self.products)


def sum_terms_by_user(
    terms: Sequence[Term],
    weights: np.ndarray,
    columns: Mapping[str, np.ndarray],
    offsets: np.ndarray,
) -> np.ndarray:
    """Return each term's sum for each user, with shape (terms, users).

    Args:
        terms: Each names one of `columns`.
        weights: The importance weight of each row.
        columns: One value for each row, by column name.
        offsets: User u's rows run from offsets[u] to offsets[u + 1].
    """
    by_user = np.empty((len(terms), len(offsets) - 1))
    for (column, transform, _), out in zip(terms, by_user, strict=True):
        _sum_by_user(weights, columns[column], transform.kind, transform.cap, offsets, out)
    return by_user


@kernel
def _sum_by_user(
    w: np.ndarray, column: np.ndarray, kind: int, cap: float, offsets: np.ndarray, out: np.ndarray
) -> None:
    for user in range(len(out)):
        total = 0.0
        # Unsigned indices need no wraparound check, so the loops vectorize.
        rows = range(np.uint64(offsets[user]), np.uint64(offsets[user + 1]))
        if kind == _ONE:
            for row in rows:
                total += column[row]
        elif kind == _CAPPED:
            for row in rows:
                total += column[row] * (w[row] if w[row] < cap else cap)
        elif kind == _ZEROED:
            for row in rows:
                total += column[row] * (w[row] if w[row] <= cap else 0.0)
        else:
            for row in rows:
                total += column[row] * w[row] * (4 * cap * cap) / (w[row] * w[row] + 4 * cap * cap)
        out[user] = total
