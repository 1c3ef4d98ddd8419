"""Power analysis, on simulated arrays."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import online_tests as simulated
from offab.config.online import OnlineSettings
from offab.experiments.planning import plan_tests
from offab.experiments.traffic import TrafficModel
from offab.results.online import OnlineTest


def simulate_traffic(shop=simulated.TYPICAL, days=7, logged_days=None):
    log = shop.draw(np.random.default_rng(0), shop.users, days)
    responses, items = (
        values[log.items[:, :logged_days].any(axis=1), :logged_days] for values in log
    )
    return TrafficModel(responses, items, items > 0, is_per_user=shop.per_user)


@pytest.mark.parametrize("shop", [simulated.LIGHT, simulated.DAILY_PER_USER])
def test_a_plan_has_its_nominal_power_and_predicts_the_cuped_gain(shop):
    power = simulated.simulate_power(shop, trials=200, plans=5)
    assert 0.75 <= power.by_share <= 0.9
    assert 0.75 <= power.by_users <= 0.9
    assert power.plan.variance_reduction == pytest.approx(power.variance_reduction, abs=0.1)


def test_a_plan_needs_fewer_users_with_cuped():
    traffic = simulate_traffic(simulated.DAILY_PER_USER)
    adjusted, unadjusted = (
        plan_tests(traffic, {"a": 0.2}, OnlineSettings(cuped_days=days))["a"] for days in (7, 0)
    )
    assert adjusted.users_per_group < 0.7 * unadjusted.users_per_group
    assert unadjusted.variance_reduction == 0


@pytest.mark.parametrize("shop", [simulated.LIGHT, replace(simulated.TYPICAL, per_user=True)])
def test_a_one_week_log_predicts_four_weeks(shop):
    week, month = simulate_traffic(shop, 28, logged_days=7), simulate_traffic(shop, 28)
    assert week.predict_user_count(28) == pytest.approx(month.predict_user_count(28), rel=0.08)
    assert sum(week.predict_variance(28)) == pytest.approx(
        sum(month.predict_variance(28)), rel=0.15
    )


def test_candidates_share_the_traffic_and_one_control():
    uplifts = {"large": 0.01, "small": 0.0025, "tiny": 0.0001}
    plans = plan_tests(simulate_traffic(), uplifts, OnlineSettings())
    large, small, tiny = plans.values()
    assert (large.days, large.groups, small.groups) == (7, 3, 3)
    assert small.days in (14, 21, 28)
    assert large.traffic_share + 2 * small.traffic_share <= 1
    assert (tiny.is_feasible, tiny.days, tiny.traffic_share) == (False, 28, 0.5)
    assert tiny.summary.startswith("The traffic can't test")
    assert 0.001 < tiny.uplift < uplifts["small"]


def test_the_settings_bound_the_days_and_the_traffic():
    settings = OnlineSettings(whole_weeks=False, traffic=0.1)
    plan = plan_tests(simulate_traffic(), {"lower is better": -0.01}, settings)["lower is better"]
    assert plan.days < 7
    assert plan.traffic_share <= 0.05


def test_a_stored_plan_without_a_share_still_reads():
    plan = OnlineTest.model_validate({"users_per_group": 1200, "days": 2})
    assert plan.summary == "The test needs 1,200 users in each group for 2 days."
