"""The unit that a metric counts, and the range of an `any` metric."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab.estimation.any_response import AnyResponseCurve
from offab.stats.intervals import UpliftEstimate
from tests.pipeline.small_shop import evaluate_batch, make_log, make_policy

UNIFORM = {"kind": "uniform"}


def make_one_slot_log(rng, rows_per_request=1):
    requests = np.arange(4_000) // rows_per_request
    users = rng.integers(1_000, size=4_000)[requests]
    return pd.DataFrame(
        {"request_id": requests, "user_id": users, "item_id": rng.integers(10, size=4_000)}
    )


@pytest.mark.parametrize(("unit", "rows_per_request"), [("user", 1), ("request", 2)])
def test_a_column_that_is_constant_within_a_unit_counts_once_in_a_one_slot_log(
    unit, rows_per_request
):
    rng = np.random.default_rng(0)
    log = make_one_slot_log(rng, rows_per_request).drop_duplicates(["request_id", "item_id"])
    log["retained"] = (rng.random(4_000) < 0.3)[log[f"{unit}_id"]] * 1
    metrics = {"retained": {"role": "goal", "per": unit}}
    result, _ = evaluate_batch(
        log, UNIFORM, {"a": UNIFORM}, metrics=metrics, columns={"position": None}
    )
    expected = log.groupby(f"{unit}_id").retained.first().mean()
    assert result.production["retained"] == pytest.approx(expected)


def test_a_column_that_varies_within_a_user_is_summed_in_a_one_slot_log():
    rng = np.random.default_rng(0)
    log = make_one_slot_log(rng).assign(position=1, click=(rng.random(4_000) < 0.3) * 1)
    metrics = {"click": {"role": "goal", "per": "user"}}
    result, decisions = evaluate_batch(log, UNIFORM, {"a": UNIFORM}, metrics=metrics)
    assert result.production["click"] == pytest.approx(log.click.sum() / log.user_id.nunique())
    assert decisions["a"].estimator == "dr_paired"


@pytest.mark.parametrize("empty_request_count", [200, 1, 0])
def test_any_stays_within_its_range_where_nearly_every_request_has_a_response(empty_request_count):
    rng = np.random.default_rng(0)
    scores, users = rng.normal(size=(500, 12)), rng.integers(500, size=6_000)
    slates = np.argsort(-scores[users] - rng.gumbel(size=(6_000, 12)))[:, :2]
    utility = scores[users[:, None], slates] + rng.gumbel(size=slates.shape)
    clicks = utility == utility.max(1, keepdims=True)
    clicks[:empty_request_count] = False
    result, _ = evaluate_batch(
        make_log(users, slates, clicks),
        make_policy(scores, 1),
        {"flat": make_policy(0.01 * rng.normal(size=scores.shape), 1)},
        metrics={"click": {"role": "goal"}, "any_click": {"role": "watch", "any": "click"}},
    )
    estimates = [estimate for estimate in result.estimates if estimate.metric == "any_click"]
    level = result.baseline["any_click"]
    assert len(estimates) > 5
    for estimate in estimates:
        assert -level - 1e-5 <= estimate.uplift_low <= estimate.uplift_high <= 1 - level + 1e-5
        # Each responding request has one click under any policy, so the true uplift is 0.
        assert abs(estimate.uplift) < 2 * (empty_request_count + 1) / 6_000


@given(st.floats(0.001, 1), st.floats(0, 1), st.integers(1, 500), st.floats(-5, 5))
def test_the_interval_of_any_is_ordered_and_within_its_range(
    response_share, sole_share, slate_length, change
):
    curve = AnyResponseCurve(response_share, response_share, sole_share, slate_length)
    uplift = curve.convert_estimate(UpliftEstimate(change, 0.01, 1_000))
    values = [-response_share, uplift.low, uplift.value, uplift.high, 1 - response_share + 1e-6]
    assert (np.diff(values) > -1e-9).all()


@pytest.mark.parametrize("slate_length", [1, 2, 10])
@pytest.mark.parametrize("rate", [0.01, 0.3])
def test_the_curve_of_any_is_exact_for_independent_rows(slate_length, rate):
    curve = AnyResponseCurve(
        1 - 0.9**slate_length, 0.1 * slate_length, 0.9 ** (slate_length - 1), slate_length
    )
    expected = 0.9**slate_length - (1 - rate) ** slate_length
    assert curve.compute_uplift((rate - 0.1) * slate_length) == pytest.approx(expected)
