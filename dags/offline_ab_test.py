"""
### Offline A/B test

Estimates from production's log what each candidate recommender would have scored, and promotes
the best to the online-experiment queue. Each run's **Report** tab holds the result.

| Step | What it does |
|---|---|
| `plan_runs` | Chooses the batches. Each then goes through the steps below independently. |
| `extract_logs` | Waits for a late log, reads the window's rows and shards them by user. |
| `check_quality` | Checks every row. A failure stops that batch and leaves the queue unchanged. |
| `load_models` | Reads each model's tables, and calls the black-box models. |
| `fit_reward_model` | Predicts responses, cross-fitted by user. |
| `simulate_propensities` | Computes each policy's probability of showing each logged item. |
| `compute_estimators` | Estimates each candidate's uplift over production. |
| `gate_candidates` | Gives the verdicts, updates the queue and writes the report. |
| `announce` | Sends the notification, and fails the run if the batch failed. |

It runs daily for every active batch. **Trigger** it to choose a batch or a day, or for a dry run.
Invalid input is never retried: fix what the failed task's log names, and clear the failed tasks.
"""

import logging
import os
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import quote, urlencode

from airflow.sdk import (
    DAG,
    CronDataIntervalTimetable,
    ExceptionRetryPolicy,
    Param,
    RetryAction,
    RetryRule,
    chain,
    conf,
    get_current_context,
    task,
    task_group,
)
from airflow.sdk.exceptions import (
    AirflowFailException,
    AirflowRescheduleException,
)

from offab.operators import (
    QUEUE_EVENTS,
    emit_result,
    export_project_connections,
    get_reference_time,
    is_scheduled,
)
from offab.orchestration.defaults import NON_RETRYABLE_ERRORS, TASK_DEFAULTS, build_project_field
from offab.orchestration.notifications import (
    FAILURE_MESSAGE,
    Notice,
    describe_failure,
    send_notice,
)
from offab.orchestration.task_planning import (
    NO_BATCH,
    DagRunRequest,
    EvaluationConf,
    TaskSpec,
    plan_tasks,
)
from offab.orchestration.task_runner import TaskNotReady, TaskRunner, TaskStates, format_task_key
from offab.pipeline.steps import GATE_CANDIDATES, STEPS, Step

logger = logging.getLogger(__name__)

SCHEDULE = os.environ.get("OFFAB_SCHEDULE") or "0 0 * * *"


def build_trigger_params() -> dict[str, Param]:
    project_field = build_project_field("Whose batches to evaluate.", null_label="Every project")
    return {name: Param(**field) for name, field in project_field.items()} | {
        "batch": Param(
            None,
            type=["null", "string"],
            title="Batch",
            description="The NAME of batches/NAME.yaml. Empty: every active batch.",
        ),
        "date": Param(
            None,
            type=["null", "string"],
            format="date",
            title="Last day",
            description="The window's last day. Empty: yesterday, in the project's time zone.",
        ),
        "dry_run": Param(
            False,
            type="boolean",
            title="Dry run",
            description="Evaluate and write the report, but leave the queue alone.",
        ),
    }


def get_request() -> DagRunRequest:
    dag_run = get_current_context()["dag_run"]
    return DagRunRequest(
        EvaluationConf.parse(dag_run.conf or {}),
        dag_run.run_id,
        get_reference_time(dag_run),
        is_scheduled(dag_run),
    )


def get_task_states() -> TaskStates:
    ti = get_current_context()["ti"]
    return ti.get_task_states(ti.dag_id, run_ids=[ti.run_id]).get(ti.run_id, {})


