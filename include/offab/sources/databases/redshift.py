"""Redshift, through psycopg and a cursor on the server.

It speaks PostgreSQL's protocol, but lacks the binary COPY of the ADBC driver and the settings that
SQLAlchemy's PostgreSQL dialect asks for.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from sqlalchemy import URL

from offab.sources.databases.adbc import build_libpq_conninfo
from offab.sources.databases.query import (
    Query,
    import_driver,
    quote_text,
    translate_connection_errors,
    translate_query_errors,
)
from offab.sources.databases.rows import RowReader, Rows
from offab.sources.formats.reader import Reader

_DEFAULT_PORT = 5439
_FETCH_STATEMENT = "FETCH FORWARD 1000 FROM offab_rows"  # the most that a single node allows


@contextmanager
def query_redshift(url: URL, query: Query) -> Iterator[Reader]:
    psycopg = import_driver("psycopg", url, "postgres")
    with translate_connection_errors(url, psycopg.Error):
        # Redshift's default encoding is named UNICODE, which psycopg doesn't know.
        connection = psycopg.connect(
            build_libpq_conninfo(url.set(port=url.port or _DEFAULT_PORT)),
            client_encoding="utf8",
            prepare_threshold=None,
        )
    with translate_query_errors(url, query, psycopg.Error), closing(connection):
        connection.read_only = True
        connection.execute(f"SET timezone TO {quote_text(query.clock)}")
        sql = query.render(lambda bound: f"CAST('{bound}' AS timestamptz)")
        cursor = connection.execute(f"DECLARE offab_rows CURSOR FOR\n{sql}")
        first_rows = cursor.execute(_FETCH_STATEMENT).fetchall()

        def fetch_rows(row_count: int) -> Rows:
            rows: list[Any] = first_rows.copy()
            first_rows.clear()
            while len(rows) < row_count and (more := cursor.execute(_FETCH_STATEMENT).fetchall()):
                rows += more
            return rows

        yield RowReader(query.name, [column.name for column in cursor.description], fetch_rows)
