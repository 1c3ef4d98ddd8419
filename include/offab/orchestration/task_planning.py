"""Chooses a DAG run's batches, day and mapped tasks, and decides whether to wait for the log."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import TypedDict
from zoneinfo import ZoneInfo

from offab.config.batch import find_batch_files, list_active_batches, load_batch
from offab.config.location import ProjectDirectory, has_only_studies
from offab.config.project import Project
from offab.config.projects import (
    find_project_directories,
    list_project_names,
    load_project,
)
from offab.errors import InputError
from offab.log.readiness import is_log_ready
from offab.orchestration.conf import TriggerConf
from offab.pipeline.failures import store_failure
from offab.pipeline.log_spec import build_log_spec, collect_shared_columns, compute_log_spec_digest
from offab.pipeline.plan import RunHeader
from offab.pipeline.planning import (
    choose_task_count,
    list_planned_runs,
    make_header,
    measure_log_bytes,
)
from offab.storage import archive

logger = logging.getLogger(__name__)

# Makes the Airflow connections that a project names available to this process.
type ConnectionExporter = Callable[[Project], None]
Day = date  # the field `date` shadows the type's name
NO_BATCH = "(no batch)"  # the batch name under which a DAG run with no batch stores its failure


class EvaluationConf(TriggerConf):
    """The trigger's configuration for the DAG `offline_ab_test`."""

    batch: str | None = None
    date: Day | None = None
    dry_run: bool = False


class TaskSpec(TypedDict):
    """One share of one batch's run: the XCom value over which the DAG maps its tasks."""

    name: str  # PROJECT/BATCH
    project: str
    batch: str | None  # None if the project's settings are invalid, which the first task reports
    store_url: str
    share_index: int
    share_count: int
    first_map_index: int  # of the batch's first share
    leader_map_indices: list[int]  # of an earlier batch that extracts the same log


@dataclass(frozen=True)
class DagRunRequest:
    """What Airflow knows of a DAG run."""

    conf: EvaluationConf
    run_id: str
    reference_time: datetime  # a manual run's logical date; otherwise when the run became due
    is_scheduled: bool  # created by the schedule or by a backfill

    def get_last_day(self, project: Project) -> date:
        """Return the last day of the project's window."""
        if self.conf.date:
            return self.conf.date
        yesterday = project.get_yesterday(self.reference_time)
        if not self.is_scheduled:
            return yesterday
        # In a time zone behind UTC, the run waits for this day to end, so that it isn't a day late.
        return max(yesterday, self.reference_time.astimezone(UTC).date() - timedelta(days=1))

    @contextmanager
    def report_failure(self, project: Project, batch: str) -> Iterator[None]:
        """Store an InputError from the block as the batch's failure, and raise it again."""
        try:
            yield
        except InputError as error:
            day, dry_run = self.get_last_day(project), self.conf.dry_run
            header = make_header(project, batch, day, dry_run=dry_run, run_id=self.run_id)
            store_failure(project, header, error)
            raise


def should_wait_for_log(
    project_name: str, request: DagRunRequest, now: datetime, connect: ConnectionExporter
) -> bool:
    """Return whether a scheduled run's last day is incomplete, within `log.wait_hours`."""
    if not request.is_scheduled:
        return False
    try:
        project = load_project(project_name)
    except InputError:
        return False  # waiting can't fix the settings; the task reports the error
    day, settings = request.get_last_day(project), project.settings.log
    day_end = datetime.combine(day + timedelta(days=1), time(), ZoneInfo(settings.timezone))
    if now < day_end:
        return True
    if now >= max(day_end, request.reference_time) + timedelta(hours=settings.wait_hours):
        return False
    try:
        connect(project)
        return not is_log_ready(build_log_spec(project, day))
    except InputError:
        return False
    except Exception as error:
        logger.warning("The log of project %s is unreachable: %s", project_name, error)
        return True


def plan_tasks(request: DagRunRequest, connect: ConnectionExporter) -> list[TaskSpec]:
    """Return a spec for each share of each requested batch, in the order of their map indices.

    An invalid project or batch is included, so that it fails in its own task and stops no other.
    """
    task_specs: list[TaskSpec] = []
    projects = []
    for project_name in list_project_names(request.conf.project):
        if not request.conf.project and has_only_studies(find_project_directories()[project_name]):
            continue
        try:
            projects.append(load_project(project_name))
        except InputError as error:
            store_url = _store_settings_failure(project_name, request, error)
            task_specs += _make_task_specs(project_name, len(task_specs), store_url=store_url)
        else:
            task_specs += _plan_project_tasks(projects[-1], request, connect, len(task_specs))
    if not task_specs:
        with request.report_failure(projects[0], NO_BATCH) if projects else nullcontext():
            raise InputError(_format_no_batch_error(request.conf))
    return task_specs


