"""Whatever stops a run, the rerun gives the clean run's result, and the queue stays consistent."""

import errno
import multiprocessing
import os
import random
import shutil
import subprocess
import time
from itertools import pairwise

import pytest
import sqlalchemy as sa
import yaml

from offab import pipeline
from offab.config.project import Project
from offab.pipeline import STEPS
from offab.queue import STATES, Queue, QueueUnavailable
from offab.simulator import World, write_project
from tests.dags.builders import edit_yaml

pytestmark = pytest.mark.services
WORLD = World(users=3_000, requests=12_000, candidates=4, production_skill=0.2, skills=(0.4, 0.9))


def plan_run(shop):
    return pipeline.plan_run(Project.load(shop), "sweep", run_id="retried")


def list_queue_states(shop):
    return sorted((e.candidate, e.state) for e in Queue.open(Project.load(shop)).entries(STATES))


@pytest.fixture(scope="module")
def clean_run(tmp_path_factory):
    shop = tmp_path_factory.mktemp("clean")
    write_project(WORLD, shop)
    edit_yaml(shop / "batches/sweep.yaml", {"trained_until": "earlier"})
    result = pipeline.run_pipeline(plan_run(shop))
    assert len(list_queue_states(shop)) >= 3
    return shop, result


@pytest.fixture
def shop(clean_run, tmp_path):
    return shutil.copytree(
        clean_run[0], tmp_path / "faults", ignore=shutil.ignore_patterns(".offab")
    )


def assert_recovers(shop, clean_run):
    assert list_queue_states(shop) in ([], list_queue_states(clean_run[0]))
    result = pipeline.run_pipeline(plan_run(shop))
    assert list_queue_states(shop) == list_queue_states(clean_run[0])
    assert [d.verdict for d in result.decisions] == [d.verdict for d in clean_run[1].decisions]
    assert [e.uplift for e in result.estimates] == pytest.approx(
        [e.uplift for e in clean_run[1].estimates], rel=1e-9
    )


def run_steps_and_send_times(shop, pipe):
    run = plan_run(shop)
    for step in STEPS:
        pipe.send(time.monotonic())
        step.execute(run)
    pipe.send(time.monotonic())


def test_fifty_runs_killed_at_random_times(shop, clean_run):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(
        [f"offab.pipeline.{name}" for name in ("extract", "accumulate", "estimate", "publish")]
        + ["offab.quality.suite", "offab.queue"]
    )

    def start_process():
        shutil.rmtree(shop / ".offab", ignore_errors=True)
        receiver, sender = processes.Pipe(duplex=False)
        process = processes.Process(target=run_steps_and_send_times, args=(shop, sender))
        process.start()
        sender.close()
        return process, receiver

    process, pipe = start_process()
    durations = [
        end - begin for begin, end in pairwise([pipe.recv() for _ in range(len(STEPS) + 1)])
    ]
    process.join()
    rng, kill_count = random.Random(0), 0
    while kill_count < 50:
        step = rng.choice([*range(len(STEPS)), -1, -1]) % len(STEPS)  # the gate most often
        process, pipe = start_process()
        for _ in range(step + 1):
            pipe.recv()
        time.sleep(rng.uniform(0, durations[step]))
        process.kill()
        process.join()
        kill_count += process.exitcode != 0
        assert_recovers(shop, clean_run)


@pytest.mark.parametrize("step", range(len(STEPS)))
@pytest.mark.parametrize("free_kilobytes", [0, 24])
def test_a_full_disk(shop, clean_run, step, free_kilobytes):
    store = shop / ".offab"
    store.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", store]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("needs permission to mount a small disk")
    try:
        run = plan_run(shop)
        for earlier_step in STEPS[:step]:
            earlier_step.execute(run)
        with (store / "filler").open("wb") as filler:
            os.posix_fallocate(
                filler.fileno(), 0, shutil.disk_usage(store).free - free_kilobytes * 1024
            )
        with pytest.raises(OSError) as error_info:
            pipeline.run_pipeline(run)
        assert (
            isinstance(error_info.value, QueueUnavailable) or error_info.value.errno == errno.ENOSPC
        )
        (store / "filler").unlink()
        assert_recovers(shop, clean_run)
    finally:
        subprocess.run(["umount", "--lazy", store], check=True)


def test_a_database_that_disconnects_during_the_gate(shop, clean_run, postgres_url, monkeypatch):
    monkeypatch.setenv("QUEUE", postgres_url)
    settings = yaml.safe_load((shop / "offab.yaml").read_text())
    (shop / "offab.yaml").write_text(yaml.safe_dump(settings | {"queue": {"url": "${QUEUE}"}}))
    inserts = []

    def terminate_connection(connection, _, statement, *__):
        inserts.extend([statement] if statement.startswith("INSERT INTO offab_entries") else [])
        if len(inserts) == 2:
            inserts.append("ended")
            session = connection.connection.driver_connection.info.backend_pid
            with sa.create_engine(postgres_url, poolclass=sa.NullPool).connect() as other:
                other.execute(sa.select(sa.func.pg_terminate_backend(session, 10_000)))

    sa.event.listen(sa.Engine, "after_cursor_execute", terminate_connection)
    try:
        with pytest.raises(QueueUnavailable):
            pipeline.run_pipeline(plan_run(shop))
    finally:
        sa.event.remove(sa.Engine, "after_cursor_execute", terminate_connection)
    assert list_queue_states(shop) == []
    assert_recovers(shop, clean_run)
