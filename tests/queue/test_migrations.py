"""Every released storage format opens, on both databases."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import get_args

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from offab import Screening
from offab.errors import InputError
from offab.queue import STATES, Entry, Queue, VerdictRecord, WrongState, tables
from offab.queue.records import ReasonCode
from offab.queue.screening import list_screening_events, list_screening_tests, start_screening_test
from tests.dags.builders import iter_leaves
from tests.queue.builders import (
    apply_decisions,
    drop_tables,
    get_states,
    make_decision,
    make_progress,
    make_project,
    make_result,
    store_screenable_result,
)

# Never edit a dump. With each new migration, add one.
DUMPS = sorted(Path(__file__).with_name("formats").glob("*.sql"))
# (state, reason, withdrawn_by, expected reason_code), as formats 0001 and 0002 stored them.
LEGACY_REASONS = [
    ("review", "The gate says review.", None, "verdict"),
    ("queued", "The gate says promote.", None, "verdict"),
    ("queued", "Approved by gate.approve (unseen_items). It rests on them.", None, "auto_approved"),
    ("queued", "Approved in place of 'a': No room", None, "approved"),
    ("running", "Claimed for exp-2.", None, "claimed"),
    ("finished", "Online uplift +2.0% (95% interval -2.0% to +6.0%).", None, "result_recorded"),
    ("withdrawn", "No room in the queue. A later run brings it back.", None, "no_capacity"),
    (
        "withdrawn",
        "No room: the queue's 3 place(s) went to better candidates.",
        None,
        "no_capacity",
    ),
    ("withdrawn", "No room in the queue: other entries hold the places.", None, "no_capacity"),
    ("withdrawn", "No room in the queue: it gave its place to 'a'.", None, "evicted"),
    ("withdrawn", "The verdict is now reject. It is worse.", None, "verdict_changed"),
    ("withdrawn", "Replaced by version 2.", None, "superseded"),
    ("withdrawn", "Withdrawn: No room", "ana", "withdrawn"),
    ("withdrawn", "Test abandoned: May return", "ana", "abandoned"),
    ("withdrawn", "May return: fixed", None, "withdrawal_lifted"),
]


def restore_dump(dump, queue, extra_entries=()):
    """Load a SQLite dump into the queue's database, in the dump's format, and return its rows.

    Each of `extra_entries` holds the columns in which it differs from the entry 'withdrawn'.
    """
    with closing(sqlite3.connect(":memory:")) as source:
        source.executescript(dump.read_text())
        source.row_factory = sqlite3.Row
        [template] = source.execute("SELECT * FROM offab_entries WHERE candidate = 'withdrawn'")
        with source:
            source.executemany(
                f"INSERT INTO offab_entries VALUES ({', '.join('?' * len(template))})",
                [list((dict(template) | changes).values()) for changes in extra_entries],
            )
        dumped_names = {row["name"] for row in source.execute("SELECT name FROM sqlite_master")}
        rows_by_table = {
            name: [dict(row) for row in source.execute(f"SELECT * FROM {name}")]
            for name in tables.metadata.tables.keys() & dumped_names
        }
        if file := queue.database.file:
            file.parent.mkdir()
            with closing(sqlite3.connect(file)) as target:
                source.backup(target)
            return rows_by_table
    drop_tables(queue)
    with sa.create_engine(queue.database.url, poolclass=sa.NullPool).begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "offab.queue:migrations")
        command.upgrade(config, dump.stem)
        connection.exec_driver_sql("SET LOCAL TIME ZONE 'UTC'")
        for name, rows in rows_by_table.items():
            columns = [column for column in rows[0] if column != "id"]
            values = ", ".join(f"%({column})s" for column in columns)
            rows = [row | {"project": queue.database.name} for row in rows]
            connection.exec_driver_sql(
                f"INSERT INTO {name} ({', '.join(columns)}) VALUES ({values})", rows
            )
    return rows_by_table


def test_the_migrations_give_the_tables_that_the_code_expects(queue):
    with queue.database.begin_write() as connection:
        options = {"version_table": tables.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert context.get_current_revision() == tables.REVISION
        changes = compare_metadata(context, tables.metadata)
    assert [change for change in changes if "offab_" in str(change)] == []


def test_a_newer_format_is_refused_and_not_modified(tmp_path):
    project = make_project(tmp_path)
    apply_decisions(project, make_decision("a"))
    file = Queue.open(project).database.file
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE offab_version SET version_num = '9999'")
    stored = file.read_bytes()
    for operation in (
        lambda: get_states(project),
        lambda: apply_decisions(project, make_decision("b")),
    ):
        with pytest.raises(InputError, match="Upgrade offab"):
            operation()
    assert file.read_bytes() == stored


def test_the_current_revision_has_a_dump():
    assert DUMPS[-1].stem == tables.REVISION


@pytest.mark.parametrize("dump", DUMPS, ids=lambda path: path.stem)
def test_a_queue_stored_by_each_release_opens_without_data_loss(project, queue, dump):
    rows_by_table = restore_dump(dump, queue)

    for row in rows_by_table["offab_entries"]:
        entry = queue.entry(row["candidate"]).model_dump(mode="json")
        assert entry["changed_at"] == row["changed_at"].replace(" ", "T") + "Z"
        for name in ("version", "state", "reason", "approved_by", "withdrawn_by", "experiment"):
            assert entry[name] == row[name]
        for name in ("latest", "when_queued"):
            assert (
                dict(iter_leaves(json.loads(row[name]))).items()
                <= dict(iter_leaves(entry[name])).items()
            )
    assert {entry.state: entry.reason_code for entry in queue.entries(STATES)} == {
        "review": "verdict",
        "queued": "approved",
        "running": "claimed",
        "finished": "result_recorded",
        "withdrawn": "withdrawn",
    }
    running = queue.entry("running")
    assert (running.arm, running.first_day) == ("running", running.changed_at.date())
    assert len(queue.list_latest_verdicts()) == len(rows_by_table["offab_verdicts"])
    assert get_states(project) == {state: state for state in STATES}
    [finished] = queue.entries(["finished"])
    assert (finished.experiment, finished.online.uplift_high) == ("exp-1", 0.003)
    assert finished.when_queued.estimates == {"dr": 0.004, "ncis": 0.002}
    assert queue.entries(["queued"])[0].approved_by == "ana"
    events = queue.events()
    assert [event.actor for event in events] == ["gate"] * 5 + ["ana"] * 5
    assert [event.reason for event in events] == [
        row["reason"] for row in rows_by_table["offab_events"]
    ]
    assert queue.history("held")[0].evidence.verdict == "hold"
    decisions = [make_decision(name) for name in ("withdrawn", "held", "queued")]
    assert apply_decisions(project, *decisions, day=2).queued == ["held"]
    assert queue.claim("queued", by="ana").latest.declaration["path"] == "2.parquet"

    stored_tests = [json.loads(row["test"]) for row in rows_by_table.get("offab_screenings", [])]
    tests = list_screening_tests(queue)
    assert len(tests) == len(stored_tests)
    for stored_test, test in zip(stored_tests, tests, strict=True):
        leaves = dict(iter_leaves(test.model_dump(mode="json")))
        assert dict(iter_leaves(stored_test)).items() <= leaves.items()
    store_screenable_result(project, make_decision("new", "review"))
    design = Screening(queue).preview("sweep")
    assert start_screening_test(queue, lambda _: design, by="ana", reason="").state == "running"
    assert list_screening_events(queue)[-1].number == len(tests) + 1


@pytest.mark.parametrize("dump", DUMPS[:2], ids=lambda path: path.stem)
def test_the_migration_derives_each_reason_code_from_the_stored_reason(queue, dump):
    extra_entries = [
        {"candidate": f"{code}-{index}", "state": state, "reason": reason, "withdrawn_by": actor}
        for index, (state, reason, actor, code) in enumerate(LEGACY_REASONS)
    ]
    restore_dump(dump, queue, extra_entries)

    entries = [queue.entry(row["candidate"]) for row in extra_entries]
    assert [
        (entry.state, entry.reason, entry.withdrawn_by, entry.reason_code) for entry in entries
    ] == LEGACY_REASONS
    entries_by_code = {entry.reason_code: entry for entry in entries}
    assert set(entries_by_code) == set(get_args(ReasonCode))
    assert {entry.reason_code for entry in entries if entry.is_waitlisted} == {
        "no_capacity",
        "evicted",
    }
    assert queue.approve(entries_by_code["no_capacity"].candidate, by="ben").state == "queued"
    lifted = entries_by_code["withdrawal_lifted"]
    assert queue.approve(lifted.candidate, by="ben") == lifted
    with pytest.raises(WrongState):
        queue.approve(entries_by_code["superseded"].candidate, by="ben")


def test_the_migration_marks_a_stored_win_that_broke_a_guardrail(queue):
    def make_row(guardrail):
        entry = Entry.from_verdict(
            VerdictRecord.list_from_result(make_result(make_decision("a")))[0], "running"
        )
        progress = make_progress(entry.replace(arm="a"), 9, "complete", guardrail=guardrail)
        return {
            "candidate": guardrail,
            "state": "finished",
            "progress": progress.model_dump_json(exclude_unset=True),
            "online": json.dumps({"uplift": 0.004, "uplift_low": 0.001, "uplift_high": 0.007}),
        }

    restore_dump(DUMPS[1], queue, map(make_row, ["broken", "kept"]))
    assert [queue.entry(name).outcome for name in ("broken", "kept")] == ["broken", "won"]
