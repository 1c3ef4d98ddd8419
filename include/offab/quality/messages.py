"""Formats times and days for the messages of quality checks."""

from datetime import date, datetime
from zoneinfo import ZoneInfo

from offab.log.spec import LogSpec

_MAX_LISTED_DAYS = 10


def to_local_time(spec: LogSpec, timestamp: datetime) -> datetime:
    """Return `timestamp` in log.timezone."""
    return timestamp.astimezone(ZoneInfo(spec.settings.timezone))


def format_local_time(spec: LogSpec, timestamp: datetime) -> str:
    return f"{to_local_time(spec, timestamp):%Y-%m-%d %H:%M}"


def format_days(days: list[date]) -> str:
    omitted_count = len(days) - _MAX_LISTED_DAYS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(map(str, days[:_MAX_LISTED_DAYS])) + suffix
