"""`offab simulate`: writes a project whose true rates are known."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from offab.cli.options import LastDay
from offab.errors import InputError, format_suggestion
from offab.report.numbers import format_count
from offab.simulator import SCENARIOS, write_project

Size = Annotated[int | None, typer.Option(min=1, help="Default: the scenario's.")]


def simulate(
    directory: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="New, empty, or an earlier simulation.")
    ],
    scenario: Annotated[str, typer.Option(help=f"One of {', '.join(SCENARIOS)}.")] = "plain",
    candidates: Size = None,
    users: Size = None,
    requests: Size = None,
    days: Size = None,
    window_days: Annotated[int | None, typer.Option(min=1, help="Default: all the days.")] = None,
    date: LastDay = None,
    seed: Annotated[int, typer.Option(min=0, help="Another seed gives another shop.")] = 0,
) -> None:
    """Write a simulated shop's project, with the true rates in truth.json."""
    if scenario not in SCENARIOS:
        raise InputError(
            f"There is no scenario '{scenario}'. {format_suggestion(scenario, SCENARIOS)}"
        )
    base = SCENARIOS[scenario]
    world = replace(
        base.with_candidates(candidates or base.candidates),
        users=users or base.users,
        requests=requests or base.requests,
        days=days or base.days,
        window_days=window_days,
        last_day=date.date() if date else None,
        seed=seed,
    )
    write_project(world, directory)
    rows = world.requests * world.positions
    print(
        f"Simulated {rows:,} rows and {format_count(world.candidates, 'candidate')} in "
        f"{directory}. Next:"
    )
    day = ["--date", str(world.last_day)] if world.last_day else []
    print(" ", shlex.join(["offab", "run", str(directory), "--batch", "sweep", *day]))
