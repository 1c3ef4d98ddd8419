"""The reward model's predictions for items that production never showed."""

import numpy as np
import pytest

from offab.reward.poisson import fit_with_effects, make_poisson_regressor
from tests.pipeline.small_shop import (
    EXAMINATION,
    K,
    Shop,
    contains_truth,
    evaluate_batch,
    make_policy,
)


@pytest.mark.parametrize("is_unknown", [False, True])
@pytest.mark.parametrize("lists_only_its_items", [False, True])
def test_a_reranker_does_not_lower_the_other_estimates(is_unknown, lists_only_its_items):
    shop = Shop(0, users=2000)
    production, better = shop.make_scores(0.55), shop.make_scores(0.9, shop.sample_error())
    is_shown = (-production).argsort().argsort() < K
    reranker = make_policy(shop.relevance + 100 * is_shown, 0)
    if lists_only_its_items:
        reranker["table"] = reranker["table"][is_shown.ravel()]
    log, candidates = shop.simulate_log(production, 0, 20_000), {"better": make_policy(better, 0)}
    declared = {"kind": "unknown"} if is_unknown else make_policy(production, 0)
    alone, together = (
        evaluate_batch(log, declared, batch)[1]["better"]
        for batch in (candidates, candidates | {"reranker": reranker})
    )
    truth = shop.compute_true_value(better, 0) - shop.compute_true_value(production, 0)
    assert together.verdict == "review" and contains_truth(together, truth)
    assert together.uplift == pytest.approx(alone.uplift, rel=0.1)


def test_a_slope_that_rests_on_a_few_items_widens_the_interval():
    shop = Shop(0, users=2000)
    popular = np.broadcast_to(shop.make_scores(0.8).mean(axis=0), shop.relevance.shape)
    new = shop.make_scores(0.7, shop.sample_error())
    candidates, widths = {"new": make_policy(new, 0)}, []
    for production in (popular, shop.make_scores(0.5)):
        log = shop.simulate_log(production, 0, 10_000)
        result, decisions = evaluate_batch(
            log, make_policy(production, 0), candidates, position_bias=EXAMINATION.tolist()
        )
        truth = shop.compute_true_value(new, 0) - shop.compute_true_value(production, 0)
        assert contains_truth(decisions["new"], truth)
        [bound] = [bias for bias in decisions["new"].biases if "ranking" in bias.name]
        widths.append(bound.high / result.baseline["click"])
    assert widths[0] > 0.2 and widths[0] > 4 * widths[1]


def test_a_few_items_own_effects_are_not_credited_to_their_features():
    rng, slopes = np.random.default_rng(0), []
    items = rng.integers(8, size=40_000)
    inputs = np.linspace(-1, 1, 8, dtype=np.float32)[items, None]
    for _ in range(20):
        clicks = rng.random(len(items)) < 0.1 * rng.lognormal(0, 0.3, 8)[items]
        users, weights = np.arange(len(items)) // 20, np.ones(len(items))
        target = clicks / clicks.mean()
        with_effects, _ = fit_with_effects(inputs, target, weights, users, items)
        without_effects = make_poisson_regressor(target, weights).fit(inputs, target)
        slopes.append([with_effects.coef_[0], without_effects.coef_[0]])
    errors = np.sqrt(np.mean(np.square(slopes), axis=0))  # the true slope is 0
    assert errors[0] < 0.85 * errors[1]


@pytest.mark.parametrize(("cutoff", "bonus"), [(3, -100), (5, -100), (7, 100), (10, 100)])
def test_a_step_in_productions_rank_does_not_move_the_other_estimates(cutoff, bonus):
    shop = Shop(0, users=2000)
    production, worse = shop.make_scores(0.7), shop.make_scores(0.5, shop.sample_error())
    stepped = shop.relevance + bonus * ((-production).argsort().argsort() < cutoff)
    log, candidates = shop.simulate_log(production, 0, 10_000), {"worse": make_policy(worse, 0)}
    alone, together = (
        evaluate_batch(log, make_policy(production, 0), batch)[1]["worse"]
        for batch in (candidates, candidates | {"stepped": make_policy(stepped, 0)})
    )
    assert together.uplift == pytest.approx(alone.uplift, abs=1e-4)


def test_a_declared_curve_that_the_responses_contradict_is_not_used():
    shop = Shop(0, users=2000)
    production, worse = shop.make_scores(0.7), shop.make_scores(0.5, shop.sample_error())
    result, decisions = evaluate_batch(
        shop.simulate_log(production, 0, 20_000),
        make_policy(production, 0),
        {"worse": make_policy(worse, 0)},
        position_bias=(EXAMINATION**1.6).tolist(),
    )
    assert "position_bias_contradicted" in [notice.code for notice in result.notices]
    assert (result.position_bias.source, decisions["worse"].verdict) == ("assumed", "hold")
