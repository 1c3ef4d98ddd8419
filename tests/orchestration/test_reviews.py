import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from offab.orchestration.reviews import (
    APPROVE,
    LATER,
    WITHDRAW,
    _escape_markdown,
    apply_answer,
    list_questions,
    refresh_question,
)
from offab.queue import Queue, WrongState
from tests.queue.builders import (
    UNSAFE_NAMES,
    apply_decisions,
    get_states,
    make_decision,
    make_project,
)


@pytest.fixture
def project(tmp_path):
    project = make_project(tmp_path / "shop")
    apply_decisions(
        project,
        make_decision("new", "review", chance_better=0.87),
        make_decision("other", "review"),
        make_decision("sure"),
    )
    return project


def make_answer(choice):
    return {"choice": choice, "by": "ana", "reason": ""}


def test_asks_only_about_the_named_candidates_that_await_review(project):
    [question] = list_questions(project, ["new", "sure"])
    assert (question["project"], question["candidate"]) == ("shop", "new")
    assert (
        "click (higher is better) is +8.0% (95% interval +4.0% to +12.0%)"
        in MarkdownIt().render(question["body"])
    )
    assert "87% likely to be better" in MarkdownIt().render(question["body"])


@pytest.mark.parametrize(
    ("choice", "state"), [(APPROVE, "queued"), (WITHDRAW, "withdrawn"), (LATER, "review")]
)
def test_an_answer_changes_the_queue_and_can_be_retried(project, choice, state):
    [question] = list_questions(project, ["new"])
    for _ in range(2):
        assert apply_answer(project, question, make_answer(choice), "run") is (choice == APPROVE)
        assert get_states(project)["new"] == state


@pytest.mark.parametrize("choice", [APPROVE, WITHDRAW])
def test_a_late_answer_leaves_a_running_test_unchanged(project, choice):
    [question] = list_questions(project, ["new"])
    Queue.open(project).approve("new", by="bo")
    Queue.open(project).claim("new", by="platform")
    with pytest.raises(WrongState, match="wasn't applied\\. 'new' is running"):
        apply_answer(project, question, make_answer(choice), "run")
    assert get_states(project)["new"] == "running"


def test_a_late_approval_does_not_lift_a_withdrawal(project):
    [question] = list_questions(project, ["new"])
    Queue.open(project).withdraw("new", by="bo")
    with pytest.raises(WrongState, match="wasn't applied"):
        apply_answer(project, question, make_answer(APPROVE), "run")
    assert Queue.open(project).entry("new").withdrawn_by == "bo"


@pytest.mark.parametrize("uplift", [0.001, -0.001])
def test_a_withdrawal_holds_although_a_run_gave_hold_meanwhile(project, uplift):
    [question] = list_questions(project, ["new"])
    apply_decisions(project, make_decision("new", "hold", uplift), day=2)
    apply_answer(project, question, make_answer(WITHDRAW), "run")
    apply_decisions(project, make_decision("new", "review"), day=3)
    assert get_states(project)["new"] == "withdrawn"


def test_an_open_question_follows_the_evidence_until_it_is_decided_elsewhere(project):
    [question] = list_questions(project, ["new"])
    apply_decisions(project, make_decision("new", "review", code="unseen items"), day=2)
    assert "The gate says unseen items" in refresh_question(project, question)["body"]
    apply_decisions(project, make_decision("new"), day=3)
    assert refresh_question(project, question) is None


@given(
    st.sampled_from([*UNSAFE_NAMES, "![x](//host/y)"]) | st.text("a1*_`[]()<>&#!\\|~-.", min_size=1)
)
def test_names_stay_text_in_markdown(text):
    [inline] = MarkdownIt().parse(_escape_markdown(text))[1:-1]
    assert [(token.type, token.content) for token in inline.children] == [("text", text)]


def test_an_answer_after_an_approval_elsewhere_announces_nothing(project):
    [question] = list_questions(project, ["new"])
    Queue.open(project).approve("new", by="ana")
    assert not apply_answer(project, question, make_answer(APPROVE), "run")


def test_an_approval_that_can_not_apply_is_warned_of_and_audited(project):
    project = make_project(project.root, capacity=1)
    [question] = list_questions(project, ["new"])
    assert "evicts sure from the full queue" in question["body"]
    queue = Queue.open(project)
    queue.approve("other", by="bo")
    assert "Warning" in refresh_question(project, question)["body"]

    with pytest.raises(WrongState, match="queue is full"):
        apply_answer(project, question, make_answer(APPROVE), "run")
    event = queue.events()[-1]
    assert (event.actor, event.candidate, event.to_state) == ("ana", "new", "review")
    assert event.reason.startswith("The answer Approve wasn't applied. The queue is full")
