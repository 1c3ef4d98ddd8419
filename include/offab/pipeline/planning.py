"""Creates a run: freezes its plan, leases its cache entry and makes its work directory."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import UTC, date, datetime
from uuid import uuid4
from zoneinfo import ZoneInfo

from pydantic_core import to_json

from offab.config.batch import Batch, load_batch
from offab.config.project import Project, StoreSettings
from offab.errors import InputError
from offab.experiments.arms import OnlineTestSpec
from offab.log.partitions import LogPartition, list_log_partitions
from offab.pipeline import artifacts
from offab.pipeline.failures import store_failure
from offab.pipeline.input_files import InputKind, fingerprint_inputs, list_run_inputs
from offab.pipeline.log_spec import (
    LogColumns,
    build_log_spec,
    collect_shared_columns,
    compute_log_spec_digest,
)
from offab.pipeline.online_assignments import fingerprint_assignments
from offab.pipeline.online_claims import load_online_tests, load_screening_specs
from offab.pipeline.plan import RunHeader, RunPlan
from offab.pipeline.run import Run
from offab.results import CalibrationTest
from offab.runtime.tempdirs import remove_abandoned_directories
from offab.sources.inventory import require_input
from offab.sources.snapshots import get_pinned_snapshots, pin_snapshots
from offab.storage.cache import LogCache, get_retention_period
from offab.storage.files import Directory, compute_digest, to_safe_name
from offab.storage.gitignore import write_gitignore
from offab.storage.score_store import ScoreStore
from offab.version import __version__

# A task already uses every core of its worker, so more tasks help only on large input.
_BYTES_PER_TASK = 2**32
_MAX_TASK_COUNT = 64


def plan_run(
    project: Project,
    batch: str,
    day: date | None = None,
    *,
    dry_run: bool = False,
    run_id: str | None = None,
    candidates: Batch | None = None,
    store: StoreSettings | None = None,
) -> Run:
    """Return a new run, or the existing one that has this `run_id` and an equal plan.

    An InputError is stored as the run's failure before it is raised.

    Args:
        batch: The batch's name.
        day: The window's last day. Default: yesterday in the log's time zone.
        dry_run: Leave the queue unchanged.
        candidates: Replaces the content of the batch's file.
        store: Replaces the project's store for the run's files, but not for the queue.
    """
    header = make_header(project, batch, day, dry_run=dry_run, run_id=run_id)
    candidates = candidates or load_batch(project, batch)
    queue_project, project = project, with_store(project, store)
    try:
        write_gitignore(project.store_url)
        _remove_expired_files(project)
        if not dry_run:
            from offab.queue import check_queue

            check_queue(project)  # fail before the work, and not in the last step
        shared_columns = LogColumns() if store else collect_shared_columns(project, candidates)
        project_with_arms, online_tests = load_online_tests(queue_project, header.date)
        plan = build_plan(
            with_store(project_with_arms, store), header, candidates, online_tests, shared_columns
        )
        screenings = load_screening_specs(queue_project, batch, header.date)
        plan = plan.model_copy(update={"screening_tests": screenings})
        if not store:
            production = project.settings.production
            digest = compute_digest(
                production.model_dump_json(exclude={"tags"}, exclude_defaults=True)
            )
            tests = _load_calibration_tests(project, digest, dry_run)
            plan = plan.model_copy(update={"calibration_tests": tests, "production_digest": digest})
    except InputError as error:
        store_failure(project, header, error)
        raise
    plan_digest = compute_digest(plan.model_dump_json(exclude={"header": {"started_at"}}))
    name = _get_directory_prefix(header.run_id, batch) + plan_digest
    directory = _get_work_root(project.store_url) / name
    if not artifacts.PLAN.exists(directory):
        artifacts.START_TIME.write(directory, header.started_at)
        artifacts.PLAN.write(directory, plan)
    return Run.open(directory.url)


def _load_calibration_tests(
    project: Project, production_digest: str, is_dry_run: bool
) -> list[CalibrationTest]:
    """A dry run goes on without a queue that it can't read, and gets the notice `queue_unread`."""
    from offab.queue import QueueUnavailable
    from offab.queue.calibration import list_calibration_tests

    with suppress(InputError, QueueUnavailable) if is_dry_run else nullcontext():
        return list_calibration_tests(project, production_digest)
    return []


def with_store(project: Project, store: StoreSettings | None) -> Project:
    """Return a copy of `project` that uses `store`, unless that is None."""
    settings = project.settings.model_copy(update={"store": store or project.settings.store})
    return replace(project, settings=settings)


def make_header(
    project: Project, batch: str, day: date | None, *, dry_run: bool, run_id: str | None
) -> RunHeader:
    """Return the header of a run that starts now. The arguments are those of `plan_run`."""
    now, day = datetime.now(UTC), day or project.get_yesterday()
    window_days = build_log_spec(project, day).days
    return RunHeader(
        run_id=run_id or f"cli-{now:%Y%m%d-%H%M%S}-{uuid4().hex[:6]}",
        project=project.root.name,
        batch=batch,
        date=day,
        first_day=window_days[0] if window_days else None,
        started_at=now,
        dry_run=dry_run,
    )


