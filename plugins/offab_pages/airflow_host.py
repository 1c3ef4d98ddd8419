"""The `Host` that is backed by Airflow's login, permissions, runs and connections."""

from datetime import UTC, datetime
from typing import Any

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from airflow.assets.manager import asset_manager
from airflow.configuration import conf
from airflow.exceptions import AirflowNotFoundException
from airflow.models import Connection, DagRun, TaskInstance
from airflow.models.asset import AssetModel
from airflow.models.hitl import HITLDetail
from airflow.models.xcom import XComModel, xcom_entity
from airflow.utils.session import create_session
from fastapi import HTTPException, Request
from sqlalchemy import select, update

from offab.config import database
from offab.errors import InputError
from offab.orchestration.reviews import format_subject
from offab.orchestration.single_task import PROJECT_XCOM_KEY
from offab_pages import MAIN_DAG, REPORTING_DAGS, REVIEW_DAG
from offab_pages.host import DagRunSummary, Host, TaskKey, User

MAX_RECENT_RUNS = 50


def get_user(request: Request, user: GetUserDep) -> User:
    """Reading needs access to the main DAG's runs. Editing needs permission to trigger it.

    A triggered run changes the queue, so editing grants nothing more.
    """
    requires_access_dag("GET", DagAccessEntity.RUN, MAIN_DAG)(request, user)
    try:
        requires_access_dag("POST", DagAccessEntity.RUN, MAIN_DAG)(request, user)
    except HTTPException:
        return User(user.get_name(), can_edit=False)
    return User(user.get_name(), can_edit=True)


def authorize_task_reader(request: Request, user: GetUserDep, dag_id: str) -> None:
    """A task's report needs access to its own DAG's XComs, which hold its decisions too."""
    requires_access_dag("GET", DagAccessEntity.XCOM, dag_id)(request, user)


def read_task_project(task: TaskKey) -> str | None:
    query = XComModel.get_many(
        key=PROJECT_XCOM_KEY,
        run_id=task.run_id,
        dag_ids=task.dag_id,
        task_ids=task.task_id,
        map_indexes=task.map_index,
    )
    with create_session() as session:
        row = session.execute(query.with_only_columns(xcom_entity(query).value).limit(1)).first()
    return str(XComModel.deserialize_value(row)) if row else None


def is_run_active(dag_id: str, run_id: str) -> bool:
    with create_session() as session:
        state = session.scalar(select(DagRun.state).filter_by(dag_id=dag_id, run_id=run_id))
    return state in ("queued", "running")


def list_recent_runs() -> list[DagRunSummary]:
    query = (
        select(DagRun.dag_id, DagRun.run_id, DagRun.state, DagRun.run_after)
        .where(DagRun.dag_id.in_(REPORTING_DAGS))
        .order_by(DagRun.run_after.desc())
        .limit(MAX_RECENT_RUNS)
    )
    with create_session() as session:
        return [DagRunSummary(*row) for row in session.execute(query)]


def get_connection_uri(connection: str) -> str:
    try:
        return database.get_connection_uri(Connection.get_connection_from_secrets(connection))
    except AirflowNotFoundException:
        raise InputError(
            f"Airflow has no connection '{connection}'. Add it under Admin > Connections."
        ) from None


def announce_promotion(extra: dict[str, Any]) -> None:
    with create_session() as session:
        # The asset is registered only once a DAG consumes it; until then it has no subscribers.
        if asset := session.scalar(select(AssetModel).filter_by(name="offab_promotions")):
            asset_manager.register_asset_change(
                asset=asset, extra=extra, source_is_api=True, session=session
            )


def refresh_review_request(project: str, candidate: str) -> None:
    """Expire the review task's timeout, so that it rereads the queue and ends if it is resolved."""
    review_tasks = select(HITLDetail.ti_id).filter_by(subject=format_subject(project, candidate))
    statement = update(TaskInstance).filter_by(dag_id=REVIEW_DAG, state="awaiting_input")
    with create_session() as session:
        if task_ids := session.scalars(review_tasks.filter_by(responded_at=None)).all():
            statement = statement.where(TaskInstance.id.in_(task_ids)).values(
                trigger_timeout=datetime.now(UTC)
            )
            session.execute(statement)


AIRFLOW = Host(
    get_user,
    is_run_active,
    get_connection_uri,
    announce_promotion,
    conf.get("api", "base_url", fallback=""),
    refresh_review_request,
    list_recent_runs,
    read_task_project=read_task_project,
    authorize_task_reader=authorize_task_reader,
)
