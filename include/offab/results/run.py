"""The records of one run: its estimates, decisions, diagnostics and provenance."""

import datetime as dt
from typing import Any, Literal

from pydantic import Field

from offab.errors import InputError, format_suggestion
from offab.results.base import Reason, Record, Uplift
from offab.results.calibration import OnlineCalibration, UncalibratedEstimate
from offab.results.offsets import ArmAssignment, RepeatEffect
from offab.results.online import OnlineFindings, OnlineTest
from offab.results.quality import JoinMatch, QualityCheck
from offab.results.queue import QueueChanges, QueuePlacement
from offab.results.retrieval import RetrievalEffect
from offab.results.screening import ScreeningForecast, ScreeningProgress

Verdict = Literal["promote", "review", "hold", "reject", "unreliable"]
RequiredVerdict = Literal["promote", "review"]


class Estimate(Uplift):
    """One estimator's result for one candidate and one metric."""

    candidate: str
    metric: str
    estimator: str
    value: float | None = None


class Guardrail(Uplift):
    """A candidate's uplift on a guardrail metric, tested against `limit`."""

    metric: str
    limit: float  # the worst uplift allowed: the margin times production's value, signed
    status: Literal["kept", "broken", "unproven"]


class Support(Record):
    """A candidate's probability mass outside the logging policy's support, and bounds on it."""

    unseen_share: float
    known_rate: float | None = None  # the goal's rate on the candidate's other items
    assumed_rate: float | None = None  # the unseen items' rate in the best estimate
    break_even_rate: float | None = None  # the unseen items' rate at which it ties production
    uplift_if_worst: float | None = None  # if the unseen items did as badly as possible
    uplift_if_best: float | None = None  # if they did twice as well as assumed


class Bias(Record):
    """Bounds on the bias that one assumption may cause. The uplift's interval includes them."""

    name: str
    low: float
    high: float


class Decision(Uplift):
    """The gate's verdict on one candidate. The uplift is the gate's estimate for the goal."""

    candidate: str
    version: str
    verdict: Verdict
    estimator: str | None = None
    reasons: list[Reason]  # the one that determines the verdict first
    rank: int | None = None  # 1 is best; among the candidates that have an estimate
    expected_uplift: float | None = None  # corrected for the winner's curse; ranks the batch
    p_value: float | None = None
    proof: Uplift | None = None  # with the worst case for the responses that the log can't check
    # Under a softmax production: the uplift of production's own scores if they were served as the
    # candidate is, and the candidate's uplift over those. The two add up to `uplift`.
    exploration_uplift: float | None = None
    ranking_uplift: Uplift | None = None
    chance_better: float | None = None  # the probability that it beats the baseline on the goal
    assumptions: list[str] = []  # of a review: the codes of the reasons that a person must accept
    assumption_messages: dict[str, str] = {}  # by code: what each assumes, without the estimate
    duplicate_of: str | None = (
        None  # of a near duplicate: the selected candidate that it duplicates
    )
    biases: list[Bias] = []
    uncalibrated: UncalibratedEstimate | None = None  # None if the candidate is unreliable
    sweep: str | None = None  # the declaration whose grid it comes from
    parameters: dict[str, float | str] = {}  # its point in that grid
    guardrails: list[Guardrail] = []
    support: Support | None = None
    online_test: OnlineTest | None = None
    more_days: int | None = None  # for `hold`: additional days of log needed for a decision


class CapPoint(Uplift):
    """The uplift with importance weights clipped at `cap`."""

    cap: float | None  # None: uncapped


class Slice(Uplift):
    """The uplift on the rows whose value of `dimension` is `label`."""

    dimension: str  # "day", "position", or a segment column
    label: str
    rows: int


class WeightBin(Record):
    """A histogram bin of importance weights in (the previous bin's `upper`, `upper`]."""

    upper: float | None  # None: unbounded
    rows: int


class Diagnostics(Record):
    """One candidate's importance weights, and its uplift on the goal by cap and by slice."""

    candidate: str
    rows: int
    effective_sample_size: float
    mean_weight: float
    max_weight: float
    cap: float | None = None  # the one that the gate chose
    model_share: float | None = None  # the probability mass that `cap` leaves to the reward model
    weights: list[WeightBin] = []
    by_cap: list[CapPoint] = []
    slices: list[Slice] = []


class CalibrationBin(Record):
    """The mean predicted and observed reward of rows with similar predictions."""

    predicted: float
    observed: float
    rows: int


