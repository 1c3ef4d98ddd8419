"""Stores a failure record and its report when invalid input stops a run."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate

from offab.config.location import ProjectLocation
from offab.errors import InputError, remove_examples
from offab.pipeline.plan import RunHeader
from offab.pipeline.run import Run
from offab.results import QualityCheck, RunFailure
from offab.storage import archive
from offab.storage.gitignore import write_gitignore


class QualityError(InputError):
    """The log failed a quality check. `checks` has the result of every check, for the report."""

    def __init__(self, message: str, checks: list[QualityCheck]) -> None:
        super().__init__(message)
        self.checks = checks


def store_failure(project: ProjectLocation, header: RunHeader, error: InputError) -> None:
    """Write `error` to the archive as the run's outcome."""
    from offab.report.html import render_report

    directory = archive.get_run_directory(project, header.run_id, header.batch)
    failure = RunFailure(
        **dict(header),
        message=remove_examples(str(error)),
        quality=error.checks if isinstance(error, QualityError) else [],
        report=directory.get_path(archive.choose_failure_report_name(directory)),
    )
    with suppress(InputError):  # a read-only store must not mask the original error
        write_gitignore(project.store_url)
        archive.write_outcome(directory, failure, render_report(failure))


def report_input_errors[**P, T](
    function: Callable[Concatenate[Run, P], T],
) -> Callable[Concatenate[Run, P], T]:
    """Decorate a step so that an InputError is stored as the run's failure, and raised again."""

    @wraps(function)
    def call_step(run: Run, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            return function(run, *args, **kwargs)
        except InputError as error:
            store_failure(run.project, run.plan.header, error)
            raise

    return call_step
