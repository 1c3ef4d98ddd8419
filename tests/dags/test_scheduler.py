"""The DAGs under a real scheduler."""

import shutil
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest

from benchmarks.worlds import make_field
from offab.config.project import Project
from offab.queue import Queue
from scripts.local_airflow import CHECKOUT, MAIN_DAG, LocalAirflow
from tests.dags.builders import assert_same_as_cli, read_stored_outcome, write_small_project

pytestmark = pytest.mark.services


def list_run_ids(airflow, run_type, dag_id=MAIN_DAG):
    dag_runs = airflow.call_api("GET", f"/dags/{dag_id}/dagRuns?run_type={run_type}")["dag_runs"]
    return [run["dag_run_id"] for run in dag_runs]


def wait_for_first_run(airflow, run_type, dag_id=MAIN_DAG):
    return airflow.wait_until(lambda: list_run_ids(airflow, run_type, dag_id), f"a {run_type} run")[
        -1
    ]


def test_scheduled_manual_and_backfill_runs_each_evaluate_their_day(tmp_path):
    yesterday = datetime.now(UTC).date() - timedelta(days=1)
    earlier = yesterday - timedelta(days=2)
    # Runs become due at midnight, so only the longest wait is still on at most times of day.
    shop = write_small_project(
        tmp_path / "shop", {"log": {"wait_hours": 23}}, days=4, window_days=2
    )
    late_file = shop / f"logs/{yesterday}.parquet"
    should_wait = datetime.now(UTC).hour < 22
    if should_wait:
        late_file.rename(tmp_path / "late")

    with LocalAirflow(tmp_path / "airflow", [shop], schedule=True) as airflow:
        airflow.unpause("offab_example_launch")
        airflow.unpause()
        scheduled = wait_for_first_run(airflow, "scheduled")
        if should_wait:
            airflow.wait_until(
                lambda: (
                    "up_for_reschedule"
                    in [t["state"] for t in airflow.list_task_instances(scheduled)]
                ),
                "the run to wait for the log",
            )
            (tmp_path / "late").rename(late_file)
            clear_request = {"dag_run_id": scheduled, "dry_run": False, "only_failed": False}
            # Clearing plan_runs under a busy scheduler races with its expansion of later tasks.
            clear_request["task_ids"] = ["extract_logs"]
            airflow.call_api("POST", f"/dags/{MAIN_DAG}/clearTaskInstances", clear_request)
        assert airflow.wait(scheduled) == "success"

        manual = airflow.trigger({"dry_run": True})
        assert airflow.wait(manual) == "success"
        days = {"from_date": f"{earlier}T00:00Z", "to_date": f"{earlier}T00:00Z"}
        airflow.call_api("POST", "/backfills", {"dag_id": MAIN_DAG, **days})
        backfill = wait_for_first_run(airflow, "backfill")
        assert airflow.wait(backfill) == "success"

        launch = wait_for_first_run(airflow, "asset_triggered", "offab_example_launch")
        assert airflow.wait(launch, "offab_example_launch") == "success"
        task = f"/dags/offab_example_launch/dagRuns/{quote(launch)}/taskInstances/launch"
        launched = airflow.call_api("GET", f"{task}/xcomEntries/return_value")["value"]

    results = [read_stored_outcome(shop, run_id) for run_id in (scheduled, manual, backfill)]
    assert [result.date for result in results] == [yesterday, yesterday, earlier]
    assert results[0].estimates == results[1].estimates != results[2].estimates
    assert results[1].queue is None
    assert sorted(launched) == sorted(f"shop/{name}" for name in results[0].queue.queued) != []


def test_reviews_wait_in_their_own_dag_and_answers_reach_the_queue(tmp_path):
    shop = write_small_project(
        tmp_path / "shop", candidates=8, deterministic=True, deterministic_candidates=True
    )
    with LocalAirflow(tmp_path / "airflow", [shop]) as airflow:
        airflow.wait_for_dag("offab_review")
        run_id = airflow.trigger()
        assert airflow.wait(run_id) == "success"
        waiting = read_stored_outcome(shop, run_id).queue.awaiting_review
        assert len(waiting) >= 2
        review = wait_for_first_run(airflow, "asset_triggered", "offab_review")
        run = f"/dags/offab_review/dagRuns/{quote(review)}"

        def get_questions_if_all_asked():
            questions = airflow.call_api("GET", f"{run}/hitlDetails?state=awaiting_input")[
                "hitl_details"
            ]
            return questions if len(questions) == len(waiting) else None

        expected = {}
        for index, question in enumerate(
            airflow.wait_until(get_questions_if_all_asked, "the questions")
        ):
            task = question["task_instance"]
            choice, state = ("Withdraw", "withdrawn") if index else ("Approve", "queued")
            answer = {"chosen_options": [choice], "params_input": {"reason": "seen"}}
            airflow.call_api(
                "PATCH", f"{run}/taskInstances/ask/{task['map_index']}/hitlDetails", answer
            )
            expected[question["subject"].split()[1]] = state
        assert airflow.wait(review, "offab_review") == "success"
        events = airflow.call_api("GET", "/assets/events?source_dag_id=offab_review")[
            "asset_events"
        ]

    queue = Queue.open(Project.load(shop))
    entries = queue.entries(["queued", "withdrawn", "review"])
    assert {entry.candidate: entry.state for entry in entries} == expected
    assert (entries[0].approved_by, entries[0].reason) == ("admin", "Approved: seen")
    assert [event["extra"]["candidates"] for event in events] == [[entries[0].candidate]]


@pytest.mark.reference
def test_open_bandit_and_the_jester_shop_give_the_command_lines_numbers(tmp_path, reference):
    jester, bandit = tmp_path / "jester", tmp_path / "open-bandit"
    make_field.make_project(jester, shop="jester", serving="epsilon")
    example = CHECKOUT / "include/projects/open-bandit"
    shutil.copytree(example, bandit, ignore=shutil.ignore_patterns("data", ".offab"))
    (bandit / "data").mkdir()
    for name in ("bts/men.csv.gz", "thompson_prior.csv"):
        shutil.copy(reference / "data/open-bandit" / name, bandit / "data")

    with LocalAirflow(tmp_path / "airflow", [jester, bandit]) as airflow:
        run_id = airflow.trigger({"date": "2026-03-07"})
        assert airflow.wait(run_id) == "success"

    for project in (jester, bandit):
        assert_same_as_cli(read_stored_outcome(project, run_id), project)
    assert any(
        decision.verdict == "review" for decision in read_stored_outcome(jester, run_id).decisions
    )
