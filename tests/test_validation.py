"""A quick, seeded part of `make validate`."""

import importlib
import pkgutil

import pandas as pd
import pytest

import benchmarks
from benchmarks.validation.summary import summarize
from benchmarks.validation.trial import run_trial

pytestmark = pytest.mark.slow


def summarize_trials(study, seeds=2):
    return summarize(pd.concat(run_trial(study, seed) for seed in range(500, 500 + seeds)))


def test_the_best_are_promoted_and_intervals_cover_the_truth():
    summary = summarize_trials("own/plain")
    assert summary["held"] >= 0.95
    assert summary["coverage"] >= 0.9
    assert summary["false runs"] == summary["alarm runs"] == 0


@pytest.mark.parametrize("study", ["own/cascade", "own/heavy-users"])
def test_intervals_cover_the_truth_when_rows_are_dependent(study):
    assert summarize_trials(study)["coverage"] >= 0.85


def test_clickbait_and_unseen_items_arent_promoted():
    clickbait = summarize_trials("own/clickbait", 1)
    new_items = summarize_trials("own/new-items-bad", 1)
    assert clickbait["false runs"] == new_items["unseen promoted"] == 0
    assert min(clickbait["promoted"], new_items["promoted"]) > 0


def test_nothing_is_promoted_if_production_is_deterministic_or_misdeclared():
    deterministic = summarize_trials("own/deterministic", 1)
    misdeclared = summarize_trials("own/misdeclared", 1)
    assert deterministic["promoted"] == misdeclared["promoted"] == 0
    assert deterministic["held"] >= 0.9
    assert misdeclared["alarm runs"] == 1


def test_trained_top_k_models_are_ranked_under_a_production_that_explores_a_little():
    summary = summarize_trials("own/top-k", 1)
    assert summary["held"] >= 0.8
    assert summary["coverage"] >= 0.9
    assert summary["wrong verdicts"] == 0


def test_every_benchmark_still_imports():
    modules = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
    assert "benchmarks.black_box" in modules
    for name in modules:
        if not name.endswith("obp_worker"):  # runs in the Open Bandit Pipeline's own environment
            importlib.import_module(name)
