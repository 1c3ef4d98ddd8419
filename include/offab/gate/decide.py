"""Ranks a batch, fills the gate's slots, and builds each candidate's `Decision`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offab.config.evaluation import GateSettings
from offab.estimation.evidence import CandidateEvidence, MetricEvidence
from offab.gate import reasons
from offab.gate.comparison import are_near_duplicates, is_better_grid_variant
from offab.gate.rules import RankedCandidate, RuleOutcome, apply_rules
from offab.results import Bias, Decision, Reason
from offab.stats.multiplicity import apply_benjamini_hochberg, compute_posterior_means
from offab.stats.power import compute_additional_days

_MIN_REPORTED_BIAS = 0.0005  # a bound's width, relative to the baseline


def decide_batch(batch: Sequence[CandidateEvidence], settings: GateSettings) -> list[Decision]:
    """Return the decisions by descending expected gain, with the unreliable candidates last.

    The `settings.top` slots go first to the candidates that can be promoted, and then to reviews.
    """
    ranking = _rank_candidates(batch, settings.false_discovery_rate)
    ranks = {candidate.evidence.name: rank for rank, candidate in enumerate(ranking, start=1)}
    picks: list[CandidateEvidence] = []
    decisions: dict[int, Decision] = {}
    for candidate in sorted(ranking, key=lambda entry: apply_rules(entry).verdict != "promote"):
        compared = _compare_with_picks(candidate, picks, settings.top)
        outcome, rank = apply_rules(compared), ranks[candidate.evidence.name]
        if outcome.verdict in ("promote", "review"):
            picks.append(candidate.evidence)
        decisions[rank] = _build_decision(compared, outcome, rank)
    return [decisions[rank] for rank in sorted(decisions)]


def _rank_candidates(
    batch: Sequence[CandidateEvidence], false_discovery_rate: float
) -> list[RankedCandidate]:
    """Shrink the reliable candidates' gains, control their false discovery rate, and sort."""
    reliable = [evidence for evidence in batch if not evidence.failed_checks]
    required = [evidence.required_gains for evidence in reliable]
    assumed = [[gain.accept_unseen_items() for gain in gains] for gains in required]
    are_discoveries = [
        evidence.screening.status == "proven" if evidence.screening else is_discovery
        for evidence, is_discovery in zip(
            reliable, _find_discoveries(required, false_discovery_rate), strict=True
        )
    ]
    columns = (
        reliable,
        _shrink_gains([evidence.goal for evidence in reliable]),
        are_discoveries,
        _find_discoveries(assumed, false_discovery_rate),
        _shrink_gains([evidence.ranking_goal or evidence.goal for evidence in reliable]),
    )
    candidates = [RankedCandidate(*fields) for fields in zip(*columns, strict=True)]
    candidates += [
        RankedCandidate(evidence, evidence.goal.gain.value if evidence.has_estimate else 0)
        for evidence in batch
        if evidence.failed_checks
    ]
    return sorted(candidates, key=_get_sort_key)


def _shrink_gains(goals: Sequence[MetricEvidence]) -> list[float]:
    """Shrink for sampling noise alone. The batch shares most of its bias, which picks no winner."""
    gains = [goal.assumed_gain for goal in goals]
    values, errors = (
        [gain.value for gain in gains],
        [gain.standard_error if gain.has_interval else gain.total_error for gain in gains],
    )
    return list(map(float, compute_posterior_means(np.array(values), np.array(errors))))


def _find_discoveries(
    batch: Sequence[Sequence[MetricEvidence]], false_discovery_rate: float
) -> list[bool]:
    """Return whether all of each candidate's gains are proven, at this false discovery rate."""
    p_values = np.array([max(gain.discovery_p_value for gain in gains) for gains in batch])
    is_rejected = apply_benjamini_hochberg(p_values, false_discovery_rate).tolist()
    return [
        rejected and all(gain.is_proven_above for gain in gains)
        for gains, rejected in zip(batch, is_rejected, strict=True)
    ]


def _get_sort_key(candidate: RankedCandidate) -> tuple[bool, bool, float, str]:
    evidence = candidate.evidence
    is_unreliable = bool(evidence.failed_checks)
    return not evidence.has_estimate, is_unreliable, -candidate.expected_gain, evidence.name


