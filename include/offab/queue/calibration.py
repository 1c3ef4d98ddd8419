"""Selects the finished online tests that calibrate a run's offline estimates."""

import math

from offab.config.evaluation import PRODUCTION
from offab.config.project import Project
from offab.queue.actions import Queue
from offab.queue.records import Entry
from offab.results import CalibrationTest
from offab.stats.constants import MAX_CALIBRATION_TESTS
from offab.stats.intervals import Z_95


def list_calibration_tests(project: Project, production_digest: str) -> list[CalibrationTest]:
    """Return the latest tests whose result can be compared with an estimate, newest first."""
    settings, entries = project.settings, Queue.open(project).entries(["finished"])
    entries.sort(key=lambda entry: entry.last_day or entry.offline.date, reverse=True)
    tests = (
        _build_test(entry)
        for entry in entries
        if entry.offline.goal == settings.goal
        and entry.offline.production_digest == production_digest
        and _has_baseline_as_control(entry)
    )
    return list(filter(None, tests))[:MAX_CALIBRATION_TESTS]


def _has_baseline_as_control(entry: Entry) -> bool:
    """A test that ended before the estimate's window did may have had an earlier production."""
    evidence = entry.offline
    is_earlier = entry.last_day is not None and entry.last_day < evidence.date
    return evidence.control in (None, PRODUCTION) and not is_earlier


def _build_test(entry: Entry) -> CalibrationTest | None:
    """Return None unless the entry has a reliable estimate that rests on some assumption."""
    evidence, online = entry.offline, entry.online
    estimate, baseline = evidence.uncalibrated, abs(evidence.baseline_value or 0)
    if not (online and baseline and estimate and estimate.assumed_error):
        return None
    online_error = (online.uplift_high - online.uplift_low) / (2 * Z_95)
    return CalibrationTest(
        candidate=entry.candidate,
        version=entry.version,
        offline_uplift=estimate.uplift / baseline,
        online_uplift=online.uplift / baseline,
        assumed_error=estimate.assumed_error / baseline,
        noise=math.hypot(estimate.other_error, online_error) / baseline,
    )
