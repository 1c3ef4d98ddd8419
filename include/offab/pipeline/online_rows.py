"""Reading the log's rows with their arms, from a column or from `online.assignments`."""

import datetime as dt
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from offab.config.log import Columns
from offab.config.project import Project
from offab.experiments.arms import get_arm_column
from offab.experiments.assignments import Assignments
from offab.experiments.routing import route_rows, set_assigned_arms
from offab.log.reader import read_log
from offab.log.source_days import SourceDays
from offab.log.spec import LogSpec
from offab.pipeline import artifacts
from offab.pipeline.online_assignments import read_assignments, uses_assignments
from offab.pipeline.run import Run
from offab.sources.base import Partition


def read_routed_rows(
    run: Run, partition: Partition, source_days: SourceDays | None = None
) -> Iterator[pa.Table]:
    """Yield the tables of `read_log`, after `route_rows` if the run has online tests.

    With `online.assignments`, each row first gets the arm of its user.
    """
    settings, spec, tests = run.plan.settings, run.log_spec, run.plan.online_tests
    arm_column = get_arm_column(settings.production, settings.online)
    assignments = load_assignments(run)
    if not (arm_column and (tests or assignments)):
        return read_log(spec, partition, source_days)
    # Rows from before the first test may lack the column. Production served them.
    spec = replace(
        spec,
        label_columns=[name for name in spec.label_columns if name != arm_column],
        optional_label_columns=[*spec.optional_label_columns, arm_column],
    )
    tables = read_log(spec, partition, source_days)
    if assignments:
        tables = (
            set_assigned_arms(rows, assignments.lookup_arms(rows), settings.production)
            for rows in tables
        )
    return filter(
        len, (route_rows(rows, arm_column, settings.production, tests) for rows in tables)
    )


def load_assignments(run: Run) -> Assignments | None:
    """Return `online.assignments`, read once for a cache entry; None if the run doesn't use it."""
    if not uses_assignments(run.project, run.plan.online_tests):
        return None
    return run.load_or_compute(
        artifacts.ASSIGNMENTS, lambda: read_assignments(run.project, run.day, run.plan.online_tests)
    )


def iter_value_counts(
    project: Project, column: str, first_day: dt.date, last_day: dt.date
) -> Iterator[Counter[str]]:
    """Yield the row count of each value of `column`, for each chunk, newest partition first."""
    if first_day > last_day:
        return
    log = project.settings.log
    changes: dict[str, object] = {
        "columns": Columns(**dict(log.columns) | {"user_id": None, "request_id": None}),
        "window_days": log.window_days and (last_day - first_day).days + 1,
        "responses": {},
        "anonymous_users": [],
        "pool": None,
    }
    spec = LogSpec(
        log.model_copy(update=changes), project.root, last_day, {}, optional_label_columns=[column]
    )
    for partition in reversed(spec.list_partitions(spec.settings, spec.window)):
        for rows in read_log(spec, partition):
            if column in rows.column_names:
                pairs = pc.value_counts(rows[column].cast(pa.string())).to_pylist()
                yield Counter({pair["values"]: pair["counts"] for pair in pairs})
