"""What the sources of Delta and Iceberg tables have in common."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from typing import ClassVar

from offab.errors import InputError
from offab.sources.base import TableSource


@dataclass(frozen=True)
class SnapshotSource(TableSource):
    """One snapshot of a table whose metadata lists its data files.

    Attributes:
        path: The table as the settings name it.
        location: Its URL or absolute path.
        snapshot: The result of `find_current_snapshot`.
        time_column: The column by which a time range selects data files, if any.
    """

    format_name: ClassVar[str]

    path: str
    location: str
    snapshot: str
    time_column: str | None = None

    @classmethod
    @abstractmethod
    def find_current_snapshot(cls, path: str, location: str) -> str:
        """Return the id of the table's latest snapshot. Its first word is `format_name`."""

    @abstractmethod
    def compute_digest(self) -> str:
        """Return a digest of the snapshot, which differs if its rows or its schema do."""

    @property
    def name(self) -> str:
        return self.path

    def list_days(self, skip_empty: bool = False) -> set[date | None]:
        """A table with timestamps isn't filed by day, since a day with no rows has no partition."""
        if self.time_column:
            return {None}
        return {day for partition in self.list_partitions() for day in partition.days or [None]}

    @classmethod
    @contextmanager
    def translate_errors(cls, path: str) -> Iterator[None]:
        """Raise a library's error as InputError, unless it may be transient."""
        try:
            yield
        except InputError, MemoryError:
            raise
        except Exception as error:  # both libraries raise plain Exception and ValueError too
            if isinstance(error, ImportError):
                raise InputError(f"{path} can't be opened: {error}. Install it.") from None
            if isinstance(error, OSError) and not isinstance(
                error, FileNotFoundError | PermissionError
            ):
                raise
            cause = " ".join(str(error).split())[:400] or type(error).__name__
            raise InputError(
                f"The {cls.format_name} table {path} can't be read exactly: {cause}. If files of "
                "its snapshot were removed during the run, run again. Otherwise read it with a SQL "
                "query, or export it as Parquet."
            ) from None
