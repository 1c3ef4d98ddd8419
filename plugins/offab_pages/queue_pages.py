"""The queue page and its forms, and the pages of the candidates."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import FileResponse, RedirectResponse

from offab.config.batch import find_batch_files
from offab.errors import InputError
from offab.queue import STATES, UnknownEntry, VerdictRecord, WrongState
from offab.queue.errors import ConfirmationRequired
from offab.queue.records import get_entry_key
from offab.queue.screening import list_screening_events, list_screening_tests
from offab_pages import charts
from offab_pages.actions import Action, apply_action
from offab_pages.host import CurrentUser, EditorName, ServedProject, ServedQueue
from offab_pages.rendering import TEMPLATES, build_url, render_project_page

router = APIRouter()

MAX_ROWS = 30  # of finished entries, of withdrawn entries, and of the audit log
MAX_VERDICTS = 90  # of one candidate


@router.get("/style.css")
def get_stylesheet() -> Response:
    return FileResponse(TEMPLATES / "style.css")


@router.get("/queue")
def show_queue(
    request: Request, queue: ServedQueue, user: CurrentUser, changed: str = ""
) -> Response:
    """`changed` names the candidate of the action that redirected here."""
    entries = queue.entries(STATES)
    groups = {state: [entry for entry in entries if entry.state == state] for state in STATES}
    counts = {state: len(group) for state, group in groups.items()}
    for state in ("finished", "withdrawn"):
        del groups[state][MAX_ROWS:]
    plotted = [entry for state in STATES if state != "withdrawn" for entry in groups[state]]
    changed_entries = [entry for entry in entries if entry.candidate == changed]
    return render_project_page(
        request,
        "queue.html",
        queue,
        groups=groups,
        counts=counts,
        evictions=queue.select_evictions(groups["queued"]),
        axis=charts.build_axis([entry.offline for entry in plotted], plotted),
        events=queue.events(limit=MAX_ROWS),
        changed=max(changed_entries, key=lambda entry: entry.changed_at, default=None),
        can_edit=user.can_edit,
        screening_test=next(reversed(list_screening_tests(queue)), None),
        screening_events=list_screening_events(queue, MAX_ROWS),
        batches=list(find_batch_files(queue.project)),
    )


async def read_nonempty_fields(request: Request) -> dict[str, Any]:
    form = await request.form()
    fields: dict[str, Any] = {name: value for name, value in form.items() if value != ""}
    if "broken_guardrails" in fields:  # a checkbox for each
        fields["broken_guardrails"] = form.getlist("broken_guardrails")
    return fields


@router.post("/queue/{action}")
def submit_form(
    request: Request,
    actor: EditorName,
    queue: ServedQueue,
    action: Action,
    fields: Annotated[dict[str, Any], Depends(read_nonempty_fields)],
) -> Response:
    try:
        entry = apply_action(request.app.state.host, queue, action, fields, actor)
    except InputError as error:
        confirmation = error if isinstance(error, ConfirmationRequired) else None
        if action != "record" or (
            isinstance(error, WrongState | UnknownEntry) and not confirmation
        ):
            raise
        return render_project_page(
            request,
            "record.html",
            queue,
            422,
            submitted=fields,
            message=confirmation.cause if confirmation else str(error),
            required_flag=confirmation.parameter if confirmation else None,
        )
    changed = entry.candidate if entry else ""
    url = build_url(request, "queue", project=queue.project.root.name, changed=changed)
    return RedirectResponse(url, 303)


@router.get("/queue/{action}")
def redirect_to_queue(request: Request, served: ServedProject, action: Action) -> Response:
    """Handle a GET of a form's URL, which a browser sends after a new login."""
    return RedirectResponse(build_url(request, "queue", project=served.root.name), 303)


@router.get("/candidates")
def show_candidates(request: Request, queue: ServedQueue, search: str = "") -> Response:
    records = [
        record
        for record in queue.list_latest_verdicts()
        if search.casefold() in record.candidate.casefold()
    ]
    records.sort(key=_get_verdict_sort_key)
    return render_project_page(
        request,
        "candidates.html",
        queue,
        verdict_records=records,
        entries={get_entry_key(entry): entry for entry in queue.entries(STATES)},
        axis=charts.build_axis([record.evidence for record in records]),
        search=search,
    )


@router.get("/candidate")
def show_candidate(request: Request, queue: ServedQueue, user: CurrentUser, name: str) -> Response:
    history = queue.history(name)[-MAX_VERDICTS:]
    entries = queue.entries(STATES, candidate=name)
    if not (history or entries):
        raise UnknownEntry(f"No run has evaluated a candidate '{name}'. Dry runs aren't listed.")
    versions = [entry.version for entry in entries] + [record.version for record in history[::-1]]
    return render_project_page(
        request,
        "candidate.html",
        queue,
        name=name,
        evictions=queue.select_evictions(queue.entries(["queued"])),
        history=history,
        entries=entries[:MAX_ROWS],
        versions=dict.fromkeys(versions),
        events=queue.events(candidate=name, limit=MAX_ROWS),
        can_edit=user.can_edit,
    )


def _get_verdict_sort_key(record: VerdictRecord) -> tuple[str, bool, float]:
    evidence = record.evidence
    return evidence.batch, evidence.verdict == "unreliable", -evidence.ranking_score
