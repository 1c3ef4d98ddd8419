"""Unmatched responses that are concentrated on an item, a day or an arm stop the run."""

import numpy as np
import pandas as pd
import pytest

from offab import InputError, pipeline
from offab.pipeline.check import require_passed_checks
from tests.quality.builders import plan_table_run

ITEM_COUNT, REQUEST_COUNT = 30, 6_000
ARMS = {"column": "arm", "policies": {arm: {"kind": "uniform"} for arm in "ab"}}


@pytest.fixture(autouse=True)
def use_several_shards(monkeypatch):
    monkeypatch.setattr("offab.storage.partitioning.SHARD_ROWS", 9_000)


def make_rows(seed=0, position_count=3, item_count=ITEM_COUNT):
    """Popularity and click rates differ by item. The small arm `b` has a lower click rate."""
    rng = np.random.default_rng(seed)
    popularity = -0.5 * np.log(np.arange(1, item_count + 1))
    lists = (-popularity - rng.gumbel(size=(REQUEST_COUNT, item_count))).argsort()
    requests, positions = np.indices((REQUEST_COUNT, position_count)).reshape(2, -1)
    users, items = rng.integers(1500, size=REQUEST_COUNT)[requests], lists[requests, positions]
    rates = rng.uniform(0.03, 0.3, item_count)
    rates[9] = 0.3
    return pd.DataFrame(
        {
            "timestamp": pd.Timestamp("2026-03-01", tz="UTC")
            + pd.to_timedelta(requests * 144, "s"),
            "request_id": requests,
            "user_id": users,
            "position": positions + 1,
            "item_id": items.astype(str),
            "arm": np.where(users % 5, "a", "b"),
            "click": rng.random(len(items)) < rates[items] * np.where(users % 5, 1, 0.4),
        }
    )


def check_log(directory, rows, **log):
    run = plan_table_run(directory, rows, log=log, production=ARMS)
    pipeline.extract_logs(run)
    pipeline.check_shards(run)
    return require_passed_checks(run)[-1].message


def check_events(directory, rows, events, max_unmatched=0.2, **settings):
    events.drop(columns=["click", "arm"]).to_parquet(directory / "clicks")
    responses = {"click": {"path": "clicks", "within_hours": 1, "complete": True} | settings}
    rows = rows.drop(columns="click")
    return check_log(directory, rows, responses=responses, max_unmatched=max_unmatched)


def corrupt_requests(events, is_corrupt):
    return events.assign(request_id=events.request_id + 10**6 * is_corrupt)


@pytest.mark.parametrize(
    ("position_count", "share", "match"),
    [(1, 1, None), (3, 1, None), (3, 0.5, None), (3, 1, ["user_id", "item_id"])],
)
def test_misspelled_item_stops_the_run(tmp_path, position_count, share, match):
    rows = make_rows(position_count=position_count)
    clicks = rows[rows.click]
    is_misspelled = (clicks.item_id == "9") & (clicks.request_id % 10 < 10 * share)
    events = clicks.assign(item_id=clicks.item_id.mask(is_misspelled, "09"))
    with pytest.raises(InputError, match="concentrated on the item '9', where"):
        check_events(tmp_path, rows, events, match=match)


def test_many_rare_misspelled_items_stop_the_run(tmp_path):
    rows = make_rows(item_count=600)
    clicks = rows[rows.click]
    is_misspelled = clicks.item_id.astype(int) >= 520
    events = clicks.assign(item_id=clicks.item_id.mask(is_misspelled, "0" + clicks.item_id))
    with pytest.raises(InputError, match="concentrated on items that have no matched response"):
        check_events(tmp_path, rows, events)


@pytest.mark.parametrize(
    ("condition", "label"),
    [
        ("item_id == '9'", "the item '9'"),
        ("timestamp.dt.day == 5", "2026-03-05"),
        ("arm == 'b'", "the arm 'b'"),
    ],
)
def test_unknown_requests_in_one_group_stop_the_run_until_allowed(tmp_path, condition, label):
    rows = make_rows()
    clicks = rows[rows.click]
    is_corrupt = (clicks.eval(condition) & (clicks.index % 2 == 0)) | (clicks.index % 25 == 0)
    events = corrupt_requests(clicks, is_corrupt)
    with pytest.raises(InputError, match=f"concentrated on {label}, where"):
        check_events(tmp_path, rows, events)
    assert "concentrated" not in check_events(tmp_path, rows, events, max_unmatched=0.7)


def test_arm_without_responses_is_found_without_user_ids(tmp_path):
    rows = make_rows()
    events = corrupt_requests(rows, rows.arm == "b")[rows.click].drop(columns="user_id")
    with pytest.raises(InputError, match="concentrated on the arm 'b'"):
        check_events(tmp_path, rows, events)


def test_early_clock_in_one_arm_stops_the_run(tmp_path):
    rows = make_rows()
    lag = pd.to_timedelta(30 * ((rows.arm == "b") & (rows.index % 2 == 0)), "min")
    with pytest.raises(InputError, match="concentrated on the arm 'b'"):
        check_events(tmp_path, rows, rows.assign(timestamp=rows.timestamp - lag)[rows.click])


def test_misspelled_chosen_item_stops_the_run(tmp_path):
    rows = make_rows()
    rows["clicked"] = rows.item_id.replace("9", "09").where(rows.click)
    requests = rows.groupby(["timestamp", "request_id", "user_id", "arm"], as_index=False).agg(
        shown=("item_id", list), clicked=("clicked", list)
    )
    with pytest.raises(InputError, match="concentrated on the item '9'"):
        check_log(tmp_path, requests, items="shown", chosen={"click": "clicked"})


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("source", ["lost", "other_page", "uniform_items", "advert", "organic"])
def test_unmatched_events_without_a_cluster_pass(tmp_path, source, seed):
    rows, rng = make_rows(seed), np.random.default_rng(seed)
    clicks = rows[rows.click]
    extra = rows.sample(len(clicks) // 6, random_state=seed)
    random_items = rng.integers(ITEM_COUNT, size=len(extra))
    extra = {
        "lost": corrupt_requests(clicks.sample(len(extra), random_state=seed), True),
        "other_page": corrupt_requests(extra, True),
        "uniform_items": corrupt_requests(extra, True).assign(item_id=random_items.astype(str)),
        "advert": extra.assign(item_id="banner"),
        "organic": extra.assign(item_id=(random_items // 3 + 100).astype(str)),
    }[source]
    match = ["user_id", "item_id"] if source == "organic" else None
    message = check_events(tmp_path, rows, pd.concat([clicks, extra]), match=match)
    assert "match no impression" in message and "concentrated" not in message


@pytest.mark.parametrize("mean_delay_hours", [12, 36])
def test_late_responses_to_impressions_before_the_log_are_not_lost(tmp_path, mean_delay_hours):
    rows = make_rows()
    clicks = rows[rows.click]
    delays = np.random.default_rng(0).exponential(mean_delay_hours, len(clicks))
    events = clicks.assign(timestamp=clicks.timestamp + pd.to_timedelta(delays, "h"))
    rows = rows[rows.timestamp >= "2026-03-04"]
    assert "concentrated" not in check_events(tmp_path, rows, events, within_hours=12)

    events = corrupt_requests(events, events.item_id == "9")
    with pytest.raises(InputError, match="concentrated on the item '9'"):
        check_events(tmp_path, rows, events, within_hours=12)
