"""Under a softmax production, a candidate gets no pick merely for exploring less."""

import numpy as np
import pytest

from offab.report.candidate_messages import list_evidence
from offab.report.candidates import group_by_candidate
from tests.pipeline.small_shop import Shop, contains_truth, evaluate_batch, make_policy

SHOP = Shop(0)
LIVE = SHOP.make_scores(0.8)
LOG = SHOP.simulate_log(LIVE, 0.5, 20_000)
WORSE = SHOP.make_scores(0.72, SHOP.sample_error())


def test_only_a_better_ranking_is_picked():
    candidates = {
        "same": make_policy(LIVE, 0),
        "sharper": make_policy(3 * LIVE + 7, 0.5),
        "worse": make_policy(WORSE, 0),
        "better": make_policy(SHOP.relevance, 0),
    }
    result, decisions = evaluate_batch(LOG, make_policy(LIVE, 0.5), candidates)
    outcomes = {
        name: (decision.verdict, decision.reasons[0].code) for name, decision in decisions.items()
    }
    assert outcomes.pop("better") == ("promote", "beats_production")
    assert set(outcomes.values()) == {("hold", "explores_less")}

    top_k_value = SHOP.compute_true_value(LIVE, 0)
    exploration_uplift = top_k_value - SHOP.compute_true_value(LIVE, 0.5)
    for name, scores in {"worse": WORSE, "better": SHOP.relevance}.items():
        truth = SHOP.compute_true_value(scores, 0) - top_k_value
        assert contains_truth(decisions[name].ranking_uplift, truth)
        assert decisions[name].exploration_uplift == pytest.approx(exploration_uplift, rel=0.2)
    for name in ("same", "sharper"):
        assert decisions[name].uplift_low > 0
        assert decisions[name].ranking_uplift.uplift == pytest.approx(0, abs=1e-7)
    evidence = dict(list_evidence(result, group_by_candidate(result)[0]))
    assert evidence["Exploration"].startswith("Production's own scores, served as this candidate")


@pytest.mark.parametrize(
    "settings",
    [
        {"estimators": {"weights": "cascade"}},
        {"metrics": {"any_click": {"role": "goal", "any": "click"}}},
    ],
)
def test_productions_own_ranking_gains_nothing_under_other_weights_and_goals(settings):
    candidates = {"sharper": make_policy(LIVE, 0.3)}
    _, decisions = evaluate_batch(LOG[:25_000], make_policy(LIVE, 0.5), candidates, **settings)
    assert decisions["sharper"].ranking_uplift.uplift == pytest.approx(0, abs=1e-7)
    assert decisions["sharper"].verdict == "hold"


def test_a_softmax_over_equal_scores_has_no_ranking_to_beat():
    scores = np.zeros_like(LIVE)
    log = SHOP.simulate_log(scores, 1, 10_000)
    _, decisions = evaluate_batch(log, make_policy(scores, 1), {"b": make_policy(LIVE, 0)})
    assert decisions["b"].exploration_uplift == pytest.approx(0, abs=1e-9)
    assert decisions["b"].verdict == "promote"
