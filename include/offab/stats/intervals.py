"""Confidence intervals, p-values and probabilities that allow for both noise and bias."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from offab.results import Uplift
from offab.stats.constants import DIAGNOSTIC_ALPHA
from offab.stats.linearized import LinearizedValue

Z_95 = float(special.ndtri(0.975))  # the half-width of a 95% normal interval, in standard errors


@dataclass(frozen=True)
class BiasBound:
    """The range of (true value - estimate) that one assumption allows. It always contains 0."""

    name: str
    low: float
    high: float
    is_worst_case: bool = False  # if False, the range is a 95% interval

    @classmethod
    def from_standard_deviation(cls, name: str, deviation: float) -> BiasBound:
        return cls(name, -Z_95 * deviation, Z_95 * deviation)

    @classmethod
    def from_endpoints(cls, name: str, *endpoints: float, is_worst_case: bool = False) -> BiasBound:
        """Return the smallest bound that contains 0 and `endpoints`."""
        return cls(name, min(0, *endpoints), max(0, *endpoints), is_worst_case)

    def scale(self, factor: float) -> BiasBound:
        low, high = sorted((self.low * factor, self.high * factor))
        return replace(self, low=low, high=high)


@dataclass(frozen=True)
class UpliftEstimate:
    """An estimate with a 95% Student's t interval, from `low` to `high`.

    Worst-case bounds shift the interval's ends. Other bounds add to the standard error in
    quadrature.
    """

    value: float
    standard_error: float
    degrees_of_freedom: float  # below 1 there is no interval
    bounds: tuple[BiasBound, ...] = ()

    @classmethod
    def from_linearized(
        cls, estimate: LinearizedValue, user_count: float, *bounds: BiasBound
    ) -> UpliftEstimate:
        return cls(estimate.value, estimate.standard_error, user_count - 1, bounds)

    def scale(self, factor: float) -> UpliftEstimate:
        bounds = tuple(bound.scale(factor) for bound in self.bounds)
        standard_error = self.standard_error * abs(factor)
        return UpliftEstimate(self.value * factor, standard_error, self.degrees_of_freedom, bounds)

    def without_bound(self, name: str) -> UpliftEstimate:
        return replace(self, bounds=tuple(bound for bound in self.bounds if bound.name != name))

    @property
    def has_interval(self) -> bool:
        return self.degrees_of_freedom >= 1 and math.isfinite(self.standard_error)

    @property
    def _lower_error(self) -> float:
        """The standard error combined with the lower sides of the probabilistic bounds."""
        deviations = (bound.low / Z_95 for bound in self.bounds if not bound.is_worst_case)
        return math.hypot(self.standard_error, *deviations)

    @property
    def worst_case(self) -> float:
        """The value with every worst-case bound at its lower end."""
        return self.value + sum(bound.low for bound in self.bounds if bound.is_worst_case)

    @property
    def low(self) -> float:
        if not self.has_interval:
            return -math.inf
        critical_value = float(special.stdtrit(self.degrees_of_freedom, 0.975))
        return self.worst_case - critical_value * self._lower_error

    @property
    def high(self) -> float:
        return -self.scale(-1).low

    @property
    def total_error(self) -> float:
        """The standard deviation of a normal distribution whose 95% interval is as wide."""
        return (self.high - self.low) / (2 * Z_95)

    def compute_p_value(self, threshold: float = 0) -> float:
        """Return the two-sided p-value for exceeding `threshold`; 1 if `worst_case` doesn't."""
        excess, error = self.worst_case - threshold, self._lower_error
        if excess <= 0 or not self.has_interval:
            return 1.0
        return 2 * float(special.stdtr(self.degrees_of_freedom, -excess / error)) if error else 0.0

    def is_significant(self, tolerance: float = 0, alpha: float = DIAGNOSTIC_ALPHA) -> bool:
        """Return whether the absolute value exceeds `tolerance`, at significance level `alpha`."""
        return self.scale(math.copysign(1, self.value)).compute_p_value(tolerance) < alpha

    def compute_probability_above(self, threshold: float) -> float:
        """Return P(true value > `threshold`), with each side of the interval taken as normal."""
        half_width = self.value - self.low if self.value > threshold else self.high - self.value
        if not half_width:
            return float(self.value > threshold)
        return float(special.ndtr(Z_95 * (self.value - threshold) / half_width))

    def as_uplift(self) -> Uplift:
        """Return the result record, without the fields that aren't finite."""
        if not math.isfinite(self.value):
            return Uplift()
        if not self.has_interval:
            return Uplift(uplift=self.value)
        return Uplift(uplift=self.value, uplift_low=self.low, uplift_high=self.high)


def compute_difference_margins(
    uplifts: Sequence[UpliftEstimate], correlations: np.ndarray
) -> np.ndarray:
    """Return the half-width of the 95% interval of each pair's difference, with shape (n, n).

    `correlations` applies to bias as well as noise: candidates whose per-user gains are correlated
    show the same items, so they share the reward model's errors.
    """
    errors = np.array([uplift.total_error for uplift in uplifts])
    variances = np.add.outer(errors**2, errors**2) - 2 * correlations * np.outer(errors, errors)
    return Z_95 * np.sqrt(variances.clip(0))
