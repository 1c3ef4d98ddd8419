"""`offab explain`: why one candidate got its verdict."""

import json
import sys
from typing import Annotated

import typer

from offab.cli.options import AsJson, ProjectDirectory


def explain_candidate(
    project: ProjectDirectory,
    candidate: Annotated[str, typer.Argument(help="Its name in the batch.")],
    batch: Annotated[str | None, typer.Option(help="Default: any batch that has it.")] = None,
    run: Annotated[str | None, typer.Option(help="A run's id. Default: the latest.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the reasons and the evidence for a candidate's verdict in a stored run."""
    from rich.console import Console

    from offab.config.project import Project
    from offab.report.explanation import find_explanation
    from offab.report.terminal import print_explanation
    from offab.storage.archive import list_outcomes_since_candidate

    records = list_outcomes_since_candidate(Project.load(project), candidate, batch, run)
    explanation = find_explanation(records, candidate, batch, run)
    for caveat in explanation.caveats:
        print(f"Note: {caveat}", file=sys.stderr)
    if as_json:
        print(json.dumps(explanation.to_json_dict(), indent=2))
    else:
        print_explanation(explanation.result, explanation.candidate, Console())
