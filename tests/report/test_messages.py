import pytest

from offab.report import messages
from offab.report.headline import format_headline
from offab.report.numbers import UNKNOWN, UpliftScale, format_number, format_percent
from offab.results import OnlineTest, Provenance, QueueChanges
from offab.results.queue import QueuePlacement
from tests.report.samples import make_decision, make_result


@pytest.mark.parametrize(
    ("verdicts", "expected_prefix"),
    [
        ("promote", "Test m0 online: it is expected to raise click by 8.0%."),
        ("review promote", "Test m1 online, and review 1 more: m1 is expected to raise click"),
        ("reject promote promote", "Test 2 of the 3 candidates online: the best, m1, is expected"),
        ("review", "Nothing is promoted yet: m0 needs a person's review."),
        ("review review hold", "Nothing is promoted yet: 2 of the 3 candidates need a person's"),
        ("hold", "Nothing is promoted: m0 isn't proven better than production."),
        ("hold reject", "Nothing is promoted: none of the 2 candidates is proven better"),
        ("reject reject", "Nothing is promoted: all 2 candidates are rejected."),
        ("unreliable", "Nothing is promoted: this log can't judge m0."),
        ("unreliable unreliable", "Nothing is promoted: this log can't judge any of the 2"),
    ],
)
def test_headline_summarizes_the_verdicts(verdicts, expected_prefix):
    decisions = [
        make_decision(f"m{n}", verdict, guardrails=[]) for n, verdict in enumerate(verdicts.split())
    ]
    assert format_headline(make_result(decisions)).startswith(expected_prefix)


@pytest.mark.parametrize(
    ("verdicts_and_states", "expected_prefix"),
    [
        ("promote:withdrawn", "Nothing new is queued: the pick, m0, has no place in the queue."),
        ("promote:running", "Nothing new is queued: the pick, m0, is already being tested online."),
        ("promote:withdrawn promote:queued", "Test m1 online: it is expected"),
        ("promote:withdrawn review:review", "Nothing new is queued: m1 needs a person's review."),
        ("review:queued", "Test m0 online: it is expected to raise click by 8.0%, if its assum"),
        ("review:withdrawn review:finished", "Nothing new is queued: the 2 picks have already"),
    ],
)
def test_headline_reflects_the_queue_state(verdicts_and_states, expected_prefix):
    pairs = {f"m{n}": item.split(":") for n, item in enumerate(verdicts_and_states.split())}
    placements = [
        QueuePlacement(candidate=name, state=state, message="")
        for name, (_, state) in pairs.items()
    ]
    decisions = [make_decision(name, verdict) for name, (verdict, _) in pairs.items()]
    assert format_headline(
        make_result(decisions, queue=QueueChanges(places=placements))
    ).startswith(expected_prefix)


def test_headline_does_not_recommend_an_infeasible_test():
    plan = OnlineTest(users_per_group=900, days=28, is_feasible=False)
    assert format_headline(make_result([make_decision("m", online_test=plan)])) == (
        "m is expected to raise click by 8.0%, but the traffic can't test so small a gain."
    )


@pytest.mark.parametrize(
    ("metric_settings", "suffix"),
    [({"per": "user"}, "0.05 per user."), ({"any": "x"}, "request."), ({"ratio": "ab"}, "0.05.")],
)
def test_run_summary_gives_the_unit_of_the_goal(metric_settings, suffix):
    provenance = Provenance(
        code_version="1", seed=0, settings={"metrics": {"click": metric_settings}}
    )
    assert messages.format_run_summary(
        make_result([make_decision("m")], provenance=provenance)
    ).endswith(suffix)


def test_messages_for_a_goal_with_direction_down():
    run = make_result([make_decision("m", uplift=-0.005)], directions={"click": "down"})

    assert format_headline(run).endswith("is expected to lower click by 8.0%.")
    assert "The goal is click, and lower is better." in messages.format_run_summary(run)


def test_dry_run_reports_an_unchanged_queue():
    assert "unchanged" in messages.format_queue_changes(
        make_result([make_decision("m")], queue=None, dry_run=True)
    )


def test_increase_from_a_negative_baseline_is_positive():
    assert UpliftScale(-2.0).format_uplift(0.5) == "+25.0%"


@pytest.mark.parametrize(
    ("value", "as_number", "as_percent"),
    [
        (None, UNKNOWN, UNKNOWN),
        (float("nan"), UNKNOWN, UNKNOWN),
        (-0.0, "0", "0%"),
        (0.063849, "0.0638", "6.4%"),
        (-0.0003, "-0.0003", "-0.03%"),
        (0.000004, "0.000004", "0.0004%"),
        (1200, "1,200", "120,000%"),
    ],
)
def test_nonzero_numbers_never_round_to_zero(value, as_number, as_percent):
    assert (format_number(value), format_percent(value)) == (as_number, as_percent)
