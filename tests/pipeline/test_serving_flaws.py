"""Undeclared serving rules, and sampled logs."""

import numpy as np
import pandas as pd
import pytest

from offab import InputError
from tests.pipeline.small_shop import (
    K,
    Shop,
    contains_truth,
    evaluate_batch,
    get_reason_codes,
    make_log,
    make_policy,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("share", "sign", "score_scale"), [(0.02, 1, 1.02), (0.03, -1, 0.995)])
def test_a_small_filter_flips_no_verdict(share, sign, score_scale):
    shop = Shop(4)
    live, filter_odds = shop.make_scores(0.6), np.exp(sign * shop.relevance)
    served = np.where(
        shop.rng.random(live.shape) < share * filter_odds / filter_odds.mean(), -np.inf, live
    )
    candidates = {"filtered": make_policy(score_scale * served, 0.7)}
    _, decisions = evaluate_batch(
        shop.simulate_log(served, 0.7, 12_000), make_policy(live, 0.7), candidates
    )
    assert decisions["filtered"].verdict in ("hold", "review")
    assert contains_truth(
        decisions["filtered"],
        shop.compute_true_value(score_scale * served, 0.7) - shop.compute_true_value(served, 0.7),
    )
    assert any(bias.name.startswith("unexplained") for bias in decisions["filtered"].biases)


def test_a_list_that_is_cached_for_everyone_counts_as_one_draw():
    shop = Shop(5)
    live = np.tile(shop.relevance.mean(0) + 0.4 * shop.rng.normal(size=30), (1000, 1))
    lists, users = shop.serve(live[:168], 0.7).repeat(60, 0), shop.sample_users(168 * 60)
    better, log = (
        0.5 * live + 0.7 * shop.relevance.mean(0),
        make_log(users, lists, shop.sample_clicks(users, lists)),
    )
    result, decisions = evaluate_batch(
        log, make_policy(live, 0.7), {"better": make_policy(better, 0.7)}
    )
    assert get_reason_codes(result.notices) == ["cached_lists"]
    assert 50 < int(result.notices[0].message.split()[5]) < 70
    assert contains_truth(
        decisions["better"],
        shop.compute_true_value(better, 0.7) - shop.compute_true_value(live, 0.7),
    )


SHOP = Shop(7)
LIVE, BETTER = SHOP.make_scores(0.6), {"b": make_policy(SHOP.make_scores(0.7), 0)}


def get_mismatch_remedy(log, production):
    result, decisions = evaluate_batch(log, production, BETTER)
    assert (
        get_reason_codes(result.notices)[0]
        == decisions["b"].reasons[0].code
        == "production_mismatch"
    )
    return result.notices[0].remedy


def test_a_mismatch_names_a_filter():
    served = np.where(SHOP.rng.random(LIVE.shape) < 0.15, -np.inf, LIVE)
    assert "`unavailable`" in get_mismatch_remedy(
        SHOP.simulate_log(served, 0, 4_000), make_policy(LIVE, 0)
    )


def test_a_mismatch_names_the_temperature():
    assert "`temperature`" in get_mismatch_remedy(
        SHOP.simulate_log(LIVE, 0.4, 4_000), make_policy(LIVE, 0.7)
    )


def test_a_mismatch_names_a_pinned_position():
    live = np.where(np.arange(30) == 0, -9, LIVE)
    log = SHOP.simulate_log(live, 0.3, 4_000)
    log.loc[log.position == 3, "item_id"] = 0
    assert "log.pinned_positions to [3]" in get_mismatch_remedy(log, make_policy(live, 0.3))
    with pytest.raises(InputError, match=r"log.pinned_positions to \[3\]"):
        evaluate_batch(log.replace({"item_id": {0: 99}}), make_policy(live, 0.3), BETTER)


def downsample_unclicked(log, rng):
    kept = log[(log.click == 1) | (rng.random(len(log)) < 0.1)]
    return kept.assign(sample_weight=np.where(kept.click, 1, 10))


