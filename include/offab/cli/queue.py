"""`offab queue`: read and change the experiment queue."""

import datetime as dt
import getpass
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from offab.cli.options import AsJson, ProjectDirectory
from offab.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from offab.queue import Entry, Queue, State
    from offab.report.numbers import UpliftScale
    from offab.results import Record, Uplift

app = typer.Typer(help="Read and change the queue of online experiments.", no_args_is_help=True)

Candidate = Annotated[str, typer.Argument(help="The candidate's name.")]
Version = Annotated[str | None, typer.Option(help="Needed only if the name alone is ambiguous.")]
Reason = Annotated[str, typer.Option(help="The reason, for the audit log.")]
By = Annotated[
    str | None, typer.Option(help="The actor, for the audit log. Default: your login name.")
]
Replace = Annotated[bool, typer.Option("--replace", help="Correct a recorded result.")]
Confirm = Annotated[
    bool, typer.Option("--confirm", help="Store a result although it is implausibly large.")
]
States = Annotated[list[str] | None, typer.Option("--state", help="Only this state. Repeatable.")]


@app.command("list")
def list_entries(
    project: ProjectDirectory,
    states: States = None,
    show_all: Annotated[
        bool, typer.Option("--all", help="Also those that await review or were withdrawn.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the running, queued and finished entries."""
    from offab.queue import IN_QUEUE, STATES

    queue = _open_queue(project)
    requested_states = _parse_states(states, STATES if show_all else IN_QUEUE)
    entries = queue.entries(requested_states)
    if as_json:
        sys.stdout.write(_format_json(entries))
        return
    _print_entries(entries)
    if "review" not in requested_states and (review_count := len(queue.entries(["review"]))):
        print(f"{review_count} awaiting review: see --state review, then `offab queue approve`.")


@app.command("approve")
def approve_entry(
    project: ProjectDirectory,
    candidate: Candidate,
    version: Version = None,
    reason: Reason = "",
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Queue an entry that awaits review or is waitlisted, or lift a manual withdrawal."""
    _print_entry(
        _open_queue(project).approve(candidate, by=get_actor(by), version=version, reason=reason),
        as_json,
    )


@app.command("claim")
def claim_entry(
    project: ProjectDirectory,
    candidate: Annotated[str | None, typer.Argument(help="Default: the best queued one.")] = None,
    version: Version = None,
    experiment: Annotated[
        str | None, typer.Option(help="The online test's name. A repeat gives the same entry.")
    ] = None,
    arm: Annotated[
        str | None,
        typer.Option(help="The test's value in online.column. Default: the candidate's name."),
    ] = None,
    first_day: Annotated[
        dt.datetime | None,
        typer.Option(formats=["%Y-%m-%d"], help="The test's first day. Default: today."),
    ] = None,
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Claim a queued entry for an online test. No two claims get the same one."""
    entry = _open_queue(project).claim(
        candidate,
        by=get_actor(by),
        version=version,
        experiment=experiment,
        arm=arm,
        first_day=first_day.date() if first_day else None,
    )
    if entry:
        _print_entry(entry, as_json)
    else:
        print("null" if as_json else "Nothing is queued.")


@app.command("amend")
def amend_test(
    project: ProjectDirectory,
    candidate: Candidate,
    arm: Annotated[str | None, typer.Option(help="The test's value in online.column.")] = None,
    first_day: Annotated[
        dt.datetime | None, typer.Option(formats=["%Y-%m-%d"], help="The test's first day.")
    ] = None,
    version: Version = None,
    reason: Reason = "",
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Correct a running test's arm or first day. The next run analyzes it again."""
    entry = _open_queue(project).amend(
        candidate,
        by=get_actor(by),
        version=version,
        arm=arm,
        first_day=first_day.date() if first_day else None,
        reason=reason,
    )
    _print_entry(entry, as_json)


@app.command("record")
def record_result(
    project: ProjectDirectory,
    candidate: Candidate,
    uplift: Annotated[
        str, typer.Option(help="On the goal: test minus control (0.0013), or relative (2.5%).")
    ],
    low: Annotated[str, typer.Option(help="The lower bound of its 95% interval.")],
    high: Annotated[str, typer.Option(help="The upper bound.")],
    version: Version = None,
    broken_guardrails: Annotated[
        list[str] | None,
        typer.Option("--broken-guardrail", help="A guardrail that the test broke. Repeatable."),
    ] = None,
    replace: Replace = False,
    confirm: Confirm = False,
    reason: Reason = "",
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Record an online test's result, also for a candidate that the gate didn't select."""
    entry = _open_queue(project).record(
        candidate,
        uplift,
        low,
        high,
        by=get_actor(by),
        version=version,
        broken_guardrails=broken_guardrails or (),
        replace=replace,
        confirm=confirm,
        reason=reason,
    )
    _print_entry(entry, as_json)


@app.command("import")
def import_past_tests(
    project: ProjectDirectory,
    file: Annotated[
        str,
        typer.Argument(
            help="A table of candidate, uplift, uplift_low, uplift_high and any metrics."
        ),
    ],
    replace: Replace = False,
    confirm: Confirm = False,
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Store past online tests as finished entries, for `offab track-record`."""
    from offab.config.project import Project
    from offab.queue import import_tests
    from offab.report.numbers import format_count

    entries = import_tests(
        Project.load(project), file, by=get_actor(by), replace=replace, confirm=confirm
    )
    if as_json:
        sys.stdout.write(_format_json(entries))
        return
    evaluated_count = sum(entry.verdict is not None for entry in entries)
    paired_count = sum(bool(entry.offline.control_tags) for entry in entries)
    print(
        f"Imported {format_count(len(entries), 'test')}: {paired_count:,} with their control's "
        f"metrics, and {evaluated_count:,} with an estimate from a run. "
        f"Next: offab track-record {project}"
    )


@app.command("withdraw")
def withdraw_entry(
    project: ProjectDirectory,
    candidate: Candidate,
    version: Version = None,
    reason: Reason = "",
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Withdraw an entry, or abandon its test. No run readmits that version."""
    _print_entry(
        _open_queue(project).withdraw(candidate, by=get_actor(by), version=version, reason=reason),
        as_json,
    )


@app.command("export")
def export_queue(
    project: ProjectDirectory,
    out: Annotated[Path | None, typer.Option(help="Default: standard output.")] = None,
    file_format: Annotated[
        Literal["csv", "json"] | None,
        typer.Option("--format", help="Default: json if --out ends in .json, or else csv."),
    ] = None,
    states: States = None,
    audit_log: Annotated[
        bool, typer.Option("--audit-log", help="Write the audit log, not the entries.")
    ] = False,
) -> None:
    """Write the entries, in every state, or the audit log."""
    from offab.queue import STATES
    from offab.queue.export import format_entries_csv, format_events_csv
    from offab.storage.files import open_atomic

    queue = _open_queue(project)
    as_json = file_format == "json" or (
        not file_format and out is not None and out.suffix.lower() == ".json"
    )
    requested_states, project_name = _parse_states(states, STATES), queue.project.root.name
    if audit_log:
        events = [event for event in queue.events() if event.to_state in requested_states]
        text = _format_json(events) if as_json else format_events_csv(events, project_name)
    else:
        entries = queue.entries(requested_states)
        text = _format_json(entries) if as_json else format_entries_csv(entries, project_name)
    if out is None:
        sys.stdout.write(text)
        return
    if out.is_dir():
        raise InputError(f"--out {out} is a directory. Give a file name, such as queue.csv.")
    with open_atomic(out) as file:
        file.write(text.encode())


def _open_queue(directory: Path) -> Queue:
    from offab.config.project import Project
    from offab.queue import Queue

    return Queue.open(Project.load(directory))


def get_actor(by: str | None) -> str:
    try:
        return by or getpass.getuser()
    except KeyError, OSError:  # a container's user may have no name
        raise InputError("The current user has no login name. Name the actor with --by.") from None


def _parse_states(names: list[str] | None, default: Sequence[State]) -> Sequence[State]:
    from offab.queue import STATES

    for name in names or []:
        if name not in STATES:
            raise InputError(f"--state '{name}' is not a state. {format_suggestion(name, STATES)}")
    return [state for state in STATES if state in names] if names else default


def _format_json(records: Iterable[Record]) -> str:
    return json.dumps([record.model_dump(mode="json") for record in records], indent=2) + "\n"


def _print_entry(entry: Entry, as_json: bool) -> None:
    from offab.queue.messages import format_status

    print(entry.model_dump_json(indent=2) if as_json else f"{format_status(entry)}. {entry.reason}")


def _print_entries(entries: list[Entry]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from offab.queue import IN_QUEUE, messages

    if not entries:
        print("No entries.")
        return
    headers = ("Candidate", "State", "Evidence", "Offline uplift", "Online test")
    table = Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD)

    def format_uplift(estimate: Uplift, scale: UpliftScale) -> str:
        return f"{scale.format_uplift(estimate.uplift)}\n{scale.format_interval(estimate)}"

    def format_online_test(entry: Entry) -> str:
        if entry.online:
            uplift = format_uplift(entry.online, messages.get_online_scale(entry))
            return f"{uplift}\n{messages.format_broken_guardrails(entry) or entry.outcome}"
        if entry.state == "running" and entry.progress:
            return messages.format_progress(entry)
        return messages.format_test_size(entry.offline)

    for entry in entries:
        offline = entry.offline
        is_approved_review = entry.state in IN_QUEUE and entry.verdict == "review"
        uplift = format_uplift(offline, messages.get_offline_scale(offline))
        table.add_row(
            f"{entry.candidate}\n{entry.version}",
            f"{entry.state}\n(a review)" if is_approved_review else entry.state,
            f"{offline.batch or 'imported'}\n{offline.date}",
            f"{uplift}\n{messages.format_probability_better(offline)}".strip(),
            format_online_test(entry),
        )
    goals = dict.fromkeys(messages.format_goal(entry.offline) for entry in entries)
    print(f"Uplifts are in {' or '.join(goals)}.")
    Console(markup=False, emoji=False, highlight=False).print(table)
