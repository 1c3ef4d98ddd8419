"""The columns and the time window that a run reads from the log. Imports no numeric library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

from offab.config.log import LogSettings, ResponseSettings
from offab.config.metrics import Metric
from offab.config.source import SourceSettings
from offab.sources.base import Partition, TableSource
from offab.sources.factory import create_source
from offab.sources.time_range import DAY, TimeRange
from offab.storage.partitioning import WEIGHT_COLUMN

# How far past the attribution window to search for events, which show that it is complete.
_EVENT_LOOKAHEAD = 7 * DAY


@dataclass(frozen=True)
class LogSpec:
    """What a run reads from the log, in addition to its ids, positions and timestamps.

    Attributes:
        root: The directory that relative paths start at.
        last_day: The last day of the window.
        propensity_columns: The logging policy's propensities, which must lie in (0, 1].
        optional_number_columns: Numbers that are left out if absent, and null where unparsable.
        label_columns: Text that must exist and hold no nulls.
        optional_label_columns: Text that is left out if absent, and may hold nulls.
        candidate_columns: The optional columns that only candidates use. One whose name is
            ambiguous is left out, so that it fails only those candidates.
        feature_columns: Text that must exist, and may hold nulls.
        raw_columns: Read without conversion, for the custom quality suite.
        is_ranked: Whether some policy builds lists, so that propensities depend on position.
    """

    settings: LogSettings
    root: Path
    last_day: date
    metrics: Mapping[str, Metric]
    propensity_columns: Sequence[str] = ()
    optional_number_columns: Sequence[str] = ()
    label_columns: Sequence[str] = ()
    optional_label_columns: Sequence[str] = ()
    candidate_columns: Sequence[str] = ()
    feature_columns: Sequence[str] = ()
    raw_columns: Sequence[str] = ()
    is_ranked: bool = False

    @property
    def days(self) -> list[date] | None:
        """The days of the window in ascending order, or None for the whole log."""
        if not (day_count := self.settings.window_days):
            return None
        return [self.last_day - offset * DAY for offset in reversed(range(day_count))]

    @property
    def window(self) -> TimeRange | None:
        """The time range of `days`, or None for the whole log."""
        days = self.days
        return TimeRange.from_days(days[0], days[-1], self.settings.timezone) if days else None

    @property
    def minimal(self) -> LogSpec:
        """The same window, with only ids, positions and timestamps."""
        return LogSpec(self.settings, self.root, self.last_day, {})

    def create_source(self, source_settings: SourceSettings) -> TableSource:
        """Return the source of the log, or of a table that accompanies it."""
        clock = self.get_source_timezone(source_settings)
        settings = source_settings.model_copy(update={"clock": clock})
        return create_source(settings, self.root, self._get_time_column(source_settings))

    def _get_time_column(self, source_settings: SourceSettings) -> str | None:
        """Return the source's name for `timestamp`. A separate table of pools has none."""
        if isinstance(source_settings, ResponseSettings):
            return source_settings.columns.get("timestamp") or self.get_source_name("timestamp")
        is_log = isinstance(source_settings, LogSettings)
        return self.settings.columns.timestamp if is_log else None

    def list_partitions(
        self, source_settings: SourceSettings, time_range: TimeRange | None
    ) -> list[Partition]:
        """Return the partitions of a source that may have rows in `time_range`."""
        source = self.create_source(source_settings)
        return source.list_partitions(time_range, self.settings.timezone)

    def get_event_range(self, responses: ResponseSettings) -> TimeRange | None:
        """Return the time range of the events that the window's impressions need."""
        window, skew = self.window, timedelta(minutes=responses.skew_minutes)
        lookahead = timedelta(0) if responses.complete else _EVENT_LOOKAHEAD
        margin = responses.attribution_window + lookahead
        return window and TimeRange(window.start - skew, window.end + margin)

    def get_day_range(self, day: date) -> TimeRange:
        return TimeRange.from_days(day, day, self.settings.timezone)

    def get_source_timezone(self, source_settings: SourceSettings) -> str:
        """Return the time zone of the source's timestamps that have no offset."""
        return source_settings.clock or self.settings.clock or self.settings.timezone

    def get_source_name(self, column: str) -> str:
        """Return the log's own name for a canonical column."""
        names = {**dict(self.settings.columns), WEIGHT_COLUMN: self.settings.weight}
        return names.get(column) or column
