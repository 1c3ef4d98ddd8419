"""When a task of the main DAG waits, fails, or redoes earlier steps."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from offab import InputError
from offab.config.project import Project
from offab.orchestration.notifications import describe_failure
from offab.orchestration.task_planning import DagRunRequest, EvaluationConf, plan_tasks
from offab.orchestration.task_runner import TaskNotReady, TaskRunner
from offab.pipeline import STEPS
from offab.pipeline.artifacts import UNPOOLED_STATISTICS
from offab.pipeline.planning import list_planned_runs
from offab.pipeline.steps import COMPUTE_ESTIMATORS
from offab.queue import Queue
from offab.report.headline import format_headline
from offab.storage import archive
from tests.dags.builders import assert_same, edit_yaml, write_small_project
from tests.pipeline.small_shop import K, make_log

STEPS_BY_TASK_ID = {step.task_id: step for step in STEPS}


class FakeDagRun:
    """A fake scheduler, which runs the tasks that a test names and records their states."""

    def __init__(self, is_scheduled=False, **conf):
        self.request = DagRunRequest(
            EvaluationConf.parse(conf), "run", datetime.now(UTC), is_scheduled
        )
        self.task_specs, self.states = plan_tasks(self.request, lambda project: None), {}

    def run_task(self, name, map_index=0):
        runner = TaskRunner(
            self.task_specs[map_index], self.request, lambda project: None, lambda: self.states
        )
        try:
            result = runner.run(STEPS_BY_TASK_ID[name], is_last_try=False)
        except InputError:
            self.states[f"{name}_{map_index}"] = "failed"
            raise
        self.states[f"{name}_{map_index}"] = "success"
        return result

    def clear_and_run_from(self, name, map_indices=(0,)):
        """Rerun that task and those downstream, and return the first map index's result."""
        names = list(STEPS_BY_TASK_ID)[list(STEPS_BY_TASK_ID).index(name) :]
        self.states |= {f"{name}_{map_index}": None for name in names for map_index in map_indices}
        return [self.run_task(name, map_index) for name in names for map_index in map_indices][
            -len(map_indices)
        ]


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFAB_PROJECTS", str(tmp_path))
    return write_small_project(tmp_path / "shop", users=200, requests=1_500, candidates=2)


def test_shares_wait_for_each_other_and_a_cleared_step_redoes_what_it_needs(shop):
    edit_yaml(shop / "offab.yaml", {"tasks": 2})
    run = FakeDagRun()
    with pytest.raises(TaskNotReady, match="other shares"):
        run.run_task("extract_logs", 1)  # the first share plans
    run.run_task("extract_logs", 0)
    with pytest.raises(TaskNotReady, match="other shares"):
        run.run_task("check_quality", 0)
    first = run.clear_and_run_from("extract_logs", (0, 1))
    assert run.run_task("gate_candidates") == first  # a retry of the gate repeats no work
    second = run.clear_and_run_from("simulate_propensities", (0, 1))
    assert second.started_at > first.started_at
    assert_same(second, first)


def test_a_failed_run_continues_once_its_log_is_fixed(shop):
    duplicate_file = shop / "logs/again.parquet"
    duplicate_file.write_bytes(min(shop.glob("logs/*")).read_bytes())
    edit_yaml(shop / "offab.yaml", {"tasks": 2})
    run = FakeDagRun()
    with pytest.raises(InputError, match="duplicate"):
        run.clear_and_run_from("extract_logs", (0, 1))
    with pytest.raises(InputError, match="Another share of shop/sweep has failed"):
        run.run_task("load_models", 0)
    duplicate_file.unlink()
    result = run.clear_and_run_from("check_quality", (0, 1))
    directory = archive.get_run_directory(Project.load(shop), "run", "sweep")
    assert result.rows == 7_500
    assert directory.list_names() == [archive.REPORT, archive.RESULT]


def test_a_second_batch_waits_for_only_the_log_and_not_for_the_first_batch(shop):
    (shop / "batches/twin.yaml").write_text("candidates: {u: {kind: uniform}}")
    run = FakeDagRun(dry_run=True)
    run.run_task("extract_logs", 0)
    with pytest.raises(TaskNotReady, match="same log"):
        run.run_task("extract_logs", 1)
    run.run_task("check_quality", 0)
    assert run.clear_and_run_from("extract_logs", (1,)).batch == "twin"
    assert len(list(shop.glob(".offab/extracts/*"))) == 1


