"""The records of screening tests: their forecast, design and daily analysis (docs/screening.md)."""

import datetime as dt
import hashlib
from typing import Any, Literal

from pydantic import computed_field

from offab.results.base import Reason, Record, Uplift

BUCKET_COUNT = 1_000_000  # into which `ScreeningTest.assign_arm` hashes the users

type ArmStatus = Literal["running", "proven", "worse", "broken", "inconclusive", "changed"]


class ScreeningForecast(Record):
    """What a run measured of the noise that a screening test of its batch would have."""

    # Element n - 1 is for a test of the n best contenders: the median variance of their uplifts
    # times the test's share of the traffic, over the variance of the goal in the whole traffic.
    design_effects: list[float]
    # By a test's days: the variance of the goal in the whole traffic, over its squared value.
    relative_variances: dict[int, float]
    daily_total: float | None = None  # of the goal's responses; None for a ratio


class ScreeningPrice(Record):
    """A screening test's duration and cost. A negative cost is a gain."""

    candidates: list[str]
    goal: str
    traffic: float  # the share of all users that the arms take together
    days: int
    # False: even `days`, the longest test, has too little power for `uplift`.
    is_feasible: bool
    uplift: float  # the relative gain that it was sized for
    detectable_uplift: float  # the one that `days` prove with 80% power, for the median contender
    required_traffic: float  # with which `days` would prove `uplift`; it may exceed 1
    cost: float  # the expected share of the whole traffic's goal that is lost during the test
    max_cost: float  # the same, with each contender at the worse end of its interval
    cost_total: float | None = None  # `cost` over `days`, in responses such as clicks

    @property
    def summary(self) -> str:
        """The duration and the cost, in full sentences."""
        count, days = len(self.candidates), f"{self.days} day{'s' * (self.days != 1)}"
        text = (
            f"With {count} contender{'s' * (count != 1)} on {100 * self.traffic:.3g}% of the "
            f"users, {days} should prove a gain of {self.detectable_uplift:.1%}."
        )
        if not self.is_feasible:
            traffic = "more than all"
            if self.required_traffic < 1:
                traffic = f"{self.required_traffic:.0%}"
            text += f" A gain of {100 * self.uplift:.3g}% would need {traffic} of the users."
        total = "" if self.cost_total is None else f" (about {abs(self.cost_total):,.0f} in all)"
        text += f" It should {'cost' if self.cost > 0 else 'gain'} {abs(self.cost):.2%} of the"
        return f"{text} total '{self.goal}'{total}, and cost at most {max(self.max_cost, 0):.2%}."


class ScreeningArm(Record):
    """One contender, and the users whom it serves."""

    arm: str  # the value of `online.column` on its rows
    candidate: str
    version: str
    share: float  # of all users
    buckets: tuple[int, int]  # half-open, out of BUCKET_COUNT
    declaration: dict[str, Any]


class ScreeningEffect(Uplift):
    """A contender's uplift on one metric. The interval allows for daily analyses."""

    metric: str
    uplift: float
    baseline: float  # production's value on the test's days
    standard_error: float  # for a fixed horizon
    degrees_of_freedom: float
    bias: float = 0  # added to each side of the interval under the alert `arms_differ`
    is_pooled: bool  # False: only its own arm's rows count for it
    has_few_responses: bool = False  # too few for a decision


class ArmProgress(Record):
    """One arm, from the test's first day to its latest analysis."""

    arm: str
    candidate: str
    version: str
    status: ArmStatus = "running"
    decided_on: dt.date | None = None  # the last day of the analysis that ended `running`
    users: int = 0
    days: int = 0  # on which it was served as declared
    effects: list[ScreeningEffect] = []  # the goal first
    # Under a softmax production: the goal, against production's scores served as the arm is.
    ranking_effect: ScreeningEffect | None = None

    @classmethod
    def from_arm(cls, arm: ScreeningArm) -> ArmProgress:
        """Return the progress before the first analysis."""
        return cls(arm=arm.arm, candidate=arm.candidate, version=arm.version)


class ScreeningProgress(Record):
    """One analysis of a screening test."""

    number: int  # of the test
    date: dt.date  # of the run that made it
    status: Literal["waiting", "running", "complete"]
    first_day: dt.date | None = None  # the first on which an arm was served
    last_day: dt.date | None = None
    days: int = 0
    planned_days: int
    arms: list[ArmProgress]
    correlations: list[list[float]] = []  # of the arms' estimates on the goal's first response
    alerts: list[Reason] = []
    production_version: str | None = None  # of the policy that the arms were compared with

    @computed_field  # type: ignore[prop-decorator]
    @property
    def arms_to_drop(self) -> list[str]:
        """The arms whose users should return to production."""
        return [arm.arm for arm in self.arms if arm.status not in ("running", "proven")]

    @property
    def summary(self) -> str:
        """The test's state, its proven contenders and the arms to drop, in full sentences."""
        state = {
            "waiting": "has no complete day in the log yet",
            "running": f"is on day {self.days} of the {self.planned_days} planned",
            "complete": f"is complete after {self.days} day{'s' * (self.days != 1)}",
        }
        sentences = [f"Screening test {self.number} {state[self.status]}."]
        if proven := [arm.candidate for arm in self.arms if arm.status == "proven"]:
            sentences.append(f"Proven better: {', '.join(proven)}.")
        if self.status == "complete":
            sentences.append("Stop serving its arms.")
        elif self.arms_to_drop:
            sentences.append(f"Stop serving: {', '.join(self.arms_to_drop)}.")
        return " ".join(sentences)


class ScreeningTest(Record):
    """A screening test, as the queue stores it."""

    number: int  # from 1 within the project
    state: Literal["preview", "running", "stopped", "finished"]
    batch: str
    run_id: str  # of the run from which the contenders were chosen
    first_day: dt.date  # rows from this day on count; serving may begin later
    last_day: dt.date | None = None  # set when it stops or finishes
    days: int  # planned
    max_days: int  # after which the undecided arms are inconclusive
    salt: str
    arms: list[ScreeningArm]
    price: ScreeningPrice
    progress: ScreeningProgress | None = None

    def assign_arm(self, user_id: object) -> str | None:
        """Return the arm that serves the user, or None for production."""
        digest = hashlib.sha256(f"{self.salt}:{user_id}".encode()).digest()
        bucket = int.from_bytes(digest[:7]) % BUCKET_COUNT
        return next((arm.arm for arm in self.arms if bucket in range(*arm.buckets)), None)
