"""The numbers of users in a test's groups, which decide when it ends and whether it is valid."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from offab.experiments.periods import Period
from offab.experiments.user_days import ARM, CONTROL, OTHER_TEST, UserDays
from offab.stats.mergeable import Mergeable

MAX_CROSSOVER_SHARE = 0.02  # of the users of the smaller group


@dataclass(frozen=True)
class GroupCounts(Mergeable):
    """Distinct users. `+` merges disjoint sets of them. An axis of length 2 is (arm, control)."""

    user_counts: np.ndarray  # (2,)
    total_user_count: int  # in any arm, or none
    period_user_counts: np.ndarray  # (periods, 2)
    period_total_counts: np.ndarray  # (periods,): in any arm, or none
    # (periods, 2): the last period's users who visited in each period, in any arm or none.
    returning_counts: np.ndarray
    crossover_count: int  # in both groups within one period
    other_test_count: int  # in a group and in another test's arm within one period
    # (periods, 2, 2): for each period's first and last day, the users who entered or left the arm
    # within the period, and the arm's users.
    boundary_counts: np.ndarray
    earlier_arm_counts: dict[str, np.ndarray]  # (2,), by the arm that served them before the test

    @classmethod
    def from_shard(cls, shard: UserDays, periods: Sequence[Period]) -> GroupCounts:
        activity = shard.compute_activity(periods[-1][-1] + 1)
        by_period = np.array([activity[days].any(axis=0) for days in periods])
        in_groups, has_visited = by_period[:, [ARM, CONTROL]], by_period.any(axis=1)
        membership = in_groups.any(axis=0)
        boundary_counts = []
        for days, groups in zip(periods, by_period, strict=True):
            first_day, last_day = activity[days[0]], activity[days[-1]]
            left_before = first_day[CONTROL:].any(axis=0) & groups[ARM]
            entered_after = last_day[ARM] & groups[CONTROL:].any(axis=0)
            boundary_counts.append([[left_before, first_day[ARM]], [entered_after, last_day[ARM]]])
        return cls(
            user_counts=membership.sum(axis=1),
            total_user_count=int(has_visited.any(axis=0).sum()),
            period_user_counts=in_groups.sum(axis=2),
            period_total_counts=has_visited.sum(axis=1),
            returning_counts=(has_visited[:, None] & in_groups[-1]).sum(axis=2),
            crossover_count=int(in_groups.all(axis=1).any(axis=0).sum()),
            other_test_count=int((in_groups.any(axis=1) & by_period[:, OTHER_TEST]).any(0).sum()),
            boundary_counts=np.sum(boundary_counts, axis=-1),
            earlier_arm_counts={
                arm: membership[:, users].sum(axis=1) for arm, users in shard.earlier_arms.items()
            },
        )


def count_groups(
    shards: Iterable[UserDays], periods: Sequence[Period]
) -> tuple[Sequence[Period], GroupCounts]:
    """Return `periods` without the days during which the shares changed, and their counts.

    Such a day is next to another period, and has users who switched arms within its own period.
    """

    def count_users(periods: Sequence[Period]) -> GroupCounts:
        return reduce(add, (GroupCounts.from_shard(shard, periods) for shard in shards))

    counts = count_users(periods)
    switched_counts, arm_counts = np.moveaxis(counts.boundary_counts, -1, 0)
    has_switches = switched_counts > MAX_CROSSOVER_SHARE * arm_counts
    has_switches[0, 0] = has_switches[-1, 1] = False  # no period precedes or follows these days
    trimmed_periods = [
        days[int(trim_first) : len(days) - int(trim_last)]
        for days, (trim_first, trim_last) in zip(periods, has_switches, strict=True)
    ]
    if has_switches.any() and (remaining_periods := list(filter(None, trimmed_periods))):
        return remaining_periods, count_users(remaining_periods)
    return periods, counts
