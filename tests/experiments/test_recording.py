"""A result comes only from whole, checked days with both groups, against a known control."""

from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.experiments import shop

EQUAL_SHARES = {"good": 0.5, "control": 0.5}


def get_alert_codes(progress):
    return [alert.code for alert in progress.alerts]


def keep_first_hours(rows):
    return rows[rows.timestamp.dt.hour < 2]


def test_a_control_with_another_spelling_is_not_guessed(claimed):
    log = shop.write_log(claimed, range(5, 12), {"good": 0.2, "Control": 0.2})
    progress = shop.analyze_first_test(claimed, 11)
    assert (progress.status, progress.control, progress.effects) == ("waiting", None, [])
    assert get_alert_codes(progress) == ["control_unknown"]
    assert "'Control'" in progress.alerts[0].message

    shop.update_settings(claimed, online={"column": "arm", "control": "Control"})
    progress = shop.analyze_first_test(claimed, 11)
    assert (progress.status, progress.control) == ("complete", "Control")
    assert progress.result.control == pytest.approx(log[log.arm == "Control"].click.mean(), 0.01)
    assert "its control, 'Control'," in progress.summary


def test_a_named_control_with_no_rows_is_reported(claimed):
    shop.write_log(claimed, [5], EQUAL_SHARES)
    shop.update_settings(claimed, online={"column": "arm", "control": "holdout"})
    (alert,) = shop.analyze_first_test(claimed, 5).alerts
    assert (alert.code, "'holdout'" in alert.message) == ("control_unknown", True)


def test_a_partial_last_day_leaves_the_test_open_until_it_arrives(claimed):
    shop.write_log(claimed, range(5, 11), EQUAL_SHARES)
    shop.write_log(claimed, [11], EQUAL_SHARES, keep_first_hours)
    shop.run_pipeline(claimed, 11)
    entry = shop.get_entry(claimed, "good")
    assert (entry.state, entry.progress.days) == ("running", 6)
    assert entry.progress.excluded_days == [shop.get_date(11)]

    shop.write_log(claimed, [11], EQUAL_SHARES)
    report = unescape(Path(shop.run_pipeline(claimed, 11).report).read_text())
    entry = shop.get_entry(claimed, "good")
    assert (entry.state, entry.progress.days, entry.progress.alerts) == ("finished", 7, [])
    assert "its control, 'control'," in report
    assert entry.progress.summary in report


@pytest.mark.parametrize(
    "transform", [None, keep_first_hours, lambda rows: rows[rows.arm != "control"]]
)
def test_a_lost_day_is_made_up_for(claimed, transform):
    shop.write_log(claimed, [5, *range(7, 13)], EQUAL_SHARES)
    if transform:
        shop.write_log(claimed, [6], EQUAL_SHARES, transform)
    progress = shop.analyze_first_test(claimed, 11)
    assert (progress.status, progress.days) == ("running", 6)
    assert get_alert_codes(progress) == ["days_excluded"]
    assert "2026-03-06" in progress.alerts[0].message
    progress = shop.analyze_first_test(claimed, 12)
    assert (progress.status, progress.days) == ("complete", 7)


def test_an_arm_that_is_served_on_one_day_of_seven_has_no_result(claimed):
    shop.write_log(claimed, [5], EQUAL_SHARES)
    shop.write_log(claimed, range(6, 12), {"control": 0.5})
    progress = shop.analyze_first_test(claimed, 11)
    assert (progress.status, progress.days, len(progress.excluded_days)) == ("running", 1, 6)


def test_duplicate_rows_before_the_window_leave_the_test_open(claimed):
    def duplicate_clicks(rows):
        return pd.concat([rows, rows[(rows.arm == "good") & (rows.click == 1)]])

    shop.write_log(claimed, [5], EQUAL_SHARES, duplicate_clicks)
    shop.write_log(claimed, range(6, 12), EQUAL_SHARES)
    result = shop.run_pipeline(claimed, 11)
    assert get_alert_codes(result.online.tests[0]) == ["test_unreadable"]
    assert "duplicate" in result.online.tests[0].alerts[0].message
    assert shop.get_entry(claimed, "good").state == "running"


def test_an_invalid_day_before_the_test_only_disables_cuped(claimed):
    shop.write_log(claimed, range(5, 12), EQUAL_SHARES)
    assert shop.analyze_first_test(claimed, 11).result.variance_reduction > 0
    shop.write_log(claimed, [2], transform=lambda rows: pd.concat([rows, rows]))
    online = shop.run_pipeline(claimed, 11).online
    assert online.tests[0].result.variance_reduction == 0
    assert [notice.code for notice in online.notices] == ["cuped_unavailable"]


