"""The interface of a table's storage. Imports no numeric library."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import date
from itertools import batched, groupby
from typing import TYPE_CHECKING, Any, Protocol

from pydantic import BaseModel

from offab.sources.time_range import TimeRange

if TYPE_CHECKING:
    from offab.sources.formats.reader import Reader

_SMALL_FILE_BYTES = 2**18  # smaller files share a partition
_MAX_FILES_PER_PARTITION = 250


class Partition(BaseModel, frozen=True):
    """A subset of a table's rows that one worker can read on its own.

    Attributes:
        name: Identifies the partition in messages.
        size: The estimated size in bytes.
        fingerprint: Changes whenever the rows change. Empty if the source can't detect changes.
        is_empty: Whether the listing alone shows that there is no data.
        days: The dates that the source files the rows under, or None if any row has none.
        time_range: The bounds that the source itself applies to the rows' timestamps, if any.
        locator: JSON data that the source needs to read the partition. Opaque to other code.
    """

    name: str
    size: int = 0
    fingerprint: str = ""
    is_empty: bool = False
    days: tuple[date, ...] | None = None
    time_range: TimeRange | None = None
    locator: dict[str, Any] = {}

    def may_overlap(self, time_range: TimeRange, timezone: str) -> bool:
        """Return False only if no row can lie in `time_range`. Days begin in `timezone`."""
        if self.days is not None:
            return any(time_range.overlaps_day(day, timezone) for day in self.days)
        return self.time_range is None or self.time_range.overlaps(time_range)


class TableSource(Protocol):
    """A table that can be listed as partitions and read as Arrow batches.

    A subclass must implement `name`, `list_partitions` and `open_readers`. The defaults of the
    other members describe a table that isn't stored by day and keeps its partitions as listed.
    """

    @property
    def name(self) -> str:
        """Identifies the table in messages."""

    @property
    def is_daily(self) -> bool:
        """Whether each day has a version of the table, which replaces that of the day before."""
        return False

    def list_partitions(
        self, time_range: TimeRange | None = None, timezone: str = "UTC"
    ) -> list[Partition]:
        """Return the partitions that may have rows in `time_range`, or all of them, in order.

        Days begin in `timezone`. Raises InputError if the table doesn't exist.
        """

    def open_readers(
        self, partition: Partition, expected_columns: Sequence[str]
    ) -> dict[str, AbstractContextManager[Reader]]:
        """Return a context manager for each file or query of `partition`, by its name.

        Nothing is opened before a context is entered. `expected_columns` helps a format with no
        schema to find its header.
        """

    def coalesce_partitions(self, partitions: list[Partition]) -> list[Partition]:
        """Return `partitions`, with neighbours merged if they are too small to read separately."""
        return partitions

    def refine_partition(self, partition: Partition) -> list[Partition]:
        """Return `partition` with its size measured, and split if it is too large for a worker.

        Unlike `list_partitions`, this may read data.
        """
        return [partition]

    def list_days(self, skip_empty: bool = False) -> set[date | None]:
        """Return the dates that the data is filed under, with None for data that has no date.

        The set is empty if the table doesn't exist yet.
        """
        return {None}

    def find_incomplete_days(self, days: Sequence[date]) -> list[date]:
        """Return those of `days` that a writer has started and not committed."""
        return []


def group_small_files[T](
    files: Iterable[T], get_size: Callable[[T], int]
) -> Iterator[tuple[T, ...]]:
    """Yield each file alone or, if it is too small to read separately, with its neighbours."""
    for is_small, neighbours in groupby(files, lambda file: get_size(file) < _SMALL_FILE_BYTES):
        yield from batched(neighbours, _MAX_FILES_PER_PARTITION if is_small else 1, strict=False)
