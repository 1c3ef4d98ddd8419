"""The study's charts."""

import math
from collections.abc import Iterator

from offab.report.axes import Axis
from offab.report.charts import Plot
from offab.report.numbers import format_number
from offab.sessions.front import Front, ObjectiveVector, Point, get_objective_vector
from offab.study import messages
from offab.study.results import Design, Pair, StudyResult

AxisNames = tuple[str, str]
XY = tuple[float, float]

CSS_CLASSES = {
    **{"predicts": "good", "inverse": "warn", "unproven": "muted"},
    **{"supported": "good", "contradicted": "bad"},
}
_MAX_LABELS, _MAX_POINTS, _MAX_PLOTS = 12, 200, 24


def plot_front(design: Design, y_metric: str) -> Plot:
    """Return the front's first axis against `y_metric`. With two axes, shade the hypervolume."""
    front = design.front
    axes = (front.axes[0], y_metric)
    popularity_point = get_objective_vector(front.popularity, axes)
    reference = (front.reference[0], front.reference[front.axes.index(y_metric)])
    vectors = [get_objective_vector(point.metrics, axes) for point in front.points]
    plot = _create_plot(front, axes, [reference, popularity_point, *vectors])
    if len(front.axes) == 2:
        plot.add_band(_compute_hypervolume_spans(front))
    plot.add_point(popularity_point[0], popularity_point[1], "warn", label="most popular items")
    group_points = list(design.groups.values())
    for point in sorted(front.points, key=lambda point: (point in group_points, point.dominated)):
        _add_front_point(plot, point, axes, "accent" if point in group_points else "muted")
    return plot


def plot_groups(design: Design, y_metric: str) -> Plot:
    """Return the points of the front that the groups test, with their confidence intervals."""
    axes = (design.front.axes[0], y_metric)
    bars = [bar for point in design.groups.values() for bar in _iter_error_bars(point, axes)]
    vectors = [get_objective_vector(point.metrics, axes) for point in design.groups.values()]
    plot = _create_plot(design.front, axes, [*vectors, *(end for bar in bars for end in bar)])
    for bar in bars:
        plot.add_segment(*bar, "accent faint")
    for name, point in design.groups.items():
        _add_front_point(plot, point, axes, "accent", name if len(vectors) <= _MAX_LABELS else "")
    return plot


def _create_plot(front: Front, axes: AxisNames, vectors: list[ObjectiveVector]) -> Plot:
    x_axis, y_axis = (
        Axis.from_values(values, f"{axis}@{front.k}")
        for axis, values in zip(axes, zip(*vectors, strict=True), strict=True)
    )
    return Plot(x_axis, y_axis, f"The front of {axes[0]} and {axes[1]}", height=260)


def _add_front_point(
    plot: Plot, point: Point, axes: AxisNames, css_class: str, label: str = ""
) -> None:
    x, y = get_objective_vector(point.metrics, axes)
    preference = messages.format_preference(point.preference)
    tooltip = f"{label} {preference}: {format_number(x)}, {format_number(y)}".strip()
    plot.add_point(x, y, "bad off" if point.dominated else css_class, tooltip=tooltip, label=label)


def _iter_error_bars(point: Point, axes: AxisNames) -> Iterator[tuple[XY, XY]]:
    (x, y), (x_estimate, y_estimate) = (
        get_objective_vector(point.metrics, axes),
        (point.metrics[axis] for axis in axes),
    )
    if x_estimate.low is not None and x_estimate.high is not None:
        yield (x_estimate.low, y), (x_estimate.high, y)
    if y_estimate.low is not None and y_estimate.high is not None:
        yield (x, y_estimate.low), (x, y_estimate.high)


def _compute_hypervolume_spans(front: Front) -> list[tuple[float, float, float]]:
    left, bottom = front.reference
    spans = []
    for x, y in sorted(
        get_objective_vector(point.metrics, front.axes)
        for point in front.points
        if not point.dominated
    ):
        spans += [(left, bottom, y), (x, bottom, y)]
        left = x
    return spans


def select_pairs_to_plot(result: StudyResult) -> list[Pair]:
    """Return up to _MAX_PLOTS pairs: those with a hypothesis first, then those with a verdict."""
    pairs = result.pairs
    if len(pairs) > _MAX_PLOTS:
        pairs = sorted(pairs, key=lambda pair: pair.verdict == "unproven")
    return sorted(pairs, key=lambda pair: (not pair.hypothesis, messages.format_hypothesis(pair)))[
        :_MAX_PLOTS
    ]


def plot_pair(result: StudyResult, pair: Pair) -> Plot:
    """Return each group's KPI against its offline metric, with the fitted regression curve."""
    groups = result.groups[:: math.ceil(len(result.groups) / _MAX_POINTS)]
    x_values = [group.metrics[pair.metric] for group in groups]
    y_values = [group.kpis[pair.kpi] for group in groups]
    curve = _compute_fitted_curve(pair, min(x_values), max(x_values))
    plot = Plot(
        Axis.from_values(x_values, pair.metric, max_ticks=4),
        Axis.from_values([*y_values, *(y for _, y in curve)], pair.kpi, max_ticks=4),
        f"{pair.kpi} against {pair.metric}",
    ).add_line(curve, CSS_CLASSES[pair.verdict])
    for group, x, y in zip(groups, x_values, y_values, strict=True):
        is_extreme = x in (min(x_values), max(x_values)) and x_values.count(x) == 1
        label = group.name if is_extreme and len(group.name) <= 12 else ""
        plot.add_point(
            x, y, tooltip=f"{group.name}: {format_number(x)}, {format_number(y)}", label=label
        )
    return plot


def _compute_fitted_curve(pair: Pair, low: float, high: float) -> list[XY]:
    if pair.intercept is None or pair.slope is None:
        return []
    x_values = [low + (high - low) * step / 20 for step in range(21)]
    odds = [math.exp(min(pair.intercept + pair.slope * x, 700)) for x in x_values]
    y_values = odds if pair.model == "poisson" else [value / (1 + value) for value in odds]
    return list(zip(x_values, y_values, strict=True))
