"""Number formatting. None, NaN and infinity are shown as a dash, never as 0."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    from offab.results import Uplift

UNKNOWN = "\N{EN DASH}"


def is_finite(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)


def format_number(value: float | None, sign: str = "") -> str:
    """Return three significant digits, or all the integer digits if there are more.

    `sign` is the sign option of a format specification: "+" marks positive values.
    """
    if not is_finite(value):
        return UNKNOWN
    if value == 0:
        return "0"
    if not 1e-6 <= abs(value) < 1e12:
        return f"{value:{sign}.3g}"
    decimals = max(0, 2 - math.floor(math.log10(abs(value))))
    text = f"{value:{sign},.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def format_percent(share: float | None, sign: str = "") -> str:
    """Return `share` as a percentage with one decimal, or more if it would round to 0."""
    if not is_finite(share):
        return UNKNOWN
    if share == 0:
        return "0%"
    if not 1e-6 <= abs(share) < 10:
        return f"{format_number(100 * share, sign)}%"
    return f"{share:{sign}.{max(1, -math.floor(math.log10(100 * abs(share))))}%}"


def format_probability(probability: float | None) -> str:
    """Return a whole percentage, with ">99%" and "<1%" at the extremes."""
    if not is_finite(probability):
        return UNKNOWN
    return ">99%" if probability > 0.99 else "<1%" if probability < 0.01 else f"{probability:.0%}"


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or plural, such as "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass(frozen=True)
class UpliftScale:
    """Formats uplifts relative to `baseline`, or as absolute values if it is 0 or unknown."""

    baseline: float | None

    @property
    def is_relative(self) -> bool:
        return is_finite(self.baseline) and self.baseline != 0

    def scale_uplift(self, uplift: float | None) -> float | None:
        """Return an absolute `uplift` on this scale, or None if it isn't finite."""
        if not is_finite(uplift):
            return None
        return uplift / abs(self.baseline) if self.is_relative and self.baseline else uplift

    def format_tick(self, scaled_uplift: float) -> str:
        """Return the label of a value that `scale_uplift` has already converted."""
        return (
            f"{format_number(100 * scaled_uplift, '+')}%"
            if self.is_relative
            else format_number(scaled_uplift, "+")
        )

    def format_uplift(self, uplift: float | None, sign: str = "+") -> str:
        return (format_percent if self.is_relative else format_number)(
            self.scale_uplift(uplift), sign
        )

    def format_interval(self, estimate: Uplift) -> str:
        if not (is_finite(estimate.uplift_low) and is_finite(estimate.uplift_high)):
            return UNKNOWN
        low, high = map(self.format_uplift, (estimate.uplift_low, estimate.uplift_high))
        return f"{low} to {high}"

    def format_estimate(self, estimate: Uplift) -> str:
        """Return the uplift and its interval: "+2.0% (95% interval +1.0% to +3.0%)"."""
        if not is_finite(estimate.uplift):
            return "no estimate"
        interval = self.format_interval(estimate)
        bounds = "no valid interval" if interval == UNKNOWN else f"95% interval {interval}"
        return f"{self.format_uplift(estimate.uplift)} ({bounds})"
