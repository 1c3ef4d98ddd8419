import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from offab.cli import app
from offab.sessions.shop import Shop

PROJECT = """
log: {path: log.parquet}
metrics: {click: {role: goal}}
production: {kind: uniform}
"""


def run_cli(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write_log():
    """A day, after the sessions, on which each user saw one item at random."""
    rng, users = np.random.default_rng(0), np.arange(3_000)
    log = pd.DataFrame({"request_id": users, "user_id": users.astype(str), "position": 1})
    log["item_id"] = rng.integers(60, size=len(log)).astype(str)
    log["click"] = rng.binomial(1, 0.2, len(log))
    log.assign(timestamp=pd.Timestamp("2026-03-01")).to_parquet("log.parquet")
    return log


def test_from_sessions_to_the_gates_estimates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Shop(items=60).write_sessions(Path("s.jsonl"), 3_000)
    Path("offab.yaml").write_text(PROJECT)
    Path("training.yaml").write_text("epochs: 8\nobjectives: [click, order]")

    assert "300 later ones" in run_cli("pareto train s.jsonl --model m --settings training.yaml")
    front = json.loads(run_cli("pareto evaluate s.jsonl --model m --k 5 --points 5 --json"))
    table = run_cli("pareto evaluate s.jsonl --model m --k 5 --points 5")
    run_cli("pareto export s.jsonl . --model m --k 5 --batch front --groups 3")

    assert (front["sessions"], len(front["points"])) == (300, 5)
    assert f"{front['points'][2]['metrics']['od']['value']:.4f}" in table
    log = write_log()
    run = json.loads(run_cli("run . --batch front --dry-run --json"))
    assert {d["candidate"] for d in run["decisions"]} == {"front-1", "front-2", "front-3"}
    scores = pd.read_parquet("models/front/front-1.parquet").set_index(["user_id", "item_id"])
    odds = np.exp(scores["score"])
    probabilities = log.join(
        odds / odds.groupby("user_id").transform("sum"), on=["user_id", "item_id"]
    )
    (estimate,) = (
        e for e in run["estimates"] if (e["candidate"], e["estimator"]) == ("front-1", "is")
    )
    assert estimate["value"] == pytest.approx(
        (probabilities["score"] * 60 * log["click"]).mean(), rel=1e-3
    )
