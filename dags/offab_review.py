"""
### Review

Asks a person about each candidate that `offline_ab_test` gave the verdict `review`: it ranks among
the best, but on an assumption that the log can't check. Answer under **Required Actions**.

The questions wait here, so they delay no evaluation and use no worker. Each hour, a question
is updated with the latest evidence, or closes if it was decided elsewhere. One with no answer in a
week ends as *Decide later*. An answer that can no longer apply fails its task, and the queue's
audit log says why.
The queue's page and `offab queue approve` work at any time.
"""

from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.providers.standard.operators.hitl import request_input
from airflow.sdk import (
    DAG,
    Asset,
    AssetAlias,
    Connection,
    ExceptionRetryPolicy,
    Param,
    RetryAction,
    RetryRule,
    get_current_context,
    task,
)
from airflow.sdk.exceptions import AirflowSkipException

from offab.config.project import Project
from offab.config.projects import export_connections, load_project
from offab.errors import InputError
from offab.orchestration import reviews
from offab.orchestration.defaults import NON_RETRYABLE_ERRORS, TASK_DEFAULTS
from offab.orchestration.reviews import APPROVE, LATER, WITHDRAW, Answer, Question

REVIEWS = Asset("offab_reviews")
APPROVALS = AssetAlias("offab_approvals")
REVIEW_TIMEOUT, REFRESH_INTERVAL = timedelta(days=7), timedelta(hours=1)


def load_connected_project(name: str) -> Project:
    project = load_project(name)
    export_connections([project.settings.queue], Connection.get)
    return project


@task
def list_reviews() -> list[Question]:
    events: Any = get_current_context()["triggering_asset_events"][REVIEWS]
    return [
        question
        for event in events
        for question in reviews.list_questions(
            load_connected_project(event.extra["project"]), event.extra["candidates"]
        )
    ]


def wait_for_answer(question: Question, store: Any) -> Answer:
    """The task restarts after each wait, so its round and deadline are in the task's `store`."""
    subject = reviews.format_subject(question["project"], question["candidate"])
    wait_state = store.get("asking") or {
        "round": 0,
        "until": (datetime.now(UTC) + REVIEW_TIMEOUT).isoformat(),
    }
    while True:
        store.set("asking", wait_state)
        response = request_input(
            subject=subject,
            key=f"round {wait_state['round']}" if wait_state["round"] else None,
            body=question["body"],
            options=[APPROVE, WITHDRAW, LATER],
            defaults=LATER,
            timeout=REFRESH_INTERVAL,
            params={"reason": Param(None, type=["null", "string"], maxLength=1000, title="Reason")},
        )
        user, reason = response["responded_by_user"], response["params_input"].get("reason") or ""
        if user:
            return Answer(choice=response["chosen_options"][0], by=user["name"], reason=reason)
        if datetime.now(UTC) >= datetime.fromisoformat(wait_state["until"]):
            return Answer(choice=LATER, by="nobody", reason="")
        refreshed_question = reviews.refresh_question(
            load_connected_project(question["project"]), question
        )
        if refreshed_question is None:
            store.clear()
            raise AirflowSkipException("The candidate no longer awaits review.")
        question, wait_state = refreshed_question, wait_state | {"round": wait_state["round"] + 1}


@task(task_id="ask", outlets=[APPROVALS], map_index_template="{{ label }}", retries=6)
def request_review(question: Question) -> None:
    context: Any = get_current_context()
    context["label"] = f"{question['project']}/{question['candidate']}"
    # Airflow discards an answer when the task is retried, so it is stored until it is applied.
    store = context["task_state_store"]
    answer = store.get("answer") or wait_for_answer(question, store)
    store.set("answer", answer)
    try:
        is_queued = reviews.apply_answer(
            load_connected_project(question["project"]), question, answer, context["run_id"]
        )
    except InputError:
        store.clear()
        raise
    store.clear()
    if is_queued:
        event = {
            key: value for key, value in question.items() if key in ("project", "batch", "date")
        }
        event["candidates"] = [question["candidate"]]
        context["outlet_events"][APPROVALS].add(Asset("offab_promotions"), event)


with DAG(
    "offab_review",
    description="Ask a person about the candidates that the log alone can't decide.",
    doc_md=__doc__,
    schedule=[REVIEWS],
    # A paused DAG misses the events that should start it, and this one acts only on an answer.
    is_paused_upon_creation=False,
    max_active_runs=100,
    default_args=TASK_DEFAULTS
    | {"retry_policy": ExceptionRetryPolicy([RetryRule(NON_RETRYABLE_ERRORS, RetryAction.FAIL)])},
    tags={"offab"},
) as dag:
    request_review.expand(question=list_reviews())
