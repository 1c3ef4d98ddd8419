"""The gate's rules, in the order of docs/gate.md. The first that applies gives the verdict."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from offab.estimation.evidence import CandidateEvidence, MetricEvidence
from offab.gate import reasons
from offab.results import Reason, Verdict
from offab.stats.constants import MAX_GUARDRAIL_RISK, MIN_PROBABILITY_BETTER, MIN_RELATIVE_GAIN
from offab.stats.intervals import UpliftEstimate


@dataclass(frozen=True)
class RankedCandidate:
    """A candidate's evidence, with the values that depend on the rest of its batch."""

    evidence: CandidateEvidence
    expected_gain: float = 0  # the empirical Bayes posterior mean
    is_discovery: bool = False  # proven better, with the false discovery rate controlled
    is_assumed_discovery: bool = False  # the same, once `unseen_items` is accepted
    expected_ranking_gain: float = 0  # the posterior mean for `evidence.ranking_goal`
    duplicate_of: str | None = None  # a pick that it nearly equals
    better_sibling: str | None = None  # a pick from its grid that is significantly better
    has_slot: bool = True

    @property
    def goal(self) -> MetricEvidence:
        return self.evidence.goal

    @property
    def probability_better(self) -> float:
        """The result field `chance_better`."""
        return _compute_probability_above(self.goal.gain, self.expected_gain, self.goal.threshold)

    @property
    def is_likely_better(self) -> bool:
        return _is_likely_gain(self.goal, self.expected_gain)

    @property
    def is_ranking_likely_better(self) -> bool:
        """Whether it likely gains more than production would by exploring as little."""
        _, *ranking_goals = self.evidence.required_gains
        return all(_is_likely_gain(goal, self.expected_ranking_gain) for goal in ranking_goals)

    def list_assumptions(self) -> list[Reason]:
        """Return every assumption that prevents its promotion, one for each code.

        Accepting one never stands for another, so each is decided with the earlier ones accepted.
        """
        evidence, goal = self.evidence, self.goal
        guardrails = [metric for metric in evidence.guardrails if not metric.is_proven_above]
        unproven = guardrails if self.is_discovery else [goal, *guardrails]
        # The unseen items are the same for every metric, so the first metric's reason is enough.
        with_unseen_items = [metric for metric in unproven if metric.estimate.support]
        from_metrics = list(map(reasons.explain_unseen_items, with_unseen_items[:1]))
        # A metric has no proof if the logging policy has no randomness, which has its own reason.
        is_goal_proven = self.is_discovery or (goal.estimate.support and self.is_assumed_discovery)
        if goal.estimate.proof and not is_goal_proven:
            gains = (metric.accept_unseen_items() for metric in evidence.required_gains)
            from_metrics += reasons.explain_unproven_goal(max(gains, key=lambda gain: gain.p_value))
        if guardrails := [
            metric
            for metric in guardrails
            if metric.estimate.proof and not metric.accept_unseen_items().is_proven_above
        ]:
            from_metrics.append(reasons.explain_unproven_guardrails(guardrails))
        return [*evidence.log_assumptions, *from_metrics, *evidence.assumptions]


def _compute_probability_above(
    gain: UpliftEstimate, expected_gain: float, threshold: float
) -> float:
    """The posterior variance is the estimate's, shrunk by the same factor as its mean."""
    shrinkage = expected_gain / gain.value if gain.value else 1.0
    posterior = replace(gain.scale(math.sqrt(shrinkage)), value=expected_gain)
    return posterior.compute_probability_above(threshold)


def _is_likely_gain(goal: MetricEvidence, expected_gain: float) -> bool:
    probability = _compute_probability_above(goal.assumed_gain, expected_gain, goal.threshold)
    return (
        expected_gain >= MIN_RELATIVE_GAIN * goal.baseline_magnitude
        and probability >= MIN_PROBABILITY_BETTER
    )


class RuleOutcome(NamedTuple):
    verdict: Verdict
    reason: Reason


def _check_reliability(candidate: RankedCandidate) -> RuleOutcome | None:
    failed_checks = candidate.evidence.failed_checks
    return RuleOutcome("unreliable", failed_checks[0]) if failed_checks else None


