"""Two Celery workers on PostgreSQL, Redis and S3, set up as docker-compose.yaml sets them up."""

import stat

import fsspec
import psutil
import pytest

from offab.config.project import Project
from offab.queue import Queue
from tests.dags.builders import (
    assert_same_as_cli,
    edit_yaml,
    read_stored_outcome,
    write_small_project,
)
from tests.dags.compose import WORKERS, ComposeAirflow

pytestmark = pytest.mark.services

SHORT_HEARTBEAT_TIMEOUT = {"AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "25"}


def move_to_s3(directory, url):
    """Leaves only the YAML files on disk."""
    s3 = fsspec.url_to_fs(url)[0]
    for file in directory.glob("*/*.parquet"):
        s3.pipe_file(f"{url}/{file.relative_to(directory)}", file.read_bytes())
        file.unlink()
    for file in directory.rglob("*.yaml"):
        file.write_text(file.read_text().replace("path: ", f"path: {url}/"))
    edit_yaml(directory / "offab.yaml", {"store": {"url": f"{url}/store"}})


def find_worker_running(airflow, run_id, task_id):
    """The name of a worker that is inside the first share of this task, which never waits."""
    instances = [t for t in airflow.list_task_instances(run_id) if t["map_index"] == 0]
    running = {t["pid"] for t in instances if (t["task_id"], t["state"]) == (task_id, "running")}
    for name in WORKERS:
        children = psutil.Process(airflow.processes[name].pid).children(recursive=True)
        if running & {child.pid for child in children}:
            return name
    return None


def test_two_workers_match_one_process_though_one_is_killed(
    tmp_path, postgres_url, s3_url, monkeypatch
):
    shop = write_small_project(
        tmp_path / "shop", {"tasks": 2, "queue": {"connection": "offab_queue"}}
    )
    move_to_s3(shop, f"{s3_url}/celery")
    files = sorted(shop.rglob("*"))

    with ComposeAirflow(
        tmp_path / "airflow", shop, postgres_url, SHORT_HEARTBEAT_TIMEOUT
    ) as airflow:
        assert stat.S_IMODE(airflow.password_file.stat().st_mode) == 0o600
        assert airflow.passwords["admin"] == airflow.variables["ADMIN_PASSWORD"]
        run_id = airflow.trigger()
        killed_worker = airflow.wait_until(
            lambda: find_worker_running(airflow, run_id, "simulate_propensities"),
            "the task to start",
        )
        airflow.stop(killed_worker, grace=0)
        assert airflow.wait(run_id) == "success"
        retried = {t["task_id"] for t in airflow.list_task_instances(run_id) if t["try_number"] > 1}

    assert "simulate_propensities" in retried  # the other share may have been on that worker too
    for worker in WORKERS:
        assert "Workload finished" in (airflow.home / f"{worker}.log").read_text()
    assert sorted(shop.rglob("*")) == files
    result = read_stored_outcome(shop, run_id)
    monkeypatch.setenv("AIRFLOW_CONN_OFFAB_QUEUE", postgres_url)
    event_candidates = [event.candidate for event in Queue.open(Project.load(shop)).events()]
    assert sorted(event_candidates) == sorted(result.queue.queued + result.queue.awaiting_review)
    assert result.queue.queued
    assert_same_as_cli(result, shop)
