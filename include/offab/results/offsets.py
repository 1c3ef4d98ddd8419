"""The records of two tests of the log: repeated impressions, and the assignment of arms."""

from typing import Literal

from offab.results.base import Record

RepeatStatus = Literal["found", "confounded", "not_found", "untested"]


class RepeatEffect(Record):
    """How a response changes when a user is shown an item again."""

    status: RepeatStatus
    response: str | None = None  # the one that `factors` is of; None if no estimate has a curve
    # By the number of earlier impressions, from 0: the response relative to the first impression's.
    factors: list[float] = []
    message: str


class ArmRatio(Record):
    """An arm's response over the baseline arm's on the items that both show, and its interval."""

    arm: str
    response: str
    ratio: float
    ratio_low: float  # the ends of the 95% interval
    ratio_high: float


class ArmAssignment(Record):
    """Whether production's arms look assigned at random."""

    status: Literal["random", "not_random", "untested"]
    ratios: list[ArmRatio] = []  # of the arms that share enough responses with the baseline arm
    message: str
