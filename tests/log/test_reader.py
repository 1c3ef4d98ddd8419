import json
import re
from datetime import date

import pandas as pd
import pytest
import yaml
from pandas.testing import assert_frame_equal

from offab.errors import InputError
from offab.log.partitions import list_log_partitions
from offab.log.readiness import is_log_ready
from offab.sources import file_source
from tests.log.builders import as_requests, make_log_spec, read_canonical_log, write_days


@pytest.mark.parametrize(
    ("path", "name"), [("logs/{date}.parquet",) * 2, ("logs", "logs/date={date}/part-0.parquet")]
)
def test_only_the_window_is_read(tmp_path, log, expected_log, path, name):
    write_days(log, tmp_path, name)
    for outside in ("2026-03-01", "2026-03-03"):
        (tmp_path / name.format(date=outside)).write_text("damaged")
    rows = read_canonical_log(tmp_path, {"path": path, "window_days": 1}, date(2026, 3, 2))
    assert_frame_equal(
        rows, expected_log[expected_log.day == date(2026, 3, 2)].reset_index(drop=True)
    )


@pytest.mark.parametrize("zone", ["Asia/Seoul", "America/Los_Angeles"])
@pytest.mark.parametrize("path", ["logs/{date}", "whole"])
def test_a_day_begins_in_the_time_zone(tmp_path, log, zone, path):
    write_days(log, tmp_path, "logs/{date}")
    log.to_parquet(tmp_path / "whole", row_group_size=10)
    day = date(2026, 3, 2)
    rows = read_canonical_log(tmp_path, {"path": path, "window_days": 1, "timezone": zone}, day)
    expected = log[log.timestamp.dt.tz_convert(zone).dt.date == day]
    assert rows.timestamp.tolist() == expected.timestamp.tolist()
    assert set(rows.day) == {day}


def test_a_large_file_is_split_by_row_groups(tmp_path, log, expected_log, monkeypatch):
    log.to_parquet(tmp_path / "log", row_group_size=25)
    monkeypatch.setattr(file_source, "_MAX_PARTITION_BYTES", (tmp_path / "log").stat().st_size // 4)
    assert (
        len(
            {
                partition.fingerprint
                for partition in list_log_partitions(make_log_spec(tmp_path, "log"))
            }
        )
        == 4
    )
    assert_frame_equal(read_canonical_log(tmp_path, "log"), expected_log)


@pytest.mark.parametrize("path", ["logs/{date}", "logs/*"])
def test_the_log_is_ready_once_its_last_day_arrives(tmp_path, log, path):
    spec = make_log_spec(tmp_path, {"path": path, "window_days": 3})
    assert not is_log_ready(spec)
    write_days(log[log.timestamp < "2026-03-03"], tmp_path, "logs/{date}")
    assert not is_log_ready(spec)
    write_days(log, tmp_path, "logs/{date}")
    assert is_log_ready(spec)


def test_other_names_and_positions_from_0(tmp_path, log, expected_log):
    log.assign(position=log.position - 1).rename(columns={"item_id": "track"}).to_csv(
        tmp_path / "log"
    )
    settings = {"path": "log", "first_position": 0, "columns": {"item_id": "track"}}
    assert_frame_equal(read_canonical_log(tmp_path, settings), expected_log)


def test_a_log_may_hold_items_and_responses_alone(tmp_path, log):
    log[["item_id", "click", "p"]].to_csv(tmp_path / "log")
    absent_columns = dict.fromkeys(["request_id", "user_id", "position"])
    rows = read_canonical_log(tmp_path, {"path": "log", "columns": absent_columns})
    assert list(rows) == ["click", "item_id", "p", "position"]
    assert set(rows.position) == {1}
    with pytest.raises(InputError, match="no column 'timestamp'"):
        read_canonical_log(tmp_path, {"path": "log", "columns": absent_columns, "window_days": 1})


def test_file_date_replaces_a_missing_timestamp(tmp_path, log, expected_log):
    write_days(log, tmp_path, "{date}")
    rows = read_canonical_log(
        tmp_path, {"path": "{date}", "window_days": 3, "columns": {"timestamp": None}}
    )
    assert rows.day.value_counts().to_dict() == expected_log.day.value_counts().to_dict()


def test_hive_partition_is_a_column(tmp_path, log):
    log.assign(device=["tv", "a phone"] * 180).to_parquet(tmp_path / "log", partition_cols="device")
    assert (
        read_canonical_log(tmp_path, "log", label_columns=["device"]).device.tolist()
        == ["tv", "a phone"] * 180
    )


def test_invalid_optional_column_becomes_null(tmp_path, log):
    log.assign(q=["0.5", "oops"] * 180, key=2.0**60).to_parquet(tmp_path / "log")
    rows = read_canonical_log(
        tmp_path,
        "log",
        optional_number_columns=["q", "gone"],
        optional_label_columns=["key", "lost", "day"],
    )
    assert rows.q.fillna(-1).tolist() == [0.5, -1] * 180
    assert rows.key.isna().all()
    assert not {"gone", "lost"} & set(rows)


def to_record_lists(requests):
    fields = zip(requests["items"], requests.click, requests.p, strict=True)
    items = [
        [{"item_id": item, "click": click, "p": p} for item, click, p in zip(*row, strict=True)]
        for row in fields
    ]
    return requests.drop(columns=["click", "p"]).assign(items=items)


WRITERS = {
    "parquet": lambda frame, path: frame.to_parquet(path),
    "json": lambda frame, path: frame.to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
    "csv": lambda frame, path: frame.to_csv(path, sep=";"),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("shape", ["lists", "records", "chosen", "positions"])
def test_one_row_per_request(tmp_path, log, expected_log, writer, shape):
    requests, settings = as_requests(log), {"path": "log", "items": "items"}
    if shape == "records":
        requests = to_record_lists(requests)
    elif shape == "chosen":
        clicked = log[log.click == 1].groupby("request_id").item_id.agg(list)
        requests["click"] = [clicked.get(request_id, []) * 2 for request_id in requests.request_id]
        settings["chosen"] = {"click": "click"}
    elif shape == "positions":
        for name in ("items", "click"):
            requests[name] = [values[::-1] for values in requests[name]]
        requests["position"] = [[3, 2, 1]] * len(requests)
    WRITERS[writer](requests, tmp_path / "log")
    assert_frame_equal(read_canonical_log(tmp_path, settings), expected_log)


def write_requests(path, *requests):
    path.write_text(
        "\n".join(json.dumps({"request_id": 1, "user_id": 1} | request) for request in requests)
    )


def test_lists_may_be_ragged_or_empty_and_one_item_may_be_chosen(tmp_path):
    shown = [(["a", "b"], "b"), ([], None), (None, None), (["c"], None), (["d,e"], "d,e")]
    write_requests(tmp_path / "log", *({"items": items, "got": chosen} for items, chosen in shown))
    settings = {"path": "log", "items": "items", "chosen": {"click": "got"}}
    rows = read_canonical_log(tmp_path, settings, propensities=()).sort_values("item_id")
    assert rows[["item_id", "position", "click"]].to_numpy().tolist() == [
        ["a", 1, 0], ["b", 2, 1], ["c", 1, 0], ["d,e", 1, 1]
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"items": [1, 2], "click": [1]}, r"'click' holds \[1\] where 'items' lists 2"),
        ({"items": [1, 2], "click": 1}, "log.chosen"),
        ({"items": list(range(101)), "click": [0] * 101}, "the limit is 100"),
        ({"items": [{"sku": 1, "click": 0}]}, "no column 'item_id'"),
    ],
)
def test_invalid_lists_are_rejected(tmp_path, row, cause):
    write_requests(tmp_path / "log", row)
    with pytest.raises(InputError, match=cause):
        read_canonical_log(tmp_path, {"path": "log", "items": "items"}, propensities=())


