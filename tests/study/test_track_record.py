import numpy as np
import pytest
from statsmodels.stats.proportion import proportion_confint

from benchmarks.past_tests import measure_trust_rates, simulate_tests
from offab.queue import Queue
from offab.queue.records import Entry, Evidence, OnlineResult
from offab.study.api import track_record
from offab.study.track_record import compute_track_record
from tests.queue.builders import apply_decisions, make_decision, make_project


def make_finished_entry(online, verdict="promote", direction="up", goal="click", **estimates):
    evidence = Evidence(
        run_id="run",
        batch="sweep",
        date="2026-03-01",
        verdict=verdict,
        goal=goal,
        direction=direction,
        estimates=estimates,
    )
    return Entry(
        candidate="b",
        version="1",
        state="finished",
        reason="",
        latest=evidence,
        when_queued=evidence,
        online=OnlineResult(uplift=online, uplift_low=online - 1, uplift_high=online + 1),
        changed_at="2026-03-02T00:00Z",
    )


@pytest.mark.parametrize(("direction", "sign"), [("up", 1), ("down", -1)])
def test_scores_match_a_direct_calculation(direction, sign):
    online, offline = [5, 3, 0.5, -2, 2, -3], [4, 2, 1, 1, -1, -2]
    verdicts = ["promote", "hold", "promote", "promote", "reject", "reject"]
    entries = [
        make_finished_entry(sign * y, verdict, direction, dr=sign * x)
        for y, x, verdict in zip(online, offline, verdicts, strict=True)
    ]

    record = compute_track_record(entries, "click")

    (dr,) = record.estimators
    assert (record.tests, record.winners, record.turned_down) == (6, 3, 3)
    assert dr.correlation.value == pytest.approx(np.corrcoef(online, offline)[0, 1])
    assert (dr.precision.value, dr.false_negative_rate.value) == pytest.approx((2 / 4, 1 / 3))
    wilson = proportion_confint(2, 4, method="wilson")
    assert (dr.precision.low, dr.precision.high) == pytest.approx(wilson)
    gate = record.gate
    assert (gate.precision.value, gate.false_negative_rate.value) == pytest.approx((1 / 3, 2 / 3))


def test_only_a_correlated_estimator_is_trusted():
    online, error, noise = np.random.default_rng(0).normal(size=(3, 15))
    rows = zip(online, online + 0.3 * error, noise, strict=True)
    record = compute_track_record(
        [
            make_finished_entry(y, dr=correlated, cis=uncorrelated, dm=-correlated)
            for y, correlated, uncorrelated in rows
        ],
        "click",
    )
    assert [score.estimator for score in record.estimators if score.trusted] == ["dr"]
    assert record.summary.startswith("dr has earned trust")


def test_single_outlier_does_not_make_an_estimator_trusted():
    rows = [(1, 3), (2, 1), (3, 2), (0, 4), (100, 100)]
    (dr,) = compute_track_record(
        [make_finished_entry(y, dr=x) for y, x in rows], "click"
    ).estimators
    assert dr.correlation.low > 0.9
    assert not dr.trusted


def test_false_negative_rate_is_unknown_if_only_selected_candidates_were_tested():
    record = compute_track_record(
        [make_finished_entry(y, dr=y) for y in (2, 3, 4)] + [make_finished_entry(1, goal="order")],
        "click",
    )
    assert record.estimators[0].false_negative_rate.value is None
    assert record.estimators[0].correlation.value is None
    assert [notice.code for notice in record.notices] == ["no_turned_down_tested", "other_goal"]


def test_track_record_reads_results_from_the_queue(tmp_path):
    project = make_project(tmp_path)
    assert "No online result" in track_record(project).summary
    apply_decisions(
        project,
        make_decision("won"),
        make_decision("waits"),
        make_decision("missed", "reject", -0.004),
    )
    for candidate in "won", "missed":
        Queue.open(project).record(candidate, 0.003, 0.001, 0.005, by="ann")

    record = track_record(tmp_path)

    assert (record.tests, record.turned_down) == (2, 1)
    assert {score.estimator: score.false_negative_rate.value for score in record.estimators} == {
        "dr": 0.5,
        "ncis": 0.5,
    }


def test_twelve_past_tests_find_a_predictive_metric_and_rarely_a_random_one():
    rates = measure_trust_rates(trial_count=200, test_count=12, correlation=0.9)
    assert rates["ndcg"] >= 0.9
    assert rates["random"] <= 0.05


def test_percentages_are_not_mixed_with_absolute_uplifts():
    entries = simulate_tests(np.random.default_rng(0), 8, 0.9)
    changes = [{"is_relative": True}] * 5 + [{"baseline": None}] * 3
    entries = [
        entry.replace(latest=entry.latest.replace(**change))
        for entry, change in zip(entries, changes, strict=True)
    ]
    record = compute_track_record(entries, "click", ["ndcg"])
    assert record.metrics[0].tests == 5
    assert [notice.code for notice in record.notices] == ["metric_missing"]
