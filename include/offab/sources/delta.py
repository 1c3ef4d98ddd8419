"""A Delta table, read by deltalake's own engine, which applies deletion vectors and renames.

That engine selects rows and not files, so a partition is a predicate.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa
from deltalake import DeltaTable

from offab.errors import InputError
from offab.sources.base import Partition
from offab.sources.formats.reader import (
    FieldPath,
    Reader,
    SchemaReader,
    find_timestamp_field,
    regroup_batches,
)
from offab.sources.patterns import is_day_partition_key, parse_partition_day
from offab.sources.snapshot_source import SnapshotSource
from offab.sources.time_range import TimeRange
from offab.storage.files import compute_digest

_STATISTICS_RESOLUTION = timedelta(milliseconds=1)  # writers truncate a file's latest timestamp


class _DataFile(NamedTuple):
    identity: str  # its path and deletion vector, which determine its rows
    size: int
    day_values: tuple[tuple[str, Any], ...]  # the partition columns that hold its date
    time_range: TimeRange | None  # of its rows; None if unknown, or if a timestamp is null

    def may_overlap(self, time_range: TimeRange, timezone: str) -> bool:
        if self.time_range:
            is_naive = self.time_range.start.tzinfo is None
            return self.time_range.overlaps(time_range.to_comparable(is_naive))
        day = parse_partition_day(dict(self.day_values))
        return day is None or time_range.overlaps_day(day, timezone)


@dataclass(frozen=True)
class DeltaSource(SnapshotSource):
    """A version of the Delta table in the directory `location`."""

    format_name = "Delta"

    @classmethod
    def find_current_snapshot(cls, path: str, location: str) -> str:
        with cls.translate_errors(path):
            return _get_snapshot_id(_open_table(location, None))

    def compute_digest(self) -> str:
        return self._compute_files_digest(self._list_files(None))

    def list_partitions(
        self, time_range: TimeRange | None = None, timezone: str = "UTC"
    ) -> list[Partition]:
        """Return a partition for each of the table's daily partitions, or else for each day."""
        field = find_timestamp_field(self._schema, self.time_column, self.name)
        all_files, files_by_day = self._list_files(field), defaultdict(list)
        for file in all_files:
            if time_range is None or file.may_overlap(time_range, timezone):
                files_by_day[file.day_values].append(file)
        if not files_by_day:
            fingerprint = self._compute_files_digest([])
            return [Partition(name=self.name, fingerprint=fingerprint, is_empty=not all_files)]
        if () in files_by_day and field and time_range:
            return list(self._split_by_day(files_by_day[()], time_range, timezone))
        return [
            self._make_partition(files_by_day[day_values], dict(day_values))
            for day_values in sorted(files_by_day, key=str)
        ]

    def open_readers(
        self, partition: Partition, expected_columns: Sequence[str]
    ) -> dict[str, AbstractContextManager[Reader]]:
        if not partition.locator:
            return {}
        table = _load_snapshot(self.path, self.location, partition.locator["snapshot"])
        return {partition.name: nullcontext(_DeltaReader(table, partition))}

    @property
    def _table(self) -> DeltaTable:
        return _load_snapshot(self.path, self.location, self.snapshot)

    @property
    def _schema(self) -> pa.Schema:
        with self.translate_errors(self.path):
            return pa.schema(self._table.schema().to_arrow())

    def _list_files(self, time_field: pa.Field | None) -> list[_DataFile]:
        with self.translate_errors(self.path):
            actions = pa.table(self._table.get_add_actions(flatten=True))

        def get_values(column: str) -> list[Any]:
            is_present = column in actions.column_names
            return actions[column].to_pylist() if is_present else [None] * len(actions)

        day_columns = [
            name
            for name in self._table.metadata().partition_columns
            if is_day_partition_key(name) and _has_exact_literals(self._schema.field(name).type)
        ]
        identity_columns = [
            name for name in actions.column_names if name.startswith(("path", "deletion_vector"))
        ]
        identities = zip(*map(get_values, identity_columns), strict=True)
        day_values = {name: get_values(f"partition.{name}") for name in day_columns}
        physical_name = time_field and _get_physical_name(time_field)
        statistics = (get_values(f"{key}.{physical_name}") for key in ("min", "max", "null_count"))
        return [
            _DataFile(
                repr(identity),
                size,
                tuple((name, values[index]) for name, values in day_values.items()),
                TimeRange(low, high + _STATISTICS_RESOLUTION)
                if time_field and low and high and null_count == 0
                else None,
            )
            for index, (identity, size, low, high, null_count) in enumerate(
                zip(identities, get_values("size_bytes"), *statistics, strict=True)
            )
        ]

    def _split_by_day(
        self, files: list[_DataFile], time_range: TimeRange, timezone: str
    ) -> Iterator[Partition]:
        """Consecutive days that lie in the same files share a partition, so they are read once."""

        def select_files(day: date) -> list[_DataFile]:
            day_range = TimeRange.from_days(day, day, timezone)
            return [file for file in files if file.may_overlap(day_range, timezone)]

        counted_files: set[_DataFile] = set()
        for day_files, group in groupby(time_range.list_days(timezone), select_files):
            if not day_files:
                continue
            days = list(group)
            partition = self._make_partition(day_files, {}, has_null_times=not counted_files)
            days_range = TimeRange.from_days(days[0], days[-1], timezone)
            update = {
                "name": f"{self.name} from {days[0]} to {days[-1]}",
                "size": sum(file.size for file in set(day_files) - counted_files),
                "fingerprint": compute_digest(
                    partition.fingerprint, str(days_range), not counted_files
                ),
                "time_range": days_range,
            }
            counted_files.update(day_files)
            yield partition.model_copy(update=update)

    def _make_partition(
        self, files: list[_DataFile], day_values: dict[str, Any], has_null_times: bool = True
    ) -> Partition:
        day = parse_partition_day(day_values)
        conditions = [
            f"{_quote_name(name)} {'IS NULL' if value is None else f'= {_to_literal(value)}'}"
            for name, value in day_values.items()
        ]
        return Partition(
            name="/".join([self.name.rstrip("/"), *(f"{k}={v}" for k, v in day_values.items())]),
            size=sum(file.size for file in files),
            fingerprint=self._compute_files_digest(files),
            days=(day,) if day else None,
            locator={
                "snapshot": self.snapshot,
                "conditions": conditions,
                "has_null_times": has_null_times,
            },
        )

    def _compute_files_digest(self, files: Iterable[_DataFile]) -> str:
        """Data files are immutable, so a commit that doesn't touch them keeps this digest."""
        identities = sorted((file.identity, file.size) for file in files)
        return compute_digest(self._table.metadata().id, self._table.schema().to_json(), identities)


