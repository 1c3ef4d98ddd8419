"""The records of online tests: their plans, and their interim and final analyses."""

import datetime as dt
from typing import Literal

from offab.results.base import Reason, Record, Uplift


class OnlineTest(Record):
    """A plan with 80% power at the 5% level. It assumes a control at least as large."""

    users_per_group: int  # distinct users who visit during the test
    days: int | None = None  # None: the log has no timestamps
    traffic_share: float | None = None  # of all users, for each group
    groups: int = 2  # the control, and the candidates that are planned to share it
    unit: Literal["user", "request", "row"] = "user"  # what is counted, in a log without users
    uplift: float | None = None  # the uplift on the goal that it is sized to detect
    # False: even the longest test is underpowered. The fields above then describe that test,
    # and `uplift` is larger than the candidate's expected uplift.
    is_feasible: bool = True
    variance_reduction: float = 0  # the share of the goal's variance that CUPED should remove

    @property
    def size(self) -> str:
        """Such as "12,000 users in each group for 7 days, with 8% of the traffic in each"."""
        text = f"{self.users_per_group:,} {self.unit}s in each group"
        if self.days:
            text += f" for {self.days} day{'s' * (self.days != 1)}"
        if self.traffic_share:
            text += f", with {100 * self.traffic_share:.3g}% of the traffic in each"
        return text

    @property
    def summary(self) -> str:
        """The plan in full sentences."""
        if not self.is_feasible:
            return (
                f"The traffic can't test a gain this small in a reasonable time. Even {self.size}, "
                f"would only detect an uplift of {self.uplift or 0:.2g}."
            )
        activity_note = (
            "" if self.days or self.unit != "user" else ", each as active as in the whole log"
        )
        other_candidates = f"{self.groups - 2} other candidate{'s' * (self.groups > 3)}"
        control_note = (
            f" It can share its control group with {other_candidates}." if self.groups > 2 else ""
        )
        return f"The test needs {self.size}{activity_note}.{control_note}"


class OnlineEffect(Uplift):
    """The arm's value minus the control's. The interval allows for daily analyses."""

    metric: str
    role: Literal["goal", "guardrail"]
    control: float | None = None  # the control's value
    limit: float | None = None  # a guardrail's worst allowed uplift
    status: Literal["better", "worse", "kept", "broken", "unproven"] = "unproven"
    standard_error: float | None = None  # of `uplift`, for a fixed horizon
    variance_reduction: float = 0  # the share of the variance of `uplift` that CUPED removed


class OnlinePeriod(Record):
    """Consecutive days of a test on which the arm and the control had constant shares."""

    first_day: dt.date
    last_day: dt.date
    users: int
    control_users: int


class OnlineProgress(Record):
    """One running test, from its first day in the log to `last_day`."""

    candidate: str
    version: str
    arm: str
    control: str | None = None  # the control's arm
    date: dt.date  # of the run that analysed it; an earlier date never overwrites a later one
    # waiting: it has no day to analyze. complete: the goal's effect is the result.
    # invalid: it reached its end, but an alert prevents the result from being recorded.
    status: Literal["waiting", "running", "complete", "invalid"]
    first_day: dt.date | None = None
    last_day: dt.date | None = None
    days: int = 0  # those that count: whole, checked, and with rows of both groups
    excluded_days: list[dt.date] = []  # the other days since `first_day`
    periods: list[OnlinePeriod] = []  # more than one after a ramp-up
    users: int = 0
    control_users: int = 0
    capped_users: int = 0  # of both groups, in any metric
    plan: OnlineTest | None = None
    effects: list[OnlineEffect] = []  # the goal first
    # Conditions that require immediate action, such as `guardrail_broken` and `uneven_split`.
    alerts: list[Reason] = []
    message: str = ""  # the status, as a sentence

    @property
    def result(self) -> OnlineEffect | None:
        """The effect on the goal, or None until the test is complete."""
        return self.effects[0] if self.status == "complete" else None

    @property
    def summary(self) -> str:
        """The groups, the periods, the capped users and the CUPED gain, in full sentences."""
        if self.control is None:
            return ""
        control = f"'{self.control}'" if self.control else "the users with no arm"
        sentences = [
            f"It has {self.users:,} user{'s' * (self.users != 1)} and its control, {control}, has "
            f"{self.control_users:,}, over {self.days} day{'s' * (self.days != 1)}."
        ]
        if len(self.periods) > 1:
            sentences.append(
                f"The groups are compared within {len(self.periods)} periods of constant shares."
            )
        if self.capped_users:
            sentences.append(
                f"The influence of {self.capped_users:,} outlying "
                f"user{'s' * (self.capped_users != 1)} is capped."
            )
        if self.effects and (reduction := self.effects[0].variance_reduction) >= 0.005:
            sentences.append(f"CUPED removes {reduction:.0%} of the goal's variance.")
        return " ".join(sentences)


class OnlineFindings(Record):
    """The analyses of the online tests that were running during a run."""

    tests: list[OnlineProgress] = []
    notices: list[Reason] = []  # such as a test whose rows can't be used for offline evaluation
