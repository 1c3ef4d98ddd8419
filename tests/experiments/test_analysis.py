"""The interim analysis on simulated arrays: periods, caps, CUPED and error rates."""

import datetime as dt
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import tea_tasting

from benchmarks import online_tests as simulated
from offab.config.metrics import Metric
from offab.config.online import OnlineSettings
from offab.experiments.analysis import InterimAnalysis
from offab.experiments.arms import OnlineTestSpec
from offab.experiments.days import find_partial_days
from offab.experiments.user_days import ARM, CONTROL, OTHER, MetricValues, UserDays
from offab.results.online import OnlineTest

PLAN = OnlineTest(users_per_group=1, days=7)
DAILY = replace(simulated.TYPICAL, visits=1, gain=0)


def draw_test(shop=DAILY, groups=None, daily_factors=1, seed=0):
    groups = simulated.make_groups(2_000, 2_000, 7) if groups is None else groups
    return shop.draw_test(np.random.default_rng(seed), groups, daily_factors)


def analyze_last_day(test, plan=PLAN, **settings):
    (progress,) = test.iter_progress(plan, OnlineSettings(**settings), [test.groups.shape[1]])
    return progress


def analyze_shards(shards, day_count=1):
    first_day, metrics = simulated.FIRST_DAY, {"goal": Metric(role="goal", kind="binary")}
    test = OnlineTestSpec(
        candidate="a", version="1", arm="a", first_day=first_day, plan=PLAN, metrics=metrics
    )
    today = first_day + dt.timedelta(day_count - 1)
    analysis = InterimAnalysis(test, "control", OnlineSettings(), today, first_day, today, shards)
    return analysis.compute_progress()


def make_one_day_shard(groups, numerators, denominators):
    values = MetricValues(np.array([numerators, denominators], float))
    users = np.arange(len(groups))
    return UserDays(len(users), users, np.zeros_like(users), groups, {"goal": values})


def get_alert_codes(progress):
    return [alert.code for alert in progress.alerts]


@pytest.mark.parametrize("use_cuped", [False, True])
@pytest.mark.parametrize("per_user", [False, True])
@pytest.mark.parametrize("arm_users", [2_000, 500])
def test_the_estimate_and_its_standard_error_match_tea_tasting(use_cuped, per_user, arm_users):
    groups = simulated.make_groups(arm_users, 2_000, 7)
    test = draw_test(replace(DAILY, per_user=per_user, gain=0.1), groups)
    test = test.select_users(test.log.items.any(axis=1))
    totals = np.sum([*test.log, *test.history], axis=2)
    columns = dict(zip(["clicks", "items", "pre_clicks", "pre_items"], totals, strict=True))
    table = pa.table(columns | {"variant": (test.groups[:, 0] == ARM) * 1})
    metric = tea_tasting.RatioOfMeans(
        "clicks",
        None if per_user else "items",
        "pre_clicks" if use_cuped else None,
        "pre_items" if use_cuped and not per_user else None,
    )
    expected = tea_tasting.Experiment(goal=metric).analyze(table)["goal"]

    shares = {"candidate": arm_users, "control": 2_000}
    goal = analyze_last_day(test, cap_users=False, cuped_days=7 * use_cuped, shares=shares).result
    assert goal.uplift == pytest.approx(expected.effect_size, rel=1e-9)
    assert goal.standard_error == pytest.approx(expected.effect_size / expected.statistic, rel=1e-9)


def test_cuped_removes_30_percent_of_the_variance_of_returning_users():
    shop, groups = replace(DAILY, per_user=True), simulated.make_groups(300, 300, 7)
    tests = [draw_test(shop, groups, seed=seed) for seed in range(100)]
    adjusted, unadjusted = (
        [analyze_last_day(test, cuped_days=days).effects[0] for test in tests] for days in (7, 0)
    )
    variance = np.var([effect.uplift for effect in adjusted])
    assert variance < 0.7 * np.var([effect.uplift for effect in unadjusted])
    assert variance == pytest.approx(np.mean([e.standard_error**2 for e in adjusted]), rel=0.3)
    assert np.mean([effect.variance_reduction for effect in adjusted]) > 0.3


