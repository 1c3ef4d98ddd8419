"""The settings of the reported estimators change no decision."""

import numpy as np
import pytest

from tests.pipeline.small_shop import Shop, evaluate_batch, make_log, make_policy


def test_decisions_do_not_depend_on_the_cap_of_the_reported_estimators():
    shop = Shop(2)
    live, users = shop.make_scores(0.6), shop.sample_users(8_000)
    slates = shop.serve(live[users], 0.7)
    # Position bias depends on the item, so the test of pooling has something to find.
    probabilities = shop.compute_click_probabilities(users, slates)
    probabilities[:, 0] *= 1 + (slates[:, 0] % 2)
    log = make_log(users, slates, shop.rng.random(slates.shape) < probabilities)
    candidates = {"b": make_policy(shop.make_scores(0.8) + np.arange(30) % 2, 0)}
    expected, *others = (
        evaluate_batch(log, make_policy(live, 0.7), candidates, estimators=estimators)[1]["b"]
        for estimators in ({}, {"cap": 0.5}, {"cap": 1e4, "capping": "zero", "epsilon": 0.01})
    )
    for decision in others:
        assert (decision.reasons, decision.estimator) == (expected.reasons, expected.estimator)
        assert dict(decision.proof) == pytest.approx(dict(expected.proof), rel=1e-9)
