"""The records that the queue stores. Uplifts are absolute and on the goal, as in offab.results."""

import datetime as dt
import math
from collections import defaultdict
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, FiniteFloat, computed_field, model_validator

from offab.config.tags import TagValue
from offab.results import (
    Decision,
    OnlineTest,
    Record,
    RunResult,
    UncalibratedEstimate,
    Uplift,
    Verdict,
)
from offab.results.online import OnlineProgress
from offab.results.queue import State as State

STATES: tuple[State, ...] = ("running", "queued", "review", "finished", "withdrawn")
IN_QUEUE: tuple[State, ...] = ("running", "queued", "finished")
WAITING: tuple[State, ...] = ("queued", "review")
GATE_ACTOR = "gate"  # the audit log's actor for the changes that a run makes

EntryKey = tuple[str, str]  # candidate, version
ScreeningAction = Literal["started", "stopped", "finished", "decided", "alerted"]
Outcome = Literal["won", "lost", "inconclusive", "broken"]
# The cause of an entry's last transition; docs/queue.md defines each. Rules read this code, and
# never the text of `reason`.
ReasonCode = Literal[
    "verdict",
    "auto_approved",
    "approved",
    "claimed",
    "result_recorded",
    "no_capacity",
    "evicted",
    "verdict_changed",
    "superseded",
    "withdrawn",
    "abandoned",
    "withdrawal_lifted",
]


def _to_utc(timestamp: dt.datetime) -> dt.datetime:
    # SQLite drops the time zone, and PostgreSQL converts to the session's.
    return timestamp.astimezone(dt.UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=dt.UTC)


UtcTimestamp = Annotated[dt.datetime, AfterValidator(_to_utc)]


class Evidence(Uplift):
    """One run's estimates and verdict for one candidate, with the inputs of its online test.

    For an imported test that no run evaluated, `verdict` is None, and `run_id` and `batch` are "".
    """

    run_id: str
    batch: str
    date: dt.date
    verdict: Verdict | None
    code: str | None = None  # of the reason that decided the verdict
    reason: str | None = None
    assumptions: list[str] = []  # the codes of the assumptions behind a review
    duplicate_of: str | None = None
    goal: str
    direction: Literal["up", "down"]
    production: float | None = None  # the goal's mean in the log
    baseline: float | None = None
    estimator: str | None = None  # the one that the gate used
    expected_uplift: float | None = None
    chance_better: float | None = None
    uncalibrated: UncalibratedEstimate | None = None
    production_digest: str | None = None  # as in the run's provenance
    estimates: dict[str, float] = {}  # the uplift, by estimator
    users_per_group: int | None = None
    test_days: int | None = None
    plan: OnlineTest | None = None
    declaration: dict[str, Any] | None = None  # the candidate's, as the run resolved it
    metrics: dict[str, dict[str, Any]] = {}  # the settings of the goal and the guardrails
    tags: dict[str, TagValue] = {}
    control_tags: dict[str, TagValue] = {}  # of the policy that its test is compared with
    control: str | None = None  # of an imported test: the control's name, as its file gave it
    # An import in percentages, with no value of the control. `baseline` is then 1.
    is_relative: bool = False

    @property
    def baseline_value(self) -> float | None:
        """The value that uplifts are relative to."""
        return self.production if self.baseline is None else self.baseline

    @property
    def sign(self) -> int:
        return 1 if self.direction == "up" else -1

    @property
    def is_selected(self) -> bool:
        return self.verdict in ("promote", "review")

    @property
    def ranking_score(self) -> float:
        """The expected uplift, signed so that higher is better."""
        uplift = self.uplift if self.expected_uplift is None else self.expected_uplift
        return -math.inf if uplift is None else self.sign * uplift

    def replace(self, **changes: Any) -> Evidence:
        return self.model_copy(update=changes)

    def with_plan_from(self, other: Evidence) -> Evidence:
        names = ("plan", "users_per_group", "test_days")
        return self.model_copy(update={name: getattr(other, name) for name in names})


