"""Screening tests: their REST routes, and the forms of the Queue page."""

import datetime as dt
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Request, Response
from fastapi.responses import RedirectResponse

from offab.config.base import Settings, validate_settings
from offab.experiments.screening.design import DEFAULT_TRAFFIC, DEFAULT_UPLIFT
from offab.pipeline.screening import Screening
from offab.queue.records import ScreeningEvent
from offab.results.screening import ScreeningTest
from offab_pages.host import CurrentUser, EditorName, ServedProject, ServedQueue
from offab_pages.queue_pages import read_nonempty_fields
from offab_pages.rendering import build_url, render_project_page

router = APIRouter()

_API = "/api/projects/{project}/screening"
JsonFields = Annotated[dict[str, Any] | None, Body()]
FormFields = Annotated[dict[str, Any], Depends(read_nonempty_fields)]


class PreviewRequest(Settings):
    """The arguments of `Screening.preview`."""

    batch: str
    traffic: float = DEFAULT_TRAFFIC
    top: int | None = None
    uplift: float = DEFAULT_UPLIFT
    first_day: dt.date | None = None


class StartRequest(PreviewRequest):
    reason: str = ""


class StopRequest(Settings):
    number: int | None = None
    reason: str = ""


def _parse_request(
    request_type: type[Settings], fields: Mapping[str, Any] | None
) -> dict[str, Any]:
    return dict(validate_settings(request_type, dict(fields or {}), "The request"))


def _read_query(request: Request) -> dict[str, str]:
    return {
        name: value for name, value in request.query_params.items() if value and name != "project"
    }


@router.get(_API)
def list_tests(queue: ServedQueue) -> list[ScreeningTest]:
    return Screening(queue).list_tests()


@router.get(f"{_API}/events")
def list_events(queue: ServedQueue) -> list[ScreeningEvent]:
    return Screening(queue).list_events()


@router.get(f"{_API}/preview")
def preview_test(request: Request, queue: ServedQueue) -> ScreeningTest:
    return Screening(queue).preview(**_parse_request(PreviewRequest, _read_query(request)))


@router.post(f"{_API}/start")
def start_test(actor: EditorName, queue: ServedQueue, fields: JsonFields = None) -> ScreeningTest:
    return Screening(queue).start(by=actor, **_parse_request(StartRequest, fields))


@router.post(f"{_API}/stop")
def stop_test(actor: EditorName, queue: ServedQueue, fields: JsonFields = None) -> ScreeningTest:
    return Screening(queue).stop(by=actor, **_parse_request(StopRequest, fields))


@router.get("/screening")
def show_preview(request: Request, queue: ServedQueue, user: CurrentUser) -> Response:
    """Show the plan, with the form that starts it."""
    fields = _read_query(request)
    test = preview_test(request, queue)
    return render_project_page(
        request, "screening_plan.html", queue, test=test, fields=fields, can_edit=user.can_edit
    )


@router.post("/screening/start")
def submit_start(
    request: Request, actor: EditorName, queue: ServedQueue, fields: FormFields
) -> Response:
    start_test(actor, queue, fields)
    return redirect_to_section(request, queue.project)


@router.post("/screening/stop")
def submit_stop(
    request: Request, actor: EditorName, queue: ServedQueue, fields: FormFields
) -> Response:
    stop_test(actor, queue, fields)
    return redirect_to_section(request, queue.project)


@router.get("/screening/start")
@router.get("/screening/stop")
def redirect_to_section(request: Request, served: ServedProject) -> Response:
    """Also handles a GET of a form's URL, which a browser sends after a new login."""
    return RedirectResponse(
        f"{build_url(request, 'queue', project=served.root.name)}#screening", 303
    )
