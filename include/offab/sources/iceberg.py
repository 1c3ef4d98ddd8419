"""An Iceberg table, read by PyIceberg one data file at a time."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import date, datetime
from functools import lru_cache

import pyarrow as pa
from pyiceberg.catalog import load_catalog
from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError
from pyiceberg.expressions import (
    AlwaysTrue,
    BooleanExpression,
    GreaterThanOrEqual,
    IsNull,
    LessThan,
)
from pyiceberg.io import FSSPEC_FILE_IO, PY_IO_IMPL
from pyiceberg.io.pyarrow import ArrowScan, schema_to_pyarrow
from pyiceberg.table import FileScanTask, StaticTable, Table
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import DateType, IntegerType, LongType, StringType
from pyiceberg.utils.datetime import days_to_date

from offab.config.source import CATALOG_SCHEME
from offab.errors import InputError
from offab.sources.base import Partition, group_small_files
from offab.sources.formats.reader import (
    FieldPath,
    Reader,
    SchemaReader,
    find_timestamp_field,
    regroup_batches,
)
from offab.sources.patterns import parse_partition_day
from offab.sources.snapshot_source import SnapshotSource
from offab.sources.snapshots import METADATA_SUFFIX, list_metadata_files
from offab.sources.time_range import TimeRange
from offab.storage.files import compute_digest

_SNAPSHOT_PATTERN = re.compile(r"Iceberg snapshot (\S+) with schema (\d+) of (\S+)")
_METADATA_VERSION_PATTERN = re.compile(r"/v?(\d+)[-.][^/]*$")


@dataclass(frozen=True)
class IcebergSource(SnapshotSource):
    """A snapshot of the table in a catalog, in a directory, or in one metadata file."""

    format_name = "Iceberg"

    @classmethod
    def find_current_snapshot(cls, path: str, location: str) -> str:
        metadata = _open_table(path, location).metadata
        return (
            f"Iceberg snapshot {metadata.current_snapshot_id} with schema "
            f"{metadata.current_schema_id} of {metadata.table_uuid}"
        )

    def compute_digest(self) -> str:
        return compute_digest(self.snapshot)

    def list_partitions(
        self, time_range: TimeRange | None = None, timezone: str = "UTC"
    ) -> list[Partition]:
        """Return one partition for each data file, or for several small ones."""
        table = _load_snapshot(self.path, self.location, self.snapshot)
        tasks = list(_plan_tasks(self, self.snapshot, time_range).values())
        if time_range and not find_timestamp_field(_get_schema(table), self.time_column, self.name):
            tasks = [
                task
                for task in tasks
                if not (day := _get_day(table, task)) or time_range.overlaps_day(day, timezone)
            ]
        groups = list(group_small_files(tasks, lambda task: task.file.file_size_in_bytes))
        if not groups:
            is_empty = table.current_snapshot() is None
            return [Partition(name=self.name, fingerprint=self.compute_digest(), is_empty=is_empty)]
        return [self._make_partition(table, group, time_range) for group in groups]

    def open_readers(
        self, partition: Partition, expected_columns: Sequence[str]
    ) -> dict[str, AbstractContextManager[Reader]]:
        if not (locator := partition.locator):
            return {}
        bounds = locator["time_range"]
        time_range = bounds and TimeRange(*map(datetime.fromisoformat, bounds))
        table = _load_snapshot(self.path, self.location, locator["snapshot"])
        tasks = _plan_tasks(self, locator["snapshot"], time_range)
        names = {self._get_file_name(table, url): url for url in locator["files"]}
        return {
            name: nullcontext(_IcebergReader(name, table, tasks[url]))
            for name, url in names.items()
        }

    def _make_partition(
        self, table: Table, tasks: Sequence[FileScanTask], time_range: TimeRange | None
    ) -> Partition:
        urls, days = [task.file.file_path for task in tasks], {_get_day(table, t) for t in tasks}
        deletes = [sorted(file.file_path for file in task.delete_files) for task in tasks]
        return Partition(
            name=self._get_file_name(table, urls[0]),
            size=sum(task.file.file_size_in_bytes for task in tasks),
            # Files are immutable, so a commit that doesn't touch them keeps this fingerprint.
            fingerprint=compute_digest(table.schema().model_dump_json(), urls, deletes),
            days=None if None in days else tuple(sorted(filter(None, days))),
            locator={
                "snapshot": self.snapshot,
                "time_range": time_range and [bound.isoformat() for bound in time_range],
                "files": urls,
            },
        )

    def _get_file_name(self, table: Table, url: str) -> str:
        return f"{self.name.rstrip('/')}/{url.removeprefix(table.location()).lstrip('/')}"


class _IcebergReader(SchemaReader):
    def __init__(self, name: str, table: Table, task: FileScanTask) -> None:
        super().__init__(name, _get_schema(table), _get_day(table, task))
        self._table, self._task = table, task

    def _read_tables(self, paths: list[FieldPath], batch_size: int) -> Iterator[pa.Table]:
        table = self._table
        with IcebergSource.translate_errors(self.name):
            projection = table.schema().select(*{path[0] for path in paths})
            scan = ArrowScan(table.metadata, table.io, projection, AlwaysTrue())
            yield from regroup_batches(scan.to_record_batches([self._task]), batch_size)


@lru_cache(16)
def _plan_tasks(
    source: IcebergSource, snapshot: str, time_range: TimeRange | None
) -> dict[str, FileScanTask]:
    """Return the data files that may have rows in `time_range`, with their deletes, by URL."""
    table = _load_snapshot(source.path, source.location, snapshot)
    row_filter: BooleanExpression = AlwaysTrue()
    field = find_timestamp_field(_get_schema(table), source.time_column, source.name)
    with source.translate_errors(source.path):
        if field and time_range:
            start, end = (
                bound.isoformat() for bound in time_range.to_comparable(not field.type.tz)
            )
            # mypy takes these classes' pydantic fields, and not __init__, as their signatures.
            is_after = GreaterThanOrEqual(field.name, start)  # type: ignore[call-arg]
            is_before = LessThan(field.name, end)  # type: ignore[call-arg]
            is_null = IsNull(field.name)  # type: ignore[call-arg]
            row_filter = (is_after & is_before) | is_null  # the quality checks report nulls
        snapshot_id = table.metadata.current_snapshot_id
        tasks = table.scan(row_filter).plan_files() if snapshot_id is not None else []
        return dict(sorted(((task.file.file_path, task) for task in tasks), key=lambda p: p[0]))


@lru_cache(16)
def _load_snapshot(path: str, location: str, snapshot: str) -> Table:
    """Return the table as it was when `snapshot` was current."""
    match = _SNAPSHOT_PATTERN.fullmatch(snapshot)
    assert match
    snapshot_id, table = None if match[1] == "None" else int(match[1]), _open_table(path, location)
    is_expired = snapshot_id is not None and table.snapshot_by_id(snapshot_id) is None
    if is_expired or str(table.metadata.table_uuid) != match[3]:
        raise InputError(
            f"{path} changed after the run began: its snapshot {snapshot_id} no longer exists. "
            "Run again."
        )
    update = {"current_snapshot_id": snapshot_id, "current_schema_id": int(match[2])}
    metadata = table.metadata.model_copy(update=update)
    # With no catalog, scans are planned from this metadata and never from a server's.
    return StaticTable(table.name(), metadata, table.metadata_location, table.io, None)  # type: ignore[arg-type]


def _open_table(path: str, location: str) -> Table:
    if not location.startswith(CATALOG_SCHEME):
        # fsspec finds the same endpoint and credentials for the table as for plain files.
        properties = {PY_IO_IMPL: FSSPEC_FILE_IO} if "://" in location else {}
        with IcebergSource.translate_errors(path):
            return StaticTable.from_metadata(_find_metadata_file(path, location), properties)
    catalog_name, _, name = location.removeprefix(CATALOG_SCHEME).partition("/")
    with IcebergSource.translate_errors(path):
        try:
            catalog = load_catalog(catalog_name)
        except ValueError as error:
            raise InputError(
                f"{path}: the catalog '{catalog_name}' can't be loaded: {error}. Define it in "
                f".pyiceberg.yaml, or with the PYICEBERG_CATALOG__{catalog_name.upper()}__* "
                "variables."
            ) from None
        try:
            return catalog.load_table(name)
        except NoSuchTableError, NoSuchNamespaceError:
            raise InputError(
                f"The Iceberg catalog '{catalog_name}' has no table '{name}'. Give its name with "
                "its namespace, as in recs.impressions."
            ) from None


def _find_metadata_file(path: str, location: str) -> str:
    """Return the file with the highest version, or raise InputError if that may not be current.

    A failed commit leaves two files with one version. A table that was dropped and created again
    leaves two with the first version.
    """
    if location.endswith(METADATA_SUFFIX):
        return location
    versions = {
        url: int(match[1])
        for url in list_metadata_files(location)
        if (match := _METADATA_VERSION_PATTERN.search(url))
    }
    file_counts = Counter(versions.values())
    if not versions or max(file_counts[min(file_counts)], file_counts[max(file_counts)]) > 1:
        raise InputError(
            f"{path} holds Iceberg metadata files of more than one history, and only its catalog "
            f"knows which is current. Name the table as {CATALOG_SCHEME}CATALOG/NAMESPACE.TABLE, "
            f"or give its current {METADATA_SUFFIX} file as the path."
        )
    return max(versions, key=versions.__getitem__)


def _get_schema(table: Table) -> pa.Schema:
    return schema_to_pyarrow(table.schema(), include_field_ids=False)


def _get_day(table: Table, task: FileScanTask) -> date | None:
    """Return the date that a file's identity partitions, such as dt=2026-03-01, denote."""
    schema, values = table.schema(), {}
    for index, field in enumerate(table.specs()[task.file.spec_id].fields):
        value, name = task.file.partition[index], schema.find_column_name(field.source_id)
        if isinstance(field.transform, IdentityTransform) and name and value is not None:
            data_type = schema.find_type(field.source_id)
            if isinstance(data_type, DateType):
                values[name] = days_to_date(value)
            elif isinstance(data_type, StringType | IntegerType | LongType):
                values[name] = value
    return parse_partition_day(values)
