import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import reduce
from operator import add

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest

from offab.quality.rules import Rule
from offab.quality.shard import check_rows
from offab.quality.suite import find_failing_rows
from offab.quality.verdict import evaluate_findings
from offab.runtime.garbage_collection import pause_gc
from tests.log.builders import (
    as_requests,
    make_log,
    make_log_spec,
    read_tables,
    run_quality_checks,
    write_days,
)

WINDOW = {"path": "log", "window_days": 3}


def make_mutation(column, value, rows=slice(7, 7)):
    def apply_change(log):
        values = log[column].astype(object if value is None else float)
        values.loc[rows(log) if callable(rows) else rows] = value
        return log.assign(**{column: values})

    return apply_change


def is_last_day(log):
    return log.timestamp >= "2026-03-03"


FAULTS = {
    "'p' .* log-probabilities": lambda log: log.assign(p=np.log(log.p)),
    "'p' .* percentages": lambda log: log.assign(p=100 * log.p),
    "'p' .* in 1 of 360 rows, on 2026-03-01.* probability was 0": make_mutation("p", 0),
    "'p' is empty .* stop part of the way through the log, on 2026-03-03": make_mutation(
        "p", np.nan, is_last_day
    ),
    "'p' isn't .* stop part of the way": make_mutation("p", 0, is_last_day),
    "'p' is empty .* start part of the way": make_mutation(
        "p", None, lambda log: ~is_last_day(log)
    ),
    "'p' is empty in 1 of .* would bias": make_mutation("p", None),
    "'click' is empty .* Write 0": make_mutation("click", np.nan),
    "'click' isn't finite": make_mutation("click", np.inf),
    "'user_id' is empty in 1 of": make_mutation("user_id", None),
    "'item_id' is empty in 1 of": make_mutation("item_id", np.nan),
    "'position' is empty in 1 of": make_mutation("position", None),
    "'timestamp' is empty in 1 of": make_mutation("timestamp", None),
    "'position' .* set log.first_position to 0": lambda log: log.assign(position=log.position - 1),
    "'position' .* limit is 100": make_mutation("position", 101),
    "720 of 720 rows are duplicates.* loaded twice": lambda log: pd.concat([log, log]),
    "2 of 361 rows are duplicates": lambda log: pd.concat([log, log[:1].assign(click=1)]),
    "2 of 360 rows duplicate a position": make_mutation("position", 1),
    "no rows for 2026-03-02": lambda log: log[log.timestamp.dt.day != 2],
    "is empty.* 2025-03-01 to 2025-03-03": lambda log: log.assign(
        timestamp=log.timestamp - pd.Timedelta(days=365)
    ),
    "is empty": lambda log: log[:0],
}


def test_valid_log_passes_with_no_output(tmp_path, log, capfd):
    log.to_parquet(tmp_path / "log")
    checks, failure = run_quality_checks(tmp_path, WINDOW, metrics={"click": "binary"})
    assert failure is None
    assert len(checks) > 12
    assert all(check.passed and not check.message for check in checks.values())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_fails_one_check_with_its_cause(tmp_path, log, cause):
    FAULTS[cause](log).to_parquet(tmp_path / "log")
    checks, failure = run_quality_checks(tmp_path, WINDOW)
    (failed,) = [check for check in checks.values() if not check.passed]
    assert re.search(cause, failed.message), failed.message
    assert failed.message in failure


def test_exception_in_a_check_raises_runtime_error():
    with pytest.raises(RuntimeError, match="couldn't run"):
        find_failing_rows(pd.DataFrame({"p": ["a", 1]}), [Rule("probability", "p")])


def test_only_the_error_quotes_rows(tmp_path, log):
    make_mutation("p", 8)(log).assign(user_id="ann@example.org").to_parquet(tmp_path / "log")
    checks, failure = run_quality_checks(tmp_path, "log")
    assert re.search(
        r"user_id='ann@example.org', position=2, item_id=\d, p=8.0 \(in log\)", failure
    )
    assert "ann@" not in str(checks)


@pytest.mark.parametrize(
    ("kind", "valid", "invalid"),
    [("binary", 1, 2), ("count", 3, 0.5), ("count", 0, -1), ("money", -9.5, -np.inf)],
)
def test_metric_values_are_validated_by_kind(tmp_path, log, kind, valid, invalid):
    for value in (valid, invalid):
        make_mutation("click", value)(log).to_parquet(tmp_path / "log")
        assert (run_quality_checks(tmp_path, "log", metrics={"click": kind})[1] is None) == (
            value == valid
        )


def test_positions_declared_from_0_must_reach_it(tmp_path, log):
    log.to_parquet(tmp_path / "log")
    assert "never 0" in run_quality_checks(tmp_path, {"path": "log", "first_position": 0})[1]


def test_repeated_item_and_low_volume_day_get_notes(tmp_path, log):
    one_request = log[is_last_day(log)][:3].assign(item_id=1)
    pd.concat([log[~is_last_day(log)], one_request]).to_parquet(tmp_path / "log")
    checks, failure = run_quality_checks(tmp_path, WINDOW)
    assert failure is None
    assert checks["a request shows an item once"].failing_rows == 3
    assert "2026-03-03" in checks["every day of the window has rows"].message


