"""Each kind of metric, against the simulated truth."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from offab import InputError
from tests.pipeline.small_shop import K, Shop, contains_truth, evaluate_batch, make_log, make_policy

ITEMS = pd.DataFrame({"item_id": range(40), "shelf": np.arange(40) % 6})
ORDER_RATE = np.random.default_rng(0).uniform(0.1, 0.7, 30)  # P(order | click), by item
SHELVES = {"path": ITEMS, "column": "shelf"}
METRICS = {
    "basket": {"column": "click", "per": "request"},
    "loyalty": {"column": "order", "per": "user"},
    "any_click": {"any": "click"},
    "conversion": {"ratio": ["order", "click"]},
    "variety": {"distinct": SHELVES},
    "first_shelf": {"share": SHELVES | {"value": "0"}},
    "reach": {"coverage": {"path": ITEMS}},
    "logged_variety": {},
}


def count_shelves(lists):
    return 1 + (np.diff(np.sort(lists % 6, 1)) > 0).sum(1)


def compute_true_metrics(shop, scores, temperature, requests_per_user):
    users, lists = shop.serve_all_users(scores, temperature)
    clicks = shop.compute_click_probabilities(users, lists)
    orders = clicks * ORDER_RATE[lists]
    return {
        "basket": clicks.sum(1).mean(),
        "loyalty": orders.sum(1).mean() * requests_per_user,
        "any_click": 1 - (1 - clicks).prod(1).mean(),
        "conversion": orders.sum() / clicks.sum(),
        "variety": count_shelves(lists).mean(),
        "first_shelf": (lists % 6 == 0).mean(),
        "logged_variety": count_shelves(lists).mean(),
    }


def simulate_orders(shop, live, temperature, epsilon=0, requests=15_000):
    users = shop.sample_users(requests)
    lists = shop.serve(live[users], temperature, epsilon)
    log = make_log(users, lists, shop.sample_clicks(users, lists))
    order = log.click * (shop.rng.random(len(log)) < ORDER_RATE[log.item_id])
    return log.assign(order=order, logged_variety=count_shelves(lists).repeat(K))


@cache
def run_trials():
    """Return one row for each shop, candidate and metric."""
    rows, metrics = [], {name: metric | {"role": "watch"} for name, metric in METRICS.items()}
    for seed in range(8):
        shop, (temperature, epsilon) = Shop(seed), [(0.7, 0), (0, 0.1)][seed % 2]
        live = shop.make_scores(0.6)
        log = simulate_orders(shop, live, temperature, epsilon)
        scores = {
            f"b{n}": shop.make_scores(0.5 + n / 10) + (n - 2) / 2 * ORDER_RATE for n in range(5)
        }
        greedy = {"sampling": "epsilon_greedy", "epsilon": epsilon} if epsilon else {}
        result, _ = evaluate_batch(
            log,
            make_policy(live, temperature, **greedy),
            {
                name: make_policy(candidate_scores, temperature)
                for name, candidate_scores in scores.items()
            },
            metrics={"click": {"role": "goal"}} | metrics,
        )
        baseline, truths = compute_true_metrics(shop, live, temperature, 15), {}
        for name, candidate_scores in scores.items():
            truths[name] = compute_true_metrics(shop, candidate_scores, temperature, 15)
        rows += [
            dict(e)
            | {"truth": truths[e.candidate][e.metric] - baseline[e.metric]}
            | {"level": result.baseline[e.metric], "true_level": baseline[e.metric]}
            for e in result.estimates
            if e.metric in baseline and e.estimator in ("dr_pooled", "is_lists", "exact")
        ]
    return pd.DataFrame(rows)


@pytest.mark.slow
@pytest.mark.parametrize("metric", sorted(METRICS.keys() - {"reach"}))
def test_intervals_cover_the_truth(metric):
    rows = run_trials().query("metric == @metric")
    assert len(rows) == 40
    assert rows.truth.between(rows.uplift_low, rows.uplift_high).mean() >= 0.92
    assert (rows.level / rows.true_level).to_numpy() == pytest.approx(1, abs=0.1)


def test_a_large_gain_in_any_is_estimated_to_within_a_fifth():
    rows = run_trials().query("metric == 'any_click' and truth > 0.12 * true_level")
    assert len(rows) >= 3
    assert (rows.uplift / rows.truth).to_numpy() == pytest.approx(1, abs=0.2)


SHOP = Shop(6)
LIVE = SHOP.make_scores(0.6)
LOG = simulate_orders(SHOP, LIVE, 0.7, requests=20_000)
NARROW = SHOP.make_scores(0.75) + 1.5 * (
    np.arange(30) % 6 == (SHOP.relevance.argmax(1) % 6)[:, None]
)
VIOLATING_SCORES = {
    "variety": NARROW,
    "logged_variety": NARROW,
    "conversion": SHOP.make_scores(0.8) - 2.5 * ORDER_RATE,
    "first_shelf": SHOP.make_scores(0.8) - (np.arange(30) % 6 == 0),
}


@pytest.mark.parametrize("metric", VIOLATING_SCORES)
def test_a_candidate_that_breaks_a_guardrail_by_twice_its_margin_isnt_picked(metric):
    baseline, candidate_value = (
        compute_true_metrics(SHOP, scores, 0.7, 20)[metric]
        for scores in (LIVE, VIOLATING_SCORES[metric])
    )
    guardrail = METRICS[metric] | {
        "role": "guardrail",
        "margin": (1 - candidate_value / baseline) / 2,
    }
    candidates = {"b": make_policy(VIOLATING_SCORES[metric], 0.7)}
    metrics = {"click": {"role": "goal"}}
    _, alone = evaluate_batch(LOG, make_policy(LIVE, 0.7), candidates, metrics=metrics)
    _, decisions = evaluate_batch(
        LOG, make_policy(LIVE, 0.7), candidates, metrics=metrics | {metric: guardrail}
    )
    assert alone["b"].verdict == "promote"
    assert decisions["b"].verdict == ("hold" if metric == "logged_variety" else "reject")
    assert contains_truth(decisions["b"].guardrails[0], candidate_value - baseline)
    assert decisions["b"].uplift_low == pytest.approx(alone["b"].uplift_low)


def test_slate_metrics_need_no_randomness():
    log, few = (
        simulate_orders(SHOP, LIVE, 0, requests=5_000),
        np.where(np.arange(30) < 8, LIVE + 9, LIVE),
    )
    metrics = {"click": {"role": "goal"}, "reach": METRICS["reach"] | {"role": "guardrail"}}
    for production in (make_policy(LIVE, 0), {"kind": "unknown"}):
        result, decisions = evaluate_batch(
            log, production, {"few": make_policy(few, 0)}, metrics=metrics
        )
        assert result.production["reach"] == result.baseline["reach"] == log.item_id.nunique() / 40
        assert decisions["few"].guardrails[0].uplift == pytest.approx(
            0.2 - result.baseline["reach"]
        )
        assert decisions["few"].reasons[0].code == "breaks_guardrail"


@pytest.mark.parametrize("goal", METRICS)
def test_any_kind_of_metric_can_be_the_goal(goal):
    candidates = {
        "same": make_policy(LIVE, 0.7),
        "other": make_policy(LIVE + 0.5 * SHOP.relevance, 0.7),
    }
    metrics = {goal: METRICS[goal] | {"role": "goal"}}
    result, decisions = evaluate_batch(
        LOG[:25_000], make_policy(LIVE, 0.7), candidates, metrics=metrics
    )
    assert decisions["same"].verdict == "hold"
    assert decisions["same"].uplift == pytest.approx(0, abs=1e-6 * result.baseline[goal])
    assert result.compare("other", "same").uplift == pytest.approx(
        decisions["other"].uplift, abs=1e-6
    )


def test_a_group_that_the_table_lacks_is_an_error():
    metrics = {"x": {"role": "goal", "share": SHELVES | {"value": "shoes"}}}
    with pytest.raises(InputError, match="column 'shelf' never holds 'shoes'"):
        evaluate_batch(
            LOG[:500], make_policy(LIVE, 0.7), {"b": make_policy(LIVE, 0)}, metrics=metrics
        )


def test_a_list_with_a_gap_never_shows_that_a_guardrail_is_kept():
    log = simulate_orders(SHOP, LIVE, 0, 0.1).query("position != 2")
    guardrail = {"logged_variety": {"role": "guardrail", "margin": 0.1}}
    production = make_policy(LIVE, 0, sampling="epsilon_greedy", epsilon=0.1)
    _, decisions = evaluate_batch(
        log,
        production,
        {"b": make_policy(NARROW, 0)},
        metrics={"click": {"role": "goal"}} | guardrail,
    )
    assert decisions["b"].guardrails[0].status == "unproven"


def test_the_baselines_coverage_leaves_out_a_logged_productions_exploration():
    live = np.where(np.arange(30) < 8, LIVE + 9, LIVE)
    log = simulate_orders(SHOP, live, 0, 0.1, requests=5_000)
    is_greedy = np.argsort(-live)[log.user_id, log.position - 1] == log.item_id
    metrics = {"click": {"role": "goal"}, "reach": METRICS["reach"] | {"role": "guardrail"}}
    result, decisions = evaluate_batch(
        log.assign(p=0.9 * is_greedy + 0.1 / 30),
        {"kind": "logged", "column": "p"},
        {"same": make_policy(live, 0)},
        metrics=metrics,
    )
    assert (result.production["reach"], result.baseline["reach"]) == (0.75, 0.2)
    assert decisions["same"].guardrails[0].status == "kept"
