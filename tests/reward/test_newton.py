"""A warm-started Poisson regression, against scikit-learn's own solver."""

import numpy as np
import pytest
from scipy import optimize, special
from sklearn.linear_model import PoissonRegressor

from offab.reward.newton import ItemPrior, compute_linear_predictor, refit
from tests.pipeline.shop import BETTER, LOG, evaluate


def make_regressor(**settings):
    return PoissonRegressor(alpha=0.01, solver="newton-cholesky", **settings)


@pytest.mark.parametrize("level", [1, 1000])  # at 1000, a full Newton step overshoots
def test_it_reaches_the_same_optimum(level):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(6, 5000)).astype(np.float32).T
    counts = rng.poisson(np.exp(inputs @ np.linspace(-0.5, 0.5, 6) - 1))
    estimator = make_regressor(tol=1e-5).fit(inputs[:300], counts[:300])
    target, weight = counts * level, rng.uniform(0.5, 3, len(counts))

    no_effects = ItemPrior(rng.integers(50, size=len(counts)), pseudo_count=1e7 * level)
    start = compute_linear_predictor(estimator, inputs)
    predictor, _ = refit(estimator, inputs, start, target, weight, no_effects, max_steps=20)
    expected = make_regressor(tol=1e-9).fit(inputs.astype(float), target, weight)
    assert estimator.coef_ == pytest.approx(expected.coef_, abs=1e-4)
    assert np.exp(predictor) == pytest.approx(expected.predict(inputs), rel=1e-3)
    assert np.exp(predictor) == pytest.approx(estimator.predict(inputs), rel=1e-4)


@pytest.mark.parametrize("item_count", [6, 3000])  # the Hessian couples only 1,024 items
def test_it_maximizes_the_likelihood_with_the_item_effects_integrated_out(item_count):
    rng, shape = np.random.default_rng(1), 10.0
    items = rng.integers(item_count, size=20_000)
    by_item, effects = rng.normal(size=item_count), rng.gamma(shape, 1 / shape, item_count)
    inputs = np.stack([by_item[items], rng.normal(size=len(items))]).astype(np.float32).T
    counts = rng.poisson(np.exp(0.3 * inputs[:, 1] - 1) * effects[items])
    estimator = make_regressor(tol=1e-5).fit(inputs, counts)

    def compute_loss(parameters):
        """The negative binomial law of each item's total, and the multinomial law within it."""
        means = np.exp(inputs @ parameters[:2] + parameters[2])
        totals, observed = np.bincount(items, means), np.bincount(items, counts)
        within = special.xlogy(counts, means / totals[items]).sum()
        between = special.xlogy(observed, totals / (totals + shape)).sum()
        between += shape * np.log(shape / (totals + shape)).sum()
        return estimator.alpha * len(items) * (parameters[:2] ** 2).sum() / 2 - within - between

    start, weight = compute_linear_predictor(estimator, inputs), np.ones(len(items))
    refit(estimator, inputs, start, counts, weight, ItemPrior(items, shape), max_steps=8)
    expected = optimize.minimize(compute_loss, np.zeros(3), method="Powell", tol=1e-10).x
    assert [*estimator.coef_, estimator.intercept_] == pytest.approx(expected, abs=1e-3)


def test_a_response_that_hardly_varies_about_its_mean():
    log = LOG.assign(raised=100.0 + LOG.click, price=np.where(LOG.click, 0.1 + 0.2, 0.3))
    metrics = {"click": {"role": "goal"}, "raised": {"role": "watch"}, "price": {"role": "watch"}}
    policies = {"top_k": BETTER.as_scores(sampling="top_k"), "softmax": BETTER.as_scores()}
    estimates = evaluate(log, None, {"metrics": metrics}, **policies).estimates
    uplifts = estimates.query("candidate == 'top_k'").set_index(["metric", "estimator"]).uplift
    assert uplifts["raised", "dm"] == pytest.approx(uplifts["click", "dr_pooled"], rel=0.15)
    assert uplifts["price", "dr_pooled"] == pytest.approx(0, abs=1e-6)
