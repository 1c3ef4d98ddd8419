"""The transitions that one run's verdicts cause, before capacity is applied. Pure functions."""

from collections.abc import Collection, Iterable, Mapping

from offab.queue.records import (
    WAITING,
    Entry,
    EntryKey,
    Evidence,
    ReasonCode,
    State,
    VerdictRecord,
    get_entry_key,
)

_VERDICT_PRECEDENCE: dict[str | None, int] = {"promote": 2, "review": 1}  # any other verdict has 0


def apply_verdicts(
    entries: Mapping[EntryKey, Entry],
    records: Iterable[VerdictRecord],
    approved_assumptions: Collection[str],
) -> dict[EntryKey, Entry]:
    """Return `entries` after the verdicts, with a new entry for each newly selected candidate.

    `approved_assumptions` is `gate.approve`: the codes that need no manual approval.
    """
    # An invalid input is no evidence about the candidate, and even its version is unreliable.
    records_by_candidate = {
        record.candidate: record for record in records if record.evidence.code != "invalid_input"
    }
    updated = {
        key: _withdraw_if_superseded(entry, records_by_candidate.get(entry.candidate))
        for key, entry in entries.items()
    }
    for record in records_by_candidate.values():
        key = get_entry_key(record)
        if entry := updated.get(key):
            updated[key] = _update_entry(entry, record, approved_assumptions)
        elif record.evidence.is_selected:
            state, code, reason = _decide_state(record, None, approved_assumptions)
            updated[key] = Entry.from_verdict(record, state).with_state(state, code, reason)
    return updated


def _decide_state(
    record: VerdictRecord, approved_by: str | None, approved_assumptions: Collection[str]
) -> tuple[State, ReasonCode, str]:
    """Return the state, reason code and reason for a `promote` or `review` verdict."""
    assumptions = record.evidence.assumptions
    if record.evidence.verdict == "promote" or approved_by:
        return "queued", "verdict", record.reason
    if assumptions and set(assumptions) <= set(approved_assumptions):
        reason = f"Approved by gate.approve ({', '.join(assumptions)}). {record.reason}"
        return "queued", "auto_approved", reason
    return "review", "verdict", record.reason


def _update_entry(
    entry: Entry, record: VerdictRecord, approved_assumptions: Collection[str]
) -> Entry:
    evidence = record.evidence
    if entry.state in ("running", "finished"):
        # A metric may be computed after the test. The control may have changed, so its tags stay.
        return entry.replace(latest=entry.latest.replace(tags=evidence.tags | entry.latest.tags))
    if _is_overridden(evidence, entry.latest):
        return entry
    entry = entry.replace(
        latest=evidence if evidence.plan else evidence.with_plan_from(entry.latest)
    )
    if entry.withdrawn_by:
        return entry
    if not evidence.is_selected:
        if entry.state in WAITING and (cause := _get_withdrawal_cause(evidence)):
            return entry.with_state("withdrawn", "verdict_changed", f"{cause} {record.reason}")
        return entry
    state, code, reason = _decide_state(record, entry.approved_by, approved_assumptions)
    if state == entry.state == "review":
        return entry.with_state(state, code, reason)
    # A promoted entry stays queued on a later `review`. One that gate.approve queued stays only
    # while gate.approve lists all its assumptions.
    if entry.state == "queued" and (state == "queued" or entry.when_queued.verdict == "promote"):
        return entry
    return entry.with_state(state, code, reason).replace(when_queued=evidence)


def _get_withdrawal_cause(evidence: Evidence) -> str | None:
    """Return None for a `hold` whose estimate is still an improvement."""
    if evidence.verdict != "hold":
        return f"The verdict is now {evidence.verdict}."
    if evidence.uplift is None or evidence.sign * evidence.uplift <= 0:
        return "The verdict is now hold, and the estimate is no longer a gain."
    return None


def _is_overridden(new: Evidence, stored: Evidence) -> bool:
    """Whether another batch gave this version an equal or better verdict for the same day.

    A verdict depends on the batch's other candidates, so the better one applies, in either order.
    """
    if stored.batch == new.batch or stored.date != new.date:
        return False
    return _VERDICT_PRECEDENCE.get(new.verdict, 0) <= _VERDICT_PRECEDENCE.get(stored.verdict, 0)


def _withdraw_if_superseded(entry: Entry, record: VerdictRecord | None) -> Entry:
    """Withdraw a waiting entry if its batch now has another version of the candidate."""
    if (
        record is None
        or entry.state not in WAITING
        or entry.version == record.version
        or entry.latest.batch != record.evidence.batch
    ):
        return entry
    return entry.with_state("withdrawn", "superseded", f"Replaced by version {record.version}.")
