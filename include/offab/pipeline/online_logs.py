"""The days of an online test, and those before it, as runs of the first two pipeline steps.

Those days may precede the evaluation's window. They are extracted, checked and cached like it.
"""

import datetime as dt
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from zoneinfo import ZoneInfo

from offab.config.batch import Batch
from offab.config.log import LogSettings
from offab.config.metrics import Metric
from offab.config.online import OnlineSettings
from offab.config.policies import ProductionSettings, UnknownPolicy
from offab.config.project import EstimatorSettings, Project, ProjectSettings, RewardModelSettings
from offab.errors import InputError
from offab.pipeline.artifacts import Artifact
from offab.pipeline.check import check_shard_groups, require_passed_checks
from offab.pipeline.extract import extract_partitions
from offab.pipeline.failures import QualityError
from offab.pipeline.log_spec import LogColumns, build_log_spec
from offab.pipeline.planning import build_plan
from offab.pipeline.response_joins import load_response_joins
from offab.pipeline.run import ALL_WORK, Run
from offab.quality.coverage import EVERY_DAY_CHECK, NOT_EMPTY_CHECK
from offab.results import QualityCheck
from offab.sources.time_range import DAY
from offab.storage.files import Directory, compute_digest


@contextmanager
def open_checked_days(
    run: Run,
    first_day: dt.date,
    last_day: dt.date,
    metrics: Mapping[str, Metric],
    label_columns: tuple[str, ...],
    policies: tuple[ProductionSettings, Batch] | None = None,
) -> Iterator[Run | None]:
    """Yield a run whose log has these days with the columns of `metrics`; None if it has no files.

    Days may be missing, since the analysis excludes each such day itself. `policies` are the
    production and the batch that the caller will stage on these days.

    Raises:
        InputError: The days can't be read, or fail another quality check.
    """
    project = _make_project(run.project, (last_day - first_day).days + 1, metrics)
    batch = Batch.model_construct(candidates={})
    if policies:
        production, batch = policies
        project = _restore_policy_inputs(project, run.plan.settings, production)
    spec = build_log_spec(project, last_day)
    partitions = spec.list_partitions(spec.settings, spec.window)
    if not spec.settings.columns.timestamp and any(part.days is None for part in partitions):
        raise InputError(
            "The log has no timestamps, so the test's rows can't be separated from earlier ones. "
            "Set log.columns.timestamp, or use `offab queue record`."
        )
    if all(partition.is_empty for partition in partitions):
        yield None
        return
    header = run.plan.header.model_copy(update={"date": last_day, "first_day": first_day})
    plan = build_plan(project, header, batch, [], LogColumns(keys=label_columns))
    days_run = Run((Directory(run.url) / f"online-{compute_digest(plan.cache_entry)}").url, plan)
    try:
        _extract_and_check(days_run)
        yield days_run
    finally:
        days_run.close()


def _make_project(project: Project, day_count: int, metrics: Mapping[str, Metric]) -> Project:
    """Return `project` with a window of `day_count` days, and no column that only models need."""
    settings = project.settings
    matched_metrics = {  # the log's settings refer to these
        name: metric
        for name, metric in settings.metrics.items()
        if set(metric.get_response_columns(name)).intersection(settings.log.matched_metrics)
    }
    changes = {
        "log": settings.log.model_copy(update={"window_days": day_count, "pool": None}),
        "metrics": matched_metrics | dict(metrics),
        "production": UnknownPolicy(kind="unknown"),
        "unavailable": None,
        "estimators": EstimatorSettings(),
        "reward_model": RewardModelSettings(),
        "segments": [],
        "online": OnlineSettings(),
    }
    return Project(project.root, settings.model_copy(update=changes))


def _restore_policy_inputs(
    project: Project, original: ProjectSettings, production: ProductionSettings
) -> Project:
    """Return the result of `_make_project` with `production`, and the tables that policies read."""
    changes = {
        "log": project.settings.log.model_copy(update={"pool": original.log.pool}),
        "production": production,
        "unavailable": original.unavailable,
        "reward_model": original.reward_model,
    }
    return Project(project.root, project.settings.model_copy(update=changes))


def _extract_and_check(run: Run) -> None:
    """Unlike the steps themselves, this stores no failure: the evaluation goes on."""
    if run.is_log_checked:
        return
    extract_partitions(run, ALL_WORK)
    check_shard_groups(run, ALL_WORK)
    try:
        require_passed_checks(run)
    except QualityError as error:
        if messages := [check.message for check in error.checks if _is_blocking(check)]:
            header = run.plan.header
            raise InputError(
                f"The log from {header.first_day} to {header.date} failed its quality checks. "
                + " ".join(messages)
            ) from None


def _is_blocking(check: QualityCheck) -> bool:
    """A custom expectation of the row count is written for the evaluation's window."""
    is_about_window = check.name in (NOT_EMPTY_CHECK, EVERY_DAY_CHECK) or "row_count" in check.name
    return not (check.passed or check.is_warning or is_about_window)


def count_attribution_days(log: LogSettings, metrics: Mapping[str, Metric]) -> int:
    """Return how many days before a test have impressions that its own events could match.

    CUPED would subtract those events. One that names its request has no other impression.
    """
    columns = {
        column for name, metric in metrics.items() for column in metric.get_response_columns(name)
    }
    windows = (
        math.ceil(responses.attribution_window / DAY)
        for name, responses in log.responses.items()
        if name in columns and "request_id" not in log.get_match_columns(responses)
    )
    return max(windows, default=0)


def find_last_complete_day(run: Run) -> dt.date:
    """Return the window's last day that is over, and whose attribution windows are over too."""
    timezone = ZoneInfo(run.plan.settings.log.timezone)
    cutoffs = (join.match_counts.cutoff for join in load_response_joins(run).values())
    limits = [cutoff.astimezone(timezone).date() - DAY for cutoff in cutoffs if cutoff]
    return min([*limits, run.day, run.project.get_yesterday()])


class StoredSequence[T]:
    """Values in a run's directory, so that only one of them is in memory at a time."""

    def __init__(self, run: Run, artifact: Artifact[T], values: Iterable[T]) -> None:
        self._run, self._artifact, self._count = run, artifact, 0
        for value in values:
            artifact[self._count].write(run.work_directory, value)
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        return (self._run.load(self._artifact[index]) for index in range(self._count))
