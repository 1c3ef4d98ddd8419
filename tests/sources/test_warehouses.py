"""Logs as Spark, Hive and BigQuery write them, whole or in part."""

import gzip
import json
import os
from datetime import date
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from offab import pipeline
from offab.errors import InputError
from offab.log.partitions import list_log_partitions
from offab.log.readiness import is_log_ready
from offab.sources.parsing.timestamps import to_days, to_timestamps
from offab.sources.tables import read_table
from tests.log.builders import (
    as_requests,
    extract_log,
    make_log,
    make_log_spec,
    plan_log_run,
    read_canonical_log,
    run_quality_checks,
    to_nested_records,
    write_days,
)

DAY_CHECK_NAME = "every day of the window has rows"
HIVE = {"path": "logs", "window_days": 3}


def test_int96_is_utc_in_any_zone(tmp_path, log):
    naive = log.assign(timestamp=log.timestamp.dt.tz_localize(None))
    naive.to_parquet(tmp_path / "log", use_deprecated_int96_timestamps=True)
    rows = read_canonical_log(tmp_path, {"path": "log", "timezone": "America/New_York"})
    assert rows.timestamp.tolist() == log.timestamp.tolist()


@pytest.mark.parametrize("zone", ["US/Eastern", "Asia/Kathmandu", "Australia/Lord_Howe"])
def test_zoneinfo_time_zones_convert_correctly_all_year(zone):
    timestamps = pd.date_range("2026-01-01", "2027-01-01", freq="427min", tz="UTC")
    local = timestamps.tz_convert(zone)
    assert to_days(to_timestamps(pa.array(timestamps)), zone).to_pylist() == list(local.date)
    naive = local.tz_localize(None)
    expected = naive.tz_localize(zone, ambiguous=[True] * len(naive))
    assert to_timestamps(pa.array(naive), zone).to_pylist() == list(expected.tz_convert("UTC"))


def test_numeric_ids_are_integers(tmp_path, log, expected_log):
    table = pa.Table.from_pandas(log)
    numeric = pa.array(map(Decimal, log.item_id), pa.decimal128(38, 9))
    pq.write_table(
        table.drop_columns("item_id").append_column("item_id", numeric), tmp_path / "log"
    )
    assert_frame_equal(read_canonical_log(tmp_path, "log"), expected_log)


@pytest.mark.parametrize(
    "empty_content", [b"", b"\n", gzip.compress(b""), pd.DataFrame().to_parquet()]
)
def test_directory_markers_and_empty_files_are_skipped(tmp_path, log, expected_log, empty_content):
    write_days(log, tmp_path, "logs/dt={date}/part-1.parquet")
    (tmp_path / "logs/dt=2026-03-02_$folder$").touch()
    (tmp_path / "logs/dt=2026-03-02/part-0.parquet").write_bytes(empty_content)
    assert_frame_equal(read_canonical_log(tmp_path, HIVE), expected_log)
    assert sum(map(len, read_table("logs", tmp_path, {"item_id": "id"}))) == len(log)


@pytest.mark.parametrize("marker", ["_temporary/0", "../dt=2026-03-02/_SUCCESS"])
def test_uncommitted_spark_day_is_incomplete(tmp_path, log, marker):
    write_days(log, tmp_path, "logs/dt={date}/part-0.parquet")
    last = tmp_path / "logs/dt=2026-03-03"
    (last / marker).parent.mkdir(exist_ok=True)
    (last / marker).touch()
    assert not is_log_ready(make_log_spec(tmp_path, HIVE))
    assert (
        "only partly written for 2026-03-03"
        in run_quality_checks(tmp_path, HIVE)[0][DAY_CHECK_NAME].message
    )
    (last / "_SUCCESS").touch()
    assert is_log_ready(make_log_spec(tmp_path, HIVE))
    assert not run_quality_checks(tmp_path, HIVE)[0][DAY_CHECK_NAME].message


def test_truncated_hourly_files_are_incomplete(tmp_path):
    log = make_log(600)
    settings = {"path": "{date}T*.parquet", "window_days": 3}
    for hour, rows in log.groupby(log.timestamp.dt.floor("6h")):
        if hour == pd.Timestamp("2026-03-03 06:00Z"):
            assert not is_log_ready(make_log_spec(tmp_path, settings))
            assert (
                "2026-03-03 stop at 06:00"
                in run_quality_checks(tmp_path, settings)[0][DAY_CHECK_NAME].message
            )
        rows.to_parquet(tmp_path / f"{hour:%FT%H}.parquet")
    assert is_log_ready(make_log_spec(tmp_path, settings))


def test_file_replaced_after_planning_is_rejected(tmp_path, log):
    run, file = plan_log_run(tmp_path, log), tmp_path / "log0.parquet"
    before = file.stat()
    file.write_bytes(file.read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match=r"log0\.parquet changed after the run began"):
        pipeline.extract_logs(run)