@pytest.mark.parametrize("is_same_split", [False, True])
def test_cuped_is_skipped_if_an_earlier_arm_served_one_group(is_same_split):
    shard = draw_test().to_user_days()
    users = np.unique(shard.user[shard.group == ARM] if is_same_split else shard.user[::3])
    progress = analyze_shards([replace(shard, earlier_arms={"earlier": users})], 7)
    assert (progress.result.variance_reduction == 0) == is_same_split
    assert ("CUPED removes" in progress.summary) != is_same_split


def test_the_result_does_not_depend_on_the_shards():
    case = simulated.NullTest(simulated.CRAWLERS, ramp_up=(0.1, 0.1), ramp_from=CONTROL)
    test = case.draw(np.random.default_rng(0))
    shards = [test.select_users(np.arange(start, 2_000, 3)).to_user_days() for start in range(3)]
    whole, merged = analyze_shards([test.to_user_days()], 7), analyze_shards(shards, 7)
    assert (merged.periods, merged.capped_users) == (whole.periods, whole.capped_users)
    assert merged.result.uplift_low == pytest.approx(whole.result.uplift_low)


@pytest.mark.parametrize("ramp_from", [OTHER, CONTROL])
@pytest.mark.parametrize("per_user", [False, True])
def test_a_ramp_up_under_drift_gives_the_true_effect(ramp_from, per_user):
    groups = simulated.make_groups(20_000, 20_000, 7)
    groups[2_000:20_000, :4] = ramp_from
    shop = replace(DAILY, gain=0.1, per_user=per_user)
    test = draw_test(shop, groups, np.repeat([1, 1.6], [4, 3]))
    progress = analyze_last_day(test)
    assert [(period.first_day.day, period.last_day.day) for period in progress.periods] == [
        (1, 4),
        (5, 7),
    ]
    goal, control = progress.result, test.log.select(np.s_[20_000:])
    assert goal.uplift_low < 0.1 * goal.control < goal.uplift_high
    assert goal.status == "better"
    if per_user:  # still the total over the whole test
        expected = control.responses.sum() / control.items.any(axis=1).sum()
        assert goal.control == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("lost_days", [np.s_[:2], np.s_[3:5], np.s_[5:]])
def test_lost_users_are_not_mistaken_for_a_ramp_up(lost_days):
    test = draw_test()
    test.log.items[:700, lost_days] = 0
    progress = analyze_last_day(test)
    assert (progress.status, get_alert_codes(progress)) == ("invalid", ["uneven_split"])


def test_a_ramp_up_that_outlasts_the_plan_resumes_the_test():
    groups = simulated.make_groups(2_000, 2_000, 14)
    groups[400:2_000, :8] = OTHER
    analyses = draw_test(groups=groups).iter_progress(PLAN, OnlineSettings(), [7, 8, 10, 14])
    assert [progress.status for progress in analyses] == ["invalid"] * 2 + ["running", "complete"]


def test_a_ramp_up_extends_a_test_that_it_leaves_underpowered():
    groups = simulated.make_groups(2_000, 2_000, 7)
    plan = OnlineTest(users_per_group=1_800, days=7)
    assert analyze_last_day(draw_test(groups=groups), plan).status == "complete"
    groups[100:2_000, :4] = OTHER
    assert analyze_last_day(draw_test(groups=groups), plan).message.startswith("Day 7 of 14")


