"""The pages' charts. Uplifts are drawn relative to the baseline's value."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from offab.queue import Entry, Evidence, VerdictRecord
from offab.queue.messages import get_offline_scale, get_online_scale
from offab.report.axes import Axis
from offab.report.charts import Plot
from offab.report.numbers import UpliftScale
from offab.results import Uplift

if TYPE_CHECKING:
    from offab.study.metric_scores import MetricScore


def build_axis(offline: Sequence[Evidence], tested: Sequence[Entry] = ()) -> Axis:
    """Return an axis that spans 0, the offline intervals, and the online ones of `tested`.

    Unreliable estimates are excluded, because an extreme one would compress the others.
    """
    estimates: list[tuple[Uplift, UpliftScale]] = [
        *((run, get_offline_scale(run)) for run in offline if run.verdict != "unreliable"),
        *((entry.online, get_online_scale(entry)) for entry in tested if entry.online),
    ]
    # Absolute uplifts with an unknown baseline can't share an axis with relative ones.
    estimates = [pair for pair in estimates if pair[1].is_relative] or estimates
    values = [value for estimate, scale in estimates for value in _scale_interval(estimate, scale)]
    format_tick = estimates[-1][1].format_tick if estimates else str
    return Axis.from_values([0, *values], format_tick=format_tick)


def to_coordinates(axis: Axis, estimate: Uplift, scale: UpliftScale) -> list[float]:
    """Return the coordinates of the lower bound, the uplift and the upper bound, if it is known."""
    return [axis.to_coordinate(value) for value in _scale_interval(estimate, scale)]


def get_verdict_class(entry: Entry) -> str:
    """Return the CSS class `promote`, `review`, `imported` for no verdict, or else `hold`."""
    if entry.verdict is None:
        return "imported"
    return entry.verdict if entry.verdict in ("promote", "review") else "hold"


def plot_agreement(tests: Sequence[Entry], axis: Axis) -> Plot:
    """Plot each online result against its offline estimate, with the diagonal."""
    x_axis, y_axis = replace(axis, title="Offline estimate"), replace(axis, title="Online result")
    plot = Plot(x_axis, y_axis, "Online against offline uplift, as in the tables below", 300)
    plot.add_horizontal_rule(0)
    plot.add_segment((axis.low, axis.low), (axis.high, axis.high), "rule")
    for entry in tests:
        offline = _scale_interval(entry.offline, get_offline_scale(entry.offline))
        if offline and entry.online:
            scale, x = get_online_scale(entry), offline[1]
            css_class = "broken" if entry.broken_guardrails else get_verdict_class(entry)
            low, uplift, high = _scale_interval(entry.online, scale)
            tooltip = (
                f"{entry.candidate}: online {scale.format_estimate(entry.online)}, {entry.outcome}"
            )
            plot.add_segment((x, low), (x, high), css_class)
            plot.add_point(x, uplift, css_class, tooltip)
    return plot


def plot_metric(score: MetricScore) -> Plot:
    """Plot each online result, with its interval, against one offline metric."""
    scale, points = UpliftScale(1 if score.is_relative else None), score.points
    x_axis = Axis.from_values([point.value for point in points] + [0] * score.is_paired)
    bounds = [bound for point in points for bound in (point.uplift_low, point.uplift_high)]
    y_axis = Axis.from_values([0, *bounds], format_tick=scale.format_tick)
    title = f"{score.metric}, minus the control's" if score.is_paired else score.metric
    plot = Plot(
        replace(x_axis, title=title),
        replace(y_axis, title="Online result"),
        f"Online uplift against {title}",
        200,
    )
    plot.add_horizontal_rule(0)
    for point in points:
        tooltip = f"{point.candidate}: online {scale.format_uplift(point.uplift)}, {point.outcome}"
        plot.add_segment(
            (point.value, point.uplift_low), (point.value, point.uplift_high), point.outcome
        )
        plot.add_point(point.value, point.uplift, point.outcome, tooltip)
    return plot


def plot_history(history: Sequence[VerdictRecord]) -> Plot:
    """Plot a candidate's uplift and interval in each run."""
    runs = [record.evidence for record in history]
    day_axis = Axis.from_labels([f"{run.date:%b %d}" for run in runs], max_ticks=5)
    plot = Plot(day_axis, build_axis(runs), "The uplift in each run, as in the table below", 200)
    plot.add_horizontal_rule(0)
    for index, run in enumerate(runs):
        scale = get_offline_scale(run)
        if values := _scale_interval(run, scale):
            low, uplift, high = values
            tooltip = f"{run.date}, {run.batch}: {run.verdict}, {scale.format_estimate(run)}"
            plot.add_segment((index, low), (index, high), str(run.verdict))
            plot.add_point(index, uplift, str(run.verdict), tooltip)
    return plot


def _scale_interval(estimate: Uplift, scale: UpliftScale) -> list[float]:
    """Return the scaled [low, uplift, high], or [] if the uplift is unknown."""
    if (uplift := scale.scale_uplift(estimate.uplift)) is None:
        return []
    low, high = scale.scale_uplift(estimate.uplift_low), scale.scale_uplift(estimate.uplift_high)
    return [uplift if low is None else low, uplift, uplift if high is None else high]
