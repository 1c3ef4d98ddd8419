import pytest

from offab.queue import STATES, Queue, apply_run
from tests.queue.builders import (
    UNSAFE_NAMES,
    apply_decisions,
    get_states,
    make_decision,
    make_project,
    make_result,
)


def get_transitions(changes):
    return changes.model_dump(exclude={"places"}, exclude_defaults=True)


def get_queue_order(queue):
    return [entry.candidate for entry in queue.entries(["queued"])]


def test_one_run_queues_the_promoted_and_keeps_their_evidence(project, queue):
    verdicts = ("promote", "review", "hold", "reject", "unreliable")
    changes = apply_decisions(
        project, *(make_decision(verdict, verdict) for verdict in verdicts), run_id="monday"
    )

    assert get_transitions(changes) == {"queued": ["promote"], "awaiting_review": ["review"]}
    assert get_states(project) == {"promote": "queued", "review": "review"}
    [entry] = queue.entries()
    evidence = entry.when_queued
    assert (evidence.run_id, evidence.batch, evidence.production) == ("monday", "sweep", 0.05)
    assert (evidence.uplift, evidence.users_per_group, evidence.test_days) == (0.004, 12_000, 6)
    assert evidence.estimates == {"dr": 0.004, "ncis": 0.002}


def test_a_retry_changes_nothing_and_returns_the_same_changes(project, queue):
    apply_decisions(project, make_decision("old"))
    result = make_result(
        make_decision("old", "reject"), make_decision("a"), make_decision("b", "review"), day=2
    )
    first = apply_run(project, result)
    before = queue.entries(STATES), queue.events()

    assert get_transitions(first) == {
        "queued": ["a"],
        "awaiting_review": ["b"],
        "withdrawn": ["old"],
    }
    assert apply_run(project, result) == first
    assert (queue.entries(STATES), queue.events()) == before


def test_the_next_day_reranks_without_adding_or_announcing(project, queue):
    apply_decisions(project, make_decision("a", uplift=0.005), make_decision("b", uplift=0.003))
    changes = apply_decisions(
        project, make_decision("a", uplift=0.003), make_decision("b", uplift=0.006), day=2
    )

    assert not get_transitions(changes)
    assert get_queue_order(queue) == ["b", "a"]
    best = queue.entries()[0]
    assert (best.latest.uplift, best.when_queued.uplift) == (0.006, 0.003)
    assert len(queue.events()) == 2


def test_for_a_goal_with_direction_down_the_lowest_uplift_is_first(tmp_path):
    project = make_project(tmp_path, direction="down")
    apply_decisions(
        project,
        make_decision("a", uplift=-0.003),
        make_decision("b", uplift=-0.006),
        direction="down",
    )
    assert get_queue_order(Queue.open(project)) == ["b", "a"]


@pytest.mark.parametrize("verdict", ["hold", "reject", "unreliable"])
def test_an_entry_is_withdrawn_on_an_adverse_verdict_and_readmitted_on_a_promotion(
    project, queue, verdict
):
    apply_decisions(project, make_decision("a"))
    assert apply_decisions(project, make_decision("a", verdict, -0.001), day=2).withdrawn == ["a"]
    assert verdict in queue.entries(["withdrawn"])[0].reason
    assert apply_decisions(project, make_decision("a", uplift=0.007), day=3).queued == ["a"]
    assert [entry.when_queued.uplift for entry in queue.entries(STATES)] == [0.007]


def test_a_manual_withdrawal_applies_until_its_version_changes(project, queue):
    apply_decisions(project, make_decision("a"))
    queue.withdraw("a", by="ana")
    assert not get_transitions(apply_decisions(project, make_decision("a"), day=2))
    assert apply_decisions(project, make_decision("a", version="2"), day=3).queued == ["a"]


