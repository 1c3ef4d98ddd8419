"""The analysis of a running test from the log."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from offab.config.metrics import Metric
from offab.pipeline.online_results import analyze_online_tests
from offab.queue import record_progress
from tests.experiments import shop

EQUAL_SHARES = {"good": 0.5, "control": 0.5}


def get_alert_codes(progress):
    return [alert.code for alert in progress.alerts]


def test_the_result_matches_the_delta_method_by_user(claimed):
    shop.update_settings(claimed, online={"column": "arm", "cuped_days": 0})
    log = shop.write_log(claimed, range(5, 12), EQUAL_SHARES)
    shop.write_log(claimed, range(12, 15), EQUAL_SHARES)
    # A late run still ends the test on its planned day.
    progress = shop.analyze_first_test(claimed, 14)

    log = log[log.timestamp >= log[log.arm == "good"].timestamp.min()]
    values, variances = [], []
    for arm in EQUAL_SHARES:
        users = log[log.arm == arm].groupby("user_id").click.agg(["sum", "size"])
        values.append(users["sum"].sum() / users["size"].sum())
        residuals = (users["sum"] - values[-1] * users["size"]) / users["size"].mean()
        variances.append(residuals.var() / len(users))
    goal = progress.result
    assert (progress.last_day, progress.control_users) == (shop.get_date(11), len(users))
    assert goal.uplift == pytest.approx(values[0] - values[1])
    margin = stats.norm.isf(0.02) * np.sqrt(sum(variances))
    assert goal.uplift_high - goal.uplift == pytest.approx(margin, rel=0.03)
    assert [effect.status for effect in progress.effects] == ["better", "kept"]


def test_a_test_waits_for_its_rows_and_then_counts_from_the_first(claimed):
    shop.write_log(claimed, [5, 6])
    assert shop.analyze_first_test(claimed, 6).status == "waiting"
    assert shop.plan_run(claimed, 6).plan.settings.production.kind == "scores"

    def start_at_noon(rows):
        return rows.assign(arm=rows.arm.where(rows.timestamp.dt.hour >= 12, "control"))

    shop.write_log(claimed, [7], EQUAL_SHARES, start_at_noon)
    shop.write_log(claimed, [8], EQUAL_SHARES)
    progress = shop.analyze_first_test(claimed, 8)
    assert (progress.first_day, progress.days, progress.alerts) == (shop.get_date(7), 2, [])
    assert progress.message.startswith("Day 2 of 7.")


def test_a_broken_guardrail_is_flagged_on_the_first_day(claimed):
    shop.write_log(
        claimed,
        [5],
        EQUAL_SHARES,
        lambda rows: rows.assign(order=rows.order.mask(rows.arm == "good", 0)),
    )
    progress = shop.analyze_first_test(claimed, 5)
    assert (progress.status, get_alert_codes(progress)) == ("running", ["guardrail_broken"])


def test_an_uneven_split_records_nothing_unless_the_shares_are_declared(claimed):
    shop.write_log(claimed, range(5, 12), {"good": 0.4, "control": 0.6})
    progress = shop.analyze_first_test(claimed, 11)
    assert (progress.status, progress.result, get_alert_codes(progress)) == (
        "invalid",
        None,
        ["uneven_split"],
    )
    assert progress.effects[0].status == "unproven"
    record_progress(shop.open_queue(claimed).project, [progress])

    shop.update_settings(claimed, online={"column": "arm", "shares": {"good": 4, "control": 6}})
    assert shop.analyze_first_test(claimed, 11).status == "complete"


@pytest.mark.parametrize("control", ["main", None])
def test_the_control_may_be_all_other_users(claimed, control):
    share = shop.get_entry(claimed, "good").offline.plan.traffic_share
    shop.write_log(claimed, range(5, 12), {"good": share} | ({control: 1} if control else {}))
    progress = shop.analyze_first_test(claimed, 11)
    assert (progress.status, progress.control) == ("complete", control or "")


def test_a_split_by_request_is_refused(claimed):
    def assign_by_request(rows):
        return rows.assign(arm=np.where(rows.request_id % 2, "good", "control"))

    shop.write_log(claimed, range(5, 12), transform=assign_by_request)
    progress = shop.analyze_first_test(claimed, 11)
    assert (progress.status, get_alert_codes(progress)) == ("invalid", ["users_in_several_arms"])


def test_a_ramp_up_needs_no_setting_and_first_days_excludes_it(claimed):
    shop.write_log(claimed, [5, 6], {"good": 0.05, "control": 0.95})
    shop.write_log(claimed, range(7, 14), EQUAL_SHARES)
    progress = shop.analyze_first_test(claimed, 10)
    assert [period.first_day for period in progress.periods] == [shop.get_date(5), shop.get_date(7)]
    assert progress.alerts == []
    record_progress(shop.open_queue(claimed).project, [progress])

    shop.update_settings(
        claimed, online={"column": "arm", "first_days": {"good": shop.get_date(7)}}
    )
    assert shop.analyze_first_test(claimed, 6).status == "waiting"
    progress = shop.analyze_first_test(claimed, 13)
    assert (progress.status, progress.first_day) == ("complete", shop.get_date(7))


def test_too_few_users_extend_the_test_by_whole_weeks(claimed):
    share = shop.get_entry(claimed, "good").offline.plan.traffic_share
    shop.write_log(
        claimed, range(5, 19), {"good": 1.2 * share, "control": 1.2 * share}, visits=0.14
    )
    assert shop.analyze_first_test(claimed, 12).message.startswith("Day 8 of 14, extended")
    assert shop.analyze_first_test(claimed, 18).status == "complete"


def test_the_metrics_are_those_of_the_claim(queued):
    metrics = {
        "clicks": {"role": "goal", "column": "click", "per": "user"},
        "any": {"role": "guardrail", "any": "click", "margin": 0.1},
        "conversion": {"role": "guardrail", "ratio": ["order", "click"], "margin": 0.3},
    }
    shop.open_queue(queued).claim("good", by="platform", first_day=shop.get_date(5))
    shop.update_settings(queued, metrics=metrics)
    shop.write_log(queued, [5], EQUAL_SHARES)
    assert [effect.metric for effect in shop.analyze_first_test(queued, 5).effects] == [
        "click",
        "order",
    ]


def test_metrics_by_user_by_request_and_of_ratios(claimed):
    shop.delete_first_days(claimed)
    log = shop.write_log(claimed, range(5, 8), EQUAL_SHARES, lambda rows: rows.assign(weight=2))
    shop.update_settings(
        claimed,
        log={"path": "logs/*.parquet", "window_days": 2, "weight": "weight", "sample_unit": "user"},
    )
    run = shop.plan_run(claimed, 7, dry_run=True)
    metrics = {
        "clicks": Metric(role="goal", column="click", per="user"),
        "any": Metric(role="guardrail", any="click"),
        "conversion": Metric(role="guardrail", ratio=("order", "click")),
    }
    run.plan.online_tests[0] = run.plan.online_tests[0].model_copy(update={"metrics": metrics})
    control = log[
        (log.arm == "control") & (log.timestamp >= log[log.arm == "good"].timestamp.min())
    ]
    expected = [
        control.click.sum() / control.user_id.nunique(),
        control.groupby("request_id").click.max().mean(),
        control.order.sum() / control.click.sum(),
    ]
    assert [
        effect.control for effect in analyze_online_tests(run).tests[0].effects
    ] == pytest.approx(expected)


def test_days_whose_responses_may_still_arrive_are_excluded(claimed):
    log = shop.write_log(
        claimed, range(5, 12), EQUAL_SHARES, lambda rows: rows.rename(columns={"order": "o"})
    )
    log.loc[log.o > 0, ["timestamp", "request_id", "item_id"]].to_parquet(
        claimed / "orders.parquet"
    )
    orders = {"order": {"path": "orders.parquet", "within_hours": 30}}
    shop.update_settings(
        claimed, log={"path": "logs/*.parquet", "window_days": 4, "responses": orders}
    )
    progress = shop.analyze_first_test(claimed, 11)
    assert (progress.status, progress.last_day) == ("running", shop.get_date(9))


def test_an_invalid_day_before_the_window_stops_only_the_test(claimed):
    shop.write_log(
        claimed, [5], EQUAL_SHARES, lambda rows: rows.assign(click=rows.click.mask(rows.index == 9))
    )
    shop.write_log(claimed, range(6, 12), EQUAL_SHARES)
    progress = shop.analyze_first_test(claimed, 11)
    assert (progress.status, get_alert_codes(progress)) == ("waiting", ["test_unreadable"])


def test_a_log_with_no_window_is_read_up_to_the_runs_day(claimed):
    shop.update_settings(claimed, log={"path": "logs/*.parquet"})
    shop.write_log(claimed, range(5, 12), EQUAL_SHARES)
    assert [shop.analyze_first_test(claimed, day_number).days for day_number in (7, 11, 20)] == [
        3,
        7,
        7,
    ]


def test_a_log_with_no_timestamps_gives_no_result(claimed):
    pd.DataFrame(shop.simulate_day(5, EQUAL_SHARES)).drop(columns="timestamp").to_parquet(
        claimed / "all.parquet"
    )
    shop.update_settings(claimed, log={"path": "all.parquet", "columns": {"timestamp": None}})
    assert "no timestamps" in shop.analyze_first_test(claimed, 11).alerts[0].message