def _compare_with_picks(
    candidate: RankedCandidate, picks: Sequence[CandidateEvidence], slot_count: int
) -> RankedCandidate:
    """Return `candidate` with the fields that depend on the candidates already picked."""
    evidence = candidate.evidence
    # A contender's proof cost traffic, so only the queue's capacity limits their number.
    if evidence.failed_checks or (evidence.screening and candidate.is_discovery):
        return candidate
    duplicates = (pick.name for pick in picks if are_near_duplicates(pick, evidence))
    better_siblings = (pick.name for pick in picks if is_better_grid_variant(pick, evidence))
    return replace(
        candidate,
        duplicate_of=next(duplicates, None),
        better_sibling=next(better_siblings, None),
        has_slot=len(picks) < slot_count,
    )


def _build_decision(candidate: RankedCandidate, outcome: RuleOutcome, rank: int) -> Decision:
    evidence, verdict = candidate.evidence, outcome.verdict
    assumptions = candidate.list_assumptions() if verdict == "review" else []
    reasons_by_code: dict[str, Reason] = {}
    for reason in (outcome.reason, *evidence.failed_checks, *assumptions, *_list_notes(evidence)):
        reasons_by_code.setdefault(reason.code, reason)
    decision = Decision(
        candidate=evidence.name,
        version=evidence.version,
        verdict=verdict,
        reasons=list(reasons_by_code.values()),
        assumptions=[assumption.code for assumption in assumptions],
        assumption_messages={assumption.code: assumption.message for assumption in assumptions},
        duplicate_of=candidate.duplicate_of if outcome.reason.code == "near_duplicate" else None,
        **(dict(evidence.variant) if evidence.variant else {}),
    )
    if not evidence.has_estimate:
        return decision
    goal, is_reliable = evidence.goal, not evidence.failed_checks
    estimates = {
        **dict(goal.estimate.best.as_uplift()),
        "estimator": goal.estimate.estimator,
        "rank": rank,
        "expected_uplift": goal.metric.sign * candidate.expected_gain if is_reliable else None,
        "chance_better": candidate.probability_better if is_reliable else None,
        "p_value": goal.p_value if goal.proven_gain else None,
        "proof": goal.estimate.proof.as_uplift()
        if goal.estimate.proof and goal.proven_gain
        else None,
        "biases": [
            Bias(name=bound.name, low=bound.low, high=bound.high)
            for bound in goal.estimate.best.bounds
            if bound.high - bound.low > _MIN_REPORTED_BIAS * goal.baseline_magnitude
        ],
        "uncalibrated": evidence.uncalibrated if is_reliable else None,
        "guardrails": [guardrail.as_guardrail() for guardrail in evidence.guardrails],
        "support": goal.estimate.support,
        "more_days": _estimate_more_days(candidate, outcome.reason) if verdict == "hold" else None,
    }
    if ranking_goal := evidence.ranking_goal:
        ranking_uplift = ranking_goal.estimate.best
        estimates["ranking_uplift"] = ranking_uplift.as_uplift()
        estimates["exploration_uplift"] = goal.estimate.best.value - ranking_uplift.value
    return decision.model_copy(update=estimates)


def _list_notes(evidence: CandidateEvidence) -> list[Reason]:
    if evidence.has_estimate and evidence.goal.estimate.support:
        return [reasons.explain_unseen_items(evidence.goal), *evidence.notes]
    return evidence.notes


def _estimate_more_days(candidate: RankedCandidate, reason: Reason) -> int | None:
    """Return the further days of log that would resolve a hold; None if more data wouldn't."""
    if reason.code == "not_proven":
        unresolved = [(candidate.goal, candidate.expected_gain)]
    elif reason.code == "guardrail_unproven":
        guardrails = candidate.evidence.guardrails
        unresolved = [
            (entry, entry.gain.value) for entry in guardrails if not entry.is_proven_above
        ]
    else:
        return None
    day_count, additional_days = candidate.evidence.day_count, []
    for metric, gain in unresolved:
        proof = metric.proven_gain
        if not (proof and day_count):
            return None
        # More data doesn't shrink the worst-case bounds on the side that faces the threshold.
        oriented = proof.scale(1 if gain > metric.threshold else -1)
        effect = abs(gain - metric.threshold) - (oriented.value - oriented.worst_case)
        days = compute_additional_days(max(effect, 0), proof.standard_error, day_count)
        if days is None:
            return None
        additional_days.append(days)
    return max(additional_days, default=None)
