"""The gate_candidates task: apply the verdicts to the queue, and store the result and report."""

import logging

from offab.config.project import Project
from offab.errors import InputError
from offab.pipeline import artifacts
from offab.pipeline.online_claims import record_online_tests
from offab.pipeline.run import Run
from offab.report.html import render_report
from offab.results import Reason, RunResult
from offab.results.redaction import remove_example_rows
from offab.storage import archive

logger = logging.getLogger(__name__)

_QUEUE_UNREAD = Reason(
    code="queue_unread",
    message="The queue couldn't be read, so this dry run may recommend a candidate that was "
    "withdrawn or has already been tested, and no online result has calibrated its estimates.",
    remedy="Run `offab queue list` for the cause.",
)


def publish_run(run: Run) -> RunResult:
    """Return the final result, and close the run. A dry run doesn't change the queue.

    A repeat changes no entry, and reports the queue's current state. The returned result has the
    example rows of errors, and the queue and the archive don't.
    """
    published = run.load(artifacts.PUBLISHED_RESULT) if run.is_published else None
    result = published or run.load(artifacts.UNPUBLISHED_RESULT)
    result = result.model_copy(update={"report": run.result_directory.get_path(archive.REPORT)})
    if result.dry_run:
        result = _add_queue_preview(run.project, result)
    elif published:
        from offab.queue.runs import read_run_changes

        result = result.model_copy(update={"queue": read_run_changes(run.project, result)})
    else:
        from offab.queue import apply_run

        redacted = remove_example_rows(result)
        record_online_tests(run.project, run.plan.online_tests, redacted)
        result = result.model_copy(update={"queue": apply_run(run.project, redacted)})
    if not published or (result.queue, result.queue_preview) != (
        published.queue,
        published.queue_preview,
    ):
        _archive_result(run, result)
        artifacts.PUBLISHED_RESULT.write(run.work_directory, result)
    result = run.load(artifacts.PUBLISHED_RESULT)
    run.close(keep_result=True)  # Airflow may retry this task
    return result


def _archive_result(run: Run, result: RunResult) -> None:
    """Store `result` without its errors' example rows, which are logged instead."""
    redacted = remove_example_rows(result)
    for decision, stored_decision in zip(result.decisions, redacted.decisions, strict=True):
        for reason in decision.reasons:
            if reason not in stored_decision.reasons:
                logger.info("%s: %s", decision.candidate, reason.message)
    archive.write_outcome(run.result_directory, redacted, render_report(redacted))


def _add_queue_preview(project: Project, result: RunResult) -> RunResult:
    from offab.queue import QueueUnavailable
    from offab.queue.runs import preview_placements

    notices = [notice for notice in result.notices if notice != _QUEUE_UNREAD]
    try:
        update = {"queue_preview": preview_placements(project, result), "notices": notices}
    except InputError, QueueUnavailable:
        update = {"notices": [*notices, _QUEUE_UNREAD]}
    return result.model_copy(update=update)
