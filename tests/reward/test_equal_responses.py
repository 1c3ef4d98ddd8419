"""A column and its indicator share a reward model only if they are equal."""

from unittest.mock import patch

import pytest

from offab.reward import training
from tests.pipeline.small_shop import Shop, evaluate_batch, make_policy


@pytest.mark.parametrize(("scale", "expected_fit_count"), [(1, 1), (2, 2)])
def test_a_binary_column_and_its_indicator_are_fitted_once(scale, expected_fit_count):
    shop = Shop(0, users=200)
    scores = shop.make_scores(0.5)
    log = shop.simulate_log(scores, 1, requests=1000)
    log["click"] *= scale
    metrics = {"click": {"role": "goal"}, "clicked": {"role": "watch", "any": "click"}}

    with patch.object(training, "train_reward_model", wraps=training.train_reward_model) as train:
        result, _ = evaluate_batch(
            log, make_policy(scores, 1), {"new": make_policy(scores, 0)}, metrics=metrics
        )

    assert train.call_count == expected_fit_count
    assert [model.metric for model in result.reward_models] == ["click", "any click"]
