"""The routing of a test's rows in the offline evaluation."""

from collections import Counter

import pandas as pd
import pyarrow as pa
import pytest
import yaml

from offab.config.policies import MultiPolicyProduction, UniformPolicy
from offab.experiments.arms import add_test_arms
from offab.pipeline.online_rows import read_routed_rows
from tests.experiments import shop

EQUAL_SHARES = {"good": 0.5, "control": 0.5}


def read_rows(directory, day_number):
    run = shop.plan_run(directory, day_number, dry_run=True)
    tables = [
        table for partition in run.plan.partitions for table in read_routed_rows(run, partition)
    ]
    return run.plan, pa.concat_tables(tables, promote_options="permissive").to_pandas()


def change_model(directory):
    table = pd.read_parquet(file := directory / "models" / "good.parquet")
    table.assign(score=-table.score).to_parquet(file)


@pytest.mark.parametrize(
    ("invalidate", "expected_reason"),
    [
        (change_model, "have changed"),
        (lambda directory: (directory / "models" / "good.parquet").unlink(), "are missing"),
        (
            lambda directory: shop.update_settings(directory, production={"kind": "unknown"}),
            "unknown",
        ),
        (
            lambda directory: shop.update_settings(
                directory, online={"column": "arm", "reuse_rows": False}
            ),
            "reuse_rows is false",
        ),
    ],
)
def test_rows_whose_policy_is_unknown_are_excluded(claimed, invalidate, expected_reason):
    log = shop.write_log(claimed, range(5, 9), EQUAL_SHARES)
    invalidate(claimed)
    plan, rows = read_rows(claimed, 8)
    assert len(rows) == (log.arm == "control").sum()
    assert expected_reason in plan.online_tests[0].notice.message
    progress = shop.analyze_first_test(claimed, 8)  # the online test still has them
    tested = log[(log.arm == "good") & (log.timestamp.dt.date <= progress.last_day)]
    assert progress.users == tested.user_id.nunique()


@pytest.mark.parametrize("is_refreshed", [True, False])
def test_a_declared_version_does_not_hide_a_refreshed_table(tmp_path, is_refreshed):
    shop.write_project(tmp_path)
    candidates = {"good": shop.make_declaration("good") | {"version": "v7"}}
    batch = {"trained_until": "earlier", "candidates": candidates}
    (tmp_path / "batches" / "sweep.yaml").write_text(yaml.safe_dump(batch))
    shop.write_log(tmp_path, range(1, 5))
    shop.run_pipeline(tmp_path, 4)
    shop.open_queue(tmp_path).claim("good", by="platform", first_day=shop.get_date(5))
    log = shop.write_log(tmp_path, range(5, 9), EQUAL_SHARES)
    if is_refreshed:
        table = pd.read_parquet(file := tmp_path / "models" / "good.parquet")
        table.assign(score=table.score + shop.SCORES["production"].ravel()).to_parquet(file)
    result = shop.run_pipeline(tmp_path, 8)
    assert result.decisions[0].verdict == "promote"
    assert result.rows == ((log.arm == "control").sum() if is_refreshed else len(log))
    assert [notice.code for notice in result.online.notices] == [
        "test_rows_left_out"
    ] * is_refreshed


def test_adding_test_arms_keeps_every_field_of_production():
    class ExtendedProduction(MultiPolicyProduction):
        extra_field: str = ""

    policies = {"main": UniformPolicy(kind="uniform")}
    production = ExtendedProduction(column="arm", policies=policies, extra_field="kept")
    extended = add_test_arms(production, "arm", {"new": policies["main"]}, "main")
    assert (extended.extra_field, list(extended.policies)) == ("kept", ["main", "new"])


def test_two_tests_may_reuse_an_arm_name(queued):
    shares, queue = {"treatment": 0.5, "control": 0.5}, shop.open_queue(queued)
    queue.claim("good", by="ana", arm="treatment", first_day=shop.get_date(5))
    first = shop.write_log(queued, [5, 6], shares, served_by={"treatment": "good"})
    queue.withdraw("good", by="ana")
    queue.claim("fair", by="ana", arm="treatment", first_day=shop.get_date(7))
    second = shop.write_log(queued, [7], shares, served_by={"treatment": "fair"})

    plan, rows = read_rows(queued, 7)
    production = plan.settings.production
    assert Counter(production.policies[arm].path for arm in rows.arm) == {
        "models/good.parquet": (first.arm == "treatment").sum(),
        "models/fair.parquet": (second.arm == "treatment").sum(),
        "models/production.parquet": len(shop.simulate_day(4))
        + sum(pd.concat([first, second]).arm == "control"),
    }
    assert production.policies[production.baseline].path == "models/production.parquet"


@pytest.mark.parametrize("column", ["arm", "policy"])
def test_declared_policies_are_kept_and_the_one_with_most_rows_is_the_baseline(claimed, column):
    def add_policy_column(rows):
        return rows.assign(policy=rows.arm.mask(rows.arm == "good"))

    shop.delete_first_days(claimed)
    log = shop.write_log(
        claimed, range(5, 9), {"good": 0.5, "explore": 0.1, "main": 0.4}, add_policy_column
    )
    policies = {"explore": {"kind": "uniform"}, "main": shop.make_declaration("production")}
    online = {} if column == "arm" else {"column": "arm"}
    shop.update_settings(
        claimed, production={"column": column, "policies": policies}, online=online
    )
    plan, rows = read_rows(claimed, 8)
    assert Counter(rows[column]) == Counter(log.arm)
    assert plan.settings.production.baseline == "main"
    # The busiest arm is no evidence of which one is the control.
    assert shop.analyze_first_test(claimed, 8).alerts[0].code == "control_unknown"
    production = {"column": column, "policies": policies, "baseline": "main"}
    shop.update_settings(claimed, production=production, online={"column": "arm"})
    if column == "arm":
        assert shop.analyze_first_test(claimed, 8).control == "main"


def test_an_arm_that_offab_yaml_declares_keeps_its_declared_policy(claimed):
    log = shop.write_log(claimed, range(5, 9), EQUAL_SHARES)
    policies = {
        "control": shop.make_declaration("production"),
        "good": shop.make_declaration("fair"),
    }
    shop.update_settings(claimed, production={"column": "arm", "policies": policies})
    plan, rows = read_rows(claimed, 8)
    assert (len(rows), plan.settings.production.policies["good"].path) == (
        len(log),
        "models/fair.parquet",
    )
