"""Runs a query on each kind of database, and streams its result as Arrow batches.

Each function in `_CONNECTORS` imports its driver, connects, and yields a `Reader`. The edges of a
day must reach the database as instants, whatever the session's time zone.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

from sqlalchemy import URL

from offab.sources.databases import adbc, clickhouse, duckdb_files, redshift, sqlalchemy_dialects
from offab.sources.databases.query import Query
from offab.sources.formats.reader import Reader

_CONNECTORS: dict[str, Callable[[URL, Query], AbstractContextManager[Reader]]] = {
    "postgresql": adbc.query_postgresql,
    "snowflake": adbc.query_snowflake,
    "bigquery": adbc.query_bigquery,
    "redshift": redshift.query_redshift,
    "clickhouse": clickhouse.query_clickhouse,
    "clickhousedb": clickhouse.query_clickhouse,
    "duckdb": duckdb_files.query_duckdb,
}


def execute_query(url: URL, query: Query) -> AbstractContextManager[Reader]:
    """Return a context manager that runs `query`, yields its reader, and never commits.

    It raises ConnectionError for a failure that a retry may fix, and InputError for any other.
    """
    return _CONNECTORS.get(url.get_backend_name(), sqlalchemy_dialects.query_dialect)(url, query)
