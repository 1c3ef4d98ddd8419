"""Whole runs of the DAG with no server."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from offab.config.project import Project
from offab.queue import Queue
from offab.results import RunFailure
from offab.storage import archive
from scripts.local_airflow import CHECKOUT
from scripts.serverless import run_dag
from tests.dags.builders import (
    assert_same,
    assert_same_as_cli,
    edit_yaml,
    install_notification_hook,
    read_notices,
    read_stored_outcome,
    write_small_project,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mixed_run(tmp_path_factory):
    """One run over a valid project with a misspelled batch, one with duplicate rows, and a typo."""
    root = tmp_path_factory.mktemp("mixed")
    shop = write_small_project(
        root / "projects/shop", {"tasks": 2, "queue": {"connection": "team-db"}}
    )
    (shop / "batches/{{ typo }}.yaml").write_text("candidate: {}")
    shutil.copy(shop / "batches/sweep.yaml", shop / "batches/old.yaml")
    edit_yaml(shop / "batches/old.yaml", {"active": False})
    shutil.copy(shop / "batches/sweep.yaml", shop / "batches/twin.yaml")
    duplicated = write_small_project(root / "projects/twice")
    shutil.copy(min(duplicated.glob("logs/*")), duplicated / "logs/again.parquet")
    connection = {"conn_type": "sqlite", "schema": str(root / "team.db")}
    env = install_notification_hook(root) | {"AIRFLOW_CONN_TEAM-DB": json.dumps(connection)}
    run = run_dag(root / "airflow", [root / "projects", root / "missing"], env=env)
    states = {(task.task_id, task.label): task.state for task in run.tasks}
    return SimpleNamespace(root=root, shop=shop, duplicated=duplicated, run=run, states=states)


def test_failing_batches_fail_the_run_and_stop_no_other(mixed_run):
    assert mixed_run.run.state == "failed"
    assert {task for task, state in mixed_run.states.items() if state == "failed"} == {
        ("extract_logs", "shop/{{ typo }}"),
        ("extract_logs", "missing"),
        ("check_quality", "twice/sweep"),
        ("announce", "shop/{{ typo }}"),
        ("announce", "missing"),
        ("announce", "twice/sweep"),
    }
    assert mixed_run.states["gate_candidates", "shop/sweep 1 of 2"] == "success"
    assert mixed_run.states["simulate_propensities", "shop/sweep 2 of 2"] == "success"


def test_a_quality_failure_is_not_retried_and_leaves_the_queue_unchanged(mixed_run):
    assert max(task.tries for task in mixed_run.run.tasks) == 1
    failure = read_stored_outcome(mixed_run.duplicated, mixed_run.run.run_id)
    assert isinstance(failure, RunFailure)
    assert not all(check.passed for check in failure.quality)
    assert Queue.open(Project.load(mixed_run.duplicated)).events() == []


def test_promotions_reach_the_connections_queue_and_the_asset(mixed_run, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_TEAM_DB", f"sqlite:///{mixed_run.root}/team.db")
    queued = [entry.candidate for entry in Queue.open(Project.load(mixed_run.shop)).entries()]
    events = mixed_run.run.events["offab_promotions"]
    assert sorted(name for event in events for name in event["candidates"]) == sorted(queued) != []
    assert {event["project"] for event in events} == {"shop"}


def test_two_batches_share_one_cache_entry_and_agree(mixed_run):
    assert len(list(mixed_run.shop.glob(".offab/extracts/*"))) == 1
    outcomes = {
        outcome.batch: outcome
        for outcome in archive.list_outcomes(Project.load(mixed_run.shop), mixed_run.run.run_id)
    }
    assert_same(outcomes["twin"], outcomes["sweep"])
    assert "unknown key 'candidate'" in outcomes["{{ typo }}"].message


def test_the_hook_is_called_once_for_each_batch(mixed_run):
    notices = read_notices(mixed_run.root)
    assert sorted((notice["name"], notice["failed"]) for notice in notices) == [
        ("missing", True),
        ("shop/sweep", False),
        ("shop/twin", False),
        ("shop/{{ typo }}", True),
        ("twice/sweep", True),
    ]


def test_misspelled_conf_stops_the_run_at_once(tmp_path):
    shop = write_small_project(tmp_path / "shop")
    run = run_dag(
        tmp_path / "airflow", [shop], {"dryrun": True}, env=install_notification_hook(tmp_path)
    )
    assert [(notice["name"], notice["failed"]) for notice in read_notices(tmp_path)] == [
        ("offline_ab_test", True)
    ]
    ran = {task.task_id: (task.state, task.tries) for task in run.tasks if task.tries}
    assert ran == {"plan_runs": ("failed", 1)}
    assert "Did you mean 'dry_run'?" in run.log.read_text()
    assert not (shop / ".offab").exists()


def test_the_demo_has_promotions_and_reviews_with_the_command_lines_numbers(tmp_path):
    command = [sys.executable, "-m", "scripts.demo", tmp_path]
    demo = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert (demo.returncode, demo.stderr) == (0, ""), demo.stdout
    assert "Traceback" not in demo.stdout
    result = read_stored_outcome(tmp_path / "shop", None)
    assert len(result.decisions) == 50
    assert 0 < len(result.queue.queued) == 5 - len(result.queue.awaiting_review) < 5
    assert all(text in demo.stdout for text in (*result.queue.queued, result.report))
    assert_same_as_cli(result, tmp_path / "shop")
