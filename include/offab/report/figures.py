"""The charts of a run's report."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median_low
from typing import NamedTuple

from markupsafe import Markup

from offab.report import messages, terms
from offab.report.axes import Axis
from offab.report.candidates import CandidateResult, select_top_candidates
from offab.report.charts import Interval, Plot, render_forest_plot, select_axis_values
from offab.report.numbers import UpliftScale, format_count, format_number, is_finite
from offab.results import (
    Diagnostics,
    PositionBias,
    RepeatEffect,
    RewardQuality,
    RunResult,
    Slice,
    Uplift,
)
from offab.results.online import OnlineProgress

MAX_FOREST_ROWS = 60  # candidates with the verdict promote or review are added beyond it
_MAX_SEGMENTS = 12
_MAX_MARKED_POINTS = 31
_STATUS_CSS_CLASSES = {
    "kept": "good",
    "better": "good",
    "unproven": "warn",
    "broken": "bad",
    "worse": "bad",
}


class Figure(NamedTuple):
    """The arguments of the `render_figure` template macro."""

    title: str
    caption: str
    chart: Markup | Plot


def select_forest_candidates(candidates: list[CandidateResult]) -> list[CandidateResult]:
    """Return the top candidates among those that have an estimate."""
    return select_top_candidates(
        [candidate for candidate in candidates if is_finite(candidate.decision.uplift)],
        MAX_FOREST_ROWS,
    )


def plot_uplifts(result: RunResult, candidates: Sequence[CandidateResult]) -> Markup:
    """Return a forest plot of the uplifts on the goal, coloured by verdict."""
    scale = messages.get_uplift_scale(result)
    rows = []
    for candidate in candidates:
        decision = candidate.decision
        row = make_interval(scale, decision.candidate, decision, decision.verdict)
        rows.append(replace(row, note=f"{row.note} {decision.verdict}", anchor=candidate.anchor))
    return render_forest_plot(rows, scale.format_tick, _format_axis_title(result, result.goal))


def plot_overview(result: RunResult) -> Plot:
    """Return every candidate's uplift by rank, for a batch too large for the forest plot."""
    scale = messages.get_uplift_scale(result)
    estimated_decisions = [decision for decision in result.decisions if is_finite(decision.uplift)]
    rows = [
        make_interval(scale, decision.candidate, decision, decision.verdict)
        for decision in estimated_decisions
    ]
    x = Axis.from_values([1, len(rows)], "Candidates, by rank")
    y = Axis.from_values(
        [0, *select_axis_values(rows)], _format_axis_title(result, result.goal), scale.format_tick
    )
    plot = Plot(x, y, "The uplift of every candidate", height=220).add_horizontal_rule(0)
    for index, row in enumerate(rows, start=1):
        if is_finite(row.low) and is_finite(row.high):
            plot.add_segment((index, row.low), (index, row.high), f"{row.css_class} faint")
    for index, row in reversed(list(enumerate(rows, start=1))):
        plot.add_point(index, row.value or 0, f"{row.css_class} small", row.tooltip)
    return plot


def iter_guardrail_figures(
    result: RunResult, candidates: Sequence[CandidateResult]
) -> Iterator[Figure]:
    """Yield one forest plot for each guardrail metric."""
    rows, limits = defaultdict(list), defaultdict(set)
    for candidate in candidates:
        for guardrail in candidate.decision.guardrails:
            scale, css_class = (
                messages.get_uplift_scale(result, guardrail.metric),
                _STATUS_CSS_CLASSES[guardrail.status],
            )
            row = make_interval(scale, candidate.decision.candidate, guardrail, css_class)
            note = f"{row.note} {guardrail.status}"
            rows[guardrail.metric].append(replace(row, note=note, anchor=candidate.anchor))
            limits[guardrail.metric].add(guardrail.limit)
    for metric, intervals in rows.items():
        # A candidate evaluated on a subset of the log has a different limit, so use the median.
        scale, limit = messages.get_uplift_scale(result, metric), median_low(limits[metric])
        reference_name = messages.get_reference_name(result, metric).capitalize()
        caption = (
            f"{reference_name}'s value is {format_number(scale.baseline)}. "
            f"The dashed line is the worst change allowed, {scale.format_uplift(limit)}."
        )
        chart = render_forest_plot(
            intervals,
            scale.format_tick,
            _format_axis_title(result, metric),
            scale.scale_uplift(limit),
        )
        yield Figure(metric, caption, chart)


