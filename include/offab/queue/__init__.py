"""The queue of candidates for online tests, on SQLite or PostgreSQL. See docs/queue.md."""

from offab.queue.actions import Queue
from offab.queue.errors import ImplausibleResult, QueueUnavailable, UnknownEntry, WrongState
from offab.queue.importing import import_tests
from offab.queue.progress import record_progress
from offab.queue.records import (
    IN_QUEUE,
    STATES,
    Entry,
    Event,
    Evidence,
    OnlineResult,
    ReasonCode,
    State,
    VerdictRecord,
)
from offab.queue.runs import apply_run, check_queue

__all__ = [
    "IN_QUEUE",
    "STATES",
    "Entry",
    "Event",
    "Evidence",
    "ImplausibleResult",
    "OnlineResult",
    "Queue",
    "QueueUnavailable",
    "ReasonCode",
    "State",
    "UnknownEntry",
    "VerdictRecord",
    "WrongState",
    "apply_run",
    "check_queue",
    "import_tests",
    "record_progress",
]
