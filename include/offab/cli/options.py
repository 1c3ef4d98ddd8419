"""The arguments that several commands share."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

ProjectDirectory = Annotated[
    Path, typer.Argument(metavar="PROJECT", help="The directory that holds offab.yaml.")
]
BatchName = Annotated[str, typer.Option("--batch", help="The NAME of batches/NAME.yaml.")]
LastDay = Annotated[
    datetime | None,
    typer.Option("--date", formats=["%Y-%m-%d"], help="The window's last day. Default: yesterday."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]
