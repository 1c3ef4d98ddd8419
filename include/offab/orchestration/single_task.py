"""The logic of `OffabEvaluateOperator`, which runs every step in one task of any DAG."""

import ast
import datetime as dt
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from pydantic import field_validator, model_validator

from offab.config.base import Settings
from offab.config.batch import Batch, parse_batch
from offab.config.project import Project
from offab.config.projects import load_project
from offab.errors import InputError
from offab.orchestration.batch_selection import resolve_batch
from offab.orchestration.defaults import NON_RETRYABLE_ERRORS
from offab.orchestration.task_planning import NO_BATCH, ConnectionExporter, reset_batch_run
from offab.pipeline.failures import store_failure
from offab.pipeline.planning import list_planned_runs, make_header, plan_run
from offab.pipeline.steps import run_pipeline
from offab.results import RunResult
from offab.results.run import RequiredVerdict
from offab.storage import archive

# The XCom that holds the project's directory, from which the plugin finds the task's report.
PROJECT_XCOM_KEY = "offab_project"


class TaskArguments(Settings):
    """The operator's arguments, after their templates are rendered. docs/operator.md has each."""

    batch: str | None
    candidates: dict[Any, Any] | None
    date: dt.date | None
    trained_until: Any
    require: RequiredVerdict | None
    dry_run: bool

    @field_validator("candidates", mode="before")
    @classmethod
    def _parse_rendered_mapping(cls, value: Any) -> Any:
        """Jinja renders an XCom as the text of a Python literal, or as JSON with `tojson`."""
        for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
            with suppress(ValueError, SyntaxError):
                return parse(value)
        return value

    @model_validator(mode="after")
    def _require_one_source(self) -> Self:
        if (self.batch is None) == (self.candidates is None):
            raise ValueError(
                "pass exactly one of candidates and batch; an XCom that wasn't pushed is None"
            )
        if self.batch is not None and self.trained_until is not None:
            raise ValueError("trained_until goes with candidates; set it in the batch's file")
        return self


def format_task_name(dag_id: str, task_id: str, map_index: int) -> str:
    """Return the batch name of a task's own candidates. `map_index` is -1 unless it is mapped."""
    return f"{dag_id}.{task_id}" + (f"[{map_index}]" if map_index >= 0 else "")


def format_task_run_id(dag_id: str, task_id: str, map_index: int, dag_run_id: str) -> str:
    """Return offab's run id for a task. DAGs with one schedule have equal `dag_run_id`s."""
    return f"{format_task_name(dag_id, task_id, map_index)}/{dag_run_id}"


def load_task_project(path_or_name: str | Path | None) -> Project:
    """Load the project at an absolute path, or else the one of that name in OFFAB_PROJECTS."""
    if path_or_name is None:
        return load_project()
    if (path := Path(path_or_name)).is_absolute():
        return Project.load(path)
    if len(path.parts) != 1:
        raise InputError(
            f"project is '{path_or_name}', but a task has no fixed working directory. "
            "Pass an absolute path, or the name of a project in OFFAB_PROJECTS."
        )
    return load_project(path.name)


def evaluate_in_task(
    project: Project,
    arguments: TaskArguments,
    connect: ConnectionExporter,
    *,
    task_name: str,
    run_id: str,
    reference_time: dt.datetime,
    is_last_try: bool,
) -> RunResult:
    """Run every step, and return the published result. A retry reuses the finished steps.

    Args:
        task_name: From `format_task_name`.
        reference_time: Without `arguments.date`, the window ends on the day before this.
    """
    day, dry_run = arguments.date or project.get_yesterday(reference_time), arguments.dry_run

    @contextmanager
    def report_failure() -> Iterator[None]:
        try:
            yield
        except InputError as error:
            header = make_header(project, NO_BATCH, day, dry_run=dry_run, run_id=run_id)
            store_failure(project, header, error)
            raise

    with report_failure():
        connect(project)
        name, batch = _load_task_batch(project, arguments, task_name)
    archive.get_run_directory(project, run_id, NO_BATCH).remove()
    if not any(run.is_open for run in list_planned_runs(project.store_url, run_id, name)):
        reset_batch_run(project, run_id, name)
    run = plan_run(project, name, day, dry_run=dry_run, run_id=run_id, candidates=batch)
    try:
        return run_pipeline(run)
    except Exception as error:
        if is_last_try or isinstance(error, tuple(NON_RETRYABLE_ERRORS)):
            run.close()
        raise


def _load_task_batch(project: Project, arguments: TaskArguments, name: str) -> tuple[str, Batch]:
    if arguments.batch is not None:
        return resolve_batch(project, arguments.batch, project.root)
    raw_batch = {"candidates": arguments.candidates, "trained_until": arguments.trained_until}
    return name, parse_batch(project, raw_batch, name)
