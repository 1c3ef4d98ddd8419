"""The operator in real DAGs, with a fake task instance. test_installation.py has a live Airflow."""

import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from offab.config.project import Project
from offab.queue import Queue
from scripts.local_airflow import CHECKOUT
from tests.dags.builders import edit_yaml
from tests.pipeline.shop_project import DAY, make_scores_policy, write_shop_project

RUN_ID = "scheduled__2026-03-05T00:00:00+00:00"


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIRFLOW_HOME", str(tmp_path_factory.mktemp("airflow")))
        import airflow.sdk.exceptions

        yield airflow.sdk


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "shop").mkdir()
    shop = write_shop_project(tmp_path / "shop")
    edit_yaml(shop / "offab.yaml", {"store": {"url": str(tmp_path / "store")}})
    return shop


@pytest.fixture
def make_task(sdk, shop):
    """Return a function that builds `evaluate >> register >> announce >> teardown`."""
    from offab.operators import OffabEvaluateOperator

    def build_dag(dag_id="training", **arguments):
        with sdk.DAG(dag_id):
            task = OffabEvaluateOperator(task_id="evaluate", **{"project": shop} | arguments)
            sdk.chain(
                task,
                sdk.BaseOperator(task_id="register"),
                sdk.BaseOperator(task_id="announce", trigger_rule="all_done"),
                sdk.BaseOperator(task_id="clean_up").as_teardown(),
            )
        return task

    return build_dag


def make_context(task, map_index=-1, **variables):
    xcoms, events = {}, []
    ti = SimpleNamespace(
        dag_id=task.dag_id,
        task_id=task.task_id,
        run_id=RUN_ID,
        map_index=map_index,
        try_number=1,
        max_tries=0,
        xcom_push=lambda key, value: xcoms.update({key: value}),
    )
    due_time = datetime(2026, 3, 5, tzinfo=UTC)
    accessor = SimpleNamespace(add=lambda asset, extra: events.append((asset.name, extra)))
    return variables | {
        "ti": ti,
        "dag": task.dag,
        "dag_run": SimpleNamespace(run_type="scheduled", data_interval_end=due_time),
        "outlet_events": {task.outlets[-1]: accessor},
        "xcoms": xcoms,
        "events": events,
    }


def get_report(monkeypatch, context):
    """Request the task's link from the plugin's pages, with no project in OFFAB_PROJECTS."""
    monkeypatch.syspath_prepend(CHECKOUT / "plugins")
    from offab_pages.app import create_app
    from offab_pages.host import Host

    from offab.operators import TaskReportLink

    project_directory = context["xcoms"].get("offab_project")
    host = Host(lambda: None, None, None, None, read_task_project=lambda task: project_directory)
    link = TaskReportLink().get_link(None, ti_key=context["ti"])
    return TestClient(create_app(host)).get(link.removeprefix("/offab"))


def test_it_queues_a_rendered_candidate_and_writes_nothing_in_the_project(
    make_task, shop, monkeypatch
):
    files = sorted(shop.rglob("*"))
    task = make_task(candidates="{{ trained }}", trained_until="earlier", require="promote")
    context = make_context(task, trained={"new": make_scores_policy("b") | {"version": None}})
    task.render_template_fields(context)
    [decision] = json.loads(json.dumps(task.execute(context), allow_nan=False))

    assert (decision["candidate"], decision["verdict"]) == ("new", "promote")
    [entry] = Queue.open(Project.load(shop)).entries()
    assert (entry.version, entry.state) == (decision["version"], "queued")
    extra = {"project": "shop", "batch": "training.evaluate", "date": str(DAY)}
    assert context["events"] == [("offab_promotions", extra | {"candidates": ["new"]})]
    assert sorted(shop.rglob("*")) == files
    assert f"training.evaluate/{RUN_ID}" in get_report(monkeypatch, context).text
    # Another DAG on the same schedule has the same run id, and a report of its own.
    context["ti"].dag_id = "other"
    assert get_report(monkeypatch, context).status_code == 404


def test_an_unmet_requirement_skips_every_later_task_and_keeps_the_result(sdk, make_task):
    task = make_task(candidates={"new": make_scores_policy("b")}, require="promote")
    context = make_context(task)
    with pytest.raises(sdk.exceptions.DownstreamTasksSkipped) as skipped:
        task.execute(context)
    assert sorted(skipped.value.tasks) == ["announce", "register"]
    assert [decision["verdict"] for decision in context["xcoms"]["return_value"]] == ["review"]
    assert [asset for asset, _ in context["events"]] == ["offab_reviews"]


def test_the_link_follows_a_task_that_fails_and_is_cleared(sdk, make_task, shop, monkeypatch):
    task = make_task(batch="y", dry_run=True)
    context = make_context(task)
    with pytest.raises(sdk.exceptions.AirflowFailException, match="has no batch 'y'"):
        task.execute(context)
    assert "has no batch" in get_report(monkeypatch, context).text

    (shop / "batches/x.yaml").rename(shop / "batches/y.yaml")
    assert [decision["candidate"] for decision in task.execute(context)] == ["b", "w"]
    assert "has no batch" not in get_report(monkeypatch, context).text
    assert (Queue.open(Project.load(shop)).entries(), context["events"]) == ([], [])


@pytest.mark.parametrize(
    ("arguments", "map_index", "message"),
    [
        ({}, -1, "exactly one of candidates and batch"),
        ({"batch": "x", "candidates": {}}, -1, "exactly one of candidates and batch"),
        ({"batch": "x", "require": "promoted"}, -1, "require: .*'promoted'"),
        ({"batch": "x", "date": "None"}, -1, "date: "),
        ({"batch": "x", "trained_until": "earlier"}, -1, "goes with candidates"),
        ({"batch": "x", "project": "projects/shop"}, -1, "absolute path"),
        ({"candidates": "model.joblib"}, -1, "candidates: .*dictionary"),
        ({"candidates": {"new": {"path": object()}}}, -1, "Save a model"),
        ({"batch": "x", "require": "promote"}, 0, "can't skip register"),
    ],
)
def test_invalid_arguments_fail_without_a_retry(sdk, make_task, arguments, map_index, message):
    task = make_task(**arguments)
    with pytest.raises(sdk.exceptions.AirflowFailException, match=message):
        task.execute(make_context(task, map_index))
