"""A `review` verdict as a question for a person, and their answer as a change to the queue."""

import logging
import re
from typing import TYPE_CHECKING, Any, TypedDict

from offab.config.project import Project

if TYPE_CHECKING:
    from offab.queue import Entry, Queue

logger = logging.getLogger(__name__)

APPROVE, WITHDRAW, LATER = "Approve", "Withdraw", "Decide later"


class Question(TypedDict):
    """The review of one version of a candidate, as XCom carries it."""

    project: str
    batch: str
    date: str
    candidate: str
    version: str
    body: str  # Markdown


class Answer(TypedDict):
    """A reviewer's response. `choice` is APPROVE, WITHDRAW or LATER."""

    choice: str
    by: str
    reason: str


def format_subject(project: str, candidate: str) -> str:
    return f"Test {candidate} online in {project}?"


def list_questions(project: Project, candidates: list[str]) -> list[Question]:
    """Return a question for each of `candidates` that still awaits review."""
    from offab.queue import Queue

    queue = Queue.open(project)
    approval_effect = _format_approval_effect(queue)
    return [
        Question(
            project=project.root.name,
            batch=entry.latest.batch,
            date=str(entry.latest.date),
            candidate=entry.candidate,
            version=entry.version,
            body=_format_body(entry, approval_effect),
        )
        for entry in queue.entries(["review"])
        if entry.candidate in candidates
    ]


def refresh_question(project: Project, question: Question) -> Question | None:
    """Return `question` with the latest evidence, or None if it was decided elsewhere."""
    from offab.queue import QueueUnavailable

    try:
        questions = list_questions(project, [question["candidate"]])
    except QueueUnavailable as error:
        logger.warning("%s The question stays open.", error)
        return question
    return next(
        (current for current in questions if current["version"] == question["version"]), None
    )


def _format_approval_effect(queue: Queue) -> str:
    """Return what Approve would do now, or a warning if the queue would refuse it."""
    if queue.is_approval_blocked():
        return (
            f"Warning: {APPROVE} can't be applied now, because the queue is full of entries that "
            "people approved. First start or withdraw one of them on the Queue page."
        )
    queued = queue.entries(["queued"])
    names = ", ".join(entry.candidate for entry in queue.select_evictions(queued))
    eviction = f", and evicts {names} from the full queue" if names else ""
    slot_count = queue.capacity - sum(entry.approved_by is not None for entry in queued)
    return (
        f"{APPROVE} queues it for an online test{eviction}. The queue has room for {slot_count} "
        f"more approved entr{'y' if slot_count == 1 else 'ies'}."
    )


def _format_body(entry: Entry, approval_effect: str) -> str:
    from offab.queue import messages

    evidence = entry.latest
    probability_sentence = (
        f" {messages.format_probability_better(evidence)}."
        if evidence.chance_better is not None
        else ""
    )
    estimate = messages.get_offline_scale(evidence).format_estimate(evidence)
    paragraphs = [
        entry.reason,
        f"The estimated uplift in {messages.format_goal(evidence)} is {estimate}, "
        f"from the batch {evidence.batch} on {evidence.date}.{probability_sentence}",
        *(
            []
            if evidence.is_selected
            else [f"That run's verdict was {evidence.verdict}. {evidence.reason}"]
        ),
        *([messages.format_plan(evidence)] if evidence.plan else []),
        approval_effect,
        f"{WITHDRAW} excludes this version permanently. {LATER} leaves it on the queue's page.",
        "Airflow reports every answer as successful. If the queue has changed so that yours can't "
        "be applied, the Queue page lists the refusal under Latest changes.",
    ]
    return "\n\n".join(map(_escape_markdown, paragraphs))


def _escape_markdown(text: str) -> str:
    """Escape all ASCII punctuation, since a candidate's or a batch's name may contain any."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", text)


def apply_answer(project: Project, question: Question, answer: Answer, run_id: str) -> bool:
    """Apply `answer`, and return whether the DAG run `run_id` queued the entry, on any try.

    Raises WrongState, after adding the refusal to the audit log, if it can't be applied.
    """
    from offab.queue import Queue, WrongState

    choice, candidate, version = answer["choice"], question["candidate"], question["version"]
    if choice == LATER:
        return False
    queue = Queue.open(project)
    try:
        entry = _change_entry(queue, queue.entry(candidate, version), answer, run_id)
    except WrongState as error:
        reason = f"The answer {choice} wasn't applied. {error}"
        queue.log_refusal(candidate, version, by=answer["by"], reason=reason)
        raise WrongState(f"{reason} You can act on it on the Queue page.") from None
    return entry.state == "queued" and any(
        (event.run_id, event.version, event.at) == (run_id, version, entry.changed_at)
        for event in queue.events(candidate=candidate)
    )


def _change_entry(queue: Queue, entry: Entry, answer: Answer, run_id: str) -> Entry:
    from offab.queue import WrongState
    from offab.queue.messages import format_status

    # A retry finds its own change. Withdrawing makes a run's temporary withdrawal permanent.
    if answer["choice"] == APPROVE:
        is_applicable = entry.state in ("review", "queued") or entry.is_waitlisted
    else:
        is_applicable = entry.state in ("review", "withdrawn")
    if not is_applicable:
        raise WrongState(f"{format_status(entry)} by now. Its last change: {entry.reason}")
    arguments: dict[str, Any] = {
        "version": entry.version,
        "seen": entry.changed_at,
        "by": answer["by"],
        "reason": answer["reason"],
    }
    if answer["choice"] == WITHDRAW:
        entry = queue.withdraw(entry.candidate, **arguments)
    elif entry.state != "queued":
        entry, _ = queue.apply_approval(entry.candidate, run_id=run_id, **arguments)
    logger.info("%s. %s", format_status(entry), entry.reason)
    return entry
