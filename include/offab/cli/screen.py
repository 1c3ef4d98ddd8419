"""`offab screen`: start, follow and stop a screening test."""

import datetime as dt
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from offab.cli.options import AsJson, ProjectDirectory
from offab.cli.queue import By, Reason, get_actor
from offab.errors import InputError

if TYPE_CHECKING:
    from offab.results.screening import ScreeningTest


def screen_candidates(
    project: ProjectDirectory,
    batch: Annotated[
        str | None, typer.Option(help="Start a test from this batch's latest run.")
    ] = None,
    traffic: Annotated[
        float | None, typer.Option(help="The share of users for all arms together. Default: 0.05.")
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(help="The number of contenders. Default: up to 20 that may be better."),
    ] = None,
    uplift: Annotated[
        float | None, typer.Option(help="The relative gain to size the test for. Default: 0.05.")
    ] = None,
    first_day: Annotated[
        dt.datetime | None,
        typer.Option(
            formats=["%Y-%m-%d"],
            help="The first day that counts. Default: the day after the run's.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the test's plan, and store nothing.")
    ] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Stop the running test.")] = False,
    lists: Annotated[
        Path | None, typer.Option(help="Write each arm's lists to this Parquet file.")
    ] = None,
    all_users: Annotated[
        bool, typer.Option("--all-users", help="Give each arm a list for every user in --lists.")
    ] = False,
    reason: Reason = "",
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Test a batch's undecided candidates together on a few users. Alone, show the latest test."""
    from offab.pipeline.screening import Screening

    options: dict[str, Any] = {"traffic": traffic, "top": top, "uplift": uplift}
    options |= {"first_day": first_day and first_day.date()}
    arguments: dict[str, Any] = {
        name: value for name, value in options.items() if value is not None
    }
    if stop and (batch or lists):
        raise InputError("--stop doesn't go with --batch or --lists. Stop the test first.")
    if not batch and (arguments or dry_run):
        option = next(iter(arguments), "dry_run").replace("_", "-")
        raise InputError(f"--{option} describes a new test, so it needs --batch.")
    if all_users and not lists:
        raise InputError("--all-users needs --lists.")
    if dry_run and lists:
        raise InputError("--lists needs a test that is stored, so it doesn't go with --dry-run.")
    screening = Screening.open(project)
    if stop:
        test = screening.stop(by=get_actor(by), reason=reason)
    elif not batch:
        test = screening.get_latest_test()
    elif dry_run:
        test = screening.preview(batch, **arguments)
    else:
        test = screening.start(batch, by=get_actor(by), reason=reason, **arguments)
    if as_json:
        print(test.model_dump_json(indent=2))
    else:
        _print_test(test)
    if lists:
        row_count = screening.write_lists(lists, all_users=all_users)
        typer.echo(f"Wrote {row_count:,} rows to {lists}.", err=as_json)


def _print_test(test: ScreeningTest) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from offab.report import screening as messages

    columns = (
        Column(name, overflow="fold") for name in ("Arm", "Share", "Buckets", "Status", "Uplift")
    )
    table, console = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False), Console()
    for arm, progress in messages.list_arms(test):
        cells = arm.arm, f"{arm.share:.3%}", messages.format_buckets(arm), progress.status
        table.add_row(*map(Text, (*cells, messages.format_goal_effect(progress))))
    console.print(table)
    lines = [messages.format_state(test), test.price.summary]
    if test.progress:
        lines.append(test.progress.summary)
        lines += [f"{alert.message} {alert.remedy}" for alert in test.progress.alerts]
    if test.state == "running":
        lines.append(messages.format_serving_instructions(test))
    console.print(*map(Text, lines), sep="\n")
