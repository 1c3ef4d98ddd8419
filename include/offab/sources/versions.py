"""Detects a table or a model, of which there is a version for each date, that stopped updating."""

from bisect import bisect_right
from collections.abc import Collection, Iterable
from datetime import date
from itertools import pairwise
from statistics import median

from offab.errors import InputError

_MIN_AGE_LIMIT_DAYS = 7
_DEFAULT_INTERVAL_DAYS = 7  # assumed where there is only one version


def require_current_versions(
    name: str, version_days: Collection[date], days: Iterable[date]
) -> None:
    """Raise InputError if the version in effect on one of `days` is stale.

    It is stale if it is older than a week, and than twice the median interval between versions.
    """
    versions = sorted(version_days)
    intervals = [(later - earlier).days for earlier, later in pairwise(versions)]
    age_limit = max(_MIN_AGE_LIMIT_DAYS, 2 * median(intervals or [_DEFAULT_INTERVAL_DAYS]))
    for day in sorted(days, reverse=True):
        if (count := bisect_right(versions, day)) and (
            age := (day - versions[count - 1]).days
        ) > age_limit:
            raise InputError(
                f"{name} is stale: its latest version on {day} is that of {versions[count - 1]}, "
                f"which is {age} days old, and the limit is {age_limit:g}. Export the missing "
                "versions or, if that one was still in use, copy it under a later date."
            )
