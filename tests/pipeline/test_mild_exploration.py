"""Logs that the server in docs/which-log.md wrote, against the simulated truth."""

import json
import random
import re
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import offab
from tests.pipeline.shop_project import make_command_runner

PAGE = (Path(__file__).parents[2] / "docs/which-log.md").read_text()
SECTION = PAGE[PAGE.index("## The cheapest ways to explore") :]
DECLARED = yaml.safe_load(re.search(r"```yaml\n(.*?)```", SECTION, re.DOTALL)[1])["production"]
SWAPS_ONLY = {"kind": "scores", "sampling": "top_k", "swap_probability": 0.25}
USERS, ITEMS, LENGTH, REQUESTS, DAY = 2_000, 15, 5, 30_000, "2026-03-01"
EXAMINATION = 1 / np.log2(np.arange(2, LENGTH + 2))

_rng = np.random.default_rng(0)
RELEVANCE = _rng.normal(size=(USERS, ITEMS))
CLICK_PROBABILITY = 1 / (1 + np.exp(1.5 - 0.8 * RELEVANCE))
SCORES = {
    name: skill * RELEVANCE + np.sqrt(1 - skill**2) * _rng.normal(size=RELEVANCE.shape)
    for name, skill in {"production": 0.55, "better": 0.9, "worse": 0.2}.items()
}
# Production's own five items, in the best order.
SCORES["reordered"] = RELEVANCE + 100 * ((-SCORES["production"]).argsort().argsort() < LENGTH)


def to_table(scores):
    users, items = np.indices(scores.shape).reshape(2, -1)
    return pd.DataFrame({"user_id": users, "item_id": items, "score": scores.ravel()})


@cache
def serve_log(seed=1, **settings):
    variables = {}
    exec(re.search(r"```python\n(.*?)```", SECTION, re.DOTALL)[1], variables)
    rng, server_rng = np.random.default_rng(seed), random.Random(seed)
    users, rankings = rng.integers(USERS, size=REQUESTS), (-SCORES["production"]).argsort().tolist()
    lists = np.array(
        [variables["explore"](rankings[user], server_rng, **settings) for user in users]
    )
    clicks = rng.random(lists.shape) < CLICK_PROBABILITY[users[:, None], lists] * EXAMINATION
    return pd.DataFrame(
        {
            "timestamp": pd.Timestamp(DAY, tz="UTC")
            + pd.to_timedelta(np.arange(REQUESTS).repeat(LENGTH), "s"),
            "request_id": np.arange(REQUESTS).repeat(LENGTH),
            "user_id": users.repeat(LENGTH),
            "position": np.tile(np.arange(1, LENGTH + 1), REQUESTS),
            "item_id": lists.ravel(),
            "click": clicks.ravel().astype(int),
        }
    )


def compute_true_rate(log, name):
    lists = (-SCORES[name]).argsort()[:, :LENGTH]
    rates = np.take_along_axis(CLICK_PROBABILITY, lists, axis=1) @ EXAMINATION / LENGTH
    return rates[log.user_id].mean()


def evaluate(log, production, names=("better", "worse"), **settings):
    candidates = {
        name: {"kind": "scores", "table": to_table(SCORES[name]), "sampling": "top_k"}
        for name in names
    }
    production = production | {"path": to_table(SCORES["production"])}
    return offab.evaluate(
        log, production=production, candidates=candidates, trained_until="earlier", **settings
    ).result


@pytest.mark.parametrize(
    ("production", "served", "verdicts"),
    [
        (DECLARED, {}, {"better": "promote", "worse": "reject"}),
        (SWAPS_ONLY, {"epsilon": 0}, {"reordered": "promote"}),
        (SWAPS_ONLY, {"epsilon": 0}, {"better": "review", "worse": "hold"}),
    ],
    ids=["a random last item", "swaps prove an order", "swaps prove no other item"],
)
def test_the_estimates_cover_the_truth(production, served, verdicts):
    log = serve_log(**served)
    result, baseline = evaluate(log, production, verdicts), compute_true_rate(log, "production")
    assert "production_mismatch" not in {notice.code for notice in result.notices}
    assert result.position_bias.source == "randomized"
    assert result.position_bias.attention == pytest.approx(EXAMINATION, rel=0.12)
    # The baseline is production without its exploration, which costs a few clicks.
    assert result.baseline["click"] > result.production["click"]
    assert result.baseline["click"] == pytest.approx(baseline, rel=0.02)
    for decision in result.decisions:
        truth = compute_true_rate(log, decision.candidate) - baseline
        assert decision.uplift_low < truth < decision.uplift_high
    assert {decision.candidate: decision.verdict for decision in result.decisions} == verdicts


