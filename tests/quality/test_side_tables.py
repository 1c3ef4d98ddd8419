"""Every side table reports its matched share, and a poor, lopsided or stale one is refused."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from offab import InputError, pipeline
from offab.pipeline.side_table_joins import require_matched_side_tables
from offab.pipeline.stage_policies import load_inputs
from offab.quality.id_matching import IdMatcher
from offab.sources.tables import list_table_files
from tests.log.builders import LAST_DAY, as_requests, make_click_events, make_log
from tests.quality.builders import plan_table_run

GROUPS = {"path": "table", "column": "shelf"}
SETTINGS = {
    "reward_model.item_features": {"reward_model": {"item_features": "table"}},
    "estimators.item_groups": {"estimators": {"item_groups": GROUPS}},
    "metrics.variety": {"metrics": {"variety": {"role": "watch", "distinct": GROUPS}}},
    "metrics.sale": {"metrics": {"sale": {"role": "watch", "share": GROUPS | {"value": "a"}}}},
    "metrics.reach": {"metrics": {"reach": {"role": "watch", "coverage": {"path": "table"}}}},
    "unavailable": {"unavailable": {"path": "table"}},
}
LOG = make_log(300)  # of the items 0 to 7, and the users 0 to 99


def match_table(directory, ids, settings, rows=LOG, column="item_id", **options):
    pd.DataFrame({"item_id": 0, column: ids, "shelf": "a"}).to_parquet(directory / "table")
    pipeline.prepare_run(run := plan_table_run(directory, rows, **settings, **options))
    return require_matched_side_tables(run)


@pytest.mark.parametrize("setting", SETTINGS)
def test_table_that_matches_nothing_stops_the_run(tmp_path, setting):
    with pytest.raises(InputError, match=f"{setting}: table doesn't match the log on 'item_id'"):
        match_table(tmp_path, range(1000, 1060), SETTINGS[setting])


@pytest.mark.parametrize(
    ("setting", "ids", "cause"),
    [
        ("reward_model.item_features", [f"{item:04}" for item in range(8)], "8 of its 8 ids would"),
        ("reward_model.item_features", [*"0123456", "07"], "1 of its 8 ids would"),
        ("reward_model.item_features", range(7, 60), "1.9% of its 53 ids"),
        ("unavailable", ["3", "0009"], "1 of its 2 ids would"),  # only a pool has item 9
        ("unavailable", ["sku-3"], "0.0% of its 1 ids"),
    ],
)
def test_partly_matching_or_misspelled_ids_stop_the_run_until_allowed(
    tmp_path, setting, ids, cause
):
    options = {"candidates": {"a": {"kind": "uniform", "items": [1, 2, 9]}}} if len(ids) < 9 else {}
    with pytest.raises(InputError, match=cause):
        match_table(tmp_path, ids, SETTINGS[setting], **options)
    assert match_table(tmp_path, ids, SETTINGS[setting], log={"min_matched": 0}, **options)


@pytest.mark.parametrize(
    ("setting", "ids", "expected"),
    [
        ("reward_model.item_features", range(10_000), (900, 900, "rows")),
        ("reward_model.item_features", [3], ((LOG.item_id == 3).sum(), 900, "rows")),
        ("metrics.reach", range(7, 100), (2, 93, "ids")),
        ("metrics.sale", [9], (1, 1, "ids")),
        ("unavailable", [50, 51], (0, 2, "ids")),
        ("unavailable", range(9, 500), (1, 491, "ids")),
        ("unavailable", np.empty(0, int), (0, 0, "ids")),
    ],
)
def test_catalogues_and_short_lists_are_only_reported(tmp_path, setting, ids, expected):
    candidates = {"a": {"kind": "uniform", "items": [1, 2, 9]}}
    [join] = match_table(tmp_path, ids, SETTINGS[setting], candidates=candidates)
    assert (join.setting, join.matched, join.total, join.unit) == (setting, *expected)


def test_user_features_are_matched_by_day_and_without_anonymous_users(tmp_path):
    settings = {"reward_model": {"user_features": "table"}}
    is_last_day = LOG.timestamp.dt.day == 3
    rows = LOG.assign(user_id=LOG.user_id + 1000 * is_last_day)
    with pytest.raises(InputError, match=r"0\.0% of the rows of the day '2026-03-03'"):
        match_table(tmp_path, range(100), settings, rows, "user_id")
    rows, log = LOG.assign(user_id=LOG.user_id.mask(is_last_day, -1)), {"anonymous_users": [-1]}
    [join] = match_table(tmp_path, range(100), settings, rows, "user_id", log=log)
    assert (join.matched_share, join.total) == (1, (~is_last_day).sum())


def test_ids_in_which_letter_case_is_significant_are_not_respelled(tmp_path):
    settings = {"reward_model": {"user_features": "table"}}
    ids = np.random.default_rng(0).permutation(
        [first + second for first in "abcdefghABCDEFGH" for second in "abcdefghABCDEFGH"]
    )
    rows = LOG.assign(user_id=ids[LOG.user_id])
    [join] = match_table(tmp_path, ids[20:], settings, rows, "user_id")
    assert join.matched == (LOG.user_id >= 20).sum()


def test_key_of_unavailable_is_matched_too(tmp_path):
    settings = {"unavailable": {"path": "table", "key": ["country"]}}
    with pytest.raises(InputError, match="on 'country': 1 of its 1 ids would match"):
        match_table(tmp_path, ["kr"], settings, LOG.assign(country="KR"), "country")


def test_large_table_is_matched_on_a_sample_of_its_ids():
    matcher = IdMatcher(map(pa.array, np.arange(40_000).reshape(8, -1)), max_ids=4_000)
    matcher.add_log_rows(pa.array(np.arange(30_000, 50_000)), {})
    assert 2_000 <= len(matcher.is_matched) <= 4_000
    assert matcher.is_matched.mean() == pytest.approx(0.25, abs=0.04)
    assert matcher.matched_rows[None] / matcher.rows[None] == pytest.approx(0.5, abs=0.05)


def test_result_and_report_have_every_matched_share(tmp_path):
    clicks = make_click_events(LOG).reset_index(drop=True)
    clicks.loc[100:104, "request_id"] = -1
    clicks.to_parquet(tmp_path / "clicks")
    pd.DataFrame({"item_id": range(6), "price": 1.5}).to_parquet(tmp_path / "table")
    responses = {"click": {"path": "clicks", "within_hours": 1, "complete": True}}
    result = pipeline.run_pipeline(
        plan_table_run(
            tmp_path,
            LOG.drop(columns="click"),
            log={"responses": responses},
            reward_model={"item_features": "table"},
        )
    )
    expected = {
        "log.responses.click": 1 - 5 / len(clicks),
        "reward_model.item_features": (LOG.item_id < 6).mean(),
    }
    assert {join.setting: join.matched_share for join in result.joins} == pytest.approx(expected)
    section = Path(result.report).read_text().partition('id="joins"')[2]
    assert all(f"{share:.1%}" in section for share in expected.values())


def test_missing_day_of_unavailable_is_refused_until_it_has_an_empty_file(tmp_path):
    def prepare_run():
        unavailable = {"path": "stock-{date}", "key": ["day"]}
        pipeline.prepare_run(plan_table_run(tmp_path, LOG, unavailable=unavailable))

    table = pd.DataFrame({"item_id": [3]})
    for day in (1, 3):
        table.to_parquet(tmp_path / f"stock-2026-03-0{day}")
    with pytest.raises(InputError, match=r"unavailable: stock-.* has no file for 2026-03-02"):
        prepare_run()
    table[:0].to_parquet(tmp_path / "stock-2026-03-02")
    prepare_run()


@pytest.mark.parametrize(
    ("ages", "is_stale"),
    [
        ([23, 22, 21], True),
        ([10, 9, 8], True),
        ([30], True),
        ([32, 31, 30, 29, 0, -1], True),
        ([5, 4, 3], False),
        ([23, 16, 9], False),
        ([85, 55, 25], False),
        ([10], False),
    ],
)
def test_version_is_stale_relative_to_the_usual_interval(tmp_path, ages, is_stale):
    for age in ages:
        (tmp_path / f"{LAST_DAY - timedelta(days=age)}.txt").touch()
    days = [date(2026, 3, day) for day in (1, 2, 3)]
    if is_stale:
        with pytest.raises(InputError, match="is stale"):
            list_table_files("{date}.txt", tmp_path, days)
    else:
        assert len(list_table_files("{date}.txt", tmp_path, days)) == 1


def test_tables_that_stopped_weeks_ago_are_refused(tmp_path):
    days = [date(2026, 2, day) for day in (1, 2, 3)]
    table = pd.DataFrame({"day": days, "item_id": 3, "score": 1.0})
    table.to_parquet(tmp_path / "table")
    for day, rows in table.groupby("day"):
        rows.drop(columns="day").to_parquet(tmp_path / f"scores-{day}")
    policy = {"kind": "scores", "key": [], "sampling": "softmax"}
    candidates = {path: policy | {"path": path} for path in ("table", "scores-{date}")}
    run = plan_table_run(tmp_path, LOG, candidates=candidates | {"a": {"kind": "uniform"}})
    pipeline.prepare_run(run)
    errors = load_inputs(run).get_staging_errors()
    assert list(errors) == list(candidates) and all("is stale" in text for text in errors.values())
    with pytest.raises(InputError, match="unavailable: table is stale"):
        pipeline.prepare_run(plan_table_run(tmp_path, LOG, unavailable={"path": "table"}))


def test_requests_that_share_an_id_are_refused_only_if_their_lists_differ(tmp_path):
    def stage_policies(rows):
        candidates = {"a": {"kind": "scores", "score": "item_id", "sampling": "top_k"}}
        log = {"items": "items", "pool": "pool"}
        pipeline.prepare_run(run := plan_table_run(tmp_path, rows, log, candidates))
        return load_inputs(run).get_staging_errors()

    requests = as_requests(LOG).assign(pool=[list(range(8))] * 300)
    with pytest.raises(InputError, match="repeats a request_id"):
        stage_policies(requests.assign(request_id=requests.user_id))
    viewed_again = requests.assign(timestamp=requests.timestamp + pd.Timedelta(seconds=5))
    assert stage_policies(pd.concat([requests, viewed_again])) == {}
