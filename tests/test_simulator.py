import json
from dataclasses import replace
from datetime import date
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from offab.cli import app
from offab.config.batch import load_batch
from offab.config.project import Project
from offab.errors import InputError
from offab.simulator import SCENARIOS, World, traffic, true_uplifts, write_project
from offab.simulator.models import compute_scores, make_models
from offab.simulator.shop import ClickModel, draw_request_counts, generate_pools

DAY = date(2026, 3, 14)
TINY = World(users=60, requests=600, pool=8, positions=3, candidates=3, days=3, last_day=DAY)


def simulate_project(directory, world=TINY, **changes):
    truth = write_project(replace(world, **changes), directory)
    return truth, pd.read_parquet(directory / "logs")


def read_scores(directory, name="production"):
    return pd.read_parquet(directory / "models" / f"{name}.parquet")


def read_input_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.parquet")}


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_scenario_writes_a_valid_project(name, tmp_path):
    world = SCENARIOS[name].with_candidates(4)
    truth, log = simulate_project(tmp_path, world, users=30, requests=140, last_day=DAY)

    project = Project.load(tmp_path)
    batch = load_batch(project, "sweep")
    assert list(truth) == ["production", *batch.candidates]
    assert len(batch.candidates) == 4
    assert truth == json.loads((tmp_path / "truth.json").read_text())
    paths = [[*policy.files, *policy.retrieval_files] for policy in batch.candidates.values()]
    assert all((tmp_path / path).is_file() for [path] in paths)
    assert set(project.settings.metrics) <= set(log) & set(truth["production"])
    assert len(log) == 140 * world.positions
    assert not log.duplicated(["request_id", "item_id"]).any()
    assert log.timestamp.dt.date.nunique() == world.days
    assert log.timestamp.dt.date.max() == DAY
    assert len(log.merge(read_scores(tmp_path), on=["user_id", "item_id"])) == len(log)


@pytest.mark.parametrize(
    "changes",
    [{}, {"cascade": 0.9}, {"nonlinearity": 1}, {"served_temperature": 0.3}, {"drift": 3}],
    ids=str,
)
def test_the_last_window_of_the_log_averages_to_productions_truth(changes, tmp_path):
    sizes = {"requests": 90_000, "candidates": 1, "click_odds": 0.5, "window_days": 1}
    truth, log = simulate_project(tmp_path, **sizes, **changes)

    window = log[log.timestamp.dt.date == DAY].groupby("request_id")
    for metric, rate in truth["production"].items():
        observed = window[metric].mean()
        assert observed.mean() == pytest.approx(rate, abs=4 * observed.sem())


def enumerate_click_rate(world, logits):
    """Sum over every possible list, weighted by its probability from the chain rule."""
    users = np.arange(world.users)
    pools, counts = generate_pools(world, 0, world.users), draw_request_counts(world)
    clicks = 0.0
    for user in users:
        click_model = ClickModel(world, pools, users[[user]], np.zeros(1))
        odds = np.exp(logits[user])
        for first, second in permutations(range(len(odds)), 2):
            probability = odds[first] / odds.sum() * odds[second] / (odds.sum() - odds[first])
            clicks += (
                counts[user]
                * probability
                * click_model.compute_expected_totals(np.array([[first, second]]))["click"]
            )
    return clicks / (2 * world.requests)


def test_true_rates_agree_with_enumeration_and_ties_are_exact(tmp_path):
    sizes = {"users": 6, "requests": 20_000, "pool": 5, "positions": 2}
    world = replace(TINY, **sizes, ties=1, explorers=1, temperature=0.7)
    truth = write_project(world, tmp_path)

    models = make_models(world)
    tables = compute_scores(world, models, generate_pools(world, 0, world.users), 0)
    exact = {
        model.name: enumerate_click_rate(world, table.astype(float) / 0.7)
        for model, table in zip(models, tables, strict=True)
    }
    assert {name: rates["click"] for name, rates in truth.items()} == pytest.approx(exact, rel=0.01)
    assert exact["tie-01"] == pytest.approx(exact["production"], rel=1e-9)
    assert not read_scores(tmp_path, "tie-01").equals(read_scores(tmp_path))


@pytest.mark.parametrize("served", [None, 0.4])
def test_the_first_position_follows_the_softmax_as_served(served, tmp_path):
    _, log = simulate_project(tmp_path, users=1, requests=20_000, served_temperature=served)

    odds = np.exp(read_scores(tmp_path).set_index("item_id").score / (served or 1))
    shown = log[log.position == 1].item_id.value_counts(normalize=True)
    assert (odds / odds.sum()).sub(shown, fill_value=0).abs().max() < 0.015
    assert Project.load(tmp_path).settings.production.temperature == 1


