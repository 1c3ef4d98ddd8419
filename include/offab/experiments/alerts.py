"""The checks of a running test. Each returns an alert, or None if it passes."""

import datetime as dt
from collections import defaultdict
from collections.abc import Mapping, Sequence

from offab.config.online import OnlineSettings
from offab.experiments.arms import OnlineTestSpec
from offab.experiments.comparison import MIN_USERS_PER_GROUP
from offab.experiments.groups import MAX_CROSSOVER_SHARE, GroupCounts
from offab.quality.messages import format_days
from offab.report.numbers import UpliftScale, format_count, format_percent
from offab.results.base import Reason
from offab.results.online import OnlineEffect, OnlinePeriod
from offab.stats.sample_ratio import run_sample_ratio_test

_ABANDON = "abandon the test (`offab queue withdraw`)"


def check_sample_ratio(
    periods: Sequence[OnlinePeriod],
    counts: GroupCounts,
    test: OnlineTestSpec,
    control: str,
    settings: OnlineSettings,
    concurrent_shares: Sequence[float],
) -> Reason | None:
    """Check that each period's split is a planned one, or else a step of a ramp-up.

    The planned split is `online.shares`, or else any that the plan allows. `concurrent_shares` are
    the planned traffic shares of the tests that may share the control.
    """
    for index, period in reversed(list(enumerate(periods))):
        # Each split is (users outside the arm, the arm's expected share of the two counts).
        shares, control_count = settings.shares, period.control_users
        if test.arm in shares and control in shares:
            splits = [(control_count, shares[test.arm] / (shares[test.arm] + shares[control]))]
        else:
            # The control may be as large as this arm or a larger test's, or hold all other users.
            splits = [(control_count, 0.5)]
            if arm_share := test.plan and test.plan.traffic_share:
                splits += [
                    (control_count, arm_share / (arm_share + share))
                    for share in concurrent_shares
                    if share > arm_share
                ]
                splits.append((counts.period_total_counts[index] - period.users, arm_share))
        is_mismatch = all(
            run_sample_ratio_test([period.users, other_count], [share, 1 - share]).is_mismatch
            for other_count, share in splits
        )
        if is_mismatch and not _is_ramp_up_step(counts, index):
            actual_share = format_percent(period.users / (period.users + control_count))
            return Reason(
                code="uneven_split",
                message="The users aren't split as planned (a sample ratio mismatch): from "
                f"{period.first_day} to {period.last_day}, '{test.arm}' has {period.users:,} and "
                f"'{control}' has {control_count:,}, which is {actual_share} where "
                f"{format_percent(splits[0][1])} was expected.",
                remedy="During a ramp-up, this alert ends when the arm has its planned share. "
                "Otherwise find where users are lost, since they may differ from the others, and "
                "restart after that day with online.first_days. If the split is intentionally "
                "unequal, set both arms' shares in online.shares.",
            )
    return None


def _is_ramp_up_step(counts: GroupCounts, index: int) -> bool:
    """Return whether the arm's share rose through this period, and no users were lost in it.

    During a ramp-up the arm's later users are in the log under another arm, or none. So they
    visited in the period as often as the control's later users did.
    """
    odds = counts.period_user_counts[:, 0] / counts.period_user_counts[:, 1]
    earlier_odds, later_odds = odds[:index], odds[index + 1 :]
    if not (len(later_odds) and earlier_odds.max(initial=0) < odds[index] < later_odds.min()):
        return False
    returning_counts = counts.returning_counts[index]
    return not (
        returning_counts.any()
        and run_sample_ratio_test(returning_counts, counts.period_user_counts[-1]).is_mismatch
    )


def check_crossover(counts: GroupCounts, test: OnlineTestSpec) -> Reason | None:
    """Check that few users were served by more than one arm within a period."""
    crossover_count = counts.crossover_count
    # A control user who moves to another test has a truncated per-user total.
    if any(metric.per == "user" for metric in test.metrics.values()):
        crossover_count += counts.other_test_count
    if crossover_count <= MAX_CROSSOVER_SHARE * counts.user_counts.min():
        return None
    return Reason(
        code="users_in_several_arms",
        message=f"More than one arm served {format_count(crossover_count, 'user')} of this test "
        "while its shares were constant, so its groups can't be compared.",
        remedy="Assign arms by a stable hash of the user id. If the users were reassigned, set "
        "the day after that in online.first_days.",
    )


def check_goal_interval(goal: OnlineEffect) -> Reason | None:
    """Check that the goal has a confidence interval. For the final analysis only."""
    if goal.uplift_low is not None:
        return None
    return Reason(
        code="too_little_data",
        message=f"The goal {goal.metric} has no confidence interval: a group has fewer than "
        f"{MIN_USERS_PER_GROUP} users, or there are no responses.",
        remedy=f"Test the candidate again with more traffic, or {_ABANDON}.",
    )


def check_day_count(day_count: int, min_day_count: int) -> Reason | None:
    """Check that enough days count. For the final analysis only."""
    if day_count >= min_day_count:
        return None
    return Reason(
        code="too_few_days",
        message=f"The test has {format_count(day_count, 'whole day')} with both groups, and needs "
        f"{min_day_count}.",
        remedy="Restore the excluded days, or raise online.max_days and continue to serve both "
        f"groups, or {_ABANDON}.",
    )


def check_excluded_days(causes: Mapping[dt.date, str]) -> Reason | None:
    """Check that every day counts. `causes` has a clause for each day that doesn't."""
    if not causes:
        return None
    days_by_cause = defaultdict(list)
    for day, cause in sorted(causes.items()):
        days_by_cause[cause].append(day)
    clauses = (f"on {format_days(days)}, {cause}" for cause, days in days_by_cause.items())
    return Reason(
        code="days_excluded",
        message=f"Some of the test's days don't count: {'; '.join(clauses)}.",
        remedy="Restore those days in the log, or serve both groups for as many more days.",
    )


def check_guardrail(effect: OnlineEffect) -> Reason | None:
    if effect.status != "broken":
        return None
    scale = UpliftScale(effect.control)
    return Reason(
        code="guardrail_broken",
        message=f"The guardrail {effect.metric} is broken: it changed by "
        f"{scale.format_estimate(effect)}, and its limit is {scale.format_uplift(effect.limit)}.",
        remedy=f"Consider stopping the test on your platform, and then {_ABANDON}.",
    )