def iter_candidate_figures(result: RunResult, candidate: CandidateResult) -> Iterator[Figure]:
    """Yield one candidate's figures, omitting those for which the run has no data."""
    scale = messages.get_uplift_scale(result)
    estimates = [
        estimate
        for estimate in candidate.estimates
        if estimate.metric == result.goal and is_finite(estimate.uplift)
    ]
    if estimates:
        gate_estimator = candidate.decision.estimator
        rows = [
            make_interval(
                scale,
                estimate.estimator,
                estimate,
                _get_estimator_css_class(estimate.estimator == gate_estimator),
            )
            for estimate in estimates
        ]
        rows = [
            replace(
                row, tooltip=terms.describe_estimator(row.label) + row.tooltip[len(row.label) :]
            )
            for row in rows
        ]
        caption = "The gate used the one in blue. The closer they lie, the less the method matters."
        if gate_estimator == "screening":
            caption = "The closer they lie, the less the offline method matters."
        yield Figure(
            "Agreement between estimators",
            caption,
            render_forest_plot(rows, scale.format_tick, max_ticks=3),
        )
    if candidate.diagnostics is None:
        return
    if any(weight_bin.rows for weight_bin in candidate.diagnostics.weights):
        yield _make_weight_figure(candidate.diagnostics)
    if sum(is_finite(point.uplift) for point in candidate.diagnostics.by_cap) > 1:
        yield _make_cap_figure(scale, candidate.diagnostics)
    by_dimension = defaultdict(list)
    for data_slice in candidate.diagnostics.slices:
        by_dimension[data_slice.dimension].append(data_slice)
    for dimension, slices in by_dimension.items():
        if len(slices) > 1 and any(is_finite(data_slice.uplift) for data_slice in slices):
            yield _make_slice_figure(scale, dimension, slices)


def plot_calibration(quality: RewardQuality) -> Plot:
    """Return the reward model's reliability diagram: observed against predicted reward."""
    bins = [
        calibration_bin
        for calibration_bin in quality.calibration
        if is_finite(calibration_bin.predicted) and is_finite(calibration_bin.observed)
    ]
    x = Axis.from_values(
        [
            value
            for calibration_bin in bins
            for value in (calibration_bin.predicted, calibration_bin.observed)
        ],
        "Predicted",
    )
    plot = Plot(x, replace(x, title="Observed"), f"Calibration for {quality.metric}")
    plot.add_segment((x.low, x.low), (x.high, x.high), "rule")
    for calibration_bin in bins:
        plot.add_point(
            calibration_bin.predicted,
            calibration_bin.observed,
            tooltip=format_count(calibration_bin.rows, "row"),
        )
    return plot


def plot_position_bias(position_bias: PositionBias) -> Plot:
    """Return a bar chart of the examination factor at each position."""
    labels = list(map(str, position_bias.positions))
    y = replace(
        Axis.from_values([0, *position_bias.attention], "Attention", lambda share: f"{share:.0%}"),
        low=0,
    )
    plot = Plot(Axis.from_labels(labels, "Position", max_ticks=10), y, "Position bias", height=120)
    for index, examination in enumerate(position_bias.attention):
        if is_finite(examination):
            plot.add_bar(index, examination, tooltip=f"Position {labels[index]}: {examination:.0%}")
    return plot


def plot_repeat_effect(effect: RepeatEffect) -> Plot:
    """Return a bar chart of the response by the number of earlier impressions."""
    labels = list(map(str, range(len(effect.factors))))
    x = Axis.from_labels(labels, "Earlier impressions", max_ticks=10)
    y = Axis.from_values([0, *effect.factors], "Response", lambda share: f"{share:.0%}")
    plot = Plot(x, replace(y, low=0), "Repeated impressions", height=120)
    for count, factor in enumerate(effect.factors):
        if is_finite(factor):
            plot.add_bar(count, factor, tooltip=f"After {count}: {factor:.0%}")
    return plot


def plot_online_effects(test: OnlineProgress) -> Markup:
    """Return a forest plot of relative effects. A metric whose control is 0 has no marks."""
    rows = []
    for effect in test.effects:
        scale = UpliftScale(effect.control)
        row = make_interval(scale, effect.metric, effect, _STATUS_CSS_CLASSES[effect.status])
        row = replace(row, note=f"{row.note} {effect.status}")
        rows.append(row if scale.is_relative else replace(row, value=None, low=None, high=None))
    return render_forest_plot(
        rows, UpliftScale(1).format_tick, "Change against the control", max_ticks=3
    )


