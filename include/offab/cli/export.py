"""`offab export`: every run's estimates and decisions as flat tables."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import typer

from offab.cli.options import ProjectDirectory
from offab.errors import InputError


def export_results(
    project: ProjectDirectory,
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory for the two tables.")
    ],
    file_format: Annotated[Literal["parquet", "csv"], typer.Option("--format")] = "parquet",
    batch: Annotated[str | None, typer.Option(help="Only this batch's runs.")] = None,
    since: Annotated[
        datetime | None,
        typer.Option(formats=["%Y-%m-%d"], help="Only runs for this day or a later one."),
    ] = None,
) -> None:
    """Write the estimates and the decisions of every stored run as two flat tables."""
    from offab.config.project import Project
    from offab.report.export import export_runs
    from offab.report.numbers import format_count

    loaded_project = Project.load(project)
    if output_directory.is_file() or (
        output_directory.suffix.lower() in (".parquet", ".csv") and not output_directory.is_dir()
    ):
        raise InputError(
            f"{output_directory} is a file name, but the export writes two files. Set --out to a "
            f"directory, such as {output_directory.with_suffix('')}, and choose Parquet or CSV "
            "with --format."
        )
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        row_counts = export_runs(
            loaded_project,
            output_directory,
            file_format,
            batch=batch,
            since=since.date() if since else None,
        )
    except (PermissionError, NotADirectoryError) as error:
        raise InputError(
            f"Can't export to {output_directory}: {error}. Set --out to another directory."
        ) from None
    for path, row_count in row_counts.items():
        print(f"{path}: {format_count(row_count, 'row')}")
    if batch and not any(row_counts.values()):
        print(f"No stored run of a batch '{batch}' matched.")
