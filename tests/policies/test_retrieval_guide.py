"""Runs the examples of docs/replace-retrieval.md, in order, with the library implicit."""

from pathlib import Path

import pytest

from offab.results import RunResult
from tests.policies.guides import run_guide


@pytest.mark.services
@pytest.mark.filterwarnings("ignore:::implicit")
def test_the_guide_ends_in_a_promotion_that_the_log_alone_cannot_give(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, results = run_guide("replace-retrieval.md")
    files = Path(".offab/runs").glob("*/retrieval/result.json")
    runs = [RunResult.model_validate_json(file.read_text()) for file in files]
    offline, screened = sorted(runs, key=lambda run: run.date)
    assert len(offline.retrieval) == 3
    assert {decision.verdict for decision in offline.decisions} <= {"review", "hold"}
    assert "outside production's pool" in " ".join(results[1].stdout.split())
    assert not screened.screening.alerts
    assert {decision.candidate: decision.verdict for decision in screened.decisions}[
        "als-8"
    ] == "promote"
    assert "als-8" in results[-1].stdout
