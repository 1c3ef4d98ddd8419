"""`offab init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer


def init(
    project: Annotated[
        Path, typer.Argument(metavar="PROJECT", help="The directory to create it in.")
    ] = Path(),
    log: Annotated[
        str | None,
        typer.Option("--from", metavar="LOG", help="Draft the settings from this file or glob."),
    ] = None,
) -> None:
    """Start a project. Overwrites nothing."""
    from offab.scaffold.draft import BATCH_NAME, ProjectDraft, write_project

    draft = ProjectDraft()
    if log is not None:
        from offab.scaffold.inference import infer_project

        draft = infer_project(log, project)
    for path in write_project(project, draft):
        typer.echo(f"Wrote {path}")
    for warning in draft.warnings:
        typer.echo(f"Check: {warning}")
    next_step = (
        "check those guesses" if draft.warnings else "point offab.yaml at your log and models"
    )
    typer.echo(
        f"Next, {next_step}, and run: offab run {shlex.quote(str(project))} --batch {BATCH_NAME}"
    )
