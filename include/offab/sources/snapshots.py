"""Identifies Delta and Iceberg tables, and pins their snapshots. Imports no numeric library."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from typing import Literal

from offab.config.source import CATALOG_SCHEME
from offab.errors import InputError
from offab.sources.remote import get_filesystem, list_directory, translate_listing_errors

type TableFormat = Literal["Delta", "Iceberg", "Hudi"]
# By a table's location: its format and snapshot, as in "Delta version 3". Empty for plain files.
type Snapshots = dict[str, str]

METADATA_SUFFIX = ".metadata.json"

_pinned_snapshots: ContextVar[Snapshots | None] = ContextVar("pinned_snapshots", default=None)


@contextmanager
def pin_snapshots(snapshots: Snapshots | None = None) -> Iterator[None]:
    """Read each table at its entry in `snapshots` or, if it has none, as it is when first opened.

    This applies to the current context, and to the threads of `map_in_threads`.
    """
    with _pinned_snapshots.set(dict(snapshots or {})):
        yield


def get_pinned_snapshots() -> Snapshots:
    """Return the dictionary of the enclosing `pin_snapshots`, or else a new, empty one."""
    snapshots = _pinned_snapshots.get()
    return {} if snapshots is None else snapshots


def resolve_location(path: str, root: Path) -> str:
    """Return the URL or absolute path of `path`, which is the same for each way to write it."""
    return path.rstrip("/") if "://" in path else os.path.realpath(root / path)


def detect_table_format(location: str) -> TableFormat | None:
    """Return the format of the table at a resolved location, or None if it holds plain files."""
    if location.startswith(CATALOG_SCHEME) or location.endswith(METADATA_SUFFIX):
        return "Iceberg"
    filesystem = get_filesystem(location)
    # A marker that the credentials hide belongs to a table whose data they hide too.
    with translate_listing_errors(location), suppress(PermissionError):
        if filesystem.exists(f"{location}/_delta_log"):
            return "Delta"
        if filesystem.exists(f"{location}/.hoodie"):
            return "Hudi"
        if list_metadata_files(location):
            return "Iceberg"
    return None


def list_metadata_files(location: str) -> list[str]:
    """Return the Iceberg metadata files of the table's directory `location`."""
    return [
        url for url, _ in list_directory(f"{location}/metadata") if url.endswith(METADATA_SUFFIX)
    ]


def reject_table_files(path: str, file_names: Iterable[str], root: Path) -> None:
    """Raise InputError if one of the files that `path` matches belongs to a table format.

    Such a directory also holds deleted and replaced rows, which only its metadata identifies.
    """
    directories: set[str] = set()
    for parent in {name.rpartition("/")[0] for name in file_names} - {""}:
        scheme, separator, directory = parent.rpartition("://")
        ancestors = [PurePosixPath(directory), *PurePosixPath(directory).parents][:-1]
        directories.update(f"{scheme}{separator}{ancestor}" for ancestor in ancestors)
    for directory in sorted(directories):
        table_format = detect_table_format(resolve_location(directory, root))
        if table_format == "Hudi":
            raise make_hudi_error(directory)
        if table_format:
            raise InputError(
                f"{path} matches data files of the {table_format} table {directory}, which may "
                f"hold deleted or replaced rows. Give the table's own directory as the path: "
                f"{directory}."
            )


def make_hudi_error(path: str) -> InputError:
    return InputError(
        f"{path} is a Hudi table, which offab can't read: its files also hold deleted and replaced "
        "rows. Read it with a SQL query, or export it as Parquet, Delta or Iceberg."
    )
