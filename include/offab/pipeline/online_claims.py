"""Loading a run's online tests from the queue, and writing their progress back to it."""

import datetime as dt
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from offab.config.base import validate_settings
from offab.config.metrics import Metric
from offab.config.policies import MultiPolicyProduction, Policy
from offab.config.project import Project
from offab.errors import InputError
from offab.experiments.arms import (
    ASSIGNED_ARM_COLUMN,
    OnlineTestSpec,
    add_test_arms,
    choose_policy_name,
    get_arm_column,
    get_baseline_arm,
    get_declared_arms,
    require_reusable_rows,
    resolve_tested_policy,
    select_days_to_read,
)
from offab.experiments.screening.spec import ScreeningSpec
from offab.pipeline.input_files import InputKind, RunInput, list_policy_files
from offab.pipeline.online_assignments import read_assignments
from offab.results import RunResult
from offab.results.screening import ScreeningArm, ScreeningTest
from offab.sources.patterns import has_date_placeholder
from offab.sources.time_range import DAY
from offab.storage import archive

if TYPE_CHECKING:
    from offab.queue import Entry, Evidence

type Window = tuple[dt.date, dt.date]  # the first and last day of the offline evaluation


def load_online_tests(project: Project, day: dt.date) -> tuple[Project, list[OnlineTestSpec]]:
    """Return the project with the tests' arms added to production, and the tests up to `day`.

    Each arm of a screening test is a test too, whose rows are excluded. Its own analysis then has
    evidence that the offline evaluation lacks, and no fault in serving an arm can stop a run.
    """
    settings = project.settings
    production, online = settings.production, settings.online
    if not (arm_column := get_arm_column(production, online)):
        return project, []
    window = _get_window(project, day)
    entries = _list_claimed_entries(project, _get_min_last_day(project, day), day)
    claims = [(entry, _make_test_spec(entry, entries)) for entry in entries]
    claims = [(entry, test) for entry, test in claims if test.first_day <= day]
    has_rows_in_window = _make_row_finder(project, [test for _, test in claims], window)
    tests: list[OnlineTestSpec] = []
    policies: dict[str, Policy] = {}
    for entry, test in claims:
        changes: dict[str, object] = {"baseline_arm": get_baseline_arm(production, online)}
        if entry.state == "running":
            changes["days_to_read"] = select_days_to_read(test, entry.progress, online, window)
        if test.arm in get_declared_arms(production, online):
            changes["is_declared"] = True
        # An arm with no rows is not added, since that would change how production is evaluated.
        elif has_rows_in_window(test, entry):
            try:
                evidence = entry.offline
                require_reusable_rows(evidence.declaration, production, online)
                policy = _resolve_policy(project, evidence.declaration, test, evidence)
            except InputError as error:
                changes["exclusion_reason"] = str(error)
            else:
                changes["policy_name"] = name = choose_policy_name(test, production, policies)
                policies[name] = policy
        tests.append(test.model_copy(update=changes))
    if policies:
        production = add_test_arms(
            production, arm_column, policies, _select_baseline(project, window)
        )
        project = replace(project, settings=settings.model_copy(update={"production": production}))
    tests += [
        OnlineTestSpec(
            candidate=arm.candidate,
            version=arm.version,
            arm=arm.arm,
            first_day=screening.first_day,
            ended_on=screening.last_day,
        )
        for screening in _list_screening_tests(project, day)
        for arm in screening.arms
    ]
    return project, tests


def load_screening_specs(project: Project, batch: str, day: dt.date) -> list[ScreeningSpec]:
    """Return the screening tests of `batch` whose results may apply on `day`, oldest first."""
    if not get_arm_column(project.settings.production, project.settings.online):
        return []
    tests = _list_screening_tests(project, day)
    return [
        # A final analysis needs no policy, whose version may take a model's loading to compute.
        ScreeningSpec(test=test, policies={}, errors={})
        if test.progress and test.progress.status == "complete" and test.progress.date <= day
        else build_screening_spec(project, test)
        for test in tests
        if test.batch == batch
    ]


def build_screening_spec(project: Project, test: ScreeningTest) -> ScreeningSpec:
    """Return `test` with the policy of each arm whose files are those of its version."""
    policies, errors = {}, {}
    for arm in test.arms:
        try:
            policies[arm.arm] = _resolve_policy(project, arm.declaration, arm, test)
        except InputError as error:
            errors[arm.arm] = str(error)
    return ScreeningSpec(test=test, policies=policies, errors=errors)


def _list_screening_tests(project: Project, day: dt.date) -> list[ScreeningTest]:
    from offab.queue import Queue
    from offab.queue.screening import list_screening_tests

    return [
        test
        for test in list_screening_tests(Queue.open(project))
        if test.first_day <= day and (test.last_day or day) >= _get_min_last_day(project, day)
    ]


def _get_window(project: Project, day: dt.date) -> Window:
    window_days = project.settings.log.window_days
    return (day - (window_days - 1) * DAY if window_days else dt.date.min), day


def _get_min_last_day(project: Project, day: dt.date) -> dt.date:
    """A platform may keep serving an arm for up to `max_days` after its test has ended."""
    if not project.settings.log.window_days:
        return dt.date.min
    return _get_window(project, day)[0] - project.settings.online.max_days * DAY