def test_running_and_finished_entries_are_never_modified(project, queue):
    apply_decisions(project, make_decision("a"), make_decision("b"))
    queue.claim("a", by="ana")
    queue.record("b", 0.001, 0, 0.002, by="ana")
    before = queue.entries()
    apply_decisions(project, make_decision("a", "reject"), make_decision("b", uplift=0.009), day=2)
    assert queue.entries(STATES) == before

    apply_decisions(
        project, make_decision("a", version="2"), make_decision("b", version="2"), day=3
    )
    assert queue.entries(["running", "finished"]) == before
    assert get_queue_order(queue) == ["a", "b"]


def test_a_new_version_replaces_a_waiting_one_of_its_own_batch_only(project, queue):
    apply_decisions(project, make_decision("a"))
    apply_decisions(project, make_decision("a", version="other"), batch="other")
    apply_decisions(project, make_decision("a", "hold", version="2"), day=2)
    assert {entry.version: entry.state for entry in queue.entries(STATES)} == {
        "other": "queued",
        "1": "withdrawn",
    }


@pytest.mark.parametrize("batch", ["sweep", "other"])
def test_an_older_date_never_overrides_a_newer_one(project, queue, batch):
    apply_decisions(project, make_decision("queued"), make_decision("no-entry", "hold"), day=5)
    backfill = apply_decisions(
        project, make_decision("queued", "reject"), make_decision("no-entry"), day=4, batch=batch
    )

    assert not get_transitions(backfill)
    assert get_states(project) == {"queued": "queued"}
    assert [record.evidence.verdict for record in queue.history("no-entry")] == ["promote", "hold"]


def test_a_backfill_neither_adds_nor_replaces_a_version(project, queue):
    apply_decisions(project, make_decision("a", version="2"), day=5)
    apply_decisions(project, make_decision("a", version="1"), day=4)
    assert [(entry.version, entry.state) for entry in queue.entries(STATES)] == [("2", "queued")]


def test_of_two_runs_for_one_day_the_one_that_began_later_applies(project):
    slow, corrected = make_result(make_decision("a")), make_result(make_decision("a", "reject"))
    apply_run(project, corrected)
    apply_run(project, slow)
    assert get_states(project) == {}


@pytest.mark.parametrize("batches", [("sweep", "other"), ("other", "sweep")])
def test_capacity_holds_across_batches_in_either_order(project, queue, batches):
    uplifts = {"sweep": {"a": 0.02, "b": 0.01, "c": 0.001}, "other": {"x": 0.015, "y": 0.005}}
    logged = []
    for day in (1, 2):
        for batch in batches:
            decisions = [make_decision(name, uplift=u) for name, u in uplifts[batch].items()]
            apply_decisions(project, *decisions, day=day, batch=batch)
        assert get_queue_order(queue) == ["a", "x", "b"]
        logged.append(len(queue.events()))
    assert logged[0] == logged[1]

    queue.claim(by="ana")
    assert apply_decisions(
        project, make_decision("x", uplift=0.015), make_decision("y"), day=3, batch="other"
    ).queued == ["y"]


@pytest.mark.parametrize("step", [1, -1])
def test_when_two_batches_evaluate_a_version_on_one_day_the_better_verdict_applies(project, step):
    for day in (1, 2):
        for batch, verdict in [("sweep", "hold"), ("other", "promote")][::step]:
            apply_decisions(project, make_decision("a", verdict), day=day, batch=batch)
        assert get_states(project) == {"a": "queued"}


def test_unsafe_names_are_treated_as_text(project, queue):
    for name in UNSAFE_NAMES:
        apply_decisions(project, make_decision(name, version=name), batch=name, run_id=name)
        assert queue.claim(name, by=name, experiment=name).candidate == name
        assert [event.actor for event in queue.events(candidate=name)] == ["gate", name]
    assert get_states(project) == dict.fromkeys(UNSAFE_NAMES, "running")


def test_a_repeated_run_does_not_list_a_withdrawn_candidate_as_queued(project, queue):
    result = make_result(make_decision("a"), make_decision("b"))
    apply_run(project, result)
    queue.withdraw("a", by="ana")
    changes = apply_run(project, result)
    assert (changes.queued, changes.places[0].state) == (["b"], "withdrawn")
