"""The report of an `OffabEvaluateOperator` task, in any DAG and for any project."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import HTMLResponse

from offab.config.location import ProjectDirectory
from offab.orchestration.single_task import format_task_run_id
from offab.storage import archive
from offab.storage.files import Directory
from offab_pages.host import TaskKey
from offab_pages.run_pages import REPORT_CSP

router = APIRouter()


def parse_task_key(
    dag_id: str, task_id: str, run_id: str, map_index: int | Literal["{MAP_INDEX}"] = -1
) -> TaskKey:
    """Airflow leaves the placeholder in a tab's URL if the task isn't mapped."""
    return TaskKey(dag_id, task_id, run_id, map_index if isinstance(map_index, int) else -1)


@router.get("/task-report")
def get_task_report(
    request: Request, task: Annotated[TaskKey, Depends(parse_task_key)]
) -> Response:
    """Return the report or the failure of the task's latest attempt.

    The request holds only ids. The project's directory comes from the task's own XCom.
    """
    is_valid_key = task.run_id and (task.dag_id + task.task_id + task.run_id).isprintable()
    project_directory = is_valid_key and request.app.state.host.read_task_project(task)
    if not project_directory:
        raise HTTPException(
            404, "This task hasn't opened a project. If it has failed, its log says why."
        )
    run_id = format_task_run_id(task.dag_id, task.task_id, task.map_index, task.run_id)
    directories = archive.iter_run_directories(ProjectDirectory.load(project_directory), run_id)
    if (report := _read_latest_report(list(directories))) is None:
        raise HTTPException(
            404,
            "This task has no report. It is still running, or its log says why it stopped, or the "
            f"API server can't read the store of {project_directory}.",
        )
    return HTMLResponse(report, headers={"Content-Security-Policy": REPORT_CSP})


def _read_latest_report(directories: list[Directory]) -> bytes | None:
    """Return the page of the latest outcome, except in a directory whose attempt is unfinished."""
    outcomes = [
        (header.started_at, directory)
        for directory in directories
        if not directory.exists(archive.IN_PROGRESS)
        and (header := archive.read_failure(directory) or archive.read_record_header(directory))
    ]
    if not outcomes:
        return None
    directory = max(outcomes, key=lambda outcome: outcome[0])[1]
    has_later_failure = directory.exists(archive.FAILURE_REPORT)
    return directory.read(archive.FAILURE_REPORT if has_later_failure else archive.REPORT)
