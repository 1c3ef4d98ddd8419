"""Stored runs as flat tables with fixed columns, for a warehouse or a dashboard."""

import datetime as dt
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from offab.config.batch import find_batch_files
from offab.config.project import Project
from offab.errors import InputError, format_suggestion, remove_examples
from offab.report.csv_writer import format_csv
from offab.results import Decision, RunResult
from offab.storage import archive
from offab.storage.files import open_atomic

FileFormat = Literal["parquet", "csv"]
Row = dict[str, Any]
_MIN_ROW_GROUP_SIZE = 50_000


def _make_fields(data_type: pa.DataType, names: str) -> list[pa.Field]:
    return [pa.field(name, data_type) for name in names.split()]


_RUN_FIELDS = [
    *_make_fields(pa.string(), "project batch"),
    pa.field("date", pa.date32()),
    pa.field("run_id", pa.string()),
    pa.field("started_at", pa.timestamp("us", "UTC")),
    pa.field("dry_run", pa.bool_()),
]
_UPLIFT_FIELDS = _make_fields(
    pa.float64(), "baseline uplift uplift_low uplift_high relative_uplift"
)
ESTIMATES_SCHEMA = pa.schema(
    [
        *_RUN_FIELDS,
        *_make_fields(pa.string(), "candidate version metric direction estimator"),
        *_make_fields(pa.float64(), "value production"),
        *_UPLIFT_FIELDS,
    ]
)
DECISIONS_SCHEMA = pa.schema(
    [
        *_RUN_FIELDS,
        *_make_fields(pa.string(), "candidate version verdict goal direction estimator"),
        *_UPLIFT_FIELDS,
        *_make_fields(pa.float64(), "expected_uplift chance_better p_value"),
        *_make_fields(pa.int64(), "rank rows users users_per_group test_days more_days"),
        *_make_fields(
            pa.string(), "reason_code reason assumptions broken_guardrails sweep parameters"
        ),
    ]
)


def export_runs(
    project: Project,
    output_directory: Path,
    file_format: FileFormat = "parquet",
    *,
    batch: str | None = None,
    since: dt.date | None = None,
) -> dict[Path, int]:
    """Write the tables `estimates` and `decisions`, newest run first; return their row counts.

    One run is in memory at a time, and each file is written atomically.

    Raises:
        InputError: `batch` has neither a file nor a stored run. Nothing is written.
    """
    if batch is not None and batch not in (batch_files := find_batch_files(project)):
        known_batches = sorted({*batch_files, *archive.list_batch_names(project)})
        if batch not in known_batches:
            raise InputError(
                f"No batch file or stored run has the name '{batch}'. "
                f"{format_suggestion(batch, known_batches)}"
            )
    tables = {
        output_directory / f"estimates.{file_format}": (ESTIMATES_SCHEMA, _iter_estimate_rows),
        output_directory / f"decisions.{file_format}": (DECISIONS_SCHEMA, _iter_decision_rows),
    }
    row_counts = dict.fromkeys(tables, 0)
    with ExitStack() as stack:
        writers = {
            path: stack.enter_context(
                (_open_csv_writer if file_format == "csv" else _open_parquet_writer)(path, schema)
            )
            for path, (schema, _) in tables.items()
        }
        for run in archive.iter_outcomes_newest_first(project, batch):
            if since and run.date < since:
                break
            if isinstance(run, RunResult):
                for path, (_, iter_rows) in tables.items():
                    rows = list(iter_rows(run))
                    writers[path](rows)
                    row_counts[path] += len(rows)
    return row_counts


def _iter_estimate_rows(run: RunResult) -> Iterable[Row]:
    versions = {decision.candidate: decision.version for decision in run.decisions}
    for estimate in run.estimates:
        extra_columns = {
            "version": versions.get(estimate.candidate),
            "production": run.production.get(estimate.metric),
        }
        yield (
            _make_common_columns(run, estimate.metric, estimate.uplift)
            | dict(estimate)
            | extra_columns
        )


def _iter_decision_rows(run: RunResult) -> Iterable[Row]:
    for decision in run.decisions:
        common_columns = _make_common_columns(run, run.goal, decision.uplift)
        run_columns = {"goal": run.goal, "rows": run.rows, "users": run.users}
        yield common_columns | run_columns | dict(decision) | _flatten_decision(decision)


def _flatten_decision(decision: Decision) -> Row:
    reason, test = next(iter(decision.reasons), None), decision.online_test
    broken_metrics = [
        guardrail.metric for guardrail in decision.guardrails if guardrail.status == "broken"
    ]
    return {
        "reason_code": reason and reason.code,
        "reason": reason and remove_examples(reason.message),
        "assumptions": ",".join(decision.assumptions) or None,
        "broken_guardrails": ",".join(broken_metrics) or None,
        "parameters": json.dumps(decision.parameters) if decision.parameters else None,
        "users_per_group": test and test.users_per_group,
        "test_days": test and test.days,
    }


def _make_common_columns(run: RunResult, metric: str, uplift: float | None) -> Row:
    baseline = run.get_baseline_value(metric)
    return {field.name: getattr(run, field.name) for field in _RUN_FIELDS} | {
        "direction": run.directions.get(metric),
        "baseline": baseline,
        "relative_uplift": uplift / abs(baseline) if baseline and uplift is not None else None,
    }


@contextmanager
def _open_csv_writer(path: Path, schema: pa.Schema) -> Iterator[Callable[[list[Row]], object]]:
    names = schema.names
    with open_atomic(path) as file:
        file.write(format_csv([names]).encode())
        yield lambda rows: file.write(format_csv(map(row.get, names) for row in rows).encode())


@contextmanager
def _open_parquet_writer(path: Path, schema: pa.Schema) -> Iterator[Callable[[list[Row]], object]]:
    """Yield a function that writes rows, buffered so that small runs share a row group."""
    buffer: list[pa.RecordBatch] = []
    with open_atomic(path) as file, pq.ParquetWriter(file, schema) as writer:

        def flush_buffer() -> None:
            writer.write_table(pa.Table.from_batches(buffer, schema))
            buffer.clear()

        def write_rows(rows: list[Row]) -> None:
            buffer.append(pa.RecordBatch.from_pylist(rows, schema))
            if sum(map(len, buffer)) >= _MIN_ROW_GROUP_SIZE:
                flush_buffer()

        yield write_rows
        flush_buffer()
