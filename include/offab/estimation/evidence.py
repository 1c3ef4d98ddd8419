"""`CandidateEvidence`: what the log shows about one candidate. It is the gate's only input."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from offab.config.grid import Variant
from offab.config.metrics import Metric
from offab.estimation.bias_bounds import (
    INTERACTION_BOUND,
    PROBABILITY_TOLERANCE,
    UNSEEN_ITEMS_BOUND,
)
from offab.estimation.metric import MetricEstimate
from offab.results import Guardrail, Reason, UncalibratedEstimate
from offab.results.screening import ArmProgress
from offab.stats.intervals import UpliftEstimate

_ROUNDING_MARGIN = 10 * PROBABILITY_TOLERANCE  # relative to the baseline


@dataclass(frozen=True)
class MetricEvidence:
    """A candidate's evidence on one metric. A gain is an uplift signed so that more is better."""

    name: str
    metric: Metric
    estimate: MetricEstimate
    has_few_responses: bool = False  # too few for a valid interval

    @property
    def gain(self) -> UpliftEstimate:
        """The best estimate."""
        return self.estimate.best.scale(self.metric.sign)

    @property
    def assumed_gain(self) -> UpliftEstimate:
        """The best estimate, assuming that unseen items do as estimated."""
        return self.gain.without_bound(UNSEEN_ITEMS_BOUND)

    def accept_unseen_items(self) -> MetricEvidence:
        """Return the evidence that remains once the assumption `unseen_items` is accepted."""
        estimate = self.estimate
        if not estimate.support:
            return self
        best = estimate.best.without_bound(UNSEEN_ITEMS_BOUND)
        proof = estimate.proof and estimate.proof.without_bound(UNSEEN_ITEMS_BOUND)
        return replace(self, estimate=replace(estimate, best=best, proof=proof, support=None))

    @property
    def proven_gain(self) -> UpliftEstimate | None:
        """The proof; None if the log has no randomness or too few responses."""
        proof = self.estimate.proof
        return proof.scale(self.metric.sign) if proof and not self.has_few_responses else None

    @property
    def baseline_magnitude(self) -> float:
        return abs(self.estimate.baseline)

    @property
    def threshold(self) -> float:
        """The smallest passing gain: minus a guardrail's margin, otherwise rounding error."""
        if self.metric.role == "guardrail":
            return -(self.metric.margin + _ROUNDING_MARGIN) * self.baseline_magnitude
        return _ROUNDING_MARGIN * self.baseline_magnitude

    @property
    def p_value(self) -> float:
        """For a gain above `threshold`: the larger of the best estimate's and the proof's."""
        return self._compute_p_value(self.gain)

    @property
    def discovery_p_value(self) -> float:
        """`p_value` for the control of false discoveries, without the bound on interactions.

        That bound doesn't grow with the number of candidates, so only the interval must clear it.
        """
        return self._compute_p_value(self.gain.without_bound(INTERACTION_BOUND))

    def _compute_p_value(self, gain: UpliftEstimate) -> float:
        if not (proof := self.proven_gain):
            return 1.0
        return max(proof.compute_p_value(self.threshold), gain.compute_p_value(self.threshold))

    @property
    def is_proven_above(self) -> bool:
        proof = self.proven_gain
        return bool(proof and min(proof.low, self.gain.low) >= self.threshold)

    @property
    def is_proven_below(self) -> bool:
        proof = self.proven_gain
        return bool(proof and max(proof.high, self.gain.high) < -abs(self.threshold))

    def as_guardrail(self) -> Guardrail:
        status = "kept" if self.is_proven_above else "unproven"
        return Guardrail(
            **dict(self.estimate.best.as_uplift()),
            metric=self.name,
            limit=-self.metric.sign * self.metric.margin * self.baseline_magnitude,
            status="broken" if self.is_proven_below else status,
        )


@dataclass(frozen=True)
class CandidateEvidence:
    """A candidate's estimates, failed checks and assumptions."""

    name: str
    version: str
    metrics: dict[str, MetricEvidence] = field(default_factory=dict)
    failed_checks: list[Reason] = field(default_factory=list)  # any one makes it unreliable
    # Any one of these assumptions prevents its promotion. The log's apply to the whole batch.
    log_assumptions: list[Reason] = field(default_factory=list)
    assumptions: list[Reason] = field(default_factory=list)
    notes: list[Reason] = field(default_factory=list)  # these don't affect the verdict
    variant: Variant | None = None
    day_count: float | None = None  # of the log that it was evaluated on
    # The covariance of its per-user gains on the goal with those of each candidate that has an
    # estimate, itself included. The batch shares an arbitrary scale.
    gain_covariances: Mapping[str, float] = field(default_factory=dict)
    # Under a softmax production: the goal, against production's scores served as the candidate is.
    ranking_goal: MetricEvidence | None = None
    uncalibrated: UncalibratedEstimate | None = None  # the goal, before online results moved it
    screening: ArmProgress | None = None  # its arm, if it is a screening test's contender

    @property
    def has_estimate(self) -> bool:
        return any(evidence.metric.role == "goal" for evidence in self.metrics.values())

    @property
    def goal(self) -> MetricEvidence:
        """Requires `has_estimate`."""
        return next(
            evidence for evidence in self.metrics.values() if evidence.metric.role == "goal"
        )

    @property
    def required_gains(self) -> list[MetricEvidence]:
        """The goal, followed by `ranking_goal` if part of the gain comes from exploring less."""
        goal, ranking_goal = self.goal, self.ranking_goal
        if ranking_goal and goal.gain.value - ranking_goal.gain.value > goal.threshold:
            return [goal, ranking_goal]
        return [goal]

    @property
    def guardrails(self) -> list[MetricEvidence]:
        return [
            evidence for evidence in self.metrics.values() if evidence.metric.role == "guardrail"
        ]