@pin_snapshots()
def build_plan(
    project: Project,
    header: RunHeader,
    batch: Batch,
    online_tests: list[OnlineTestSpec],
    shared_columns: LogColumns,
) -> RunPlan:
    """Return the plan of the run in `header`, and lease its cache entry."""
    log_spec = build_log_spec(project, header.date, batch, shared_columns)
    partitions = list_log_partitions(log_spec)
    inputs = list_run_inputs(project, batch)
    for run_input in inputs:
        if run_input.kind == InputKind.ITEM_TABLE:  # first read after most of the work is done
            run_input.require_exists(project.root)
    log_fingerprint = compute_digest([partition.fingerprint for partition in partitions])
    # A query has no fingerprint, so only the batches of one run id share its rows.
    log_content = header.run_id if project.settings.log.databases else to_json(partitions)
    assignments = fingerprint_assignments(project, header.date, online_tests, header.run_id)
    conversion_key = compute_digest(
        compute_log_spec_digest(project, date.min, batch, shared_columns),  # in any window
        [test.routing_key for test in online_tests],
        assignments and (assignments, header.date),  # the window selects those that are read
    )
    cache_key = compute_digest(
        conversion_key,
        header.date,
        log_content,
        # The cached checks report these days, and a _SUCCESS marker is in no partition.
        log_spec.create_source(log_spec.settings).find_incomplete_days(log_spec.days or []),
    )
    writer = compute_digest(header.identity, to_json(partitions))
    return RunPlan(
        header=header,
        root=project.root,
        settings=project.settings,
        batch=batch,
        partitions=partitions,
        partition_keys=[_compute_partition_key(part, conversion_key) for part in partitions],
        inputs=fingerprint_inputs(inputs, project.root, log_fingerprint),
        online_tests=online_tests,
        shared_columns=shared_columns,
        cache_entry=LogCache(project).acquire_lease(cache_key, writer, header.identity),
        snapshots=get_pinned_snapshots(),  # last, when every table has been opened
    )


def _compute_partition_key(partition: LogPartition, conversion_key: str) -> str | None:
    if not partition.source_fingerprint:
        return None
    fields = {"name", "source_fingerprint", "days", "time_range"}
    return compute_digest(conversion_key, partition.model_dump_json(include=fields))


def list_planned_runs(store_url: str, run_id: str, batch: str) -> list[Run]:
    """Return the runs of this id and batch that still have a work directory."""
    work_root, prefix = _get_work_root(store_url), _get_directory_prefix(run_id, batch)
    directories = (work_root / name for name in work_root.list_names() if name.startswith(prefix))
    return [
        Run.open(directory.url) for directory in directories if artifacts.PLAN.exists(directory)
    ]


def _get_work_root(store_url: str) -> Directory:
    return Directory(store_url) / "work"


def _get_directory_prefix(run_id: str, batch: str) -> str:
    """It depends on offab's version, since another version's artifacts may not be readable."""
    return f"{to_safe_name(run_id)}.{compute_digest(run_id, batch, __version__)[:8]}."


def _remove_expired_files(project: Project) -> None:
    """Remove what interrupted runs left, once its retention period has ended."""
    remove_abandoned_directories()
    LogCache(project).evict_expired()
    ScoreStore(project).evict_expired()
    work_root = _get_work_root(project.store_url)
    for name in work_root.list_names():
        try:
            started_at = artifacts.START_TIME.read(work_root / name)
        except FileNotFoundError, NotADirectoryError:
            continue  # another run is creating or removing it
        if datetime.now(UTC) - started_at > get_retention_period(project):
            (work_root / name).remove()


def measure_log_bytes(project: Project, day: date) -> int:
    """Return the size of the log in the window that ends on `day`; for a query, an estimate."""
    return sum(partition.size for partition in list_log_partitions(build_log_spec(project, day)))


def choose_task_count(project: Project, batch: Batch, log_bytes: int) -> int:
    """Return the number of Airflow tasks that share each step of `batch`."""
    input_bytes = log_bytes
    for run_input in list_run_inputs(project, batch):
        if run_input.kind != InputKind.LOG:
            with suppress(InputError):  # the step that reads the input reports it
                input_bytes += run_input.measure_bytes(project.root)
    return project.settings.tasks or min(input_bytes // _BYTES_PER_TASK + 1, _MAX_TASK_COUNT)


def find_last_logged_day(project: Project) -> date:
    """Return the latest day that has rows, but no later than yesterday."""
    yesterday, log = project.get_yesterday(), project.settings.log
    if not (log.window_days and log.location):
        return yesterday
    require_input(log.location, project.root)
    source_days = build_log_spec(project, yesterday).create_source(log).list_days()
    days = list(filter(None, source_days))
    if None in source_days:
        import pyarrow.compute as pc

        from offab.log.reader import read_timestamps

        chunks = read_timestamps(build_log_spec(project, yesterday), None)
        max_timestamps = filter(None, (pc.max(chunk).as_py() for chunk in chunks))
        days = [timestamp.astimezone(ZoneInfo(log.timezone)).date() for timestamp in max_timestamps]
    return min(max(days, default=yesterday), yesterday)
