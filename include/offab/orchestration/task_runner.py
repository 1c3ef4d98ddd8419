"""Runs one mapped task of the main DAG: one pipeline step, for one share of one batch.

Airflow can't nest one mapping in another. So the DAG maps its whole chain of steps over the task
specs, and each map index advances independently. A task is rescheduled, which frees its worker,
while it depends on the day's log, its batch's other shares, or the batch that extracts its log.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from offab.config.batch import load_batch
from offab.config.projects import load_project
from offab.errors import InputError
from offab.orchestration.defaults import NON_RETRYABLE_ERRORS
from offab.orchestration.task_planning import (
    ConnectionExporter,
    DagRunRequest,
    TaskSpec,
    reset_batch_run,
    should_wait_for_log,
)
from offab.pipeline.artifacts import COMPLETED_TASKS_DIRECTORY
from offab.pipeline.planning import list_planned_runs, plan_run
from offab.pipeline.run import Run, TaskShare
from offab.pipeline.steps import CHECK_QUALITY, EXTRACT_LOGS, GATE_CANDIDATES, STEPS, Step
from offab.results import RunResult

logger = logging.getLogger(__name__)

# The Airflow state of each task instance of the DAG run, by `format_task_key`.
type TaskStates = Mapping[str, str | None]

_LOG_POLL_SECONDS = 300
_FAILED_STATES = ("failed", "upstream_failed")
_TERMINAL_STATES = (*_FAILED_STATES, "success", "skipped", "removed")


def format_task_key(step: Step, map_index: int) -> str:
    """Return the key of a mapped task in the result of Airflow's `get_task_states`."""
    return f"{step.task_id}_{map_index}"


class TaskNotReady(Exception):
    """The task must be rescheduled. `delay_seconds` is None if it waits for another task."""

    def __init__(self, dependency: str, delay_seconds: float | None = None) -> None:
        super().__init__(dependency)
        self.delay_seconds = delay_seconds


