"""Applying a run's verdicts to the queue."""

from offab.config.project import Project
from offab.queue.actions import Queue
from offab.queue.admission import apply_capacity
from offab.queue.messages import format_queue_position
from offab.queue.naming import store_queue_name
from offab.queue.records import GATE_ACTOR, WAITING, VerdictRecord, get_entry_key
from offab.queue.repository import QueueRepository
from offab.queue.transitions import apply_verdicts
from offab.results import QueueChanges, RunResult
from offab.results.queue import QueuePlacement


def check_queue(project: Project) -> None:
    """Raise InputError if the queue is corrupt, or QueueUnavailable if it is unreachable.

    It is fast and creates nothing, so a run calls it before it starts.
    """
    queue = Queue.open(project)
    queue.database.check_integrity()
    with queue.begin_read():  # resolves the queue's name
        pass


def apply_run(project: Project, result: RunResult) -> QueueChanges:
    """Apply the verdicts in one transaction. A repeat changes nothing, and returns the same."""
    queue = Queue.open(project)
    run_fields = {"run_id": result.run_id, "batch": result.batch}
    with queue.begin_write() as repository:
        store_queue_name(project, repository.project)
        records = _store_verdicts(repository, result)
        versions = [record.version for record in records]
        affected = repository.list_entries(state=WAITING) + repository.list_entries(
            version=versions
        )
        stored = {get_entry_key(entry): entry for entry in affected}
        proposed = apply_verdicts(stored, records, project.settings.gate.approve)
        for key, entry in apply_capacity(stored, proposed, result, queue.capacity).items():
            repository.save_entry(stored.get(key), entry, GATE_ACTOR, **run_fields)
        return _summarize_changes(repository, result)


def read_run_changes(project: Project, result: RunResult) -> QueueChanges:
    """Return the changes of an applied run that are still in effect. Changes nothing."""
    with Queue.open(project).begin_read() as repository:
        return _summarize_changes(repository, result)


def preview_placements(project: Project, result: RunResult) -> list[QueuePlacement]:
    """Return the placements of a dry run's candidates that no run can queue. Changes nothing."""
    with Queue.open(project).begin_read() as repository:
        versions = [decision.version for decision in result.decisions]
        entries = {
            get_entry_key(entry): entry for entry in repository.list_entries(version=versions)
        }
    return [
        QueuePlacement(
            candidate=entry.candidate,
            state=entry.state,
            message=format_queue_position(entry, None, result.date),
            is_ruled_out=entry.is_ruled_out,
        )
        for decision in result.decisions
        if (entry := entries.get((decision.candidate, decision.version)))
        and (entry.withdrawn_by or entry.state in ("running", "finished"))
    ]


def _store_verdicts(repository: QueueRepository, result: RunResult) -> list[VerdictRecord]:
    """Add the run's verdicts to the history, and return those that no newer verdict overrides."""
    records = VerdictRecord.list_from_result(result)
    same_day = repository.list_verdicts(batch=result.batch, date=result.date)
    if records and same_day and same_day[-1].started_at > records[0].started_at:
        return []
    repository.replace_verdicts(result.batch, result.date, records)
    newer = repository.list_evaluated_after(result.date)
    if any(batch == result.batch for batch, _, _ in newer):
        return []
    overridden_keys = {(candidate, version) for _, candidate, version in newer}
    return [record for record in records if get_entry_key(record) not in overridden_keys]


def _summarize_changes(repository: QueueRepository, result: RunResult) -> QueueChanges:
    """Use the audit log, so that a retry after a crash still announces the run's promotions.

    A transition of an earlier attempt is left out if the entry has changed its state since.
    """
    events = repository.list_events(None, run_id=result.run_id, batch=result.batch)
    last_events = {get_entry_key(event): event for event in events}
    entries = repository.list_entries(version=[event.version for event in events])
    states = {get_entry_key(entry): entry.state for entry in entries}
    transitions = [
        event
        for key, event in last_events.items()
        if event.from_state != event.to_state == states[key]
    ]
    return QueueChanges(
        queued=[event.candidate for event in transitions if event.to_state == "queued"],
        awaiting_review=[event.candidate for event in transitions if event.to_state == "review"],
        withdrawn=[
            event.candidate
            for event in transitions
            if event.to_state == "withdrawn" and event.from_state
        ],
        places=_list_placements(repository, result),
    )


def _list_placements(repository: QueueRepository, result: RunResult) -> list[QueuePlacement]:
    """Describe each of the run's candidates that is selected, or has an entry not withdrawn."""
    versions = [decision.version for decision in result.decisions]
    entries = {get_entry_key(entry): entry for entry in repository.list_entries(version=versions)}
    queued = repository.list_entries(state="queued")
    positions = {get_entry_key(entry): position for position, entry in enumerate(queued, 1)}
    placements = []
    for decision in result.decisions:
        key = decision.candidate, decision.version
        entry, position = entries.get(key), positions.get(key)
        if decision.verdict in ("promote", "review") or (entry and entry.state != "withdrawn"):
            placement = QueuePlacement(
                candidate=decision.candidate,
                state=entry.state if entry else None,
                position=position,
                message=format_queue_position(entry, position, result.date),
                is_ruled_out=bool(entry and entry.is_ruled_out),
            )
            placements.append(placement)
    return placements
