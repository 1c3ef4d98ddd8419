"""The contract of every source: the same rows and the same result, however the table got there."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from pyiceberg.io import FSSPEC_FILE_IO

from offab import pipeline
from offab.config.project import Project
from offab.errors import InputError
from offab.pipeline import artifacts
from tests.log.builders import read_canonical_log
from tests.sources.stores import (
    DeltaStore,
    DuckDbStore,
    FileStore,
    IcebergStore,
    SqlStore,
    configure_catalog,
    create_catalog,
)

LOCAL_SOURCES = ["parquet", "csv", "delta", "delta by day", "iceberg", "iceberg catalog by day"]
LOCAL_SOURCES += ["sqlite", "duckdb"]
SERVED_SOURCES = ["s3", "delta on s3", "iceberg on s3", "postgresql", "redshift's driver"]
# Clocks go forward on 8 March in New York, and back on 5 April in Sydney.
LAST_DAYS = {"America/New_York": date(2026, 3, 9), "Australia/Sydney": date(2026, 4, 6)}
BOT_USER, WRONG_CLICK = 10_000, 7


@pytest.fixture(
    params=[
        *LOCAL_SOURCES,
        *(pytest.param(name, marks=pytest.mark.services) for name in SERVED_SOURCES),
    ]
)
def store(request, tmp_path, monkeypatch):
    store = create_store(request, tmp_path, monkeypatch)
    store.has_snapshots = request.param.startswith(("delta", "iceberg"))
    monkeypatch.setenv("LOG_URL", getattr(store, "url", ""))
    return store


def create_store(request, directory, monkeypatch):
    match request.param:
        case "parquet" | "csv":
            return FileStore(str(directory), request.param)
        case "s3":
            return FileStore(request.getfixturevalue("s3_url"), "parquet")
        case "delta" | "delta by day":
            return DeltaStore(directory, "dt" if "by day" in request.param else None)
        case "delta on s3":
            bucket = request.getfixturevalue("s3_url")
            return DeltaStore(bucket, storage_options={"allow_http": "true"})
        case "iceberg":
            return IcebergStore(create_catalog(directory))
        case "iceberg on s3":
            warehouse = f"{request.getfixturevalue('s3_url')}/{directory.name}"
            catalog = create_catalog(directory)
            catalog.properties |= {"warehouse": warehouse, "py-io-impl": FSSPEC_FILE_IO}
            return IcebergStore(catalog)
        case "iceberg catalog by day":
            store = IcebergStore(create_catalog(directory), is_partitioned=True)
            store.settings = {"table": {"catalog": "test", "name": "recs.shown"}}
            configure_catalog(directory, monkeypatch)
            return store
        case "sqlite":
            return SqlStore(f"sqlite:///{directory}/log.db")
        case "duckdb":
            return DuckDbStore(directory)
    store = SqlStore(request.getfixturevalue("postgres_url"), "?options=-c+TimeZone=Asia/Kolkata")
    if request.param != "postgresql":
        store.url = store.url.replace("postgresql+psycopg", "redshift")
    return store


def make_log(timezone, has_offsets):
    """Return five days around the window, with a request every ten minutes, midnight included."""
    start = pd.Timestamp(LAST_DAYS[timezone] - pd.Timedelta(days=3), tz=timezone)
    times = pd.date_range(start, periods=5 * 144, freq="10min").repeat(2)
    if not has_offsets:  # a repeated hour has no unique wall-clock time
        times = times[~times.tz_localize(None).tz_localize(timezone, ambiguous="NaT").isna()]
    rng, request_count = np.random.default_rng(0), len(times) // 2
    items = rng.random((request_count, 4)).argsort()[:, :2].ravel()
    return pd.DataFrame(
        {
            "timestamp": times.tz_convert("UTC"),
            "request_id": np.arange(len(times)) // 2,
            "user_id": rng.integers(400, size=request_count).repeat(2),
            "position": np.tile([1, 2], request_count),
            "item_id": items,
            "click": (rng.random(len(times)) < 0.1 + 0.1 * items).astype(int),
            "p": 0.25,
            "dt": times.tz_convert("UTC").strftime("%F"),
        }
    )


def write_history(store, log):
    """Reach `log` through two appends, a delete and an update."""
    bots = log[::7].assign(user_id=BOT_USER, request_id=lambda rows: -rows.index, click=1)
    store.append(pd.concat([log[:500].replace({"click": {0: WRONG_CLICK}}), bots]))
    store.append(log[500:])
    store.delete("user_id", BOT_USER)
    store.update("click", WRONG_CLICK, 0)


def select_window(log, timezone):
    days = log.timestamp.dt.tz_convert(timezone).dt.date
    return log[days.between(LAST_DAYS[timezone] - pd.Timedelta(days=2), LAST_DAYS[timezone])]


@pytest.mark.parametrize("has_offsets", [True, False])
@pytest.mark.parametrize("timezone", LAST_DAYS)
def test_the_window_has_exactly_the_live_rows(tmp_path, store, timezone, has_offsets):
    log = make_log(timezone, has_offsets)
    wall_times = log.timestamp.dt.tz_convert(timezone).dt.tz_localize(None)
    write_history(store, log if has_offsets else log.assign(timestamp=wall_times))
    settings = store.settings | {"window_days": 3, "timezone": timezone}
    rows = read_canonical_log(tmp_path, settings, LAST_DAYS[timezone])
    expected = select_window(log, timezone).reset_index(drop=True)
    assert len(expected) != 3 * 144 * 2  # the window has a change of daylight saving
    for name in ("timestamp", "position", "click", "p"):
        assert rows[name].tolist() == expected[name].tolist()
    for name in ("request_id", "user_id", "item_id"):
        assert rows[name].tolist() == expected[name].astype(str).tolist()
    store.compact()
    assert_frame_equal(read_canonical_log(tmp_path, settings, LAST_DAYS[timezone]), rows)


def plan_run(root, source_settings, timezone):
    settings = {
        "log": source_settings | {"window_days": 3, "timezone": timezone},
        "metrics": {"click": {"role": "goal"}},
        "production": {"kind": "uniform"},
    }
    (root / "batches").mkdir(parents=True, exist_ok=True)
    (root / "offab.yaml").write_text(json.dumps(settings))
    (root / "batches/b.yaml").write_text("candidates: {best: {kind: uniform, items: [2, 3]}}")
    return pipeline.plan_run(Project.load(root), "b", LAST_DAYS[timezone], dry_run=True)


def summarize_result(result):
    (decision,) = result.decisions
    figures = [result.rows, result.production["click"], decision.uplift, decision.uplift_low]
    return decision.verdict, figures


@pytest.fixture(scope="module")
def expected_result(tmp_path_factory):
    root, timezone = tmp_path_factory.mktemp("expected"), "America/New_York"
    select_window(make_log(timezone, True), timezone).to_parquet(root / "log")
    return summarize_result(pipeline.run_pipeline(plan_run(root, {"path": "log"}, timezone)))


def test_a_commit_during_the_run_does_not_change_its_result(tmp_path, store, expected_result):
    log = make_log(timezone := "America/New_York", True)
    write_history(store, log[:-100])
    run = plan_run(tmp_path, store.settings, timezone)
    store.append(log[-100:])
    if store.has_snapshots:
        store.delete("item_id", 3)
        store.compact()
    verdict, figures = summarize_result(pipeline.run_pipeline(run))
    assert (verdict, figures) == (expected_result[0], pytest.approx(expected_result[1], rel=1e-6))


def test_a_change_to_the_window_is_ignored_or_stops_the_run(tmp_path, store):
    store.append(log := make_log(timezone := "America/New_York", True))
    run = plan_run(tmp_path, store.settings, timezone)
    store.delete("item_id", 3)
    if store.has_snapshots:
        pipeline.extract_logs(run)
        summaries = (
            artifacts.PARTITION_SUMMARY[index] for index in range(len(run.plan.partitions))
        )
        row_count = sum(run.load(summary).total_weight for summary in summaries)
        assert row_count == len(select_window(log, timezone))
    else:
        with pytest.raises(InputError, match="changed after the run began"):
            pipeline.extract_logs(run)
