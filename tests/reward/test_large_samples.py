"""A large sample is trained with less memory, and gives the same model."""

import pandas as pd
import pytest

from offab.reward import features
from tests.pipeline.small_shop import Shop, evaluate_batch, make_policy


def test_folds_that_are_fitted_one_at_a_time_give_the_same_model(monkeypatch):
    shop = Shop(0, users=300, level=-1)
    scores = shop.make_scores(0.1)
    log = shop.simulate_log(scores, 1, requests=2_000)
    # The rate isn't monotonic in the feature, so boosted trees fit better than a regression.
    log["click"] *= log.user_id % 4 % 3 > 0
    users = pd.DataFrame({"user_id": range(300)}).assign(
        group=lambda table: table.user_id % 4 * 1.0
    )

    def evaluate_model():
        candidates, settings = {"new": make_policy(scores, 0)}, {"user_features": users}
        return evaluate_batch(log, make_policy(scores, 1), candidates, reward_model=settings)[0]

    [expected] = evaluate_model().reward_models
    monkeypatch.setattr(features, "_LARGE_VALUE_COUNT", 0)
    [model] = evaluate_model().reward_models
    assert model.model == expected.model == "HistGradientBoostingRegressor"
    assert model.r_squared == pytest.approx(expected.r_squared)
