import json
import os
import subprocess
import sys

import pandas as pd
import pytest
import yaml

from offab import InputError, pipeline
from offab.config.project import Project
from offab.pipeline import TaskShare
from offab.storage import archive
from tests.pipeline.exact_propensities import LOG_WITH_PROPENSITIES
from tests.pipeline.shop import BETTER, LOG, PRODUCTION, WORSE, evaluate
from tests.pipeline.shop_project import (
    DAY,
    make_command_runner,
    make_scores_policy,
    write_shop_project,
)


@pytest.fixture
def shop(tmp_path):
    return write_shop_project(tmp_path)


@pytest.fixture
def run_offab(monkeypatch, capsys):
    return make_command_runner(monkeypatch, capsys)


def test_a_run_queues_its_winner_once_and_agrees_with_the_api(run_offab, shop):
    arguments = "run", shop, "--batch", "x", "--date", DAY
    output = json.loads(run_offab(*arguments, "--dry-run", "--json"))
    assert json.loads(run_offab("queue", "list", shop, "--json")) == []
    assert "promote" in run_offab(*arguments)
    run_offab(*arguments)
    queue = json.loads(run_offab("queue", "list", shop, "--json"))
    assert [(entry["candidate"], entry["state"]) for entry in queue] == [("b", "queued")]
    api = evaluate(b=BETTER.as_scores(), w=WORSE.as_scores()).estimates
    pd.testing.assert_frame_equal(pd.DataFrame(output["estimates"])[api.columns], api)
    assert list((shop / ".offab/work").iterdir()) == []


def test_a_failed_run_leaves_the_queue_and_earlier_runs_alone(run_offab, shop):
    arguments = "run", shop, "--batch", "x", "--date", DAY
    run_offab(*arguments)
    files = [shop / ".offab/queue.db", *shop.glob(".offab/runs/*/*/*")]
    contents = {file: file.read_bytes() for file in files}
    PRODUCTION.to_table().query("item_id != 2").to_parquet(shop / "a.parquet")
    assert "probability of 0" in run_offab(*arguments, status=2)
    assert all(file.read_bytes() == content for file, content in contents.items())
    assert "probability of 0" in archive.list_outcomes(Project.load(shop))[-1].message


def test_the_version_follows_the_files_content(run_offab, shop):
    def run_and_get_version():
        output = run_offab("run", shop, "--batch", "x", "--date", DAY, "--json")
        return next(d["version"] for d in json.loads(output)["decisions"] if d["candidate"] == "b")

    first = run_and_get_version()
    os.utime(shop / "b.parquet", (1, 1))
    assert run_and_get_version() == first
    BETTER.to_table().eval("score = score * 2").to_parquet(shop / "b.parquet")
    assert run_and_get_version() != first


def test_propensities_come_in_the_logs_order(run_offab, shop):
    (shop / "w.parquet").unlink()
    run_offab("propensities", shop, "--batch", "x", "--date", DAY, "--out", shop / "p.parquet")
    propensities = pd.read_parquet(shop / "p.parquet")
    pd.testing.assert_frame_equal(propensities[LOG.columns], LOG, check_dtype=False)
    assert propensities[["production", "b"]].to_numpy() == pytest.approx(
        LOG_WITH_PROPENSITIES[["a", "b"]].to_numpy(), rel=1e-5
    )
    assert propensities["w"].isna().all()
    assert not (shop / ".offab").exists()


def test_check_finds_the_logs_last_day_and_each_bad_candidate(run_offab, shop):
    assert "up to 2026-03-04, production, and 2 of 2" in run_offab("check", shop)
    WORSE.to_table().query("user_id > 3").to_parquet(shop / "w.parquet")
    assert "candidate w: w.parquet has nothing for" in run_offab("check", shop, status=2)
    assert not (shop / ".offab").exists()


def test_notes_on_the_logs_quality_reach_the_terminal(run_offab, shop):
    LOG.query("position > 1").to_parquet(shop / "log.parquet")
    assert "is never 1" in run_offab("check", shop)
    assert "is never 1" in run_offab("run", shop, "--batch", "x", "--date", DAY)


def test_reviews_share_their_assumption_and_compare_gives_their_difference(run_offab, shop):
    near_duplicates = {
        "b": make_scores_policy("b"),
        "warm": make_scores_policy("b") | {"temperature": 1.6},
    }
    (shop / "batches/x.yaml").write_text(yaml.safe_dump({"candidates": near_duplicates}))
    output = " ".join(run_offab("run", shop, "--batch", "x", "--date", DAY).split())
    assert output.count("Before you approve") == 1
    assert "Before you approve b, warm:" in output
    [result] = archive.list_outcomes(Project.load(shop))
    comparison = json.loads(run_offab("compare", shop, "b", "warm", "--json"))
    assert comparison["uplift"] == pytest.approx(
        result.decisions[0].uplift - result.decisions[1].uplift
    )
    assert 0 < comparison["uplift_low"] < comparison["uplift"] < comparison["uplift_high"]


