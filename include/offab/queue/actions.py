"""The queue's API for people and experiment platforms."""

import datetime as dt
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from offab.config.project import Project
from offab.errors import InputError
from offab.queue import admission, claims
from offab.queue.database import QueueDatabase
from offab.queue.errors import WrongState
from offab.queue.lookup import (
    check_text,
    check_unmodified,
    find_entry,
    make_state_error,
    make_unknown_entry_error,
)
from offab.queue.messages import append_reason
from offab.queue.naming import resolve_queue_name
from offab.queue.recording import (
    EntryResolver,
    finish_entry,
    list_broken_guardrails,
    require_no_result,
)
from offab.queue.records import IN_QUEUE, WAITING, Entry, Event, State, VerdictRecord
from offab.queue.repository import QueueRepository
from offab.queue.result_parsing import UpliftInput, parse_online_result


@dataclass(frozen=True)
class Queue:
    """A project's queue. Each call is one transaction, and each action is idempotent.

    The actions share these parameters:
        by: The actor, for the audit log.
        version: Needed only if the candidate's name is ambiguous.
        seen: The entry's `changed_at` as the caller read it, for optimistic concurrency control.
            If it differs, the action raises WrongState, unless it repeats the last change.
    """

    project: Project
    database: QueueDatabase

    @classmethod
    def open(cls, project: Project) -> Queue:
        return cls(project, QueueDatabase(project))

    @property
    def capacity(self) -> int:
        """The maximum number of queued entries."""
        return self.project.settings.queue.capacity or self.project.settings.gate.top

    @property
    def today(self) -> dt.date:
        """The current date in the log's time zone."""
        return self.project.get_yesterday() + dt.timedelta(days=1)

    def entries(
        self, states: Sequence[State] = IN_QUEUE, *, candidate: str | None = None
    ) -> list[Entry]:
        """Return entries in the order running, queued (next claim first), review, finished."""
        with self.begin_read(candidate) as repository:
            return repository.list_entries(state=list(states), candidate=candidate)

    def entry(self, candidate: str, version: str | None = None) -> Entry:
        """Return one entry in any state, or raise UnknownEntry."""
        with self.begin_read(candidate, version) as repository:
            return find_entry(repository, candidate, version, [])

    def events(self, *, candidate: str | None = None, limit: int | None = None) -> list[Event]:
        """Return the audit log, or its last `limit` events, oldest first."""
        with self.begin_read(candidate) as repository:
            return repository.list_events(limit, candidate=candidate)

    def history(self, candidate: str) -> list[VerdictRecord]:
        """Return the gate's verdict for each day, oldest first."""
        with self.begin_read(candidate) as repository:
            return repository.list_verdicts(candidate=candidate)

    def list_latest_verdicts(self) -> list[VerdictRecord]:
        """Return the verdict on each candidate in each batch's newest run."""
        with self.begin_read() as repository:
            return repository.list_latest_verdicts()

    def approve(
        self,
        candidate: str,
        *,
        by: str,
        version: str | None = None,
        reason: str = "",
        seen: dt.datetime | None = None,
    ) -> Entry:
        """Queue an entry that awaits review or is waitlisted.

        In a full queue, this evicts the lowest-ranked entry that was not approved manually. For
        an entry that a person withdrew, it only lifts the withdrawal, so that a run can readmit it.
        """
        return self.apply_approval(candidate, by=by, version=version, reason=reason, seen=seen)[0]

    def apply_approval(
        self,
        candidate: str,
        *,
        by: str,
        version: str | None = None,
        reason: str = "",
        seen: dt.datetime | None = None,
        run_id: str | None = None,
    ) -> tuple[Entry, bool]:
        """As `approve`, but also return whether this call, and no earlier one, queued the entry.

        `run_id` identifies the calling DAG run in the audit log.
        """
        with self.begin_write(candidate, by, version, reason) as repository:
            entry = find_entry(repository, candidate, version, [("review",), ("queued",)])
            is_approved = entry.state in IN_QUEUE and entry.approved_by
            if is_approved or entry.reason_code == "withdrawal_lifted":
                return entry, False
            check_unmodified(entry, seen)
            if entry.withdrawn_by:
                message = append_reason("Withdrawal lifted", reason)
                lifted = entry.with_state("withdrawn", "withdrawal_lifted", message)
                lifted = lifted.replace(withdrawn_by=None, experiment=None)
                return repository.save_entry(entry, lifted, by), False
            if entry.state != "review" and not entry.is_waitlisted:
                raise make_state_error(entry, "only an entry that awaits review can be approved")
            evictions = self.select_evictions(repository.list_entries(state="queued"))
            if any(evicted.approved_by for evicted in evictions):
                raise WrongState(
                    f"The queue is full (capacity {self.capacity}), and all its entries were "
                    f"approved manually. Claim or withdraw one before you approve '{candidate}', "
                    "or raise queue.capacity."
                )
            names = ", ".join(f"'{evicted.candidate}'" for evicted in evictions)
            message = append_reason(f"Approved, evicting {names}" if names else "Approved", reason)
            approved = entry.with_state("queued", "approved", message).replace(approved_by=by)
            if entry.latest.is_selected:
                approved = approved.replace(when_queued=entry.latest)
            approved = repository.save_entry(entry, approved, by, run_id=run_id)
            for evicted in evictions:
                repository.save_entry(evicted, admission.evict_entry(evicted, approved), by)
            return approved, True

    def log_refusal(self, candidate: str, version: str, *, by: str, reason: str) -> None:
        """Add a refused action to the audit log. The entry doesn't change."""
        with self.begin_write(candidate, version, by) as repository:
            entry = find_entry(repository, candidate, version, [])
            repository.log_event(entry, entry.replace(reason=reason), by)

    def select_evictions(self, queued: Sequence[Entry]) -> list[Entry]:
        """Return the entries of `queued` that one more entry would evict. Changes nothing."""
        return admission.sort_by_priority(queued)[self.capacity - 1 :]

    def is_approval_blocked(self) -> bool:
        """Return whether the queue is full of manually approved entries, which none can evict."""
        return any(entry.approved_by for entry in self.select_evictions(self.entries(["queued"])))

    def claim(
        self,
        candidate: str | None = None,
        *,
        by: str,
        version: str | None = None,
        experiment: str | None = None,
        arm: str | None = None,
        first_day: dt.date | None = None,
        seen: dt.datetime | None = None,
    ) -> Entry | None:
        """Mark `candidate`, or else the best queued entry, as running. None if nothing is queued.

        While the test runs, another claim with the same `experiment` returns the same entry.
        `arm` is the value that `online.column` will have; the default is the candidate's name.
        """
        with self.begin_write(candidate, by, version, experiment, arm) as repository:
            if experiment and (claimed := repository.list_entries(experiment=experiment)):
                entry = claimed[0]
                is_same = candidate in (None, entry.candidate) and version in (None, entry.version)
                if is_same and entry.state == "running" and (arm or entry.arm) == entry.arm:
                    return entry
                raise make_state_error(
                    entry, f"it already uses experiment='{experiment}', so choose another name"
                )
            if candidate is not None:
                entry = find_entry(repository, candidate, version, [("queued",)])
            elif queued := repository.list_entries(state="queued", version=version):
                entry = queued[0]
            else:
                return None
            check_unmodified(entry, seen)
            if entry.state != "queued":
                raise make_state_error(entry, "only a queued entry can be claimed")
            message = f"Claimed for {experiment}." if experiment else "Claimed."
            running = entry.with_state("running", "claimed", message).replace(
                experiment=experiment or None,
                arm=claims.choose_arm(repository, self.project.settings, entry, arm),
                arm_column=self.project.settings.online.column,
                first_day=claims.check_first_day(entry, first_day or self.today, self.today),
                last_day=None,
                progress=None,
                broken_guardrails=[],
            )
            return repository.save_entry(entry, running, by)

    def amend(
        self,
        candidate: str,
        *,
        by: str,
        version: str | None = None,
        arm: str | None = None,
        first_day: dt.date | None = None,
        reason: str = "",
        seen: dt.datetime | None = None,
    ) -> Entry:
        """Correct a running test's `arm` or `first_day`. The next run analyzes it again."""
        if not (arm or first_day):
            raise InputError("There is nothing to amend. Give an arm, a first day, or both.")
        with self.begin_write(candidate, by, version, arm, reason) as repository:
            entry = find_entry(repository, candidate, version, [("running",)])
            if entry.state != "running":
                raise make_state_error(entry, "only a running test can be amended")
            amended, changes = entry, []
            if arm and arm != entry.arm:
                arm = claims.choose_arm(repository, self.project.settings, entry, arm)
                amended = amended.replace(arm=arm, arm_column=self.project.settings.online.column)
                changes.append(f"the arm from '{entry.arm}' to '{arm}'")
            if first_day and first_day != entry.first_day:
                claims.check_first_day(entry, first_day, self.today)
                amended = amended.replace(first_day=first_day)
                changes.append(f"the first day from {entry.first_day} to {first_day}")
            if not changes:
                return entry
            check_unmodified(entry, seen)
            message = append_reason(f"Amended {' and '.join(changes)}", reason)
            amended = amended.replace(progress=None, broken_guardrails=[])
            return repository.save_entry(
                entry, amended.with_state("running", "claimed", message), by
            )

    def withdraw(
        self,
        candidate: str,
        *,
        by: str,
        version: str | None = None,
        reason: str = "",
        seen: dt.datetime | None = None,
    ) -> Entry:
        """Withdraw an entry, or abandon its test. No run readmits that version."""
        with self.begin_write(candidate, by, version, reason) as repository:
            entry = find_entry(repository, candidate, version, [(*WAITING, "running")])
            if entry.state == "finished":
                raise make_state_error(entry, "an entry with an online result can't be withdrawn")
            if entry.withdrawn_by:
                return entry
            check_unmodified(entry, seen)
            is_running = entry.state == "running"
            withdrawn = self._set_last_day(entry).with_state(
                "withdrawn",
                "abandoned" if is_running else "withdrawn",
                append_reason("Test abandoned" if is_running else "Withdrawn", reason),
            )
            withdrawn = withdrawn.replace(withdrawn_by=by, approved_by=None)
            return repository.save_entry(entry, withdrawn, by)

    def record(
        self,
        candidate: str,
        uplift: UpliftInput,
        low: UpliftInput,
        high: UpliftInput,
        *,
        by: str,
        version: str | None = None,
        broken_guardrails: Sequence[str] = (),
        replace: bool = False,
        confirm: bool = False,
        reason: str = "",
        seen: dt.datetime | None = None,
    ) -> Entry:
        """Finish an entry with the online uplift on the goal and its 95% interval.

        A candidate that the gate didn't select gets an entry here, with its latest estimates.
        An implausibly large result needs `confirm`, and a correction needs `replace`.
        `broken_guardrails` adds to those that a run found in the log.
        """
        with self.begin_write(candidate, by, version, reason, *broken_guardrails) as repository:
            stored, entry = EntryResolver(repository, self.project).resolve(candidate, version)
            if entry is None:
                known_names = [record.candidate for record in repository.list_latest_verdicts()]
                raise make_unknown_entry_error(candidate, version, known_names)
            online = parse_online_result(uplift, low, high, entry.offline, is_confirmed=confirm)
            broken = list_broken_guardrails(self.project, entry, broken_guardrails)
            if entry.online == online and set(broken) == set(entry.broken_guardrails):
                return entry
            check_unmodified(entry, seen)
            if not replace:
                require_no_result(entry)
            entry = self._set_last_day(entry).replace(broken_guardrails=broken)
            finished = finish_entry(entry, online, reason)
            return repository.save_entry(stored, finished, by)

    @contextmanager
    def begin_write(self, *text_arguments: str | None) -> Iterator[QueueRepository]:
        """Validate `text_arguments`, and open a transaction that holds the queue's write lock."""
        check_text(text_arguments)
        with self.database.begin_write() as connection:
            yield QueueRepository(
                connection, resolve_queue_name(self.project, self.database, connection)
            )

    @contextmanager
    def begin_read(self, *text_arguments: str | None) -> Iterator[QueueRepository]:
        """Validate `text_arguments`, and open a transaction that creates nothing."""
        check_text(text_arguments)
        with self.database.begin_read() as connection:
            yield QueueRepository(
                connection, resolve_queue_name(self.project, self.database, connection)
            )

    def _set_last_day(self, entry: Entry) -> Entry:
        return entry.replace(last_day=self.today) if entry.state == "running" else entry
