"""`offab airflow install`: puts the DAGs into an existing Airflow."""

import os
from pathlib import Path
from typing import Annotated

import typer

import offab
from offab.errors import InputError

app = typer.Typer(help="Use offab in an existing Airflow.", no_args_is_help=True)

Destination = Annotated[
    Path | None, typer.Option(help="Airflow's directory for these. Default: the one in its home.")
]


@app.command()
def install(
    home: Annotated[
        Path, typer.Option(envvar="AIRFLOW_HOME", help="Airflow's home directory.")
    ] = Path("~/airflow"),
    dags: Destination = None,
    plugins: Destination = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that differ.")] = False,
) -> None:
    """Copy the DAGs into Airflow's directory, and replace an earlier release's plugin file."""
    from offab.storage.files import open_atomic

    copies = _plan_copies("dags", dags, home) | _plan_copies("plugins", plugins, home)
    modified_paths = [
        str(path)
        for path, content in copies.items()
        if path.exists() and path.read_bytes() != content
    ]
    if modified_paths and not force:
        raise InputError(
            f"Nothing was copied, because these files differ from offab {offab.__version__}'s: "
            f"{', '.join(modified_paths)}. Save your edits, and add --force to replace them."
        )
    for destination, content in copies.items():
        with open_atomic(destination) as file:
            file.write(content)
        print(destination)
    print(
        "Set OFFAB_PROJECTS to your project's directory for every Airflow component, "
        "and restart them."
    )


def _plan_copies(kind: str, directory: Path | None, home: Path) -> dict[Path, bytes]:
    """Return the content for each destination path. `kind` is `dags` or `plugins`."""
    configured_directory = os.environ.get(f"AIRFLOW__CORE__{kind.upper()}_FOLDER")
    destination = Path(directory or configured_directory or home / kind).expanduser()
    source = _find_source_directory(kind)
    return {destination / file.name: file.read_bytes() for file in sorted(source.glob("*.py"))}


def _find_source_directory(kind: str) -> Path:
    """It is in the wheel, or at the root of the checkout for an editable installation."""
    package = Path(offab.__file__).parent
    wheel_directory = package / "_airflow" / kind
    return wheel_directory if wheel_directory.is_dir() else package.parents[1] / kind
