"""Selects the `TableSource` implementation for a table's settings.

A source that needs a numeric library or a driver is imported in its own branch, so that listing
files loads neither.
"""

import glob
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from offab.config.source import SourceSettings
from offab.errors import InputError
from offab.sources.base import TableSource
from offab.sources.file_source import FileSource
from offab.sources.patterns import to_glob
from offab.sources.snapshot_source import SnapshotSource
from offab.sources.snapshots import (
    detect_table_format,
    get_pinned_snapshots,
    make_hudi_error,
    resolve_location,
)

if TYPE_CHECKING:
    from offab.sources.formats.reader import Reader


def create_source(
    settings: SourceSettings | str, root: Path, time_column: str | None = None
) -> TableSource:
    """Return the source that `settings`, or a bare path, names. Paths are relative to `root`.

    `time_column` is the column that a time range applies to, if the table has one.
    """
    if isinstance(settings, str):
        settings = SourceSettings.model_construct(path=settings)
    if settings.query:
        from offab.sources.sql import SqlSource

        return SqlSource(settings, root, time_column)
    path = settings.location or ""
    return create_snapshot_source(path, root, time_column) or FileSource(path, root)


def open_table_readers(
    path: str, root: Path, expected_columns: Sequence[str]
) -> Iterator[AbstractContextManager[Reader]]:
    """Yield a context manager for each file or partition of the whole table at `path`."""
    source = create_source(path, root)
    for partition in source.list_partitions():
        yield from source.open_readers(partition, expected_columns).values()


def create_snapshot_source(
    path: str, root: Path, time_column: str | None = None
) -> SnapshotSource | None:
    """Return the Delta or Iceberg table at `path`, or None if it names plain files.

    The snapshot is the pinned one, if any, and otherwise the latest.
    """
    if glob.has_magic(to_glob(path)):
        return None
    location, snapshots = resolve_location(path, root), get_pinned_snapshots()
    if location not in snapshots:
        table_format = detect_table_format(location)
        snapshot = table_format and _import_source_class(table_format, path).find_current_snapshot(
            path, location
        )
        snapshots.setdefault(location, snapshot or "")  # another thread may have been first
    if not (snapshot := snapshots[location]):
        return None
    return _import_source_class(snapshot.split()[0], path)(path, location, snapshot, time_column)


def _import_source_class(table_format: str, path: str) -> type[SnapshotSource]:
    try:
        if table_format == "Delta":
            from offab.sources.delta import DeltaSource

            return DeltaSource
        if table_format == "Iceberg":
            from offab.sources.iceberg import IcebergSource

            return IcebergSource
    except ImportError as error:
        extra = table_format.lower()
        raise InputError(
            f"{path} is in the {table_format} table format, which needs offab's extra '{extra}' "
            f"({error}). Install it with: pip install 'offab[{extra}]'"
        ) from None
    raise make_hudi_error(path)
