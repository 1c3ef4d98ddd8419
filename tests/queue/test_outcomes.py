"""A test's outcome includes its guardrails, and its arm and first day can be corrected."""

import csv
import datetime as dt
import json

import pytest
from typer.testing import CliRunner

from offab.cli import app
from offab.errors import InputError
from offab.queue import Queue, WrongState, record_progress
from offab.queue.errors import ResultExists
from offab.study.api import track_record
from tests.queue.builders import apply_decisions, make_decision, make_progress, make_project


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def running(project, queue):
    apply_decisions(project, make_decision("a"), make_decision("b", uplift=0.001))
    return queue.claim("a", by="ana", first_day=dt.date(2026, 3, 2))


def test_a_test_that_wins_and_breaks_a_guardrail_is_broken_everywhere(project, queue, running):
    record_progress(project, [make_progress(running, 9, "complete", guardrail="broken")])

    [entry] = json.loads(run_command("queue", "list", project.root, "--state=finished", "--json"))
    assert (entry["outcome"], entry["broken_guardrails"]) == ("broken", ["order"])
    rows = csv.DictReader(run_command("queue", "export", project.root).splitlines())
    [row] = [row for row in rows if row["candidate"] == "a"]
    assert (row["outcome"], row["broken_guardrails"], row["control"]) == (
        "broken",
        "order",
        "control",
    )
    assert "broke the" in run_command("queue", "list", project.root)
    assert "broke the guardrail order" in queue.events()[-1].reason
    [placement] = apply_decisions(project, make_decision("a"), day=10).places
    assert "broke the guardrail order" in placement.message
    record = track_record(project)
    assert (record.winners, record.broken, record.gate.precision.value) == (0, 1, 0)


def test_a_manual_result_keeps_the_guardrail_that_the_log_broke(project, queue, running):
    record_progress(project, [make_progress(running, 4, guardrail="broken")])
    assert queue.entry("a").outcome is None
    assert queue.record("a", "5%", "2%", "8%", by="ana").outcome == "broken"


def test_a_reported_guardrail_is_validated_and_can_be_corrected(queue, running):
    result = ("a", "5%", "2%", "8%")
    with pytest.raises(InputError, match="Did you mean 'order'"):
        queue.record(*result, by="ana", broken_guardrails=["orders"])
    assert queue.record(*result, by="ana", broken_guardrails=["order"]).outcome == "broken"
    with pytest.raises(ResultExists, match="pass --replace to the command"):
        queue.record(*result, by="ana")
    assert queue.record(*result, by="bo", replace=True).outcome == "won"
    assert queue.events()[-1].actor == "bo"


@pytest.mark.parametrize(
    "fields",
    [
        {"arm": "control"},
        {"arm": "Control"},
        {"arm": "b "},
        {"first_day": dt.date(26, 12, 16)},
        {"first_day": dt.date(2025, 3, 2)},
        {"first_day": dt.date.max},
    ],
    ids=str,
)
def test_the_controls_arm_and_an_implausible_day_are_refused(queue, running, fields):
    before = queue.events()
    for action, candidate in ((queue.claim, "b"), (queue.amend, "a")):
        with pytest.raises(InputError, match=f"{next(iter(fields))}="):
            action(candidate, by="ana", **fields)
    assert queue.events() == before


def test_a_candidate_that_has_the_controls_name_gets_another_arm(tmp_path):
    project = make_project(tmp_path)
    apply_decisions(project, make_decision("control"))
    assert Queue.open(project).claim(by="ana").arm == "control@1"


def test_amending_a_test_discards_its_progress_and_is_audited(project, queue, running):
    stale_progress = make_progress(running, 9, "complete")
    record_progress(project, [make_progress(running, 4, guardrail="broken")])
    for _ in range(2):
        run_command("queue", "amend", project.root, "a", "--arm=B", "--first-day=2026-03-05")
    record_progress(project, [stale_progress])

    entry = queue.entry("a")
    assert (entry.state, entry.arm, entry.first_day.day) == ("running", "B", 5)
    assert (entry.progress, entry.broken_guardrails) == (None, [])
    assert [event.reason for event in queue.events(candidate="a")[2:]] == [
        "Amended the arm from 'a' to 'B' and the first day from 2026-03-02 to 2026-03-05."
    ]
    with pytest.raises(WrongState, match="only a running test"):
        queue.amend("b", by="ana", arm="C")
    queue.claim("b", by="ana")
    with pytest.raises(WrongState, match="already uses arm='B'"):
        queue.amend("b", by="ana", arm="B")
