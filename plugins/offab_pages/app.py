"""The FastAPI application. Every route needs a login, and every response has a strict CSP."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import urlencode

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import DBAPIError
from starlette.exceptions import HTTPException

from offab.config.projects import list_project_names
from offab.errors import InputError
from offab.queue import QueueUnavailable, UnknownEntry, WrongState
from offab_pages import (
    PREFIX,
    queue_pages,
    rest,
    run_pages,
    screening,
    task_report,
    track_record_page,
)
from offab_pages.host import CurrentUser, Host, get_user
from offab_pages.rendering import build_url, render_page

log = logging.getLogger(__name__)

SECURITY_HEADERS = {
    # The pages share Airflow's origin and login, so they run no script at all.
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src data:; "
    "frame-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def create_app(host: Host) -> FastAPI:
    """Return the application, with `host` as its source of users, runs and connections."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.dependency_overrides[get_user] = host.get_user
    app.state.host = host
    for module in (rest, screening, queue_pages, track_record_page, run_pages):
        app.include_router(module.router, dependencies=[Depends(_mark_authenticated)])
    authorize_task_reader = host.authorize_task_reader or host.get_user
    app.include_router(task_report.router, dependencies=[Depends(authorize_task_reader)])
    for error_type in (
        HTTPException,
        RequestValidationError,
        InputError,
        DBAPIError,
        QueueUnavailable,
    ):
        app.add_exception_handler(error_type, _handle_error)
    app.middleware("http")(_add_headers)
    return app


def _mark_authenticated(request: Request, _: CurrentUser) -> None:
    """Not reached for an unknown URL, which gets its 404 before authentication."""
    request.state.is_authenticated = True


async def _add_headers(
    request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    response = await call_next(request)
    for name, value in SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def _handle_error(request: Request, error: Exception) -> Response:
    status, message = _get_status_and_message(error)
    if "text/html" not in request.headers.get("accept", ""):
        return JSONResponse({"detail": message}, status)
    # Without a login the stylesheet is unavailable too, and the page must not name the projects.
    if status in (401, 403):
        # The login redirects to this URL, and a form's URL redirects to its project's queue.
        query = urlencode({"next": f"{request.url.path}?{request.url.query}"})
        login = f"{build_url(request).removesuffix(PREFIX)}/api/v2/auth/login?{query}"
        return render_page(
            request, "access_denied.html", status, code=status, message=message, login=login
        )
    projects: list[str] = []
    if getattr(request.state, "is_authenticated", False):
        with suppress(InputError):  # this may be the error that is being reported
            projects = list_project_names()
    requested = [name for name in projects if name == request.query_params.get("project")]
    return render_page(
        request, "error.html", status, message=message, projects=requested or projects
    )


def _get_status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        return 422, "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors())
    if isinstance(error, DBAPIError | QueueUnavailable):
        log.warning("The queue's database failed: %s", getattr(error, "orig", error))
        return 503, "The queue's database is unavailable; the API server's log has the cause."
    statuses: dict[type, int] = {UnknownEntry: 404, WrongState: 409}
    return statuses.get(type(error), 422), str(error)
