"""A new kind of source needs only the `TableSource` protocol and a branch in `create_source`."""

import subprocess
import sys
from contextlib import nullcontext

import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

from offab.config.source import SourceSettings
from offab.log.partitions import LogPartition, list_log_partitions
from offab.log.readiness import is_log_ready
from offab.sources.base import Partition, TableSource
from offab.sources.formats.reader import Reader
from offab.sources.tables import read_table
from tests.log.builders import make_log_spec, read_canonical_log, run_quality_checks, write_days


class MemoryReader(Reader):
    def __init__(self, name, table):
        super().__init__(name, table.column_names)
        self._table = table

    def _read_tables(self, paths, batch_size):
        yield self._table


class MemorySource(TableSource):
    name = "memory"

    def __init__(self, table):
        self._table = table

    def list_partitions(self, time_range=None, timezone="UTC"):
        return [
            Partition(name=f"rows from {start}", fingerprint=str(start), locator={"start": start})
            for start in range(0, len(self._table), 100)
        ]

    def open_readers(self, partition, expected_columns):
        table = self._table.slice(partition.locator["start"], 100)
        return {partition.name: nullcontext(MemoryReader(partition.name, table))}


@pytest.fixture
def memory_source(log, monkeypatch):
    source = MemorySource(pa.Table.from_pandas(log))
    for module in ("offab.log.spec", "offab.sources.tables"):
        monkeypatch.setattr(f"{module}.create_source", lambda *arguments: source)


def test_minimal_source_serves_logs_and_tables(tmp_path, log, expected_log, memory_source):
    settings = {"path": "memory", "window_days": 3}
    assert is_log_ready(make_log_spec(tmp_path, settings))
    assert_frame_equal(read_canonical_log(tmp_path, settings), expected_log)
    assert run_quality_checks(tmp_path, settings)[1] is None
    table = pa.concat_tables(read_table("memory", tmp_path, {"item_id": "id"}))
    assert table["item_id"].to_pylist() == log.item_id.tolist()


def test_a_source_with_no_fingerprint_is_never_reused(tmp_path, memory_source, monkeypatch):
    monkeypatch.setattr(MemorySource, "list_partitions", lambda *_: [Partition(name="all")] * 2)
    spec = make_log_spec(tmp_path, "memory")
    partitions = [*list_log_partitions(spec), *list_log_partitions(spec)]
    assert len({partition.fingerprint for partition in partitions}) == 4


def test_read_table_accepts_a_query(tmp_path, log):
    log.to_sql("impressions", f"sqlite:///{tmp_path}/log.db", index=False)
    settings = SourceSettings(
        query="SELECT * FROM impressions", database={"url": "sqlite:///log.db"}
    )
    table = pa.concat_tables(read_table(settings, tmp_path, {"item_id": "id", "p": "number"}))
    assert table.to_pydict() == log[["item_id", "p"]].to_dict("list")


def test_partitions_round_trip_through_json(tmp_path, log):
    write_days(log, tmp_path, "{date}.parquet")
    responses = {"click": {"path": "{date}.parquet", "within_hours": 1}}
    spec = make_log_spec(tmp_path, {"path": "{date}.parquet", "responses": responses})
    for partition in list_log_partitions(spec):
        assert LogPartition.model_validate_json(partition.model_dump_json()) == partition


def test_listing_files_imports_no_numeric_library(tmp_path):
    (tmp_path / "2026-03-01.csv").write_text("item_id\n1\n")
    script = (
        "import datetime, pathlib, sys;"
        "from offab.config.log import LogSettings;"
        "from offab.log import partitions, readiness, spec;"
        "settings = LogSettings(path='{date}.csv');"
        "log_spec = spec.LogSpec(settings, pathlib.Path(), datetime.date(2026, 3, 1), {});"
        "assert readiness.is_log_ready(log_spec) and partitions.list_log_partitions(log_spec);"
        "assert not {'numpy', 'pyarrow', 'sqlalchemy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
