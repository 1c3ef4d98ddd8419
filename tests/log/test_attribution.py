import tempfile
from datetime import date
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from offab.errors import InputError
from offab.log.readiness import is_log_ready
from tests.log.builders import (
    HOUR,
    START,
    make_click_events,
    make_log,
    make_log_spec,
    read_canonical_log,
    run_quality_checks,
    write_days,
    write_log_with_events,
)


@pytest.mark.parametrize("match", [None, ["user_id", "item_id"], ["request_id", "position"]])
def test_duplicate_late_and_unmatched_events_change_nothing(tmp_path, log, expected_log, match):
    immediate = make_click_events(log, pd.Timedelta(0))
    late = make_click_events(log.assign(click=1), pd.Timedelta(days=4))
    events = pd.concat(
        [
            immediate,
            immediate,
            make_click_events(log, pd.Timedelta(seconds=1)),
            late,
            immediate.assign(user_id=-1, request_id=-1),
        ]
    )
    assert_frame_equal(
        read_canonical_log(tmp_path, write_log_with_events(tmp_path, log, events, match=match)),
        expected_log,
    )


def test_impressions_too_recent_for_their_responses_are_left_out(tmp_path, log, expected_log):
    events = make_click_events(log).query("timestamp < '2026-03-02 18:00Z'")
    config = write_log_with_events(tmp_path, log, events)
    assert_frame_equal(
        read_canonical_log(tmp_path, config),
        expected_log[expected_log.timestamp <= events.timestamp.max() - HOUR],
    )
    checks, failure = run_quality_checks(tmp_path, config)
    assert failure is None
    assert "are left out" in checks["click responses reach their impressions"].message


def test_amounts_are_summed_and_where_filters_events(tmp_path, log):
    first = make_click_events(log).assign(type="order", amount=2.5)
    events = pd.concat(
        [first, first, first.assign(amount=4), first.assign(type="view", amount=None)]
    )
    config = write_log_with_events(
        tmp_path, log, events, "revenue", value="amount", where={"type": "order"}, complete=True
    )
    assert (
        read_canonical_log(tmp_path, config, metrics={"revenue": None}).revenue.tolist()
        == (6.5 * log.click).tolist()
    )


def test_a_column_named_after_the_metric_is_its_value(tmp_path, log, expected_log):
    events = log[["timestamp", "request_id", "item_id", "click"]]
    assert_frame_equal(
        read_canonical_log(tmp_path, write_log_with_events(tmp_path, log, events, complete=True)),
        expected_log,
    )


HOUR_USER_ITEM = st.tuples(st.integers(0, 95), st.integers(0, 1), st.integers(0, 1))


@settings(max_examples=12)
@given(
    st.sets(HOUR_USER_ITEM, min_size=1, max_size=30),
    st.sets(HOUR_USER_ITEM, min_size=1, max_size=30),
    st.sampled_from([1, 30]),
)
def test_event_is_attributed_to_the_latest_impression_in_any_file(impressions, events, within):
    impressions = sorted(impressions | {(0, 0, 0)})
    expected = dict.fromkeys(impressions, 0)
    for hour, *pair in events:
        if earlier := [
            impression
            for impression in impressions
            if list(impression[1:]) == pair and 0 <= hour - impression[0] <= within
        ]:
            expected[max(earlier)] += 1

    def to_frame(rows):
        rows = pd.DataFrame(rows, columns=["timestamp", "user_id", "item_id"])
        return rows.assign(timestamp=START + rows.timestamp * HOUR)

    log = to_frame(impressions).assign(
        request_id=range(len(impressions)), position=1, p=0.5, click=0
    )
    with tempfile.TemporaryDirectory() as directory:
        options = {"match": ["user_id", "item_id"], "within_hours": within, "complete": True}
        config = write_log_with_events(Path(directory), log, to_frame(sorted(events)), **options)
        rows = read_canonical_log(Path(directory), config, metrics={"click": "count"})
    actual = dict(zip(rows.request_id.astype(int), rows.click, strict=True))
    assert actual == {
        index: count
        for index, (impression, count) in enumerate(expected.items())
        if impression[0] < 72
    }


def test_ids_that_never_match_fail(tmp_path, log):
    events = make_click_events(log).assign(request_id="other")
    assert (
        "No 'click' response follows"
        in run_quality_checks(tmp_path, write_log_with_events(tmp_path, log, events))[1]
    )


def test_a_day_of_lost_responses_fails(tmp_path):
    log = make_log(600)
    events = make_click_events(log[log.timestamp.dt.day != 2])
    assert (
        "No impression on 2026-03-02"
        in run_quality_checks(tmp_path, write_log_with_events(tmp_path, log, events))[1]
    )


def test_missing_daily_response_file_is_rejected(tmp_path, log):
    config = write_log_with_events(tmp_path, log, make_click_events(log), path="clicks/{date}")
    assert not is_log_ready(make_log_spec(tmp_path, config))
    write_days(make_click_events(log), tmp_path, "clicks/{date}")
    assert is_log_ready(make_log_spec(tmp_path, config))
    (tmp_path / "clicks" / str(date(2026, 3, 2))).unlink()
    with pytest.raises(InputError, match="no file for 2026-03-02"):
        read_canonical_log(tmp_path, config)