def _make_weight_figure(diagnostics: Diagnostics) -> Figure:
    bins = diagnostics.weights
    row_count = sum(weight_bin.rows for weight_bin in bins)
    labels = [
        format_number(weight_bin.upper) if is_finite(weight_bin.upper) else "more"
        for weight_bin in bins
    ]
    shares = [weight_bin.rows / row_count for weight_bin in bins]
    y = replace(
        Axis.from_values([0, *shares], "Share of rows", lambda share: f"{share:.0%}"), low=0
    )
    plot = Plot(Axis.from_labels(labels, "Weight, up to"), y, "The distribution of the weights")
    for index, weight_bin in enumerate(bins):
        if weight_bin.rows:
            plot.add_bar(
                index,
                shares[index],
                tooltip=f"{labels[index]}: {format_count(weight_bin.rows, 'row')}",
            )
    caption = (
        "An importance weight is how much more often this candidate shows a logged item than "
        "production does. Weights near 1 give the most precise estimate."
    )
    return Figure("Weights", caption, plot)


def _make_cap_figure(scale: UpliftScale, diagnostics: Diagnostics) -> Figure:
    points = diagnostics.by_cap
    rows = [
        make_interval(scale, format_number(point.cap) if is_finite(point.cap) else "none", point)
        for point in points
    ]
    rows = [replace(row, label=f"cap {row.label}") for row in rows]
    caption = "Where these agree, the estimate doesn't depend on how large weights are limited."
    return Figure(
        "Sensitivity to the cap", caption, render_forest_plot(rows, scale.format_tick, max_ticks=3)
    )


def _make_slice_figure(scale: UpliftScale, dimension: str, slices: list[Slice]) -> Figure:
    title, caption = f"Uplift by {dimension}", "For reading only: the gate doesn't use it."
    if dimension in ("day", "position"):
        rows = [make_interval(scale, data_slice.label, data_slice) for data_slice in slices]
        labels = [re.sub(r"^\d{4}-", "", row.label) for row in rows]
        x = Axis.from_labels(labels, dimension.title(), max_ticks=4 if dimension == "day" else 10)
        return Figure(title, caption, _plot_trend(scale, x, rows))
    largest = sorted(slices, key=lambda data_slice: -data_slice.rows)[:_MAX_SEGMENTS]
    if len(largest) < len(slices):
        caption += f" The largest {len(largest)} of {len(slices):,}."
    return Figure(
        title,
        caption,
        render_forest_plot(
            [make_interval(scale, segment.label, segment) for segment in largest],
            scale.format_tick,
            max_ticks=3,
        ),
    )


def _plot_trend(scale: UpliftScale, x: Axis, rows: list[Interval]) -> Plot:
    y = Axis.from_values([0, *select_axis_values(rows)], "Uplift", scale.format_tick)
    plot = Plot(x, y, f"Uplift by {x.title.lower()}").add_horizontal_rule(0)
    plot.add_band(
        [
            (index, row.low, row.high)
            for index, row in enumerate(rows)
            if is_finite(row.low) and is_finite(row.high)
        ]
    )
    points = [(index, row.value) for index, row in enumerate(rows) if is_finite(row.value)]
    plot.add_line(points)
    if len(points) <= _MAX_MARKED_POINTS:
        for index, value in points:
            plot.add_point(index, value, tooltip=rows[index].tooltip)
    return plot


def make_interval(
    scale: UpliftScale, label: str, estimate: Uplift, css_class: str = "accent"
) -> Interval:
    """Return `estimate` as a chart row, converted to `scale`."""
    value, low, high = map(
        scale.scale_uplift, (estimate.uplift, estimate.uplift_low, estimate.uplift_high)
    )
    tooltip = f"{label}: {scale.format_estimate(estimate)}"
    return Interval(
        label, value, low, high, css_class, scale.format_uplift(estimate.uplift), tooltip
    )


def _get_estimator_css_class(is_gate_estimator: bool) -> str:
    return "accent" if is_gate_estimator else "muted"


def _format_axis_title(result: RunResult, metric: str) -> str:
    better = "lower" if messages.is_lower_better(result, metric) else "higher"
    reference_name = messages.get_reference_name(result, metric)
    return f"Change in {metric} against {reference_name}; {better} is better"
