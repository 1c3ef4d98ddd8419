"""The conclusion of a comparison, given the two candidates' verdicts."""

import pytest

from offab.report.comparison import find_comparison
from offab.results import Guardrail, Pairs
from tests.report.samples import make_decision, make_result

BROKEN_GUARDRAIL = Guardrail(metric="order", limit=-0.001, status="broken")


def compare_decisions(leader, follower):
    pairs = Pairs(candidates=["a", "b"], uplifts=[0.02, 0.005], margins=[[], [0.001]])
    return find_comparison([make_result([leader, follower], pairs=pairs)], "a", "b")


@pytest.mark.parametrize("verdicts", [("unreliable", "promote"), ("promote", "unreliable")])
def test_there_is_no_winner_where_either_estimate_is_unreliable(verdicts):
    comparison = compare_decisions(*map(make_decision, "ab", verdicts, strict=True))
    line, output = comparison.format_lines()[0], comparison.to_json_dict()
    assert "is better" not in line and "is unreliable, so there is no winner" in line
    assert (output["better"], output["verdicts"]) == (None, dict(zip("ab", verdicts, strict=True)))


def test_a_candidate_that_breaks_a_guardrail_is_not_better():
    rejected = make_decision("a", "reject", guardrails=[BROKEN_GUARDRAIL])
    comparison = compare_decisions(rejected, make_decision("b"))
    assert comparison.better_candidate is None
    assert "a is ahead on the goal, but it breaks a guardrail." in comparison.format_lines()[0]
    assert "The verdict on a is reject" in comparison.format_lines()[0]


def test_a_candidate_can_be_better_than_one_that_breaks_a_guardrail():
    rejected = make_decision("b", "reject", guardrails=[BROKEN_GUARDRAIL])
    assert compare_decisions(make_decision("a"), rejected).better_candidate == "a"
