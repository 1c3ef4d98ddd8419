"""A table stored as files. Only reading and splitting a file import a numeric library."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from itertools import accumulate, groupby
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from offab.errors import InputError
from offab.sources.base import Partition, TableSource, group_small_files
from offab.sources.files import File, find_files, require_files
from offab.sources.patterns import has_date_placeholder
from offab.sources.remote import get_filesystem
from offab.sources.snapshots import reject_table_files
from offab.sources.time_range import DAY, TimeRange
from offab.storage.files import compute_digest

if TYPE_CHECKING:
    from offab.sources.formats.reader import Reader

_MAX_PARTITION_BYTES = 2**27  # a larger Parquet file is split between its row groups


class _Locator(BaseModel):
    files: list[File]
    row_groups: tuple[int, int] | None = None  # a half-open range, in a single Parquet file


@dataclass(frozen=True)
class FileSource(TableSource):
    """The files that `path` matches, relative to `root`."""

    path: str
    root: Path

    @property
    def name(self) -> str:
        return self.path

    @property
    def is_daily(self) -> bool:
        return has_date_placeholder(self.path)

    def list_partitions(
        self, time_range: TimeRange | None = None, timezone: str = "UTC"
    ) -> list[Partition]:
        """Return one partition for each file."""
        files = require_files(self.path, self.root)
        # Each directory costs requests in object storage, so only two files' are inspected there.
        inspected_files = files if files[0].is_local else [files[0], files[-1]]
        reject_table_files(self.path, (file.name for file in inspected_files), self.root)
        partitions = (
            _make_partition(
                file.name,
                file.size,
                file.version and compute_digest(file.name, file.size, file.version),
                [file],
            )
            for file in files
        )
        return [
            partition
            for partition in partitions
            if time_range is None or partition.may_overlap(time_range, timezone)
        ]

    def open_readers(
        self, partition: Partition, expected_columns: Sequence[str]
    ) -> dict[str, AbstractContextManager[Reader]]:
        locator = _parse_locator(partition)
        return {
            file.name: self._open_reader(file, expected_columns, locator.row_groups)
            for file in locator.files
        }

    def coalesce_partitions(self, partitions: list[Partition]) -> list[Partition]:
        groups = group_small_files(partitions, lambda partition: partition.size)
        return list(map(_merge_partitions, groups))

    def refine_partition(self, partition: Partition) -> list[Partition]:
        if partition.size <= _MAX_PARTITION_BYTES:
            return [partition]
        file, *other_files = _parse_locator(partition).files
        if other_files:
            return [partition]
        from offab.sources.formats import open_file

        with open_file(file, []) as reader:
            row_counts = reader.list_row_group_sizes()
        return (
            list(_split_partition(partition, file, row_counts)) if any(row_counts) else [partition]
        )

    def list_days(self, skip_empty: bool = False) -> set[date | None]:
        return {
            file.day for file in find_files(self.path, self.root) if file.size or not skip_empty
        }

    def find_incomplete_days(self, days: Sequence[date]) -> list[date]:
        """Return the days with a directory that Spark or Hadoop is still writing, or abandoned.

        Such a directory has no _SUCCESS marker, and either has a _temporary directory or follows
        a day that has the marker.
        """
        directories: dict[date | None, set[str]] = defaultdict(set)
        for file in find_files(self.path, self.root):
            directories[file.day].add(file.url.rpartition("/")[0])

        def is_incomplete(day: date) -> bool:
            previous = directories[day - DAY]
            unmarked = [url for url in directories[day] - previous if not _has_success_marker(url)]
            return bool(unmarked) and (
                any(map(_has_success_marker, previous))
                or any(get_filesystem(url).exists(f"{url}/_temporary") for url in unmarked)
            )

        return list(filter(is_incomplete, days))

    @contextmanager
    def _open_reader(
        self, file: File, expected_columns: Sequence[str], row_groups: tuple[int, int] | None
    ) -> Iterator[Reader]:
        from offab.sources.formats import open_file
        from offab.sources.formats.reader import MissingColumnError

        with open_file(file, expected_columns) as reader:
            if row_groups:
                reader.select_row_groups(range(*row_groups))
            try:
                yield reader
            except MissingColumnError as error:
                # If another file has the column, the fault is in this file and not in a setting.
                if not (other_file := self._find_file_with_column(error.column, file)):
                    raise
                raise InputError(
                    f"{file.name} has no column '{error.column}', unlike {other_file.name}. "
                    f"{error.hint} Give the column the same name in every file."
                ) from None

    def _find_file_with_column(self, column: str, excluded_file: File) -> File | None:
        """Search a sample of about ten files."""
        from offab.sources.formats import open_file

        files = [file for file in find_files(self.path, self.root) if file != excluded_file]
        for file in files[:: len(files) // 10 + 1]:
            with suppress(InputError), open_file(file, [column]) as reader:
                if reader.find_column(column):
                    return file
        return None


def _make_partition(
    name: str,
    size: int,
    fingerprint: str,
    files: list[File],
    row_groups: tuple[int, int] | None = None,
) -> Partition:
    days = {file.day for file in files}
    return Partition(
        name=name,
        size=size,
        fingerprint=fingerprint,
        is_empty=not any(file.size for file in files),
        days=None if None in days else tuple(sorted(filter(None, days))),
        locator=_Locator(files=files, row_groups=row_groups).model_dump(mode="json"),
    )


def _parse_locator(partition: Partition) -> _Locator:
    return _Locator.model_validate(partition.locator)


def _merge_partitions(partitions: Sequence[Partition]) -> Partition:
    if len(partitions) == 1:
        return partitions[0]
    fingerprints = [partition.fingerprint for partition in partitions]
    return _make_partition(
        f"{partitions[0].name} to {partitions[-1].name}",
        sum(partition.size for partition in partitions),
        compute_digest(fingerprints) if all(fingerprints) else "",
        [file for partition in partitions for file in _parse_locator(partition).files],
    )


def _split_partition(
    partition: Partition, file: File, row_counts: list[int]
) -> Iterator[Partition]:
    """Split between row groups, whose byte offsets are estimated from `row_counts`."""
    total = sum(row_counts)
    offsets = [partition.size * count // total for count in accumulate(row_counts, initial=0)]
    for _, members in groupby(
        range(len(row_counts)), lambda index: offsets[index] // _MAX_PARTITION_BYTES
    ):
        indices = list(members)
        start, stop = indices[0], indices[-1] + 1
        yield _make_partition(
            f"{partition.name}, row groups {start} to {stop - 1}",
            offsets[stop] - offsets[start],
            partition.fingerprint and compute_digest(partition.fingerprint, start, stop),
            [file],
            (start, stop),
        )


def _has_success_marker(directory: str) -> bool:
    """The marker is beside the files or, if they are in hourly directories, one level up."""
    filesystem, parent = get_filesystem(directory), directory.rpartition("/")[0]
    return any(filesystem.exists(f"{url}/_SUCCESS") for url in (directory, parent))
