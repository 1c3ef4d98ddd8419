"""Plain-text messages about one candidate, for the report and `offab explain`."""

from collections.abc import Iterator

from offab.report import terms
from offab.report.candidates import CandidateResult
from offab.report.messages import (
    find_placement,
    format_test_plan,
    get_first_line,
    get_reference_name,
    get_uplift_scale,
)
from offab.report.numbers import (
    format_count,
    format_number,
    format_percent,
    format_probability,
    is_finite,
)
from offab.results import (
    Decision,
    Diagnostics,
    Guardrail,
    Reason,
    RetrievalEffect,
    RunResult,
    Support,
)

_MIN_EXPLORATION_RATIO = 0.05  # of the uplift; a smaller effect of exploration is omitted
_MIN_BIAS_WIDTH_RATIO = 0.01  # of the confidence interval's width; narrower bounds are omitted


def get_reasons(decision: Decision) -> list[Reason]:
    """Return `decision.reasons`, with a default remedy for a rejection that has none."""
    if decision.verdict != "reject" or not decision.reasons or decision.reasons[0].remedy:
        return decision.reasons
    first, *others = decision.reasons
    remedy = terms.DEFAULT_REJECTION_REMEDIES.get(
        first.code, terms.DEFAULT_REJECTION_REMEDIES["worse_than_production"]
    )
    return [first.model_copy(update={"remedy": remedy}), *others]


def list_assumptions(decision: Decision) -> list[str]:
    """Return the assumptions that a reviewer must accept; empty unless the verdict is review."""
    if decision.verdict != "review":
        return []
    assumed_reasons = [reason for reason in decision.reasons if reason.code in decision.assumptions]
    return [
        get_first_line(decision.assumption_messages.get(reason.code, reason.message))
        for reason in assumed_reasons or decision.reasons[:1]
    ]


def list_common_assumptions(result: RunResult) -> list[str]:
    """Return the assumptions that all reviews share; empty with fewer than two reviews."""
    by_review = [
        list_assumptions(decision) for decision in result.decisions if decision.verdict == "review"
    ]
    if len(by_review) < 2:
        return []
    first, *others = by_review
    return [assumption for assumption in first if all(assumption in other for other in others)]


def get_probability_better(decision: Decision) -> float | None:
    """Return the probability that it beats the baseline; None if the estimate is unreliable."""
    return None if decision.verdict == "unreliable" else decision.chance_better


def format_next_step(result: RunResult, decision: Decision) -> str:
    """Return the candidate's queue state, and the size of its online test if that is pending."""
    placement = find_placement(result, decision)
    sentences = [placement.message] if placement else []
    if decision.online_test and (placement is None or placement.state in ("queued", "review")):
        sentences.append(format_test_plan(decision.online_test, get_uplift_scale(result)))
    return " ".join(sentences)


def list_evidence(result: RunResult, candidate: CandidateResult) -> list[tuple[str, str]]:
    """Return (label, text) pairs of the candidate's evidence, omitting unknown values."""
    decision = candidate.decision
    evidence = [
        *_iter_goal_evidence(result, decision),
        *_iter_other_metric_evidence(result, candidate),
    ]
    if candidate.retrieval:
        evidence.append(("Retrieval", _format_retrieval(result, candidate.retrieval)))
    if decision.support and decision.support.unseen_share > 0:
        evidence.append(("Unseen items", _format_support(result, decision.support)))
    if placement := find_placement(result, decision):
        evidence.append(("Queue", placement.message))
    if decision.online_test:
        evidence.append(
            ("Online test", format_test_plan(decision.online_test, get_uplift_scale(result)))
        )
    if decision.more_days is not None:
        days = format_count(decision.more_days, "more day")
        evidence.append(("To decide", f"About {days} of log would settle it."))
    if candidate.diagnostics:
        label = "Offline weights" if decision.estimator == "screening" else "Weights"
        evidence.append((label, _format_weights(candidate.diagnostics)))
    return [*evidence, ("Version", decision.version)]


def _format_retrieval(result: RunResult, effect: RetrievalEffect) -> str:
    novelty = (
        "outside production's pool" if effect.is_pool_known else "that production never showed"
    )
    text = f"{effect.new_share:.0%} of its positions hold items {novelty}."
    if effect.new_item_uplift is None:
        return text
    scale = get_uplift_scale(result)
    return (
        f"{text} Of its offline uplift, {scale.format_uplift(effect.new_item_uplift)} comes from "
        f"those, and {scale.format_uplift(effect.reordering_uplift)} from reordering or dropping "
        "production's items."
    )


