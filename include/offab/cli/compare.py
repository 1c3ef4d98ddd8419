"""`offab compare`: the difference between two candidates of a stored run."""

import json
from typing import Annotated

import typer

from offab.cli.options import AsJson, ProjectDirectory


def compare_candidates(
    project: ProjectDirectory,
    first: Annotated[str, typer.Argument(metavar="A", help="A candidate's name.")],
    second: Annotated[str, typer.Argument(metavar="B", help="The candidate to compare it with.")],
    batch: Annotated[str | None, typer.Option(help="Default: any batch that has both.")] = None,
    run: Annotated[str | None, typer.Option(help="A run's id. Default: the latest.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show A's uplift minus B's on the goal, from the latest run that evaluated both."""
    from rich.console import Console

    from offab.config.project import Project
    from offab.report.comparison import find_comparison
    from offab.report.terminal import print_text
    from offab.storage.archive import iter_outcomes_newest_first

    comparison = find_comparison(
        iter_outcomes_newest_first(Project.load(project), batch, run), first, second
    )
    if as_json:
        print(json.dumps(comparison.to_json_dict(), indent=2))
    else:
        for line, style in zip(comparison.format_lines(), ("bold", "", "dim"), strict=True):
            print_text(Console(), line, style)
