"""The code, message and remedy of each reason that the gate's rules give."""

from collections.abc import Sequence
from dataclasses import replace

from offab.estimation.bias_bounds import REWARD_MODEL_BOUND
from offab.estimation.evidence import MetricEvidence
from offab.results import Reason
from offab.results.screening import ArmProgress
from offab.stats.constants import MIN_UNSEEN_SHARE

_MORE_DAYS_REMEDY = "More days of log would narrow the interval."
_MAX_STATED_PROBABILITY = 0.99  # so that a review never reads as 100% certain


def _format_value(uplift: float, evidence: MetricEvidence) -> str:
    """Format `uplift` relative to the baseline, unless that is 0."""
    magnitude = evidence.baseline_magnitude
    return f"{uplift / magnitude:+.1%}" if magnitude else f"{uplift:+.3g}"


def _format_uplift(evidence: MetricEvidence) -> str:
    """Format the best estimate and its interval."""
    best = evidence.estimate.best
    value, low, high = (_format_value(end, evidence) for end in (best.value, best.low, best.high))
    return f"{value} ({low} to {high})" if best.has_interval else value


def _format_uplift_and_margin(guardrail: MetricEvidence) -> str:
    return f"{_format_uplift(guardrail)}, against a margin of {guardrail.metric.margin * 100:g}%"


def explain_proven_gain(goal: MetricEvidence) -> Reason:
    message = f"It beats production on {goal.name}: {_format_uplift(goal)}."
    return Reason(code="beats_production", message=message)


def explain_proven_loss(goal: MetricEvidence) -> Reason:
    message = f"It is worse than production on {goal.name}: {_format_uplift(goal)}."
    return Reason(code="worse_than_production", message=message)


def explain_screening(goal: MetricEvidence, arm: ArmProgress) -> Reason:
    """Return the reason that the status of a contender's arm gives. It isn't `inconclusive`."""
    code, finding, remedy = {
        "proven": ("beats_production", "proved that it beats production", None),
        "worse": ("worse_than_production", "proved it worse than production", None),
        "broken": ("breaks_guardrail", "proved that it breaks a guardrail", None),
        "running": ("in_screening", "hasn't decided on it yet", f"Keep serving the arm {arm.arm}."),
        "changed": ("in_screening", "can't analyze it", "See the test's alerts."),
    }[arm.status]
    message = f"A screening test {finding}. Its uplift on {goal.name} is {_format_uplift(goal)}."
    return Reason(code=code, message=message, remedy=remedy)


def explain_broken_guardrails(guardrails: Sequence[MetricEvidence]) -> Reason:
    sentences = (
        f"It breaks the guardrail on {guardrail.name}: {_format_uplift_and_margin(guardrail)}."
        for guardrail in guardrails
    )
    return Reason(code="breaks_guardrail", message=" ".join(sentences))


def explain_unlikely_gain(goal: MetricEvidence) -> Reason:
    comparison = "is likely worse than" if goal.gain.high < 0 else "isn't shown to beat"
    message = f"It {comparison} production on {goal.name}: {_format_uplift(goal)}."
    if goal.gain.low > 0:
        message += " That isn't significant after the correction for the number of candidates."
    remedy = "Leave it out of the online tests, or improve it."
    if goal.estimate.proof and goal.gain.value > 0:
        remedy = _MORE_DAYS_REMEDY
    return Reason(code="not_proven", message=message, remedy=remedy)


def explain_less_exploration(goal: MetricEvidence, ranking_goal: MetricEvidence) -> Reason:
    exploration_uplift = goal.estimate.best.value - ranking_goal.estimate.best.value
    return Reason(
        code="explores_less",
        message=f"Its uplift on {goal.name} is {_format_uplift(goal)}, but production's own scores "
        f"would gain {_format_value(exploration_uplift, goal)} if they were served with as little "
        f"exploration. It isn't shown to beat that: {_format_uplift(ranking_goal)}.",
        remedy="For that gain, let production explore less; `offab explore` says what the log "
        "could then prove.",
    )


