"""Detection of the periods in which a test's arm and control had constant shares of the users."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from offab.experiments.user_days import ARM, CONTROL, UserDays
from offab.stats.mergeable import Mergeable

type Period = Sequence[int]  # day indices, in ascending order

_CHANGE_ALPHA = 0.001  # of a false change among all the intervals of days that are tested
# A smaller change in the log odds of the arm may be the candidate's own effect on return visits.
_MIN_LOG_ODDS_CHANGE = 0.1


@dataclass(frozen=True)
class DailyCounts(Mergeable):
    """The users of a test's two groups on each day. `+` merges disjoint sets of users."""

    user_counts: np.ndarray  # (days, 2): of the arm and of the control
    overlaps: np.ndarray  # (days, days): the users of either group who visited on both days

    @classmethod
    def from_shard(cls, shard: UserDays, day_count: int) -> DailyCounts:
        activity = shard.compute_activity(day_count)[:, [ARM, CONTROL]]
        visits = activity.sum(axis=1, dtype=np.float32)
        return cls(activity.sum(axis=2), (visits @ visits.T).astype(float))

    def compute_effective_share(self, periods: Sequence[Period]) -> float:
        """Return the information in `periods`, relative to as many days at the best shares."""
        daily_sizes = [compute_harmonic_mean(*self.user_counts[days].mean(0)) for days in periods]
        mean_size = np.average(daily_sizes, weights=[len(days) for days in periods])
        return float(mean_size / max(daily_sizes))


def compute_harmonic_mean(arm_size: float, control_size: float) -> float:
    """Return the size of two equal groups whose difference has the same variance."""
    return 2 * arm_size * control_size / ((arm_size + control_size) or 1)


def find_periods(counts: DailyCounts, days: list[int]) -> list[Period]:
    """Divide `days` by circular binary segmentation. Both groups must have users on each day.

    It reads only numbers of users, so the periods don't depend on any metric.
    """
    if (interval := _find_changed_interval(counts, days)) is None:
        return [days]
    start, stop = interval
    parts = filter(None, (days[:start], days[start:stop], days[stop:]))
    return [period for part in parts for period in find_periods(counts, part)]


def _find_changed_interval(counts: DailyCounts, days: list[int]) -> tuple[int, int] | None:
    """Return the slice of `days` whose share differs most significantly from the rest, if any."""
    if len(days) < 2:
        return None
    # An interval that ends on the last day is the complement of one that starts on the first.
    starts, stops = np.triu_indices(len(days), 1)
    indices = np.arange(len(days))
    is_inside = (starts[:, None] <= indices) & (indices < stops[:, None])
    user_counts = counts.user_counts[days]
    inside, outside = is_inside @ user_counts, ~is_inside @ user_counts
    # Users return, so the variance of a difference of shares depends on the days' overlaps.
    contrasts = np.where(is_inside, 1 / inside.sum(1)[:, None], -1 / outside.sum(1)[:, None])
    share = user_counts[:, ARM].sum() / user_counts.sum()
    overlaps = counts.overlaps[np.ix_(days, days)]
    variances = share * (1 - share) * ((contrasts @ overlaps) * contrasts).sum(axis=1)
    z_scores = np.abs(contrasts @ user_counts[:, ARM]) / np.sqrt(variances.clip(1e-18))
    log_odds_changes = np.diff(np.log(inside / outside))[:, 0]
    z_scores[np.abs(log_odds_changes) < _MIN_LOG_ODDS_CHANGE] = 0
    best_index = z_scores.argmax()
    if z_scores[best_index] < -special.ndtri(_CHANGE_ALPHA / 2 / len(z_scores)):
        return None
    return int(starts[best_index]), int(stops[best_index])
