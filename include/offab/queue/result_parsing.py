"""Parsing and validation of an online result that a person or a platform submits."""

import math

from offab.config.base import validate_settings
from offab.errors import InputError
from offab.queue.errors import ImplausibleResult
from offab.queue.messages import get_offline_scale
from offab.queue.records import Evidence, OnlineResult

UpliftInput = float | str  # absolute, as 0.0013; or relative to the baseline's value, as "2.5%"
# Online tests of recommenders change a goal by a few percent. More than this is usually a typo.
MAX_PLAUSIBLE_RELATIVE_CHANGE = 0.5
_FIELD_BY_PARAMETER = {"uplift": "uplift", "low": "uplift_low", "high": "uplift_high"}


def parse_online_result(
    uplift: UpliftInput,
    low: UpliftInput,
    high: UpliftInput,
    offline: Evidence,
    *,
    is_confirmed: bool = False,
) -> OnlineResult:
    """Return the result as absolute uplifts.

    Raises:
        ImplausibleResult: The result is very large, and `is_confirmed` is false.
        InputError: The result is malformed or impossible.
    """
    texts = {"uplift": str(uplift).strip(), "low": str(low).strip(), "high": str(high).strip()}
    has_percent_sign = [text.endswith("%") for text in texts.values()]
    is_relative = all(has_percent_sign)
    if any(has_percent_sign) and not is_relative:
        values = ", ".join(f"{name}={text[:40]!r}" for name, text in texts.items())
        raise InputError(f"Give all three values as percentages, or none of them: {values}.")
    fields = {_FIELD_BY_PARAMETER[name]: _parse_number(name, text) for name, text in texts.items()}
    result = validate_settings(OnlineResult, fields, "The online result")
    baseline = offline.baseline_value or 0
    if offline.is_relative and not is_relative:
        raise InputError(
            f"The control's {offline.goal} is unknown, so give percentages such as 2.5%."
        )
    if is_relative:
        if not baseline:
            raise InputError(
                f"The baseline's {offline.goal} is 0 or unknown, so give an absolute uplift."
            )
        result = OnlineResult(**{name: percent / 100 * abs(baseline) for name, percent in result})
    if not baseline:
        return result
    estimate = get_offline_scale(offline).format_estimate(result)
    explanation = (
        f"It changes {offline.goal} by {estimate}."
        if offline.is_relative
        else f"An uplift of {texts['uplift']} would take {offline.goal} from {baseline:.4g} to "
        f"{baseline + result.uplift:.4g}, which is {estimate}."
    )
    if not is_relative:
        explanation += (
            " A number without a percent sign is the test's value minus the control's. "
            "For a relative change, write percentages such as 2.5%."
        )
    if not _is_possible(result, offline):
        raise InputError(f"That result is impossible. {explanation}")
    if not (is_confirmed or _is_plausible(result, offline)):
        raise ImplausibleResult(f"That result is implausibly large. {explanation}")
    return result


def _parse_number(parameter: str, text: str) -> float:
    try:
        value = float(text.removesuffix("%").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        hint = " Use a point for decimals, and no comma." if "," in text else ""
        raise InputError(f"{parameter}={text[:40]!r} isn't a number such as 4.1% or 0.0013.{hint}")
    return value


def _is_possible(result: OnlineResult, offline: Evidence) -> bool:
    """False if the result makes a positive goal negative, or a proportion greater than 1."""
    baseline, goal = offline.baseline_value or 0, offline.metrics.get(offline.goal, {})
    is_proportion = bool(goal.get("any")) or (
        goal.get("kind") == "binary" and goal.get("per", "item") == "item"
    )
    value = baseline + result.uplift
    return not ((baseline > 0 > value) or (is_proportion and value > 1 and not offline.is_relative))


def _is_plausible(result: OnlineResult, offline: Evidence) -> bool:
    """A large change is plausible if the offline interval has about the same magnitude."""
    offline_magnitude = max(abs(offline.uplift_low or 0), abs(offline.uplift_high or 0))
    limit = max(
        MAX_PLAUSIBLE_RELATIVE_CHANGE * abs(offline.baseline_value or 0), 1.5 * offline_magnitude
    )
    return abs(result.uplift) <= limit and result.uplift_high - result.uplift_low <= 4 * limit
