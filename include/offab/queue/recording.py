"""Finding the entry that an online result belongs to, and finishing it."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from offab.config.project import Project
from offab.errors import InputError, format_suggestion
from offab.queue.errors import ResultExists
from offab.queue.lookup import get_single_entry
from offab.queue.messages import append_reason, format_result, format_status
from offab.queue.records import Entry, OnlineResult, VerdictRecord, get_entry_key
from offab.queue.repository import QueueRepository
from offab.results import RunResult
from offab.storage import archive


@dataclass(frozen=True)
class EntryResolver:
    """Finds a tested candidate among the entries, the verdicts and the stored runs."""

    repository: QueueRepository
    project: Project

    def resolve(self, candidate: str, version: str | None) -> tuple[Entry | None, Entry | None]:
        """Return its stored entry and the entry to finish. Both are None if it is unknown."""
        stored = self.repository.list_entries(candidate=candidate, version=version)
        if running := [entry for entry in stored if entry.state == "running"]:
            entry = get_single_entry(running)
            return entry, entry
        entries_by_key = {
            get_entry_key(record): Entry.from_verdict(record, "withdrawn")
            for record in self.list_verdicts(candidate, version)
        } | {get_entry_key(entry): entry for entry in stored}
        if not entries_by_key:
            return None, None
        entry = get_single_entry(list(entries_by_key.values()))
        stored_entry = entry if entry in stored else None
        if entry.state == "withdrawn":
            entry = entry.replace(when_queued=entry.latest)
        return stored_entry, entry

    def list_verdicts(self, candidate: str, version: str | None) -> list[VerdictRecord]:
        """Return its verdicts, oldest first: from the queue, or else from the stored results."""
        return self.repository.list_verdicts(candidate=candidate, version=version) or [
            record
            for record in self._archived_verdicts
            if record.candidate == candidate and version in (None, record.version)
        ]

    @cached_property
    def _archived_verdicts(self) -> list[VerdictRecord]:
        """The stored results include dry runs, which write nothing to the queue."""
        return [
            record
            for outcome in archive.list_outcomes(self.project)
            if isinstance(outcome, RunResult)
            for record in VerdictRecord.list_from_result(outcome)
        ]


def list_broken_guardrails(project: Project, entry: Entry, reported: Collection[str]) -> list[str]:
    """Return the guardrails that the log shows as broken, followed by the `reported` ones.

    A run's candidate can break only a declared guardrail. A past test may have had any.
    """
    metrics = project.settings.metrics
    known_names = [name for name, metric in metrics.items() if metric.role == "guardrail"]
    known_names += [name for name in entry.offline.metrics if name != entry.offline.goal]
    for name in reported:
        if name not in known_names and entry.offline.verdict:
            raise InputError(
                f"broken_guardrails has '{name}', which isn't a guardrail in offab.yaml. "
                + format_suggestion(name, list(dict.fromkeys(known_names)))
            )
    return list(dict.fromkeys([*entry.list_logged_guardrails("broken"), *reported]))


def require_no_result(entry: Entry) -> None:
    """Raise ResultExists if `entry` has an online result."""
    if entry.online:
        raise ResultExists(f"{format_status(entry)} with another result. {format_result(entry)}.")


def finish_entry(entry: Entry, online: OnlineResult, reason: str) -> Entry:
    """Return `entry` in the state `finished`, with its online result."""
    entry = entry.replace(online=online, withdrawn_by=None)
    message = append_reason(format_result(entry), reason)
    return entry.with_state("finished", "result_recorded", message)
