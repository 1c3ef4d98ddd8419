"""A query with its time range, the reader of its result, and its errors."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from importlib import import_module
from itertools import chain
from types import ModuleType
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa
from sqlalchemy import URL

from offab.errors import InputError
from offab.sources.formats.arrow_types import to_plain_column
from offab.sources.formats.reader import FieldPath, Reader, regroup_batches, to_sample
from offab.sources.time_range import TimeRange

# As in SQLAlchemy's text(): a cast such as x::start isn't a parameter, and \: is a colon.
_PARAMETER_PATTERN = re.compile(r"(?<![:\w\\]):(start|end)\b(?!:)")
# Connection errors from a running server, which a retry can't fix.
_PERMANENT_ERROR = re.compile(
    "authenticat|does not exist|no password|pg_hba|invalid|denied|incorrect|credentials"
    "|unknown.database",
    re.I,
)
_TRANSIENT_ERROR = re.compile(
    "terminating connection|server closed|connection (reset|refused|lost|broken)|timed out"
    "|due to (statement timeout|conflict)|deadlock|SSL SYSCALL|unexpected EOF",
    re.I,
)


@dataclass(frozen=True)
class Query:
    """A statement, and the time range that its :start and :end stand for.

    Attributes:
        name: Identifies the query in messages.
        clock: The time zone in which a column with no time zone is compared.
        time_column: The result's timestamp column, if it has one.
        is_count: Whether to return only the number of the statement's rows.
    """

    name: str
    statement: str
    time_range: TimeRange | None
    clock: str
    time_column: str | None = None
    is_count: bool = False

    @property
    def sql(self) -> str:
        """The text to execute, which still has its parameters."""
        counted = f"SELECT count(*) AS n FROM (\n{self.statement}\n) counted"
        return counted if self.is_count else self.statement

    @property
    def bounds(self) -> dict[str, datetime]:
        """`start` and `end` as aware times in `clock`. Empty if there is no time range."""
        bounds = self.time_range._asdict() if self.time_range else {}
        return {name: bound.astimezone(ZoneInfo(self.clock)) for name, bound in bounds.items()}

    def render(self, to_literal: Callable[[datetime], str]) -> str:
        """Return `sql` with `to_literal` of each bound in place of its parameter."""
        bounds = self.bounds
        sql = _PARAMETER_PATTERN.sub(
            lambda match: to_literal(bounds[match[1]]) if bounds else match[0], self.sql
        )
        return sql.replace("\\:", ":")


class StreamReader(Reader):
    """A query's result, which can be read only once."""

    def __init__(self, name: str, columns: list[str], batches: Iterable[pa.RecordBatch]) -> None:
        super().__init__(name, columns)
        batches = filter(len, batches)
        self._first_batch = next(batches, None)
        self._batches = chain(filter(None, [self._first_batch]), batches)

    def _sample_values(self, column: str) -> list[Any]:
        if self._first_batch is None:
            return []
        table = pa.table({column: to_plain_column(self._first_batch[column])})
        return to_sample(iter([table]), column)

    def _read_tables(self, paths: list[FieldPath], batch_size: int) -> Iterator[pa.Table]:
        columns = list(dict.fromkeys(path[0] for path in paths))
        return regroup_batches((batch.select(columns) for batch in self._batches), batch_size)


def import_driver(module: str, url: URL, extra: str) -> ModuleType:
    """Return a driver's module, or raise InputError that names the extra which installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"No driver for {url.get_backend_name()}: {error}. Install offab's extra '{extra}'."
        ) from None


@contextmanager
def translate_connection_errors(url: URL, *error_types: type[Exception]) -> Iterator[None]:
    """Raise a failure to connect as InputError if the server refused, or else ConnectionError."""
    try:
        yield
    except error_types as error:
        message = f"Can't connect to {url.set(query={})}: {describe_error(error, url)}"
        if _PERMANENT_ERROR.search(str(error)):
            raise InputError(f"{message}. Correct the database's url or connection.") from None
        raise ConnectionError(message) from None


@contextmanager
def translate_query_errors(url: URL, query: Query, *error_types: type[Exception]) -> Iterator[None]:
    """Raise a driver's error as ConnectionError if it is transient, or else as InputError."""
    try:
        yield
    except error_types as error:
        if isinstance(error, MemoryError):
            raise
        cause = describe_error(error, url)
        if _TRANSIENT_ERROR.search(cause):
            raise ConnectionError(f"{query.name} was interrupted: {cause}") from None
        raise InputError(f"{query.name} failed: {cause}. Correct the query.") from None


def translate_stream_errors(
    url: URL, query: Query, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Yield `batches`. An Arrow stream reports its producer's errors with Arrow's own types."""
    with translate_query_errors(url, query, OSError, pa.ArrowException):
        yield from batches


def describe_error(error: BaseException, url: URL) -> str:
    """Return the first line of the driver's message, with the password redacted."""
    cause = str(getattr(error, "orig", error)).strip().split("\n")[0]
    return cause.replace(url.password, "***") if url.password else cause


def quote_text(text: str) -> str:
    """Return `text` as a SQL string literal."""
    return "'" + text.replace("'", "''") + "'"
