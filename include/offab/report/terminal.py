"""Terminal output. Strings are wrapped in `rich.Text`, so that none is parsed as Rich markup."""

from collections.abc import Iterable
from typing import Literal

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from offab.report import candidate_messages, messages, terms
from offab.report.candidates import CandidateResult, group_by_candidate, select_top_candidates
from offab.report.headline import format_headline
from offab.report.numbers import format_number, format_probability, is_finite
from offab.results import Decision, QualityCheck, Reason, RunResult

_VERDICT_STYLES = {
    "promote": "bold green",
    "review": "bold yellow",
    "reject": "red",
    "unreliable": "magenta",
}
_MAX_TABLE_ROWS = 60
_MAX_ERROR_MESSAGES = 5


def print_results(
    result: RunResult, console: Console, truth: dict[str, float] | None = None
) -> None:
    """Print the output of `offab run`. `truth` has a simulation's true uplift by candidate."""
    decisions = [
        candidate.decision
        for candidate in select_top_candidates(group_by_candidate(result), _MAX_TABLE_ROWS)
    ]
    console.print(_make_results_table(result, decisions, truth))
    if len(decisions) < len(result.decisions):
        print_text(
            console, f"{len(result.decisions) - len(decisions):,} more are in the report.", "dim"
        )
    console.print()
    _print_input_errors(console, result)
    for note in format_quality_notes(result.quality):
        print_text(console, note, "yellow")
    for notice in messages.list_notices(result):
        print_text(console, f"Note: {notice.message} {notice.remedy or ''}".strip(), "yellow")
    if result.online_calibration:
        print_text(console, messages.format_online_calibration(result), "dim")
    _print_online_tests(console, result)
    print_text(console, messages.format_run_summary(result))
    print_text(console, messages.format_verdict_counts(result))
    print_text(console, format_headline(result), "bold")
    _print_selected_candidates(console, result)
    print_text(console, messages.format_queue_changes(result))
    _print_report_path(console, result)


def format_quality_notes(checks: Iterable[QualityCheck]) -> list[str]:
    """Return a note for each check that failed or has a message."""
    return [
        messages.format_quality_note(check) for check in checks if check.message or not check.passed
    ]


def print_explanation(result: RunResult, candidate: CandidateResult, console: Console) -> None:
    """Print the output of `offab explain`: the verdict, its reasons and the evidence."""
    decision = candidate.decision
    console.print(make_text(f"{decision.candidate}: ", "bold") + _make_verdict_text(decision))
    print_text(console, terms.VERDICTS[decision.verdict])
    print_text(
        console,
        f"Batch {result.batch}, run {result.run_id}. {messages.format_run_summary(result)}",
        "dim",
    )
    _print_reasons(console, "Why", candidate_messages.get_reasons(decision))
    _print_reasons(console, "About the whole run", messages.list_notices(result))

    evidence_table = Table.grid(padding=(0, 2))
    evidence_table.add_column(max_width=24, overflow="fold")
    evidence_table.add_column(overflow="fold")
    for label, text in candidate_messages.list_evidence(result, candidate):
        evidence_table.add_row(make_text(label, "dim"), make_text(text))
    print_text(console, "\nEvidence", "bold")
    console.print(Padding.indent(evidence_table, 2))

    scale = messages.get_uplift_scale(result)
    estimator_table = make_table(
        ["Estimator", "Value", "Uplift", "95% interval", ""], left_aligned={"Estimator", ""}
    )
    for estimate in candidate.estimates:
        if estimate.metric == result.goal:
            usage_note = "used by the gate" if estimate.estimator == decision.estimator else ""
            cells = (
                format_number(estimate.value),
                scale.format_uplift(estimate.uplift),
                scale.format_interval(estimate),
                usage_note,
            )
            estimator_table.add_row(*map(make_text, (estimate.estimator, *cells)))
    console.print()
    if estimator_table.row_count:
        console.print(Padding.indent(estimator_table, 2), "")
    _print_report_path(console, result)