@dataclass(frozen=True)
class TaskRunner:
    """Runs the steps of one map index."""

    task_spec: TaskSpec
    request: DagRunRequest
    connect: ConnectionExporter
    get_task_states: Callable[[], TaskStates]

    def run(self, step: Step, *, is_last_try: bool) -> RunResult | None:
        """Do this share of `step`, after any earlier work that is missing since tasks were cleared.

        Returns the published result from the last step, and otherwise None. Raises TaskNotReady.
        """
        spec = self.task_spec
        if spec["share_index"] not in self._get_share_indices(step):
            return None
        # Read before the store, so that the store has the output of every task seen as finished.
        depends_on_other_tasks = spec["share_count"] > 1 or spec["leader_map_indices"]
        states = self.get_task_states() if depends_on_other_tasks else {}
        run = self._find_current_run(step)
        if run is None or self._list_missing_work(run, _get_earlier_steps(step)):
            if step == EXTRACT_LOGS:
                self._require_log_ready(states)
            self._require_other_shares_finished(step, states)
        run = run or self._plan_run()
        try:
            self.connect(run.project)
            for earlier_step, share_index in self._list_missing_work(run, _get_earlier_steps(step)):
                logger.info("The artifacts of %s are missing: redoing it.", earlier_step.task_id)
                self._execute_share(run, earlier_step, share_index)
            return self._execute_share(run, step, spec["share_index"])
        except Exception as error:
            if is_last_try or isinstance(error, tuple(NON_RETRYABLE_ERRORS)):
                # End the run, so that clearing the task plans a new one on the corrected input.
                if spec["share_count"] == 1:
                    run.close()
                else:
                    run.release_lease()
            raise

    def _get_share_indices(self, step: Step) -> range:
        return range(self.task_spec["share_count"] if step.process_share else 1)

    def _find_current_run(self, step: Step) -> Run | None:
        """A published run is closed, but a retry of the last step returns its result again."""
        if (batch := self.task_spec["batch"]) is None:
            return None
        runs = list_planned_runs(self.task_spec["store_url"], self.request.run_id, batch)
        return next(
            (run for run in runs if run.is_open or (step == GATE_CANDIDATES and run.is_published)),
            None,
        )

    def _list_missing_work(self, run: Run, steps: Iterable[Step]) -> list[tuple[Step, int]]:
        """Return each (step, share index) of `steps` that has no completion marker."""
        if run.is_published:
            return []
        markers = (run.work_directory / COMPLETED_TASKS_DIRECTORY).list_names()
        return [
            (step, share_index)
            for step in steps
            for share_index in self._get_share_indices(step)
            if _format_marker(step, share_index) not in markers
        ]

    def _require_log_ready(self, states: TaskStates) -> None:
        project_name = self.task_spec["project"]
        if should_wait_for_log(project_name, self.request, datetime.now(UTC), self.connect):
            raise TaskNotReady(f"the day's log of {project_name}", _LOG_POLL_SECONDS)
        for map_index in self.task_spec["leader_map_indices"]:
            if states.get(format_task_key(CHECK_QUALITY, map_index)) not in _TERMINAL_STATES:
                raise TaskNotReady("another batch to extract and check the same log")

    def _require_other_shares_finished(self, step: Step, states: TaskStates) -> None:
        spec = self.task_spec

        def list_states(steps: Iterable[Step], share_count: int) -> list[str | None]:
            return [
                states.get(format_task_key(other_step, spec["first_map_index"] + share_index))
                for other_step in steps
                for share_index in range(share_count)
                if share_index != spec["share_index"]
            ]

        earlier_states = list_states(_get_earlier_steps(step), spec["share_count"])
        current_states = list_states([step], spec["share_count"])
        if any(state in _FAILED_STATES for state in earlier_states + current_states):
            raise InputError(
                f"Another share of {spec['name']} has failed; that task's log has the error. "
                "Fix the cause, and clear all the failed tasks."
            )
        # Of the shares at this step, the one with the lowest index plans and redoes missing work.
        preceding_states = earlier_states + list_states([step], spec["share_index"])
        if any(state not in _TERMINAL_STATES for state in preceding_states):
            raise TaskNotReady(f"the other shares of {spec['name']}")

    def _plan_run(self) -> Run:
        spec, request = self.task_spec, self.request
        project, batch = load_project(spec["project"]), spec["batch"]
        if batch is None:
            raise InputError(
                f"{project.root / 'offab.yaml'} is valid now, but it wasn't when this run chose "
                "its batches. Clear the whole run, or trigger a new one."
            )
        reset_batch_run(project, request.run_id, batch)
        with request.report_failure(project, batch):
            self.connect(project)
            candidates = load_batch(project, batch)
        day, dry_run = request.get_last_day(project), request.conf.dry_run
        logger.info("Evaluating %s on the window that ends on %s.", spec["name"], day)
        return plan_run(
            project, batch, day, dry_run=dry_run, run_id=request.run_id, candidates=candidates
        )

    def _execute_share(self, run: Run, step: Step, share_index: int) -> RunResult | None:
        markers = run.work_directory / COMPLETED_TASKS_DIRECTORY
        if step.process_share is None:
            assert step.finalize
            result = step.finalize(run)
            if step != GATE_CANDIDATES:  # which has closed the run
                markers.write(_format_marker(step, share_index), b"")
            return result
        step.process_share(run, TaskShare(share_index, self.task_spec["share_count"]))
        markers.write(_format_marker(step, share_index), b"")
        if step.finalize and not self._list_missing_work(run, [step]):
            return step.finalize(run)  # in the share that finishes last
        return None


def _get_earlier_steps(step: Step) -> tuple[Step, ...]:
    return STEPS[: STEPS.index(step)]


def _format_marker(step: Step, share_index: int) -> str:
    return f"{step.task_id}.{share_index}"