def test_a_ramp_up_with_a_fixed_control_finds_no_winner_under_drift(claimed):
    def simulate_clicks(rows):
        rate = 0.1 if rows.timestamp.iloc[0].date() < shop.get_date(9) else 0.3
        return rows.assign(click=1 * (np.random.default_rng(len(rows)).random(len(rows)) < rate))

    shop.write_log(claimed, range(5, 9), {"control": 0.5, "good": 0.05}, simulate_clicks)
    shop.write_log(claimed, range(9, 12), {"control": 0.5, "good": 0.5}, simulate_clicks)
    progress = shop.analyze_first_test(claimed, 11)
    assert (progress.status, len(progress.periods)) == ("complete", 2)
    assert progress.result.uplift_low < 0 < progress.result.uplift_high


@pytest.mark.parametrize("hour", [3, 12, 22])
def test_the_shares_may_change_in_the_middle_of_a_day(claimed, hour):
    initial_shares = {"good": 0.1, "control": 0.9}

    def ramp_up(rows):
        earlier_rows = shop.simulate_day(7, initial_shares)
        return rows.mask(rows.timestamp.dt.hour < hour, earlier_rows, axis=0)

    shop.write_log(claimed, [5, 6], initial_shares)
    shop.write_log(claimed, [7], EQUAL_SHARES, ramp_up)
    shop.write_log(claimed, range(8, 12), EQUAL_SHARES)
    progress = shop.analyze_first_test(claimed, 11)
    assert (progress.status, progress.alerts) == ("complete", [])
    assert [(period.first_day.day, period.last_day.day) for period in progress.periods] == [
        (5, 6),
        (8, 11),
    ]


def test_a_crawler_is_capped_and_counted(claimed):
    def add_crawler(rows):
        crawler = pd.concat([rows[rows.arm == "good"].head(2)] * 3_000, ignore_index=True)
        return pd.concat([rows, crawler.assign(request_id=crawler.index // 2, click=0, order=0)])

    shop.write_log(claimed, range(5, 12), EQUAL_SHARES)
    clean = shop.analyze_first_test(claimed, 11)
    shop.write_log(claimed, [6], EQUAL_SHARES, add_crawler)
    progress = shop.analyze_first_test(claimed, 11)
    assert (clean.capped_users, progress.capped_users) == (0, 1)
    assert progress.result.uplift == pytest.approx(clean.result.uplift, abs=0.003)


def test_cuped_does_not_subtract_a_response_that_labels_the_user(claimed):
    """An export repeats such a label on the user's rows from before the test too."""
    probabilities = np.where(shop.ASSIGNMENT_HASH < 0.5, 0.5, 0.3)
    labels = 1 * (np.random.default_rng(1).random(shop.USERS) < probabilities)

    def add_labels(rows):
        return rows.assign(order=labels[rows.user_id])

    shop.write_log(claimed, range(1, 5), transform=add_labels)
    shop.write_log(claimed, range(5, 12), EQUAL_SHARES, add_labels)
    adjusted = shop.analyze_first_test(claimed, 11).effects[1]
    shop.update_settings(claimed, online={"column": "arm", "cuped_days": 0})
    assert adjusted.uplift == pytest.approx(shop.analyze_first_test(claimed, 11).effects[1].uplift)


def test_cuped_does_not_subtract_events_that_the_test_caused(claimed):
    """Events match by user and item, so an earlier impression could be credited with them too."""
    shop.write_log(claimed, range(5, 16), EQUAL_SHARES)
    files = sorted((claimed / "logs").iterdir())
    log = pd.concat(map(pd.read_parquet, files))
    log[log.click == 1][["timestamp", "user_id", "item_id"]].to_parquet(claimed / "clicks.parquet")
    for file in files:
        pd.read_parquet(file).drop(columns="click").to_parquet(file)
    clicks = {"path": "clicks.parquet", "match": ["user_id", "item_id"], "within_hours": 72}
    settings = {"path": "logs/*.parquet", "window_days": 7, "responses": {"click": clicks}}
    shop.update_settings(claimed, log=settings)
    expected = shop.analyze_first_test(claimed, 15).result
    # At the test's start, the arm's users respond to the items that they saw just before it.
    arm_users = np.flatnonzero(shop.ASSIGNMENT_HASH < 0.5)
    events = pd.read_parquet(claimed / "clicks.parquet")
    start = pd.Timestamp(shop.get_date(5), tz="UTC")
    is_late = log.timestamp.between(start - pd.Timedelta(days=2), start)
    extra = log[is_late & log.user_id.isin(arm_users)][["user_id", "item_id"]].drop_duplicates()
    pd.concat([events, extra.assign(timestamp=start)]).to_parquet(claimed / "clicks.parquet")
    assert shop.analyze_first_test(claimed, 15).result.uplift == pytest.approx(expected.uplift)
