"""Runs the examples of docs/two-stage.md, in order."""

from tests.policies.guides import run_guide


def test_the_guides_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables, [run, _] = run_guide("two-stage.md")
    assert "diverse" in run.stdout and "unreliable" not in run.stdout
    assert variables["result"].decisions.candidate.tolist() == ["ranker", "buys"]
    assert variables["result"].baseline["click"] > 0