@pytest.mark.parametrize("responses", [0, 3_000])
@pytest.mark.parametrize("user", [0, -1])
def test_a_crawler_in_either_group_is_capped(responses, user):
    shop = replace(DAILY, visits=0.2, visits_log_std=0, gain=0.3)
    test = draw_test(shop)
    clean = analyze_last_day(test)
    test.log.items[user, 3], test.log.responses[user, 3] = 15_000, responses
    capped, uncapped = analyze_last_day(test), analyze_last_day(test, cap_users=False)
    assert (clean.capped_users, capped.capped_users, uncapped.capped_users) == (0, 1, 0)
    assert capped.result.uplift == pytest.approx(clean.result.uplift, rel=0.06)
    assert uncapped.result.uplift != pytest.approx(clean.result.uplift, rel=0.5)
    assert "1 outlying user is capped" in capped.summary


def test_a_test_whose_arm_stopped_is_never_recorded():
    groups = simulated.make_groups(500, 500, 14)
    groups[:500, 1:] = OTHER
    week, last = draw_test(groups=groups).iter_progress(PLAN, OnlineSettings(max_days=7), [7, 14])
    assert (week.status, week.days, get_alert_codes(week)) == ("running", 1, ["days_excluded"])
    assert (last.status, get_alert_codes(last)) == ("invalid", ["too_few_days", "days_excluded"])


def test_daily_analyses_control_the_false_positive_rate():
    """The benchmark has 500 trials for each hazard. This has them all at once."""
    case = simulated.NullTest(
        simulated.CRAWLERS, users=(400, 400), ramp_up=(0.2, 0.2), lost_day_count=1
    )
    rates = simulated.simulate_null_rates(case, trials := 150)
    assert rates.false_positive <= 0.05 + 2 * (0.05 * 0.95 / trials) ** 0.5
    assert rates.recorded > 0.9


@pytest.mark.parametrize(("users", "alerts"), [(48_000, ["uneven_split"]), (49_800, [])])
def test_a_48_to_52_split_of_100_000_users_is_flagged(users, alerts):
    groups = np.repeat([ARM, CONTROL], [users, 100_000 - users])
    shard = make_one_day_shard(groups, np.arange(100_000) % 2, np.ones(100_000))
    assert get_alert_codes(analyze_shards([shard])) == alerts


@pytest.mark.parametrize("rate", [0, 1])
def test_a_constant_metric_has_no_interval(rate):
    denominators = np.random.default_rng(0).integers(1, 20, 1_000)
    shard = make_one_day_shard(np.arange(1_000) % 2, rate * denominators, denominators)
    assert analyze_shards([shard]).effects[0].uplift_low is None


@pytest.mark.parametrize("arm_rate", [0, 1])
def test_the_interval_of_a_share_stays_within_its_range(arm_rate):
    groups = np.arange(200) % 2
    responses = np.where(groups == ARM, arm_rate, np.arange(200) % 4 == 1)
    goal = analyze_shards([make_one_day_shard(groups, responses, np.ones(200))]).effects[0]
    assert goal.control + (goal.uplift_high if arm_rate else goal.uplift_low) == arm_rate


@pytest.mark.parametrize(
    ("hours", "is_partial"),
    [(np.s_[:], False), (np.s_[:20], True), (np.s_[6:], True), (np.s_[:0], True)],
)
def test_a_day_that_lacks_hours_is_partial(hours, is_partial):
    visits, days = np.full((3, 24), 50), [dt.date(2026, 3, day) for day in (1, 2, 3)]
    visits[1] = 0
    visits[1, hours] = 30
    assert list(find_partial_days(days, visits)) == [days[1]] * is_partial


def test_a_daily_mailing_may_change_its_hour():
    visits = 1_000 * np.eye(24)[[9, 9, 11]]
    assert find_partial_days([dt.date(2026, 3, day) for day in (1, 2, 3)], visits) == {}


def test_a_weekend_that_is_always_quiet_is_whole():
    days = [dt.date(2026, 3, 2) + dt.timedelta(index) for index in range(21)]
    visits = np.array([np.full(24, 2 if day.weekday() >= 5 else 50) for day in days])
    visits[2] = 2  # an outage on a Wednesday
    assert list(find_partial_days(days, visits)) == [days[2]]
    assert list(find_partial_days(days[:7], visits, days[7:])) == [days[2]]
