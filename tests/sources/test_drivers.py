"""What offab sends to the warehouses that no test can start, and the types that drivers return."""

import base64
import json
import os
import sys
from dataclasses import replace
from datetime import date
from decimal import Decimal
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from unittest.mock import MagicMock

import adbc_driver_bigquery
import adbc_driver_snowflake
import pyarrow as pa
import pytest
import sqlalchemy as sa

from offab.config.database import Database
from offab.config.projects import export_connections
from offab.errors import InputError
from offab.sources.databases import execute_query
from offab.sources.databases.adbc import build_bigquery_options, build_snowflake_options
from offab.sources.databases.query import Query
from offab.sources.databases.sqlalchemy_dialects import query_dialect
from offab.sources.time_range import TimeRange
from tests.log.builders import make_log
from tests.sources.mock_servers import serve_on_loopback
from tests.sources.stores import QUERY, SqlStore

SEOUL_DAY = TimeRange.from_days(date(2026, 3, 2), date(2026, 3, 2), "Asia/Seoul")
DAY_QUERY = Query("the query", QUERY, SEOUL_DAY, "Asia/Seoul", "timestamp")
PRIVATE_KEY = "-----BEGIN PRIVATE KEY-----\nnot+a/key\n-----END PRIVATE KEY-----\n"


def read_result(reader_context):
    with reader_context as reader:
        return pa.concat_tables(reader.read_batches(reader.columns))


def record_statements(monkeypatch, driver, timestamp_type):
    """Replace the driver's `connect`, and return the mock that records each statement."""
    table, cursor = pa.table({"TIMESTAMP": pa.array([0], timestamp_type)}), MagicMock()
    cursor.fetch_record_batch.side_effect = table.to_reader
    connection = MagicMock()
    connection.cursor().__enter__.return_value = cursor
    monkeypatch.setattr(f"{driver}.dbapi.connect", lambda **options: connection)
    return cursor.execute


@pytest.mark.parametrize(
    ("timestamp_type", "expected_bound"),
    [
        (pa.timestamp("us", "UTC"), "TIMESTAMP '2026-03-02 00:00:00+09:00'"),
        (pa.int64(), "TIMESTAMP '2026-03-02 00:00:00+09:00'"),
        (pa.timestamp("us"), "DATETIME '2026-03-02 00:00:00'"),
    ],
)
def test_bigquery_bounds_have_the_type_of_the_column(monkeypatch, timestamp_type, expected_bound):
    execute = record_statements(monkeypatch, "adbc_driver_bigquery", timestamp_type)
    assert len(read_result(execute_query(sa.make_url("bigquery://shop/recs"), DAY_QUERY))) == 1
    probe, statement = (call.args[0] for call in execute.call_args_list)
    assert probe.endswith("LIMIT 0") and f"timestamp >= {expected_bound} AND" in statement


def test_snowflake_bounds_are_instants_in_the_zone_of_the_clock(monkeypatch):
    execute = record_statements(monkeypatch, "adbc_driver_snowflake", pa.timestamp("ns"))
    read_result(execute_query(sa.make_url("snowflake://ana:secret@shop/db"), DAY_QUERY))
    session, statement = (call.args[0] for call in execute.call_args_list)
    assert session == "ALTER SESSION SET TIMEZONE = 'Asia/Seoul'"
    assert ">= CAST('2026-03-02T00:00:00+09:00' AS TIMESTAMP_LTZ) AND" in statement


def test_clickhouse_is_streamed(monkeypatch):
    client, batch = MagicMock(), pa.record_batch({"timestamp": [0]})
    batches = iter([batch] * 100)
    stream = pa.RecordBatchReader.from_batches(batch.schema, batches)
    client.query_arrow_stream().__enter__.return_value = SimpleNamespace(gen=stream)
    monkeypatch.setattr("clickhouse_connect.get_client", lambda **options: client)
    with execute_query(sa.make_url("clickhouse://ana@warehouse/db"), DAY_QUERY) as reader:
        assert len(next(reader.read_batches(["timestamp"], 2))) == 2
        assert len(list(batches)) > 90
    start = int(SEOUL_DAY.start.timestamp())
    assert f">= toDateTime({start}, 'Asia/Seoul')" in client.query_arrow_stream.call_args.args[0]


class TrinoHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        statement = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.requests.append((self.headers["X-Trino-Time-Zone"], statement))
        signature = {"rawType": "bigint", "arguments": []}
        columns = [{"name": "item_id", "type": "bigint", "typeSignature": signature}]
        result = {"id": "1", "infoUri": "", "stats": {}, "columns": columns, "data": [[7]]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(result).encode())


def test_trino_gets_instants_and_the_zone_of_the_clock():
    with serve_on_loopback(TrinoHandler) as server:
        server.requests = []
        url = sa.make_url(f"trino://ana@127.0.0.1:{server.server_port}/lake/recs")
        assert read_result(execute_query(url, DAY_QUERY)).to_pydict() == {"item_id": [7]}
    timezone, statement = server.requests[-1]
    assert timezone == "Asia/Seoul"
    assert "TIMESTAMP '2026-03-02 00:00:00.000000 Asia/Seoul'" in statement


