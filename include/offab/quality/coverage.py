"""Checks that the log has rows, and that they cover every day of the window."""

from datetime import UTC, date, datetime
from itertools import pairwise
from statistics import median

from offab.log.readiness import find_truncation_time
from offab.log.spec import LogSpec
from offab.quality.findings import Findings
from offab.quality.messages import format_days, format_local_time, to_local_time
from offab.results import QualityCheck
from offab.sources.time_range import DAY

NOT_EMPTY_CHECK = "the log has rows"
EVERY_DAY_CHECK = "every day of the window has rows"

_LOW_VOLUME_SHARE = 0.1  # of the median day's volume
_MIN_MEDIAN_VOLUME = 30  # below this, a low volume may be sampling noise
_MIN_ACTIVE_HOURS = 8  # per day; a log with fewer, such as a daily mailing, may pause for over 24
_WINDOW_REMEDY = "or change --date or log.window_days."


def check_not_empty(spec: LogSpec, findings: Findings, cutoff: datetime | None) -> QualityCheck:
    """`cutoff` is the time after which impressions were left out, for lack of their responses."""
    message = "" if findings.row_count else _explain_empty_log(spec, cutoff)
    return QualityCheck(name=NOT_EMPTY_CHECK, passed=not message, message=message)


def check_every_day(spec: LogSpec, findings: Findings, cutoff: datetime | None) -> QualityCheck:
    """Fail if a day up to `cutoff` is missing, and add a note if one may be partial."""
    days = [day for day in spec.days or [] if not cutoff or spec.get_day_range(day).end <= cutoff]
    failure = _detect_missing_days(spec, findings, days)
    return QualityCheck(
        name=EVERY_DAY_CHECK,
        passed=failure is None,
        message=failure or _detect_partial_days(spec, findings, days) or "",
    )


def _explain_empty_log(spec: LogSpec, cutoff: datetime | None) -> str:
    days, source_name = spec.days, spec.create_source(spec.settings).name
    subject = f"The window from {days[0]} to {days[-1]}" if days else "The log"
    if cutoff:
        return (
            f"{subject} is empty: only impressions up to {format_local_time(spec, cutoff)} have "
            "a complete attribution window. Wait for later responses, or shorten within_hours."
        )
    if spec.settings.where:
        return (
            f"{subject} is empty: no row of {source_name} in it matches log.where="
            f"{spec.settings.where}. Correct log.where, or pass the window's last day as --date."
        )
    if not days:
        return f"{subject} is empty: {source_name} has no rows. Export it again."
    return (
        f"{subject} is empty: {source_name} has no rows in it.{_describe_logged_days(spec)} "
        "Pass the window's last day as --date, and check log.timezone."
    )


def _describe_logged_days(spec: LogSpec) -> str:
    if spec.settings.query:  # it can't run without bounds
        return ""
    import pyarrow.compute as pc

    from offab.log.reader import read_timestamps

    days = [
        to_local_time(spec, bound).date()
        for timestamps in read_timestamps(spec, None, ends_only=True)
        for bound in pc.min_max(timestamps).as_py().values()
        if bound
    ]
    return f" Its first and last files run from {min(days)} to {max(days)}." if days else ""


def _detect_missing_days(spec: LogSpec, findings: Findings, days: list[date]) -> str | None:
    if missing := [day for day in days if day not in findings.rows_by_day]:
        return (
            f"The log has no rows for {format_days(missing)}: the window from {days[0]} to "
            f"{spec.last_day} is missing {len(missing)} of its days. Restore them, {_WINDOW_REMEDY}"
        )
    if missing := _find_missing_files(spec, days):
        return (
            f"{spec.settings.path} has no file for {format_days(missing)}, so a day of the window "
            f"is missing. Restore it, {_WINDOW_REMEDY}"
        )
    if gap := _find_day_long_gap(findings):
        start, end = (format_local_time(spec, bound) for bound in gap)
        return (
            f"The log has no rows from {start} to {end}, so a day of the window is missing. "
            f"Restore it, {_WINDOW_REMEDY}"
        )
    return None


def _detect_partial_days(spec: LogSpec, findings: Findings, days: list[date]) -> str | None:
    if incomplete := spec.create_source(spec.settings).find_incomplete_days(days):
        return (
            f"The log is only partly written for {format_days(incomplete)}: a directory has no "
            "_SUCCESS file. The estimates use the rows that are there, so run again once it is "
            "complete."
        )
    if (
        findings.rows_by_hour
        and spec.last_day in days
        and (stop := find_truncation_time(spec, findings.rows_by_hour))
    ):
        return (
            f"The rows of {spec.last_day} stop at {to_local_time(spec, stop):%H:%M}, though the "
            "day before went on. If the day is only partly written, run again once it is complete."
        )
    volumes = findings.rows_by_day | findings.weight_by_day
    median_volume = median(volumes.values())
    low_days = [day for day in days if volumes[day] < _LOW_VOLUME_SHARE * median_volume]
    if low_days and median_volume >= _MIN_MEDIAN_VOLUME:
        return f"Under a tenth of the usual rows on {format_days(low_days)}: is a part missing?"
    return None


def _find_missing_files(spec: LogSpec, days: list[date]) -> list[date]:
    """If daily files are cut in another time zone, a missing one leaves no day empty."""
    source_days = spec.create_source(spec.settings).list_days()
    if None in source_days:
        return []
    return [
        day
        for day in days
        if day not in source_days
        and day - DAY in source_days
        and (day + DAY in source_days or day == spec.last_day)
    ]


def _find_day_long_gap(findings: Findings) -> list[datetime]:
    """Return the start and end of the first 24 hours or more with no rows, or an empty list."""
    hours = sorted(findings.rows_by_hour)
    if len(hours) < _MIN_ACTIVE_HOURS * len(findings.rows_by_day):
        return []
    gap = next(
        ((before + 1, after) for before, after in pairwise(hours) if after - before > 24), ()
    )
    return [datetime.fromtimestamp(hour * 3600, UTC) for hour in gap]
