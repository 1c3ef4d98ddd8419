"""Comparing two candidates, and picking from a grid."""

import numpy as np
import pandas as pd
import pytest

from tests.pipeline.small_shop import Shop, contains_truth, evaluate_batch, make_policy

pytestmark = pytest.mark.slow

ALPHAS = np.linspace(0, 1, 45).round(3).tolist()


def evaluate_sweep(seed, temperature, epsilon):
    """Evaluate blends of two models, whose best mix lies inside the grid."""
    shop = Shop(seed)
    live, other = shop.make_scores(0.6), shop.make_scores(0.6, shop.sample_error())
    table = (
        make_policy(live, 0)["table"].rename(columns={"score": "live"}).assign(other=other.ravel())
    )
    blend = {"kind": "scores", "table": table, "sampling": "top_k", "grid": {"alpha": ALPHAS}}
    greedy = {"sampling": "epsilon_greedy", "epsilon": epsilon} if epsilon else {}
    result, _ = evaluate_batch(
        shop.simulate_log(live, temperature, 12_000, epsilon),
        make_policy(live, temperature, **greedy),
        {"blend": blend | {"score": "(1 - alpha) * live + alpha * other"}},
    )
    decisions = sorted(result.decisions, key=lambda decision: decision.parameters["alpha"])
    values = [shop.compute_true_value((1 - alpha) * live + alpha * other, 0) for alpha in ALPHAS]
    return result, decisions, np.array(values)


@pytest.fixture(scope="module")
def sweeps():
    return [evaluate_sweep(seed, *[(0.7, 0), (0, 0.05)][seed % 2]) for seed in range(10)]


def test_the_picks_include_the_best_variant_or_one_within_a_percent(sweeps):
    hits = [
        values[[d.verdict in ("promote", "review") for d in decisions]].max() >= 0.99 * values.max()
        for _, decisions, values in sweeps
    ]
    assert np.mean(hits) >= 0.9


def test_differences_are_covered_and_narrow_for_neighbours(sweeps):
    rows = []
    for result, decisions, values in sweeps:
        for i, j in zip(*np.triu_indices(len(ALPHAS), 1), strict=True):
            difference = result.compare(decisions[i].candidate, decisions[j].candidate)
            single_width = min(d.uplift_high - d.uplift_low for d in (decisions[i], decisions[j]))
            width = (difference.uplift_high - difference.uplift_low) / single_width
            rows.append((j - i, contains_truth(difference, values[i] - values[j]), width))
    table = pd.DataFrame(rows, columns=["distance", "covers", "width"])
    assert table.covers.mean() >= 0.92
    assert table.query("distance == 1").width.median() <= 1 / 3


def test_a_candidate_against_itself_is_zero(sweeps):
    result, (first, *_), _ = sweeps[0]
    assert set(dict(result.compare(first.candidate, first.candidate)).values()) == {0}
