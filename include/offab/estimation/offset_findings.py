"""The result's records of the tests for repeated impressions and for the arms' assignment."""

import math

from offab.estimation.diagnostics.assessment import LogAssessment
from offab.estimation.inputs import EstimationInputs
from offab.results import ArmAssignment, ArmRatio, Reason, RepeatEffect, RepeatStatus
from offab.stats.intervals import UpliftEstimate

_REPEAT_MESSAGES: dict[RepeatStatus, str] = {
    "untested": "The log can't show whether a response changes when a user is shown an item again, "
    "so the estimates assume that it doesn't. The test needs an unsampled log with user ids and "
    "timestamps, in which a user's lists vary and some items recur.",
    "not_found": "The log shows no change in a response when a user is shown an item again, so the "
    "estimates assume none.",
    "confounded": "Whether production shows a user an item again seems to depend on their response "
    "to it, which hides what a repeat itself does. The gate corrects only for a decline that shows "
    "despite that.",
    "found": "Responses change when a user is shown an item again.",
}


def build_repeat_effect(inputs: EstimationInputs) -> RepeatEffect:
    """Return the test's outcome, with the goal's repeat curve, or else another response's."""
    status, curves = inputs.repeat_status, inputs.repeat_curves
    message = _REPEAT_MESSAGES[status]
    if not curves:
        return RepeatEffect(status=status, message=message)
    response = inputs.goal_response if inputs.goal_response in curves else next(iter(curves))
    assert response
    curve = curves[response]
    # Nearly every row has a count up to this one.
    max_count = max(int(curve.row_shares.cumsum().searchsorted(0.99)), 1)
    factors = curve.factors[: max_count + 1] / curve.factors[0]
    impressions = "impression" if max_count == 1 else "impressions"
    message += (
        f" After {max_count} earlier {impressions}, '{response}' is {factors[-1]:.0%} of its value "
        "on the first. The gate replays each policy over each user's requests, so its uplift is "
        "that of an A/B test as long as the window. The other estimators ignore repeats."
    )
    candidates = inputs.select_evaluated().values()
    if any(
        statistics.repeat_gradient is None
        for candidate in candidates
        for statistics in candidate.responses.values()
    ):
        message += (
            " A `logged` candidate, a signed response and a response to a whole list can't be "
            "replayed, so their intervals are wider instead."
        )
    return RepeatEffect(status=status, response=response, factors=factors.tolist(), message=message)


def build_arm_assignment(
    inputs: EstimationInputs, assessment: LogAssessment
) -> ArmAssignment | None:
    """Return the test's outcome; None if no importance weight could use the assignment."""
    if not (arms := assessment.arms):
        return None
    ratios = [
        _build_arm_ratio(inputs.arm_labels[arm], response, contrast)
        for response, by_arm in arms.contrasts.items()
        for arm, contrast in by_arm.items()
    ]
    if arms.is_rejected:
        message = (
            "Production's arms don't look assigned at random: the same items get different "
            "responses in different arms. So the comparison of arms proves nothing, and the "
            + ("estimates" if arms.is_corrected else "intervals")
            + " allow for the difference."
        )
        return ArmAssignment(status="not_random", ratios=ratios, message=message)
    if arms.is_confirmed:
        message = (
            "Production's arms look assigned at random: the responses to the same items don't "
            "differ significantly between them. So the assignment counts as randomness, which can "
            "prove a gain. The intervals are wider for an arm whose comparison is imprecise."
        )
        return ArmAssignment(status="random", ratios=ratios, message=message)
    message = (
        "Too few responses are to items that production's arms share, so the log can't test "
        "whether the arms were assigned at random. The intervals allow for their users differing."
    )
    return ArmAssignment(status="untested", message=message)


def list_offset_notices(repeats: RepeatEffect, arms: ArmAssignment | None) -> list[Reason]:
    """Return a notice for each effect that the log shows."""
    notices = []
    if repeats.status in ("found", "confounded"):
        notices.append(Reason(code="repeated_impressions", message=repeats.message))
    if arms and arms.status == "not_random":
        remedy = (
            "Assign users to arms by a hash of their id, and not by country, device or the like."
        )
        notices.append(Reason(code="arms_differ", message=arms.message, remedy=remedy))
    return notices


def _build_arm_ratio(arm: str, response: str, contrast: UpliftEstimate) -> ArmRatio:
    ratio, low, high = map(math.exp, (contrast.value, contrast.low, contrast.high))
    return ArmRatio(arm=arm, response=response, ratio=ratio, ratio_low=low, ratio_high=high)