def test_a_deterministic_production_always_shows_its_best_item_first(tmp_path):
    _, log = simulate_project(tmp_path, deterministic=True)

    best = read_scores(tmp_path).sort_values("score").groupby("user_id").item_id.last()
    first = log[log.position == 1]
    assert first.item_id.equals(first.user_id.map(best))
    assert Project.load(tmp_path).settings.production.sampling == "top_k"


def test_candidates_are_better_and_worse_but_never_better_in_the_null_world(tmp_path):
    sizes = {"users": 1_000, "requests": 1_000}
    plain, _ = simulate_project(tmp_path, SCENARIOS["plain"].with_candidates(4), **sizes)
    null, _ = simulate_project(tmp_path, SCENARIOS["null"].with_candidates(4), **sizes)

    assert (
        min(true_uplifts(plain, "click").values()) < 0 < max(true_uplifts(plain, "click").values())
    )
    assert max(true_uplifts(null, "click").values()) == 0


def test_clickbait_wins_clicks_and_breaks_the_guardrail(tmp_path):
    truth, _ = simulate_project(
        tmp_path, SCENARIOS["clickbait"].with_candidates(2), users=500, requests=500
    )

    margin = Project.load(tmp_path).settings.metrics["order"].margin
    assert true_uplifts(truth, "click")["clickbait-01"] > 0
    assert truth["clickbait-01"]["order"] < (1 - margin) * truth["production"]["order"]


def test_the_appeal_of_new_items_changes_the_truth_and_no_input(tmp_path):
    good, _ = simulate_project(tmp_path / "good", explorers=1, new_item_appeal=0.5)
    bad, _ = simulate_project(tmp_path / "bad", explorers=1, new_item_appeal=-3)

    assert read_input_files(tmp_path / "good") == read_input_files(tmp_path / "bad")
    assert (
        true_uplifts(bad, "click")["explorer-01"] < 0 < true_uplifts(good, "click")["explorer-01"]
    )
    assert set(read_scores(tmp_path / "bad", "explorer-01").item_id) - set(
        read_scores(tmp_path / "bad").item_id
    )


def test_one_user_holds_the_given_share_across_blocks_and_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(traffic, "_SLOTS_PER_BLOCK", 200)
    monkeypatch.setattr(traffic, "_SLOTS_PER_STEP", 800)
    _, log = simulate_project(tmp_path, top_user_share=0.4)

    assert log.user_id.value_counts(normalize=True).max() == pytest.approx(0.4)
    assert log.groupby("request_id").size().tolist() == [3] * 600
    assert len(log.merge(read_scores(tmp_path), on=["user_id", "item_id"])) == len(log)


def test_the_seed_alone_determines_the_files(tmp_path):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        simulate_project(tmp_path / name, seed=seed)
    assert (
        read_input_files(tmp_path / "a")
        == read_input_files(tmp_path / "b")
        != read_input_files(tmp_path / "c")
    )


def test_a_project_that_was_not_simulated_is_refused_and_unchanged(tmp_path):
    (tmp_path / "offab.yaml").write_text("mine")
    with pytest.raises(InputError, match="didn't write"):
        simulate_project(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"offab.yaml": "mine"}


def test_an_earlier_simulation_is_replaced_and_files_added_to_it_stay(tmp_path):
    simulate_project(tmp_path)
    (tmp_path / "batches" / "mine.yaml").write_text("mine")
    _, log = simulate_project(tmp_path, candidates=1, days=1)

    assert log.timestamp.dt.date.nunique() == 1
    assert len(list((tmp_path / "models").iterdir())) == 2
    assert (tmp_path / "batches" / "mine.yaml").read_text() == "mine"


@pytest.mark.parametrize("changes", [{"pool": 2}, {"ties": 4}, {"window_days": 4}, {"users": 0}])
def test_an_invalid_world_is_refused(changes):
    with pytest.raises(InputError, match="A simulated world needs"):
        replace(TINY, **changes)


def test_the_command_scales_a_scenario_and_names_the_next_step(tmp_path):
    options = "--scenario clickbait --candidates 5 --users 9 --requests 70 --date 2026-03-14"
    result = CliRunner().invoke(app, ["simulate", str(tmp_path), *options.split()])

    assert f"offab run {tmp_path} --batch sweep --date 2026-03-14" in result.stdout
    names = load_batch(Project.load(tmp_path), "sweep").candidates
    assert [name.split("-")[0] for name in names] == ["model"] * 4 + ["clickbait"]


def test_the_command_suggests_the_nearest_scenario(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'sharp'"):
        CliRunner().invoke(
            app, ["simulate", str(tmp_path), "--scenario", "shrap"], catch_exceptions=False
        )
