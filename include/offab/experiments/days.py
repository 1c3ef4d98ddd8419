"""Detection of the days that the log holds only in part, which no online result may use."""

import datetime as dt
from collections.abc import Sequence

import numpy as np

HOURS_PER_DAY = 24

# A day lacks hours if those with no rows usually have this many visits, and this share of a day's.
_MIN_MISSING_VISITS, _MIN_MISSING_SHARE = 30, 0.02
_LOW_VOLUME_SHARE = 0.1  # of a usual day's visits


def find_partial_days(
    days: Sequence[dt.date], visits: np.ndarray, earlier_days: Sequence[dt.date] = ()
) -> dict[dt.date, str]:
    """Return those of `days` that are missing or partial, each with a clause that says why.

    A day is whole if it resembles the usual day, or its own weekday in the other weeks.

    Args:
        visits: Shape (len(days) + len(earlier_days), HOURS_PER_DAY): the distinct users of the
            whole log in each local hour, for `days` and then for `earlier_days`.
    """
    has_rows, causes = visits.any(axis=1), {}
    dates = [*days, *earlier_days]
    for index, day in enumerate(days[: len(visits)]):
        if not has_rows[index]:
            causes[day] = "the log has no rows"
        elif cause := _explain_shortfall(visits[index], visits[has_rows]):
            weekday_indices = [
                other_index
                for other_index, other in enumerate(dates[: len(visits)])
                if other != day and other.weekday() == day.weekday() and has_rows[other_index]
            ]
            if not weekday_indices or _explain_shortfall(visits[index], visits[weekday_indices]):
                causes[day] = cause
    return causes


def _explain_shortfall(day_visits: np.ndarray, reference_visits: np.ndarray) -> str | None:
    """Return a clause that says what a day lacks against the median of other days, if anything."""
    median_visits = np.median(reference_visits, axis=0)
    median_total = np.median(reference_visits.sum(axis=1))
    missing_count = median_visits[day_visits == 0].sum()
    if (
        missing_count >= max(_MIN_MISSING_VISITS, _MIN_MISSING_SHARE * median_total)
        # A daily mailing that is sent at another hour has empty hours, but loses none.
        and np.count_nonzero(day_visits) < np.count_nonzero(median_visits)
    ):
        return "the log has no rows in hours that other days have"
    if median_total >= _MIN_MISSING_VISITS and day_visits.sum() < _LOW_VOLUME_SHARE * median_total:
        return "the log has under a tenth of the usual users"
    return None
