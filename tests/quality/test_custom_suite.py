"""The Great Expectations suite in log.expectations."""

import json

import great_expectations as gx
import pandas as pd
import pytest
from great_expectations import expectations as gxe
from great_expectations.expectations.row_conditions import Column

from offab.errors import InputError
from offab.log.partitions import list_log_partitions
from offab.pipeline import run_pipeline
from offab.quality.custom_suite import run_custom_suite
from offab.quality.suite import get_context
from tests.log.builders import as_requests, make_log_spec, plan_log_run, write_days


def save_suite(directory, *expectations):
    get_context()
    suite = gx.ExpectationSuite("ours", expectations)
    (directory / "suite.json").write_text(json.dumps(suite.to_json_dict()))


def run_suite(directory, path, **settings):
    spec = make_log_spec(directory, {"path": path, "expectations": "suite.json", **settings})
    return run_custom_suite(spec, list_log_partitions(spec))


@pytest.mark.parametrize("write", [pd.DataFrame.to_parquet, pd.DataFrame.to_csv])
def test_expectations_evaluate_the_whole_log_by_source_column_name(
    tmp_path, log, write, monkeypatch
):
    monkeypatch.setattr("offab.sources.base._SMALL_FILE_BYTES", 0)
    log = log.rename(columns={"item_id": "sku"}).assign(price=1.5, shop="007", line=log.index % 359)
    log.loc[:17, "price"] = 900  # 5% of the log, and 15% of its first file
    for index in range(3):
        write(log[120 * index : 120 * (index + 1)], tmp_path / f"log{index}", index=False)
    price_limit = {"column": "price", "max_value": 100}
    cases = [
        (gxe.ExpectColumnValuesToBeBetween(**price_limit, mostly=0.95), True, 18),
        (gxe.ExpectColumnValuesToBeBetween(**price_limit, mostly=0.96), False, 18),
        (
            gxe.ExpectColumnValuesToBeBetween(**price_limit, row_condition=Column("position") == 1),
            False,
            6,
        ),
        (gxe.ExpectColumnValuesToBeInSet(column="sku", value_set=list(range(8))), True, 0),
        (gxe.ExpectColumnValuesToMatchRegex(column="shop", regex=r"^\d{3}$"), True, 0),
        (gxe.ExpectColumnValuesToNotBeNull(column="timestamp"), True, 0),
        (gxe.ExpectColumnValuesToBeUnique(column="line"), False, 2),
        (gxe.ExpectCompoundColumnsToBeUnique(column_list=["line", "shop"]), False, 2),
        (gxe.ExpectColumnMeanToBeBetween(column="price", min_value=46, max_value=47), True, 0),
        (gxe.ExpectTableRowCountToEqual(value=360), True, 0),
        (gxe.ExpectTableColumnsToMatchSet(column_set=list(log)), True, 0),
        (gxe.ExpectColumnToExist(column="absent"), False, 0),
    ]
    save_suite(tmp_path, *(case[0] for case in cases))
    checks = run_suite(tmp_path, "log*", columns={"item_id": "sku"})
    assert [(check.passed, check.failing_rows) for check in checks] == [case[1:] for case in cases]


def test_lists_are_checked_item_by_item_and_only_in_the_window(tmp_path, log):
    write_days(as_requests(log), tmp_path, "{date}.parquet")
    save_suite(tmp_path, gxe.ExpectColumnValuesToBeInSet(column="click", value_set=[0]))
    (check,) = run_suite(tmp_path, "{date}.parquet", items="items", window_days=1)
    assert check.failing_rows == log[log.timestamp.dt.day == 3].click.sum()


def test_a_warning_is_in_the_result_and_a_failure_stops_the_run(tmp_path, log):
    fingerprints = set()
    for severity in ("warning", "critical"):
        rule = gxe.ExpectColumnMeanToBeBetween(column="click", max_value=0.01, severity=severity)
        save_suite(tmp_path, rule)
        fingerprints.add(
            plan_log_run(tmp_path, log, expectations="suite.json").plan.partitions[0].fingerprint
        )
        if severity == "critical":
            with pytest.raises(
                InputError, match=r"expect_column_mean_to_be_between\(click\) isn't"
            ):
                run_pipeline(plan_log_run(tmp_path, log, expectations="suite.json"))
        else:
            result = run_pipeline(plan_log_run(tmp_path, log, expectations="suite.json"))
            assert (result.quality[-1].passed, result.quality[-1].is_warning) == (False, True)
    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("expectations: []", "isn't a Great Expectations suite"),
        ("[]", "isn't a Great Expectations suite"),
        ('{"type": "expect_miracles", "kwargs": {}}', "isn't a Great Expectations suite"),
        ('{"type": "expect_column_values_to_be_unique", "kwargs": {}}', "isn't a Great Exp"),
        ('{"type": "expect_column_values_to_be_null", "kwargs": {"column": "clik"}}', "'click'"),
        (
            '{"type": "expect_column_values_to_be_between", '
            '"kwargs": {"column": "s", "min_value": 1}}',
            "can't run",
        ),
    ],
)
def test_invalid_suite_raises_input_error(tmp_path, log, text, cause):
    log.assign(s="a").to_parquet(tmp_path / "log")
    (tmp_path / "suite.json").write_text(f'{{"expectations": [{text}]}}' if "{" in text else text)
    with pytest.raises(InputError, match=cause):
        run_suite(tmp_path, "log")


def test_outliers_are_relative_to_the_whole_window(tmp_path, log, monkeypatch):
    monkeypatch.setattr("offab.sources.base._SMALL_FILE_BYTES", 0)
    log = log.assign(price=1 + log.index % 60 / 60)
    log.loc[300:, "price"] *= 100
    for index in range(6):
        log[60 * index : 60 * (index + 1)].to_parquet(tmp_path / f"log{index}")
    save_suite(
        tmp_path,
        gxe.ExpectColumnValuesToNotBeOutliers(column="price"),
        gxe.ExpectColumnValuesToBeBetween(
            column="price", max_value=2, result_format="BOOLEAN_ONLY"
        ),
    )
    checks = run_suite(tmp_path, "log*")
    assert [(check.passed, check.failing_rows) for check in checks] == [(False, 60), (False, 60)]