class _DeltaReader(SchemaReader):
    def __init__(self, table: DeltaTable, partition: Partition) -> None:
        day = partition.days[0] if partition.days else None
        super().__init__(partition.name, pa.schema(table.schema().to_arrow()), day)
        self._table, self._partition = table, partition
        self._predicates = list(partition.locator["conditions"])

    def push_down_time_range(self, column: str, time_range: TimeRange) -> bool:
        if field := find_timestamp_field(self._schema, column, self.name):
            bounds = (self._partition.time_range or time_range).to_comparable(not field.type.tz)
            name, (start, end) = _quote_name(column), map(_to_literal, bounds)
            null_condition = f" OR {name} IS NULL" * self._partition.locator["has_null_times"]
            self._predicates.append(f"({name} >= {start} AND {name} < {end}{null_condition})")
        return field is not None and self._partition.time_range is None

    def _read_tables(self, paths: list[FieldPath], batch_size: int) -> Iterator[pa.Table]:
        session_config = {
            # Callers read partitions concurrently, and need the same order of rows each time.
            "datafusion.execution.target_partitions": 1,
            "datafusion.execution.batch_size": batch_size,
        }
        columns = list(dict.fromkeys(path[0] for path in paths))
        with DeltaSource.translate_errors(self.name):
            stream = self._table.scan(
                columns, " AND ".join(self._predicates) or None, session_config
            )
            yield from regroup_batches(map(pa.record_batch, stream), batch_size)


@lru_cache(16)
def _load_snapshot(path: str, location: str, snapshot: str) -> DeltaTable:
    with DeltaSource.translate_errors(path):
        table = _open_table(location, int(snapshot.split()[2]))
    if _get_snapshot_id(table) != snapshot:
        raise InputError(f"{path} changed after the run began: the table was replaced. Run again.")
    return table


def _open_table(location: str, version: int | None) -> DeltaTable:
    has_http_endpoint = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
    options = {"allow_http": "true"} if has_http_endpoint and "://" in location else None
    return DeltaTable(location, version, options)


def _get_snapshot_id(table: DeltaTable) -> str:
    return f"Delta version {table.version()} of {table.metadata().id}"


def _get_physical_name(field: pa.Field) -> str:
    """Return the name that a column has in the data files and their statistics."""
    physical_name = (field.metadata or {}).get(b"delta.columnMapping.physicalName")
    return physical_name.decode() if physical_name else field.name


def _has_exact_literals(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.date32()) or pa.types.is_integer(data_type)


def _quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _to_literal(value: int | str | date | datetime) -> str:
    """DataFusion converts a string literal to the type of the column that it is compared with."""
    if isinstance(value, int):
        return str(value)
    text = value if isinstance(value, str) else value.isoformat()
    return "'" + text.replace("'", "''") + "'"
