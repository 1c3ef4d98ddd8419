"""The gate's verdicts, from synthetic evidence."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab.config.evaluation import ASSUMPTIONS, GateSettings
from offab.config.grid import Variant
from offab.config.metrics import Metric
from offab.estimation import reasons
from offab.estimation.bias_bounds import (
    REWARD_MODEL_BOUND,
    UNCOVERED_MASS_BOUND,
    UNSEEN_ITEMS_BOUND,
    RewardRange,
)
from offab.estimation.evidence import CandidateEvidence, MetricEvidence
from offab.estimation.metric import MetricEstimate
from offab.gate.comparison import compare_pairs
from offab.gate.decide import decide_batch
from offab.results import Reason, Support
from offab.stats.intervals import BiasBound, UpliftEstimate
from offab.stats.power import compute_additional_days

RATE, STANDARD_ERROR = 0.1, 0.001


def make_metric_evidence(name, uplift, is_randomized, unseen=0.0, model_share=0.0, **settings):
    metric = Metric(**{"role": "goal"} | settings)
    reward_range = RewardRange(RATE, RATE**0.5, 0, 1, metric.sign)
    unseen_bound = reward_range.compute_bound(UNSEEN_ITEMS_BOUND, unseen, unseen * (RATE + uplift))
    model_bound = BiasBound.from_standard_deviation(REWARD_MODEL_BOUND, 0.06 * model_share * RATE)
    worst_case = reward_range.compute_bound(UNCOVERED_MASS_BOUND, model_share, model_share * RATE)
    best = UpliftEstimate(uplift, STANDARD_ERROR, 1e6, (unseen_bound, model_bound))
    proof = replace(best, bounds=(unseen_bound, worst_case)) if is_randomized else None
    support = Support(unseen_share=unseen) if unseen else None
    estimate = MetricEstimate("dr_pooled", RATE, best, proof, 0, model_share, support)
    return MetricEvidence(name, metric, estimate)


def make_candidate(
    uplift, name="b", orders=None, failed=(), log=(), assumes=(), sweep=None, **goal
):
    """`uplift` is on the goal, and `orders` on a guardrail. `log` holds the log's assumptions."""
    metrics = {"click": make_metric_evidence("click", uplift, not log, **goal)}
    if orders is not None:
        guardrail = {"role": "guardrail", "margin": 0.05, "unseen": goal.get("unseen", 0)}
        metrics["order"] = make_metric_evidence("order", orders, not log, **guardrail)
    variant = Variant(sweep=sweep, parameters={}) if sweep else None
    return CandidateEvidence(
        name, "1", metrics, list(failed), list(log), list(assumes), variant=variant, day_count=7
    )


def with_covariance(batch, matrix=None):
    """By default, the candidates are uncorrelated."""
    names = [candidate.name for candidate in batch]
    matrix = np.eye(len(batch)) if matrix is None else matrix
    return [
        replace(candidate, gain_covariances=dict(zip(names, row, strict=True)))
        for candidate, row in zip(batch, matrix, strict=True)
    ]


def run_gate(*batch, top=5, covariance=None):
    return decide_batch(with_covariance(batch, covariance), GateSettings(top=top))


def get_outcomes(*batch, **options):
    return {d.candidate: (d.verdict, d.reasons[0].code) for d in run_gate(*batch, **options)}


TOP_K, UNKNOWN = [reasons.DETERMINISTIC_PRODUCTION], [reasons.UNKNOWN_PRODUCTION]
UNDECLARED, FEW_USERS = [reasons.TRAINING_UNDECLARED], [Reason(code="few_users", message="")]
VERDICTS = [
    (make_candidate(0.01), "promote", "beats_production"),
    (make_candidate(0.0003), "hold", "not_proven"),
    (make_candidate(0.0015), "review", "within_chance"),
    (make_candidate(-0.01), "reject", "worse_than_production"),
    (make_candidate(-0.01, direction="down"), "promote", "beats_production"),
    (make_candidate(0.01, direction="down"), "reject", "worse_than_production"),
    (make_candidate(0.01, orders=-0.002), "promote", "beats_production"),
    (make_candidate(0.01, orders=-0.0035), "review", "guardrail_unproven"),
    (make_candidate(0.01, orders=-0.005), "hold", "guardrail_unproven"),
    (make_candidate(0.01, orders=-0.01), "reject", "breaks_guardrail"),
    (make_candidate(0.01, unseen=0.3), "review", "unseen_items"),
    (make_candidate(0.01, unseen=0.01), "promote", "beats_production"),
    (make_candidate(-0.01, unseen=0.3), "hold", "not_proven"),
    (make_candidate(-0.01, unseen=0.05, direction="down"), "review", "unseen_items"),
    (make_candidate(0.01, model_share=0.6), "review", "rests_on_model"),
    (make_candidate(-0.01, model_share=0.6), "hold", "not_proven"),
    (make_candidate(0.05, log=TOP_K), "review", "deterministic_production"),
    (make_candidate(-0.05, log=TOP_K), "hold", "not_proven"),
    (make_candidate(0.05, log=UNKNOWN), "review", "unknown_production"),
    (make_candidate(0.05, log=[reasons.ARMS_NOT_RANDOM]), "review", "arms_not_random"),
    (make_candidate(0.01, assumes=UNDECLARED), "review", "training_undeclared"),
    (make_candidate(-0.01, assumes=UNDECLARED), "reject", "worse_than_production"),
    (make_candidate(0.01, failed=FEW_USERS), "unreliable", "few_users"),
]


