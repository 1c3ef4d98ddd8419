"""Database settings, which name a password only through the environment."""

import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote, unquote

from pydantic import model_validator

from offab.config.base import Settings
from offab.errors import InputError

if TYPE_CHECKING:
    from sqlalchemy import URL

# Extras that Airflow's PostgreSQL and Redshift hooks read, and that the driver would reject.
_HOOK_ONLY_EXTRAS = {
    *("iam", "redshift", "redshift-serverless", "cursor", "aws_conn_id", "azure_conn_id"),
    *("cluster-identifier", "workgroup-name", "sqlalchemy_scheme", "sqlalchemy_query"),
    *("cluster_identifier", "region", "is_serverless", "serverless_work_group", "ssl", "timeout"),
}
_BIGQUERY_CONNECTION_TYPES = ("gcpbigquery", "google_cloud_platform")
# The connection types whose fields and extras `_parse_airflow_connection` knows.
_PARSED_CONNECTION_TYPES = (
    "postgres",
    "sqlite",
    "redshift",
    "snowflake",
    *_BIGQUERY_CONNECTION_TYPES,
)
_VARIABLE_PATTERN = re.compile(r"\$\{(\w+)\}")


class Database(Settings):
    """A SQLAlchemy `url`, in which ${NAME} reads the environment, or an Airflow `connection`."""

    url: str | None = None
    connection: str | None = None

    @model_validator(mode="after")
    def _validate_url_or_connection(self) -> Self:
        if self.url and self.connection:
            raise ValueError("give either url or connection, not both")
        return self

    def resolve_url(self, root: Path) -> URL:
        """Return the URL with variables expanded. Its `str` hides the password.

        A relative path of a SQLite or DuckDB file starts at `root`.
        """
        from sqlalchemy import make_url
        from sqlalchemy.exc import ArgumentError

        template = self.url or ""
        if self.connection:
            variable = get_connection_variable(self.connection)
            variable = (
                variable if variable in os.environ else _get_airflow_variable(self.connection)
            )
            template = f"${{{variable}}}"
        try:
            address = _expand_variables(template)
            url = _parse_airflow_connection(address) if self.connection else make_url(address)
        except ArgumentError, ValueError, KeyError, TypeError:
            raise InputError(f"'{template}' doesn't give a SQLAlchemy URL.") from None
        if url.drivername in ("postgres", "postgresql"):
            return url.set(drivername="postgresql+psycopg")
        is_file = url.get_backend_name() == "sqlite" or (
            url.get_backend_name() == "duckdb" and ":" not in (url.database or "")
        )
        return url.set(database=str(root / url.database)) if is_file and url.database else url


def _get_airflow_variable(connection: str) -> str:
    """Return the name of the environment variable in which Airflow looks for a connection id."""
    return "AIRFLOW_CONN_" + re.sub(r"\W", "_", connection).upper()


def get_connection_variable(connection: str) -> str:
    """Return the name of the variable that a DAG task sets to the connection's resolved URL.

    It differs from Airflow's, whose value Airflow would parse as a connection on its next lookup.
    """
    return _get_airflow_variable(connection).replace("AIRFLOW", "OFFAB", 1)


def get_connection_uri(connection: Any) -> str:
    """Return an Airflow Connection's SQLAlchemy URL, with its password. Tasks and pages use it."""
    from sqlalchemy.exc import ArgumentError

    try:
        url = _parse_airflow_connection(_get_connection_address(connection))
    except ArgumentError, ValueError:
        raise InputError(
            f"The Airflow connection '{connection.conn_id}' doesn't give a SQLAlchemy URL. Give it "
            "the type of its database."
        ) from None
    if connection.conn_type == "redshift" or connection.extra_dejson.get("redshift"):
        url = url.set(drivername="redshift")
    return url.render_as_string(hide_password=False)


def _get_connection_address(connection: Any) -> str:
    """A hook's URI lacks keys and other extras, so it is used only if it has to fetch a token."""
    extra = connection.extra_dejson
    needs_token = extra.get("iam") or extra.get("refresh_token") or extra.get("grant_type")
    if connection.conn_type in _PARSED_CONNECTION_TYPES and not needs_token:
        return connection.get_uri()
    try:
        hook = connection.get_hook()
    except Exception as error:  # Airflow has no class for a missing provider
        if needs_token:
            raise InputError(
                f"The connection '{connection.conn_id}' needs its Airflow provider to fetch a "
                f"token: {error}. Install the provider."
            ) from None
        return connection.get_uri()
    if not hasattr(hook, "get_uri"):
        raise InputError(f"The connection '{connection.conn_id}' isn't to a SQL database.")
    return hook.get_uri()


def _parse_airflow_connection(address: str) -> URL:
    """Parse a connection in Airflow's URI or JSON form, or a SQLAlchemy URL."""
    from sqlalchemy import URL, make_url

    if address.lstrip().startswith("{"):
        fields = json.loads(address)
        components = map(fields.get, ("login", "password", "host", "port", "schema"))
        url, extra = URL.create(fields["conn_type"], *components), fields.get("extra") or {}
    else:
        url = make_url(address.replace("google-cloud-platform:", "gcpbigquery:", 1))
        extra = url.query.get("__extra__") or dict(url.query)
        url = url.set(host=unquote(url.host)) if url.host else url
    extra = json.loads(extra) if isinstance(extra, str) else dict(extra)
    # Connections that Airflow 2 created have keys such as extra__snowflake__account.
    extra = {re.sub(r"^extra__\w+?__", "", key): value for key, value in extra.items()}
    if url.drivername == "sqlite":  # Airflow keeps the file in `host`
        return URL.create("sqlite", database="/".join(filter(None, [url.host, url.database])))
    if url.drivername in _BIGQUERY_CONNECTION_TYPES:
        url = url.set(drivername="bigquery")
    if url.drivername == "snowflake" and "account" in extra and url.database:
        extra.setdefault("schema", url.database)
        url = url._replace(database=None)
    if url.get_backend_name() in ("postgres", "postgresql", "redshift"):
        driver = extra.get("sqlalchemy_scheme") or url.drivername
        if url.get_backend_name() == "redshift" or extra.get("redshift"):
            driver = "redshift"
        extra |= extra.get("sqlalchemy_query") or {}
        url = url.set(drivername="postgresql" if driver == "postgres" else driver)
        extra = {key: value for key, value in extra.items() if key not in _HOOK_ONLY_EXTRAS}
    query = {
        key: json.dumps(value) if isinstance(value, dict) else str(value)
        for key, value in extra.items()
        if value is not None
    }
    return url.set(query=query)


def _expand_variables(template: str) -> str:
    def get_value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"The environment variable {match[1]} isn't set. Set it and rerun.")
        is_whole_url = match.start() == 0
        return os.environ[match[1]] if is_whole_url else quote(os.environ[match[1]], safe="")

    return _VARIABLE_PATTERN.sub(get_value, template)
