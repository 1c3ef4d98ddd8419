"""The days of a partition's rows before a window selects some. Imports no numeric library."""

from datetime import date

from pydantic import BaseModel


class SourceDays(BaseModel):
    """A range that includes the day of every row. It is empty if no row has a day."""

    first: date = date.max
    last: date = date.min

    def include(self, first: date = date.min, last: date = date.max) -> None:
        """Widen the range. The defaults stand for rows that were skipped without being read."""
        self.first, self.last = min(self.first, first), max(self.last, last)

    def select_days(self, window_days: list[date] | None) -> list[date] | None:
        """Return the window's days that may have rows. Equal results select equal rows."""
        return window_days and [day for day in window_days if self.first <= day <= self.last]
