import csv
import datetime as dt

import pandas as pd
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from offab.cli import app
from offab.errors import InputError
from offab.report import export
from offab.results import RunFailure
from offab.storage import archive
from tests.queue.builders import make_decision, make_project, make_result


@pytest.fixture
def project(tmp_path):
    project = make_project(tmp_path / "shop")
    unreliable = make_decision("=1+1", "unreliable").model_copy(
        update={"uplift_low": None, "reasons": []}
    )
    runs = [
        make_result(make_decision("a"), unreliable, run_id="monday", baseline={"click": 0.08}),
        make_result(make_decision("a", "review", assumptions=["x", "y"]), day=2, batch="other"),
        RunFailure(**make_result(day=3).model_dump(), message="Bad log."),
    ]
    for run in runs:
        archive.write_outcome(archive.get_run_directory(project, run.run_id, run.batch), run, "")
    return project


def run_export(project, output_directory, *options):
    arguments = ["export", str(project.root), "--out", str(output_directory), *options]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_every_run_is_exported_to_both_tables(project, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_MIN_ROW_GROUP_SIZE", 2)
    stdout = run_export(project, tmp_path / "out")
    estimates = pd.read_parquet(tmp_path / "out" / "estimates.parquet")
    decisions = pq.read_table(tmp_path / "out" / "decisions.parquet").to_pylist()

    assert "6 rows" in stdout and "3 rows" in stdout
    keys = ["project", "batch", "date", "run_id", "candidate", "metric", "estimator"]
    first = ("shop", "sweep", dt.date(2026, 3, 1), "monday", "a", "click", "ncis")
    row = estimates.set_index(keys).loc[first]
    assert (row.uplift, row.baseline, row.relative_uplift) == (0.002, 0.08, 0.025)
    assert [(row["verdict"], row["reason_code"], row["assumptions"]) for row in decisions] == [
        ("review", "review", "x,y"),
        ("promote", "promote", None),
        ("unreliable", None, None),
    ]


def test_csv_has_unquoted_nulls_and_escaped_formulas(project, tmp_path):
    run_export(project, tmp_path, "--format", "csv", "--batch", "sweep")
    text = (tmp_path / "decisions.csv").read_text()
    rows = list(csv.DictReader(text.splitlines()))
    assert [(row["candidate"], row["date"]) for row in rows] == [
        ("a", "2026-03-01"),
        ("'=1+1", "2026-03-01"),
    ]
    assert rows[1]["uplift_low"] == "" and '""' not in text


@pytest.mark.parametrize(("since", "rows"), [("2026-03-02", 1), ("2026-03-09", 0)])
def test_schema_does_not_depend_on_the_runs(project, tmp_path, since, rows):
    run_export(project, tmp_path, "--since", since)
    table = pq.read_table(tmp_path / "decisions.parquet")
    assert (table.schema, table.num_rows) == (export.DECISIONS_SCHEMA, rows)


def test_corrupt_run_is_logged_and_other_runs_are_exported(project, tmp_path, caplog):
    archive.get_run_directory(project, "monday", "sweep").write(archive.RESULT, "{")
    assert "decisions.parquet: 1 row" in run_export(project, tmp_path)
    assert "monday" in caplog.text


def test_file_name_is_rejected_as_the_output_directory(project, tmp_path):
    with pytest.raises(InputError, match="Set --out to a directory"):
        run_export(project, tmp_path / "runs.csv")


def test_unknown_batch_leaves_an_earlier_export_unchanged(project, tmp_path):
    run_export(project, tmp_path)
    with pytest.raises(InputError, match="Did you mean 'sweep'"):
        run_export(project, tmp_path, "--batch", "swep")
    assert pq.read_table(tmp_path / "decisions.parquet").num_rows == 3
