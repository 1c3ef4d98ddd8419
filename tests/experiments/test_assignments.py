"""`online.assignments`: the arms come from a table of exposures, and not from the log."""

import sqlite3
from collections import Counter
from contextlib import closing

import pandas as pd
import pytest

from offab.config.project import Project
from offab.errors import InputError
from offab.pipeline.online_rows import read_routed_rows
from tests.experiments import shop

SHARES = {"good": 0.4, "control": 0.4}


def list_exposures(log):
    """Return each user's first exposure, which is logged shortly after the request."""
    exposures = log.dropna(subset="arm").groupby(["user_id", "arm"]).timestamp.min()
    return (exposures + pd.Timedelta(milliseconds=20)).reset_index()


def move_arms_to_table(directory, exposures, **settings):
    for file in (directory / "logs").iterdir():
        pd.read_parquet(file).drop(columns="arm", errors="ignore").to_parquet(file)
    exposures.to_parquet(directory / "exposures.parquet")
    shop.update_settings(
        directory, online={"assignments": {"path": "exposures.parquet"} | settings}
    )


def count_routed_rows(directory, day_number):
    run = shop.plan_run(directory, day_number, dry_run=True)
    tables = (table for part in run.plan.partitions for table in read_routed_rows(run, part))
    return Counter(arm for table in tables for arm in table["arm"].to_pylist())


def test_assignments_give_the_same_result_as_a_column(claimed):
    log = shop.write_log(claimed, range(5, 12), SHARES)
    expected = shop.run_pipeline(claimed, 11, dry_run=True)
    move_arms_to_table(claimed, list_exposures(log))
    result = shop.run_pipeline(claimed, 11)
    assert result.online == expected.online
    assert result.decisions[0].uplift == pytest.approx(expected.decisions[0].uplift)
    assert shop.get_entry(claimed, "good").state == "finished"


def test_a_query_with_other_names_and_experiments_is_read(claimed):
    log = shop.write_log(claimed, [5, 6], SHARES)
    expected = shop.analyze_first_test(claimed, 6)
    exposures = list_exposures(log).astype({"user_id": str}).assign(experiment="ranker")
    other = exposures.assign(experiment="banner", arm="control")
    move_arms_to_table(claimed, exposures)
    with closing(sqlite3.connect(claimed / "platform.db")) as connection:
        table = pd.concat([exposures, other]).rename(columns={"arm": "variation_id"})
        table.to_sql("viewed", connection, index=False)
    assignments = {
        "query": "SELECT * FROM viewed",
        "database": {"url": f"sqlite:///{claimed}/platform.db"},
        "columns": {"arm": "variation_id"},
        "where": {"experiment": "ranker"},
    }
    shop.update_settings(claimed, online={"assignments": assignments})
    settings = Project.load(claimed).settings
    assert settings.online.assignments.database in settings.databases  # for Airflow's connections
    assert shop.analyze_first_test(claimed, 6) == expected


def test_the_control_of_an_earlier_test_is_not_counted(claimed):
    log = shop.write_log(claimed, [5, 6], SHARES)
    expected = shop.analyze_first_test(claimed, 6)
    earlier = list_exposures(shop.simulate_day(2, {"control": 1}))
    move_arms_to_table(claimed, pd.concat([earlier, list_exposures(log)]))
    assert shop.analyze_first_test(claimed, 6) == expected


def test_an_arm_stops_with_its_test_or_its_last_exposure(claimed):
    log = shop.write_log(claimed, range(5, 13), SHARES)
    shop.write_log(claimed, [13, 14])
    move_arms_to_table(claimed, list_exposures(log))
    shop.run_pipeline(claimed, 11)
    assert shop.get_entry(claimed, "good").last_day == shop.get_date(11)
    is_in_window = log.timestamp.dt.date >= shop.get_date(11)
    assert count_routed_rows(claimed, 14)["good"] == (log.arm[is_in_window] == "good").sum()


def test_a_changed_table_is_read_again(claimed):
    exposures = list_exposures(shop.write_log(claimed, [5, 6], SHARES))
    move_arms_to_table(claimed, exposures.head(100))
    cache_entry = shop.run_pipeline(claimed, 6) and shop.plan_run(claimed, 6).plan.cache_entry
    exposures.to_parquet(claimed / "exposures.parquet")
    assert shop.plan_run(claimed, 6).plan.cache_entry != cache_entry


def test_declared_policies_take_their_rows_from_the_assignments(queued):
    log = shop.write_log(queued, range(5, 9), {"fair": 0.1})
    move_arms_to_table(queued, list_exposures(log))
    policies = {"main": shop.make_declaration("production"), "fair": shop.make_declaration("fair")}
    shop.update_settings(
        queued, production={"column": "arm", "policies": policies, "baseline": "main"}
    )
    assert count_routed_rows(queued, 8) == Counter(log.arm.fillna("main"))


def test_users_with_no_assignment_are_never_the_control(claimed):
    move_arms_to_table(claimed, list_exposures(shop.write_log(claimed, [5], {"good": 0.5})))
    assert shop.analyze_first_test(claimed, 5).alerts[0].code == "control_unknown"


def test_a_missing_column_is_named(claimed):
    log = shop.write_log(claimed, [5], SHARES)
    move_arms_to_table(claimed, list_exposures(log), columns={"arm": "variation"})
    with pytest.raises(InputError, match=r"(?s)variation.*online\.assignments"):
        shop.plan_run(claimed, 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"online": {"column": "arm", "assignments": {"path": "a"}}}, "keep one"),
        ({"log": {"path": "logs/", "columns": {"user_id": None}}}, "needs the log's user_id"),
    ],
)
def test_inconsistent_settings_are_refused(queued, changes, message):
    shop.update_settings(queued, **{"online": {"assignments": {"path": "a"}}} | changes)
    with pytest.raises(InputError, match=message):
        Project.load(queued)


def test_days_after_the_exposures_stop_do_not_count(claimed):
    exposures = list_exposures(shop.write_log(claimed, range(5, 8), SHARES))
    shop.write_log(claimed, range(8, 12))
    move_arms_to_table(claimed, exposures)
    progress = shop.analyze_first_test(claimed, 11)
    assert (progress.status, progress.days, len(progress.excluded_days)) == ("running", 3, 4)


def test_assignments_that_are_made_in_advance_do_not_stop(claimed):
    exposures = list_exposures(shop.write_log(claimed, range(5, 12), SHARES))
    move_arms_to_table(claimed, exposures.assign(timestamp=exposures.timestamp.dt.floor("D").min()))
    assert shop.analyze_first_test(claimed, 11).status == "complete"
