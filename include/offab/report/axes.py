"""A chart's axis: maps data values to coordinates, and chooses round tick values."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from offab.report.numbers import format_number, is_finite

TickFormatter = Callable[[float], str]


@dataclass(frozen=True)
class Axis:
    """A linear axis from `low` to `high`. Each tick is a (value, label) pair."""

    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    title: str = ""

    @classmethod
    def from_values(
        cls,
        values: Iterable[float | None],
        title: str = "",
        format_tick: TickFormatter = format_number,
        max_ticks: int = 5,
    ) -> Axis:
        """Return an axis that contains every finite value, with a margin of 5% at each end."""
        finite_values = [value for value in values if is_finite(value)] or [0]
        low, high = max(min(finite_values), -1e300), min(max(finite_values), 1e300)
        is_constant = high - low <= max(1e-9 * abs(high), 1e-300)
        margin = max(0.05 * abs(high), 0.01) if is_constant else 0.05 * (high - low)
        low, high = low - margin, high + margin
        unit = 10.0 ** math.floor(math.log10((high - low) / max_ticks))
        for step in (unit * factor for factor in (1, 2, 5, 10, 20)):
            multiples = range(math.ceil(low / step), math.floor(high / step) + 1)
            if len(multiples) <= max_ticks:
                break
        return cls(low, high, [(n * step, format_tick(n * step)) for n in multiples], title)

    @classmethod
    def from_labels(cls, labels: Sequence[str], title: str = "", max_ticks: int = 8) -> Axis:
        """Return a categorical axis with `labels[i]` at value i. The last label has a tick."""
        stride = max(1, math.ceil(len(labels) / max_ticks))
        return cls(-0.5, max(len(labels), 1) - 0.5, list(enumerate(labels))[::-stride], title)

    def contains(self, value: float) -> bool:
        return self.low <= value <= self.high

    def to_coordinate(self, value: float) -> float:
        """Return `value` as a percentage of the axis length, clipped to [0, 100]."""
        clipped = min(max(value, self.low), self.high)
        return round(100 * (clipped - self.low) / (self.high - self.low), 2)