def explain_unproven_guardrails(guardrails: Sequence[MetricEvidence]) -> Reason:
    def format_sentence(guardrail: MetricEvidence) -> str:
        name = guardrail.name
        if guardrail.has_few_responses:
            return f"Too few rows have a response on {name} to show that its guardrail holds."
        return f"It may break the guardrail on {name}: {_format_uplift_and_margin(guardrail)}."

    message = " ".join(map(format_sentence, guardrails))
    return Reason(code="guardrail_unproven", message=message, remedy=_MORE_DAYS_REMEDY)


def explain_near_duplicate(pick: str) -> Reason:
    message = (
        f"Its estimated effect on each user is almost the same as that of {pick}, which is "
        "picked. Testing both would be one test twice."
    )
    remedy = f"Test {pick}. To test this one instead, remove {pick} from the batch and run again."
    return Reason(code="near_duplicate", message=message, remedy=remedy)


def explain_better_sibling(pick: str) -> Reason:
    message = f"It is significantly worse than {pick}, of the same grid, which is picked."
    return Reason(code="worse_than_sibling", message=message)


def explain_outside_top(goal: MetricEvidence, is_proven: bool) -> Reason:
    message = (
        f"It {'beats' if is_proven else 'may beat'} production, by {_format_uplift(goal)}, but "
        "other candidates fill the gate.top slots. Proven ones come first."
    )
    return Reason(code="outside_top", message=message, remedy="Raise gate.top to test more.")


def explain_review(goal: MetricEvidence, probability_better: float, assumption: Reason) -> Reason:
    """Return `assumption`, with the estimate put before its message."""
    summary = (
        f"Its estimated uplift on {goal.name} is {_format_uplift(goal)}, with a "
        f"{min(probability_better, _MAX_STATED_PROBABILITY):.0%} chance that it beats production."
    )
    return assumption.model_copy(update={"message": f"{summary} {assumption.message}"})


def explain_unproven_goal(goal: MetricEvidence) -> list[Reason]:
    """Name the reward model's error, sampling noise or both."""
    gain = goal.gain
    within_chance = Reason(
        code="within_chance",
        message="The log is too short to prove the gain, so it may be sampling noise.",
        remedy=f"Approve it if you have an online test to spare. {_MORE_DAYS_REMEDY}",
    )
    rests_on_model = Reason(
        code="rests_on_model",
        message="Production explores too little to prove the gain. "
        f"{goal.estimate.model_share or 0:.0%} of this candidate's recommendations are too "
        "rare in the log to check, and the estimate assumes that the reward model is about "
        "right on them.",
        remedy="Approve it if you trust the reward model, or let production explore more.",
    )
    model_bias = sum(bound.high for bound in gain.bounds if bound.name == REWARD_MODEL_BOUND)
    has_rare_items = (goal.estimate.model_share or 0) >= MIN_UNSEEN_SHARE
    if not (has_rare_items and model_bias and (gain.low > 0 or model_bias > gain.standard_error)):
        return [within_chance]
    is_noise = replace(gain, bounds=()).low < goal.threshold
    return [rests_on_model, within_chance] if is_noise else [rests_on_model]


def explain_unseen_items(evidence: MetricEvidence) -> Reason:
    """Requires `evidence.estimate.support`."""
    support = evidence.estimate.support
    assert support
    if evidence.estimate.estimator in ("is_lists", "exact"):
        return Reason(
            code="unseen_items",
            message=f"'{evidence.name}' describes a whole list, and the log doesn't determine it "
            f"for {support.unseen_share:.0%} of this candidate's lists. The estimate assumes that "
            "those do as well as the others.",
            remedy="Declare the candidate by its scores, and the metric as `distinct` or `share`, "
            "or as a response to each item.",
        )
    message = (
        f"{support.unseen_share:.1%} of its recommendations are items that production never shows."
    )
    if support.assumed_rate is not None:
        message += (
            f" The estimate assumes that they earn about {support.assumed_rate:.4g} on "
            f"{evidence.name}."
        )
    if support.known_rate is not None and support.break_even_rate is not None:
        message += (
            f" Its other items earn {support.known_rate:.4g}, and it ties with production if the "
            f"new ones earn {support.break_even_rate:.4g}."
        )
    remedy = "Decide whether that rate is likely, or let production show those items occasionally."
    return Reason(code="unseen_items", message=message, remedy=remedy)
