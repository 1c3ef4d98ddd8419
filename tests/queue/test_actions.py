import pytest

from offab.errors import InputError
from offab.queue import STATES, ImplausibleResult, Queue, UnknownEntry, WrongState
from offab.storage import archive
from tests.queue.builders import (
    apply_decisions,
    get_states,
    make_decision,
    make_project,
    make_result,
)


def test_an_entry_goes_from_review_to_finished_and_each_step_is_logged(project, queue):
    apply_decisions(project, make_decision("a", "review"), run_id="monday")
    assert queue.claim(by="platform") is None
    with pytest.raises(WrongState, match="awaiting review"):
        queue.claim("a", by="platform")

    queue.approve("a", by="ana", reason="New items are curated")
    queue.claim(by="platform", experiment="exp-7")
    queue.record("a", 0.001, -0.001, 0.003, by="ben")

    assert [(e.actor, e.from_state, e.to_state, e.run_id) for e in queue.events()] == [
        ("gate", None, "review", "monday"),
        ("ana", "review", "queued", None),
        ("platform", "queued", "running", None),
        ("ben", "running", "finished", None),
    ]
    assert queue.events()[1].reason == "Approved: New items are curated"
    [entry] = queue.entries()
    assert (entry.approved_by, entry.experiment, entry.online.uplift_high) == (
        "ana",
        "exp-7",
        0.003,
    )


def test_claims_take_the_best_first_and_a_repeated_one_takes_no_other(project, queue):
    apply_decisions(project, make_decision("a", uplift=0.003), make_decision("b", uplift=0.006))
    assert queue.claim(by="x", experiment="one").candidate == "b"
    assert queue.claim(by="x", experiment="one").candidate == "b"
    with pytest.raises(WrongState, match="already uses experiment='one'"):
        queue.claim("a", by="x", experiment="one")
    assert queue.claim(by="x").candidate == "a"
    assert queue.claim(by="x") is None


def test_an_approval_evicts_the_lowest_ranked_entry_and_keeps_its_slot(project, queue):
    promoted = [make_decision(name, uplift=0.003 + n / 1000) for n, name in enumerate("abc")]
    decisions = [*promoted, make_decision("new", "review", 0.001)]
    apply_decisions(project, *decisions)

    assert queue.approve("new", by="ana").state == "queued"
    assert queue.entries(["withdrawn"], candidate="a")[0].reason_code == "evicted"
    apply_decisions(project, *decisions, day=2)
    assert [entry.candidate for entry in queue.entries()] == ["c", "b", "new"]

    queue.claim(by="x")
    assert apply_decisions(project, *decisions, day=3).queued == ["a"]


def test_an_approval_never_evicts_an_approved_entry(tmp_path):
    project = make_project(tmp_path, capacity=1)
    apply_decisions(
        project,
        make_decision("promoted"),
        make_decision("a", "review", 0.006),
        make_decision("b", "review", 0.001),
    )
    queue = Queue.open(project)

    assert queue.approve("a", by="ana").reason == "Approved, evicting 'promoted'."
    with pytest.raises(WrongState, match="The queue is full"):
        queue.approve("b", by="ben")
    assert get_states(project) == {"a": "queued", "b": "review", "promoted": "withdrawn"}


def test_an_action_on_a_concurrently_modified_entry_is_refused(project, queue):
    apply_decisions(project, make_decision("a", "review"), make_decision("b"), make_decision("c"))
    seen = {entry.candidate: entry.changed_at for entry in queue.entries(STATES)}
    queue.withdraw("a", by="ana")
    queue.claim("b", by="platform", experiment="exp-1")
    queue.record("c", 0, -0.001, 0.001, by="ana")
    before = queue.entries(STATES)

    for action in (
        lambda: queue.approve("a", by="ben", seen=seen["a"]),
        lambda: queue.withdraw("b", by="ben", seen=seen["b"]),
        lambda: queue.claim("b", by="ben", seen=seen["b"]),
        lambda: queue.record("c", 0, -0.002, 0.002, by="ben", replace=True, seen=seen["c"]),
    ):
        with pytest.raises(WrongState, match="modified concurrently"):
            action()
    assert queue.entries(STATES) == before


def test_new_evidence_alone_does_not_invalidate_seen(project, queue):
    apply_decisions(project, make_decision("a", "review"))
    seen = queue.entry("a").changed_at
    apply_decisions(project, make_decision("a", "review", 0.005, code="unseen_items"), day=2)
    assert queue.approve("a", by="ana", seen=seen).state == "queued"


def test_a_late_approval_does_not_undo_the_gate(project, queue):
    apply_decisions(project, make_decision("a", "review"))
    apply_decisions(project, make_decision("a", "reject"), day=2)
    with pytest.raises(WrongState, match=r"is withdrawn.*reject"):
        queue.approve("a", by="ana")


def test_a_withdrawal_can_be_lifted_but_only_a_run_readmits_the_entry(project, queue):
    apply_decisions(project, make_decision("a"))
    queue.withdraw("a", by="ana")
    assert queue.approve("a", by="ben").state == "withdrawn"
    assert apply_decisions(project, make_decision("a"), day=2).queued == ["a"]


