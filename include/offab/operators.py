"""`OffabEvaluateOperator`, and the calls to Airflow that it shares with offab's own DAG.

This is the one module of the package that imports Airflow. It loads no numeric library.
"""

import datetime as dt
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from airflow.sdk import Asset, AssetAlias, BaseOperator, BaseOperatorLink, Connection, conf
from airflow.sdk.bases.skipmixin import SkipMixin
from airflow.sdk.exceptions import AirflowFailException, AirflowNotFoundException
from pydantic_core import to_jsonable_python

from offab.config.base import validate_settings
from offab.config.project import Project
from offab.config.projects import export_connections
from offab.errors import InputError
from offab.orchestration import single_task
from offab.orchestration.notifications import format_decision
from offab.results import RunResult
from offab.results.redaction import remove_example_rows

logger = logging.getLogger(__name__)
# Importing Great Expectations writes 200 lines at INFO level to the task's log.
logging.getLogger("great_expectations").setLevel(logging.WARNING)

PROMOTIONS = Asset("offab_promotions")
REVIEWS = Asset("offab_reviews")
# A task emits every asset among its outlets. Through an alias, it emits only those that it adds.
QUEUE_EVENTS = AssetAlias("offab_queue")


class TaskReportLink(BaseOperatorLink):
    """The button that opens a task's report at full width."""

    name = "Report"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        base_path = urlsplit(conf.get("api", "base_url", fallback="")).path.rstrip("/")
        query = {name: getattr(ti_key, name) for name in ("dag_id", "run_id", "task_id")}
        query["map_index"] = _get_map_index(ti_key)
        return f"{base_path}/offab/task-report?{urlencode(query)}"


class OffabEvaluateOperator(BaseOperator, SkipMixin):
    """Evaluates candidates on a project's log, stores the report, and queues the best.

    The task's result is the list of decisions, best first. Every argument below is templated.

    Args:
        project: The absolute path of the directory that holds offab.yaml, or a project's name in
            OFFAB_PROJECTS. Default: the only project there.
        candidates: Declarations by name, as in a batch's file. It may be, or contain, an XCom.
        batch: In place of `candidates`: the NAME of batches/NAME.yaml, or the path of a YAML file.
        date: The window's last day. Default: the last day that had ended when the run became due.
        trained_until: For each of `candidates` that has none of its own.
        require: `promote` or `review`. If no candidate reaches it, every later task is skipped.
        dry_run: Write the report, but leave the queue unchanged.
    """

    template_fields: Sequence[str] = (
        "project",
        "candidates",
        "batch",
        "date",
        "trained_until",
        "require",
        "is_dry_run",  # BaseOperator has a method `dry_run`
    )
    template_fields_renderers = {"candidates": "json"}
    operator_extra_links = (TaskReportLink(),)
    inherits_from_skipmixin = True

    def __init__(
        self,
        *,
        project: str | Path | None = None,
        candidates: Any = None,
        batch: str | Path | None = None,
        date: dt.date | str | None = None,
        trained_until: dt.date | str | None = None,
        require: str | None = None,
        dry_run: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.project = project
        self.candidates = candidates
        self.batch = batch
        self.date = date
        self.trained_until = trained_until
        self.require = require
        self.is_dry_run = dry_run
        self.outlets = [*self.outlets, QUEUE_EVENTS]

    def execute(self, context: Any) -> list[dict[str, Any]]:
        try:
            arguments = self._parse_arguments()
            if arguments.require:
                self._require_skippable_successors(context)
            result = self._evaluate(arguments, context)
        except InputError as error:
            raise AirflowFailException(str(error)) from None  # a retry would fail too
        emit_result(result, context)
        decisions = [
            json.loads(decision.model_dump_json())  # XCom refuses NaN, which this makes None
            for decision in remove_example_rows(result).decisions
        ]
        if arguments.require and not result.has_verdict(arguments.require):
            logger.info("No candidate reached `%s`, so later tasks are skipped.", arguments.require)
            if self.do_xcom_push:  # `skip` raises, and Airflow then pushes no result
                context["ti"].xcom_push("return_value", decisions)
            later_tasks = context["dag"].get_task(self.task_id).get_flat_relatives(upstream=False)
            self.skip(context["ti"], [task for task in later_tasks if not task.is_teardown])
        return decisions

    def _parse_arguments(self) -> single_task.TaskArguments:
        values = {name: getattr(self, name) for name in single_task.TaskArguments.model_fields}
        values["dry_run"] = self.is_dry_run
        plain_values = to_jsonable_python(values, fallback=_reject_object)
        return validate_settings(single_task.TaskArguments, plain_values, f"Task {self.task_id}")

    def _require_skippable_successors(self, context: Any) -> None:
        """Airflow applies a mapped task's skip only inside its mapped task group."""
        if _get_map_index(context["ti"]) < 0:
            return
        task = context["dag"].get_task(self.task_id)
        group = None if task.is_mapped else task.get_closest_mapped_task_group()
        for successor in task.downstream_list:
            if not (successor.is_teardown or group in successor.iter_mapped_task_groups()):
                raise InputError(
                    f"Task {self.task_id} is mapped, so `require` can't skip {successor.task_id}. "
                    "Put both in one mapped task group, or pass all the candidates to one task."
                )

    def _evaluate(self, arguments: single_task.TaskArguments, context: Any) -> RunResult:
        ti, project = context["ti"], single_task.load_task_project(self.project)
        ti.xcom_push(single_task.PROJECT_XCOM_KEY, str(project.root))
        task_key = ti.dag_id, ti.task_id, _get_map_index(ti)
        return single_task.evaluate_in_task(
            project,
            arguments,
            export_project_connections,
            task_name=single_task.format_task_name(*task_key),
            run_id=single_task.format_task_run_id(*task_key, ti.run_id),
            reference_time=get_reference_time(context["dag_run"]),
            is_last_try=ti.try_number > ti.max_tries,
        )


def _reject_object(value: object) -> None:
    raise InputError(
        f"The operator's arguments hold a {type(value).__name__}. Save a model or a table as a "
        "file and pass its path, and convert other values to Python's own types."
    )


def _get_map_index(ti: Any) -> int:
    return -1 if ti.map_index is None else ti.map_index


def is_scheduled(dag_run: Any) -> bool:
    """Return whether the schedule or a backfill created the DAG run."""
    return dag_run.run_type in ("scheduled", "backfill")


def get_reference_time(dag_run: Any) -> dt.datetime:
    """Return a manual run's logical date, or else the time at which the run became due."""
    time = dag_run.data_interval_end if is_scheduled(dag_run) else dag_run.logical_date
    return time or dag_run.run_after


def export_project_connections(project: Project) -> None:
    """Make the Airflow connections that the project names available to this process."""
    try:
        export_connections(project.settings.databases, Connection.get)
    except AirflowNotFoundException as error:
        raise InputError(
            f"{project.root / 'offab.yaml'}: {error}. Add it under Admin > Connections."
        ) from None


def emit_result(result: RunResult, context: Any) -> None:
    """Push the decision to XCom, and emit an asset event for each kind of change to the queue."""
    decision = format_decision(result)
    logger.info("%s Report: %s", decision, result.report)
    context["ti"].xcom_push("decision", decision)
    if result.queue:
        source = {"project": result.project, "batch": result.batch, "date": str(result.date)}
        changes = ((PROMOTIONS, result.queue.queued), (REVIEWS, result.queue.awaiting_review))
        for asset, candidates in changes:
            if candidates:
                context["outlet_events"][QUEUE_EVENTS].add(
                    asset, source | {"candidates": candidates}
                )
