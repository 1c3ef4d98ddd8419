"""A top-k arm besides the baseline matters only through the items that it shows."""

import numpy as np
import pytest

from tests.pipeline.small_shop import K, Shop, evaluate_batch, make_log, make_policy

USER_COUNT, ITEM_COUNT, POOL_SIZE, ARM_COUNT = 600, 60, 15, 12


def make_top_k_policy(scores, pool_size):
    """Return a policy whose table lists each user's `pool_size` best items."""
    policy = make_policy(scores, 0)
    is_listed = (-scores).argsort().argsort() < pool_size
    return policy | {"table": policy["table"][is_listed.ravel()]}


@pytest.fixture(scope="module")
def results():
    """The results with each other arm's whole pool declared, and with only its slate."""
    shop = Shop(0, USER_COUNT, ITEM_COUNT)
    scores = np.stack([shop.make_scores(0.7, shop.sample_error()) for _ in range(ARM_COUNT)])
    is_tested = shop.rng.random(USER_COUNT) < 0.5
    user_arms = is_tested * shop.rng.integers(1, ARM_COUNT, size=USER_COUNT)
    users = shop.sample_users(4000)
    lists = shop.serve(scores[user_arms[users], users], 0)
    log = make_log(users, lists, shop.sample_clicks(users, lists))
    log["arm"] = [f"arm-{arm}" for arm in user_arms[log.user_id]]

    def evaluate_arms(other_pool_size):
        # The baseline is declared last, since it is found from the traffic.
        policies = {
            f"arm-{arm}": make_top_k_policy(scores[arm], other_pool_size if arm else POOL_SIZE)
            for arm in reversed(range(ARM_COUNT))
        }
        candidates = {
            "baseline-copy": make_top_k_policy(scores[0], POOL_SIZE),
            "arm-copy": make_top_k_policy(scores[1], POOL_SIZE),
            # It has an arm's pool, and shows items of it that the arm doesn't.
            "softmax": make_top_k_policy(scores[2], POOL_SIZE) | {"sampling": "softmax"},
        }
        return evaluate_batch(log, {"column": "arm", "policies": policies}, candidates)[1]

    return evaluate_arms(POOL_SIZE), evaluate_arms(K)


@pytest.mark.parametrize("candidate", ["arm-copy", "softmax"])
def test_the_items_that_an_arm_never_shows_change_no_estimate(results, candidate):
    with_pools, with_slates = (decisions[candidate] for decisions in results)

    assert with_pools.uplift != 0
    for field in ("uplift", "uplift_low", "uplift_high"):
        assert getattr(with_pools, field) == pytest.approx(getattr(with_slates, field), abs=1e-6)


def test_a_copy_of_the_baseline_arm_gains_nothing(results):
    assert results[0]["baseline-copy"].uplift == 0
