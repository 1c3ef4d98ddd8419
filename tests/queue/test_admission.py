"""Capacity and eviction from day to day, and the placements that a run reports."""

import numpy as np
import pytest

from offab.queue import STATES, Queue
from offab.results import Pairs
from tests.queue.builders import apply_decisions, get_states, make_decision, make_project


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path, capacity=2, approve=["deterministic_production", "unseen_items"])


def make_pairs(decisions, margin):
    return Pairs(
        candidates=[decision.candidate for decision in decisions],
        uplifts=[decision.uplift for decision in decisions],
        margins=[[margin] * row for row in range(len(decisions))],
    )


def get_queued_names(project):
    return sorted(entry.candidate for entry in Queue.open(project).entries(["queued"]))


def get_placements(changes):
    return {placement.candidate: placement for placement in changes.places}


@pytest.mark.parametrize("first", ["promote", "review"])
@pytest.mark.parametrize("code", ["outside_top", "near_duplicate", "not_proven"])
def test_a_hold_moves_no_entry_and_keeps_its_plan(project, queue, first, code):
    apply_decisions(project, make_decision("a", first))
    before = get_states(project)
    changes = apply_decisions(
        project, make_decision("a", "hold", 0.001, code=code, online_test=None), day=2
    )

    entry = queue.entry("a")
    assert (get_states(project), len(queue.events())) == (before, 1)
    assert (entry.latest.uplift, entry.verdict, entry.latest.plan.days) == (0.001, first, 6)
    assert "keeps its slot" in get_placements(changes)["a"].message


@pytest.mark.parametrize("version", ["1", "of a partially written file"])
def test_an_invalid_input_moves_no_entry_and_keeps_its_evidence(project, queue, version):
    apply_decisions(project, make_decision("a"))
    before = queue.entries(STATES)
    apply_decisions(
        project, make_decision("a", "unreliable", version=version, code="invalid_input"), day=2
    )
    assert queue.entries(STATES) == before


def test_a_promoted_entry_stays_queued_on_a_later_review(project, queue):
    apply_decisions(project, make_decision("a"))
    apply_decisions(project, make_decision("a", "review"), day=2)
    assert (queue.entry("a").state, queue.entry("a").verdict) == ("queued", "promote")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("margin", "expected"), [(0.003, ["a", "b"]), (0.0015, ["a", "new"])])
def test_an_entry_is_evicted_only_for_one_that_is_better_in_a_paired_comparison(
    project, sign, margin, expected
):
    direction = "up" if sign > 0 else "down"
    apply_decisions(
        project, *(make_decision(name, uplift=sign * 0.004) for name in "ab"), direction=direction
    )
    decisions = [
        make_decision("new", uplift=sign * 0.006),
        make_decision("a", uplift=sign * 0.005),
        make_decision("b", "hold", sign * 0.004),
    ]
    apply_decisions(
        project, *decisions, day=2, direction=direction, pairs=make_pairs(decisions, margin)
    )
    assert get_queued_names(project) == expected


@pytest.mark.parametrize(("uplift", "expected"), [(0.0065, ["a", "b"]), (0.0075, ["a", "new"])])
def test_across_batches_the_two_intervals_decide(project, uplift, expected):
    apply_decisions(project, make_decision("a", uplift=0.005), make_decision("b"))
    apply_decisions(project, make_decision("new", uplift=uplift), batch="other")
    assert get_queued_names(project) == expected


def test_a_near_duplicate_of_a_waiting_entry_takes_no_second_slot(project):
    apply_decisions(project, make_decision("a"))
    duplicate = make_decision("a", "hold", code="near_duplicate", duplicate_of="b")
    apply_decisions(project, make_decision("b", uplift=0.0041), duplicate, day=2)
    assert get_queued_names(project) == ["a"]
    apply_decisions(project, make_decision("b", uplift=0.009), duplicate, day=3)
    assert get_queued_names(project) == ["b"]


def test_a_new_version_inherits_the_slot_of_the_old(project):
    apply_decisions(project, make_decision("a", uplift=0.005), make_decision("b"))
    decisions = [make_decision("a", uplift=0.005), make_decision("new", uplift=0.0045)]
    apply_decisions(project, *decisions, make_decision("b", version="2"), day=2)
    assert get_queued_names(project) == ["a", "b"]


