"""The contents of a claim, and the progress that runs record for it."""

import csv
import datetime as dt
import io

import pytest

from offab.queue import Queue, WrongState, record_progress
from offab.queue.export import format_entries_csv
from offab.queue.messages import get_online_scale
from offab.results import OnlineTest
from tests.queue.builders import (
    METRICS,
    apply_decisions,
    make_decision,
    make_progress,
    make_project,
)


@pytest.fixture
def running_entry(project, queue):
    apply_decisions(project, make_decision("a"))
    return queue.claim(by="platform", experiment="exp-1")


def test_a_claim_has_the_declaration_the_metrics_and_the_plan_of_that_day(tmp_path, location):
    project = make_project(tmp_path, arms="variant", **location)
    queue = Queue.open(project)
    plan = OnlineTest(users_per_group=9_000, days=14, traffic_share=0.1, groups=3)
    apply_decisions(project, make_decision("a"))
    apply_decisions(project, make_decision("a", uplift=0.006, online_test=plan), day=3)
    claimed = queue.claim(by="platform")
    apply_decisions(project, make_decision("a", "reject", -0.01), day=4)

    assert queue.entry("a") == claimed
    assert claimed.latest.declaration == {"kind": "scores", "path": "3.parquet"}
    assert claimed.latest.metrics == {name: METRICS[name] for name in ("click", "order")}
    assert claimed.latest.plan == plan
    assert (claimed.arm, claimed.arm_column, claimed.first_day) == ("a", "variant", queue.today)

    finished = queue.record("a", "2%", "1%", "3%", by="ana")
    [row] = csv.DictReader(io.StringIO(format_entries_csv([finished], "shop")))
    assert finished.offline == claimed.latest
    assert (row["date"], row["uplift"], row["ncis_uplift"]) == ("2026-03-03", "0.006", "0.003")


def test_percentages_are_relative_to_the_baseline(project, queue):
    apply_decisions(project, make_decision("a"), baseline={"click": 0.08})
    assert queue.record("a", "5%", "0%", "10%", by="ana").online.uplift == pytest.approx(0.004)


def test_no_two_running_tests_share_an_arm(project, queue, running_entry):
    apply_decisions(project, make_decision("a", version="2"), day=2)
    with pytest.raises(WrongState, match="already uses arm='a'"):
        queue.claim(by="platform", arm="a")
    second = queue.claim(by="platform", first_day=dt.date(2026, 3, 9))
    assert (second.arm, second.first_day) == ("a@2", dt.date(2026, 3, 9))


def test_an_abandoned_test_keeps_its_name_and_its_days(queue, running_entry):
    abandoned = queue.withdraw("a", by="ana")
    assert (abandoned.experiment, abandoned.arm, abandoned.last_day) == ("exp-1", "a", queue.today)
    with pytest.raises(WrongState, match="already uses experiment='exp-1'"):
        queue.claim(by="platform", experiment="exp-1")


def test_progress_is_monotonic_and_each_alert_is_logged_once(project, queue, running_entry):
    for day in (4, 5, 5, 3):
        record_progress(project, [make_progress(running_entry, day, alerts=["uneven_split"])])
    assert queue.entry("a") == running_entry.replace(
        progress=make_progress(running_entry, 5, alerts=["uneven_split"])
    )
    assert [event.reason for event in queue.events()[2:]] == ["The run found uneven_split."]


def test_a_complete_test_is_finished_once_and_attributed_to_the_run(project, queue, running_entry):
    for run_id in ("monday", "again"):
        record_progress(
            project, [make_progress(running_entry, 8, "complete")], run_id=run_id, batch="sweep"
        )
    entry, event = queue.entry("a"), queue.events()[-1]
    assert (entry.state, entry.outcome, entry.last_day) == ("finished", "won", dt.date(2026, 3, 8))
    assert (event.actor, event.run_id, len(queue.events())) == ("gate", "monday", 3)
    # Relative to the control's value, and not to the offline baseline.
    assert get_online_scale(entry).format_uplift(entry.online.uplift) == "+10.0%"


def test_a_run_finishes_no_test_that_is_invalid_or_was_abandoned(project, queue, running_entry):
    record_progress(project, [make_progress(running_entry, 8, "invalid")])
    assert queue.entry("a").state == "running"
    abandoned = queue.withdraw("a", by="ana")
    record_progress(project, [make_progress(running_entry, 9, "complete")])
    assert queue.entry("a") == abandoned
