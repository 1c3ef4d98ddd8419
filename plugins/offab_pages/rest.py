"""The queue's REST API, which mirrors `offab queue`."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Request, Response

from offab.config.projects import find_project_directories
from offab.queue import IN_QUEUE, STATES, Entry, Event, State, VerdictRecord
from offab.queue.export import format_entries_csv, format_events_csv
from offab.storage.files import to_safe_name
from offab_pages.actions import Action, apply_action
from offab_pages.host import EditorName, ServedQueue

router = APIRouter(prefix="/api/projects")

States = Annotated[list[State] | None, Query()]


@router.get("")
def list_projects() -> list[str]:
    return list(find_project_directories())


@router.get("/{project}/queue")
def list_entries(
    queue: ServedQueue, state: States = None, candidate: str | None = None
) -> list[Entry]:
    return queue.entries(state or IN_QUEUE, candidate=candidate)


@router.get("/{project}/queue/events")
def list_events(
    queue: ServedQueue,
    candidate: str | None = None,
    limit: Annotated[int | None, Query(ge=1, le=10**9)] = None,
) -> list[Event]:
    return queue.events(candidate=candidate, limit=limit)


@router.get("/{project}/queue/history")
def list_verdicts(queue: ServedQueue, candidate: str) -> list[VerdictRecord]:
    return queue.history(candidate)


@router.get("/{project}/queue/export")
def export_csv(queue: ServedQueue, state: States = None, audit_log: bool = False) -> Response:
    project = queue.project.root.name
    if audit_log:
        name, text = "audit-log", format_events_csv(queue.events(), project)
    else:
        name, text = "queue", format_entries_csv(queue.entries(state or STATES), project)
    headers = {"Content-Disposition": f'attachment; filename="{to_safe_name(project)}-{name}.csv"'}
    return Response(text, media_type="text/csv", headers=headers)


@router.post("/{project}/queue/{action}")
def submit_action(
    request: Request,
    actor: EditorName,
    queue: ServedQueue,
    action: Action,
    fields: Annotated[dict[str, Any] | None, Body()] = None,
) -> Entry | None:
    return apply_action(request.app.state.host, queue, action, fields or {}, actor)
