"""SQLite, Trino and any other database that has a SQLAlchemy dialect."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, NoSuchModuleError, OperationalError, StatementError

from offab.errors import InputError
from offab.runtime.paths import stat_or_none
from offab.sources.databases.query import (
    Query,
    describe_error,
    translate_connection_errors,
    translate_query_errors,
)
from offab.sources.databases.rows import RowReader, Rows
from offab.sources.formats.reader import Reader, normalize_column_name
from offab.sources.time_range import DAY


@contextmanager
def query_dialect(url: sa.URL, query: Query) -> Iterator[Reader]:
    backend = url.get_backend_name()
    with (
        _connect(url, query.clock) as connection,
        translate_query_errors(url, query, StatementError),
    ):
        try:
            parameters = _choose_parameters(connection, backend, query)
            streaming = connection.execution_options(stream_results=True)
            with streaming.execute(sa.text(query.sql), parameters) as result:
                columns = list(result.keys())

                def fetch_rows(row_count: int) -> Rows:
                    rows = result.fetchmany(row_count)
                    if backend not in ("sqlite", "trino"):
                        _reject_shifted_rows(query, columns, rows)
                    return rows

                yield RowReader(query.name, columns, fetch_rows)
        except OperationalError as error:
            if backend == "sqlite":
                raise
            # Elsewhere this class means a lost connection, a deadlock or a timeout.
            cause = describe_error(error, url)
            raise ConnectionError(f"{query.name} was interrupted: {cause}") from None


def _connect(url: sa.URL, clock: str) -> sa.Connection:
    """Return a connection that is read-only if it is to SQLite, and never commits."""
    backend = url.get_backend_name()
    if backend == "sqlite" and not (url.database and stat_or_none(Path(url.database))):
        raise InputError(f"The database {url.database} doesn't exist. Correct its url.")
    connect_args = {"timezone": clock} if backend == "trino" else {}
    try:
        with translate_connection_errors(url, DBAPIError):
            engine = sa.create_engine(url, poolclass=sa.NullPool, connect_args=connect_args)
            connection = engine.connect()
    except (NoSuchModuleError, ImportError) as error:
        remedy = "Install offab's extra 'trino'." if backend == "trino" else "Install it."
        raise InputError(f"No driver for {url.drivername}: {error}. {remedy}") from None
    if backend == "sqlite":
        connection.exec_driver_sql("PRAGMA query_only = ON")
    return connection


def _choose_parameters(connection: sa.Connection, backend: str, query: Query) -> Mapping[str, Any]:
    """Return :start and :end, as aware times for a column that has a time zone.

    The session's zone is unknown, except in Trino, so no other column can be compared with those.
    """
    naive_bounds = {name: bound.replace(tzinfo=None) for name, bound in query.bounds.items()}
    if backend == "sqlite":
        return {name: str(bound) for name, bound in naive_bounds.items()}
    if backend == "trino" or not naive_bounds:
        return query.bounds
    statement = sa.text(f"{query.statement}\n").columns().subquery("probed")
    probe = sa.select(sa.text("*")).select_from(statement).limit(1)
    # Naive bounds may shift the range by the session's offset, which the wider ones cover.
    wider_bounds = {"start": naive_bounds["start"] - DAY, "end": naive_bounds["end"] + DAY}
    for bounds in (naive_bounds, wider_bounds):
        result = connection.execute(probe, bounds)
        if rows := result.fetchall():
            is_aware = _list_aware_times(query, list(result.keys()), rows)
            return query.bounds if is_aware else naive_bounds
    return naive_bounds


def _reject_shifted_rows(query: Query, columns: Sequence[str], rows: Rows) -> None:
    """Some drivers drop the offset of a bound, which shifts the range."""
    if not query.time_range:
        return
    start, end = query.time_range
    for time in _list_aware_times(query, columns, rows):
        if not start <= time <= end:
            raise InputError(
                f"{query.name}: the column '{query.time_column}' holds {time}, which isn't between "
                f":start ({start}) and :end ({end}), so rows would be lost at the window's edge. "
                "Convert it to UTC with no time zone in the query, and set log.clock to UTC."
            )


def _list_aware_times(query: Query, columns: Sequence[str], rows: Rows) -> list[datetime]:
    """Return the values of the query's time column that have a time zone."""
    names, name = list(map(normalize_column_name, columns)), query.time_column or ""
    if normalize_column_name(name) not in names:
        return []
    index = names.index(normalize_column_name(name))
    return [row[index] for row in rows if getattr(row[index], "tzinfo", None)]
