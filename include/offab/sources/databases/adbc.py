"""PostgreSQL, Snowflake and BigQuery, through their ADBC drivers."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import URL
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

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
from offab.sources.formats.reader import Reader, normalize_column_name

_SNOWFLAKE_PREFIX, _BIGQUERY_PREFIX = "adbc.snowflake.sql.", "adbc.bigquery.sql."
# The driver's option, without its prefix, for each parameter of a URL or an Airflow connection.
_SNOWFLAKE_OPTIONS = {
    **{name: name for name in ("account", "warehouse", "role", "region", "schema")},
    **{name: f"uri.{name}" for name in ("host", "port", "protocol")},
    "database": "db",
    "token": "client_option.auth_token",
}
_SNOWFLAKE_AUTH_TYPES = {
    "snowflake": "auth_snowflake",
    "snowflake_jwt": "auth_jwt",
    "oauth": "auth_oauth",
    "programmatic_access_token": "auth_pat",
}
# The drivers download this many batches ahead. Their default of 200 may hold the whole result.
_QUEUE_SIZE = "4"


@contextmanager
def query_postgresql(url: URL, query: Query) -> Iterator[Reader]:
    dbapi = import_driver("adbc_driver_postgresql.dbapi", url, "postgres")
    with translate_connection_errors(url, dbapi.Error):
        connection = dbapi.connect(build_libpq_conninfo(url))
    with _open_cursor(dbapi, connection, url, query) as cursor:
        cursor.execute("SET TRANSACTION READ ONLY")
        cursor.execute(f"SET LOCAL TIME ZONE {quote_text(query.clock)}")
        cursor.execute(query.render(lambda bound: f"CAST('{bound}' AS timestamptz)"))
        stream = cursor.fetch_record_batch()
        batches = map(_parse_numeric_columns, translate_stream_errors(url, query, stream))
        yield StreamReader(query.name, stream.schema.names, batches)


@contextmanager
def query_snowflake(url: URL, query: Query) -> Iterator[Reader]:
    dbapi = import_driver("adbc_driver_snowflake.dbapi", url, "snowflake")
    with translate_connection_errors(url, dbapi.Error):
        connection = dbapi.connect(db_kwargs=build_snowflake_options(url))
    with _open_cursor(dbapi, connection, url, query) as cursor:
        cursor.adbc_statement.set_options(**{"adbc.rpc.result_queue_size": _QUEUE_SIZE})
        cursor.execute(f"ALTER SESSION SET TIMEZONE = {quote_text(query.clock)}")
        cursor.execute(query.render(lambda bound: f"CAST('{bound.isoformat()}' AS TIMESTAMP_LTZ)"))
        yield _read_result(cursor, url, query)


@contextmanager
def query_bigquery(url: URL, query: Query) -> Iterator[Reader]:
    """BigQuery can't compare a TIMESTAMP with a DATETIME, so bounds take the column's type."""
    dbapi = import_driver("adbc_driver_bigquery.dbapi", url, "bigquery")
    with translate_connection_errors(url, dbapi.Error):
        connection = dbapi.connect(db_kwargs=build_bigquery_options(url), autocommit=True)
    with _open_cursor(dbapi, connection, url, query) as cursor:
        is_naive = bool(query.time_range) and _has_naive_time_column(dbapi, cursor, query)
        cursor.execute(query.render(_to_datetime if is_naive else _to_timestamp))
        yield _read_result(cursor, url, query)


def build_libpq_conninfo(url: URL) -> str:
    """Return libpq's keyword/value string for `url`."""
    _, options = PGDialect_psycopg().create_connect_args(url)
    escaped = {
        key: str(value).replace("\\", "\\\\").replace("'", "\\'") for key, value in options.items()
    }
    return " ".join(f"{key}='{value}'" for key, value in escaped.items())


def build_snowflake_options(url: URL) -> dict[str, str]:
    """Return the driver's options for snowflake://USER:PASSWORD@ACCOUNT/DATABASE/SCHEMA."""
    database, _, schema = (url.database or "").partition("/")
    parameters = _get_parameters(url)
    parameters = {"account": url.host, "database": database, "schema": schema} | parameters
    options = {
        option: parameters[name]
        for name, option in _SNOWFLAKE_OPTIONS.items()
        if parameters.get(name)
    }
    authenticator, password = parameters.get("authenticator", "snowflake").lower(), url.password
    if private_key := _read_private_key(parameters):
        options["client_option.jwt_private_key_pkcs8_value"] = private_key
        if passphrase := parameters.get("private_key_file_pwd") or password:
            options["client_option.jwt_private_key_pkcs8_password"] = passphrase
        authenticator, password = "snowflake_jwt", None
    if authenticator not in _SNOWFLAKE_AUTH_TYPES:
        raise InputError(
            f"Snowflake's authenticator '{authenticator}' isn't one of "
            f"{', '.join(_SNOWFLAKE_AUTH_TYPES)}. Use one, or set the driver's adbc.* options."
        )
    options["auth_type"] = _SNOWFLAKE_AUTH_TYPES[authenticator]
    if authenticator == "programmatic_access_token" and password:
        options.setdefault("client_option.auth_token", password)
    credentials = {"username": url.username, "password": password}
    return _build_options(url, _SNOWFLAKE_PREFIX, options) | {
        key: value for key, value in credentials.items() if value
    }


