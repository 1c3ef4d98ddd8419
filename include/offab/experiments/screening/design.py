"""Choosing a screening test's contenders from a run's result, and pricing the test."""

import datetime as dt
import math
from collections.abc import Collection, Sequence
from statistics import NormalDist

from offab.config.project import ProjectSettings
from offab.errors import InputError
from offab.experiments.screening.error_rates import INTERVAL_ALPHA, PLANNED_DAY_SHARE
from offab.results import Decision, RunResult
from offab.results.screening import BUCKET_COUNT, ScreeningArm, ScreeningPrice, ScreeningTest

DEFAULT_TRAFFIC, MAX_TRAFFIC = 0.05, 0.5
DEFAULT_UPLIFT = 0.05
DEFAULT_CONTENDERS, MAX_CONTENDERS = 20, 50
_POWER = 0.8
_GRACE_DAYS = 7  # beyond the longest plan, for days that are lost or underpowered
# A test can't repair these failed checks. It does repair a lack of overlap or of responses.
_DISQUALIFYING_CODES = ("invalid_input", "production_mismatch", "leaks_responses")


def list_undecided(decisions: Sequence[Decision]) -> list[Decision]:
    """Return the decisions that prove neither a gain nor a loss, best first."""
    return [
        decision
        for decision in decisions
        if decision.verdict not in ("promote", "reject")
        and not any(reason.code in _DISQUALIFYING_CODES for reason in decision.reasons)
    ]


def select_contenders(
    result: RunResult, top: int | None, excluded: Collection[tuple[str, str]] = ()
) -> list[Decision]:
    """Return the best `top` undecided candidates whose (name, version) isn't in `excluded`.

    Without `top`, those whose whole interval is a loss are left out too.
    """
    if top is not None and not 1 <= top <= MAX_CONTENDERS:
        raise InputError(f"top={top} must be from 1 to {MAX_CONTENDERS}.")
    contenders = [
        decision
        for decision in list_undecided(result.decisions)
        if (decision.candidate, decision.version) not in excluded
        and (top or max(_get_gain_interval(result, decision), default=1) > 0)
    ]
    if not contenders:
        raise InputError(
            f"The run of batch '{result.batch}' for {result.date} leaves nothing to screen: each "
            "candidate is proven, likely worse, invalid, withdrawn or already tested online."
        )
    return contenders[: top or DEFAULT_CONTENDERS]


def _get_gain_interval(result: RunResult, decision: Decision) -> list[float]:
    """Return the ends of its interval, signed so that more is better; empty if it has none."""
    sign = 1 if result.directions[result.goal] == "up" else -1
    return [sign * end for end in (decision.uplift_low, decision.uplift_high) if end is not None]


def price_screening_test(
    result: RunResult,
    settings: ProjectSettings,
    *,
    traffic: float = DEFAULT_TRAFFIC,
    top: int | None = None,
    uplift: float = DEFAULT_UPLIFT,
    excluded: Collection[tuple[str, str]] = (),
) -> ScreeningPrice:
    """Return the contenders, days and cost of a test that can prove a relative gain of `uplift`.

    Raises:
        InputError: An argument is out of range, or the result allows no test.
    """
    if not MAX_CONTENDERS / BUCKET_COUNT <= traffic <= MAX_TRAFFIC:
        raise InputError(
            f"traffic={traffic:g} must be a share of the users from "
            f"{MAX_CONTENDERS / BUCKET_COUNT:.5f} to {MAX_TRAFFIC}, such as {DEFAULT_TRAFFIC}."
        )
    if not 0 < uplift <= 1:
        raise InputError(f"uplift={uplift:g} must be above 0 and at most 1, such as 0.05.")
    contenders, forecast = select_contenders(result, top, excluded), result.screening_forecast
    baseline = abs(result.get_baseline_value(result.goal) or 0)
    if not (forecast and baseline):
        raise InputError(
            f"The run of batch '{result.batch}' for {result.date} can't size a screening test. "
            "That needs a log with user ids and timestamps, and a goal that is a response and "
            "isn't 0. If an earlier release made the run, run the batch again."
        )
    count, quantile = len(contenders), NormalDist().inv_cdf
    # A lone gain must pass the first step of the Benjamini-Hochberg procedure.
    alpha = PLANNED_DAY_SHARE * min(INTERVAL_ALPHA / 2, settings.gate.false_discovery_rate / count)
    design_effect = forecast.design_effects[:count][-1] / traffic
    detectable_uplifts = {
        days: (quantile(_POWER) - quantile(alpha)) * math.sqrt(design_effect * variance)
        for days, variance in forecast.relative_variances.items()
    }
    feasible_days = [days for days, value in detectable_uplifts.items() if value <= uplift]
    days = min(feasible_days, default=max(detectable_uplifts))
    # The unshrunk estimates, since shrinkage would hide the loss of a clearly worse contender.
    sign = settings.metrics[settings.goal].sign
    cost = -traffic / count * sum(sign * (entry.uplift or 0) for entry in contenders) / baseline
    worst_gains = (
        min(_get_gain_interval(result, entry), default=-baseline) for entry in contenders
    )
    return ScreeningPrice(
        candidates=[entry.candidate for entry in contenders],
        goal=result.goal,
        traffic=traffic,
        days=days,
        is_feasible=bool(feasible_days),
        uplift=uplift,
        detectable_uplift=detectable_uplifts[days],
        required_traffic=traffic * (detectable_uplifts[days] / uplift) ** 2,
        cost=cost,
        max_cost=-traffic / count * sum(worst_gains) / baseline,
        cost_total=forecast.daily_total and cost * days * abs(forecast.daily_total),
    )


def design_test(
    result: RunResult,
    price: ScreeningPrice,
    settings: ProjectSettings,
    first_day: dt.date,
    number: int,
) -> ScreeningTest:
    """Return test `number`, with an equal range of buckets for each of the priced contenders."""
    versions = {decision.candidate: decision.version for decision in result.decisions}
    width = round(price.traffic * BUCKET_COUNT) // len(price.candidates)
    arms = [
        ScreeningArm(
            arm=f"screen{number}-{name}",
            candidate=name,
            version=versions[name],
            share=width / BUCKET_COUNT,
            buckets=(index * width, (index + 1) * width),
            declaration=result.provenance.candidates[name],
        )
        for index, name in enumerate(price.candidates)
    ]
    return ScreeningTest(
        number=number,
        state="preview",
        batch=result.batch,
        run_id=result.run_id,
        first_day=first_day,
        days=price.days,
        max_days=max(price.days, settings.online.max_days) + _GRACE_DAYS,
        salt=f"offab-screen{number}-{first_day}",
        arms=arms,
        price=price,
    )
