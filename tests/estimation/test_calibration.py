"""Online results calibrate the sign and the size of the offline estimates' assumed error."""

import datetime as dt
import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from offab.config.project import Project
from offab.pipeline.planning import plan_run
from offab.pipeline.steps import run_pipeline
from offab.queue import Queue, import_tests
from offab.queue.calibration import list_calibration_tests
from offab.results import CalibrationTest
from offab.stats.calibration import fit_calibration
from tests.pipeline.small_shop import Shop, contains_truth, make_policy

DAY = dt.date(2026, 3, 7)
TESTED, UNTESTED = ["m0", "m1", "m2", "m3", "m4"], ["m5", "m6", "m7"]


def make_tests(errors, assumed_error=0.05, noise=0.005):
    return [
        CalibrationTest(
            candidate=f"c{index}",
            version="1",
            offline_uplift=0,
            online_uplift=error,
            assumed_error=assumed_error,
            noise=noise,
        )
        for index, error in enumerate(errors)
    ]


@pytest.mark.parametrize("tests", [[], make_tests([0.3, 0.2], noise=100)])
def test_no_information_keeps_the_assumed_error(tests):
    calibration = fit_calibration(tests)
    assert (calibration.shift, calibration.scale) == pytest.approx((0, 1), abs=1e-4)


def test_accurate_estimates_narrow_the_error_and_scattered_ones_widen_it():
    assert fit_calibration(make_tests([0.005, -0.005] * 4, assumed_error=0.2)).scale < 0.4
    scattered = fit_calibration(make_tests([0.15, -0.15] * 4))
    assert scattered.scale > 2 and scattered.shift == pytest.approx(0)


@given(st.lists(st.floats(-5, 5), min_size=1, max_size=20), st.floats(1e-9, 1), st.floats(0, 1))
def test_the_shift_lies_between_zero_and_the_errors(errors, assumed_error, noise):
    calibration = fit_calibration(make_tests(errors, assumed_error, noise))
    assert 0 < calibration.scale < np.inf
    assert min(0, *errors) - 1e-9 <= calibration.shift * assumed_error <= max(0, *errors) + 1e-9


@pytest.mark.parametrize("error", [-0.08, 0.05, 0.5])
def test_a_surprising_result_for_a_near_copy_changes_little(error):
    calibration = fit_calibration(make_tests([error], assumed_error=0.002))
    assert abs(calibration.shift) < 0.6 and calibration.scale < 2.5


# In the last case the true error is over twice the assumed one, which alone covers 62%. Five tests
# correct that only in part, since the prior counts as four.
@pytest.mark.parametrize(
    ("bias", "scatter", "min_coverage"),
    [(0, 1, 0.85), (-2, 0.7, 0.85), (0, 0.3, 0.85), (1, 2, 0.8)],
)
def test_five_tests_give_intervals_that_cover_a_sixth(bias, scatter, min_coverage):
    errors = 0.05 * np.random.default_rng(0).normal(bias, scatter, (300, 6))
    calibrations = [fit_calibration(make_tests(row[:5])) for row in errors]
    covered = [
        abs(row[5] / 0.05 - calibration.shift) <= 1.96 * calibration.scale
        for row, calibration in zip(errors, calibrations, strict=True)
    ]
    assert np.mean(covered) >= min_coverage


@pytest.fixture
def evaluated_project(tmp_path):
    """An `unknown` production ranks with a signal that no candidate has, so estimates are high."""
    shop = Shop(0, users=1500)
    models = {name: shop.make_scores(0.7, shop.sample_error()) for name in TESTED + UNTESTED}
    signal = 0.6 * shop.rng.normal(size=shop.relevance.shape)
    shop.click_probability = (shop.click_probability * np.exp(signal - 0.2)).clip(max=1)
    production = shop.make_scores(0.7) + 0.7 * signal
    shop.simulate_log(production, 0, 10_000).to_parquet(tmp_path / "log.parquet")
    candidates = {name: make_policy(scores, 0) for name, scores in models.items()}
    for name, policy in candidates.items():
        policy.pop("table").to_parquet(tmp_path / f"{name}.parquet")
        policy["path"] = f"{name}.parquet"
    settings = {
        "log": {"path": "log.parquet", "window_days": 7},
        "metrics": {"click": {"role": "goal"}},
        "production": {"kind": "unknown"},
    }
    (tmp_path / "offab.yaml").write_text(yaml.safe_dump(settings))
    (tmp_path / "batches").mkdir()
    batch = {"trained_until": "earlier", "candidates": candidates}
    (tmp_path / "batches/x.yaml").write_text(yaml.safe_dump(batch))
    baseline = shop.compute_true_value(production, 0)
    truth = {name: shop.compute_true_value(own, 0) - baseline for name, own in models.items()}
    project = Project.load(tmp_path)
    return project, truth, run_pipeline(plan_run(project, "x", DAY))


def test_recorded_results_correct_the_candidates_that_were_not_tested(evaluated_project):
    project, truth, first = evaluated_project
    assert first.online_calibration is None
    for name in TESTED:
        uplift = truth[name]
        Queue.open(project).record(name, uplift, uplift - 0.002, uplift + 0.002, by="test")
    second = run_pipeline(plan_run(project, "x", DAY))
    before, after = ({d.candidate: d for d in run.decisions} for run in (first, second))
    for name in UNTESTED:
        errors = [abs(run[name].uplift - truth[name]) for run in (before, after)]
        assert errors[1] < errors[0] / 3 and contains_truth(after[name], truth[name])
        assert after[name].uncalibrated == before[name].uncalibrated
        assert after[name].verdict == "hold"
    report = Path(second.report).read_text()
    assert "calibrated on 5 finished online tests. Each is moved down" in report

    # A test of a calibrated estimate is compared with the estimate from before calibration.
    Queue.open(project).record("m5", truth["m5"], truth["m5"] - 0.002, truth["m5"] + 0.002, by="t")
    offline = {
        test.candidate: test.offline_uplift
        for test in list_calibration_tests(project, first.provenance.production_digest)
    }
    assert offline["m5"] == pytest.approx(before["m5"].uplift / first.baseline["click"])


def test_results_against_another_control_production_or_goal_are_left_out(
    evaluated_project, tmp_path
):
    project, digest = evaluated_project[0], evaluated_project[2].provenance.production_digest
    rows = [
        {"candidate": "m0", "date": "2026-03-21"},
        {"candidate": "m1", "date": "2025-01-01"},  # before the window
        {"candidate": "m2", "control": "m3"},
        {"candidate": "never-evaluated"},
    ]
    result = {"uplift": "2%", "uplift_low": "1%", "uplift_high": "3%", "date": "", "control": ""}
    (tmp_path / "past.jsonl").write_text("\n".join(json.dumps(result | row) for row in rows))
    import_tests(project, tmp_path / "past.jsonl", by="test")
    assert [test.candidate for test in list_calibration_tests(project, digest)] == ["m0"]
    assert list_calibration_tests(project, "another production") == []

    settings = tmp_path / "offab.yaml"
    settings.write_text(settings.read_text().replace("click:", "order:"))
    assert list_calibration_tests(Project.load(tmp_path), digest) == []
