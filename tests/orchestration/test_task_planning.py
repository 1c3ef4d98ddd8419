from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab.config.project import Project, ProjectSettings
from offab.errors import InputError
from offab.orchestration.task_planning import (
    DagRunRequest,
    EvaluationConf,
    plan_tasks,
    should_wait_for_log,
)
from offab.storage import archive
from tests.dags.builders import edit_yaml, write_small_project

DAY = date(2026, 3, 10)
DUE = datetime(2026, 3, 11, tzinfo=UTC)
ZONES = st.sampled_from(["UTC", "Asia/Seoul", "America/Los_Angeles", "Pacific/Kiritimati"])


def make_request(reference_time=DUE, is_scheduled=True, **conf):
    return DagRunRequest(EvaluationConf.parse(conf), "run", reference_time, is_scheduled)


def export_no_connections(project):
    pass


def make_project(zone):
    settings = {"log": {"path": "x", "timezone": zone}, "metrics": {"click": {"role": "goal"}}}
    return Project(None, ProjectSettings(**settings, production={"kind": "uniform"}))


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFAB_PROJECTS", str(tmp_path))
    return write_small_project(tmp_path / "shop", users=20, requests=50, last_day=DAY)


@given(ZONES, st.datetimes(datetime(2020, 1, 1), datetime(2030, 1, 1), timezones=st.just(UTC)))
def test_a_manual_run_takes_the_last_whole_day_in_the_projects_zone(zone, reference_time):
    day = make_request(reference_time, is_scheduled=False).get_last_day(make_project(zone))
    assert day + timedelta(days=1) == reference_time.astimezone(ZoneInfo(zone)).date()


@given(ZONES)
def test_a_daily_run_takes_its_own_date_unless_one_is_given(zone):
    assert make_request().get_last_day(make_project(zone)) == DAY
    assert make_request(date="2025-01-31").get_last_day(make_project(zone)) == date(2025, 1, 31)


def test_an_earlier_schedule_takes_a_day_that_has_ended_in_the_east():
    assert make_request(DUE - timedelta(hours=8)).get_last_day(make_project("Asia/Seoul")) == DAY


def test_emptied_form_fields_mean_the_default():
    assert EvaluationConf.parse({"batch": "", "date": "", "project": None}) == EvaluationConf()


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ({"dryrun": True}, "Did you mean 'dry_run'"),
        ({"date": "10/03/2026"}, "date"),
        ({"project": "/etc"}, "no project '/etc'"),
    ],
)
def test_invalid_conf_is_refused(shop, conf, message):
    with pytest.raises(InputError, match=message):
        plan_tasks(make_request(**conf), export_no_connections)


def test_nothing_to_evaluate_is_an_error_and_a_named_batch_need_not_be_active(shop):
    edit_yaml(shop / "batches/sweep.yaml", {"active": False})
    with pytest.raises(InputError, match="no active batch"):
        plan_tasks(make_request(), export_no_connections)
    [failure] = archive.list_outcomes(Project.load(shop), "run")
    assert "no active batch" in failure.message
    [task_spec] = plan_tasks(make_request(batch="sweep", dry_run=True), export_no_connections)
    assert task_spec["name"] == "shop/sweep"
    assert archive.list_outcomes(Project.load(shop), "run") == []


def test_a_batchs_name_selects_the_projects_that_have_it(shop):
    music = write_small_project(shop.with_name("music"), users=20, requests=50, last_day=DAY)
    (music / "batches/sweep.yaml").rename(music / "batches/new.yaml")
    task_specs = plan_tasks(make_request(batch="new"), export_no_connections)
    assert [task_spec["name"] for task_spec in task_specs] == ["music/new"]
    with pytest.raises(InputError, match="No project has a batch 'old'"):
        plan_tasks(make_request(batch="old"), export_no_connections)


def test_a_project_that_is_unreachable_or_invalid_is_listed_and_stops_no_other(shop):
    write_small_project(shop.with_name("music"), users=20, requests=50, last_day=DAY)
    shop.with_name("news").mkdir()
    (shop.with_name("news") / "offab.yaml").write_text("log: 3")

    def connect(project):
        if project.root.name == "music":
            raise ConnectionError("unreachable")

    task_specs = plan_tasks(make_request(), connect)
    assert [task_spec["name"] for task_spec in task_specs] == ["music/sweep", "news", "shop/sweep"]


def test_a_batch_follows_the_first_valid_one(shop):
    edit_yaml(shop / "offab.yaml", {"tasks": 2})
    (shop / "batches/a-typo.yaml").write_text("candidate: {}")
    (shop / "batches/twin.yaml").write_text("candidates: {u: {kind: uniform}}")
    (shop / "batches/wider.yaml").write_text("candidates: {b: {kind: logged, column: b}}")
    task_specs = plan_tasks(make_request(), export_no_connections)
    assert {
        task_spec["batch"]: (task_spec["first_map_index"], task_spec["leader_map_indices"])
        for task_spec in task_specs
    } == {
        "a-typo": (0, []),
        "sweep": (1, []),
        "twin": (3, [1, 2]),
        "wider": (5, [1, 2]),
    }


@pytest.mark.parametrize(
    ("zone", "has_arrived", "hours", "should_wait"),
    [
        ("UTC", True, 0, False),
        ("UTC", False, 5.9, True),
        ("UTC", False, 6, False),
        ("Asia/Seoul", False, 5.9, True),  # counted from when the run became due
        ("America/Los_Angeles", True, 6.9, True),  # the day isn't over there
        ("America/Los_Angeles", False, 12.9, True),
        ("America/Los_Angeles", False, 13, False),
    ],
)
def test_waits_for_a_late_day_up_to_the_deadline(shop, zone, has_arrived, hours, should_wait):
    edit_yaml(shop / "offab.yaml", {"log": {"timezone": zone, "wait_hours": 6}})
    due = DUE if has_arrived else DUE + timedelta(days=3)
    assert (
        should_wait_for_log(
            "shop", make_request(due), due + timedelta(hours=hours), export_no_connections
        )
        == should_wait
    )
