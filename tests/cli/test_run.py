"""`offab run` as the gate of a CI job."""

import json

import pytest
import yaml

from offab.config.project import Project
from offab.queue import Queue
from offab.storage import archive
from tests.pipeline.shop_project import (
    DAY,
    make_command_runner,
    make_scores_policy,
    write_shop_project,
)


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "shop").mkdir()
    return write_shop_project(tmp_path / "shop")


@pytest.fixture
def run_shop(shop, monkeypatch, capsys):
    run_offab = make_command_runner(monkeypatch, capsys)
    return lambda *options, **kwargs: run_offab("run", shop, "--date", DAY, *options, **kwargs)


def write_batch(file, model, **settings):
    file.write_text(yaml.safe_dump({"candidates": {model: make_scores_policy(model)}, **settings}))


def test_require_sets_the_exit_status_for_a_batch_file(run_shop, shop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_batch(tmp_path / "x.yaml", "b")  # without trained_until, the best verdict is `review`
    assert "`promote`" in run_shop("--batch", "x.yaml", "--require", "promote", status=3)
    [stored] = archive.list_outcomes(Project.load(shop))
    # The project's own batch `x` keeps its verdicts.
    assert (stored.batch, stored.decisions[0].verdict) == ("x.yaml", "review")
    run_shop("--batch", "x.yaml", "--require", "review")
    assert "doesn't exist" in run_shop("--batch", "missing.yaml", status=2)


def test_without_a_batch_it_evaluates_every_active_one(run_shop, shop):
    write_batch(shop / "batches/losers.yaml", "w")
    write_batch(shop / "batches/paused.yaml", "b", active=False)
    results = json.loads(run_shop("--json", "--require", "review"))
    assert [result["batch"] for result in results] == ["losers", "x"]
    assert results[1]["queue"]["queued"] == ["b"]


def test_a_withdrawn_version_does_not_meet_require(run_shop, shop):
    run_shop("--batch", "x", "--require", "promote")
    Queue.open(Project.load(shop)).withdraw("b", by="ana", reason="Too slow to serve")
    for options in ([], ["--dry-run"]):
        run_shop("--batch", "x", "--require", "promote", *options, status=3)


def test_two_files_with_one_batch_name_are_refused(run_shop, shop):
    write_batch(shop / "batches/x.yml", "w")
    assert "are both the batch 'x'" in run_shop(status=2)


def test_an_invalid_batch_fails_the_command_and_stops_no_other(run_shop, shop):
    (shop / "batches/broken.yaml").write_text("candidates: {}")
    assert "Batch broken" in run_shop("--require", "promote", status=2)
    assert [outcome.batch for outcome in archive.list_outcomes(Project.load(shop))] == ["x"]
    for file in (shop / "batches").iterdir():
        file.unlink()
    assert "no active batch" in run_shop(status=2)
