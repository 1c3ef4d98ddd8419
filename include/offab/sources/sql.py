"""A table that a SQL query returns, streamed one day at a time."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from offab.config.source import SourceSettings
from offab.errors import InputError
from offab.sources.base import Partition, TableSource
from offab.sources.databases import execute_query
from offab.sources.databases.query import Query
from offab.sources.formats.reader import Reader
from offab.sources.time_range import TimeRange

_ESTIMATED_ROW_BYTES = 16  # about what a row takes in Parquet
# The share of a query's rows that may be added or removed during a run, such as late arrivals.
_MAX_ROW_COUNT_CHANGE = 0.001


@dataclass(frozen=True)
class SqlSource(TableSource):
    """The rows of `settings.query`. A relative path of a database file starts at `root`."""

    settings: SourceSettings
    root: Path
    time_column: str | None = None

    @property
    def name(self) -> str:
        return "the query"

    def list_partitions(
        self, time_range: TimeRange | None = None, timezone: str = "UTC"
    ) -> list[Partition]:
        """Return one partition for each day if the query takes :start and :end, or else one."""
        if not (time_range and self.settings.bound_parameters):
            return [Partition(name=self.name)]
        return [
            Partition(
                name=f"{self.name} for {day}", time_range=TimeRange.from_days(day, day, timezone)
            )
            for day in time_range.list_days(timezone)
        ]

    def open_readers(
        self, partition: Partition, expected_columns: Sequence[str]
    ) -> dict[str, AbstractContextManager[Reader]]:
        return {partition.name: self._open_reader(partition)}

    def refine_partition(self, partition: Partition) -> list[Partition]:
        """Count the rows. A database doesn't report changes, so there is no fingerprint."""
        with self._execute(partition, is_count=True) as reader:
            row_count = int(next(reader.read_batches(reader.columns))[0][0].as_py())
        update = {
            "size": row_count * _ESTIMATED_ROW_BYTES,
            "locator": {"row_count": row_count},
        }
        return [partition.model_copy(update=update)]

    @contextmanager
    def _open_reader(self, partition: Partition) -> Iterator[Reader]:
        """A run's tasks share no transaction, so a changed row count is their only evidence."""
        with self._execute(partition) as reader:
            yield reader
        expected, actual = partition.locator.get("row_count"), reader.total_row_count
        if expected is None or actual is None:
            return
        if abs(actual - expected) > _MAX_ROW_COUNT_CHANGE * expected:
            raise InputError(
                f"The result of {partition.name} changed after the run began: expected "
                f"{expected:,} rows, found {actual:,}. Start a new run once the day is written."
            )

    def _execute(
        self, partition: Partition, is_count: bool = False
    ) -> AbstractContextManager[Reader]:
        settings = self.settings
        assert settings.database
        clock = settings.clock or "UTC"
        query = Query(
            partition.name,
            settings.statement,
            partition.time_range,
            clock,
            self.time_column,
            is_count,
        )
        return execute_query(settings.database.resolve_url(self.root), query)