@pytest.mark.parametrize("day", [1, 2, 3])
def test_the_file_whose_column_differs_is_named(tmp_path, log, day):
    write_days(log, tmp_path, "logs/{date}")
    mismatched_file = tmp_path / f"logs/{date(2026, 3, day)}"
    pd.read_parquet(mismatched_file).rename(columns={"click": "clicked"}).to_parquet(
        mismatched_file
    )
    cause = f"logs/2026-03-0{day} has no column 'click', unlike logs/2026-03-0.*'clicked'"
    with pytest.raises(InputError, match=cause):
        read_canonical_log(tmp_path, "logs/*")
    with pytest.raises(InputError, match=cause):
        list(read_table("logs/*", tmp_path, {"click": "number"}))


def test_small_files_are_read_together_and_still_named(tmp_path, log, expected_log):
    for request, rows in log.groupby("request_id"):
        rows.to_csv(tmp_path / f"{request:03}.csv")
    assert len(list_log_partitions(make_log_spec(tmp_path, "*.csv"))) == 1
    assert_frame_equal(read_canonical_log(tmp_path, "*.csv"), expected_log)
    log[21:24].assign(p=2).to_csv(tmp_path / "007.csv")
    assert "(in 007.csv)" in run_quality_checks(tmp_path, "*.csv")[1]
    log[21:24].assign(p="high").to_csv(tmp_path / "007.csv")
    with pytest.raises(InputError, match=r"007\.csv: the column 'p'"):
        read_canonical_log(tmp_path, "*.csv")


def test_one_file_may_have_integer_ids_and_another_text(tmp_path, log):
    _, rows = extract_log(tmp_path, log[:100], log[100:].astype({"user_id": str, "item_id": str}))
    assert len(rows.unit_offsets) - 1 == log.user_id.nunique()
    assert sorted(rows.get_codes("item_id")) == sorted(log.item_id)


def to_json_text_frame(records):
    return pd.DataFrame(records).map(
        lambda value: json.dumps(value) if isinstance(value, dict | list) else value
    )


WRITERS = {
    "parquet": lambda records, path: pq.write_table(pa.Table.from_pylist(records), path),
    "json": lambda records, path: path.write_text("\n".join(map(json.dumps, records))),
    "csv": lambda records, path: to_json_text_frame(records).to_csv(path),
    "text in parquet": lambda records, path: to_json_text_frame(records).to_parquet(path),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_dotted_name_selects_a_record_field(tmp_path, log, expected_log, writer):
    WRITERS[writer](to_nested_records(log), tmp_path / "log")

    def read_rows(item_id):
        columns = {"request_id": "id", "user_id": "context.user.id", "item_id": item_id}
        settings = {"path": "log", "items": "shown", "columns": columns}
        return read_canonical_log(tmp_path, settings, propensities=["model.p"]).rename(
            columns={"model.p": "p"}
        )

    for name in ("shown.id", "items.id"):
        assert_frame_equal(read_rows(name), expected_log, check_like=True)
    with pytest.raises(InputError, match=r"'id' is both a column and a field.*'shown\.id'"):
        read_rows("id")
    with pytest.raises(InputError, match=r"Did you mean 'shown\.id'"):
        read_rows("shown.idd")
    kinds, rename = (
        {"user_id": "id", "v": "vector"},
        {"user_id": "Context.User.ID", "v": "shown.model.p"},
    )
    (table,) = read_table("log", tmp_path, kinds, rename=rename)
    assert table["user_id"].to_pylist() == as_requests(log).user_id.tolist()
    assert table["v"].to_pylist() == [[0.125] * 3] * 120


def test_dotted_name_selects_a_map_key(tmp_path):
    values = pa.array([{"sku": "a"}, {"sku": "b", "x": "y"}], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"properties": values}), tmp_path / "t")
    (table,) = read_table("t", tmp_path, {"properties.sku": "id"})
    assert table[0].to_pylist() == ["a", "b"]


def test_a_json_field_may_first_occur_late_and_change_its_type(tmp_path):
    lines = [{"item_id": 1}] * 2000 + [{"item_id": "a", "price": 2}, {"item_id": 2, "price": 2.5}]
    (tmp_path / "t").write_text("\n".join(map(json.dumps, lines)))
    (table,) = read_table("t", tmp_path, {"item_id": "id", "price": "feature"})
    assert table[-3:].to_pydict() == {"item_id": ["1", "a", "2"], "price": [None, 2, 2.5]}


def test_an_unused_pool_is_never_read(tmp_path, log, expected_log):
    requests = as_requests(log).assign(pool=[[{"item_id": 1, "score": 0.5}] * 50] * 120)
    requests.to_parquet(file := tmp_path / "log", use_dictionary=False)
    chunk = pq.ParquetFile(file).metadata.row_group(0).column(7)
    assert chunk.path_in_schema.startswith("pool")
    with file.open("r+b") as stream:
        stream.seek(chunk.data_page_offset)
        stream.write(b"\xff" * chunk.total_compressed_size)
    assert_frame_equal(
        read_canonical_log(tmp_path, {"path": "log", "items": "items"}), expected_log
    )
