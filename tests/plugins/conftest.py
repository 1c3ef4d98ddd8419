from pathlib import Path

import pytest

from offab.report.html import render_report
from offab.results import RunFailure
from offab.storage import archive


@pytest.fixture(autouse=True)
def add_plugins_to_path(monkeypatch):
    """Put plugins/ on sys.path, as Airflow does."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "plugins")


@pytest.fixture(scope="session")
def store_outcome():
    """A function that stores a run's outcome and report, as the publishing step does."""

    def write_outcome(project, outcome):
        directory = archive.get_run_directory(project, outcome.run_id, outcome.batch)
        name = archive.FAILURE if isinstance(outcome, RunFailure) else archive.RESULT
        directory.write(name, outcome.model_dump_json())
        directory.write(archive.REPORT, render_report(outcome))

    return write_outcome