def test_a_lower_capacity_keeps_the_best(project):
    apply_decisions(project, make_decision("a"), make_decision("b", uplift=0.005))
    smaller = make_project(project.root, capacity=1)
    assert apply_decisions(
        smaller, make_decision("a"), make_decision("b", uplift=0.005), day=2
    ).withdrawn == ["a"]


@pytest.mark.parametrize("verdict", ["promote", "review"])
def test_noise_that_reorders_a_sweep_every_day_swaps_at_most_two_entries(tmp_path, verdict):
    project, random = make_project(tmp_path), np.random.default_rng(1)
    truth = 0.01 - 0.004 * np.linspace(-1, 1, 50) ** 2
    days = random.normal(0, 0.0005 * 14**0.5, (27, 50))
    admitted, selected = [], set()
    for day in range(14):
        uplifts = truth + days[day : day + 14].mean(axis=0)
        decisions = [
            make_decision(f"v{n}", verdict if rank < 5 else "hold", uplifts[n])
            for rank, n in enumerate(np.argsort(-uplifts))
        ]
        changes = apply_decisions(
            project, *decisions, day=day, pairs=make_pairs(decisions, 1.96 * 0.0005 * 2**0.5)
        )
        admitted += changes.queued + changes.awaiting_review
        selected |= {decision.candidate for decision in decisions[:5]}

    assert len(selected) >= 10
    assert 5 <= len(admitted) <= 5 + 2
    assert len(Queue.open(project).entries(["queued", "review"])) == 5


@pytest.mark.parametrize(
    ("assumptions", "state"),
    [
        (["deterministic_production"], "queued"),
        (["unseen_items", "deterministic_production"], "queued"),
        (["deterministic_production", "training_undeclared"], "review"),
        ([], "review"),
    ],
)
def test_gate_approve_queues_a_review_only_if_it_lists_every_assumption(
    project, queue, assumptions, state
):
    changes = apply_decisions(project, make_decision("a", "review", assumptions=assumptions))
    entry = queue.entry("a")
    assert (entry.state, entry.verdict, entry.approved_by) == (state, "review", None)
    assert ("gate.approve" in get_placements(changes)["a"].message) == (state == "queued")
    assert (changes.queued, changes.awaiting_review)[state == "review"] == ["a"]


def test_a_new_assumption_sends_an_auto_approved_entry_to_review(project):
    apply_decisions(project, make_decision("a", "review", assumptions=["unseen_items"]))
    changes = apply_decisions(
        project, make_decision("a", "review", assumptions=["unseen_items", "new"]), day=2
    )
    assert changes.awaiting_review == ["a"]


def test_a_review_shows_its_latest_reason(project, queue):
    apply_decisions(project, make_decision("a", "review", code="monday"))
    apply_decisions(project, make_decision("a", "review", code="thursday"), day=4)
    assert (queue.entry("a").reason, len(queue.events())) == ("The gate says thursday.", 1)


def test_each_selected_candidate_gets_its_placement_with_the_cause(project, queue):
    apply_decisions(project, make_decision("out"), make_decision("tested"))
    queue.withdraw("out", by="ana")
    queue.claim("tested", by="ana")
    apply_decisions(project, make_decision("other", uplift=0.009), batch="other")
    names = {"out": 0.008, "tested": 0.007, "in": 0.006, "waitlisted": 0.005}
    decisions = [make_decision(name, uplift=uplift) for name, uplift in names.items()]
    placements = get_placements(
        apply_decisions(
            project, *decisions, make_decision("ask", "review"), make_decision("no", "hold"), day=2
        )
    )

    assert {
        name: (placement.state, placement.position) for name, placement in placements.items()
    } == {
        "out": ("withdrawn", None),
        "tested": ("running", None),
        "in": ("queued", 2),
        "waitlisted": ("withdrawn", None),
        "ask": ("review", None),
    }
    assert "ana withdrew" in placements["out"].message
    assert "No slot is available (capacity 2)" in placements["waitlisted"].message
    assert queue.approve("waitlisted", by="ana").reason == "Approved, evicting 'in'."
    assert (
        "more recent run"
        in get_placements(apply_decisions(project, make_decision("old"), day=1))["old"].message
    )
