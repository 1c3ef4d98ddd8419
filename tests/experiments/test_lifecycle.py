"""From a promotion to the track record, through complete runs."""

import pandas as pd
import pytest

import offab
from offab import pipeline
from offab.study.api import track_record
from tests.experiments import shop


def start_test(directory, candidate, day_number):
    """Claim a candidate, and return its plan and the shares of its arm and an equal control."""
    claim = shop.open_queue(directory).claim(
        candidate, by="platform", first_day=shop.get_date(day_number)
    )
    share = claim.offline.plan.traffic_share
    return claim.offline.plan, {claim.arm: share, "control": share}


def test_a_month_fills_the_track_record_with_no_manual_input(queued):
    today = 4
    for candidate in ("good", "fair"):
        plan, shares = start_test(queued, candidate, today + 1)
        assert plan.days == 7
        shop.write_log(queued, range(today + 1, today + 8), shares)
        shop.write_log(queued, range(today + 8, today + 14))

        result = shop.run_pipeline(queued, today + 3)
        progress = shop.get_entry(queued, candidate).progress
        assert (progress.status, progress.days, progress.alerts) == ("running", 3, [])
        assert result.online.tests == [progress]
        # The test's rows serve the offline evaluation too, under the candidate's policy.
        assert result.rows == sum(len(shop.simulate_day(n)) for n in range(today, today + 4))
        assert [notice.code for notice in result.notices if "mismatch" in notice.code] == []
        assert {decision.verdict for decision in result.decisions} == {"promote"}

        shop.run_pipeline(queued, today + 7)  # the 4-day window omits the test's first 3
        finished = shop.get_entry(queued, candidate)
        assert (finished.state, finished.last_day) == ("finished", shop.get_date(today + 7))
        assert finished.progress.users == pytest.approx(plan.users_per_group, rel=0.15)
        online = finished.online
        assert online.uplift_low < shop.compute_true_uplift(candidate) < online.uplift_high
        today += 13

    assert shop.run_pipeline(queued, today).online is None
    record = track_record(queued)
    assert (today, record.tests, record.turned_down) == (30, 2, 0)


def test_dry_runs_retries_and_backfills_change_nothing(claimed):
    shop.write_log(claimed, range(5, 12), {"good": 0.5, "control": 0.5})
    before = shop.open_queue(claimed).events()
    assert shop.run_pipeline(claimed, 11, dry_run=True).online.tests[0].status == "complete"
    assert shop.open_queue(claimed).events() == before
    assert shop.get_entry(claimed, "good").progress is None

    runs = [shop.plan_run(claimed, day_number) for day_number in (9, 6, 11, 11)]
    for run in runs:
        pipeline.prepare_run(run)
        pipeline.estimate_run(run)
    for run in runs[:2]:
        pipeline.gate_candidates(run)
    assert shop.get_entry(claimed, "good").progress.days == 5
    for run in (*runs[2:], runs[2]):
        pipeline.gate_candidates(run)
    finish_events = [
        event for event in shop.open_queue(claimed).events() if event.to_state == "finished"
    ]
    assert len(finish_events) == 1


def test_a_run_ignores_a_test_that_was_claimed_again_since_it_began(claimed):
    shop.write_log(claimed, range(5, 12), {"good": 0.5, "control": 0.5})
    run = shop.plan_run(claimed, 11)
    shop.open_queue(claimed).withdraw("good", by="ana")
    shop.open_queue(claimed).approve("good", by="ana")
    shop.run_pipeline(claimed, 5)
    shop.open_queue(claimed).claim("good", by="ana", first_day=shop.get_date(12))
    pipeline.run_pipeline(run)
    entry = shop.get_entry(claimed, "good")
    assert (entry.state, entry.progress) == ("running", None)


def test_a_top_k_test_raises_no_mismatch_and_leaves_the_baseline_unchanged(tmp_path):
    shop.write_project(tmp_path, "top_k")
    shop.write_log(tmp_path, range(1, 5))
    before = shop.run_pipeline(tmp_path, 4)
    shop.open_queue(tmp_path).claim("good", by="platform", first_day=shop.get_date(5))
    log = shop.write_log(tmp_path, [5, 6], {"good": 0.5, "control": 0.5}, top_k=True)
    # The orders come from a table of their own, and the first files have no column of arms.
    log = pd.concat([*map(shop.simulate_day, (3, 4)), log])
    log[log.order > 0].to_parquet(tmp_path / "orders.parquet")
    orders = {"order": {"path": "orders.parquet", "within_hours": 1, "complete": True}}
    shop.update_settings(
        tmp_path, log={"path": "logs/*.parquet", "window_days": 4, "responses": orders}
    )

    after = shop.run_pipeline(tmp_path, 6)
    assert (after.rows, after.online.tests[0].days) == (len(log), 2)
    assert [notice.code for notice in after.notices if "mismatch" in notice.code] == []
    assert after.get_baseline_value("click") == pytest.approx(
        before.get_baseline_value("click"), rel=0.08
    )
    assert {decision.verdict for decision in after.decisions} == {"promote"}


@pytest.mark.parametrize(
    "production", [{"kind": "unknown"}, {"kind": "logged", "column": "propensity"}]
)
def test_a_production_without_a_model_keeps_its_baseline_value(claimed, production):
    def add_propensities(rows):
        return rows.assign(
            propensity=pd.Series(1 / shop.ITEMS, rows.index).mask(rows.arm == "good")
        )

    shop.delete_first_days(claimed)
    log = shop.write_log(claimed, range(5, 9), {"good": 0.5, "control": 0.5}, add_propensities)
    shop.update_settings(claimed, production=production)
    result = shop.run_pipeline(claimed, 8)
    control = log[log.arm == "control"]
    assert result.rows == len(control if production["kind"] == "unknown" else log)
    assert result.get_baseline_value("click") == pytest.approx(control.click.mean(), rel=0.05)
    assert result.online.tests[0].effects[0].status == "better"


@pytest.mark.parametrize(
    ("missing_columns", "unit", "days"),
    [([], "user", 7), (["timestamp"], "user", None), (["user_id"], "request", 7)],
)
def test_evaluate_plans_a_test_on_any_log(missing_columns, unit, days):
    log = shop.simulate_day(1, visits=3).drop(columns=missing_columns)
    log["propensity"] = 1 / shop.ITEMS
    log["candidate"] = log["propensity"] * (1 + 0.5 * (log["click"] - log["click"].mean()))
    evaluation = offab.evaluate(
        log,
        production={"kind": "logged", "column": "propensity"},
        candidates={"candidate": {"kind": "logged", "column": "candidate"}},
        columns=dict.fromkeys(missing_columns),
    )
    plan = evaluation.result.decisions[0].online_test
    assert (plan.unit, plan.days) == (unit, days)
    assert 100 <= plan.users_per_group < 1_000