def _await_screening(candidate: RankedCandidate) -> RuleOutcome | None:
    """A contender waits for its screening test, and keeps a rejection that the test made."""
    arm = candidate.evidence.screening
    if arm is None or arm.status in ("proven", "inconclusive"):
        return None
    reason = reasons.explain_screening(candidate.goal, arm)
    return RuleOutcome("reject" if arm.status in ("worse", "broken") else "hold", reason)


def _reject_if_worse(candidate: RankedCandidate) -> RuleOutcome | None:
    if candidate.goal.is_proven_below:
        return RuleOutcome("reject", reasons.explain_proven_loss(candidate.goal))
    return None


def _reject_if_guardrail_broken(candidate: RankedCandidate) -> RuleOutcome | None:
    broken = [metric for metric in candidate.evidence.guardrails if metric.is_proven_below]
    return RuleOutcome("reject", reasons.explain_broken_guardrails(broken)) if broken else None


def _hold_if_gain_unlikely(candidate: RankedCandidate) -> RuleOutcome | None:
    if candidate.is_discovery or candidate.is_likely_better:
        return None
    return RuleOutcome("hold", reasons.explain_unlikely_gain(candidate.goal))


def _hold_if_only_exploring_less(candidate: RankedCandidate) -> RuleOutcome | None:
    if candidate.is_discovery or candidate.is_ranking_likely_better:
        return None
    return RuleOutcome("hold", reasons.explain_less_exploration(*candidate.evidence.required_gains))


def _hold_if_guardrail_at_risk(candidate: RankedCandidate) -> RuleOutcome | None:
    def is_at_risk(guardrail: MetricEvidence) -> bool:
        risk = 1 - guardrail.assumed_gain.compute_probability_above(guardrail.threshold)
        return guardrail.has_few_responses or risk > MAX_GUARDRAIL_RISK

    at_risk = list(filter(is_at_risk, candidate.evidence.guardrails))
    return RuleOutcome("hold", reasons.explain_unproven_guardrails(at_risk)) if at_risk else None


def _hold_if_near_duplicate(candidate: RankedCandidate) -> RuleOutcome | None:
    if candidate.duplicate_of is None:
        return None
    return RuleOutcome("hold", reasons.explain_near_duplicate(candidate.duplicate_of))


def _hold_if_worse_than_sibling(candidate: RankedCandidate) -> RuleOutcome | None:
    if candidate.better_sibling is None:
        return None
    return RuleOutcome("hold", reasons.explain_better_sibling(candidate.better_sibling))


def _hold_if_outside_top(candidate: RankedCandidate) -> RuleOutcome | None:
    if candidate.has_slot:
        return None
    is_proven = not candidate.list_assumptions()
    return RuleOutcome("hold", reasons.explain_outside_top(candidate.goal, is_proven))


def _review_if_assumed(candidate: RankedCandidate) -> RuleOutcome | None:
    if not (assumptions := candidate.list_assumptions()):
        return None
    reason = reasons.explain_review(candidate.goal, candidate.probability_better, assumptions[0])
    return RuleOutcome("review", reason)


def _promote(candidate: RankedCandidate) -> RuleOutcome:
    if arm := candidate.evidence.screening:
        return RuleOutcome("promote", reasons.explain_screening(candidate.goal, arm))
    return RuleOutcome("promote", reasons.explain_proven_gain(candidate.goal))


RULES: tuple[Callable[[RankedCandidate], RuleOutcome | None], ...] = (
    _check_reliability,
    _await_screening,
    _reject_if_worse,
    _reject_if_guardrail_broken,
    _hold_if_gain_unlikely,
    _hold_if_only_exploring_less,
    _hold_if_guardrail_at_risk,
    _hold_if_near_duplicate,
    _hold_if_worse_than_sibling,
    _hold_if_outside_top,
    _review_if_assumed,
    _promote,
)


def apply_rules(candidate: RankedCandidate) -> RuleOutcome:
    """Return the outcome of the first rule that applies."""
    return next(outcome for rule in RULES if (outcome := rule(candidate)))