def build_bigquery_options(url: URL) -> dict[str, str]:
    """Return the driver's options for bigquery://PROJECT/DATASET."""
    parameters = _get_parameters(url)
    for name in ("impersonation_chain", "key_secret_name", "credential_config_file"):
        if name in parameters:
            raise InputError(
                f"The BigQuery connection sets {name}, which its ADBC driver can't use. Give "
                "key_path or keyfile_dict, or rely on Application Default Credentials."
            )
    options = {
        "project_id": parameters.get("project") or url.host,
        "dataset_id": url.database,
        "location": parameters.get("location"),
    }
    key_file = parameters.get("credentials_path") or parameters.get("key_path")
    if credentials := key_file or parameters.get("keyfile_dict"):
        kind = "file" if key_file else "string"
        options["auth_type"] = f"{_BIGQUERY_PREFIX}auth_type.json_credential_{kind}"
        options["auth_credentials"] = credentials
    return _build_options(url, _BIGQUERY_PREFIX, options)


@contextmanager
def _open_cursor(dbapi: Any, connection: Any, url: URL, query: Query) -> Iterator[Any]:
    with translate_query_errors(url, query, dbapi.Error), connection, connection.cursor() as cursor:
        yield cursor


def _read_result(cursor: Any, url: URL, query: Query) -> Reader:
    stream = cursor.fetch_record_batch()
    return StreamReader(
        query.name, stream.schema.names, translate_stream_errors(url, query, stream)
    )


def _get_parameters(url: URL) -> dict[str, Any]:
    return {name: value for name, value in url.query.items() if value}


def _build_options(url: URL, prefix: str, options: dict[str, Any]) -> dict[str, str]:
    """Prefix the options that have a value, and add the URL's own adbc.* parameters."""
    overrides = {name: str(value) for name, value in url.query.items() if name.startswith("adbc.")}
    return {prefix + name: value for name, value in options.items() if value} | overrides


def _read_private_key(parameters: dict[str, Any]) -> str | None:
    """Return the key as PEM. Airflow stores it as PEM or as the base64 encoding of that."""
    if path := parameters.get("private_key_file"):
        try:
            return Path(path).read_text()
        except OSError as error:
            raise InputError(f"Snowflake's private_key_file can't be read: {error}.") from None
    content = parameters.get("private_key_content")
    return base64.b64decode(content).decode() if content and "-----" not in content else content


def _has_naive_time_column(dbapi: Any, cursor: Any, query: Query) -> bool:
    """Ask for no rows, which scans no data. A string literal is coerced to either type."""
    probe = replace(
        query, statement=f"SELECT * FROM (\n{query.statement}\n) LIMIT 0", is_count=False
    )
    try:
        cursor.execute(probe.render(lambda bound: f"'{bound.date()}'"))
    except dbapi.Error:  # the query itself then reports any fault of its own
        return False
    return any(
        field.type == pa.date32() or (pa.types.is_timestamp(field.type) and not field.type.tz)
        for field in cursor.fetch_record_batch().schema
        if normalize_column_name(field.name) == normalize_column_name(query.time_column or "")
    )


def _to_timestamp(bound: datetime) -> str:
    return f"TIMESTAMP '{bound}'"


def _to_datetime(bound: datetime) -> str:
    return f"DATETIME '{bound.replace(tzinfo=None)}'"


def _parse_numeric_columns(batch: pa.RecordBatch) -> pa.RecordBatch:
    return pa.record_batch(list(map(_parse_numeric, batch.columns)), names=batch.schema.names)


def _parse_numeric(array: pa.Array) -> pa.Array:
    """The driver returns PostgreSQL's NUMERIC as text. Integers keep all their digits."""
    if pa.types.is_list(array.type) and isinstance(array.type.value_type, pa.OpaqueType):
        values = _parse_numeric(array.values)
        return pa.ListArray.from_arrays(array.offsets, values, mask=array.is_null())
    if not (isinstance(array.type, pa.OpaqueType) and array.type.type_name == "numeric"):
        return array
    if not pc.any(pc.match_substring(array.storage, ".")).as_py():
        with suppress(pa.ArrowInvalid):  # raised for NaN and infinity
            return array.storage.cast(pa.decimal128(38, 0))
    return array.storage.cast(pa.float64())
