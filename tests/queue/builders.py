"""Builders of minimal projects, run results and test progress."""

import datetime as dt
from itertools import count

import sqlalchemy as sa
import yaml

from offab.config.project import Project
from offab.queue import STATES, Queue, apply_run, tables
from offab.results import Decision, Estimate, OnlineTest, Provenance, Reason, RunResult
from offab.results.online import OnlineEffect, OnlineProgress
from offab.results.screening import ScreeningForecast
from offab.storage import archive

UNSAFE_NAMES = [
    "<script>alert(1)</script>",
    "'; drop table offab_entries; --",
    "=1+1",
    "../a/b?c#d%20",
]
METRICS = {
    "click": {"role": "goal", "kind": "binary"},
    "order": {"role": "guardrail", "margin": 0.02},
    "dwell": {"role": "watch"},
}
_run_counter = count()


def make_project(directory, direction="up", approve=(), arms=None, **queue):
    directory.mkdir(parents=True, exist_ok=True)
    settings = {
        "log": {"path": "logs/*.parquet"},
        "metrics": {"click": {"role": "goal", "direction": direction}, "order": METRICS["order"]},
        "production": {"kind": "logged", "column": "propensity"},
        "gate": {"approve": list(approve)},
        "online": {"column": arms},
        "queue": queue,
    }
    (directory / "offab.yaml").write_text(yaml.safe_dump(settings))
    return Project.load(directory)


def make_decision(candidate, verdict="promote", uplift=0.004, version="1", code=None, **fields):
    defaults = {
        "estimator": "dr",
        "reasons": [Reason(code=code or verdict, message=f"The gate says {code or verdict}.")],
        "uplift_low": uplift - 0.002,
        "uplift_high": uplift + 0.002,
        "expected_uplift": 0.8 * uplift,
        "online_test": OnlineTest(users_per_group=12_000, days=6),
    }
    identity = {"candidate": candidate, "version": version}
    return Decision(verdict=verdict, uplift=uplift, **identity, **defaults | fields)


def make_result(
    *decisions,
    day=1,
    batch="sweep",
    direction="up",
    run_id=None,
    dry_run=False,
    tags=None,
    **fields,
):
    """`tags` holds the tags of each candidate, and of production, by name."""
    run_index, tags = next(_run_counter), tags or {}
    return RunResult(
        run_id=run_id or f"run-{run_index}",
        project="shop",
        batch=batch,
        date=dt.date(2026, 2, 28) + dt.timedelta(days=day),
        started_at=dt.datetime(2026, 6, 1, tzinfo=dt.UTC) + dt.timedelta(seconds=run_index),
        dry_run=dry_run,
        rows=1000,
        users=100,
        goal="click",
        directions={"click": direction},
        top=5,
        production={"click": 0.05},
        estimates=[
            Estimate(candidate=d.candidate, metric="click", estimator=name, uplift=d.uplift * share)
            for d in decisions
            for name, share in (("dr", 1), ("ncis", 0.5))
        ],
        decisions=list(decisions),
        provenance=Provenance(
            code_version="test",
            seed=0,
            settings={"metrics": METRICS, "production": {"tags": tags.get("production", {})}},
            candidates={
                d.candidate: {"kind": "scores", "path": f"{day}.parquet"}
                | ({"tags": tags[d.candidate]} if d.candidate in tags else {})
                for d in decisions
            },
        ),
        **fields,
    )


def apply_decisions(project, *decisions, **options):
    return apply_run(project, make_result(*decisions, **options))


def make_progress(entry, day, status="running", alerts=(), guardrail="kept"):
    """Return progress with an uplift of +10% of the control's value."""
    effect = {"control": 0.04, "uplift": 0.004, "uplift_low": 0.001, "uplift_high": 0.007}
    return OnlineProgress(
        **entry.model_dump(include={"candidate", "version", "arm"}),
        date=dt.date(2026, 3, day),
        last_day=dt.date(2026, 3, day),
        status=status,
        control="control",
        days=4,
        users=8_100,
        control_users=8_200,
        effects=[
            OnlineEffect(metric="click", role="goal", status="better", **effect),
            OnlineEffect(metric="order", role="guardrail", status=guardrail, **effect),
        ],
        alerts=[Reason(code=code, message=f"The run found {code}.") for code in alerts],
        message=f"The test is {status}.",
    )


def get_states(project):
    return {entry.candidate: entry.state for entry in Queue.open(project).entries(STATES)}


def drop_tables(queue):
    with sa.create_engine(queue.database.url, poolclass=sa.NullPool).begin() as connection:
        for table in (*tables.metadata.tables, tables.VERSION_TABLE):
            connection.exec_driver_sql(f"DROP TABLE IF EXISTS {table}")


def store_screenable_result(project, *decisions):
    """Archive a result from which a screening test can be sized."""
    forecast = ScreeningForecast(
        design_effects=[0.5, 0.8], relative_variances={7: 4e-5, 14: 1e-5}, daily_total=1_000
    )
    result = make_result(*decisions, screening_forecast=forecast)
    directory = archive.get_run_directory(project, result.run_id, result.batch)
    directory.write(archive.RESULT, result.model_dump_json())
    return result
