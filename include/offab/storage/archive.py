"""The runs that a project has stored: runs/RUN/BATCH/{result.json or failure.json, report.html}."""

import datetime as dt
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pydantic_core import from_json

from offab.config.location import ProjectLocation
from offab.config.project import Project
from offab.errors import InputError
from offab.results import Record, RunFailure, RunResult
from offab.storage.files import Directory, to_safe_name

logger = logging.getLogger(__name__)

RESULT, FAILURE, REPORT = "result.json", "failure.json", "report.html"
# The page of a failed attempt, where REPORT belongs to a successful one or to a study.
FAILURE_REPORT = "failure.html"
EARLIER_REPORTS = "earlier"  # a directory of the reports that later attempts replaced
IN_PROGRESS = "under-way"  # exists while a DAG run evaluates the batch, and holds its name
_HEADER_BYTES = 4096  # a record begins with its batch and its dates


class RecordHeader(Record):
    """The first fields of a stored result or failure."""

    batch: str
    date: dt.date
    started_at: dt.datetime


def get_run_directory(project: ProjectLocation, run_id: str, batch: str) -> Directory:
    return get_run_directory_in_store(project.store_url, run_id, batch)


def get_run_directory_in_store(store_url: str, run_id: str, batch: str) -> Directory:
    return Directory(store_url) / "runs" / to_safe_name(run_id) / to_safe_name(batch)


def mark_in_progress(directory: Directory, batch: str) -> None:
    """Remove an earlier attempt's failure. Its result stays until it is replaced."""
    directory.write(IN_PROGRESS, batch)
    remove_failure(directory)


def remove_failure(directory: Directory) -> None:
    """Remove a failed attempt's record and page."""
    if directory.exists(FAILURE) and not directory.exists(RESULT):
        (directory / REPORT).remove()
    (directory / FAILURE_REPORT).remove()
    (directory / FAILURE).remove()


def choose_failure_report_name(directory: Directory) -> str:
    """Return the file name for a failure's page, which never replaces a result's report."""
    return FAILURE_REPORT if directory.exists(RESULT) else REPORT


def replace_report(directory: Directory, report: str) -> None:
    """Write the report, and keep a different earlier one: queue entries may rest on it."""
    if directory.exists(REPORT) and (earlier := directory.read(REPORT)) != report.encode():
        number = len((directory / EARLIER_REPORTS).list_names()) + 1
        directory.write(f"{EARLIER_REPORTS}/{number}.html", earlier)
    directory.write(REPORT, report)


def write_outcome(directory: Directory, record: RunResult | RunFailure, report: str) -> None:
    """Store a result or a failure with its HTML report, and end the in-progress state."""
    if isinstance(record, RunFailure):
        directory.write(choose_failure_report_name(directory), report)
        directory.write(FAILURE, record.model_dump_json(indent=1))
    else:
        remove_failure(directory)
        replace_report(directory, report)
        directory.write(RESULT, record.model_dump_json())
    (directory / IN_PROGRESS).remove()


def read_outcome(directory: Directory) -> RunResult | RunFailure | None:
    """Return the result, or else the failure, or None. Raise InputError if it is damaged."""
    if directory.exists(RESULT):
        with _translate_parse_errors(directory, RESULT):
            return RunResult.model_validate_json(directory.read(RESULT))
    return read_failure(directory)


def read_failure(directory: Directory) -> RunFailure | None:
    if not directory.exists(FAILURE):
        return None
    with _translate_parse_errors(directory, FAILURE):
        return RunFailure.model_validate_json(directory.read(FAILURE))


def list_outcomes(project: Project, run_id: str | None = None) -> list[RunResult | RunFailure]:
    """Return the readable outcome of each batch of `run_id`, or of all runs, oldest first."""
    directories = iter_run_directories(project, run_id)
    outcomes = (_read_unless_damaged(read_outcome, directory) for directory in directories)
    return sorted(filter(None, outcomes), key=_get_sort_key)


def iter_outcomes_newest_first(
    project: Project, batch: str | None = None, run_id: str | None = None
) -> Iterator[RunResult | RunFailure]:
    """As `list_outcomes`, in reverse, and reading each outcome only when it is reached."""
    for header, directory in _list_headers_newest_first(project, run_id):
        if batch in (None, header.batch) and (
            outcome := _read_unless_damaged(read_outcome, directory)
        ):
            yield outcome


def list_outcomes_since_candidate(
    project: Project, candidate: str, batch: str | None = None, run_id: str | None = None
) -> list[RunResult | RunFailure]:
    """Return each batch's latest outcome, and those since `candidate`'s last verdict, oldest first.

    With `batch`, only that batch is searched for the candidate.
    """
    outcomes: list[RunResult | RunFailure] = []
    seen_batches: set[str] = set()
    has_verdict = False
    for header, directory in _list_headers_newest_first(project, run_id):
        is_searched = batch in (None, header.batch)
        is_needed = header.batch not in seen_batches or (is_searched and not has_verdict)
        if is_needed and (outcome := _read_unless_damaged(read_outcome, directory)):
            outcomes.append(outcome)
            seen_batches.add(header.batch)
            if is_searched and isinstance(outcome, RunResult):
                has_verdict |= any(
                    decision.candidate == candidate for decision in outcome.decisions
                )
    return outcomes[::-1]


def list_batch_names(project: Project) -> set[str]:
    """Return the batches that have a stored outcome."""
    return {header.batch for header, _ in _list_headers_newest_first(project, None)}


def iter_run_directories(project: ProjectLocation, run_id: str | None) -> Iterator[Directory]:
    """Yield the directory of each batch of `run_id`, or of all runs."""
    runs = Directory(project.store_url) / "runs"
    run_names = runs.list_names() if run_id is None else [to_safe_name(run_id)]
    return (runs / run / batch for run in run_names for batch in (runs / run).list_names())


def _list_headers_newest_first(
    project: Project, run_id: str | None
) -> list[tuple[RecordHeader, Directory]]:
    headers = [
        (header, directory)
        for directory in iter_run_directories(project, run_id)
        if (header := _read_unless_damaged(read_record_header, directory))
    ]
    return sorted(headers, key=lambda pair: _get_sort_key(pair[0]))[::-1]


def read_record_header(directory: Directory) -> RecordHeader | None:
    """As `read_outcome`, but parse only the start of the file."""
    for name in filter(directory.exists, (RESULT, FAILURE)):
        with directory.open(name) as file:
            text = file.read(_HEADER_BYTES).decode(errors="ignore")
        with _translate_parse_errors(directory, name):
            return RecordHeader.model_validate(from_json(text, allow_partial=True))
    return None


@contextmanager
def _translate_parse_errors(directory: Directory, name: str) -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise InputError(
            f"{directory.get_path(name)} is damaged, or was written by a later version of offab. "
            "Restore the file from a backup, or remove its directory."
        ) from None


def _read_unless_damaged[T](read: Callable[[Directory], T], directory: Directory) -> T | None:
    try:
        return read(directory)
    except InputError as error:
        logger.warning("One stored run is left out: %s", error)
        return None


def _get_sort_key(record: RecordHeader | RunResult | RunFailure) -> tuple[dt.date, dt.datetime]:
    return record.date, record.started_at
