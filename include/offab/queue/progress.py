"""Storing the progress of running tests, as a run computed it from the log."""

from collections.abc import Sequence

from offab.config.project import Project
from offab.queue.actions import Queue
from offab.queue.recording import finish_entry
from offab.queue.records import GATE_ACTOR, Entry, OnlineResult
from offab.queue.repository import QueueRepository
from offab.results.online import OnlineProgress


def record_progress(
    project: Project,
    tests: Sequence[OnlineProgress],
    *,
    run_id: str | None = None,
    batch: str | None = None,
) -> None:
    """Store each test's progress and finish the complete ones, in one transaction.

    A test that has ended, or has progress from a later day, is skipped. That makes retries,
    backfills and several batches a day safe.
    """
    if not tests:
        return
    with Queue.open(project).begin_write() as repository:
        for test in tests:
            for entry in repository.list_entries(
                state="running", candidate=test.candidate, version=test.version, arm=test.arm
            ):
                if entry.progress is None or entry.progress.date <= test.date:
                    _save_progress(repository, entry, test, run_id=run_id, batch=batch)


def _save_progress(
    repository: QueueRepository, entry: Entry, progress: OnlineProgress, **run_fields: str | None
) -> None:
    updated = entry.replace(progress=progress)
    updated = updated.replace(broken_guardrails=updated.list_logged_guardrails("broken"))
    logged_codes = {alert.code for alert in entry.progress.alerts} if entry.progress else set()
    for alert in progress.alerts:
        if alert.code not in logged_codes:
            repository.log_event(
                entry, updated.replace(reason=alert.message), GATE_ACTOR, **run_fields
            )
    # If the project's goal has changed since the claim, the result is on the goal as claimed.
    goal = next((effect for effect in progress.effects if effect.metric == entry.latest.goal), None)
    if progress.status == "complete" and goal:
        online = OnlineResult(**goal.model_dump(include=set(OnlineResult.model_fields)))
        updated = updated.replace(last_day=progress.last_day or progress.date)
        updated = finish_entry(updated, online, progress.message)
    repository.save_entry(entry, updated, GATE_ACTOR, **run_fields)