@pytest.mark.parametrize(("evidence", "verdict", "code"), VERDICTS)
def test_verdicts(evidence, verdict, code):
    assert get_outcomes(evidence) == {"b": (verdict, code)}


def test_every_assumption_that_can_be_approved_is_one_that_a_review_has():
    assert {code for _, verdict, code in VERDICTS if verdict == "review"} == set(ASSUMPTIONS)


def test_a_review_lists_each_of_its_assumptions_once():
    (single,) = run_gate(make_candidate(0.05, log=TOP_K, model_share=0.5, orders=0.01))
    assert single.assumptions == ["deterministic_production"]
    assert single.chance_better > 0.99
    assert single.uplift_low < 0.05 - 2 * STANDARD_ERROR
    (several,) = run_gate(make_candidate(0.05, log=TOP_K, assumes=UNDECLARED, unseen=0.1))
    expected = ["deterministic_production", "unseen_items", "training_undeclared"]
    assert several.assumptions == [reason.code for reason in several.reasons] == expected


def test_unseen_items_hide_no_other_assumption():
    (decision,) = run_gate(make_candidate(0.0015, orders=-0.0035, unseen=0.006))
    assert decision.assumptions == ["unseen_items", "within_chance", "guardrail_unproven"]
    (decision,) = run_gate(make_candidate(0.01, orders=0.01, unseen=0.3))
    assert decision.assumptions == ["unseen_items"]


def test_a_gain_can_rest_on_the_model_and_be_within_chance():
    (decision,) = run_gate(make_candidate(0.0015, model_share=0.2))
    assert decision.assumptions == ["rests_on_model", "within_chance"]


@pytest.mark.parametrize(
    ("uplift", "verdict"), [(-0.0035, "review"), (-0.005, "hold"), (-0.01, "reject")]
)
def test_a_reason_names_every_guardrail_that_it_applies_to(uplift, verdict):
    candidate = make_candidate(0.01, orders=uplift)
    candidate.metrics["revenue"] = replace(candidate.metrics["order"], name="revenue")
    (decision,) = run_gate(candidate)
    assert decision.verdict == verdict
    assert "on order" in decision.reasons[0].message and "on revenue" in decision.reasons[0].message


def test_the_best_fill_the_slots_and_near_duplicates_share_one():
    covariance = np.eye(4)
    covariance[0, 1] = covariance[1, 0] = 0.999
    uplifts = {"a": 0.02, "b": 0.0199, "c": 0.015, "d": 0.01}
    batch = [make_candidate(uplift, name) for name, uplift in uplifts.items()]
    assert get_outcomes(*batch, top=2, covariance=covariance) == {
        "a": ("promote", "beats_production"),
        "b": ("hold", "near_duplicate"),
        "c": ("promote", "beats_production"),
        "d": ("hold", "outside_top"),
    }


def test_reviews_get_only_the_slots_that_promotions_leave():
    batch = (
        make_candidate(0.03, "a", model_share=0.6),
        make_candidate(0.02, "b", model_share=0.6),
        make_candidate(0.01, "c"),
    )
    verdicts = {name: verdict for name, (verdict, _) in get_outcomes(*batch, top=2).items()}
    assert verdicts == {"a": "review", "b": "hold", "c": "promote"}


def test_a_variant_that_is_significantly_worse_than_its_sibling_gets_no_slot():
    uplifts = {"best": 0.02, "close": 0.019, "far": 0.012}
    sweep = [make_candidate(uplift, name, sweep="blend") for name, uplift in uplifts.items()]
    outcomes = get_outcomes(*sweep, make_candidate(0.01, "other"))
    assert outcomes.pop("far") == ("hold", "worse_than_sibling")
    assert set(outcomes.values()) == {("promote", "beats_production")}


def test_a_gain_that_is_significant_alone_is_not_among_fifty():
    marginal = make_candidate(0.0023)
    assert get_outcomes(marginal)["b"][0] == "promote"
    others = (make_candidate(0, f"c{index}") for index in range(49))
    assert get_outcomes(marginal, *others)["b"] == ("hold", "not_proven")


def test_a_hold_reports_how_many_more_days_would_decide():
    assert compute_additional_days(STANDARD_ERROR, STANDARD_ERROR, 7) == 48  # 7 x (2.8**2 - 1)
    assert compute_additional_days(STANDARD_ERROR / 100, STANDARD_ERROR, 7) is None
    assert run_gate(make_candidate(0.01, orders=-0.0044))[0].more_days == 146


def test_the_difference_of_two_candidates_allows_for_their_correlation():
    batch = [make_candidate(0.01, "a"), make_candidate(0.02, "b")]
    pairs = compare_pairs(with_covariance(batch, [[1, 0.98], [0.98, 1]]))
    assert pairs.margins == [[], [pytest.approx(1.96 * STANDARD_ERROR * 0.2, rel=1e-3)]]


@given(
    st.lists(st.tuples(st.floats(-0.02, 0.02), st.sampled_from([0, 0.5])), min_size=1, max_size=9)
)
def test_picks_fit_the_slots_and_dont_depend_on_the_batchs_order(candidates):
    batch = [
        make_candidate(uplift, f"c{index}", model_share=model_share)
        for index, (uplift, model_share) in enumerate(candidates)
    ]
    picks = [d for d in run_gate(*batch, top=3) if d.verdict in ("promote", "review")]
    assert len(picks) <= 3
    assert all(d.uplift > 0 and (d.verdict == "review" or d.uplift_low > 0) for d in picks)
    assert get_outcomes(*batch, top=3) == get_outcomes(*batch[::-1], top=3)
