"""Power analysis of an online test: its duration, its traffic share and its number of users."""

import math
from collections.abc import Iterable, Mapping

from scipy import special

from offab.config.online import OnlineSettings
from offab.experiments.comparison import FINAL_ALPHA
from offab.experiments.traffic import TrafficModel
from offab.results import Decision
from offab.results.online import OnlineTest

POWER = 0.8
# The minimum detectable effect of the final analysis, in standard errors.
_MDE_STANDARD_ERRORS = float(special.ndtri(1 - FINAL_ALPHA / 2) + special.ndtri(POWER))
_MIN_PLANNED_USERS = 100  # per group, for the normal approximation of a mean


def select_uplifts_to_test(decisions: Iterable[Decision], goal_sign: int) -> dict[str, float]:
    """Return the expected uplift of each promotion or review for which it is an improvement."""
    return {
        decision.candidate: decision.expected_uplift
        for decision in decisions
        if decision.verdict in ("promote", "review")
        and decision.expected_uplift is not None
        and goal_sign * decision.expected_uplift > 0
    }


def plan_tests(
    traffic: TrafficModel, uplifts: Mapping[str, float], settings: OnlineSettings
) -> dict[str, OnlineTest]:
    """Return a plan for each candidate, such that as many as possible share one control.

    `uplifts` are absolute, by candidate, on the goal as measured over the whole log.
    """
    two_group_plans = {
        name: _plan_test(traffic, uplift, 2, settings) for name, uplift in uplifts.items()
    }
    max_group_count = 1 + sum(plan.is_feasible for plan in two_group_plans.values())

    def plan_with_shared_control(name: str) -> OnlineTest:
        for group_count in range(max_group_count, 2, -1):
            plan = _plan_test(traffic, uplifts[name], group_count, settings)
            if plan.is_feasible:
                return plan
        return two_group_plans[name]

    return {name: plan_with_shared_control(name) for name in uplifts}


def _plan_test(
    traffic: TrafficModel, uplift: float, group_count: int, settings: OnlineSettings
) -> OnlineTest:
    """Return the shortest feasible test, or else the longest one that `settings` allow."""
    if traffic.periods_per_day is None:
        user_count = _compute_required_share(traffic, uplift, None, 0)
        user_count *= traffic.predict_user_count(None)
        return OnlineTest(users_per_group=math.ceil(user_count), groups=group_count, uplift=uplift)
    max_share = settings.traffic / group_count
    explained_share = traffic.predict_explained_share(settings.cuped_days)
    for days in settings.durations:
        required_share = _compute_required_share(traffic, uplift, days, explained_share)
        if required_share <= max_share:
            break
    transient, persistent = traffic.predict_variance(days)
    share = min(_round_up_share(required_share), max_share)
    return OnlineTest(
        users_per_group=math.ceil(share * traffic.predict_user_count(days)),
        days=days,
        traffic_share=share,
        groups=group_count,
        uplift=_scale_uplift(traffic, uplift, days) * max(required_share / max_share, 1) ** 0.5,
        is_feasible=required_share <= max_share,
        variance_reduction=explained_share * persistent / ((transient + persistent) or 1),
    )


def _compute_required_share(
    traffic: TrafficModel, uplift: float, days: int | None, explained_share: float
) -> float:
    """Return the share of all users that each of two groups needs for POWER.

    CUPED removes `explained_share` of the persistent variance.
    """
    effect, value = _scale_uplift(traffic, uplift, days), traffic.predict_value(days)
    transient, persistent = traffic.predict_variance(days)
    # The arm's variance grows with its response rate: linearly for the transient (Poisson-like)
    # part, and quadratically for the persistent part.
    rate_ratio = max(1 + effect / value, 0) if value > 0 else 1
    variance = transient * (1 + rate_ratio) + persistent * (1 + rate_ratio**2)
    # Both groups are adjusted with one slope, which is the mean of their own.
    variance -= explained_share * persistent * (1 + rate_ratio) ** 2 / 2
    min_share = _MIN_PLANNED_USERS / traffic.predict_user_count(days)
    return max(variance * (_MDE_STANDARD_ERRORS / effect) ** 2, min_share)


def _scale_uplift(traffic: TrafficModel, uplift: float, days: int | None) -> float:
    """Convert an uplift over the log to one over `days`. Only a per-user total changes."""
    logged_mean = traffic.numerator_total / len(traffic.numerators)
    if traffic.is_per_user and logged_mean:
        return uplift * traffic.predict_value(days) / logged_mean
    return uplift


def _round_up_share(share: float) -> float:
    """Round up to two significant digits, so that the printed share is the planned one."""
    digits = 1 - math.floor(math.log10(share))
    return math.ceil(share * 10**digits) / 10**digits
