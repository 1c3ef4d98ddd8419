"""Rendering of the Jinja templates, with autoescaping."""

from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from offab.config.projects import list_project_names
from offab.queue import Queue, claims, messages
from offab.report import numbers, screening
from offab.report.page import render_inline_code
from offab_pages import charts
from offab_pages.host import PROJECT_COOKIE

TEMPLATES = Path(__file__).with_name("templates")

_environment = Environment(
    loader=FileSystemLoader(TEMPLATES),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.globals.update(
    claims=claims, messages=messages, charts=charts, numbers=numbers, screening_messages=screening
)
_environment.filters["render_inline_code"] = render_inline_code


def build_url(request: Request, *path: str, **query: str) -> str:
    """Return a URL within the plugin, wherever Airflow is mounted."""
    url = "/".join([request.scope["root_path"], *(quote(part, safe="") for part in path)])
    return f"{url}?{urlencode(query)}" if query else url


def render_page(
    request: Request, template: str, status: int = 200, **variables: Any
) -> HTMLResponse:
    page = _environment.get_template(template).render(
        build_url=partial(build_url, request), **variables
    )
    return HTMLResponse(page, status)


def render_project_page(
    request: Request, template: str, queue: Queue, status: int = 200, **variables: Any
) -> HTMLResponse:
    """Render a page of one project, and store the project's name in PROJECT_COOKIE."""
    project, settings = queue.project.root.name, queue.project.settings
    context = {
        "project": project,
        "projects": list_project_names(),
        "queue": queue,
        "form_ids": count(),
        "guardrails": [
            name for name, metric in settings.metrics.items() if metric.role == "guardrail"
        ],
    }
    goal = (settings.goal, settings.metrics[settings.goal].direction)
    page = render_page(request, template, status, goal=goal, **context, **variables)
    page.set_cookie(PROJECT_COOKIE, quote(project), path=build_url(request) or "/", httponly=True)
    return page
