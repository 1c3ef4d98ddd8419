"""Builds a small log, and reads and checks it."""

import json
from datetime import date
from functools import reduce
from operator import add

import numpy as np
import pandas as pd

from offab import pipeline
from offab.config.base import validate_settings
from offab.config.log import LogSettings
from offab.config.metrics import Metric
from offab.config.project import Project
from offab.log.attribution import append_responses, attribute_responses
from offab.log.impressions import Impressions
from offab.log.partitions import list_log_partitions
from offab.log.reader import read_log
from offab.log.spec import LogSpec
from offab.pipeline.log_layout import load_log_layout
from offab.quality.findings import Findings
from offab.quality.shard import check_rows
from offab.quality.verdict import evaluate_findings
from offab.sources.parsing import with_columns
from offab.storage.partitioning import BUCKET_COUNT
from offab.storage.spill import concat_tables, read_spill

LAST_DAY = date(2026, 3, 3)
POSITION_COUNT = 3
START, HOUR = pd.Timestamp("2026-03-01", tz="UTC"), pd.Timedelta(hours=1)


def make_log(request_count=120, seed=0):
    """Return three days of requests, each showing 3 of 8 items at random."""
    rng = np.random.default_rng(seed)
    seconds = np.sort(rng.choice(3 * 86_400, request_count, replace=False)).repeat(POSITION_COUNT)
    rows = len(seconds)
    return pd.DataFrame(
        {
            "timestamp": START + pd.to_timedelta(seconds, "s"),
            "request_id": np.arange(request_count).repeat(POSITION_COUNT),
            "user_id": rng.integers(request_count // 3, size=request_count).repeat(POSITION_COUNT),
            "position": np.tile(np.arange(1, POSITION_COUNT + 1), request_count),
            "item_id": rng.random((request_count, 8)).argsort()[:, :POSITION_COUNT].ravel(),
            "click": (rng.random(rows) < 0.3).astype(int),
            "p": np.full(rows, 0.125),
        }
    )


def as_requests(log):
    """Return one row per request, with a list for each column that differs by item."""
    by_request = log.groupby(["timestamp", "request_id", "user_id"], as_index=False)
    return by_request.agg(items=("item_id", list), click=("click", list), p=("p", list))


def write_days(log, directory, name):
    for day, rows in log.groupby(log.timestamp.dt.date):
        path = directory / name.format(date=day)
        path.parent.mkdir(parents=True, exist_ok=True)
        rows.to_parquet(path, index=False)


def make_click_events(log, delay=HOUR / 12):
    clicks = log.loc[log.click == 1, ["timestamp", "request_id", "user_id", "position", "item_id"]]
    return clicks.assign(timestamp=clicks.timestamp + delay)


def write_log_with_events(directory, log, events, metric="click", **responses):
    write_days(log.drop(columns="click"), directory, "shown/{date}")
    events.to_csv(directory / "events.csv")
    responses = {"path": "events.csv", "within_hours": 1} | responses
    return {"path": "shown/{date}", "window_days": 3, "responses": {metric: responses}}


def to_nested_records(log):
    """Return one record per request. The request and its items both have an `id`."""
    return [
        {
            "id": request,
            "timestamp": str(timestamp),
            "context": {"user": {"id": user}},
            "shown": [
                {"id": item, "click": click, "model": {"p": p}}
                for item, click, p in zip(items, clicks, propensities, strict=True)
            ],
        }
        for timestamp, request, user, items, clicks, propensities in as_requests(log).itertuples(
            index=False
        )
    ]


def make_log_spec(root, log, last_day=LAST_DAY, metrics=None, propensities=("p",), **columns):
    settings = validate_settings(LogSettings, {"path": log} if isinstance(log, str) else log, "log")
    kinds = metrics or {"click": None}
    metrics = {name: Metric(role="watch", kind=kind) for name, kind in kinds.items()}
    return LogSpec(settings, root, last_day, metrics, propensities, **columns)


def read_tables(spec):
    partitions = list_log_partitions(spec)
    attributions = attribute_responses(spec, partitions)
    return [
        append_responses(table, attributions)
        for partition in partitions
        for table in read_log(spec, partition)
    ]


def to_frame(table):
    """Return a data frame with ids as text, whatever their type in the file."""
    ids = [name for name in table.column_names if name.endswith("_id")]
    table = with_columns(table, **{name: table[name].cast("str") for name in ids})
    return table.select([name for name in table.column_names if name[0] != "_"]).to_pandas()


def read_canonical_log(*args, **options):
    """Return the canonical log, in an order that is independent of the source."""
    tables = read_tables(make_log_spec(*args, **options))
    frame = pd.concat(map(to_frame, tables))
    frame = frame[sorted(frame)]
    order = [name for name in ("timestamp", "request_id", "position") if name in frame]
    return frame.sort_values(order, kind="stable").reset_index(drop=True)


def run_quality_checks(*args, **options):
    """Return the checks by name, and the error message if one failed."""
    spec = make_log_spec(*args, **options)
    tables = read_tables(spec)
    shards = [concat_tables(tables)] if any(map(len, tables)) else []
    findings = reduce(add, (check_rows(spec, shard) for shard in shards), Findings())
    attributions = attribute_responses(spec, list_log_partitions(spec))
    findings.match_counts = {
        metric: attribution.match_counts for metric, attribution in attributions.items()
    }
    checks, message = evaluate_findings(
        spec, Findings.model_validate_json(findings.model_dump_json())
    )
    return {check.name: check for check in checks}, message


def plan_log_run(root, *files, **log):
    """Plan a run whose log has one file for each data frame in `files`."""
    for index, table in enumerate(files):
        table.to_parquet(root / f"log{index}.parquet", index=False)
    settings = {
        "log": {"path": "log*.parquet", **log},
        "metrics": {"click": {"role": "goal"}},
        "production": {"kind": "logged", "column": "p"},
    }
    (root / "offab.yaml").write_text(json.dumps(settings))
    (root / "batches").mkdir(exist_ok=True)
    (root / "batches/b.yaml").write_text("candidates: {same: {kind: uniform}}")
    return pipeline.plan_run(Project.load(root), "b", LAST_DAY)


def extract_log(root, *files, **log):
    """Extract and check the log, and return its layout and impressions."""
    run = plan_log_run(root, *files, **log)
    pipeline.extract_logs(run)
    pipeline.check_shards(run)
    pipeline.require_quality(run)
    layout = load_log_layout(run)
    return layout, Impressions.from_unsorted_table(
        concat_tables(read_spill(run.work_directory, layout.files, (0, BUCKET_COUNT)))
    )
