"""Top-k policies, little or no exploration, and leaks: each against the known truth."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.pipeline.small_shop import (
    K,
    Shop,
    contains_truth,
    evaluate_batch,
    get_reason_codes,
    make_log,
    make_policy,
)

SHOP = Shop(1)
LIVE, NEW = SHOP.make_scores(0.6), SHOP.make_scores(0.8, SHOP.sample_error())
GREEDY_LOG, SOFTMAX_LOG = SHOP.simulate_log(LIVE, 0, 8_000), SHOP.simulate_log(LIVE, 0.7, 8_000)
GAIN = SHOP.compute_true_value(NEW, 0) - SHOP.compute_true_value(LIVE, 0)


def as_lists(scores):
    table = make_log(np.arange(len(scores)), np.argsort(-scores)[:, :K], scores[:, :K])
    return {"kind": "lists", "table": table.assign(draw=0)}


def test_productions_own_lists_have_an_uplift_of_exactly_zero():
    copies = {"ranks": LIVE.argsort(1).argsort(1) * 1.0, "tripled": 3 * LIVE, "new": NEW}
    candidates = {name: make_policy(scores, 0) for name, scores in copies.items()}
    _, decisions = evaluate_batch(
        GREEDY_LOG, make_policy(LIVE, 0), candidates | {"lists": as_lists(LIVE)}
    )
    for name in ("ranks", "tripled", "lists"):
        assert (decisions[name].uplift, decisions[name].verdict) == (0, "hold")
        assert decisions[name].chance_better < 0.01
    assert (decisions["new"].verdict, decisions["new"].assumptions) == (
        "review",
        ["deterministic_production"],
    )
    assert contains_truth(decisions["new"], GAIN)


TRANSFORMS = st.sampled_from([np.exp, np.arctan, lambda x: x**3, lambda x: 1e-9 * x - 7e-8])


@settings(max_examples=5)
@given(TRANSFORMS, TRANSFORMS, st.sampled_from([0, 0.1]))
def test_an_increasing_transform_of_top_k_scores_changes_no_estimate(
    live_transform, new_transform, epsilon
):
    log = Shop(1).simulate_log(LIVE, 0, 3_000, epsilon)

    def get_decision(live, new):
        production = make_policy(live, 0, sampling="epsilon_greedy", epsilon=epsilon)
        return evaluate_batch(log, production, {"new": make_policy(new, 0)})[1]["new"]

    original, transformed = (
        get_decision(LIVE, NEW),
        get_decision(live_transform(LIVE), new_transform(NEW)),
    )
    for field in ("uplift", "uplift_low", "uplift_high", "expected_uplift", "chance_better"):
        assert getattr(transformed, field) == pytest.approx(getattr(original, field), rel=1e-9)


def test_a_candidate_given_as_lists_has_no_bias():
    truth = SHOP.compute_true_value(NEW, 0) - SHOP.compute_true_value(LIVE, 0.7)
    _, decisions = evaluate_batch(SOFTMAX_LOG, make_policy(LIVE, 0.7), {"lists": as_lists(NEW)})
    assert decisions["lists"].uplift == pytest.approx(truth, rel=0.12)
    assert contains_truth(decisions["lists"], truth)


@pytest.mark.parametrize(
    "production", [{"kind": "unknown"}, as_lists(LIVE)], ids=lambda p: p["kind"]
)
def test_a_log_of_impressions_alone_ranks_the_batch(production):
    candidates = {"new": make_policy(NEW, 0), "worse": make_policy(SHOP.make_scores(0.2), 0)}
    result, decisions = evaluate_batch(GREEDY_LOG, production, candidates)
    assert {name: d.verdict for name, d in decisions.items()} == {"new": "review", "worse": "hold"}
    code = "unknown_production" if production["kind"] == "unknown" else "deterministic_production"
    assert decisions["new"].assumptions == get_reason_codes(result.notices) == [code]
    assert contains_truth(decisions["new"], GAIN)
    weighted = {e.candidate: e.value for e in result.estimates if e.estimator == "ncis"}
    assert weighted["new"] > weighted["worse"] > 0


def test_exploration_is_no_part_of_the_baseline_however_it_is_declared():
    shop = Shop(2)
    live, users = shop.make_scores(0.6), shop.sample_users(30_000)
    explores = shop.rng.random(len(users)) < 0.1
    lists = np.where(explores[:, None], shop.serve(0 * live[users], 1), shop.serve(live[users], 0))
    log = make_log(users, lists, shop.sample_clicks(users, lists))
    is_greedy = (lists == np.argsort(-live[users])[:, :K]).ravel()
    log = log.assign(
        arm=np.where(explores, "explore", "main").repeat(K), p=0.9 * is_greedy + 0.1 / 30
    )
    scores = {"worse": shop.make_scores(0.59), "better": shop.make_scores(0.65)}
    candidates = {
        name: make_policy(candidate_scores, 0) for name, candidate_scores in scores.items()
    }
    arms = {"main": make_policy(live, 0), "explore": {"kind": "uniform"}}
    declarations = (
        make_policy(live, 0, sampling="epsilon_greedy", epsilon=0.1),
        {"column": "arm", "policies": arms},
        {"kind": "logged", "column": "p"},
    )
    (result, epsilon), (_, two_arms), (logged, by_column) = (
        evaluate_batch(log, production, candidates) for production in declarations
    )
    assert result.production["click"] == pytest.approx(log.click.mean())
    assert result.baseline["click"] == pytest.approx(log.click[log.arm == "main"].mean(), rel=0.005)
    assert logged.baseline["click"] == pytest.approx(result.baseline["click"])
    assert epsilon["better"].verdict == "promote"
    for name, candidate_scores in scores.items():
        assert two_arms[name].verdict == epsilon[name].verdict
        assert two_arms[name].uplift == pytest.approx(epsilon[name].uplift, rel=0.02)
        truth = shop.compute_true_value(candidate_scores, 0) - shop.compute_true_value(live, 0)
        assert contains_truth(epsilon[name], truth)
        assert contains_truth(by_column[name], truth)
    assert {epsilon["worse"].verdict, by_column["worse"].verdict} <= {"reject", "hold"}


def test_exploring_at_each_position_is_no_mismatch():
    shop = Shop(3)
    live, users = shop.make_scores(0.6), shop.sample_users(12_000)
    remaining, lists = live[users].copy(), np.empty((len(users), K), int)
    for position in range(K):
        random_keys = np.where(remaining > -np.inf, shop.rng.random(remaining.shape), -1)
        explores = shop.rng.random(len(users)) < 0.2
        lists[:, position] = np.where(explores, random_keys.argmax(1), remaining.argmax(1))
        remaining[np.arange(len(users)), lists[:, position]] = -np.inf
    log, better = make_log(users, lists, shop.sample_clicks(users, lists)), shop.make_scores(0.75)
    declared = make_policy(live, 0, sampling="epsilon_greedy", epsilon=0.2)
    result, decisions = evaluate_batch(
        log, declared | {"epsilon_per": "slot"}, {"b": make_policy(better, 0)}
    )
    assert not result.notices
    assert decisions["b"].verdict == "promote"
    assert decisions["b"].uplift == pytest.approx(
        shop.compute_true_value(better, 0) - shop.compute_true_value(live, 0), rel=0.25
    )
    assert get_reason_codes(
        evaluate_batch(log, declared, {"b": make_policy(better, 0)})[0].notices
    ) == ["production_mismatch"]


@pytest.mark.parametrize(
    ("leak", "declared", "verdicts", "code"),
    [
        ("factorised", None, {"unreliable"}, "leaks_responses"),
        ("factorised", "2026-02-28", {"unreliable"}, "leaks_responses"),
        ("past the 64", "earlier", {"unreliable"}, "leaks_responses"),
        ("late feature", None, {"review", "hold", "reject"}, None),
    ],
)
def test_a_leaking_model_is_not_promoted_and_changes_no_other_estimate(
    monkeypatch, leak, declared, verdicts, code
):
    monkeypatch.setattr(
        "offab.reward.training._MAX_SHARED_CANDIDATES", 1 if leak == "past the 64" else 64
    )
    shop = Shop(3, level=-4)
    live = shop.make_scores(0.6)
    log, clicked = shop.simulate_log(live, 0.7, 10_000), np.zeros(live.shape)
    np.maximum.at(clicked, (log.user_id, log.item_id), log.click)
    left, singular_values, right = np.linalg.svd(clicked - clicked.mean(0), full_matrices=False)
    learned = (
        1.5 * (left[:, :8] * singular_values[:8]) @ right[:8]
        if leak != "late feature"
        else 0.3 * clicked
    )
    clean = {"clean": make_policy(shop.make_scores(0.63), 0.7, trained_until="2026-02-28")}
    leaky = {"leaky": make_policy(shop.make_scores(0.35) + learned, 0.7, trained_until=declared)}
    (_, alone), (_, with_leaky) = (
        evaluate_batch(log, make_policy(live, 0.7), batch, trained_until=None)
        for batch in (clean, clean | leaky)
    )
    assert with_leaky["leaky"].verdict in verdicts
    assert code in (None, with_leaky["leaky"].reasons[0].code)
    assert with_leaky["clean"].verdict == alone["clean"].verdict == "promote"
    assert with_leaky["clean"].uplift == pytest.approx(alone["clean"].uplift, rel=1e-6)


def test_a_candidate_that_declares_no_training_day_is_still_ranked():
    candidates = {"new": make_policy(NEW, 0), "uniform": {"kind": "uniform"}}
    _, decisions = evaluate_batch(
        SOFTMAX_LOG, make_policy(LIVE, 0.7), candidates, trained_until=None
    )
    assert (decisions["new"].verdict, decisions["new"].assumptions) == (
        "review",
        ["training_undeclared"],
    )
    _, decisions = evaluate_batch(GREEDY_LOG, make_policy(LIVE, 0), candidates, trained_until=None)
    assert decisions["new"].verdict == "review"
    assert contains_truth(decisions["new"], GAIN)


@pytest.mark.parametrize("seed", range(4))
def test_competing_clicks_are_detected_where_no_user_returns(seed):
    shop = Shop(seed, users=12_000, items=K, level=-1.8)
    live, users = shop.make_scores(0.5), np.arange(12_000)
    lists = shop.serve(live, 0.7)
    clicks = shop.rng.random(lists.shape) < shop.click_probability[users[:, None], lists]
    log = make_log(users, lists, clicks & (clicks.cumsum(1) == 1))
    reorder = make_policy(shop.make_scores(0.9, shop.sample_error()), 0.7)
    result, decisions = evaluate_batch(log, make_policy(live, 0.7), {"reorder": reorder})
    assert get_reason_codes(result.notices) == ["responses_compete"]
    assert decisions["reorder"].verdict != "promote"
    assert contains_truth(decisions["reorder"], 0)


def test_a_candidate_that_falls_back_gains_only_on_the_users_that_it_knows():
    half = make_policy(NEW, 0, fallback="production")
    half["table"] = half["table"].query("user_id < 500")
    _, decisions = evaluate_batch(
        SOFTMAX_LOG, make_policy(LIVE, 0.7), {"half": half, "whole": make_policy(NEW, 0)}
    )
    assert decisions["half"].uplift == pytest.approx(decisions["whole"].uplift / 2, rel=0.15)
    assert "used_fallback" in get_reason_codes(decisions["half"].reasons)


def test_position_bias_is_estimated_and_pooled():
    result, decisions = evaluate_batch(
        SOFTMAX_LOG, make_policy(LIVE, 0.7), {"new": make_policy(NEW, 0)}
    )
    assert result.position_bias.is_pooled
    assert result.position_bias.attention == pytest.approx(np.arange(1, 6) ** -0.6, rel=0.15)
    settings = {"estimators": {"weights": "item_position"}}
    _, per_position = evaluate_batch(
        SOFTMAX_LOG, make_policy(LIVE, 0.7), {"new": make_policy(NEW, 0)}, **settings
    )
    assert (decisions["new"].estimator, per_position["new"].estimator) == ("dr_pooled", "dr_paired")


def test_pooling_is_rejected_where_some_items_do_better_at_the_bottom():
    rng, users = np.random.default_rng(0), np.arange(12_000) % 3_000
    lists = rng.random((len(users), 10)).argsort(1)[:, :K]
    examination = np.where(lists < 5, np.linspace(0.3, 0.05, K), np.linspace(0.05, 0.3, K))
    log = make_log(users, lists, rng.random(lists.shape) < examination)
    table = pd.DataFrame({"item_id": [0, 1, 2, 8, 9], "position": range(1, 6), "probability": 1})
    matched = {"kind": "probabilities", "key": [], "table": table}
    result, decisions = evaluate_batch(log, {"kind": "uniform"}, {"matched": matched})
    assert not result.position_bias.is_pooled
    assert decisions["matched"].verdict == "promote"
    assert contains_truth(decisions["matched"], 0.25 - 0.175)


def test_mips_weights_groups_of_items():
    rng = np.random.default_rng(0)
    item = rng.integers(40, size=20_000)
    log = pd.DataFrame({"item_id": item, "click": rng.random(len(item)) < 0.05 + 0.1 * (item < 10)})
    groups = pd.DataFrame({"item_id": range(41), "shelf": [*np.arange(40) // 10, 0]})
    table = pd.DataFrame({"item_id": [0, 40], "probability": 0.5})  # production never shows 40
    result, _ = evaluate_batch(
        log,
        {"kind": "uniform"},
        {"b": {"kind": "probabilities", "key": [], "table": table}},
        columns=dict.fromkeys(["user_id", "request_id", "position"]),
        estimators={"item_groups": {"path": groups, "column": "shelf"}},
    )
    (mips,) = (estimate for estimate in result.estimates if estimate.estimator == "mips")
    assert mips.value == pytest.approx((4 * log.click * (item < 10)).mean(), rel=1e-6)
