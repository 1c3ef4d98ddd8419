"""Clock skew, outlying event timestamps, and the share of responses that match nothing."""

import json

import numpy as np
import pandas as pd
import pytest

import offab
from offab.errors import InputError
from tests.log.builders import (
    HOUR,
    START,
    as_requests,
    extract_log,
    make_click_events,
    make_log,
    read_canonical_log,
    run_quality_checks,
    write_log_with_events,
)

CHECK_NAME = "click responses reach their impressions"


def make_skewed_clicks(log, minutes):
    """The clocks of a third of the users lag by `minutes`."""
    clicks = make_click_events(log, pd.Timedelta(seconds=10))
    lag = pd.to_timedelta(minutes * (clicks.user_id % 3 == 0), "min")
    return clicks.assign(timestamp=clicks.timestamp - lag)


def test_events_within_the_skew_limit_are_attributed(tmp_path, log):
    config = write_log_with_events(tmp_path, log, make_skewed_clicks(log, 1.5), complete=True)
    assert read_canonical_log(tmp_path, config).click.tolist() == log.click.tolist()
    assert run_quality_checks(tmp_path, config)[0][CHECK_NAME].message.startswith(
        f"0.0% of {log.click.sum()} "
    )


def test_skew_above_the_limit_fails_until_skew_minutes_is_raised(tmp_path, log):
    events = make_skewed_clicks(log, 30)
    failure = run_quality_checks(
        tmp_path, write_log_with_events(tmp_path, log, events, complete=True)
    )[1]
    assert "are stamped before it" in failure and "skew_minutes" in failure
    config = write_log_with_events(tmp_path, log, events, complete=True, skew_minutes=45)
    assert read_canonical_log(tmp_path, config).click.tolist() == log.click.tolist()


def test_event_matched_by_user_is_never_attributed_to_a_later_impression(tmp_path, log):
    log = log.assign(user_id=log.request_id)
    config = write_log_with_events(
        tmp_path, log, make_skewed_clicks(log, 1.5), complete=True, match=["user_id", "item_id"]
    )
    assert (
        read_canonical_log(tmp_path, config).query("user_id.astype('int') % 3 == 0").click.sum()
        == 0
    )
    assert "match them by request_id" in run_quality_checks(tmp_path, config)[1]


def test_many_unknown_requests_stop_the_run_unless_they_are_declared(tmp_path, log):
    events = make_click_events(log)
    events["request_id"] = events.request_id.astype(str).mask(events.request_id % 2 == 0, "r-1")
    config = write_log_with_events(tmp_path, log, events, complete=True)
    assert "have ids that weren't shown" in run_quality_checks(tmp_path, config)[1]
    checks, failure = run_quality_checks(tmp_path, config | {"max_unmatched": 0.9})
    assert failure is None and "match no impression" in checks[CHECK_NAME].message


def test_orders_of_items_that_were_not_shown_are_only_reported(tmp_path, log):
    events = pd.concat([make_click_events(log), make_click_events(log.assign(click=1, item_id=99))])
    config = write_log_with_events(
        tmp_path, log, events, complete=True, match=["user_id", "item_id"]
    )
    checks, failure = run_quality_checks(tmp_path, config)
    assert failure is None and "have ids that weren't shown" in checks[CHECK_NAME].message


def test_responses_to_pinned_rows_are_neither_counted_nor_lost(tmp_path, log):
    make_click_events(log).to_parquet(tmp_path / "clicks")
    responses = {"click": {"path": "clicks", "within_hours": 1, "complete": True}}
    settings = {"responses": responses, "pinned_positions": [1], "max_unmatched": 0}
    _, rows = extract_log(tmp_path, log.drop(columns="click"), **settings)
    assert rows.get_values("click").sum() == log.query("position > 1").click.sum()


@pytest.mark.parametrize("window_days", [None, 3])
@pytest.mark.parametrize(("days_ahead", "outlier_count"), [(180, 1), (2, 1), (3, 4)])
def test_outlying_future_events_do_not_move_the_watermark(
    tmp_path, window_days, days_ahead, outlier_count
):
    log = make_log(900)
    end = START + 72 * HOUR
    events = make_click_events(log, 20 * HOUR).loc[lambda clicks: clicks.timestamp < end]
    config = write_log_with_events(tmp_path, log, events, within_hours=24) | {
        "window_days": window_days
    }
    expected = read_canonical_log(tmp_path, config)
    assert expected.timestamp.max() < end - 24 * HOUR
    outliers = events[:outlier_count].assign(timestamp=end + days_ahead * 24 * HOUR)
    pd.concat([events, outliers]).to_csv(tmp_path / "events.csv")
    pd.testing.assert_frame_equal(read_canonical_log(tmp_path, config), expected)


def test_an_events_field_is_read_by_its_dotted_name(tmp_path, log):
    config = write_log_with_events(
        tmp_path, log, make_click_events(log), path="events.jsonl", complete=True
    )
    lines = (
        {"timestamp": str(timestamp), "request_id": request, "about": {"object": {"id": str(item)}}}
        for timestamp, request, _, _, item in make_click_events(log).itertuples(index=False)
    )
    (tmp_path / "events.jsonl").write_text("\n".join(map(json.dumps, lines)))
    config["responses"]["click"]["columns"] = {"item_id": "about.object.id"}
    assert read_canonical_log(tmp_path, config).click.tolist() == log.click.tolist()
    config["responses"]["click"]["columns"] = {"item_id": "about"}
    with pytest.raises(InputError, match="Name a record's field with a dot"):
        read_canonical_log(tmp_path, config)


def make_chosen_log(log):
    clicked = log[log.click == 1].groupby("request_id").item_id.agg(list)
    requests = as_requests(log).drop(columns=["click", "p"])
    return requests.assign(got=[clicked.get(request, []) for request in requests.request_id])


def test_chosen_needs_no_timestamp(log):
    result = offab.evaluate(
        make_chosen_log(log).drop(columns="timestamp"),
        items="items",
        chosen={"click": "got"},
        columns={"timestamp": None},
        production={"kind": "uniform"},
        candidates={"same": {"kind": "uniform"}},
    ).result
    assert (result.rows, result.production["click"]) == (360, pytest.approx(log.click.mean()))


def test_chosen_ids_that_often_match_no_item_stop_the_run(tmp_path, log):
    requests = make_chosen_log(log)
    requests["got"] = [
        np.array(ids, int) + 100 * (index % 2) for index, ids in enumerate(requests.got)
    ]
    requests.to_parquet(tmp_path / "log")
    settings = {"path": "log", "items": "items", "chosen": {"click": "got"}}
    lost = log.query("request_id % 2 == 1").click.sum()
    assert (
        f"{lost} have ids that weren't shown"
        in run_quality_checks(tmp_path, settings, propensities=())[1]
    )