def test_a_late_project_waits_and_no_other_does(shop):
    late = write_small_project(shop.with_name("late"), users=20, requests=50)
    max(late.glob("logs/*")).unlink()
    run = FakeDagRun(is_scheduled=True)
    with pytest.raises(TaskNotReady, match="log of late") as error_info:
        run.run_task("extract_logs", 0)
    assert error_info.value.delay_seconds == 300
    run.run_task("extract_logs", 1)


@pytest.mark.parametrize(("batch", "hint"), [("swep", "Did you mean 'sweep'"), ("../offab", "")])
def test_an_unknown_batch_leaves_a_failure_with_the_cause(shop, batch, hint):
    with pytest.raises(InputError, match="has no batch"):
        FakeDagRun(batch=batch).run_task("extract_logs")
    [failure] = archive.list_outcomes(Project.load(shop), "run")
    assert (failure.batch, hint in failure.message) == (batch, True)


def test_a_damaged_queue_is_found_before_the_log_is_read(shop):
    (shop / ".offab").mkdir()
    (shop / ".offab/queue.db").write_text("not a database" * 100)
    with pytest.raises(InputError, match=r"queue\.db"):
        FakeDagRun().run_task("extract_logs")
    assert not (shop / ".offab/extracts").exists()
    assert "queue.db" in archive.list_outcomes(Project.load(shop), "run")[0].message


def test_cleared_and_dry_runs_follow_a_withdrawal_and_keep_the_stored_report(shop):
    project, run = Project.load(shop), FakeDagRun()
    directory = archive.get_run_directory(project, "run", "sweep")
    first = run.clear_and_run_from("extract_logs")
    first_report, queue = directory.read(archive.REPORT), Queue.open(project)
    [name] = first.queue.queued + first.queue.awaiting_review
    queue.withdraw(name, by="ana")

    repeated = run.run_task("gate_candidates")
    assert repeated.queue.queued == repeated.queue.awaiting_review == []
    assert directory.read(f"{archive.EARLIER_REPORTS}/1.html") == first_report
    dry_run = FakeDagRun(dry_run=True).clear_and_run_from("extract_logs")
    for result in (repeated, dry_run):
        assert format_headline(result).startswith("Nothing new is queued")
    report = directory.read(archive.REPORT)
    assert b"ana withdrew this version" in report

    (shop / "batches/sweep.yaml").write_text("candidate: {}")
    with pytest.raises(InputError):
        FakeDagRun().run_task("extract_logs")
    assert directory.read(archive.REPORT) == report
    assert archive.read_failure(directory).report.endswith(archive.FAILURE_REPORT)


def test_a_run_stores_the_error_in_its_projects_settings(shop):
    (shop / "offab.yaml").write_text("log: [\nstore:\n  url: elsewhere\nseed: 1\n")
    [task_spec] = FakeDagRun().task_specs
    assert task_spec["store_url"] == str(shop / "elsewhere")
    assert "(line 1, column 6)" in describe_failure(task_spec, "run")


def test_the_shares_divide_the_second_pass_after_a_failed_test_of_pooling(shop):
    rng, users = np.random.default_rng(0), np.arange(12_000) % 3_000  # two shards
    lists = rng.random((len(users), 10)).argsort(1)[:, :K]
    examination = np.where(lists < 5, np.linspace(0.3, 0.05, K), np.linspace(0.05, 0.3, K))
    make_log(users, lists, rng.random(lists.shape) < examination).to_parquet(shop / "log.parquet")
    slate = {"item_id": [0, 1, 2, 8, 9], "position": range(1, K + 1), "probability": 1}
    pd.DataFrame(slate).to_parquet(shop / "slate.parquet")
    (shop / "offab.yaml").write_text(
        "{log: {path: log.parquet}, metrics: {click: {role: goal}}, production: {kind: uniform},"
        " tasks: 2}"
    )
    (shop / "batches/sweep.yaml").write_text(
        "candidates: {slate: {kind: probabilities, key: [], path: slate.parquet}}"
    )
    dag_run = FakeDagRun(dry_run=True, date="2026-03-07")
    for step in STEPS[: STEPS.index(COMPUTE_ESTIMATORS)]:
        for map_index in (0, 1):
            dag_run.run_task(step.task_id, map_index)
    [run] = list_planned_runs(dag_run.task_specs[0]["store_url"], "run", "sweep")

    dag_run.run_task("compute_estimators", 1)
    assert [run.has_artifact(UNPOOLED_STATISTICS[shard]) for shard in (0, 1)] == [False, True]
    dag_run.run_task("compute_estimators", 0)
    assert not dag_run.run_task("gate_candidates").position_bias.is_pooled
