"""Simulations with a known truth, in which the gate's interval must allow for more than noise."""

import numpy as np
import pandas as pd
import pytest

from tests.pipeline.shop import evaluate, get_decisions

pytestmark = pytest.mark.slow

USERS = 1_000


def make_softmax_policy(scores):
    user, item = np.indices(scores.shape).reshape(2, -1)
    table = pd.DataFrame({"user_id": user, "item_id": item, "score": scores.ravel()})
    return {"kind": "scores", "table": table, "sampling": "softmax"}


def simulate_impressions(scores, positions, rng, requests=15_000, cached=False):
    users = rng.integers(len(scores), size=requests)
    noise = rng.gumbel(size=scores.shape)[users] if cached else rng.gumbel(size=scores[users].shape)
    return pd.DataFrame(
        {
            "request_id": np.arange(requests).repeat(positions),
            "user_id": users.repeat(positions),
            "position": np.tile(np.arange(1, positions + 1), requests),
            "item_id": np.argsort(-scores[users] - noise)[:, :positions].ravel(),
        }
    )


def evaluate_single_item_candidates(rates, rows, seed):
    """Evaluate one candidate for each item, on a uniformly random log with one position."""
    rng = np.random.default_rng(seed)
    item = rng.integers(len(rates), size=rows)
    log = pd.DataFrame({"item_id": item, "click": rng.random(rows) < rates[item]})
    tables = (pd.DataFrame({"item_id": [n], "probability": 1.0}) for n in range(len(rates)))
    candidates = {
        str(n): {"kind": "probabilities", "key": [], "table": table}
        for n, table in enumerate(tables)
    }
    settings = {"columns": dict.fromkeys(["user_id", "request_id", "position"])}
    evaluation = evaluate(log, {"kind": "uniform"}, settings, **candidates)
    return get_decisions(evaluation).loc[list(candidates)].assign(truth=rates - rates.mean())


def test_intervals_cover_where_a_candidate_shows_only_one_item():
    rates = 0.03 * np.exp(0.4 * np.random.default_rng(0).normal(size=30))
    table = pd.concat(evaluate_single_item_candidates(rates, 40_000, seed) for seed in range(6))
    assert table.truth.between(table.uplift_low, table.uplift_high).mean() > 0.92


def test_a_uniform_log_needs_no_review():
    table = evaluate_single_item_candidates(np.array([0.01, *[0.02] * 8, 0.035]), 50_000, seed=0)
    assert (table.verdict["0"], table.verdict["9"]) == ("reject", "promote")


def test_intervals_include_the_noise_of_a_model_that_had_few_responses():
    errors = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        scores = rng.normal(size=(USERS, 20))
        log = simulate_impressions(scores, 3, rng).assign(click=rng.random(45_000) < 0.003)
        other = 0.5 * scores + 0.9 * rng.normal(size=scores.shape)
        evaluation = evaluate(
            log, make_softmax_policy(scores), b=make_softmax_policy(other)
        ).estimates.set_index("estimator")
        errors.append(evaluation.uplift / (evaluation.uplift_high - evaluation.uplift))
    # The truth is 0, so an interval covers it if the uplift is less than the half-width.
    assert (pd.DataFrame(errors)["dr_pooled"].abs() < 1).mean() >= 0.9


def test_reordering_gains_nothing_where_users_stop_at_their_first_click():
    rng = np.random.default_rng(0)
    relevance, scores = rng.normal(size=(2, USERS, 5))
    log = simulate_impressions(0.3 * scores, 5, rng)
    is_relevant = pd.Series(
        rng.random(len(log)) < 1 / (1 + np.exp(2 - relevance[log.user_id, log.item_id]))
    )
    log["click"] = is_relevant & (is_relevant.groupby(log.request_id).cumsum() == 1)
    evaluation = evaluate(log, make_softmax_policy(0.3 * scores), b=make_softmax_policy(relevance))
    doubly_robust = evaluation.estimates.set_index("estimator").loc["dr"]
    (decision,) = evaluation.result.decisions
    assert doubly_robust.uplift_low > 0
    assert abs(decision.uplift) < doubly_robust.uplift / 2
    assert decision.uplift_low < 0
    assert decision.verdict != "promote"


def test_a_list_that_is_cached_for_each_user_is_no_mismatch():
    rng = np.random.default_rng(0)
    scores = 0.5 * rng.normal(size=(USERS, 100))
    log = simulate_impressions(scores, 3, rng, cached=True).assign(click=rng.random(45_000) < 0.05)
    assert not evaluate(
        log, make_softmax_policy(scores), b=make_softmax_policy(1.4 * scores)
    ).result.notices
