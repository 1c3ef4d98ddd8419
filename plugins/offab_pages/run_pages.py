"""A DAG run's Report tab: one report for each batch of each project in the run."""

import hashlib
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse
from markupsafe import Markup

from offab.config.location import ProjectDirectory, has_only_studies
from offab.config.projects import list_project_names, load_project
from offab.errors import InputError
from offab.storage import archive
from offab.storage.files import Directory, compute_digest, to_safe_name
from offab_pages import MAIN_DAG
from offab_pages.host import ProjectName
from offab_pages.rendering import TEMPLATES, render_page

router = APIRouter()

# "": the latest successful attempt, if any. A number: an earlier successful one.
Attempt = Annotated[str, Query(pattern=r"^(|failed|[0-9]{1,6})$")]

# A report has inline styles and a script. The sandbox gives it an origin of its own, with no
# access to Airflow's login, and it can load nothing.
REPORT_CSP = (
    "sandbox allow-scripts allow-downloads; default-src 'none'; style-src 'unsafe-inline'; "
    "script-src 'unsafe-inline'; img-src data:; form-action 'none'; base-uri 'none'; "
    "frame-ancestors 'self'"
)
_SCRIPT = Markup((TEMPLATES / "run.js").read_text(encoding="utf-8"))
_SCRIPT_HASH = b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
# The tab shares Airflow's origin and login, so it may run this one script and no other.
TAB_CSP = (
    f"default-src 'none'; style-src 'self'; img-src data:; script-src 'sha256-{_SCRIPT_HASH}'; "
    "connect-src 'self'; frame-src 'self'; form-action 'none'; base-uri 'none'; "
    "frame-ancestors 'self'"
)


@dataclass(frozen=True)
class BatchTab:
    """The state of one batch of one project in a DAG run."""

    project: str
    batch: str  # empty where the project's store can't be read
    state: Literal["done", "failed", "unfinished", "unreadable"]  # of the latest attempt
    error_message: str = ""
    started_at: str = ""  # changes the digest when a cleared run writes a new report
    has_result: bool = False  # whether any attempt succeeded
    earlier_report_count: int = 0

    @property
    def has_report(self) -> bool:
        return self.has_result or self.state == "failed"


@router.get("/reports")
def list_reports(request: Request) -> Response:
    """Link to each run's reports at full width, for which Airflow's run page is too narrow."""
    runs = request.app.state.host.list_recent_runs()
    return render_page(request, "reports.html", runs=runs, main_dag=MAIN_DAG)


@router.get("/run")
def show_run(
    request: Request,
    run_id: str,
    dag_id: str = MAIN_DAG,
    project: str = "",
    batch: str = "",
    attempt: Attempt = "",
) -> Response:
    is_active, tabs = _read_run_status(request, dag_id, run_id)
    requested = [tab for tab in tabs if (tab.project, tab.batch) == (project, batch)]
    reports_first = sorted(tabs, key=lambda tab: (not tab.has_report, not tab.batch))
    page = render_page(
        request,
        "run.html",
        run={"dag_id": dag_id, "run_id": run_id},
        tabs=tabs,
        selected=next(iter(requested + reports_first), None),
        attempt={"attempt": attempt} if attempt else {},
        is_active=is_active,
        state=_compute_state_digest(is_active, tabs),
        script=_SCRIPT,
    )
    page.headers["Content-Security-Policy"] = TAB_CSP
    return page


@router.get("/run-state")
def get_run_state(request: Request, run_id: str, dag_id: str = MAIN_DAG) -> str:
    """Return a digest that changes whenever the page would render differently."""
    return _compute_state_digest(*_read_run_status(request, dag_id, run_id))


def _compute_state_digest(is_active: bool, tabs: list[BatchTab]) -> str:
    all_have_ended = bool(tabs) and all(tab.state in ("done", "failed") for tab in tabs)
    return compute_digest(is_active and not all_have_ended, tabs)


@router.get("/report")
def get_report(
    project_name: ProjectName,
    run_id: str,
    batch: str,
    attempt: Attempt = "",
    download: bool = False,
) -> Response:
    directory = archive.get_run_directory(ProjectDirectory.load_served(project_name), run_id, batch)
    names = [archive.REPORT, archive.FAILURE_REPORT]
    if attempt:
        names = (
            names[::-1] if attempt == "failed" else [f"{archive.EARLIER_REPORTS}/{attempt}.html"]
        )
    if (name := next(filter(directory.exists, names), None)) is None:
        raise HTTPException(404, f"The run {run_id!r} has no report for the batch {batch!r}.")
    headers = {"Content-Security-Policy": REPORT_CSP}
    if download:
        headers["Content-Disposition"] = f'attachment; filename="report-{to_safe_name(batch)}.html"'
    return HTMLResponse(directory.read(name), headers=headers)


def _read_run_status(request: Request, dag_id: str, run_id: str) -> tuple[bool, list[BatchTab]]:
    # Read before the store, so that a run which ends in between isn't shown as having no report.
    host = request.app.state.host
    is_active = (dag_id + run_id).isprintable() and host.is_run_active(dag_id, run_id)
    tabs: list[BatchTab] = []
    for name in list_project_names():
        try:
            directories = archive.iter_run_directories(ProjectDirectory.load_served(name), run_id)
            tabs += [_read_tab(name, directory) for directory in directories]
        except (InputError, OSError) as error:  # still list the other projects
            tabs.append(BatchTab(name, "", "unreadable", str(error)))
    if not (tabs or is_active):
        tabs = _list_invalid_projects()
    return is_active, tabs


def _list_invalid_projects() -> list[BatchTab]:
    """An invalid offab.yaml may hide its store, so it can explain a run with no reports."""
    tabs = []
    for name in list_project_names():
        try:
            if not has_only_studies(ProjectDirectory.load_served(name).root):
                load_project(name)
        except InputError as error:
            tabs.append(BatchTab(name, "", "unreadable", str(error)))
    return tabs


def _read_tab(project: str, directory: Directory) -> BatchTab:
    """A study's directory has pages, but no result or failure record."""
    names = set(directory.list_names())
    batch, error_message, started_at = directory.url.rpartition("/")[2], "", ""
    try:
        if header := archive.read_record_header(directory):
            batch, started_at = header.batch, str(header.started_at)
    except InputError as error:
        error_message = str(error)
    has_result = archive.REPORT in names and (
        archive.RESULT in names or not names & {archive.FAILURE, archive.IN_PROGRESS}
    )
    state: Literal["done", "failed", "unfinished"] = "done" if has_result else "unfinished"
    if names & {archive.FAILURE, archive.FAILURE_REPORT}:
        state = "failed"
    with suppress(FileNotFoundError):
        batch, state = directory.read(archive.IN_PROGRESS).decode(), "unfinished"
    earlier_report_count = len((directory / archive.EARLIER_REPORTS).list_names())
    return BatchTab(
        project, batch, state, error_message, started_at, has_result, earlier_report_count
    )