def resolve_airflow_connection(root, monkeypatch, **fields):
    """Export a connection twice, as the tasks of one process do, and return its URL."""
    from airflow.sdk import Connection

    address = Connection(conn_id="warehouse", **fields).get_uri()
    monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", address)
    monkeypatch.setenv("OFFAB_CONN_WAREHOUSE", "")
    monkeypatch.delenv("OFFAB_CONN_WAREHOUSE")
    database = Database(connection="warehouse")
    url_outside_airflow = database.resolve_url(root)
    for _ in range(2):
        export_connections(
            [database], lambda name: Connection.from_uri(os.environ["AIRFLOW_CONN_WAREHOUSE"], name)
        )
    assert os.environ["AIRFLOW_CONN_WAREHOUSE"] == address
    assert database.resolve_url(root) == url_outside_airflow
    return url_outside_airflow


@pytest.mark.parametrize("key", [PRIVATE_KEY, base64.b64encode(PRIVATE_KEY.encode()).decode()])
def test_a_snowflake_connection_keeps_its_private_key(tmp_path, monkeypatch, key):
    extra = {"account": "shop", "database": "db", "role": "reader", "private_key_content": key}
    fields = {"login": "ana", "password": "p@ss", "schema": "recs", "extra": json.dumps(extra)}
    url = resolve_airflow_connection(tmp_path, monkeypatch, conn_type="snowflake", **fields)
    option = adbc_driver_snowflake.DatabaseOptions
    assert build_snowflake_options(url) == {
        "username": "ana",
        option.ACCOUNT.value: "shop",
        option.DATABASE.value: "db",
        option.SCHEMA.value: "recs",
        option.ROLE.value: "reader",
        option.AUTH_TYPE.value: adbc_driver_snowflake.AuthType.JWT.value,
        option.JWT_PRIVATE_KEY_VALUE.value: PRIVATE_KEY,
        option.JWT_PRIVATE_KEY_PASSWORD.value: "p@ss",
    }


def test_a_snowflake_url():
    url = sa.make_url("snowflake://ana:secret@shop/db/recs?warehouse=small")
    option = adbc_driver_snowflake.DatabaseOptions
    assert build_snowflake_options(url) == {
        "username": "ana",
        "password": "secret",
        option.ACCOUNT.value: "shop",
        option.DATABASE.value: "db",
        option.SCHEMA.value: "recs",
        option.WAREHOUSE.value: "small",
        option.AUTH_TYPE.value: adbc_driver_snowflake.AuthType.SNOWFLAKE.value,
    }


@pytest.mark.parametrize("conn_type", ["gcpbigquery", "google_cloud_platform"])
def test_a_bigquery_connection_keeps_its_key(tmp_path, monkeypatch, conn_type):
    extra = json.dumps({"project": "shop", "keyfile_dict": {"type": "service_account"}})
    url = resolve_airflow_connection(tmp_path, monkeypatch, conn_type=conn_type, extra=extra)
    option = adbc_driver_bigquery.DatabaseOptions
    assert url.drivername == "bigquery"
    assert build_bigquery_options(url) == {
        option.PROJECT_ID.value: "shop",
        option.AUTH_TYPE.value: option.AUTH_VALUE_JSON_CREDENTIAL_STRING.value,
        option.AUTH_CREDENTIALS.value: '{"type": "service_account"}',
    }


@pytest.mark.parametrize(
    ("conn_type", "extra"), [("redshift", {}), ("postgres", {"redshift": True})]
)
def test_a_redshift_connection_is_not_sent_to_postgresql(tmp_path, monkeypatch, conn_type, extra):
    fields = {"conn_type": conn_type, "host": "cluster", "extra": json.dumps(extra)}
    assert resolve_airflow_connection(tmp_path, monkeypatch, **fields).drivername == "redshift"


def test_a_missing_driver_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "adbc_driver_snowflake.dbapi", None)
    with pytest.raises(InputError, match="Install offab's extra 'snowflake'"):
        read_result(execute_query(sa.make_url("snowflake://ana@shop/db"), DAY_QUERY))


@pytest.mark.services
@pytest.mark.parametrize("has_offsets", [True, False])
def test_any_dialect_gets_the_whole_day_in_any_session_zone(postgres_url, has_offsets):
    """PostgreSQL's dialect stands in for those that have no connector of their own."""
    log = make_log()
    local_times = log.timestamp.dt.tz_convert("Asia/Seoul")
    SqlStore(postgres_url).append(
        log if has_offsets else log.assign(timestamp=local_times.dt.tz_localize(None))
    )
    url = sa.make_url(f"{postgres_url}?options=-c+TimeZone=America/Lima")
    rows = read_result(query_dialect(url, DAY_QUERY))
    assert rows["request_id"].to_pylist() == log.request_id[local_times.dt.day == 2].tolist()
    count = read_result(query_dialect(url, replace(DAY_QUERY, is_count=True)))
    assert count[0].to_pylist() == [len(rows)]


@pytest.mark.services
def test_postgresql_numerics_are_numbers_and_keep_the_digits_of_ids(postgres_url):
    statement = f"SELECT {2**64 - 1}::numeric AS id, 0.25::numeric AS p, '{{}}'::jsonb AS context"
    rows = read_result(execute_query(sa.make_url(postgres_url), Query("q", statement, None, "UTC")))
    assert rows.to_pylist() == [{"id": Decimal(2**64 - 1), "p": 0.25, "context": "{}"}]


@pytest.mark.services
@pytest.mark.parametrize(
    ("value", "error"),
    [("1 / (9999 - i)", InputError), ("pg_terminate_backend(pg_backend_pid())", ConnectionError)],
)
def test_an_error_in_the_middle_of_a_stream_is_raised(postgres_url, value, error):
    query = Query("the query", f"SELECT {value} FROM generate_series(1, 9999) i", None, "UTC")
    with pytest.raises(error, match="the query"):
        read_result(execute_query(sa.make_url(postgres_url), query))
