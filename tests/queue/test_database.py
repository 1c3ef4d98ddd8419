import multiprocessing
import os
import shutil
import signal
from collections import Counter

import pytest
import sqlalchemy as sa

from offab.config.project import Project
from offab.errors import InputError
from offab.queue import STATES, Queue, QueueUnavailable, apply_run, check_queue, tables
from offab.queue.repository import QueueRepository
from tests.queue.builders import (
    apply_decisions,
    drop_tables,
    get_states,
    make_decision,
    make_project,
    make_result,
)

# Forked, because eight fresh interpreters would spend seconds on imports.
processes = multiprocessing.get_context("fork")


def run_concurrently(function, count=8):
    """Return `function(index)` from each of `count` processes that start together."""
    barrier, results = processes.Barrier(count), processes.Queue()

    def run_worker(index):
        barrier.wait()
        try:
            results.put(function(index))
        except Exception as error:
            results.put(RuntimeError(repr(error)))

    workers = [processes.Process(target=run_worker, args=(index,)) for index in range(count)]
    for process in workers:
        process.start()
    values = [results.get(timeout=120) for _ in workers]
    for process in workers:
        process.join()
    assert not [value for value in values if isinstance(value, Exception)]
    return values


def test_eight_concurrent_first_runs_migrate_once_and_queue_each_winner_once(project, queue):
    if not queue.database.file:
        drop_tables(queue)
    results = [
        make_result(*map(make_decision, "abc"), make_decision("d", "hold")) for _ in range(8)
    ]
    changes = run_concurrently(lambda index: apply_run(project, results[index]))

    assert get_states(project) == dict.fromkeys("abc", "queued")
    assert sorted(name for change in changes for name in change.queued) == ["a", "b", "c"]
    assert len(queue.events()) == 3


def test_eight_concurrent_claimers_never_get_the_same_entry(tmp_path, location):
    project = make_project(tmp_path, capacity=40, **location)
    names = [f"model-{index}" for index in range(40)]
    apply_decisions(project, *map(make_decision, names))
    queue = Queue.open(project)

    def claim_all(index):
        return [entry.candidate for entry in iter(lambda: queue.claim(by=str(index)), None)]

    assert Counter(name for claimed in run_concurrently(claim_all) for name in claimed) == Counter(
        names
    )


def inject_fault_after_two_saves(monkeypatch, interrupt):
    save, saved = QueueRepository.save_entry, []

    def save_then_interrupt(repository, *arguments, **run):
        saved.append(save(repository, *arguments, **run))
        if len(saved) == 2:
            interrupt(repository.connection)

    monkeypatch.setattr(QueueRepository, "save_entry", save_then_interrupt)


def assert_run_is_atomic(project, run_with_fault):
    queue = Queue.open(project)
    apply_decisions(project, make_decision("old"))
    result = make_result(make_decision("old", "reject"), *map(make_decision, "abc"), day=2)
    before = queue.entries(STATES), queue.events(), queue.list_latest_verdicts()

    run_with_fault(result)

    assert (queue.entries(STATES), queue.events(), queue.list_latest_verdicts()) == before
    assert apply_run(project, result).queued == ["a", "b", "c"]
    assert get_states(project) == dict.fromkeys("abc", "queued") | {"old": "withdrawn"}


def test_a_run_killed_mid_transaction_leaves_no_partial_promotion(project):
    def run_with_fault(result):
        with pytest.MonkeyPatch.context() as patch:
            inject_fault_after_two_saves(patch, lambda _: os.kill(os.getpid(), signal.SIGKILL))
            process = processes.Process(target=apply_run, args=(project, result))
            process.start()
            process.join()
        assert process.exitcode == -signal.SIGKILL

    assert_run_is_atomic(project, run_with_fault)


def test_a_connection_lost_mid_transaction_leaves_no_partial_promotion(project, queue):
    def drop_connection(connection):
        if queue.database.file:
            connection.connection.driver_connection.close()
            return
        session = connection.scalar(sa.select(sa.func.pg_backend_pid()))
        with sa.create_engine(queue.database.url, poolclass=sa.NullPool).connect() as other:
            assert other.scalar(sa.text(f"SELECT pg_terminate_backend({session}, 10000)"))

    def run_with_fault(result):
        with pytest.MonkeyPatch.context() as patch:
            inject_fault_after_two_saves(patch, drop_connection)
            with pytest.raises((QueueUnavailable, sa.exc.DBAPIError)):
                apply_run(project, result)

    assert_run_is_atomic(project, run_with_fault)


def test_projects_that_share_a_database_keep_their_own_queues(tmp_path, location):
    url = location.get("url", f"sqlite:///{tmp_path}/shared.db")
    music, video = (make_project(tmp_path / name, url=url) for name in ("music", "video"))
    apply_decisions(music, make_decision("a"), make_decision("b"), day=9)
    apply_decisions(video, make_decision("a"))
    Queue.open(video).claim(by="x")

    assert get_states(music) == {"a": "queued", "b": "queued"}
    assert get_states(video) == {"a": "running"}
    assert [record.candidate for record in Queue.open(video).list_latest_verdicts()] == ["a"]


def test_reading_a_queue_that_does_not_exist_creates_nothing(project, queue):
    if not queue.database.file:
        drop_tables(queue)
    check_queue(project)
    assert queue.entries(STATES) == queue.events() == queue.list_latest_verdicts() == []
    assert [file.name for file in project.root.iterdir()] == ["offab.yaml"]
    if not queue.database.file:
        with sa.create_engine(queue.database.url, poolclass=sa.NullPool).connect() as connection:
            assert not sa.inspect(connection).has_table(tables.VERSION_TABLE)


@pytest.mark.parametrize("settings", [{}, {"url": "sqlite:///local.db"}])
def test_a_renamed_project_keeps_its_sqlite_queue(tmp_path, settings):
    apply_decisions(make_project(tmp_path / "before", **settings), make_decision("a"))
    assert get_states(Project.load(shutil.move(tmp_path / "before", tmp_path / "after"))) == {
        "a": "queued"
    }


@pytest.mark.parametrize("url", ["sqlite://", "sqlite:///:memory:", "mysql://host/offab"])
def test_a_database_that_can_not_hold_the_queue_is_refused(tmp_path, url):
    with pytest.raises(InputError, match="a SQLite file or a PostgreSQL database"):
        Queue.open(make_project(tmp_path, url=url))


@pytest.mark.parametrize("byte_range", [slice(0, 100), slice(4096, 4200), slice(-4096, -3900)])
def test_a_corrupt_file_is_detected_early_and_named(tmp_path, byte_range):
    project = make_project(tmp_path)
    apply_decisions(project, make_decision("a"))
    check_queue(project)
    file = Queue.open(project).database.file
    content = bytearray(file.read_bytes())
    content[byte_range] = b"x" * len(content[byte_range])
    file.write_bytes(content)
    with pytest.raises(InputError, match=r"queue\.db is corrupt.*backup"):
        check_queue(project)


def test_an_unavailable_database_is_named_without_its_password(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    url = f"postgresql://ana:${{SECRET}}@/offab?host={tmp_path}&password=${{SECRET}}"
    with pytest.raises(QueueUnavailable, match="offab is unavailable") as raised:
        check_queue(make_project(tmp_path, url=url))
    assert "hunter2" not in str(raised.value)