def test_repeating_an_action_logs_nothing_more(project, queue):
    apply_decisions(project, make_decision("a", "review"), make_decision("b"))
    for _ in range(2):
        queue.approve("a", by="ana")
        queue.record("a", 0.001, 0, 0.002, by="ana")
        queue.withdraw("b", by="ana")
    assert len(queue.events()) == 5


def test_a_result_is_changed_only_with_replace(project, queue):
    apply_decisions(project, make_decision("a"))
    queue.record("a", 0.001, 0, 0.002, by="ana")
    with pytest.raises(WrongState, match="replace"):
        queue.record("a", 0.002, 0, 0.004, by="ana")
    with pytest.raises(WrongState, match="finished"):
        queue.withdraw("a", by="ana")
    assert queue.record("a", 0.002, 0, 0.004, by="ana", replace=True).online.uplift == 0.002


def test_a_result_for_a_candidate_that_was_not_selected(project, queue):
    apply_decisions(project, make_decision("never", "reject", -0.004), make_decision("once"))
    apply_decisions(
        project, make_decision("never", "hold", 0.001), make_decision("once", "hold", -0.002), day=2
    )

    never = queue.record("never", "4%", "\N{MINUS SIGN}1%", "9 %", by="ana")
    assert (never.when_queued.verdict, never.when_queued.estimates["dr"]) == ("hold", 0.001)
    assert (never.online.uplift, never.online.uplift_low) == pytest.approx((0.002, -0.0005))
    assert queue.record("once", 0, -0.001, 0.001, by="ana").when_queued.verdict == "hold"

    apply_decisions(project, make_decision("never"), day=3)
    assert get_states(project) == {"never": "finished", "once": "finished"}


def test_a_result_for_a_candidate_known_only_from_a_dry_run(project, queue):
    for day, uplift in ((2, 0.002), (1, 0.001)):
        stored = make_result(make_decision("a", "hold", uplift), day=day)
        directory = archive.get_run_directory(project, stored.run_id, stored.batch)
        directory.write(archive.RESULT, stored.model_dump_json())
    assert queue.record("a", 0, -0.001, 0.001, by="ana").when_queued.uplift == 0.002


def test_a_result_goes_to_the_running_version_and_is_never_guessed(project, queue):
    apply_decisions(project, make_decision("a"))
    queue.claim(by="x")
    apply_decisions(project, make_decision("a", "hold", version="2"), day=2)
    assert queue.record("a", 0.001, 0, 0.002, by="ana").version == "1"
    with pytest.raises(InputError, match="several versions"):
        queue.record("a", 0.003, 0, 0.004, by="ana")
    assert queue.record("a", 0.003, 0, 0.004, by="ana", version="2").version == "2"


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ((0.003, 0.004, 0.001), "outside its interval"),
        ((float("nan"), 0, 1), "isn't a number"),
        (("2%", 0.01, "3%"), "as percentages, or none"),
        (("0,001", "0", "0,002"), "Use a point for decimals"),
        ((2.5, 1, 4), "percentages such as 2.5%"),
        ((-0.5, -0.6, -0.4), "impossible.*from 0.05 to -0.45"),
        (("-120%", "-130%", "-110%"), "impossible"),
        ((0.96, 0.9, 1), "impossible"),
    ],
)
def test_an_invalid_result_is_refused(project, queue, values, expected_message):
    apply_decisions(project, make_decision("a"))
    with pytest.raises(InputError, match=expected_message):
        queue.record("a", *values, by="ana", confirm=True)
    assert get_states(project) == {"a": "queued"}


@pytest.mark.parametrize("values", [(0.4, 0.1, 0.7), (0, -0.4, 0.4), ("90%", "80%", "99%")])
def test_an_implausible_result_is_stored_only_once_it_is_confirmed(project, queue, values):
    apply_decisions(project, make_decision("a"))
    with pytest.raises(ImplausibleResult, match="confirm"):
        queue.record("a", *values, by="ana")
    assert get_states(project) == {"a": "queued"}
    assert queue.record("a", *values, by="ana", confirm=True).state == "finished"


def test_a_large_result_is_plausible_where_the_offline_estimate_was_large(project, queue):
    apply_decisions(project, make_decision("a", uplift=0.04))
    assert queue.record("a", "90%", "80%", "99%", by="ana").outcome == "won"


def test_unknown_names_get_a_suggestion(project, queue):
    apply_decisions(project, make_decision("model-01"))
    with pytest.raises(UnknownEntry, match="Did you mean 'model-01'"):
        queue.withdraw("model-1", by="ana")
    with pytest.raises(UnknownEntry, match="no version '9' of 'model-01'"):
        queue.record("model-01", 0, 0, 0, by="ana", version="9")


@pytest.mark.parametrize("reason", ["a\0b", "\x1b[2J", "\ud800", "x" * 2001], ids=range(4))
def test_control_characters_and_overlong_text_are_refused(project, queue, reason):
    apply_decisions(project, make_decision("a"))
    with pytest.raises(InputError, match="printable"):
        queue.withdraw("a", by="ana", reason=reason)
    assert [entry.state for entry in queue.entries(STATES)] == ["queued"]
