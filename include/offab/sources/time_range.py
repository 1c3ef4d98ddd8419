"""Half-open ranges of UTC timestamps."""

from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

DAY = timedelta(days=1)
_MAX_UTC_OFFSET = timedelta(hours=14)


class TimeRange(NamedTuple):
    """The timestamps t with `start` <= t < `end`."""

    start: datetime
    end: datetime

    @classmethod
    def from_days(cls, first_day: date, last_day: date, timezone: str) -> TimeRange:
        """Return the range that covers both days, and those between them, in `timezone`."""
        start, end = (
            datetime.combine(day, time(), ZoneInfo(timezone)) for day in (first_day, last_day + DAY)
        )
        return cls(start.astimezone(UTC), end.astimezone(UTC))

    def overlaps_day(self, day: date, timezone: str) -> bool:
        """Return whether the range overlaps `day` in `timezone` or in UTC.

        A date in a file name doesn't state its time zone, so both are accepted.
        """
        return any(self.overlaps(TimeRange.from_days(day, day, zone)) for zone in (timezone, "UTC"))

    def list_days(self, timezone: str) -> list[date]:
        """Return the days of `timezone` that the range overlaps."""
        first_day, last_day = (
            bound.astimezone(ZoneInfo(timezone)).date()
            for bound in (self.start, self.end - timedelta.resolution)
        )
        return [first_day + offset * DAY for offset in range((last_day - first_day).days + 1)]

    def to_comparable(self, is_naive: bool) -> TimeRange:
        """Return bounds for aware timestamps or, if `is_naive`, for naive ones in any time zone."""
        if not is_naive:
            return self
        start, end = self.start - _MAX_UTC_OFFSET, self.end + _MAX_UTC_OFFSET
        return TimeRange(start.replace(tzinfo=None), end.replace(tzinfo=None))

    def overlaps(self, other: TimeRange) -> bool:
        return other.start < self.end and self.start < other.end
