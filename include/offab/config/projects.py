"""The projects that one Airflow serves.

The administrator lists their directories in OFFAB_PROJECTS. A trigger or a web request selects one
only by name, so neither can refer to another directory, or to code.
"""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from offab.config.database import Database, get_connection_uri, get_connection_variable
from offab.config.project import Project
from offab.errors import InputError, format_suggestion

PROJECTS_VARIABLE = "OFFAB_PROJECTS"


def find_project_directories() -> dict[str, Path]:
    """Return each project's directory by name, without loading any project's settings."""
    directories: dict[str, Path] = {}
    for entry in filter(None, os.environ.get(PROJECTS_VARIABLE, "").split(os.pathsep)):
        for directory in _find_projects_in(Path(entry).expanduser().resolve()):
            if directories.setdefault(directory.name, directory) != directory:
                raise InputError(
                    f"{PROJECTS_VARIABLE} holds two projects named '{directory.name}': "
                    f"{directories[directory.name]} and {directory}. Rename one of the directories."
                )
    return directories


def _find_projects_in(directory: Path) -> list[Path]:
    """Return `directory` if it is a project, or else the projects directly inside it."""
    if (directory / "offab.yaml").is_file():
        return [directory]
    children = sorted(file.parent.resolve() for file in directory.glob("*/offab.yaml"))
    # A mistyped entry stays listed, so that its run fails with an error that names it.
    return children or [directory]


def list_project_names(name: str | None = None) -> list[str]:
    """Return every project's name, or `[name]` after checking that the project exists."""
    names = list(find_project_directories())
    if not names:
        raise InputError(
            f"This Airflow has no project. Set {PROJECTS_VARIABLE} to a directory that holds "
            "offab.yaml, for every Airflow component, and restart them."
        )
    if name is not None and name not in names:
        raise InputError(f"This Airflow has no project '{name}'. {format_suggestion(name, names)}")
    return names if name is None else [name]


def load_project(name: str | None = None) -> Project:
    """Load a project by name. `name` may be omitted if there is only one project."""
    names = list_project_names(name)
    if len(names) > 1:
        raise InputError(f"This Airflow has several projects. Name one of: {', '.join(names)}.")
    return Project.load(find_project_directories()[names[0]])


def export_connections(databases: Iterable[Database], get_connection: Callable[[str], Any]) -> None:
    """Set the environment variable of each Airflow connection that `databases` name."""
    for database in databases:
        if database.connection:
            uri = get_connection_uri(get_connection(database.connection))
            os.environ[get_connection_variable(database.connection)] = uri
