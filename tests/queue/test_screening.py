"""Choosing, storing and auditing screening tests, on both databases."""

import datetime as dt

import pytest

from offab import InputError, Screening
from offab.queue import UnknownEntry, WrongState, apply_run
from offab.queue.screening import record_screening_progress
from offab.results.screening import ArmProgress, ScreeningProgress
from tests.queue.builders import make_decision, make_project, store_screenable_result


@pytest.fixture
def screening(tmp_path, location):
    project = make_project(tmp_path / "shop", arms="arm", **location)
    result = store_screenable_result(
        project,
        make_decision("proven"),
        make_decision("likely", "review"),
        make_decision("withdrawn", "review"),
        make_decision("unsure", "hold", uplift=-0.001),
        make_decision("poor", "hold", uplift=-0.01),
        make_decision("worse", "reject", uplift=-0.01),
        make_decision("faulty", "unreliable", code="invalid_input"),
    )
    apply_run(project, result)
    screening = Screening.open(project)
    screening.queue.withdraw("withdrawn", by="ana")
    return screening


def make_progress(test, day, status, arm_status):
    date = test.first_day + dt.timedelta(day)
    changes = {"status": arm_status, "decided_on": None if arm_status == "running" else date}
    arms = [ArmProgress.from_arm(arm).model_copy(update=changes) for arm in test.arms]
    return ScreeningProgress(
        number=test.number, date=date, status=status, planned_days=7, arms=arms
    )


def test_only_undecided_candidates_are_contenders_and_are_priced(screening):
    price = screening.preview("sweep").price
    assert price.candidates == ["likely", "unsure"]
    assert screening.preview("sweep", top=9).price.candidates == ["likely", "unsure", "poor"]
    assert screening.list_tests() == []
    # 14 days have the error sqrt(0.8 / 0.05 * 1e-5), which is multiplied by z(1.25%) + z(80%).
    assert (price.days, price.is_feasible) == (14, True)
    assert price.detectable_uplift == pytest.approx(0.01265 * (2.241 + 0.842), rel=1e-3)
    assert price.cost == pytest.approx(-0.025 * (0.004 - 0.001) / 0.05)
    assert price.cost_total == pytest.approx(14_000 * price.cost)
    small = screening.preview("sweep", uplift=0.02).price
    assert not small.is_feasible
    assert screening.preview(
        "sweep", uplift=0.02, traffic=small.required_traffic + 1e-6
    ).price.is_feasible


def test_one_test_runs_at_a_time_and_each_action_is_idempotent_and_audited(screening):
    with pytest.raises(UnknownEntry):
        screening.stop(by="ben")
    test = screening.start("sweep", by="ana", reason="new retrieval")
    assert screening.start("sweep", by="ana") == test == screening.get_latest_test()
    with pytest.raises(WrongState, match="Stop it"):
        screening.start("sweep", by="ana", traffic=0.1)
    stopped = screening.stop(by="ben")
    assert (stopped.state, stopped.last_day) == ("stopped", screening.queue.today)
    second = screening.start("sweep", by="ana")
    assert screening.stop(by="ben", number=1) == stopped
    assert screening.list_tests() == [stopped, second]
    assert (second.arms[0].arm, second.salt != test.salt) == ("screen2-likely", True)
    events = screening.list_events()
    assert [(event.number, event.actor, event.action) for event in events] == [
        (1, "ana", "started"),
        (1, "ben", "stopped"),
        (2, "ana", "started"),
    ]
    assert "new retrieval" in events[0].reason


def test_progress_is_recorded_once_and_never_by_an_earlier_day(screening):
    test = screening.start("sweep", by="ana", top=1)
    updates = [(2, "running", "running"), (1, "running", "worse"), *[(3, "complete", "proven")] * 2]
    for update in updates:
        record_screening_progress(screening.queue, make_progress(test, *update), "run")
    stored = screening.get_latest_test()
    assert (stored.state, stored.progress) == ("finished", make_progress(test, *updates[-1]))
    assert [event.action for event in screening.list_events()] == ["started", "decided", "finished"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"traffic": 5}, "traffic=5"),
        ({"traffic": float("nan")}, "traffic=nan"),
        ({"top": 0}, "top=0"),
        ({"uplift": 5}, "uplift=5"),
        ({"first_day": dt.date(2006, 3, 1)}, "implausible"),
        ({"batch": "swept"}, "No run of batch 'swept'"),
    ],
)
def test_invalid_arguments_are_refused(tmp_path, arguments, message):
    project = make_project(tmp_path, arms="arm")
    store_screenable_result(project, make_decision("a", "review"))
    with pytest.raises(InputError, match=message):
        Screening.open(project).start(**{"batch": "sweep", "by": "ana"} | arguments)


def test_a_project_without_arms_cannot_start_a_test(tmp_path):
    with pytest.raises(InputError, match="online: "):
        Screening.open(make_project(tmp_path)).start("sweep", by="ana")