class VerdictRecord(Record):
    """The gate's latest verdict on one candidate of one batch for one day."""

    candidate: str
    version: str
    started_at: UtcTimestamp  # of the run
    reason: str
    evidence: Evidence

    @classmethod
    def list_from_result(cls, result: RunResult) -> list[VerdictRecord]:
        """Return one record for each of the result's decisions."""
        estimates: dict[str, dict[str, float]] = defaultdict(dict)
        for estimate in result.estimates:
            if estimate.metric == result.goal and estimate.uplift is not None:
                estimates[estimate.candidate][estimate.estimator] = estimate.uplift
        return [
            cls(
                candidate=decision.candidate,
                version=decision.version,
                started_at=result.started_at,
                reason=_format_reason(decision),
                evidence=_build_evidence(decision, result, estimates[decision.candidate]),
            )
            for decision in result.decisions
        ]

    def without_settings(self) -> VerdictRecord:
        """Return a smaller copy for the history, which has a row for each candidate and day."""
        evidence = self.evidence.model_copy(update={"declaration": None, "metrics": {}})
        return self.model_copy(update={"evidence": evidence})


def _format_reason(decision: Decision) -> str:
    """Join the messages of the deciding reason and of each further assumption."""
    assumptions = [reason for reason in decision.reasons[1:] if reason.code in decision.assumptions]
    messages = (reason.message for reason in decision.reasons[:1] + assumptions)
    return " ".join(messages) or decision.verdict


def _build_evidence(decision: Decision, result: RunResult, estimates: dict[str, float]) -> Evidence:
    plan, metrics = decision.online_test, result.provenance.settings.get("metrics", {})
    declaration = result.provenance.candidates.get(decision.candidate)
    return Evidence(
        run_id=result.run_id,
        batch=result.batch,
        date=result.date,
        code=decision.reasons[0].code if decision.reasons else None,
        reason=_format_reason(decision),
        goal=result.goal,
        direction=result.directions[result.goal],
        production=result.production.get(result.goal),
        baseline=result.get_baseline_value(result.goal),
        estimates=estimates,
        production_digest=result.provenance.production_digest,
        users_per_group=plan.users_per_group if plan else None,
        test_days=plan.days if plan else None,
        plan=plan,
        declaration=declaration,
        tags=(declaration or {}).get("tags", {}),
        control_tags=_get_control_tags(result.provenance.settings),
        metrics={name: metric for name, metric in metrics.items() if metric["role"] != "watch"},
        **decision.model_dump(include=set(Evidence.model_fields)),
    )


def _get_control_tags(settings: dict[str, Any]) -> dict[str, TagValue]:
    """Return production's tags. Among several policies, those of the control or the baseline."""
    production = settings.get("production", {})
    if (policies := production.get("policies")) is None:
        return production.get("tags", {})
    only_name = next(iter(policies)) if len(policies) == 1 else None
    control = settings.get("online", {}).get("control")
    names = (control, "control", production.get("baseline"), only_name)
    return next((policies[name].get("tags", {}) for name in names if name in policies), {})


class OnlineResult(Uplift):
    """The uplift that an online test measured, with its 95% interval."""

    uplift: FiniteFloat
    uplift_low: FiniteFloat
    uplift_high: FiniteFloat

    @model_validator(mode="after")
    def _check_interval_contains_uplift(self) -> Self:
        if not self.uplift_low <= self.uplift <= self.uplift_high:
            raise ValueError(
                f"uplift={self.uplift:g} is outside its interval, low={self.uplift_low:g} to "
                f"high={self.uplift_high:g}"
            )
        return self


