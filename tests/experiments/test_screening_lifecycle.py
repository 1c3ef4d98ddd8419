"""A screening test from the command to the queue, through the whole pipeline."""

import copy
import datetime as dt
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

from offab import InputError, Screening
from offab.cli import app
from offab.report.html import render_report
from tests.dags.builders import edit_yaml
from tests.experiments.screening_shop import make_shop, run_day

EXPECTED_VERDICTS = {"good": "promote", "same": "hold", "bad": "reject"}


def invoke_screen(directory, *arguments):
    result = CliRunner().invoke(app, ["screen", str(directory), *arguments], catch_exceptions=False)
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """A test that was served for three days, with a window of two."""
    directory, shop = tmp_path_factory.mktemp("shop"), make_shop(EXPECTED_VERDICTS, 2_000, 700)
    day = shop.write_project(directory, log={"path": "logs/*.parquet", "window_days": 2})
    before = run_day(directory, day)
    plan = invoke_screen(directory, "--batch", "sweep", "--traffic", "0.45", "--top", "3", "--json")
    test = Screening.open(directory).get_latest_test()
    days = [shop.write_day(directory, *shop.assign_users(test)) for _ in range(3)]
    return SimpleNamespace(
        directory=directory, shop=shop, before=before, plan=plan, test=test, days=days
    )


@pytest.fixture
def directory(started, tmp_path):
    return Path(shutil.copytree(started.directory, tmp_path / "shop"))


def get_verdicts(result):
    return {decision.candidate: decision.verdict for decision in result.decisions}


def assert_covers_truth(result, shop):
    truth = shop.compute_uplifts()
    for arm in result.screening.arms:
        effect = arm.effects[0]
        assert effect.uplift_low <= truth[arm.candidate] * effect.baseline <= effect.uplift_high


