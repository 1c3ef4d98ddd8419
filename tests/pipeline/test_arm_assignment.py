"""Production's arms prove a gain only if the log confirms that they were assigned at random."""

import numpy as np
import pandas as pd
import pytest

from offab.reward.arm_assignment import (
    ARM_SUM_TERMS,
    estimate_arm_contrasts,
    is_assignment_rejected,
)
from offab.stats.clustered import ClusteredSums
from tests.pipeline.repeat_shop import CURVES, RepeatShop
from tests.pipeline.small_shop import (
    K,
    Shop,
    contains_truth,
    evaluate_batch,
    get_reason_codes,
    make_log,
    make_policy,
    serve,
)


def simulate_arms(other_correlation, click_ratio, epsilon=0):
    """Return the log, both arms' scores, and the other arm's true uplift.

    The other arm serves 30% of the users, who click `click_ratio` times as often.
    """
    shop = Shop(0, 3000)
    is_other = shop.rng.random(3000) < 0.3
    shop.click_probability[is_other] *= click_ratio
    main, other = shop.make_scores(0.7), shop.make_scores(other_correlation, shop.sample_error())
    users = shop.sample_users(20_000)
    lists = np.where(
        is_other[users, None], shop.serve(other[users], 0), shop.serve(main[users], 0, epsilon)
    )
    log = make_log(users, lists, shop.sample_clicks(users, lists))
    log["arm"] = np.where(is_other[log.user_id], "other", "main")
    return log, main, other, shop.compute_true_value(other, 0) - shop.compute_true_value(main, 0)


def evaluate_arms(log, main, other, candidate_scores, **settings):
    production = {"column": "arm", "policies": {"main": main, "other": other}}
    candidates = {"other": make_policy(candidate_scores, 0)}
    result, decisions = evaluate_batch(log, production, candidates, **settings)
    return result, decisions["other"]


def make_main_arm(scores, epsilon):
    exploration = {"sampling": "epsilon_greedy", "epsilon": epsilon} if epsilon else {}
    return make_policy(scores, 0, **exploration)


@pytest.mark.parametrize("kind", ["scores", "probabilities"])
def test_randomized_top_k_arms_prove_a_gain(kind):
    log, main, other, truth = simulate_arms(0.95, click_ratio=1)
    arm = make_policy(other, 0)
    if kind == "probabilities":
        lists = serve(other, 0, np.random.default_rng(0))
        user, position = np.indices(lists.shape).reshape(2, -1)
        columns = {"user_id": user, "position": position + 1, "item_id": lists.ravel()}
        arm = {"kind": kind, "table": pd.DataFrame(columns).assign(probability=1.0)}
    result, decision = evaluate_arms(log, make_policy(main, 0), arm, other)

    assert result.arm_assignment.status == "random"
    assert (decision.verdict, result.notices) == ("promote", [])
    assert result.position_bias.source == "randomized"
    assert decision.proof.uplift_low > truth / 2
    assert contains_truth(decision, truth)


@pytest.mark.parametrize("epsilon", [0, 0.02])
def test_the_estimate_allows_for_arms_whose_users_differ(epsilon):
    log, main, other, truth = simulate_arms(0.6, click_ratio=1.3, epsilon=epsilon)
    result, decision = evaluate_arms(
        log, make_main_arm(main, epsilon), make_policy(other, 0), other
    )

    [ratio] = result.arm_assignment.ratios
    assert (result.arm_assignment.status, ratio.arm) == ("not_random", "other")
    assert ratio.ratio_low < 1.3 < ratio.ratio_high
    assert "arms_differ" in get_reason_codes(result.notices)
    assert truth < 0
    assert decision.verdict == "hold"
    assert decision.uplift == pytest.approx(truth, abs=0.08 * result.baseline["click"])


