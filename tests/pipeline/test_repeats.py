"""Uplifts where responses depend on earlier impressions, against a simulated A/B test."""

import numpy as np
import pytest

from tests.pipeline.repeat_shop import CURVES, RepeatShop
from tests.pipeline.small_shop import contains_truth, evaluate_batch, get_reason_codes, make_policy

pytestmark = pytest.mark.slow

EPSILON_GREEDY = {"sampling": "epsilon_greedy", "epsilon": 0.1}


def evaluate_shop(curve, temperature, *, is_unknown=False, users=3000, **serving):
    """Return the result, and the decision and the true uplift of each candidate."""
    shop = RepeatShop(2, CURVES[curve], users)
    scores = shop.make_scores(0.7)
    candidates = {
        "worse": (shop.make_scores(0.5, shop.sample_error()), 0),
        "better": (shop.make_scores(0.95, shop.sample_error()), 0),
        "copy": (scores, temperature),
    }
    log, _ = shop.serve_visits(scores, temperature, 0 if temperature else 0.1, **serving)
    production = make_policy(scores, temperature, **({} if temperature else EPSILON_GREEDY))
    result, decisions = evaluate_batch(
        log.sample(frac=1, random_state=0),
        {"kind": "unknown"} if is_unknown else production,
        {name: make_policy(*candidate) for name, candidate in candidates.items()},
    )
    baseline = shop.serve_visits(scores, temperature, **serving)[1]
    truth = {
        name: shop.compute_true_value(*candidate) - baseline
        for name, candidate in candidates.items()
    }
    return result, decisions, truth


@pytest.mark.parametrize(
    ("curve", "temperature"),
    [("geometric", 0), ("geometric", 0.5), ("step", 0.5), ("rising", 0.5), ("peaked", 0)],
)
def test_each_policy_is_replayed_under_a_curve_of_any_shape(curve, temperature):
    result, decisions, truth = evaluate_shop(curve, temperature)

    effect = result.repeat_effect
    assert (effect.status, effect.response) == ("found", "click")
    assert effect.factors[:6] == pytest.approx(CURVES[curve](np.arange(6)), rel=0.2)
    assert "repeated_impressions" in get_reason_codes(result.notices)
    assert contains_truth(decisions["worse"], truth["worse"])
    assert contains_truth(decisions["better"], truth["better"])
    assert truth["worse"] > 0 or decisions["worse"].verdict in ("hold", "reject")
    assert decisions["better"].verdict in ("promote", "review")
    assert decisions["copy"].uplift == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("visit_decay", [1, 0.9])
def test_a_trend_in_all_items_is_no_effect_of_repeats(visit_decay):
    result, decisions, _ = evaluate_shop("constant", 0.5, users=1500, visit_decay=visit_decay)

    assert (result.repeat_effect.status, result.repeat_effect.factors) == ("not_found", [])
    assert "repeated impressions" not in [bias.name for bias in decisions["better"].biases]


@pytest.mark.parametrize(("click_boost", "min_error"), [(-99, -0.4), (1, -0.2)])
def test_an_unknown_production_may_drop_or_repeat_clicked_items(click_boost, min_error):
    result, decisions, truth = evaluate_shop(
        "constant", 0.5, is_unknown=True, users=1500, click_boost=click_boost
    )

    assert result.repeat_effect.status == "confounded"
    # With frequencies by user as propensities, the errors are about +100% and -50% of the baseline.
    for name in ("worse", "better"):
        error = (decisions[name].uplift - truth[name]) / result.baseline["click"]
        assert min_error < error < 0.1


def test_constant_lists_allow_no_test():
    shop = RepeatShop(0, CURVES["geometric"], 1000)
    scores = shop.make_scores(0.7)
    log, _ = shop.serve_visits(scores)
    result, _ = evaluate_batch(log, make_policy(scores, 0), {"copy": make_policy(scores, 0)})

    assert result.repeat_effect.status == "untested"


def test_fallbacks_training_days_and_logged_candidates_under_a_curve():
    shop = RepeatShop(0, CURVES["geometric"], 1500)
    scores = shop.make_scores(0.7)
    log, _ = shop.serve_visits(scores, 0.5)
    partial = make_policy(scores[:700], 0.5, fallback="production")
    result, decisions = evaluate_batch(
        log.assign(uniform=1 / 30),
        make_policy(scores, 0.5),
        {
            "partial": partial,
            "recent": make_policy(scores, 0.5, trained_until="2026-03-03"),
            "logged": {"kind": "logged", "column": "uniform"},
        },
    )

    assert decisions["partial"].uplift == pytest.approx(0, abs=1e-9)
    assert decisions["recent"].uplift == pytest.approx(0, abs=1e-9)
    true_uplift = shop.compute_true_value(0 * scores, 1) - shop.compute_true_value(scores, 0.5)
    assert contains_truth(decisions["logged"], true_uplift)
    assert "can't be replayed" in result.repeat_effect.message
