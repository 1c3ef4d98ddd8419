"""ClickHouse, as an Arrow stream over HTTP. Its SQLAlchemy dialect buffers the whole result."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from sqlalchemy import URL

from offab.errors import InputError
from offab.sources.databases.query import (
    Query,
    StreamReader,
    import_driver,
    quote_text,
    translate_connection_errors,
    translate_query_errors,
    translate_stream_errors,
)
from offab.sources.formats.reader import Reader


@contextmanager
def query_clickhouse(url: URL, query: Query) -> Iterator[Reader]:
    driver = import_driver("clickhouse_connect", url, "clickhouse")
    driver_error = driver.driver.exceptions.ClickHouseError
    if url.drivername.endswith(("+native", "+asynch")):
        raise InputError(
            f"{url.drivername} is ClickHouse's native protocol, and offab uses HTTP. Write "
            "clickhouse://USER:${PASSWORD}@HOST:8123/DATABASE."
        )
    with translate_connection_errors(url, driver_error):
        client = driver.get_client(
            host=url.host,
            port=url.port,
            username=url.username,
            password=url.password or "",
            database=url.database,
            secure=url.query.get("secure", url.query.get("protocol") == "https"),
            generic_args={
                name: value
                for name, value in url.query.items()
                if name not in ("secure", "protocol")
            },
        )
    # Every ClickHouse timestamp is an instant. Its time zone only decides the result of toDate().
    sql = query.render(
        lambda bound: f"toDateTime({bound.timestamp():.0f}, {quote_text(query.clock)})"
    )
    with (
        translate_query_errors(url, query, driver_error),
        closing(client),
        client.query_arrow_stream(sql) as stream,
    ):
        batches = translate_stream_errors(url, query, stream.gen)
        yield StreamReader(query.name, stream.gen.schema.names, batches)
