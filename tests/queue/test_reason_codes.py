"""Each transition stores its reason code, and no rule reads the reason's text."""

import pytest

from offab.queue import STATES, Queue, WrongState, tables
from tests.queue.builders import apply_decisions, make_decision, make_project


def get_reason_codes(queue):
    return {entry.candidate: entry.reason_code for entry in queue.entries(STATES)}


def overwrite_reasons(queue, reason):
    with queue.database.begin_write() as connection:
        this_project = tables.entries.c.project == queue.database.name
        connection.execute(tables.entries.update().where(this_project).values(reason=reason))


def test_each_action_stores_its_reason_code(project, queue):
    apply_decisions(project, make_decision("a", "review"), make_decision("b"))
    assert get_reason_codes(queue) == {"a": "verdict", "b": "verdict"}
    entries = [
        queue.approve("a", by="ana"),
        queue.claim("a", by="ana"),
        queue.withdraw("a", by="ana"),
        queue.approve("a", by="ana"),
        queue.withdraw("b", by="ana"),
        queue.record("b", 0, -0.001, 0.001, by="ana"),
    ]
    assert [entry.reason_code for entry in entries] == [
        "approved",
        "claimed",
        "abandoned",
        "withdrawal_lifted",
        "withdrawn",
        "result_recorded",
    ]
    apply_decisions(project, make_decision("a"), day=2)
    assert get_reason_codes(queue) == {"a": "verdict", "b": "result_recorded"}


def test_each_transition_of_a_run_stores_its_reason_code(tmp_path, location):
    project = make_project(tmp_path, capacity=1, approve=["unseen_items"], **location)
    queue = Queue.open(project)
    review = make_decision("a", "review", assumptions=["unseen_items"])
    apply_decisions(project, review, make_decision("b", uplift=0.003), make_decision("c", "review"))
    assert get_reason_codes(queue) == {"a": "auto_approved", "b": "no_capacity", "c": "verdict"}

    apply_decisions(project, make_decision("b", uplift=0.02), make_decision("c", "reject"), day=2)
    assert get_reason_codes(queue) == {"a": "evicted", "b": "verdict", "c": "verdict_changed"}

    apply_decisions(project, make_decision("b", "hold", version="2"), day=3)
    assert queue.entry("b").reason_code == "superseded"


@pytest.mark.parametrize("reason", ["Reworded.", "No room in the queue.", "May return."])
def test_an_approval_does_not_depend_on_the_text_of_the_reason(project, queue, reason):
    apply_decisions(project, make_decision("lifted"), make_decision("superseded"))
    queue.withdraw("lifted", by="ana")
    queue.approve("lifted", by="ana")
    apply_decisions(
        project,
        *map(make_decision, "abc"),
        make_decision("waitlisted", uplift=0.003),
        make_decision("superseded", "hold", version="2"),
        day=2,
    )
    overwrite_reasons(queue, reason)

    assert queue.approve("lifted", by="ben").state == "withdrawn"
    assert queue.approve("waitlisted", by="ben").state == "queued"
    with pytest.raises(WrongState):
        queue.approve("superseded", by="ben")