class Entry(Record):
    """One version of one candidate."""

    candidate: str
    version: str
    state: State
    reason: str  # for the last transition, as text for people
    reason_code: ReasonCode = "verdict"
    latest: Evidence  # updated by each run until the entry is claimed
    when_queued: Evidence  # for an entry tested outside the queue: the last before its result
    approved_by: str | None = None
    withdrawn_by: str | None = None  # a person; no run readmits such an entry
    experiment: str | None = None  # the experiment platform's name for the test
    arm: str | None = None  # the value of `online.column` on the rows that this candidate served
    arm_column: str | None = None  # `online.column` at the time of the claim
    first_day: dt.date | None = None  # of the test
    last_day: dt.date | None = None  # set when the test finishes or is abandoned
    progress: OnlineProgress | None = None  # from the latest run that analyzed the test
    online: OnlineResult | None = None
    broken_guardrails: list[str] = []  # in its online test: from the log, or as reported
    changed_at: UtcTimestamp

    @classmethod
    def from_verdict(cls, record: VerdictRecord, state: State) -> Entry:
        return cls(
            candidate=record.candidate,
            version=record.version,
            state=state,
            reason=record.reason,
            latest=record.evidence,
            when_queued=record.evidence,
            changed_at=record.started_at,
        )

    @property
    def offline(self) -> Evidence:
        """The evidence to display. For a test, it is the evidence at the time of the claim."""
        return self.latest

    @property
    def verdict(self) -> Verdict | None:
        """The verdict on which the entry was admitted. A later `hold` doesn't replace it."""
        was_promoted = self.state != "review" and self.when_queued.verdict == "promote"
        if was_promoted or not self.latest.is_selected:
            return self.when_queued.verdict
        return self.latest.verdict

    @computed_field  # type: ignore[prop-decorator]
    @property
    def outcome(self) -> Outcome | None:
        """`broken` if the test broke a guardrail, or else the side of 0 of the goal's interval."""
        if self.online is None:
            return None
        if self.broken_guardrails:
            return "broken"
        bounds = [
            self.offline.sign * bound for bound in (self.online.uplift_low, self.online.uplift_high)
        ]
        return "won" if min(bounds) > 0 else "lost" if max(bounds) < 0 else "inconclusive"

    @property
    def control(self) -> str | None:
        """The arm or the model that its online test is compared with, if that is known."""
        return (self.progress and self.progress.control) or self.latest.control

    def list_logged_guardrails(self, status: str) -> list[str]:
        """Return the guardrails that have `status` in the latest analysis of the log."""
        effects = self.progress.effects if self.progress else []
        return [
            effect.metric
            for effect in effects
            if effect.role == "guardrail" and effect.status == status
        ]

    @property
    def is_ruled_out(self) -> bool:
        """Whether a person withdrew it, or it lost its online test or broke a guardrail there."""
        return bool(self.withdrawn_by) or self.outcome in ("lost", "broken")

    @property
    def is_waitlisted(self) -> bool:
        """Whether the gate selects it, and only the queue's capacity keeps it out."""
        return self.reason_code in ("no_capacity", "evicted") and self.latest.is_selected

    def replace(self, **changes: Any) -> Entry:
        return self.model_copy(update=changes)

    def with_state(self, state: State, reason_code: ReasonCode, reason: str) -> Entry:
        """Return the entry after a transition. The three fields must always change together."""
        return self.replace(state=state, reason_code=reason_code, reason=reason)


class Event(Record):
    """One row of the audit log."""

    at: UtcTimestamp
    actor: str
    candidate: str
    version: str
    from_state: State | None  # None: the entry is new
    to_state: State
    reason: str
    run_id: str | None = None  # of the run that made the change
    batch: str | None = None


class ScreeningEvent(Record):
    """One row of the screening tests' audit log."""

    at: UtcTimestamp
    actor: str
    number: int  # of the test
    action: ScreeningAction
    reason: str
    run_id: str | None = None  # of the run that made the change


def get_entry_key(record: Entry | VerdictRecord | Event) -> EntryKey:
    return record.candidate, record.version


def get_sort_key(entry: Entry) -> tuple[int, float, str, str]:
    """Order by state; then waiting entries best first, and the others newest first."""
    score = entry.latest.ranking_score if entry.state in WAITING else entry.changed_at.timestamp()
    return STATES.index(entry.state), -score, entry.candidate, entry.version
