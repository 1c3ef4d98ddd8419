"""Runs in a temporary store, which leave nothing in the project's."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date

from offab.config.batch import Batch
from offab.config.project import Project, StoreSettings
from offab.pipeline.planning import plan_run, with_store
from offab.pipeline.run import Run
from offab.pipeline.steps import prepare_run
from offab.runtime.tempdirs import create_temporary_directory


@contextmanager
def prepare_scratch_run(
    project: Project, batch: str, day: date | None, candidates: Batch | None = None
) -> Iterator[Run]:
    """Yield a dry run whose log is checked and whose policies are staged. See `plan_run`."""
    with create_temporary_directory() as directory:
        yield prepare_run_in_directory(directory, project, batch, day, candidates)


def prepare_run_in_directory(
    directory: str, project: Project, batch: str, day: date | None, candidates: Batch | None = None
) -> Run:
    """As `prepare_scratch_run`. Runs in the same `directory` share its cache of the log."""
    store = StoreSettings(url=directory)
    if candidates:  # from the Python API, which has no project directory and so no queue
        project = with_store(project, store)
    run = plan_run(project, batch, day, dry_run=True, candidates=candidates, store=store)
    prepare_run(run)
    return run
