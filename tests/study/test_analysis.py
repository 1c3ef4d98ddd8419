import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from offab.study.api import study
from tests.study.builders import CTR, make_five_groups

BORDERLINE_CLICKS = [30_000, 33_700, 31_700, 35_600, 36_200]


def make_hypotheses(direction, metric="recall"):
    return {"H1": {"metric": metric, "kpi": CTR, "direction": direction}}


def test_verdict_follows_the_sign_of_the_slope():
    table = make_five_groups(od=[0.5, 0.4, 0.3, 0.2, 0.1], noise=[0.7, 0.1, 0.9, 0.3, 0.9])
    result = study(table, ["recall", "od", "noise"], CTR)
    assert [pair.verdict for pair in result.pairs] == ["predicts", "inverse", "unproven"]
    assert result.pair("noise", CTR).reason.code == "few_groups"
    assert result.verdict is None


@pytest.mark.parametrize(("kind", "rate"), [("kpi", 0.02), ("kpi", 0.6), ("count", 3.0)])
def test_effect_is_the_elasticity(kind, rate):
    clicks = (1e6 * rate * (make_five_groups().recall / 0.34) ** 0.9).round()
    (pair,) = study(make_five_groups(clicks=clicks), "recall", **{kind: CTR}).pairs
    assert pair.effect == pytest.approx(0.9, abs=0.01)
    assert pair.effect_low < 0.9 < pair.effect_high
    assert pair.model == {"kpi": "logistic", "count": "poisson"}[kind]


def test_metric_with_negative_values_has_a_verdict_but_no_elasticity():
    (pair,) = study(make_five_groups(recall=[-2, -1, 0, 1, 2]), "recall", CTR).pairs
    assert (pair.verdict, pair.effect) == ("predicts", None)


def test_kpi_with_no_successes_is_unproven_and_has_no_estimates():
    result = study(make_five_groups(clicks=0), "recall", CTR)
    assert (result.verdict, result.slope, result.wald_p) == ("unproven", None, None)
    assert result.best[0].tied_with == ["b", "c", "d", "e"]


def test_hypothesis_increases_power_only_in_its_direction():
    table = make_five_groups(clicks=BORDERLINE_CLICKS)
    assert study(table, "recall", CTR).verdict == "unproven"
    for direction, status in ("up", "supported"), ("down", "unproven"):
        (pair,) = study(table, "recall", CTR, hypotheses=make_hypotheses(direction)).pairs
        assert pair.hypothesis.status == status


def test_strong_evidence_contradicts_a_hypothesis():
    (pair,) = study(make_five_groups(), "recall", CTR, hypotheses=make_hypotheses("down")).pairs
    assert (pair.verdict, pair.hypothesis.status) == ("predicts", "contradicted")


def test_holm_correction_treats_hypotheses_as_a_separate_family():
    noise = {f"m{n}": values for n, values in enumerate(np.random.default_rng(0).random((8, 5)))}
    table = make_five_groups(clicks=[30_000, 33_000, 32_400, 35_600, 36_200], **noise)
    metrics = ["recall", *noise]

    exploratory_pairs = study(table, metrics, CTR).pairs
    declared_pairs = study(table, metrics, CTR, hypotheses=make_hypotheses("up")).pairs

    holm = multipletests([pair.group_p for pair in exploratory_pairs], method="holm")[1]
    assert [pair.adjusted_p for pair in exploratory_pairs] == pytest.approx(holm)
    assert (exploratory_pairs[0].verdict, exploratory_pairs[0].reason.code) == (
        "unproven",
        "many_pairs",
    )
    assert declared_pairs[0].verdict == "predicts"


def test_sample_ratio_mismatch_makes_every_verdict_unproven():
    table = make_five_groups(users=[10_000, 10_000, 9_400, 10_000, 10_000])
    result = study(table, "recall", CTR, users="users")
    assert result.sample_ratio.p_value == pytest.approx(stats.chisquare(table.users).pvalue)
    assert (result.verdict, result.best) == ("unproven", [])
    assert "'c' has 9,400 where 9,880" in result.notices[0].message


def test_planned_unequal_shares_are_not_a_mismatch():
    table = make_five_groups(
        users=[60_100, 9_950, 10_020, 10_000, 9_930], plan=[60, 10, 10, 10, 10]
    )
    result = study(table, "recall", CTR, users="users", share="plan")
    assert (result.sample_ratio.mismatch, result.verdict) == (False, "predicts")


def test_best_group_lists_groups_that_are_not_significantly_worse():
    table = make_five_groups(recall=[0.3, 0.32, 0.34, 0.379, 0.38])
    table["clicks"] = [30_000, 32_000, 34_000, 38_000, 37_900]
    (best,) = study(table, "recall", CTR).best
    assert (best.group, best.value, best.tied_with) == ("d", 0.038, ["e"])
