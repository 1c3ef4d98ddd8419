"""Plans a run on tables in memory."""

import json

from offab import pipeline
from offab.config.project import Project
from offab.pipeline.planning import find_last_logged_day


def plan_table_run(directory, rows, log=(), candidates=None, **settings):
    """Write a project whose log is `rows`, and plan a run. The policies default to uniform."""
    rows.to_parquet(directory / "log.parquet")
    settings = {
        "log": {"path": "log.parquet", **dict(log)},
        "metrics": {"click": {"role": "goal"}} | settings.pop("metrics", {}),
        "production": {"kind": "uniform"},
    } | settings
    batch = {"trained_until": "earlier", "candidates": candidates or {"a": {"kind": "uniform"}}}
    (directory / "offab.yaml").write_text(json.dumps(settings))
    (directory / "batches").mkdir(exist_ok=True)
    (directory / "batches/b.yaml").write_text(json.dumps(batch))
    project = Project.load(directory)
    return pipeline.plan_run(project, "b", find_last_logged_day(project))
