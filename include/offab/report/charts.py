"""Charts as inline SVG.

Coordinates are percentages, so a chart fits any width while its text keeps its font size. A
`css_class` sets a mark's colour: accent, muted, good, warn, bad, or a verdict.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Self

from markupsafe import Markup, escape

from offab.report.axes import Axis, TickFormatter
from offab.report.numbers import format_number, is_finite

# An interval wider than this multiple of the median width is clipped, and doesn't set the axis.
_MAX_WIDTH_RATIO = 6
_MAX_ROWS_WITH_ONE_AXIS = 15  # a longer forest plot repeats its axis at the top


class Plot:
    """A two-dimensional chart, which a template renders through `__html__`.

    The `add_*` methods take data values, not coordinates, and return the plot for chaining.
    """

    def __init__(self, x: Axis, y: Axis, description: str, height: int = 170) -> None:
        self.x, self.y, self.description, self.height = x, y, description, height
        self._marks: list[str] = []

    def add_point(
        self, x: float, y: float, css_class: str = "accent", tooltip: str = "", label: str = ""
    ) -> Self:
        """Add a dot, which is hollow if `y` is outside the y axis."""
        left, top = self._to_coordinates(x, y)
        dot_class = css_class if self.y.contains(y) else f"{css_class} off"
        self._marks.append(_render_dot(left, top, dot_class, tooltip))
        if label:
            alignment = 'class="end" dx="-7"' if left > 80 else 'dx="7"'
            self._marks.append(
                f'<text x="{left}%" y="{top}%" dy="-6" {alignment}>{escape(label)}</text>'
            )
        return self

    def add_segment(
        self, start: tuple[float, float], end: tuple[float, float], css_class: str = "accent"
    ) -> Self:
        """Add an error bar or, with `css_class="rule"`, a reference line."""
        self._marks.append(
            _render_line(*self._to_coordinates(*start), *self._to_coordinates(*end), css_class)
        )
        return self

    def add_horizontal_rule(self, y: float) -> Self:
        return self.add_segment((self.x.low, y), (self.x.high, y), "rule")

    def add_line(self, points: Iterable[tuple[float, float]], css_class: str = "accent") -> Self:
        return self._add_shape("polyline", points, css_class)

    def add_band(
        self, spans: Sequence[tuple[float, float, float]], css_class: str = "accent"
    ) -> Self:
        """Shade the area between low and high along `spans`, each of which is (x, low, high)."""
        outline = [(x, low) for x, low, _ in spans] + [(x, high) for x, _, high in spans[::-1]]
        return self._add_shape("polygon", outline, css_class)

    def add_bar(self, x: float, y: float, css_class: str = "accent", tooltip: str = "") -> Self:
        """Add a vertical bar on a categorical axis, at least 1% high so that it is visible."""
        left, top = self._to_coordinates(x - 0.42, y)
        right = self.x.to_coordinate(x + 0.42)
        top = min(top, 99)
        box = f'x="{left}%" y="{top}%" width="{right - left:.2f}%" height="{100 - top:.2f}%"'
        self._marks.append(
            f'<rect class="{escape(css_class)}" {box}>{_render_tooltip(tooltip)}</rect>'
        )
        return self

    def _to_coordinates(self, x: float, y: float) -> tuple[float, float]:
        """Return SVG coordinates, whose origin is the top left corner."""
        return self.x.to_coordinate(x), round(100 - self.y.to_coordinate(y), 2)

    def _add_shape(self, tag: str, points: Iterable[tuple[float, float]], css_class: str) -> Self:
        # <polyline> and <polygon> don't accept percentages, so each has a nested 100 x 100 viewBox.
        coordinates = " ".join("{},{}".format(*self._to_coordinates(x, y)) for x, y in points)
        self._marks.append(
            '<svg viewBox="0 0 100 100" preserveAspectRatio="none">'
            f'<{tag} class="{escape(css_class)}" points="{coordinates}"/></svg>'
        )
        return self

    def __html__(self) -> str:
        y_ticks = [(self._to_coordinates(self.x.low, y)[1], label) for y, label in self.y.ticks]
        grid = "".join(
            f"{_render_line(0, top, 100, top, 'grid')}"
            f'<text class="end" x="-6" y="{top}%" dy="4">{escape(label)}</text>'
            for top, label in y_ticks
        )
        return (
            f'<div class="plot"><p class="y-title">{escape(self.y.title)}</p>'
            f'<svg height="{self.height}" role="img" aria-label="{escape(self.description)}">'
            f"{grid}{''.join(self._marks)}</svg>{_render_tick_labels(self.x)}"
            f'<p class="x-title">{escape(self.x.title)}</p></div>'
        )


@dataclass(frozen=True)
class Interval:
    """A point estimate with its confidence interval: one row of a forest plot."""

    label: str
    value: float | None
    low: float | None = None
    high: float | None = None
    css_class: str = "accent"
    note: str = ""  # printed to the right of the row
    tooltip: str = ""
    anchor: str = ""  # the id of the element that the label links to


def select_axis_values(intervals: Iterable[Interval]) -> list[float | None]:
    """Return the values that an axis must contain, without outliers that would compress it."""
    rows = [
        (row, row.high - row.low if is_finite(row.low) and is_finite(row.high) else 0)
        for row in intervals
    ]
    max_width = _MAX_WIDTH_RATIO * median_low([width for _, width in rows if width > 0] or [0])
    values = [
        value
        for row, width in rows
        if width <= max_width
        for value in (row.value, row.low, row.high)
    ]
    max_magnitude = 2 * max((abs(value) for value in values if is_finite(value)), default=0)
    return values + [
        row.value for row, _ in rows if is_finite(row.value) and abs(row.value) <= max_magnitude
    ]


def render_forest_plot(
    intervals: Sequence[Interval],
    format_tick: TickFormatter = format_number,
    title: str = "",
    limit: float | None = None,
    max_ticks: int = 5,
) -> Markup:
    """Return one row for each interval, with a solid line at 0 and a dashed line at `limit`."""
    axis = Axis.from_values(
        [0, limit, *select_axis_values(intervals)], format_tick=format_tick, max_ticks=max_ticks
    )
    rules = _render_vertical_rule(axis, 0, "rule")
    if is_finite(limit):
        rules += _render_vertical_rule(axis, limit, "limit")
    tick_row = f"<div><span></span>{_render_tick_labels(axis)}</div>"
    rows = "".join(_render_forest_row(interval, axis, rules) for interval in intervals)
    caption = f'<div><span></span><p class="x-title">{escape(title)}</p></div>' if title else ""
    header = tick_row if len(intervals) > _MAX_ROWS_WITH_ONE_AXIS else ""
    return Markup(f'<div class="forest">{header}{rows}{tick_row}{caption}</div>')


def _render_forest_row(row: Interval, axis: Axis, rules: str) -> str:
    marks = rules
    if is_finite(row.low) and is_finite(row.high):
        left, right = axis.to_coordinate(row.low), axis.to_coordinate(row.high)
        marks += _render_line(left, 50, right, 50, row.css_class)
    values = [value for value in (row.low, row.value, row.high) if is_finite(value)]
    if values and min(values) < axis.low:
        marks += '<text class="end" x="-2" y="50%" dy="4">&#8249;</text>'
    if values and max(values) > axis.high:
        marks += '<text x="100%" dx="2" y="50%" dy="4">&#8250;</text>'
    if is_finite(row.value) and axis.contains(row.value):
        marks += _render_dot(axis.to_coordinate(row.value), 50, row.css_class)
    label = escape(row.label)
    if row.anchor:
        label = Markup('<a href="#{}">{}</a>').format(row.anchor, label)
    return (
        f'<div title="{escape(row.tooltip or row.label)}"><span>{label}</span>'
        f'<svg aria-hidden="true">{marks}</svg>'
        f'<span class="{escape(row.css_class)}">{escape(row.note)}</span></div>'
    )


def _render_tick_labels(axis: Axis) -> str:
    labels = (
        f'<text x="{axis.to_coordinate(value)}%" y="14">{escape(label)}</text>'
        for value, label in axis.ticks
    )
    return f'<svg class="ruler">{"".join(labels)}</svg>'


def _render_vertical_rule(axis: Axis, value: float, css_class: str) -> str:
    left = axis.to_coordinate(value)
    return _render_line(left, 0, left, 100, css_class)


def _render_line(x1: float, y1: float, x2: float, y2: float, css_class: str) -> str:
    return f'<line class="{escape(css_class)}" x1="{x1}%" y1="{y1}%" x2="{x2}%" y2="{y2}%"/>'


def _render_dot(x: float, y: float, css_class: str, tooltip: str = "") -> str:
    return (
        f'<circle class="{escape(css_class)}" cx="{x}%" cy="{y}%" r="3.5">'
        f"{_render_tooltip(tooltip)}</circle>"
    )


def _render_tooltip(text: str) -> str:
    return f"<title>{escape(text)}</title>" if text else ""
