"""Batches of one project and day share the extracted and checked log."""

import os
import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest
import yaml

from offab import InputError, pipeline
from offab.config.project import Project
from offab.pipeline.check import require_passed_checks
from offab.pipeline.log_layout import load_log_layout
from offab.pipeline.stage_policies import load_inputs
from offab.runtime.progress import progress_listener
from offab.storage.partitioning import BUCKET_COUNT
from offab.storage.spill import read_spill
from tests.dags.builders import assert_same, edit_yaml
from tests.log.builders import write_days
from tests.pipeline.shop import LOG
from tests.pipeline.shop_project import DAY, make_scores_policy, write_shop_project


@pytest.fixture
def shop(tmp_path):
    add_batch(
        write_shop_project(tmp_path), "y", w=make_scores_policy("w"), everyone={"kind": "uniform"}
    )
    return tmp_path


def add_batch(shop, name, **candidates):
    (shop / f"batches/{name}.yaml").write_text(yaml.safe_dump({"candidates": candidates}))


def plan_run(shop, batch="x", day=DAY, **options):
    return pipeline.plan_run(Project.load(shop), batch, day, dry_run=True, **options)


def extract_and_check(shop, batch="x", day=DAY, **options):
    run = plan_run(shop, batch, day, **options)
    pipeline.extract_logs(run)
    pipeline.check_shards(run)
    pipeline.require_quality(run)
    return run


def list_cache_entries(shop):
    return sorted(shop.glob(".offab/extracts/*"))


def test_a_second_batch_neither_reads_nor_checks_and_gets_the_same_numbers(shop):
    extract_and_check(shop).close()
    titles = set()
    token = progress_listener.set(lambda title, *_: titles.add(title))
    try:
        shared = pipeline.run_pipeline(plan_run(shop, "y"))
        shared_titles, _ = set(titles), shutil.rmtree(shop / ".offab")
        unshared = pipeline.run_pipeline(plan_run(shop, "y"))
    finally:
        progress_listener.reset(token)
    assert titles - shared_titles >= {"Reading the log", "Checking its quality"}
    assert_same(shared, unshared)
    assert shared.quality == unshared.quality != []


def test_a_changed_file_setting_or_day_is_read_again_but_a_changed_gate_is_not(shop):
    extract_and_check(shop).close()
    edit_yaml(shop / "offab.yaml", {"gate": {"top": 1}})
    assert plan_run(shop).is_log_checked
    assert not plan_run(shop, day=DAY - timedelta(days=1)).is_log_checked
    LOG.query("request_id >= 10").to_parquet(shop / "log.parquet")
    assert load_log_layout(extract_and_check(shop)).row_count == len(LOG) - 30
    edit_yaml(shop / "offab.yaml", {"metrics": {"click": {"role": "goal", "kind": "binary"}}})
    assert not plan_run(shop).is_log_checked


def test_a_batch_that_needs_another_column_gets_it(shop):
    LOG.assign(p=0.1).to_parquet(shop / "log.parquet")
    extract_and_check(shop).close()
    add_batch(shop, "z", p={"kind": "logged", "column": "p"})
    assert "p" in load_log_layout(extract_and_check(shop, "z")).columns


def test_one_cache_entry_has_the_columns_of_all_active_batches_and_changes_no_number(shop):
    LOG.assign(p=0.1, country="kr", odd=[[1.5]] * len(LOG)).to_parquet(shop / "log.parquet")
    unshared = pipeline.run_pipeline(plan_run(shop))
    add_batch(shop, "logged", p={"kind": "logged", "column": "p"})
    add_batch(shop, "keyed", k=make_scores_policy("b") | {"key": ["country"]})
    add_batch(shop, "faulty", f=make_scores_policy("b") | {"key": ["odd", "absent"]})
    (shop / "batches/typo.yaml").write_text("candidate: [")
    assert_same(pipeline.run_pipeline(plan_run(shop)), unshared)
    for batch in ("logged", "keyed"):
        assert plan_run(shop, batch).is_log_checked
    assert {"p", "country"} <= set(load_log_layout(plan_run(shop, "keyed")).columns)


def test_a_log_that_fails_its_checks_is_neither_shared_nor_kept(shop):
    LOG.iloc[[*range(len(LOG)), 0]].to_parquet(shop / "log.parquet")
    for batch in "xy":
        run = plan_run(shop, batch)
        with pytest.raises(InputError, match="duplicate"):
            pipeline.run_pipeline(run)
        run.close()
    assert list_cache_entries(shop) == []


def test_runs_at_the_same_time_never_write_or_remove_each_others_log(shop):
    def count_rows(batch):
        run = extract_and_check(shop, batch)
        try:
            pipeline.load_models(run)
            return load_log_layout(run).row_count
        finally:
            run.close()

    slow = plan_run(shop)
    pipeline.extract_logs(slow)
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(count_rows, "xyxyxy")) == {len(LOG)}
    assert pipeline.run_pipeline(slow).rows == len(LOG)


def test_a_query_is_shared_only_within_one_run(shop):
    with sqlite3.connect(shop / "log.db") as database:
        LOG.to_sql("log", database, index=False)
    settings = yaml.safe_load((shop / "offab.yaml").read_text())
    settings["log"] = {
        "query": "SELECT * FROM log",
        "database": {"url": f"sqlite:///{shop}/log.db"},
    }
    (shop / "offab.yaml").write_text(yaml.safe_dump(settings))
    first = extract_and_check(shop, run_id="daily")
    second, later = plan_run(shop, "y", run_id="daily"), plan_run(shop, "y")
    assert (second.is_log_checked, later.is_log_checked) == (True, False)
    for run in (first, second):
        run.close()
    assert not list(shop.glob(".offab/extracts/*/log"))


