"""The shop of `tests.pipeline.shop` as a project directory, and a runner for the command."""

import sys
from datetime import date

import pytest
import yaml

from offab.cli import main
from tests.pipeline.shop import BETTER, LOG, PRODUCTION, WORSE

DAY = date(2026, 3, 4)  # the log's last day


def make_scores_policy(name):
    return {"kind": "scores", "path": f"{name}.parquet", "sampling": "softmax"}


def write_shop_project(directory):
    """Write a project whose batch `x` has the better candidate `b` and the worse candidate `w`."""
    LOG.to_parquet(directory / "log.parquet")
    for name, model in {"a": PRODUCTION, "b": BETTER, "w": WORSE}.items():
        model.to_table().to_parquet(directory / f"{name}.parquet")
    settings = {
        "log": {"path": "log.parquet", "window_days": 4},
        "metrics": {"click": {"role": "goal"}},
        "production": make_scores_policy("a"),
    }
    candidates = {name: make_scores_policy(name) for name in "bw"}
    (directory / "offab.yaml").write_text(yaml.safe_dump(settings))
    (directory / "batches").mkdir()
    (directory / "batches/x.yaml").write_text(
        yaml.safe_dump({"trained_until": "earlier", "candidates": candidates})
    )
    return directory


def make_command_runner(monkeypatch, capsys):
    """Return a function that runs `offab` in this process, and asserts its exit status.

    That function returns standard output, or standard error if the expected status isn't 0.
    """

    def run_command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["offab", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output.err if status else output.out

    return run_command