def _iter_goal_evidence(result: RunResult, decision: Decision) -> Iterator[tuple[str, str]]:
    scale = get_uplift_scale(result)
    if is_finite(decision.uplift):
        yield f"Uplift in {result.goal}", scale.format_estimate(decision)
        if decision.estimator:
            yield "Estimator", terms.describe_estimator(decision.estimator)
    width = (decision.uplift_high or 0) - (decision.uplift_low or 0)
    if biases := [
        bias for bias in decision.biases if bias.high - bias.low > _MIN_BIAS_WIDTH_RATIO * width
    ]:
        bias_ranges = (
            f"{terms.describe_bias(bias.name)}: "
            f"{scale.format_uplift(bias.low)} to {scale.format_uplift(bias.high)}."
            for bias in biases
        )
        yield "Possible bias", f"The interval includes what each may add. {' '.join(bias_ranges)}"
    if decision.verdict != "unreliable" and is_finite(decision.uplift_low):
        if is_finite(decision.expected_uplift):
            condition = ", if its assumptions hold" if decision.verdict == "review" else ""
            expected = scale.format_uplift(decision.expected_uplift)
            yield (
                "Expected uplift",
                f"{expected} after allowing for luck across the batch{condition}",
            )
        if is_finite(decision.chance_better):
            event = f"that it truly beats {get_reference_name(result)}"
            yield "Chance better", f"{format_probability(decision.chance_better)} {event}"
        yield from _iter_exploration_evidence(result, decision)
        yield from _iter_proof_evidence(result, decision)
    if decision.rank is not None:
        ranked_count = sum(other.rank is not None for other in result.decisions)
        yield "Rank", f"{decision.rank:,} of {ranked_count:,}"


def _iter_exploration_evidence(result: RunResult, decision: Decision) -> Iterator[tuple[str, str]]:
    exploration_uplift, scale = decision.exploration_uplift, get_uplift_scale(result)
    if not (decision.ranking_uplift and is_finite(exploration_uplift)):
        return
    if abs(exploration_uplift) > _MIN_EXPLORATION_RATIO * abs(decision.uplift or 0):
        yield (
            "Exploration",
            "Production's own scores, served as this candidate is, would have an uplift of "
            f"{scale.format_uplift(exploration_uplift)}. Against those, its uplift is "
            f"{scale.format_estimate(decision.ranking_uplift)}.",
        )


def _iter_proof_evidence(result: RunResult, decision: Decision) -> Iterator[tuple[str, str]]:
    """Label the figures that take the worst case, which the other figures don't."""
    proof, scale = decision.proof, get_uplift_scale(result)
    method, qualifier = (
        "Without relying on the reward model where the log can't check it",
        "takes the worst case",
    )
    if decision.estimator == "screening":
        method, qualifier = (
            "From the screening test alone, and allowing for its daily analyses",
            "allows for daily analyses",
        )
    if proof and is_finite(proof.uplift_low) and is_finite(proof.uplift_high):
        low, high = map(scale.format_uplift, (proof.uplift_low, proof.uplift_high))
        yield "Proof", f"{method}, the interval is {low} to {high}."
    # A p-value of 1 says only that the worst case is no gain, which that interval shows.
    if is_finite(decision.p_value) and decision.p_value < 1:
        p_value = "below 0.0001" if decision.p_value < 1e-4 else format_number(decision.p_value)
        yield "p-value", f"{p_value} for the proof, which {qualifier}"


def _iter_other_metric_evidence(
    result: RunResult, candidate: CandidateResult
) -> Iterator[tuple[str, str]]:
    decision = candidate.decision
    for guardrail in decision.guardrails:
        yield f"Guardrail {guardrail.metric}", _format_guardrail(result, guardrail)
    reported_metrics = {result.goal, *(guardrail.metric for guardrail in decision.guardrails)}
    estimates = {
        (estimate.metric, estimate.estimator): estimate for estimate in candidate.estimates
    }
    for metric in dict.fromkeys(
        metric for metric, _ in estimates if metric not in reported_metrics
    ):
        preferred_keys = ((metric, name) for name in (decision.estimator, *terms.GATE_ESTIMATORS))
        available = (estimates[key] for key in preferred_keys if key in estimates)
        if estimate := next((item for item in available if is_finite(item.uplift)), None):
            yield f"Uplift in {metric}", get_uplift_scale(result, metric).format_estimate(estimate)


def _format_guardrail(result: RunResult, guardrail: Guardrail) -> str:
    scale = get_uplift_scale(result, guardrail.metric)
    limit = scale.format_uplift(guardrail.limit)
    return f"{guardrail.status}: {scale.format_estimate(guardrail)}, against a limit of {limit}"


def _format_support(result: RunResult, support: Support) -> str:
    scale, share = get_uplift_scale(result), format_percent(support.unseen_share)
    text = f"{share} of its recommendations are items that production never or hardly ever shows."
    if is_finite(support.break_even_rate):
        text += f" It ties production if {result.goal} on those items is "
        text += f"{format_number(support.break_even_rate)} per item shown."
    if is_finite(support.known_rate):
        text += f" Its other items get {format_number(support.known_rate)}."
    if is_finite(support.assumed_rate):
        text += f" The uplift and its interval assume about {format_number(support.assumed_rate)}"
        text += " for the unseen ones."
    if is_finite(support.uplift_if_worst):
        text += " Without that assumption, and apart from noise, the uplift could be "
        text += f"{scale.format_uplift(support.uplift_if_worst)} at worst."
    return text


def _format_weights(diagnostics: Diagnostics) -> str:
    text = (
        f"Once weighted, its {format_count(diagnostics.rows, 'row')} have an effective sample "
        f"size of {format_number(diagnostics.effective_sample_size)}. The mean importance weight "
        f"is {format_number(diagnostics.mean_weight)}, and the largest is "
        f"{format_number(diagnostics.max_weight)}."
    )
    if is_finite(diagnostics.cap):
        text += f" The gate chose a cap of {format_number(diagnostics.cap)} for them."
    if diagnostics.model_share:
        model_share = format_percent(diagnostics.model_share)
        text += (
            f" The cap leaves {model_share} of its recommendations to the reward model, besides any"
        )
        text += " unseen items."
    return text