def test_a_mismatch_names_a_sampled_log():
    live = SHOP.make_scores(0.9)
    log = downsample_unclicked(SHOP.simulate_log(live, 0.7, 30_000), SHOP.rng)
    assert "log.weight" in get_mismatch_remedy(log, make_policy(live, 0.7))


@pytest.mark.parametrize(("temperature", "epsilon"), [(0.7, 0), (0, 0.1)])
def test_intervals_cover_with_nine_in_ten_unclicked_rows_dropped(temperature, epsilon):
    covered = []
    for seed in range(6):
        shop = Shop(seed)
        live = shop.make_scores(0.6)
        scores = {f"b{n}": shop.make_scores(0.5 + n / 15, shop.sample_error()) for n in range(5)}
        full_log = shop.simulate_log(live, temperature, 12_000, epsilon)
        greedy = {"sampling": "epsilon_greedy", "epsilon": epsilon} if epsilon else {}
        result, decisions = evaluate_batch(
            downsample_unclicked(full_log, shop.rng),
            make_policy(live, temperature, **greedy),
            {name: make_policy(candidate_scores, 0) for name, candidate_scores in scores.items()},
            weight="sample_weight",
        )
        assert not result.notices
        assert result.production["click"] == pytest.approx(full_log.click.mean(), rel=0.04)
        level = shop.compute_true_value(live, temperature)
        covered += [
            contains_truth(decisions[name], shop.compute_true_value(candidate_scores, 0) - level)
            for name, candidate_scores in scores.items()
        ]
    assert np.mean(covered) >= 0.92


def test_rows_that_are_sampled_by_the_hour_keep_the_uplifts_sign():
    rng, rows = np.random.default_rng(0), 30_000
    is_peak, is_b = rng.random((2, rows)) < 0.5
    rates = np.where(is_peak, np.where(is_b, 0.1, 0.3), np.where(is_b, 0.2, 0.12))
    log = pd.DataFrame(
        {
            "user_id": rng.integers(5_000, size=rows),
            "request_id": range(rows),
            "position": 1,
            "item_id": np.where(is_b, "b", "a"),
            "click": rng.random(rows) < rates,
            "p": 0.5,
            "sample_weight": np.where(is_peak, 10, 1),
        }
    )
    log = log[rng.random(rows) * log.sample_weight < 1]
    table = pd.DataFrame({"item_id": ["a", "b"], "probability": [0.1, 0.9]})
    more_b = {"more_b": {"kind": "probabilities", "key": [], "table": table}}
    result, decisions = evaluate_batch(
        log, {"kind": "logged", "column": "p"}, more_b, weight="sample_weight"
    )
    assert (decisions["more_b"].verdict, contains_truth(decisions["more_b"], -0.024)) == (
        "reject",
        True,
    )
    (ips,) = (estimate.value for estimate in result.estimates if estimate.estimator == "is")
    weighted = np.where(log.item_id == "b", 1.8, 0.2) * log.click
    assert ips == pytest.approx(np.average(weighted, weights=log.sample_weight))


def test_lists_that_are_logged_only_as_far_as_users_scrolled():
    shop = Shop(8)
    live, better, users = shop.make_scores(0.6), shop.make_scores(0.75), shop.sample_users(20_000)
    lists, depth = shop.serve(live[users], 0, 0.1), np.arange(1, K + 1) ** -0.6
    log = make_log(
        users, lists, shop.rng.random(lists.shape) < shop.click_probability[users[:, None], lists]
    )
    log = log[(shop.rng.random((len(users), 1)) < depth).ravel()]
    truth = (shop.compute_true_value(better, 0) - shop.compute_true_value(live, 0)) / depth.mean()
    explored = make_policy(live, 0, sampling="epsilon_greedy", epsilon=0.1)
    for production in (explored, {"kind": "unknown"}):
        result, decisions = evaluate_batch(log, production, {"b": make_policy(better, 0)})
        assert "production_mismatch" not in get_reason_codes(result.notices)
        assert decisions["b"].verdict in ("promote", "review")
        assert production["kind"] == "unknown" or contains_truth(decisions["b"], truth)
