"""Validation of a test's arm and first day, which select its rows in the log."""

import datetime as dt

from offab.config.policies import MultiPolicyProduction
from offab.config.project import ProjectSettings
from offab.errors import InputError
from offab.queue.lookup import make_state_error
from offab.queue.records import Entry, get_entry_key
from offab.queue.repository import QueueRepository

# Less than a year, so that a mistyped year is refused.
MAX_FIRST_DAY_OFFSET = dt.timedelta(days=180)


def choose_arm(
    repository: QueueRepository, settings: ProjectSettings, entry: Entry, requested_arm: str | None
) -> str:
    """Return an arm that is neither a control nor in use: the log identifies a test by its arm."""
    running_by_arm = {
        other.arm: other
        for other in repository.list_entries(state="running")
        if get_entry_key(other) != get_entry_key(entry)
    }
    name = entry.candidate
    is_name_taken = name in running_by_arm or is_control_arm(settings, name)
    arm = requested_arm or (f"{name}@{entry.version}" if is_name_taken else name)
    if is_control_arm(settings, arm):
        raise InputError(
            f"arm={arm!r} names the control, so the test would be compared with itself. Give the "
            f"value that the log has where '{name}' serves."
        )
    if requested_arm and arm != arm.strip():
        raise InputError(f"arm={arm!r} begins or ends with whitespace. Remove it.")
    if arm in running_by_arm:
        raise make_state_error(
            running_by_arm[arm], f"its test already uses arm='{arm}', so choose another"
        )
    return arm


def is_control_arm(settings: ProjectSettings, arm: str) -> bool:
    """Return whether `arm` is `online.control`, or a default for it, in any letter case."""
    production = settings.production
    baseline = production.baseline if isinstance(production, MultiPolicyProduction) else None
    controls = ["control", settings.online.control or baseline]
    return arm.strip().casefold() in {name.casefold() for name in controls if name}


def get_first_day_range(entry: Entry, today: dt.date) -> tuple[dt.date, dt.date]:
    """Return the earliest and the latest first day that a test of `entry` may have."""
    days = (entry.when_queued.date, entry.latest.date, today)
    return min(days) - MAX_FIRST_DAY_OFFSET, max(days) + MAX_FIRST_DAY_OFFSET


def check_first_day(entry: Entry, first_day: dt.date, today: dt.date) -> dt.date:
    """Return `first_day`, or raise InputError if it is outside `get_first_day_range`."""
    earliest, latest = get_first_day_range(entry, today)
    if not earliest <= first_day <= latest:
        raise InputError(
            f"first_day={first_day} is implausible: '{entry.candidate}' was evaluated for "
            f"{entry.latest.date}, and today is {today}. Give a day from {earliest} to {latest}."
        )
    return first_day
