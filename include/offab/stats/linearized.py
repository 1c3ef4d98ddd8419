"""The delta method: arithmetic on estimates that propagates their user-clustered variance."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class LinearizedValue:
    """A smooth function of a `ClusteredSums`' totals: its value, and its gradient in those totals.

    A user's influence is the gradient times that user's sums, so the variance is
    `gradient @ products @ gradient`. Both operands of an operator must come from the same sums.
    """

    value: float
    gradient: np.ndarray  # (terms,)
    products: np.ndarray  # (terms, terms): `ClusteredSums.products`

    def compute_covariance(self, other: LinearizedValue) -> float:
        return float(self.gradient @ self.products @ other.gradient)

    @property
    def variance(self) -> float:
        return max(self.compute_covariance(self), 0.0)

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.variance)

    def _coerce(self, other: LinearizedValue | float) -> LinearizedValue:
        if isinstance(other, LinearizedValue):
            return other
        return LinearizedValue(other, np.zeros_like(self.gradient), self.products)

    def __add__(self, other: LinearizedValue | float) -> LinearizedValue:
        other = self._coerce(other)
        gradient = self.gradient + other.gradient
        return LinearizedValue(self.value + other.value, gradient, self.products)

    __radd__ = __add__

    def __neg__(self) -> LinearizedValue:
        return self * -1.0

    def __sub__(self, other: LinearizedValue | float) -> LinearizedValue:
        return self + -other

    def __rsub__(self, other: float) -> LinearizedValue:
        return -self + other

    def __mul__(self, other: LinearizedValue | float) -> LinearizedValue:
        other = self._coerce(other)
        gradient = self.gradient * other.value + other.gradient * self.value
        return LinearizedValue(self.value * other.value, gradient, self.products)

    def __truediv__(self, other: LinearizedValue | float) -> LinearizedValue:
        """Raises ZeroDivisionError if `other` is 0; callers treat the ratio as undefined."""
        other = self._coerce(other)
        ratio = self.value / other.value
        gradient = (self.gradient - other.gradient * ratio) / other.value
        return LinearizedValue(ratio, gradient, self.products)

    def exp(self) -> LinearizedValue:
        value = math.exp(self.value)
        return LinearizedValue(value, self.gradient * value, self.products)
