"""The interface to the hosting server, and the FastAPI dependencies for access control."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Annotated, Any
from urllib.parse import unquote, urlsplit

from fastapi import Depends, HTTPException, Request

from offab.config.project import Project
from offab.config.projects import list_project_names, load_project
from offab.errors import InputError
from offab.queue import Queue

# Airflow's navigation has fixed links, so a cookie stores the last displayed project.
PROJECT_COOKIE = "offab_project"


@dataclass(frozen=True)
class User:
    name: str
    can_edit: bool


@dataclass(frozen=True)
class DagRunSummary:
    dag_id: str
    run_id: str
    state: str
    run_after: datetime


@dataclass(frozen=True)
class TaskKey:
    """Identifies a task instance. `map_index` is -1 unless the task is mapped."""

    dag_id: str
    task_id: str
    run_id: str
    map_index: int = -1


@dataclass(frozen=True)
class Host:
    """The services that Airflow provides. Tests substitute their own."""

    get_user: Callable[..., User]  # a FastAPI dependency; raises 401 or 403
    is_run_active: Callable[[str, str], bool]  # by DAG id and run id
    get_connection_uri: Callable[[str], str]
    announce_promotion: Callable[[dict[str, Any]], None]  # takes the Asset event's `extra`
    base_url: str = ""
    # Called with the project and candidate after each action, which may resolve an open review.
    refresh_review_request: Callable[[str, str], None] = lambda project, candidate: None
    list_recent_runs: Callable[[], list[DagRunSummary]] = (
        list  # that have a Report tab; newest first
    )
    # The directory of the project that an OffabEvaluateOperator task read, once it has started.
    read_task_project: Callable[[TaskKey], str | None] = lambda task: None
    # A FastAPI dependency; raises 401 or 403 unless the user may read the DAG in the query's
    # `dag_id`. Default: `get_user`.
    authorize_task_reader: Callable[..., object] | None = None


def get_user() -> User:
    """A placeholder, which `create_app` overrides with `Host.get_user`."""
    raise HTTPException(401, "Not authenticated")


def authorize_editor(request: Request, user: Annotated[User, Depends(get_user)]) -> str:
    """Return the user's name if the user may change the queue and the CSRF check passes."""
    if not user.can_edit:
        raise HTTPException(
            403, "Changing the queue requires permission to trigger offline_ab_test."
        )
    if not _is_same_origin_or_bearer(request):
        raise HTTPException(403, "A change must come from Airflow's pages, or carry a token.")
    return user.name


def _is_same_origin_or_bearer(request: Request) -> bool:
    """The CSRF check: a browser sends the login cookie from any site, but identifies that site."""
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    if origin := request.headers.get("origin"):  # plain HTTP has no Sec-Fetch-Site
        hosts = (request.headers.get("host"), urlsplit(request.app.state.host.base_url).netloc)
        return origin.partition("://")[2] in filter(None, hosts)
    return request.headers.get("authorization", "").lower().startswith("bearer ")


def select_project_name(request: Request, project: str | None = None) -> str:
    """Look the project up by name among those served, so that no request can supply a path.

    The default is the project in PROJECT_COOKIE, or else the first.
    """
    last_name = unquote(request.cookies.get(PROJECT_COOKIE, "")) if request.method == "GET" else ""
    try:
        names = list_project_names(project)
    except InputError as error:
        raise HTTPException(404, str(error)) from None
    return last_name if last_name in names else names[0]


ProjectName = Annotated[str, Depends(select_project_name)]


def load_served_project(name: ProjectName) -> Project:
    return load_project(name)


def open_served_queue(
    request: Request, served: Annotated[Project, Depends(load_served_project)]
) -> Queue:
    settings = served.settings.queue
    if not settings.connection:
        return Queue.open(served)
    # Not through the environment: there it would outlive a change of the connection's password.
    url = request.app.state.host.get_connection_uri(settings.connection)
    queue = settings.model_copy(update={"url": url, "connection": None})
    try:
        queue.resolve_url(served.root)
    except InputError:  # its message quotes the URL, which contains the password
        raise InputError(
            f"The Airflow connection '{settings.connection}' doesn't give a SQLAlchemy URL. "
            "Give it the type Postgres."
        ) from None
    return Queue.open(replace(served, settings=served.settings.model_copy(update={"queue": queue})))


EditorName = Annotated[str, Depends(authorize_editor)]
CurrentUser = Annotated[User, Depends(get_user)]
ServedProject = Annotated[Project, Depends(load_served_project)]
ServedQueue = Annotated[Queue, Depends(open_served_queue)]
