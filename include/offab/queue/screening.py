"""Storing screening tests: their start, their daily progress and their end, with an audit log."""

import datetime as dt
from collections.abc import Callable, Iterator

from offab.queue.actions import Queue
from offab.queue.errors import UnknownEntry, WrongState
from offab.queue.messages import append_reason
from offab.queue.records import GATE_ACTOR, ScreeningAction, ScreeningEvent
from offab.queue.repository import QueueRepository
from offab.results.screening import ScreeningProgress, ScreeningTest


def list_screening_tests(queue: Queue) -> list[ScreeningTest]:
    """Return the project's screening tests, oldest first."""
    with queue.begin_read() as repository:
        return repository.list_screening_tests()


def list_screening_events(queue: Queue, limit: int | None = None) -> list[ScreeningEvent]:
    """Return the audit log, or its last `limit` events, oldest first."""
    with queue.begin_read() as repository:
        return repository.list_screening_events(limit)


def start_screening_test(
    queue: Queue, design_test: Callable[[int], ScreeningTest], *, by: str, reason: str
) -> ScreeningTest:
    """Store the test that `design_test` returns for its number. A repeat returns the stored one.

    Raises:
        WrongState: A test with another design is running.
    """
    with queue.begin_write(by, reason) as repository:
        latest = next(reversed(repository.list_screening_tests()), None)
        if latest and latest.state == "running":
            repeated = design_test(latest.number)
            if (repeated.arms, repeated.first_day) == (latest.arms, latest.first_day):
                return latest
            raise WrongState(
                f"Screening test {latest.number}, of batch '{latest.batch}', is running. Stop it "
                "before you start another."
            )
        test = design_test(latest.number + 1 if latest else 1)
        test = test.model_copy(update={"state": "running"})
        repository.save_screening_test(test, is_new=True)
        message = append_reason(f"Started from the run {test.run_id}", reason)
        _log_event(repository, test, by, "started", f"{message} {test.price.summary}")
        return test


def stop_screening_test(queue: Queue, *, by: str, reason: str, number: int | None) -> ScreeningTest:
    """End test `number`, or by default the latest, today. An ended test is returned as it is."""
    with queue.begin_write(by, reason) as repository:
        if not (tests := repository.list_screening_tests(number=number)):
            name = "no screening test" if number is None else f"no screening test {number}"
            raise UnknownEntry(f"The project has {name} to stop.")
        if (test := tests[-1]).state != "running":
            return test
        test = test.model_copy(update={"state": "stopped", "last_day": queue.today})
        repository.save_screening_test(test, is_new=False)
        _log_event(repository, test, by, "stopped", append_reason("Stopped", reason))
        return test


def record_screening_progress(queue: Queue, progress: ScreeningProgress, run_id: str) -> None:
    """Store `progress`, unless the test has a later or a final one. Idempotent."""
    with queue.begin_write() as repository:
        for test in repository.list_screening_tests(number=progress.number):
            stored = test.progress
            if stored and (stored.date > progress.date or stored.status == "complete"):
                continue
            for action, message in _iter_changes(stored, progress):
                _log_event(repository, test, GATE_ACTOR, action, message, run_id)
            changes: dict[str, object] = {"progress": progress}
            if progress.status == "complete" and test.state == "running":
                changes |= {"state": "finished", "last_day": progress.date}
            repository.save_screening_test(test.model_copy(update=changes), is_new=False)


def _iter_changes(
    stored: ScreeningProgress | None, progress: ScreeningProgress
) -> Iterator[tuple[ScreeningAction, str]]:
    logged_codes = {alert.code for alert in stored.alerts} if stored else set()
    for alert in progress.alerts:
        if alert.code not in logged_codes:
            yield "alerted", alert.message
    statuses = {arm.arm: arm.status for arm in stored.arms} if stored else {}
    for arm in progress.arms:
        if arm.decided_on and arm.status != statuses.get(arm.arm):
            yield "decided", f"{arm.candidate} is {arm.status}, as of {arm.decided_on}."
        elif not arm.decided_on and statuses.get(arm.arm) in ("proven", "worse", "broken"):
            yield "decided", f"{arm.candidate} is no longer shown to be {statuses[arm.arm]}."
    if progress.status == "complete":
        yield "finished", progress.summary


def _log_event(
    repository: QueueRepository,
    test: ScreeningTest,
    actor: str,
    action: ScreeningAction,
    reason: str,
    run_id: str | None = None,
) -> None:
    event = ScreeningEvent(
        at=dt.datetime.now(dt.UTC),
        actor=actor,
        number=test.number,
        action=action,
        reason=reason,
        run_id=run_id,
    )
    repository.log_screening_event(event)
