from math import log2

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats.proportion import proportion_confint

from offab.sessions.metrics import compute_offline_metrics, estimate_clustered_mean, find_ranks


def test_metrics_equal_values_calculated_manually():
    # Five clicks, at ranks 1, 3, none, 2 and 4. At K = 3 there are three hits, and of those the
    # first alone is ordered: the orders of the third and the fifth click don't count.
    lists = np.array([[7, 8, 9, 5]] * 5)
    ranks = find_ranks(lists, np.array([7, 9, 1, 8, 5]))
    is_ordered = np.array([True, False, True, False, True])

    metrics = compute_offline_metrics(ranks, is_ordered, np.array([0, 0, 1, 1, 2]), k=3)

    assert ranks.tolist() == [1, 3, 0, 2, 4]
    assert {name: estimate.value for name, estimate in metrics.items()} == pytest.approx(
        {
            "recall": 3 / 5,
            "od": 1 / 3,
            "product": 1 / 5,
            "ndcg": (1 + 1 / 2 + 1 / log2(3)) / 5,
            "mrr": (1 + 1 / 3 + 1 / 2) / 5,
        }
    )


def test_without_hits_order_density_is_unknown_and_recall_keeps_an_interval():
    metrics = compute_offline_metrics(np.zeros(40, int), np.ones(40, bool), np.arange(40), k=20)
    assert metrics["od"].value is None
    assert metrics["recall"].value == metrics["recall"].low == 0
    assert 0.05 < metrics["recall"].high < 0.15


def test_one_session_gives_no_interval():
    estimate = estimate_clustered_mean(np.array([1.0, 0.0]), np.array([3, 3]))
    assert (estimate.value, estimate.low, estimate.high) == (0.5, None, None)


def test_with_one_click_a_session_the_interval_is_wilsons():
    estimate = estimate_clustered_mean(np.arange(2_000) < 300, np.arange(2_000))
    wilson = proportion_confint(300, 2_000, method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(wilson, abs=1e-4)


def test_intervals_have_nominal_coverage_when_clicks_correlate_within_sessions():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1_000):
        session_indices = np.repeat(np.arange(200), rng.geometric(0.1, 200))
        hits = rng.random(len(session_indices)) < rng.beta(0.3, 0.7, 200)[session_indices]
        estimate = estimate_clustered_mean(hits, session_indices)
        covered += estimate.low <= 0.3 <= estimate.high
    assert 930 <= covered <= 970


@given(st.lists(st.tuples(st.integers(0, 8), st.booleans(), st.integers(0, 4)), min_size=1))
def test_metrics_keep_their_order_and_lie_within_their_intervals(clicks):
    metrics = compute_offline_metrics(*map(np.array, zip(*clicks, strict=True)), k=5)
    value = {name: estimate.value for name, estimate in metrics.items()}
    assert value["mrr"] <= value["ndcg"] <= value["recall"]
    assert value["product"] == pytest.approx(value["recall"] * (value["od"] or 0))
    for estimate in metrics.values():
        assert estimate.low is None or 0 <= estimate.low <= estimate.value <= estimate.high <= 1
