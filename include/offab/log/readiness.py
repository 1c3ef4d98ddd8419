"""Detects whether the last day of the window is completely written."""

from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime

from offab.config.source import SourceSettings
from offab.log.spec import LogSpec
from offab.sources.time_range import DAY, TimeRange

# A day counts as truncated if the hours that it lacks had this many rows on the day before.
_MIN_MISSING_ROWS, _MIN_MISSING_SHARE = 30, 0.02


def is_log_ready(spec: LogSpec) -> bool:
    """Return whether the window's last day is complete, in the log and its tables of responses."""
    if not all(_has_last_day(spec, source) for source in spec.settings.sources):
        return False
    if spec.window is None or spec.settings.columns.timestamp is None:
        return True
    return find_truncation_time(spec, _count_recent_rows(spec)) is None


def find_truncation_time(spec: LogSpec, rows_by_hour: Mapping[int, int]) -> datetime | None:
    """Return when the last day's rows stop, if it has none or the day before continued past that.

    `rows_by_hour` is keyed by whole hours since the epoch.
    """
    start, end = (int(bound.timestamp()) // 3600 for bound in spec.get_day_range(spec.last_day))
    stop = max((hour + 1 for hour in rows_by_hour if start <= hour < end), default=start)
    previous_day = {hour: rows for hour, rows in rows_by_hour.items() if start - 24 <= hour < start}
    missing_rows = sum(rows for hour, rows in previous_day.items() if stop <= hour + 24 < end)
    threshold = max(_MIN_MISSING_ROWS, _MIN_MISSING_SHARE * sum(previous_day.values()))
    is_truncated = missing_rows >= threshold or stop == start
    return datetime.fromtimestamp(stop * 3600, UTC) if is_truncated else None


def _has_last_day(spec: LogSpec, source_settings: SourceSettings) -> bool:
    """Decide from the source's listing alone."""
    source = spec.create_source(source_settings)
    days = source.list_days(skip_empty=True)
    if spec.window is None or None in days:
        return bool(days)
    return spec.last_day in days and not source.find_incomplete_days([spec.last_day])


def _count_recent_rows(spec: LogSpec) -> Counter[int]:
    """Count the rows of the last two days by hour. Only this step loads numeric libraries."""
    from offab.log.reader import read_timestamps
    from offab.sources.parsing.timestamps import count_by_hour

    time_range = TimeRange.from_days(spec.last_day - DAY, spec.last_day, spec.settings.timezone)
    return sum(map(count_by_hour, read_timestamps(spec, time_range)), Counter[int]())
