"""Formatting of entries, for the terminal and the web pages."""

import datetime as dt

from offab.queue.records import Entry, Evidence
from offab.report.messages import format_test_plan
from offab.report.numbers import UNKNOWN, UpliftScale, format_count


def get_offline_scale(offline: Evidence) -> UpliftScale:
    """Return the scale that formats uplifts relative to the baseline's value in that run."""
    return UpliftScale(offline.baseline_value)


def get_online_scale(entry: Entry) -> UpliftScale:
    """Return the control's scale if a run recorded the result, or else the offline scale."""
    if entry.progress and entry.online:
        for effect in entry.progress.effects:
            if effect.uplift == entry.online.uplift:
                return UpliftScale(effect.control)
    return get_offline_scale(entry.offline)


def format_goal(evidence: Evidence) -> str:
    return f"{evidence.goal} ({'higher' if evidence.direction == 'up' else 'lower'} is better)"


def format_probability_better(evidence: Evidence) -> str:
    """Return "" if it is unknown. Never shows 0% or 100%, which a finite log can't support."""
    probability = evidence.chance_better
    if probability is None:
        return ""
    if probability > 0.99:
        return "Over 99% likely to be better"
    if probability < 0.01:
        return "Under 1% likely to be better"
    return f"{probability:.0%} likely to be better"


def format_plan(evidence: Evidence) -> str:
    """Return the online test's plan in full sentences, or "" if there is none."""
    return format_test_plan(evidence.plan, get_offline_scale(evidence)) if evidence.plan else ""


def format_test_size(evidence: Evidence) -> str:
    if evidence.plan:
        return evidence.plan.size if evidence.plan.is_feasible else "The traffic can't test it"
    if evidence.users_per_group is None:
        return UNKNOWN
    duration = f" for {format_count(evidence.test_days, 'day')}" if evidence.test_days else ""
    return f"{format_count(evidence.users_per_group, 'user')} in each group{duration}"


def format_admission_basis(entry: Entry) -> str:
    """Return whether a queued entry was promoted or approved, and by whom."""
    if entry.verdict == "promote":
        return "Promoted"
    return f"A review, approved by {entry.approved_by or 'gate.approve'}"


def format_progress(entry: Entry) -> str:
    """Return a running test's alerts and status."""
    if entry.progress is None:
        return f"Running since {entry.first_day}."
    return " ".join([*(alert.message for alert in entry.progress.alerts), entry.progress.message])


def format_broken_guardrails(entry: Entry) -> str:
    """Return a phrase such as "broke the guardrail order", or "" if its test broke none."""
    names = entry.broken_guardrails
    return f"broke the guardrail{'s' * (len(names) > 1)} {', '.join(names)}" if names else ""


def format_result(entry: Entry) -> str:
    """Return a finished test's uplift and broken guardrails, with no final period."""
    assert entry.online
    uplift = get_online_scale(entry).format_estimate(entry.online)
    return f"Online uplift {uplift}{_format_guardrail_clause(entry)}"


def _format_guardrail_clause(entry: Entry) -> str:
    return f", and it {format_broken_guardrails(entry)}" if entry.broken_guardrails else ""


def format_queue_position(entry: Entry | None, position: int | None, day: dt.date) -> str:
    """Return a candidate's state after the run for `day`, with its cause.

    `position` counts the queued entries from 1, and is None in any other state.
    """
    if entry is None:
        return "It isn't in the queue, which follows a more recent run of this candidate or batch."
    if entry.state == "running":
        return f"Its online test has been running since {entry.first_day}."
    if entry.online:
        uplift = get_online_scale(entry).format_estimate(entry.online)
        return f"It was already tested online: {uplift}{_format_guardrail_clause(entry)}."
    if entry.withdrawn_by:
        return f"It stays out of the queue, because {entry.withdrawn_by} withdrew this version."
    is_backfill = entry.latest.date > day
    suffix = f" The queue follows the run for {entry.latest.date}." if is_backfill else ""
    if entry.state == "withdrawn":
        return f"It isn't in the queue. {entry.reason}{suffix}"
    text = f"It is number {position} in the queue." if position else "It awaits a person's review."
    if not entry.latest.is_selected or entry.latest.date < day:
        text += (
            " It keeps its slot until another candidate is significantly better, or the evidence "
            "no longer supports it."
        )
    elif entry.state == "review" and entry.latest.verdict == "promote":
        text += " Its verdict is now promote, but the queue has no slot for it."
    elif position and entry.verdict == "review":
        text += f" It is a review, which {entry.approved_by or 'gate.approve'} approved."
    return text + suffix


def format_status(entry: Entry) -> str:
    """Return a clause such as "'model-12' is queued"."""
    state = "awaiting review" if entry.state == "review" else entry.state
    return f"'{entry.candidate}' is {state}"


def append_reason(summary: str, reason: str) -> str:
    """Return the audit log's text for a change and a person's optional reason."""
    return f"{summary}: {reason.strip()}" if reason.strip() else f"{summary}."