def notify(
    context: Any, name: str, text: str, *, failed: bool, report_spec: TaskSpec | None = None
) -> None:
    """Send a Notice that links to the report of `report_spec`'s batch, or else to the DAG run."""
    ti, base_url = context["ti"], conf.get("api", "base_url", fallback="").rstrip("/")
    link = run_link = f"{base_url}/dags/{ti.dag_id}/runs/{quote(ti.run_id)}/plugin/offab-report"
    if report_spec:
        query = {
            "project": report_spec["project"],
            "batch": report_spec["batch"] or NO_BATCH,
            "run_id": ti.run_id,
        } | ({"attempt": "failed"} if failed else {})
        link = f"{base_url}/offab/report?{urlencode(query)}"
    send_notice(Notice(name, failed, text, link, run_link))


def notify_planning_failure(context: Any) -> None:
    notify(context, context["ti"].dag_id, FAILURE_MESSAGE, failed=True)


@task(on_failure_callback=notify_planning_failure)
def plan_runs() -> list[TaskSpec]:
    return plan_tasks(get_request(), export_project_connections)


def make_step_task(step: Step) -> Any:
    outlets = [QUEUE_EVENTS] if step == GATE_CANDIDATES else []

    @task(task_id=step.task_id, map_index_template="{{ label }}", outlets=outlets)
    def run_step(task_spec: TaskSpec) -> None:
        context = get_labelled_context(task_spec)
        ti = context["ti"]
        runner = TaskRunner(task_spec, get_request(), export_project_connections, get_task_states)
        try:
            result = runner.run(step, is_last_try=ti.try_number > ti.max_tries)
        except TaskNotReady as not_ready:
            logger.info("Waiting for %s.", not_ready)
            backoff_seconds = min(3 + 2 * context["task_reschedule_count"], 30)
            delay = timedelta(seconds=not_ready.delay_seconds or backoff_seconds)
            raise AirflowRescheduleException(datetime.now(UTC) + delay) from None
        if result:
            emit_result(result, context)

    return run_step


def get_labelled_context(task_spec: TaskSpec) -> Any:
    """Return the task's context, with the `label` that Airflow shows for its map index."""
    context: Any = get_current_context()
    context["label"] = task_spec["name"]
    if task_spec["share_count"] > 1:
        context["label"] += f" {task_spec['share_index'] + 1} of {task_spec['share_count']}"
    return context


@task(trigger_rule="all_done", map_index_template="{{ label }}")
def announce(task_spec: TaskSpec) -> None:
    context = get_labelled_context(task_spec)
    ti, name, map_index = context["ti"], task_spec["name"], task_spec["first_map_index"]
    if task_spec["share_index"] > 0:
        return  # the first share sends the batch's one notification
    if get_task_states().get(format_task_key(GATE_CANDIDATES, map_index)) == "success":
        decision = ti.xcom_pull(
            task_ids=GATE_CANDIDATES.task_id, key="decision", map_indexes=map_index
        )
        notify(context, name, decision, failed=False, report_spec=task_spec)
        return
    cause = describe_failure(task_spec, ti.run_id)
    message = cause or FAILURE_MESSAGE
    notify(context, name, message, failed=True, report_spec=task_spec if cause else None)
    raise AirflowFailException(f"{name}: {message}")


@task_group(group_id="each_batch", prefix_group_id=False)
def evaluate_batch(task_spec: TaskSpec) -> None:
    """Each batch, or each share of a large one, goes through these steps independently."""
    chain(*(make_step_task(step)(task_spec) for step in STEPS), announce(task_spec))


with DAG(
    "offline_ab_test",
    description="Evaluate candidate recommenders on production's log, and queue the best.",
    doc_md=__doc__,
    schedule=None if SCHEDULE.lower() == "none" else CronDataIntervalTimetable(SCHEDULE, "UTC"),
    start_date=datetime(2000, 1, 1, tzinfo=UTC),
    catchup=False,
    params=build_trigger_params(),
    default_args=TASK_DEFAULTS
    | {"retry_policy": ExceptionRetryPolicy([RetryRule(NON_RETRYABLE_ERRORS, RetryAction.FAIL)])},
    tags={"offab"},
) as dag:
    evaluate_batch.expand(task_spec=plan_runs())