def test_a_difference_that_only_the_whole_log_shows_prevents_a_proof():
    log, main, other, truth = simulate_arms(0.95, click_ratio=1.3, epsilon=0.02)
    arms = make_main_arm(main, 0.02), make_policy(other, 0)
    result, decision = evaluate_arms(log, *arms, other, reward_model={"sample_rows": 2000})

    assert result.arm_assignment.status == "not_random"
    assert (decision.verdict, decision.assumptions[0]) == ("review", "arms_not_random")
    assert contains_truth(decision, truth)


def test_top_k_arms_with_no_shared_item_prove_nothing():
    shop = Shop(0, 1000)
    main, users = -shop.relevance, shop.sample_users(4000)
    is_other = users % 3 == 0
    lists = shop.serve(np.where(is_other[:, None], -main[users], main[users]), 0)
    log = make_log(users, lists, shop.sample_clicks(users, lists))
    log["arm"] = np.where(is_other, "other", "main").repeat(K)
    result, decision = evaluate_arms(log, make_policy(main, 0), make_policy(-main, 0), -main)

    assert result.arm_assignment.status == "untested"
    assert (decision.verdict, decision.assumptions) == ("review", ["deterministic_production"])


def test_arms_that_repeat_their_items_unequally_still_look_random():
    shop = RepeatShop(0, CURVES["geometric"])
    scores = shop.make_scores(0.7)
    top_k_log, top_k_value = shop.serve_visits(scores)
    softmax_log, softmax_value = shop.serve_visits(scores, 1)
    is_other = top_k_log.user_id % 5 < 2
    log = pd.concat(
        [softmax_log[~is_other].assign(arm="main"), top_k_log[is_other].assign(arm="other")]
    )
    result, decision = evaluate_arms(log, make_policy(scores, 1), make_policy(scores, 0), scores)

    assert (result.repeat_effect.status, result.arm_assignment.status) == ("found", "random")
    assert contains_truth(decision, top_k_value - softmax_value)


def test_small_arms_of_unequal_users_rarely_fail_the_test_by_chance():
    rng, rejections = np.random.default_rng(0), []
    for _ in range(200):
        # 2,000 users of the baseline arm, and 19 arms of 25 users. Activity and rates are skewed.
        arms = np.r_[np.zeros(2000, int), np.arange(1, 20).repeat(25)]
        row_counts = np.ceil(rng.lognormal(3, 1.2, len(arms)))
        clicks = rng.poisson(row_counts * rng.lognormal(-2.5, 0.6, len(arms)))
        sums = {}
        for arm in range(1, 20):
            columns = np.stack([row_counts, clicks, row_counts])
            sides = columns * (arms == arm), columns * (arms == 0)
            by_user = np.vstack([(sides[0] + sides[1])[:2], *sides])
            sums[arm] = ClusteredSums.from_user_sums(ARM_SUM_TERMS, by_user)
        rejections.append(is_assignment_rejected([estimate_arm_contrasts(sums)]))
    assert np.mean(rejections) <= 0.03


def test_an_arm_that_shares_no_slate_item_is_not_promoted_for_its_users():
    shop = Shop(0, 3000)
    is_other = shop.rng.random(3000) < 0.3
    shop.click_probability[is_other] = (1.6 * shop.click_probability[is_other]).clip(max=1)
    main = shop.make_scores(0.7)
    other = main - 100 * ((-main).argsort().argsort() < K)
    users = shop.sample_users(20_000)
    lists = np.where(
        is_other[users, None], shop.serve(other[users], 0), shop.serve(main[users], 0, 0.02)
    )
    log = make_log(users, lists, shop.sample_clicks(users, lists))
    log["arm"] = np.where(is_other[log.user_id], "other", "main")
    _, decision = evaluate_arms(log, make_main_arm(main, 0.02), make_policy(other, 0), other)

    truth = shop.compute_true_value(other, 0) - shop.compute_true_value(main, 0)
    assert decision.verdict != "promote" and decision.uplift_low < truth < 0