def test_undeclared_lists_are_explained(tmp_path, log):
    as_requests(log).rename(columns={"items": "item_id"}).assign(position=1).to_parquet(
        tmp_path / "log"
    )
    with pytest.raises(InputError, match=r"set log\.items"):
        read_canonical_log(tmp_path, "log")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "either path"),
        ({"path": "a", "timezone": "Asia/Seul"}, "Did you mean 'Asia/Seoul'"),
        ({"path": "a", "timezone": "../x"}, "isn't a time zone"),
        ({"path": "s3://key:secret@bucket/a"}, "holds a password"),
        ({"query": "SELECT 1"}, "query requires database"),
        ({"query": "SELECT :start", "database": {"url": "x"}, "window_days": 1}, "< :end"),
        ({"query": "SELECT :start", "database": {"url": "x"}}, "needs window_days"),
        ({"path": "a", "chosen": {"clik": "b"}}, "Did you mean 'click'"),
        (
            {
                "path": "a",
                "responses": {
                    "click": {"path": "b", "within_hours": 1, "columns": {"timestmp": "t"}}
                },
            },
            "Did you mean 'timestamp'",
        ),
        ({"path": "absent/*.csv"}, "no file matches"),
    ],
)
def test_invalid_settings_are_rejected(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        read_canonical_log(tmp_path, settings)


def test_yaml_examples_in_the_docs_are_valid(pytestconfig):
    text = (pytestconfig.rootpath / "docs/logs.md").read_text(encoding="utf-8")
    examples = re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
    assert len(examples) > 3
    for example in examples:
        make_log_spec(pytestconfig.rootpath, yaml.safe_load(example)["log"])


@pytest.mark.services
def test_missing_s3_path_raises_input_error(tmp_path, s3_url):
    for path in (
        f"{s3_url}/absent/{{date}}.csv",
        f"{s3_url}-absent/logs/*",
        f"{s3_url}/absent.csv",
    ):
        with pytest.raises(InputError, match=re.escape(path)):
            read_canonical_log(tmp_path, path)


def test_an_empty_window_names_the_days_that_exist(tmp_path, log):
    write_days(log, tmp_path, "{date}")
    with pytest.raises(InputError, match=r"2026-04-01 is empty.*2026-03-01 to 2026-03-03"):
        read_canonical_log(
            tmp_path, {"path": "{date}", "window_days": 1}, pd.Timestamp("2026-04-01").date()
        )
