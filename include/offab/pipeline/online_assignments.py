"""Reading `online.assignments`, the table that gives each user's arm in place of a log column."""

import datetime as dt
from collections.abc import Sequence
from typing import TYPE_CHECKING

from offab.config.project import Project
from offab.experiments.arms import OnlineTestSpec, get_declared_arms
from offab.log.spec import LogSpec
from offab.sources.base import Partition
from offab.sources.time_range import DAY, TimeRange

if TYPE_CHECKING:
    from offab.experiments.assignments import Assignments

_MAX_WINDOW_DAYS = 3660  # for a log with no window


def uses_assignments(project: Project, tests: Sequence[OnlineTestSpec]) -> bool:
    """Return whether the table is set, and gives the arms of `tests` or of production."""
    production, online = project.settings.production, project.settings.online
    return bool(online.assignments and (tests or get_declared_arms(production, online)))


def fingerprint_assignments(
    project: Project, day: dt.date, tests: Sequence[OnlineTestSpec], run_id: str
) -> list[str]:
    """Return the fingerprints of what a run on `day` reads. A query's is `run_id`."""
    if not uses_assignments(project, tests):
        return []
    return [partition.fingerprint or run_id for partition in _list_partitions(project, day, tests)]


def _list_partitions(
    project: Project, day: dt.date, tests: Sequence[OnlineTestSpec]
) -> list[Partition]:
    settings = project.settings
    assert settings.online.assignments
    spec = LogSpec(settings.log, project.root, day, {})
    return spec.list_partitions(settings.online.assignments, _get_time_range(project, day, tests))


def read_assignments(
    project: Project, day: dt.date, tests: Sequence[OnlineTestSpec]
) -> Assignments:
    """Read the assignments that may hold in the window that ends on `day`, or in `tests`."""
    import pyarrow as pa

    from offab.experiments.assignments import Assignments
    from offab.log.assignments import ASSIGNMENT_SCHEMA, read_assignment_rows

    settings = project.settings.online.assignments
    assert settings
    spec = LogSpec(project.settings.log, project.root, day, {})
    time_range = _get_time_range(project, day, tests)
    tables = [
        table
        for partition in _list_partitions(project, day, tests)
        for table in read_assignment_rows(spec, settings, partition, time_range)
    ]
    return Assignments.from_table(
        pa.concat_tables([ASSIGNMENT_SCHEMA.empty_table(), *tables]), tests
    )


def _get_time_range(project: Project, day: dt.date, tests: Sequence[OnlineTestSpec]) -> TimeRange:
    """A platform may record only a user's first exposure, up to `max_days` before it is needed."""
    log, online = project.settings.log, project.settings.online
    window_start = day - ((log.window_days or _MAX_WINDOW_DAYS) - 1) * DAY
    first_day = min([window_start, *(test.first_day for test in tests)])
    return TimeRange.from_days(first_day - online.max_days * DAY, day, log.timezone)
