"""One test's data in one shard, aggregated by user, day and group. The analysis reads only this."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

# The values of `UserDays.group`.
ARM, CONTROL, OTHER_TEST, OTHER = range(4)
GROUP_COUNT = 4


@dataclass(frozen=True)
class MetricValues:
    """A ratio metric's numerator and denominator in each record of a `UserDays`.

    Attributes:
        values: Shape (2, records).
        is_user_level: For each of the two, whether it describes the user. It is then averaged over
            a user's records, and not summed.
    """

    values: np.ndarray
    is_user_level: tuple[bool, bool] = (False, False)

    @property
    def is_user_total(self) -> bool:
        """Whether the metric is a total per user, which grows with the number of days."""
        return self.is_user_level == (False, True)

    def sum_by_key(self, records: np.ndarray, keys: np.ndarray, key_count: int) -> np.ndarray:
        """Aggregate the selected `records` by their `keys`. The shape is (2, key_count)."""
        totals = np.array([np.bincount(keys, part[records], key_count) for part in self.values])
        totals = totals.astype(float, copy=False)  # bincount returns integers for empty input
        if any(self.is_user_level):
            totals[list(self.is_user_level)] /= np.bincount(keys, minlength=key_count).clip(1)
        return totals


@dataclass(frozen=True)
class UserDays:
    """A record for each distinct user, day and group. A shard has all the records of its users.

    Attributes:
        user: Each record's user index, below `user_count`.
        day: Each record's day index, from the first day that is read.
        group: ARM, CONTROL, OTHER_TEST or OTHER, for each record.
        metrics: By name. A metric that is not a ratio of sums is absent.
        covariates: By metric: each user's numerator and denominator before the test, with shape
            (2, user_count). They are 0 for a user with no rows then.
        earlier_arms: By arm: the indices of the users whom it served before the test.
    """

    user_count: int
    user: np.ndarray
    day: np.ndarray
    group: np.ndarray
    metrics: Mapping[str, MetricValues]
    covariates: Mapping[str, np.ndarray] = field(default_factory=dict)
    earlier_arms: Mapping[str, np.ndarray] = field(default_factory=dict)

    def compute_activity(self, day_count: int) -> np.ndarray:
        """Return whether each record exists, with shape (day_count, GROUP_COUNT, user_count)."""
        activity = np.zeros((day_count, GROUP_COUNT, self.user_count), bool)
        is_kept = self.day < day_count
        activity[self.day[is_kept], self.group[is_kept], self.user[is_kept]] = True
        return activity