def _make_results_table(
    result: RunResult, decisions: list[Decision], truth: dict[str, float] | None
) -> Table:
    scale = messages.get_uplift_scale(result)
    last_header = "Why" if truth is None else "True uplift"
    has_probabilities = any(is_finite(decision.chance_better) for decision in decisions)
    headers = [
        "Candidate",
        "Verdict",
        "Uplift",
        "95% interval",
        *["Better"] * has_probabilities,
        last_header,
    ]
    table = make_table(headers, left_aligned={"Candidate", "Verdict", "Why"})
    for decision in decisions:
        reason_label = decision.reasons[0].code.replace("_", " ") if decision.reasons else ""
        table.add_row(
            make_text(decision.candidate),
            _make_verdict_text(decision),
            make_text(scale.format_uplift(decision.uplift)),
            make_text(scale.format_interval(decision)),
            *[make_text(format_probability(candidate_messages.get_probability_better(decision)))]
            * has_probabilities,
            make_text(
                reason_label
                if truth is None
                else scale.format_uplift(truth.get(decision.candidate))
            ),
        )
    return table


def make_table(headers: Iterable[str], left_aligned: set[str]) -> Table:
    """Return an empty table. Columns whose headers aren't in `left_aligned` are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        justify: Literal["left", "right"] = "left" if header in left_aligned else "right"
        should_wrap = header in ("Candidate", "Why")
        table.add_column(header, justify=justify, overflow="fold", no_wrap=not should_wrap)
    return table


def _print_selected_candidates(console: Console, result: RunResult) -> None:
    """Print each assumption of the reviews once, and why any selected candidate isn't queued."""
    candidates_by_assumption: dict[str, list[str]] = {}
    for decision in result.decisions:
        for assumption in candidate_messages.list_assumptions(decision):
            candidates_by_assumption.setdefault(assumption, []).append(decision.candidate)
    for assumption, names in candidates_by_assumption.items():
        is_in_notices = messages.is_in_notices(result, assumption)
        advice = "see the note above." if is_in_notices else assumption
        print_text(console, f"Before you approve {', '.join(names)}: {advice}", "yellow")
    for placement in messages.list_placements(result):
        if placement.state not in ("queued", "review"):
            print_text(console, f"{placement.candidate}: {placement.message}")


def _print_online_tests(console: Console, result: RunResult) -> None:
    for test in result.online.tests if result.online else []:
        print_text(
            console, f"Online test of {test.candidate}: {test.message} {test.summary}".strip()
        )
    if result.screening:
        print_text(console, result.screening.summary)
    for alert in messages.list_alerts(result):
        print_text(console, f"{alert.message} {alert.remedy or ''}".strip(), "bold red")


def _print_input_errors(console: Console, result: RunResult) -> None:
    """Print the errors of candidates that have no estimate because their input is invalid."""
    invalid_decisions = [
        decision
        for decision in result.decisions
        if not is_finite(decision.uplift) and decision.reasons
    ]
    for decision in invalid_decisions[:_MAX_ERROR_MESSAGES]:
        print_text(console, f"{decision.candidate}: {decision.reasons[0].message}", "magenta")
    if len(invalid_decisions) > _MAX_ERROR_MESSAGES:
        print_text(
            console,
            f"{len(invalid_decisions) - _MAX_ERROR_MESSAGES:,} more have no estimate.",
            "magenta",
        )


def _print_reasons(console: Console, title: str, reasons: list[Reason]) -> None:
    if reasons:
        print_text(console, f"\n{title}", "bold")
    for reason in reasons:
        console.print(
            Padding.indent(
                make_text(f"{reason.message} ") + make_text(f"[{reason.code}]", "dim"), 2
            )
        )
        if reason.remedy:
            console.print(Padding.indent(make_text(f"What to do: {reason.remedy}", "cyan"), 4))


def _print_report_path(console: Console, result: RunResult) -> None:
    if result.report:
        console.print(
            make_text(f"Report: {result.report}"), soft_wrap=True
        )  # no line break in the path


def _make_verdict_text(decision: Decision) -> Text:
    return make_text(decision.verdict, _VERDICT_STYLES.get(decision.verdict, ""))


def print_text(console: Console, text: str, style: str = "") -> None:
    console.print(make_text(text, style))


def make_text(content: str, style: str = "") -> Text:
    """Return `content` without control characters, which may come from values in the log."""
    return Text(
        "".join(
            character if character.isprintable() or character == "\n" else " "
            for character in content
        ),
        style,
    )
