"""A run reuses the rows and scores of earlier runs, and its result is that of an empty store."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from offab import pipeline
from offab.config.project import Project, StoreSettings
from offab.pipeline.log_layout import load_log_layout
from offab.policies.process import WorkerManager
from offab.policies.retrievers import base as retriever_base
from offab.sources import base as source_base
from offab.sources import files as source_files
from offab.storage.cache import LogCache
from offab.storage.partitioning import BUCKET_COUNT
from offab.storage.spill import concat_tables, read_spill
from tests.dags.builders import edit_yaml
from tests.pipeline.daily_project import MODELS, DailyProject
from tests.pipeline.shop import LOG
from tests.pipeline.shop_project import DAY, write_shop_project
from tests.policies.scoring import start_in_process_worker
from tests.result_comparison import find_differences

NONE, SOME, MOST, ALL = (0, 0), (0.01, 0.99), (0.75, 0.75), (1, 1)
# The range of the reused share of the log, of the first model's scores and of the second's.
EXPECTED_SHARES = {
    DailyProject.change_window: (MOST, MOST, MOST),
    DailyProject.change_logged_day: (MOST, ALL, ALL),
    DailyProject.change_pools: (ALL, MOST, MOST),
    DailyProject.change_responses: (MOST, ALL, ALL),
    DailyProject.change_model: (ALL, NONE, ALL),
    DailyProject.change_item_features: (ALL, SOME, SOME),
    DailyProject.change_log_setting: (NONE, (0.9, 1), (0.9, 1)),  # some pools change their bucket
    DailyProject.change_model_setting: (ALL, NONE, ALL),
    DailyProject.damage_cache: (NONE, SOME, SOME),
}


@pytest.fixture(autouse=True)
def use_small_partitions_and_batches(monkeypatch):
    monkeypatch.setattr(source_base, "_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(retriever_base, "_ENTRIES_PER_BATCH", 1_000)


@pytest.fixture
def create_project(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)  # as a worker process does
    monkeypatch.setattr(WorkerManager, "start_worker", start_in_process_worker)

    def create(seed=0, **fields):
        return DailyProject(tmp_path, caplog, np.random.default_rng(seed), **fields).write_files()

    return create


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.services)])
def test_result_equals_that_of_an_empty_store_after_any_change(create_project, seed):
    project = create_project(seed)
    previous_result, _ = project.run()
    for change in project.rng.permutation(list(EXPECTED_SHARES)):
        change(project)
        result, shares = project.run_and_compare()
        for name, (low, high) in zip(["log", *MODELS], EXPECTED_SHARES[change], strict=True):
            assert low <= shares[name] <= high, (change.__name__, shares)
        if change not in (DailyProject.damage_cache, DailyProject.change_model_setting):
            assert result["estimates"] != previous_result["estimates"], change.__name__
        previous_result = result


@pytest.mark.parametrize("small_file_bytes", [0, 2**30])
def test_files_without_a_version_are_never_reused(create_project, monkeypatch, small_file_bytes):
    """An HTTP server that sends no ETag lists a replaced file of the same size as unchanged."""
    monkeypatch.setattr(source_base, "_SMALL_FILE_BYTES", small_file_bytes)
    monkeypatch.setattr(source_files, "_get_size_and_version", lambda status: (status.st_size, ""))
    project = create_project()
    project.write_settings()
    first, second = (
        pipeline.plan_run(Project.load(project.root), "x", project.day, dry_run=True).plan
        for _ in range(2)
    )
    assert not any(first.partition_keys)
    assert first.cache_entry.split(".")[1] != second.cache_entry.split(".")[1]


@pytest.mark.services
def test_concurrent_runs_reuse_a_store_on_s3(create_project, s3_url, tmp_path):
    project = create_project(store_url=f"{s3_url}/reuse")
    project.run()
    project.change_window()
    expected, shares = project.run_and_compare()
    assert set(shares.values()) == {0.75}

    def run_day(days_ago):
        day = project.day - timedelta(days=days_ago)
        run = pipeline.plan_run(Project.load(tmp_path), "x", day, dry_run=True)
        try:
            pipeline.prepare_run(run)
            return pipeline.estimate_run(run).model_dump(mode="json")
        finally:
            run.close()

    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(run_day, [0, -1, 0, -1]))
    assert find_differences(results[0], expected) == {}
    assert find_differences(results[2], expected) == {}
    assert find_differences(results[1], results[3]) == {}


def test_scores_expire_with_keep_work_days(create_project, tmp_path):
    def stage_policies():
        run = pipeline.plan_run(Project.load(tmp_path), "x", project.day, dry_run=True)
        pipeline.prepare_run(run)
        run.close()

    project = create_project()
    project.write_settings()
    for _ in range(2):
        stage_policies()
    expired, kept = sorted(tmp_path.glob(".offab/extracts/scores/*"))
    created_at = datetime.now(UTC) - timedelta(days=3.1)
    expired.rename(expired.with_name(f"{created_at:%Y%m%dT%H%M%S}{expired.name[15:]}"))
    pipeline.plan_run(Project.load(tmp_path), "x", project.day, dry_run=True).close()
    assert list(tmp_path.glob(".offab/extracts/scores/*")) == [kept]

    edit_yaml(tmp_path / "offab.yaml", {"store": {"keep_work_days": 0}})
    stage_policies()
    assert not [path for path in tmp_path.glob(".offab/extracts/**/*") if path.is_file()]


@pytest.fixture
def shop(tmp_path):
    write_shop_project(tmp_path)
    (tmp_path / "logs").mkdir()
    edit_yaml(tmp_path / "offab.yaml", {"log": {"path": "logs", "window_days": 3}})
    return tmp_path


def write_daily_files(shop, log, offset_hours=0):
    """File the rows under the day of their timestamp plus `offset_hours`."""
    days = (log.timestamp + timedelta(hours=offset_hours)).dt.date
    for day, rows in log.groupby(days):
        rows.to_parquet(shop / f"logs/{day}.parquet", index=False)


def extract_rows(shop, day, store=None):
    run = pipeline.plan_run(Project.load(shop), "x", day, dry_run=True, store=store)
    pipeline.extract_logs(run)
    files = load_log_layout(run).files
    rows = concat_tables(read_spill(run.work_directory, files, (0, BUCKET_COUNT)))
    if not store:
        pipeline.check_shards(run)
        pipeline.require_quality(run)
    run.close()
    return rows.drop_columns("_row")


def count_reused_partitions(shop, caplog, day=DAY):
    """Extract the window, and assert that an empty store gets the same rows."""
    with caplog.at_level("INFO", "offab"):
        rows = extract_rows(shop, day)
    reused_count, _ = caplog.records[-1].args
    assert rows.equals(extract_rows(shop, day, StoreSettings(url=str(shop / "empty"))))
    return reused_count


@pytest.mark.parametrize(("offset_hours", "expected_count"), [(0, 2), (6, 1)])
def test_file_is_reused_only_if_the_window_selects_the_same_rows(
    shop, caplog, offset_hours, expected_count
):
    write_daily_files(shop, LOG, offset_hours)
    extract_rows(shop, DAY - timedelta(days=1))
    assert count_reused_partitions(shop, caplog) == expected_count


def test_file_whose_row_groups_were_skipped_is_read_again(shop, caplog):
    """The rows that the first run reads are all in the second window too."""
    write_daily_files(shop, LOG[LOG.timestamp.dt.date < DAY - timedelta(days=1)])
    last_days = LOG[LOG.timestamp.dt.date >= DAY - timedelta(days=1)].sort_values("timestamp")
    row_group_size = int((last_days.timestamp.dt.date < DAY).sum())
    last_days.to_parquet(shop / "logs/last.parquet", row_group_size=row_group_size, index=False)
    extract_rows(shop, DAY - timedelta(days=1))
    assert count_reused_partitions(shop, caplog) == 1


def test_rows_that_awaited_responses_are_added_when_these_arrive(shop, caplog):
    write_daily_files(shop, LOG.drop(columns="click"))
    clicks = LOG.query("click == 1")[["timestamp", "user_id", "request_id", "item_id"]]
    responses = {"click": {"path": "clicks.parquet", "within_hours": 2}}
    edit_yaml(shop / "offab.yaml", {"log": {"responses": responses}})
    clicks[clicks.timestamp.dt.date < DAY].to_parquet(shop / "clicks.parquet")
    extract_rows(shop, DAY - timedelta(days=1))
    clicks.to_parquet(shop / "clicks.parquet")
    assert count_reused_partitions(shop, caplog) == 1


def test_damaged_file_with_unchanged_metadata_is_extracted_again(shop, caplog, monkeypatch):
    monkeypatch.setattr(LogCache, "compute_files_digest", lambda *_: "unchanged")
    write_daily_files(shop, LOG)
    extract_rows(shop, DAY - timedelta(days=1))
    [path] = shop.glob(".offab/extracts/*/log/1.0.arrow")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert count_reused_partitions(shop, caplog) == 1


def test_query_is_read_again(shop, caplog):
    query = "SELECT * FROM log WHERE datetime(timestamp) >= :start AND datetime(timestamp) < :end"
    log = {"path": None, "query": query, "database": {"url": f"sqlite:///{shop}/log.db"}}
    edit_yaml(shop / "offab.yaml", {"log": log})
    with sqlite3.connect(shop / "log.db") as database:
        LOG.to_sql("log", database, index=False)
    unfinished_run = pipeline.plan_run(Project.load(shop), "x", DAY, dry_run=True)
    pipeline.prepare_run(unfinished_run)
    with sqlite3.connect(shop / "log.db") as database:
        database.execute("UPDATE log SET click = 1 - click")
    assert count_reused_partitions(shop, caplog) == 0