def test_explore_trades_cost_against_evidence(run_offab, shop):
    explore = "explore", shop, "--batch", "x", "--date", DAY
    today, *options = json.loads(run_offab(*explore, "--json"))
    greedy = [option for option in options if "epsilon" in option["policy"]]
    warm = [option for option in options if "temperature" in option["policy"]]
    assert (today["cost"], today["policy"]) == (0, {})
    assert [o["cost"] for o in warm] == sorted(o["cost"] for o in warm)
    assert warm[-1]["detectable"]["w"] < (greedy[0]["detectable"]["w"] or 1)
    (decision,) = evaluate(b=BETTER.as_scores()).result.decisions
    error = (decision.uplift_high - decision.uplift) / 1.96 / LOG.click.mean()
    assert today["detectable"]["b"] == pytest.approx(2.8 * error, rel=0.4)
    assert "as today" in run_offab(*explore)


def test_a_retry_reuses_finished_shards_and_never_stale_ones(shop, monkeypatch):
    monkeypatch.setattr("offab.storage.partitioning.SHARD_ROWS", 3_000)
    project = Project.load(shop)

    def plan_run(run_id="retried"):
        return pipeline.plan_run(project, "x", DAY, dry_run=True, run_id=run_id)

    run = plan_run()
    pipeline.prepare_run(run)
    pipeline.fit_reward_model(run)
    pipeline.simulate_propensities(run, TaskShare(0, 2))
    modification_times = {
        file: file.stat().st_mtime_ns for file in shop.glob(".offab/work/*/statistics/*")
    }
    assert len(modification_times) == 2
    pipeline.estimate_run(plan_run())
    assert modification_times == {file: file.stat().st_mtime_ns for file in modification_times}
    assert (
        pipeline.gate_candidates(run).estimates
        == pipeline.run_pipeline(plan_run("clean")).estimates
    )

    stale = plan_run("stale")
    WORSE.to_table().to_parquet(shop / "b.parquet")
    assert plan_run("stale").url != stale.url
    changed = next(d for d in pipeline.run_pipeline(stale).decisions if d.candidate == "b")
    assert "changed after the run began" in changed.reasons[0].message


def test_old_working_files_are_removed(shop):
    project = Project.load(shop)
    old, recent = (pipeline.plan_run(project, "x", DAY) for _ in range(2))
    old.work_directory.write("started", "2020-01-01T00:00:00+00:00")
    pipeline.plan_run(project, "x", DAY)
    assert not old.work_directory.exists("plan.json")
    assert recent.work_directory.exists("plan.json")


def test_too_many_segment_values_are_refused():
    with pytest.raises(InputError, match="'user_id', which has more than 50 values"):
        evaluate(settings={"segments": ["user_id"]}, b=BETTER.as_scores())


def test_help_loads_none_of_the_numeric_stack():
    code = "import sys, offab.cli, offab.pipeline; print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"numpy", "pandas", "pyarrow", "numba", "sklearn", "airflow"} & set(
        process.stdout.split()
    )


def test_three_rows(run_offab, tmp_path):
    (tmp_path / "log.csv").write_text(
        "request_id,user_id,position,item_id,click,a,b\n"
        "1,u,1,x,0,0.8,0.2\n1,u,2,y,1,0.6,0.2\n1,u,3,z,1,0.7,0.9\n"
    )
    (tmp_path / "offab.yaml").write_text(
        "log: {path: log.csv}\nmetrics: {click: {role: goal}}\n"
        "production: {kind: logged, column: a}\nestimators: {cap: 1}"
    )
    (tmp_path / "batches").mkdir()
    (tmp_path / "batches/x.yaml").write_text("candidates: {b: {kind: logged, column: b}}")
    result = json.loads(run_offab("run", tmp_path, "--batch", "x", "--json"))
    values = {row["estimator"]: row["value"] for row in result["estimates"]}
    expected = {"is": 0.539683, "cis": 0.444444, "snips": 0.866242, "ncis": 0.842105}
    assert {name: values[name] for name in expected} == pytest.approx(expected, abs=5e-7)
    assert result["production"]["click"] == pytest.approx(2 / 3)
    assert (result["decisions"][0]["verdict"], result["estimates"][0]["uplift_low"]) == (
        "unreliable",
        None,
    )
