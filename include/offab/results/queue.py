"""The changes that a run made to the queue."""

from typing import Literal

from offab.results.base import Record

State = Literal["running", "queued", "review", "finished", "withdrawn"]


class QueuePlacement(Record):
    """A candidate's state and position in the queue after the run has been applied."""

    candidate: str
    state: State | None  # None: it has no entry
    position: int | None = None  # among the queued entries of all batches; 1 is claimed next
    message: str  # the state and its reason, in full sentences
    is_ruled_out: bool = False  # a person withdrew this version, or it failed its online test


class QueueChanges(Record):
    """The result of applying a run's decisions to the queue."""

    # The entries whose state this run changed.
    queued: list[str] = []
    awaiting_review: list[str] = []
    withdrawn: list[str] = []
    # The selected candidates, and any others of the run that keep a slot; best first.
    places: list[QueuePlacement] = []
