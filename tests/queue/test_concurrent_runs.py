"""The queue with the real pipeline."""

import json
import subprocess
import sys

import pytest
import yaml

from offab.config.project import Project
from offab.queue import Queue
from offab.simulator import World, write_project

WINNERS = World(
    users=400, requests=4_000, candidates=4, production_skill=0.3, skills=(0.1, 0.9), click_odds=0.3
)


@pytest.mark.services  # on SQLite too: eight interpreters take a minute of CPU
def test_eight_concurrent_runs_of_one_batch_queue_each_winner_once(tmp_path, location):
    write_project(WINNERS, tmp_path)
    with (tmp_path / "offab.yaml").open("a") as settings:
        yaml.safe_dump({"queue": location}, settings)
    command = [sys.executable, "-m", "offab", "run", tmp_path, "--batch", "sweep", "--json"]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(8)]
    outputs = [run.communicate()[0] for run in runs]

    assert [run.returncode for run in runs] == [0] * 8
    results = list(map(json.loads, outputs))
    winners = sorted(d["candidate"] for d in results[0]["decisions"] if d["verdict"] == "promote")
    queue = Queue.open(Project.load(tmp_path))
    assert len(winners) >= 2
    assert sorted(entry.candidate for entry in queue.entries(["queued"])) == winners
    selected = [
        d["candidate"] for d in results[0]["decisions"] if d["verdict"] in ("promote", "review")
    ]
    assert sorted(event.candidate for event in queue.events()) == sorted(selected)
    assert sorted(name for result in results for name in result["queue"]["queued"]) == winners
