"""DuckDB, through its own Arrow interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import URL

from offab.errors import InputError
from offab.sources.databases.query import (
    Query,
    StreamReader,
    describe_error,
    quote_text,
    translate_query_errors,
    translate_stream_errors,
)
from offab.sources.formats.reader import Reader

_BATCH_ROWS = 2**16


@contextmanager
def query_duckdb(url: URL, query: Query) -> Iterator[Reader]:
    import duckdb

    file = None if url.database == ":memory:" else url.database
    config: dict[str, Any] = {"autoinstall_known_extensions": False, **url.query}
    try:
        connection = duckdb.connect(file or ":memory:", read_only=bool(file), config=config)
    except duckdb.Error as error:
        raise InputError(
            f"Can't open {file}: {describe_error(error, url)}. Correct the database's url, or "
            "close the connection that has it open for writing."
        ) from None
    with translate_query_errors(url, query, duckdb.Error), connection:
        connection.execute(f"SET TimeZone = {quote_text(query.clock)}")
        result = connection.sql(query.render(lambda bound: f"CAST('{bound}' AS TIMESTAMPTZ)"))
        if result is None:
            raise InputError(f"{query.name} returns no table. Write a SELECT statement.")
        stream = result.to_arrow_reader(_BATCH_ROWS)
        batches = translate_stream_errors(url, query, stream)
        yield StreamReader(query.name, stream.schema.names, batches)