def test_the_plan_has_equal_arms_and_the_documented_hash(started):
    plan, variables = started.plan, {}
    assert {arm["candidate"]: arm["share"] for arm in plan["arms"]} == dict.fromkeys(
        EXPECTED_VERDICTS, 0.15
    )
    assert plan["days"] in (7, 14, 21, 28)
    assert plan["first_day"] == str(started.days[0])
    page = (Path(__file__).parents[2] / "docs/screening.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], variables)
    arms = [variables["assign_arm"](plan, user) for user in range(2_000)]
    assert arms == [started.test.assign_arm(user) for user in range(2_000)]
    assert arms.count(None) == pytest.approx(1_100, abs=80)


def test_daily_runs_prove_a_gain_and_name_the_arm_to_drop(started, directory):
    assert "promote" not in get_verdicts(started.before).values()
    first = run_day(directory, started.days[0])
    result = run_day(directory, started.days[-1])
    assert get_verdicts(result) == EXPECTED_VERDICTS
    assert (first.screening.days, result.screening.days) == (1, 3)
    assert result.screening.arms_to_drop == ["screen1-bad"]
    assert result.screening.alerts == []
    assert_covers_truth(result, started.shop)
    report = render_report(result)
    assert "Stop serving: screen1-bad." in report
    assert "From the screening test alone" in report
    assert "prove nothing" in render_report(started.before)
    assert "prove nothing" not in report
    assert "Proven better: good." in invoke_screen(directory)
    screening = Screening.open(directory)
    assert [entry.candidate for entry in screening.queue.entries(["queued"])] == ["good"]
    assert [event.action for event in screening.list_events()] == ["started", "decided", "decided"]

    # The proof outlasts the test's rows, and a backfill changes nothing.
    stored = screening.get_latest_test()
    assert run_day(directory, started.days[0]).screening.days == 1
    assert screening.get_latest_test() == stored
    stopped = stored.model_copy(update={"state": "stopped", "last_day": started.days[-1]})
    with screening.queue.begin_write() as repository:
        repository.save_screening_test(stopped, is_new=False)
    shop = copy.deepcopy(started.shop)
    later = run_day(directory, max(shop.write_day(directory) for _ in range(2)))
    assert get_verdicts(later) == EXPECTED_VERDICTS
    assert (later.screening.status, later.screening.days) == ("complete", 3)
    assert "screen1-same" in later.screening.arms_to_drop


@pytest.mark.services
def test_an_unknown_production_with_a_table_of_assignments_proves_it_too(started, directory):
    logs = {path: pd.read_parquet(path) for path in directory.glob("logs/*")}
    exposures = pd.concat(logs.values()).dropna().sort_values("timestamp")
    exposures.drop_duplicates("user_id").to_parquet(directory / "exposures.parquet")
    for path, log in logs.items():
        log.drop(columns="arm", errors="ignore").to_parquet(path)
    settings = yaml.safe_load((directory / "offab.yaml").read_text())
    settings["production"] = {"kind": "unknown"}
    settings["online"] = {"assignments": {"path": "exposures.parquet"}}
    (directory / "offab.yaml").write_text(yaml.safe_dump(settings))
    result = run_day(directory, started.days[-1])
    assert get_verdicts(result) == EXPECTED_VERDICTS
    assert_covers_truth(result, started.shop)


@pytest.mark.services
def test_a_contender_whose_files_changed_is_not_promoted(started, directory):
    table = pd.read_parquet(directory / "models/good.parquet")
    table.assign(score=-table.score).to_parquet(directory / "models/good.parquet")
    with pytest.raises(InputError, match="screen1-good has no lists"):
        Screening.open(directory).write_lists(directory / "unused.parquet")
    result = run_day(directory, started.days[-1])
    assert get_verdicts(result)["good"] != "promote"
    assert set(result.screening.arms_to_drop) == {"screen1-good", "screen1-bad"}
    assert [alert.code for alert in result.screening.alerts] == ["contender_changed"]
    [notice] = [notice for notice in result.notices if "prove nothing" in notice.message]
    assert notice.message.startswith("This concerns only the candidates that no screening test")


@pytest.mark.services
def test_an_arm_that_is_served_wrongly_stops_no_run(started, directory):
    path = directory / f"logs/{started.days[-1]}.parquet"
    log = pd.read_parquet(path)
    log.loc[(log.arm == "screen1-same").fillna(False), "item_id"] += 1_000
    log.to_parquet(path)
    result = run_day(directory, started.days[-1])
    assert get_verdicts(result) == EXPECTED_VERDICTS
    assert [alert.code for alert in result.screening.alerts] == ["arm_mismatch"]


@pytest.mark.services
def test_a_contender_with_short_pools_earns_nothing_at_the_empty_positions(tmp_path):
    shop = make_shop(["same"], 2_000, 1_000)
    day = shop.write_project(tmp_path, log={"path": "logs/*.parquet", "window_days": 1})
    table = pd.read_parquet(tmp_path / "models/same.parquet")
    table.sort_values("score").groupby("user_id").tail(2).to_parquet(
        tmp_path / "models/same.parquet"
    )
    run_day(tmp_path, day)
    plan = Screening.open(tmp_path).start("sweep", by="ana", traffic=0.5, top=1)
    day = shop.write_day(tmp_path, *shop.assign_users(plan))
    log = pd.read_parquet(tmp_path / f"logs/{day}.parquet")
    log[log.arm.isna() | (log.position <= 2)].to_parquet(tmp_path / f"logs/{day}.parquet")
    progress = run_day(tmp_path, day).screening
    [effect] = progress.arms[0].effects
    assert progress.alerts == []
    assert effect.baseline == pytest.approx(log.click.mean(), rel=0.1)
    expected = -(log.click * (log.position > 2)).mean()
    assert effect.uplift == pytest.approx(expected, abs=3 * effect.standard_error)


@pytest.mark.services
def test_other_metrics_are_estimated_and_a_broken_guardrail_drops_the_arm(started, directory):
    metrics = {
        "click": {"role": "guardrail", "direction": "down"},
        "clicked": {"role": "goal", "any": "click"},
        "per_request": {"role": "guardrail", "column": "click", "per": "request"},
    }
    edit_yaml(directory / "offab.yaml", {"metrics": metrics})
    result = run_day(directory, started.days[-1])
    good = next(arm for arm in result.screening.arms if arm.candidate == "good")
    assert (good.status, get_verdicts(result)["good"]) == ("broken", "reject")
    clicked, click, per_request = good.effects
    assert per_request.uplift == pytest.approx(5 * click.uplift)
    log = pd.concat(pd.read_parquet(directory / f"logs/{day}.parquet") for day in started.days)
    rates = log.fillna({"arm": ""}).groupby(["arm", "request_id"]).click.max().groupby("arm").mean()
    expected = rates["screen1-good"] - rates[""]
    assert clicked.uplift == pytest.approx(expected, abs=1.5 * clicked.standard_error)
    assert (clicked.is_pooled, click.is_pooled) == (False, True)


@pytest.mark.services
def test_a_proof_holds_for_neither_another_goal_nor_another_production(started, directory):
    rng = np.random.default_rng(0)
    for path in directory.glob("logs/*"):
        log = pd.read_parquet(path)
        log.assign(share=(rng.random(len(log)) < 0.1) * 1).to_parquet(path)
    assert get_verdicts(run_day(directory, started.days[1])) == EXPECTED_VERDICTS
    settings = (directory / "offab.yaml").read_text()
    (directory / "offab.yaml").write_text(settings.replace("click:", "share:"))
    assert set(get_verdicts(run_day(directory, started.days[1])).values()) == {"hold"}

    (directory / "offab.yaml").write_text(settings)
    screening = Screening.open(directory)
    changes = {"state": "stopped", "last_day": started.days[-1]}
    stopped = screening.get_latest_test().model_copy(update=changes)
    with screening.queue.begin_write() as repository:
        repository.save_screening_test(stopped, is_new=False)
    assert get_verdicts(run_day(directory, started.days[-1])) == EXPECTED_VERDICTS
    shutil.copy(directory / "models/good.parquet", directory / "models/production.parquet")
    shop = copy.deepcopy(started.shop)
    day = max(shop.write_day(directory, np.ones(2_000, int)) for _ in range(2))
    assert get_verdicts(run_day(directory, day))["good"] == "hold"


@pytest.mark.parametrize("all_users", [False, True])
def test_the_lists_are_those_that_the_arms_serve(started, directory, all_users):
    path = directory / "lists.parquet"
    invoke_screen(directory, "--lists", str(path), *["--all-users"] * all_users)
    table = pd.read_parquet(path).sort_values(["arm", "user_id", "position"])
    for arm in started.test.arms:
        users = [u for u in range(2_000) if all_users or started.test.assign_arm(u) == arm.arm]
        rows = table[table.arm == arm.arm]
        assert list(rows.user_id.unique()) == users
        expected = started.shop.lists[arm.candidate][started.shop.profiles[users]]
        assert list(rows.item_id) == list(expected.ravel())


@pytest.mark.services
def test_the_lists_keep_text_ids(tmp_path):
    day = make_shop(["good"], 300, 100).write_project(tmp_path)
    for path in tmp_path.glob("*/*.parquet"):
        table = pd.read_parquet(path)
        ids = {name: name[0] + table[name].astype(str) for name in ("user_id", "item_id")}
        table.assign(**ids).to_parquet(path)
    run_day(tmp_path, day)
    screening = Screening.open(tmp_path)
    screening.start("sweep", by="ana", traffic=0.5, first_day=day + dt.timedelta(2))
    screening.write_lists(tmp_path / "lists.parquet")
    scores = pd.read_parquet(tmp_path / "models/good.parquet").sort_values("score")
    best_items = scores.groupby("user_id").item_id.last()
    first_items = pd.read_parquet(tmp_path / "lists.parquet").query("position == 1")
    assert len(first_items) > 100
    assert list(first_items.item_id) == list(best_items[first_items.user_id])


@pytest.mark.services
def test_a_test_that_is_stopped_before_it_is_served_ends_and_changes_no_verdict(tmp_path):
    shop = make_shop(["good"], 300, 300)
    before = run_day(tmp_path, shop.write_project(tmp_path))
    screening = Screening.open(tmp_path)
    test = screening.start("sweep", by="ana", top=1)
    with screening.queue.begin_write() as repository:
        changes = {"state": "stopped", "last_day": test.first_day}
        repository.save_screening_test(test.model_copy(update=changes), is_new=False)
    result = run_day(tmp_path, shop.write_day(tmp_path))
    assert (result.screening.status, result.screening.arms[0].status) == (
        "complete",
        "inconclusive",
    )
    assert result.decisions[0].estimator == before.decisions[0].estimator


@pytest.mark.services
def test_a_retrieval_that_falls_back_is_screened_against_a_softmax_production(tmp_path):
    shop = make_shop(["good"], 2_000, 1_000)
    production = {"kind": "scores", "path": "models/production.parquet"}
    day = shop.write_project(
        tmp_path,
        log={"path": "logs/*.parquet", "window_days": 1},
        production=production | {"sampling": "softmax", "temperature": 1e-5},
    )
    table = pd.read_parquet(tmp_path / "models/good.parquet")
    table[table.user_id % 2 == 0].to_parquet(tmp_path / "models/good.parquet")
    retrieval = {"path": "models/good.parquet"}
    candidate = {"kind": "scores", "score": "retrieval_score", "retrieval": retrieval}
    candidate |= {"sampling": "top_k", "fallback": "production"}
    edit_yaml(tmp_path / "batches/sweep.yaml", {"candidates": {"good": candidate}})
    run_day(tmp_path, day)
    screening = Screening.open(tmp_path)
    policies, arms = shop.assign_users(screening.start("sweep", by="ana", traffic=0.3, top=1))
    is_known = np.arange(2_000) % 2 == 0
    assert screening.write_lists(tmp_path / "lists.parquet") == 5 * (policies * is_known).sum()
    result = run_day(
        tmp_path, max(shop.write_day(tmp_path, policies * is_known, arms) for _ in range(2))
    )
    [arm], [decision] = result.screening.arms, result.decisions
    assert (decision.verdict, result.screening.alerts) == ("promote", [])
    expected = shop.compute_uplifts()["good"] / 2 * arm.effects[0].baseline
    for effect in (arm.effects[0], arm.ranking_effect):
        assert effect.uplift == pytest.approx(expected, abs=3 * effect.standard_error)
