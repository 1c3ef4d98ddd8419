"""Charts of the uplift against each parameter of a grid."""

from collections import defaultdict
from collections.abc import Iterator

from offab.report import messages
from offab.report.axes import Axis
from offab.report.charts import Plot, select_axis_values
from offab.report.figures import Figure, make_interval
from offab.report.numbers import is_finite
from offab.results import Decision, RunResult

_MAX_AXIS_CHARACTERS = 36  # the total length of tick labels that fits a phone's screen


def iter_sweep_figures(result: RunResult) -> Iterator[Figure]:
    """Yield one figure for each parameter that varies within a sweep."""
    sweeps: dict[str, list[Decision]] = defaultdict(list)
    for decision in result.decisions:
        if decision.sweep and is_finite(decision.uplift):
            sweeps[decision.sweep].append(decision)
    for sweep, variants in sweeps.items():
        for parameter in variants[0].parameters:
            if len({variant.parameters.get(parameter) for variant in variants}) > 1:
                yield _make_sweep_figure(result, sweep, parameter, variants)


def _make_sweep_figure(
    result: RunResult, sweep: str, parameter: str, variants: list[Decision]
) -> Figure:
    # The axis is categorical, because a grid may be geometric or linear.
    values = sorted(
        {v.parameters[parameter] for v in variants}, key=lambda v: (isinstance(v, str), v)
    )
    labels = [_format_parameter_value(value) for value in values]
    scale = messages.get_uplift_scale(result)
    rows = {v.candidate: make_interval(scale, v.candidate, v, v.verdict) for v in variants}
    x = Axis.from_labels(
        labels, parameter, max_ticks=_MAX_AXIS_CHARACTERS // (max(map(len, labels)) + 1)
    )
    y = Axis.from_values(
        [0, *select_axis_values(rows.values())], f"Uplift in {result.goal}", scale.format_tick
    )
    plot = Plot(x, y, f"The uplift of {sweep} against {parameter}").add_horizontal_rule(0)

    lines = defaultdict(list)
    for variant in variants:
        other_values = tuple(value for key, value in variant.parameters.items() if key != parameter)
        lines[other_values].append(
            (values.index(variant.parameters[parameter]), rows[variant.candidate])
        )
    for line_index, (_, points) in reversed(list(enumerate(lines.items()))):
        points.sort(key=lambda point: point[0])
        if line_index == 0:  # variants are sorted best first, so this line contains the best
            plot.add_band(
                [
                    (index, row.low, row.high)
                    for index, row in points
                    if is_finite(row.low) and is_finite(row.high)
                ]
            )
        plot.add_line(
            [(index, row.value or 0) for index, row in points],
            "muted faint" if line_index else "accent",
        )
        for index, row in points:
            plot.add_point(
                index,
                row.value or 0,
                f"{row.css_class} small" if line_index else row.css_class,
                row.tooltip,
            )

    best_parameters = variants[0].parameters
    caption = (
        f"The best variant has {parameter} = {_format_parameter_value(best_parameters[parameter])}."
    )
    if len(lines) > 1:
        caption += (
            " Each line holds the other parameters fixed. The blue one passes through the best."
        )
    return Figure(f"{sweep}: {parameter}", caption, plot)


def _format_parameter_value(value: float | str) -> str:
    if isinstance(value, str):
        return value if len(value) <= 17 else f"{value[:16]}\N{HORIZONTAL ELLIPSIS}"
    return f"{value:g}"
