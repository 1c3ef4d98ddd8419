"""`where` selects the rows of a table that mixes several kinds of event."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import offab
from offab.errors import InputError
from offab.sources.tables import read_table
from tests.log.builders import (
    as_requests,
    make_click_events,
    read_canonical_log,
    run_quality_checks,
)

IMPRESSIONS = {"action_name": "impression"}
CLICKS = {"where": {"action_name": "click"}, "within_hours": 1, "complete": True}


def mix_events(log):
    impressions = log.drop(columns="click").assign(action_name="impression")
    events = pd.concat([impressions, make_click_events(log).assign(action_name="click")])
    return events.sort_values("timestamp", kind="stable", ignore_index=True)


def test_click_rows_are_not_impressions():
    rng = np.random.default_rng(0)
    timestamps = pd.date_range("2026-03-01", periods=4000, freq="min", tz="UTC")
    log = pd.DataFrame(
        {
            "timestamp": timestamps.repeat(2),
            "request_id": np.arange(8000) // 2,
            "user_id": rng.integers(1500, size=4000).repeat(2),
            "position": np.tile([1, 2], 4000),
            "item_id": rng.random((4000, 5)).argsort()[:, :2].ravel(),
        }
    )
    log["click"] = (rng.random(8000) < 0.1 + 0.1 * log.item_id).astype(int)
    events = mix_events(log)
    evaluation = offab.evaluate(
        events,
        where=IMPRESSIONS,
        responses={"click": {"path": events, **CLICKS}},
        production={"kind": "uniform"},
        candidates={"best_two": {"kind": "uniform", "items": [3, 4]}},
    )
    assert evaluation.result.rows == 8000
    assert evaluation.production["click"] == pytest.approx(log.click.mean())
    assert evaluation.decisions.uplift[0] == pytest.approx(0.15, abs=0.02)


@pytest.mark.parametrize("writer", ["to_csv", "to_parquet"])
def test_excluded_rows_are_not_parsed(tmp_path, log, expected_log, writer):
    events = mix_events(log).astype({"timestamp": str, "position": str, "p": str})
    searches = {"action_name": ["search", None], "timestamp": "3rd of March", "position": "top"}
    getattr(pd.concat([pd.DataFrame(searches), events]), writer)(tmp_path / "events", index=False)
    responses = {"click": {"path": "events", **CLICKS}}
    settings = {"path": "events", "window_days": 3, "where": IMPRESSIONS, "responses": responses}
    assert_frame_equal(read_canonical_log(tmp_path, settings), expected_log)


def test_excluded_rows_need_not_hold_json(tmp_path, log, expected_log):
    attributes = [json.dumps({"sku": item}) for item in log.item_id]
    impressions = log.drop(columns="item_id").assign(attributes=attributes, is_bot=False)
    bots = impressions.assign(attributes="blocked", is_bot=True)
    pd.concat([impressions, bots]).to_csv(tmp_path / "events")
    settings = {"where": {"is_bot": False}, "columns": {"item_id": "attributes.sku"}}
    assert_frame_equal(read_canonical_log(tmp_path, {"path": "events", **settings}), expected_log)


def test_numbers_match_as_ids(tmp_path, log, expected_log):
    pd.concat([log.assign(page=page) for page in (1.0, 2.0, None)]).to_parquet(tmp_path / "events")
    rows = read_canonical_log(tmp_path, {"path": "events", "where": {"page": 1}})
    assert_frame_equal(rows, expected_log)


def test_a_condition_that_selects_nothing_is_named(tmp_path, log):
    log.assign(action_name="view").to_parquet(tmp_path / "events")
    assert "log.where" in run_quality_checks(tmp_path, {"path": "events", "where": IMPRESSIONS})[1]
    with pytest.raises(InputError, match=r"no column 'action'.*Correct `where`"):
        read_canonical_log(tmp_path, {"path": "events", "where": {"action": "view"}})


def test_string_views_are_read_as_strings_in_every_table(tmp_path, log, expected_log):
    def write_views(name, frame):
        view_types = {"items": pa.list_(pa.string_view())}
        view_types |= dict.fromkeys(["request_id", "item_id", "action_name"], pa.string_view())
        table = pa.Table.from_pandas(frame, preserve_index=False)
        types = [(field.name, view_types.get(field.name, field.type)) for field in table.schema]
        pq.write_table(table.cast(pa.schema(types)), tmp_path / name)
        assert pq.read_schema(tmp_path / name).field("request_id").type == pa.string_view()

    log = log.astype({"request_id": str, "item_id": str})
    write_views("events", mix_events(log))
    write_views("requests", as_requests(log))
    responses = {"click": {"path": "events", **CLICKS}}
    settings = {"path": "events", "where": IMPRESSIONS, "responses": responses}
    assert_frame_equal(read_canonical_log(tmp_path, settings), expected_log)
    rows = read_canonical_log(tmp_path, {"path": "requests", "items": "items"})
    assert_frame_equal(rows, expected_log)
    (table,) = read_table("requests", tmp_path, {"request_id": "id"})
    assert table["request_id"].type == pa.string()