@pytest.mark.parametrize("resolution", ["s", "h", "D"])
@pytest.mark.parametrize("absent", [["request_id"], ["request_id", "user_id"]])
def test_coincidences_are_distinguished_from_copies_without_request_ids(
    tmp_path, resolution, absent
):
    log = make_log(3000)
    log = log.assign(timestamp=log.timestamp.dt.floor(resolution))
    pd.concat([log, log[:1]]).to_parquet(tmp_path / "a.parquet")
    settings = {"path": "*.parquet", "columns": dict.fromkeys(absent)}
    checks, failure = run_quality_checks(tmp_path, settings)
    assert failure is None
    assert checks["no row is a duplicate"].failing_rows >= 2
    log[is_last_day(log)].to_parquet(tmp_path / "b.parquet")
    assert "loaded twice" in run_quality_checks(tmp_path, settings)[1]


def test_identical_rows_are_legitimate_with_no_ids_or_times(tmp_path, log):
    pd.concat([log, log])[["position", "item_id", "click", "p"]].to_parquet(tmp_path / "log")
    settings = {"path": "log", "columns": {"request_id": None, "user_id": None}}
    assert run_quality_checks(tmp_path, settings)[1] is None


def test_findings_of_concurrent_shards_merge_to_those_of_the_log(tmp_path, log):
    make_mutation("p", np.nan, is_last_day)(make_mutation("click", np.inf)(log)).to_parquet(
        tmp_path / "log"
    )
    spec = make_log_spec(tmp_path, WINDOW)
    (rows,) = read_tables(spec)
    shard = pc.bit_wise_and(rows["user_id"].cast("int64"), 3)
    with ThreadPoolExecutor(4) as pool:
        findings = list(
            pool.map(lambda index: check_rows(spec, rows.filter(pc.equal(shard, index))), range(4))
        )
    assert reduce(add, findings) == reduce(add, reversed(findings))
    assert (
        evaluate_findings(spec, reduce(add, findings))[0]
        == evaluate_findings(spec, check_rows(spec, rows))[0]
    )


@pytest.mark.reference
@pytest.mark.parametrize("policy", ["bts", "random"])
def test_open_bandit_passes_once_and_fails_twice(tmp_path, reference, policy):
    settings = {"path": "*.gz", "window_days": 7, "columns": {"request_id": None, "user_id": None}}
    for copies, name in enumerate("ab"):
        (tmp_path / f"{name}.gz").symlink_to(reference / f"data/open-bandit/{policy}/men.csv.gz")
        _, failure = run_quality_checks(
            tmp_path, settings, date(2019, 11, 30), propensities=["propensity_score"]
        )
        assert "20,000 of 20,000 rows are duplicates" in failure if copies else failure is None


def test_missing_daily_file_fails_in_another_time_zone(tmp_path, log):
    write_days(log, tmp_path, "{date}.parquet")
    settings = {"path": "{date}.parquet", "window_days": 3, "timezone": "Asia/Seoul"}
    assert run_quality_checks(tmp_path, settings)[1] is None
    (tmp_path / "2026-03-02.parquet").unlink()
    assert "no file for 2026-03-02" in run_quality_checks(tmp_path, settings)[1]


def test_missing_file_fails_when_names_have_no_date(tmp_path):
    write_days(make_log(1000), tmp_path, "part-{date:%j}.parquet")
    settings = {"path": "*.parquet", "window_days": 3, "timezone": "Asia/Seoul"}
    assert run_quality_checks(tmp_path, settings)[1] is None
    (tmp_path / "part-061.parquet").unlink()
    assert (
        "no rows from 2026-03-02 09:00 to 2026-03-03 09:00"
        in run_quality_checks(tmp_path, settings)[1]
    )


def test_a_daily_mailing_may_pause_for_over_a_day(tmp_path, log):
    hour = pd.to_timedelta(4 * log.timestamp.dt.day, "h")
    log.assign(timestamp=log.timestamp.dt.floor("D") + hour).to_parquet(tmp_path / "log")
    assert run_quality_checks(tmp_path, WINDOW)[1] is None


@pytest.mark.parametrize("absent", [["position"], ["position", "request_id"]])
def test_lists_need_their_positions_where_a_policy_ranks(tmp_path, log, absent):
    settings = {"path": "log", "columns": dict.fromkeys(absent)}
    log.to_parquet(tmp_path / "log")
    assert run_quality_checks(tmp_path, settings)[1] is None
    assert (
        "log.columns.position is null" in run_quality_checks(tmp_path, settings, is_ranked=True)[1]
    )
    log.query("position == 1").to_parquet(tmp_path / "log")
    assert run_quality_checks(tmp_path, settings, is_ranked=True)[1] is None


def test_rows_with_day_resolution_are_not_grouped_into_lists(tmp_path):
    log = make_log(3000).query("position == 1")
    log.assign(timestamp=log.timestamp.dt.floor("D")).to_parquet(tmp_path / "log")
    settings = {"path": "log", "columns": {"position": None, "request_id": None}}
    assert run_quality_checks(tmp_path, settings, is_ranked=True)[1] is None


@pytest.mark.parametrize(("first", "cause"), [(1, "No item that was shown"), (3, "on 2026-03-03")])
def test_chosen_ids_that_match_no_item_fail(tmp_path, first, cause):
    requests = as_requests(make_log(300)).drop(columns="click")
    prefix = np.where(requests.timestamp.dt.day >= first, "sku-", "")
    requests.assign(got=prefix + requests["items"].str[0].astype(str)).to_parquet(tmp_path / "log")
    failure = run_quality_checks(tmp_path, WINDOW | {"items": "items", "chosen": {"click": "got"}})[
        1
    ]
    assert re.search(f"{cause}.*'got' spells ids", failure)


def test_suite_releases_its_rows_without_garbage_collection():
    values = np.arange(1000.0)
    reference, rule = weakref.ref(values), Rule("not_null", "click")
    with pause_gc():
        assert not len(find_failing_rows(pd.DataFrame({"click": values}, copy=False), [rule])[rule])
        del values
        assert reference() is None