class RewardQuality(Record):
    """The reward model's out-of-fold accuracy for one metric."""

    metric: str
    model: str
    rows: int
    r_squared: float | None = None
    auc: float | None = None  # for a binary metric
    calibration: list[CalibrationBin] = []


type PositionBiasSource = Literal["declared", "randomized", "assumed"]


class PositionBias(Record):
    """The position-based model's examination factors for the goal."""

    positions: list[int]
    attention: list[float]  # examination, relative to the top position
    is_pooled: bool  # whether the gate's weights use it
    message: str  # explains `source` and `is_pooled`
    source: PositionBiasSource | None = None  # None in results stored before 0.3


class Pairs(Record):
    """The gate's estimates on the goal, for the difference of any two candidates."""

    candidates: list[str]
    uplifts: list[float]
    # Row i holds, for each j below i, the half-width of the 95% interval of i's uplift over j.
    margins: list[list[float]]


class Provenance(Record):
    """The code version, settings and inputs that reproduce a run."""

    code_version: str
    seed: int
    shards: int = 0
    settings: dict[str, Any] = {}
    candidates: dict[str, Any] = {}
    fingerprints: dict[str, str] = {}  # of the log and of each policy's files
    production_digest: str | None = None  # of its declaration, without the arms of online tests


class RunRecord(Record):
    """The fields that a result and a failure have in common."""

    schema_version: Literal[1] = Field(1, alias="schema")
    run_id: str
    project: str
    batch: str
    date: dt.date  # the window's last day
    first_day: dt.date | None = None  # None: the whole log
    started_at: dt.datetime
    dry_run: bool
    quality: list[QualityCheck] = []
    report: str | None = None


class RunFailure(RunRecord):
    """A run that stopped on invalid input."""

    message: str


class RunResult(RunRecord):
    """The result of evaluating one batch on one window of the log."""

    rows: int
    users: int
    goal: str
    directions: dict[str, Literal["up", "down"]]  # by metric: which way is better
    top: int
    production: dict[str, float]  # the log's mean
    baseline: dict[str, float] = {}  # production's main policy, without its exploration
    estimates: list[Estimate]
    decisions: list[Decision]  # best first
    diagnostics: list[Diagnostics] = []
    retrieval: list[RetrievalEffect] = []  # of the candidates with `retrieval`
    reward_models: list[RewardQuality] = []
    joins: list[JoinMatch] = []  # of the response tables and the side tables with the log
    notices: list[Reason] = []  # about the whole run, such as a mismatch with production
    position_bias: PositionBias | None = None
    online_calibration: OnlineCalibration | None = None  # None until an online test has finished
    repeat_effect: RepeatEffect | None = None
    arm_assignment: ArmAssignment | None = None  # None unless a deterministic arm is one of several
    pairs: Pairs | None = None
    online: OnlineFindings | None = None
    screening: ScreeningProgress | None = None  # of the batch's latest screening test
    screening_forecast: ScreeningForecast | None = None  # None if no such test is possible
    provenance: Provenance
    queue: QueueChanges | None = None  # None in a dry run
    # In a dry run: the candidates that no run can queue, since they are withdrawn or tested.
    queue_preview: list[QueuePlacement] = []

    def get_baseline_value(self, metric: str) -> float | None:
        """Return the value that the uplifts of `metric` are measured against.

        In a result stored without `baseline`, that is the log's mean.
        """
        return self.baseline.get(metric, self.production.get(metric))

    def has_verdict(self, required: RequiredVerdict) -> bool:
        """Return whether any candidate reached `required`. A promotion also meets `review`.

        A version that a person withdrew, or that failed its online test, doesn't count.
        """
        placements = self.queue.places if self.queue else self.queue_preview
        ruled_out = {placement.candidate for placement in placements if placement.is_ruled_out}
        return any(
            decision.verdict in ("promote", required) and decision.candidate not in ruled_out
            for decision in self.decisions
        )

    def compare(self, first: str, second: str) -> Uplift:
        """Return the paired difference on the goal: `first` minus `second`."""
        candidates = self.pairs.candidates if self.pairs else []
        for name in (first, second):
            if name not in candidates:
                raise InputError(
                    f"This run has no estimate of '{name}'. {format_suggestion(name, candidates)}"
                )
        assert self.pairs
        i, j = candidates.index(first), candidates.index(second)
        uplift = self.pairs.uplifts[i] - self.pairs.uplifts[j]
        margin = self.pairs.margins[max(i, j)][min(i, j)] if i != j else 0.0
        return Uplift(uplift=uplift, uplift_low=uplift - margin, uplift_high=uplift + margin)