def test_rows_are_kept_no_longer_than_keep_work_days(shop):
    extract_and_check(shop)  # never closed, like a run that was killed
    [entry] = list_cache_entries(shop)

    def make_name_with_age(days):
        started = datetime.now(UTC) - timedelta(days=days)
        return f"{started:%Y%m%dT%H%M%S}.{entry.name.partition('.')[2]}"

    entry = entry.rename(entry.with_name(make_name_with_age(2)))
    assert not plan_run(shop).is_log_checked  # it would be removed before a long run had ended
    assert entry.exists()
    entry = entry.rename(entry.with_name(make_name_with_age(3.1)))
    plan_run(shop)
    assert not entry.exists()

    shutil.rmtree(shop / ".offab")
    edit_yaml(shop / "offab.yaml", {"store": {"keep_work_days": 0}})
    extract_and_check(shop).close()
    assert list_cache_entries(shop) == []


def test_a_backfill_leaves_two_copies_at_most(shop):
    edit_yaml(shop / "offab.yaml", {"log": {"window_days": 1}})
    in_use = extract_and_check(shop, day=date(2026, 3, 1))
    for day in (2, 3, 4):
        extract_and_check(shop, day=date(2026, 3, day)).close()
    assert len(list_cache_entries(shop)) == 3
    assert in_use.is_log_checked


def test_partial_day_note_ends_when_the_success_marker_arrives(shop):
    write_days(LOG, shop, "logs/dt={date}/part.parquet")
    edit_yaml(shop / "offab.yaml", {"log": {"path": "logs"}})
    notes = []
    for day in (DAY - timedelta(days=1), DAY):
        (shop / f"logs/dt={day}/_SUCCESS").touch()
        checks = require_passed_checks(extract_and_check(shop))
        notes.append([check for check in checks if "only partly written" in check.message])
    assert list(map(len, notes)) == [1, 0]


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("log/*.arrow", lambda file: os.truncate(file, 100)),
        ("log/*.arrow", lambda file: file.write_bytes(bytes(file.stat().st_size))),
        ("log/*.index", Path.unlink),
        ("layout.json", lambda file: os.truncate(file, 10)),
        ("quality.json", lambda file: os.truncate(file, 10)),
    ],
)
def test_damaged_cache_entry_is_rebuilt(shop, pattern, damage):
    extract_and_check(shop, run_id="retried").close()
    [entry] = list_cache_entries(shop)
    damage(next(entry.glob(pattern)))
    assert not plan_run(shop, run_id="retried").is_log_checked
    run = extract_and_check(shop, run_id="retried")
    layout = load_log_layout(run)
    assert sum(map(len, read_spill(run.work_directory, layout.files, (0, BUCKET_COUNT)))) == len(
        LOG
    )
    assert len(list_cache_entries(shop)) == 1 and plan_run(shop).is_log_checked


def test_ambiguous_column_fails_only_the_candidate_that_names_it(shop):
    LOG.assign(P_new=0.1, p_NEW=0.2).to_parquet(shop / "log.parquet")
    add_batch(shop, "z", logged={"kind": "logged", "column": "p_new"}, everyone={"kind": "uniform"})
    errors = {}
    for batch in "xz":
        pipeline.prepare_run(run := plan_run(shop, batch))
        errors |= load_inputs(run).get_staging_errors()
    assert list(errors) == ["logged"] and "2 columns named 'p_new'" in errors["logged"]


@pytest.mark.parametrize("path", ["logs/*", "logs/{date}"])
def test_invalid_file_outside_the_window_is_ignored(shop, path):
    write_days(LOG, shop, "logs/{date}")
    old_rows = LOG[:30].assign(timestamp=LOG.timestamp[:30] - timedelta(days=9))
    old_rows.drop(columns="click").to_parquet(shop / "logs/2026-02-20")
    old_rows.assign(click="n/a?").to_csv(shop / "logs/2026-02-21")
    if "{date}" in path:
        (shop / "logs/2026-02-28").write_bytes(b"PAR1 truncated")
    edit_yaml(shop / "offab.yaml", {"log": {"path": path}})
    assert load_log_layout(extract_and_check(shop)).row_count == len(LOG)
    LOG[-30:].drop(columns="click").to_parquet(shop / f"logs/{DAY}")
    with pytest.raises(InputError, match="no column 'click'"):
        extract_and_check(shop)


@pytest.mark.parametrize("store_url", [".offab", "."])
def test_git_ignores_the_store_and_nothing_else(shop, store_url):
    def list_untracked_files():
        command = ["git", "ls-files", "--others", "--exclude-standard"]
        return set(subprocess.check_output(command, cwd=shop, text=True).split())

    edit_yaml(shop / "offab.yaml", {"store": {"url": store_url}})
    subprocess.run(["git", "init", "--quiet"], cwd=shop, check=True)
    expected = list_untracked_files()
    pipeline.run_pipeline(pipeline.plan_run(Project.load(shop), "x", DAY))
    assert (shop / store_url / "queue.db").exists()
    assert list_untracked_files() - {".gitignore"} == expected
