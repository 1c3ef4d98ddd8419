"""Stores a table in each kind of source, and changes it as that source's writers do."""

from contextlib import closing
from uuid import uuid4

import duckdb
import fsspec
import pandas as pd
import pyarrow as pa
import sqlalchemy as sa
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.transforms import DayTransform
from pyiceberg.utils.config import Config

QUERY = "SELECT * FROM shown WHERE timestamp >= :start AND timestamp < :end"


def to_arrow(frame):
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    fields = [
        field.with_type(pa.timestamp("us", field.type.tz))
        if pa.types.is_timestamp(field.type)
        else field
        for field in table.schema
    ]
    return table.cast(pa.schema(fields))


def create_catalog(directory):
    catalog = SqlCatalog(
        "test", uri=f"sqlite:///{directory}/catalog.db", warehouse=f"file://{directory}"
    )
    catalog.create_namespace_if_not_exists("recs")
    return catalog


def configure_catalog(directory, monkeypatch):
    """Define the catalog `test` as a user would. PyIceberg reads its configuration on import."""
    monkeypatch.setenv("PYICEBERG_CATALOG__TEST__URI", f"sqlite:///{directory}/catalog.db")
    monkeypatch.setattr("pyiceberg.catalog._ENV_CONFIG", Config())


class FileStore:
    """One file for each commit, which a change rewrites."""

    def __init__(self, directory, file_format):
        self.settings = {"path": f"{directory}/shown-{uuid4().hex}"}
        self._filesystem, self._format, self._files = (
            fsspec.url_to_fs(directory)[0],
            file_format,
            {},
        )

    def append(self, frame):
        self._write(f"{self.settings['path']}/{len(self._files)}.{self._format}", frame)

    def delete(self, column, value):
        for url, frame in self._files.items():
            self._write(url, frame[frame[column] != value])

    def update(self, column, old_value, new_value):
        for url, frame in self._files.items():
            self._write(url, frame.replace({column: {old_value: new_value}}))

    def compact(self):
        frame = pd.concat(self._files.values())
        self._filesystem.rm(list(self._files))
        self._files = {}
        self.append(frame)

    def _write(self, url, frame):
        self._files[url] = frame
        with fsspec.open(url, "wb") as file:
            getattr(frame, f"to_{self._format}")(file, index=False)


class DeltaStore:
    def __init__(self, directory, partition_by=None, **options):
        self.settings = {"path": f"{directory}/shown-{uuid4().hex}"}
        self._partition_by, self._options = partition_by, options

    @property
    def table(self):
        return DeltaTable(self.settings["path"], **self._options)

    def append(self, frame):
        options = {"mode": "append", "partition_by": self._partition_by, **self._options}
        write_deltalake(self.settings["path"], to_arrow(frame), **options)

    def delete(self, column, value):
        self.table.delete(f"{column} = {value}")

    def update(self, column, old_value, new_value):
        self.table.update(new_values={column: new_value}, predicate=f"{column} = {old_value}")

    def compact(self):
        self.table.optimize.compact()


class IcebergStore:
    def __init__(self, catalog, is_partitioned=False, name="shown"):
        self._catalog, self._is_partitioned, self.table = catalog, is_partitioned, None
        self.settings = {"path": f"{catalog.properties['warehouse']}/recs/{name}"}
        self._name = name
        self.settings["path"] = self.settings["path"].removeprefix("file://")

    def append(self, frame):
        if self.table is None:
            self.table = self._catalog.create_table(f"recs.{self._name}", to_arrow(frame).schema)
            if self._is_partitioned:
                with self.table.update_spec() as spec:
                    spec.add_field("timestamp", DayTransform())
        self.table.append(to_arrow(frame))

    def delete(self, column, value):
        self.table.delete(f"{column} = {value}")

    def update(self, column, old_value, new_value):
        condition = f"{column} = {old_value}"
        rows = self.table.scan(condition).to_pandas().assign(**{column: new_value})
        self.table.overwrite(to_arrow(rows), condition)

    def compact(self):
        self.table.overwrite(self.table.scan().to_arrow())


class SqlStore:
    """`session_options` set a time zone that differs from the log's."""

    def __init__(self, url, session_options=""):
        self.url = url + session_options
        self.settings = {"query": QUERY, "database": {"url": "${LOG_URL}"}}
        self._engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
        self._execute("DROP TABLE IF EXISTS shown")

    def append(self, frame):
        if self._engine.name == "sqlite" and frame.timestamp.dt.tz:  # it has no such type
            frame = frame.assign(timestamp=frame.timestamp.dt.strftime("%FT%TZ"))
            query = QUERY.replace("timestamp", "datetime(timestamp)")
            self.settings |= {"query": query, "clock": "UTC"}
        with self._engine.execution_options(isolation_level="SERIALIZABLE").begin() as connection:
            frame.to_sql("shown", connection, if_exists="append", index=False)

    def delete(self, column, value):
        self._execute(f"DELETE FROM shown WHERE {column} = {value}")

    def update(self, column, old_value, new_value):
        self._execute(f"UPDATE shown SET {column} = {new_value} WHERE {column} = {old_value}")

    def compact(self):
        self._execute("VACUUM")

    def _execute(self, statement):
        with self._engine.connect() as connection:
            connection.exec_driver_sql(statement)


class DuckDbStore(SqlStore):
    def __init__(self, directory):
        self._file = f"{directory}/log.duckdb"
        self.url = f"duckdb:///{self._file}"
        self.settings = {"query": QUERY, "database": {"url": "${LOG_URL}"}}

    def append(self, frame):
        with closing(duckdb.connect(self._file)) as connection:
            connection.register("new_rows", to_arrow(frame))
            connection.execute("CREATE TABLE IF NOT EXISTS shown AS FROM new_rows LIMIT 0")
            connection.execute("INSERT INTO shown FROM new_rows")

    def _execute(self, statement):
        with closing(duckdb.connect(self._file)) as connection:
            connection.execute(statement)