def _store_settings_failure(project_name: str, request: DagRunRequest, error: InputError) -> str:
    """Store the error in offab.yaml as the run's failure. Return the store's URL, or ""."""
    try:
        project = ProjectDirectory.load_served(project_name)
        header = RunHeader(
            run_id=request.run_id,
            project=project_name,
            batch=NO_BATCH,
            date=request.conf.date or request.reference_time.date() - timedelta(days=1),
            first_day=None,
            started_at=datetime.now(UTC),
            dry_run=request.conf.dry_run,
        )
        if not (project.root / "offab.yaml").is_file():  # a mistyped path gets no store
            return ""
        store_failure(project, header, error)
    except InputError, OSError:  # the project's first task logs the error
        return ""
    return project.store_url


def _plan_project_tasks(
    project: Project, request: DagRunRequest, connect: ConnectionExporter, first_map_index: int
) -> list[TaskSpec]:
    task_specs: list[TaskSpec] = []
    day, batch_names = request.get_last_day(project), _select_batches(project, request.conf)
    needs_log_size = batch_names and not project.settings.tasks
    log_bytes = _try_measure_log_bytes(project, day, connect) if needs_log_size else 0
    leaders_by_digest: dict[str, range] = {}
    for batch_name in batch_names:
        map_index, share_count = first_map_index + len(task_specs), 1
        leader_map_indices = range(0)
        with suppress(InputError, OSError):  # raised again by the batch's first task
            archive.get_run_directory(project, request.run_id, NO_BATCH).remove()
            reset_batch_run(project, request.run_id, batch_name)
            batch = load_batch(project, batch_name)
            share_count = choose_task_count(project, batch, log_bytes)
            shared_columns = collect_shared_columns(project, batch)
            digest = compute_log_spec_digest(project, day, batch, shared_columns)
            leader_map_indices = leaders_by_digest.get(digest, range(0))
            leaders_by_digest.setdefault(digest, range(map_index, map_index + share_count))
        task_specs += _make_task_specs(
            project.root.name,
            map_index,
            batch=batch_name,
            store_url=project.store_url,
            share_count=share_count,
            leader_map_indices=leader_map_indices,
        )
    return task_specs


def _try_measure_log_bytes(project: Project, day: date, connect: ConnectionExporter) -> int:
    try:
        connect(project)
        return measure_log_bytes(project, day)
    except Exception as error:  # the project's own tasks wait for the log, retry, or report it
        logger.info("The log size of project %s isn't known yet: %s", project.root.name, error)
        return 0


def reset_batch_run(project: Project, run_id: str, batch: str) -> None:
    """Close the earlier attempts of a cleared DAG run, and mark the batch as in progress."""
    for earlier_run in list_planned_runs(project.store_url, run_id, batch):
        earlier_run.close()
    archive.mark_in_progress(archive.get_run_directory(project, run_id, batch), batch)


def _select_batches(project: Project, conf: EvaluationConf) -> list[str]:
    if conf.batch is None:
        return list_active_batches(project)
    # Among several projects, a batch's name selects those that have it.
    is_only_project = len(list_project_names(conf.project)) == 1
    return [conf.batch] if is_only_project or conf.batch in find_batch_files(project) else []


def _make_task_specs(
    project_name: str,
    first_map_index: int,
    *,
    batch: str | None = None,
    store_url: str = "",
    share_count: int = 1,
    leader_map_indices: Sequence[int] = (),
) -> list[TaskSpec]:
    return [
        TaskSpec(
            name=f"{project_name}/{batch}" if batch else project_name,
            project=project_name,
            batch=batch,
            store_url=store_url,
            share_index=share_index,
            share_count=share_count,
            first_map_index=first_map_index,
            leader_map_indices=list(leader_map_indices),
        )
        for share_index in range(share_count)
    ]


def _format_no_batch_error(conf: EvaluationConf) -> str:
    if conf.batch:
        return f"No project has a batch '{conf.batch}'. Give the NAME of a batches/NAME.yaml."
    return "There is no active batch. Add a batches/NAME.yaml, or set `active: true` in one."
