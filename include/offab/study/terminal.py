"""Terminal output of the study commands."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Console

from offab.report.numbers import format_number
from offab.report.terminal import make_table, make_text, print_text
from offab.results import Reason
from offab.study import messages
from offab.study.results import Design, StudyResult

if TYPE_CHECKING:
    from offab.study.track_record import TrackRecord


def print_result(result: StudyResult, console: Console) -> None:
    headers = ["Metric", "KPI", "Verdict", "Per +1%", "95% interval", "p", "Wald p"]
    rows = [
        [
            *(pair.metric, pair.kpi, pair.verdict),
            *(messages.format_effect(pair), messages.format_effect_interval(pair)),
            *(messages.format_p_value(pair.adjusted_p), messages.format_p_value(pair.wald_p)),
        ]
        for pair in result.pairs
    ]
    _print_table(console, headers, rows, text_column_count=3)
    if len(result.pairs) == 1:
        pair = result.pairs[0]
        print_text(console, pair.reason.message)
        if pair.effect is not None:
            print_text(
                console, f"+1% of {pair.metric} gives {messages.format_effect(pair)} of {pair.kpi}."
            )
        print_text(
            console, f"Slope of the {pair.model} regression: {format_number(pair.slope)} per unit."
        )
    hypothesis_lines = (
        f"{messages.format_hypothesis(pair)}, {pair.metric} and {pair.kpi}"
        for pair in result.pairs
        if pair.hypothesis
    )
    for line in (
        *sorted(hypothesis_lines),
        *map(messages.format_best_group, result.best),
        messages.format_sample_ratio(result),
    ):
        print_text(console, line)
    _print_footer(console, result.notices, messages.format_headline(result), result.report)


def print_design(design: Design, console: Console) -> None:
    if design.is_too_weak:
        _print_footer(console, [], messages.format_test_size(design), design.report)
        return
    metrics = design.offline_metrics
    group_rows = [
        [
            name,
            messages.format_preference(point.preference),
            *(format_number(by_group[name]) for by_group in metrics.values()),
        ]
        for name, point in design.groups.items()
    ]
    _print_table(
        console,
        ["Group", ", ".join(design.front.objectives), *metrics],
        group_rows,
        text_column_count=2,
    )
    sample_size_rows = [
        [sample_size.metric, sample_size.kpi, messages.format_sample_size(sample_size)]
        for sample_size in design.needs
    ]
    _print_table(
        console, ["Metric", "KPI", "Users per group"], sample_size_rows, text_column_count=2
    )
    print_text(console, messages.format_power_statement(design))
    print_text(console, f"To split users: {messages.format_hash_rule(design)}")
    console.print(make_text(f"Model: {design.checkpoint}"), soft_wrap=True)
    _print_footer(console, [], messages.format_test_size(design), design.report)


def print_track_record(record: TrackRecord, console: Console) -> None:
    if rows := messages.format_score_rows(record):
        _print_table(console, messages.SCORE_HEADERS, rows, text_column_count=1)
    _print_footer(console, record.notices, record.summary, None)


def _print_table(
    console: Console, headers: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int
) -> None:
    """Print the first `text_column_count` columns left-aligned, and the rest right-aligned."""
    table = make_table(headers, left_aligned=set(headers[:text_column_count]))
    for column in table.columns[:text_column_count]:
        column.no_wrap = False  # long names wrap, so that no number is truncated
    for row in rows:
        table.add_row(*map(make_text, row))
    console.print(table, "")


def _print_footer(
    console: Console, notices: list[Reason], headline: str, report: str | None
) -> None:
    for notice in notices:
        print_text(console, f"Note: {notice.message} {notice.remedy or ''}".strip(), "yellow")
    print_text(console, headline, "bold")
    if report:
        console.print(make_text(f"Report: {report}"), soft_wrap=True)
