"""Small simulated projects, and the command's result to compare a DAG's with."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from offab.config.project import Project
from offab.results import RunResult
from offab.simulator import World, write_project
from offab.storage import archive

SMALL = {"users": 600, "requests": 5_000, "candidates": 4, "days": 2}
CLEAR_WINNERS = {"production_skill": 0.3, "skills": (0.1, 0.9), "click_odds": 0.3}
HOOK = """
import dataclasses, json, pathlib

def send(notice):
    with pathlib.Path(__file__).with_name("notices").open("a") as file:
        print(json.dumps(dataclasses.asdict(notice)), file=file)
"""


def install_notification_hook(directory):
    """Return the variables that make Airflow write its notifications into `directory`."""
    (directory / "hook.py").write_text(HOOK)
    (directory / "notices").touch()
    path = filter(None, [str(directory), os.environ.get("PYTHONPATH")])
    return {"OFFAB_NOTIFY": "hook:send", "PYTHONPATH": os.pathsep.join(path)}


def read_notices(directory):
    return [json.loads(line) for line in (directory / "notices").read_text().splitlines()]


def write_small_project(directory, settings=None, **world):
    write_project(World(**SMALL | CLEAR_WINNERS | world), directory)
    edit_yaml(directory / "offab.yaml", settings or {})
    edit_yaml(directory / "batches/sweep.yaml", {"trained_until": "earlier"})
    return directory


def edit_yaml(file, changes):
    content = yaml.safe_load(file.read_text())
    for key, value in changes.items():
        content[key] = content.get(key, {}) | value if isinstance(value, dict) else value
    file.write_text(yaml.safe_dump(content, sort_keys=False))


def read_stored_outcome(directory, run_id):
    [outcome] = archive.list_outcomes(Project.load(directory), run_id)
    return outcome


def assert_same_as_cli(result, directory):
    command = [sys.executable, "-m", "offab", "run", directory, "--batch", result.batch]
    command += ["--date", str(result.date), "--dry-run", "--json"]
    expected = RunResult.model_validate_json(subprocess.check_output(command))
    assert_same(result, expected)


def assert_same(result, expected):
    """Allows for rounding: a kernel loaded from Numba's cache may add in another order."""
    assert any(estimate.uplift for estimate in expected.estimates)
    fields = {"rows", "production", "estimates", "decisions", "diagnostics"}
    actual_leaves, expected_leaves = (
        dict(iter_leaves(run.model_dump(include=fields))) for run in (result, expected)
    )
    assert actual_leaves == {
        path: pytest.approx(leaf, rel=1e-9, abs=1e-13) if isinstance(leaf, float) else leaf
        for path, leaf in expected_leaves.items()
    }


def iter_leaves(tree, path=""):
    if not isinstance(tree, dict | list):
        yield path, tree
        return
    for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from iter_leaves(branch, f"{path}/{key}")