def record_online_tests(project: Project, tests: list[OnlineTestSpec], result: RunResult) -> None:
    """Store the progress in `result` in the queue. Idempotent.

    A test that has ended, or was claimed again, since `tests` were loaded is skipped.
    """
    if result.dry_run:
        return
    from offab.queue import Queue, record_progress
    from offab.queue.screening import record_screening_progress

    if result.screening:
        record_screening_progress(Queue.open(project), result.screening, result.run_id)
    if not (result.online and result.online.tests):
        return
    running = Queue.open(project).entries(["running"])
    claims = {(entry.candidate, entry.version, entry.first_day) for entry in running}
    unchanged_keys = {
        (test.candidate, test.version)
        for test in tests
        if (test.candidate, test.version, test.first_day) in claims
    }
    updates = [
        progress
        for progress in result.online.tests
        if (progress.candidate, progress.version) in unchanged_keys
    ]
    record_progress(project, updates, run_id=result.run_id, batch=result.batch)


def _list_claimed_entries(project: Project, min_last_day: dt.date, day: dt.date) -> list[Entry]:
    """Return the entries whose tests ran until `min_last_day` or later, in the order they began."""
    from offab.queue import STATES, Queue

    entries = [
        entry
        for entry in Queue.open(project).entries(STATES)
        if entry.arm and entry.first_day and (entry.last_day or day) >= min_last_day
    ]
    entries.sort(key=lambda entry: (entry.first_day, entry.state == "running", entry.changed_at))
    return entries


def _make_test_spec(entry: Entry, entries: list[Entry]) -> OnlineTestSpec:
    assert entry.arm and entry.first_day
    same_arm = [other for other in entries if other.arm == entry.arm]
    index = same_arm.index(entry)
    evidence = entry.offline
    # An entry from format 0001 has no `metrics`, so it is analyzed on this default goal.
    default_goal = {evidence.goal: Metric(role="goal", direction=evidence.direction)}
    return OnlineTestSpec(
        candidate=entry.candidate,
        version=entry.version,
        arm=entry.arm,
        first_day=entry.first_day,
        ended_on=entry.last_day,
        reuses_arm=index > 0,
        arm_reused_on=next((later.first_day for later in same_arm[index + 1 :]), None),
        plan=evidence.plan,
        metrics=default_goal | validate_settings(dict[str, Metric], evidence.metrics, "The queue"),
    )


def _make_row_finder(
    project: Project, tests: list[OnlineTestSpec], window: Window
) -> Callable[[OnlineTestSpec, Entry], bool]:
    """Return a function that tells whether a test's arm served any row of the window."""
    production, online = project.settings.production, project.settings.online
    get_assignments = cache(lambda: read_assignments(project, window[1], tests))

    def has_rows_in_window(test: OnlineTestSpec, entry: Entry) -> bool:
        first_day, last_day = max(window[0], test.first_day), test.get_last_day(window[1])
        first_logged_day = entry.progress.first_day if entry.progress else None
        if first_logged_day and first_day <= first_logged_day <= last_day:
            return True
        if online.assignments:
            return get_assignments().is_test_served(test, first_day, last_day)
        from offab.pipeline.online_rows import iter_value_counts

        arm_column = get_arm_column(production, online)
        assert arm_column
        chunks = iter_value_counts(project, arm_column, first_day, last_day)
        return any(test.arm in row_counts for row_counts in chunks)

    return has_rows_in_window


def _resolve_policy(
    project: Project,
    declaration: Mapping[str, Any] | None,
    tested: OnlineTestSpec | ScreeningArm,
    source: Evidence | ScreeningTest,
) -> Policy:
    """`source` names the run that evaluated the candidate before its test."""
    from offab.pipeline.stage_policies import compute_policy_version

    policy = resolve_tested_policy(
        declaration, tested.version, lambda policy: compute_policy_version(policy, project.root)
    )
    if policy.version:
        _require_evaluated_files(project, policy, tested.candidate, source)
    return policy


def _require_evaluated_files(
    project: Project, policy: Policy, candidate: str, source: Evidence | ScreeningTest
) -> None:
    """Raise InputError unless the files are those of the last evaluation before the claim.

    A declared version stays the same when a table is refreshed, but the new table didn't serve the
    earlier rows. With `{date}` files, each row gets the table of its own day.
    """
    paths = list_policy_files(policy, project.root)
    if all(map(has_date_placeholder, paths)):
        return
    outcome = archive.read_outcome(archive.get_run_directory(project, source.run_id, source.batch))
    fingerprints = outcome.provenance.fingerprints if isinstance(outcome, RunResult) else {}
    current = RunInput(name=candidate, kind=InputKind.POLICY, paths=paths)
    if fingerprints.get(candidate) != current.compute_fingerprint(project.root):
        raise InputError(
            f"the files of version {policy.version} may have changed since the run "
            f"{source.run_id} evaluated them; give a table that is refreshed a {{date}} path"
        )


def _select_baseline(project: Project, window: Window) -> str | None:
    """Name the baseline explicitly: by default it could be a test's arm, if that has most rows."""
    production = project.settings.production
    if not isinstance(production, MultiPolicyProduction):
        return None
    if production.baseline or len(production.policies) == 1:
        return production.baseline or next(iter(production.policies))
    if project.settings.online.assignments and production.column == ASSIGNED_ARM_COLUMN:
        raise InputError(
            "offab.yaml: with online.assignments, set production.baseline to the policy that "
            "serves the users who have no assignment."
        )
    from offab.pipeline.online_rows import iter_value_counts

    row_counts = sum(iter_value_counts(project, production.column, *window), Counter[str]())
    return max(production.policies, key=row_counts.__getitem__)