@pytest.mark.slow
def test_swaps_that_were_never_served_are_a_mismatch():
    result = evaluate(serve_log(epsilon=0, swap_probability=0), SWAPS_ONLY)
    assert "production_mismatch" in {notice.code for notice in result.notices}


def test_positions_are_numbered_as_in_the_log():
    log = serve_log().head(5_000).eval("position = position - 1")
    with pytest.raises(offab.InputError, match=r"epsilon_positions has 5.*0, 1, 2, 3, 4"):
        evaluate(log, DECLARED, first_position=0)


@pytest.fixture
def run_offab(tmp_path, monkeypatch, capsys):
    """Return a function that writes a project and runs a command on it."""

    def run_command(command, log, production, candidates, *options):
        log.to_parquet(tmp_path / "log.parquet")
        (tmp_path / "batches").mkdir(exist_ok=True)
        (tmp_path / "models").mkdir(exist_ok=True)
        declarations = {
            name: {"kind": "scores", "path": f"models/{name}.parquet", "sampling": "top_k"}
            | {"fallback": "production"}
            for name in candidates
        }
        for name, table in (candidates | {"production": to_table(SCORES["production"])}).items():
            table.to_parquet(tmp_path / f"models/{name}.parquet")
        metrics = {"click": {"role": "goal"}}
        for name, content in {
            "offab.yaml": {"log": {"path": "log.parquet"}, "metrics": metrics}
            | {"production": production},
            "batches/x.yaml": {"candidates": declarations, "trained_until": "earlier"},
        }.items():
            (tmp_path / name).write_text(yaml.safe_dump(content))
        arguments = command, tmp_path, "--batch", "x", "--date", DAY, *options
        return make_command_runner(monkeypatch, capsys)(*arguments)

    return run_command


def test_propensities_fall_back_on_the_baseline(run_offab, tmp_path):
    log, output_path = serve_log().head(5_000), tmp_path / "out.parquet"
    candidates = {"partial": to_table(SCORES["better"]).query("user_id >= 1000")}
    run_offab("propensities", log, DECLARED, candidates, "--out", output_path)
    rows = pd.read_parquet(output_path).query("user_id < 1000")
    is_top_k = (-SCORES["production"]).argsort()[rows.user_id, rows.position - 1] == rows.item_id
    assert 0 < is_top_k.mean() < 1
    assert rows["partial"].tolist() == is_top_k.tolist()
    assert rows["production"].max() == pytest.approx(1 - 0.25 / 4)


@pytest.mark.slow
def test_explore_prices_every_option_for_an_unknown_production(run_offab):
    log = serve_log(epsilon=0, swap_probability=0)
    candidates = {name: to_table(SCORES[name]) for name in ("better", "worse", "reordered")}
    output = run_offab("explore", log, {"kind": "unknown"}, candidates, "--json")
    today, *options, screening = json.loads(output)
    by_policy = {str(sorted(option["policy"].items())): option for option in options}
    swaps, last_item, lists = (
        by_policy[str(sorted((key, policy[key]) for key in set(policy) - {"kind", "path"}))]
        for policy in (SWAPS_ONLY, DECLARED, {"sampling": "epsilon_greedy", "epsilon": 0.25})
    )
    assert (today["detectable"]["better"], today["position_bias_error"]) == (None, None)
    assert abs(swaps["cost"]) < 0.005
    assert swaps["cost"] < last_item["cost"] < lists["cost"]
    assert 0.02 < swaps["position_bias_error"] < 0.2
    assert swaps["detectable"]["reordered"] < 0.1 < (swaps["detectable"]["better"] or 1)
    assert last_item["detectable"]["better"] < 0.3
    assert screening["screening"]["days"] >= 1


@pytest.mark.parametrize(
    ("item_offset", "cause"), [(0, "too few responses"), (ITEMS, "outside production's pool")]
)
def test_explore_says_why_nothing_would_help(run_offab, item_offset, cause):
    log = serve_log(epsilon=0, swap_probability=0).head(10_000)
    candidates = {"new": to_table(SCORES["better"]).eval(f"item_id = item_id + {item_offset}")}
    production = {"kind": "scores", "path": DECLARED["path"], "sampling": "top_k"}
    output = " ".join(run_offab("explore", log, production, candidates, "--uplift", 0.005).split())
    assert re.search(f"No option would prove a gain of 0.5%.*{cause}", output)
