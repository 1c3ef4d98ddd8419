"""Items outside production's pool: predicted in the best estimate, at their worst in a proof."""

import numpy as np
import pytest

from offab.report.candidate_messages import list_assumptions, list_evidence
from offab.report.candidates import group_by_candidate
from tests.pipeline.small_shop import Shop, contains_truth, evaluate_batch, make_policy

SHOP = Shop(1, items=60)
RANKER = SHOP.make_scores(0.7)


def retrieve(correlation):
    """Return the ranker's scores on the 15 items that a retrieval model selects, else -inf."""
    scores = SHOP.make_scores(correlation, SHOP.sample_error())
    return np.where(scores >= np.sort(scores)[:, [-15]], RANKER, -np.inf)


def declare_pool(scores, temperature=0):
    policy = make_policy(scores, temperature)
    return policy | {"table": policy["table"][np.isfinite(policy["table"].score)]}


LIVE = retrieve(0.4)
SCORES = {f"b{index}": retrieve(correlation) for index, correlation in enumerate((0.2, 0.6, 0.9))}
CANDIDATES = {name: declare_pool(scores) for name, scores in SCORES.items()}
TRUTHS = {
    name: SHOP.compute_true_value(scores, 0) - SHOP.compute_true_value(LIVE, 0)
    for name, scores in SCORES.items()
}


def test_productions_scores_give_no_wider_interval_than_an_unknown_production():
    log = Shop(1, items=60).simulate_log(LIVE, 0, 15_000)
    _, known = evaluate_batch(log, declare_pool(LIVE), CANDIDATES)
    _, unknown = evaluate_batch(log, {"kind": "unknown"}, CANDIDATES)
    for name, decision in known.items():
        assert decision.support.unseen_share > 0.4
        assert contains_truth(decision, TRUTHS[name])
        width = unknown[name].uplift_high - unknown[name].uplift_low
        assert decision.uplift_high - decision.uplift_low < 1.15 * width
    assert known["b2"].assumptions == ["deterministic_production", "unseen_items"]
    assert known["b2"].chance_better > max(unknown["b2"].chance_better - 0.05, 0.7)


def test_the_worst_case_prevents_a_promotion_and_is_labelled():
    log = Shop(1, items=60).simulate_log(LIVE, 0.5, 15_000)
    production = declare_pool(LIVE, temperature=0.5)
    result, decisions = evaluate_batch(log, production, CANDIDATES)
    decision, support = decisions["b2"], decisions["b2"].support
    assert (decision.verdict, decision.assumptions[0]) == ("review", "unseen_items")
    assert decision.proof.uplift_low < support.uplift_if_worst < 0 < decision.uplift_low
    assert support.uplift_if_best - decision.uplift == pytest.approx(
        support.unseen_share * support.assumed_rate
    )
    evidence = dict(list_evidence(result, group_by_candidate(result)[0]))
    assert "p-value" not in evidence and "at best" not in evidence["Unseen items"]
    assert evidence["Proof"].startswith("Without relying on the reward model")
    assert decision.reasons[0].message.startswith("Its estimated uplift")
    assert "Its estimated uplift" not in list_assumptions(decision)[0]


def test_probability_that_a_table_leaves_out_keeps_its_worst_case():
    log = Shop(1, items=60).simulate_log(RANKER, 1, 5_000)
    table = log[log.request_id == 0][["item_id", "position"]].assign(probability=0.5)
    candidate = {"kind": "probabilities", "key": [], "table": table}
    result, decisions = evaluate_batch(log, make_policy(RANKER, 1), {"b": candidate})
    assert decisions["b"].support.unseen_share == pytest.approx(0.5)
    assert decisions["b"].uplift_low < decisions["b"].support.uplift_if_worst
    assert "unseen items" in [bias.name for bias in result.decisions[0].biases]
