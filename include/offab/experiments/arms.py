"""Online tests as a run sees them, and their arms as additional logging policies."""

import datetime as dt
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import TypeAdapter

from offab.config.base import validate_settings
from offab.config.evaluation import PRODUCTION
from offab.config.metrics import Metric
from offab.config.online import OnlineSettings
from offab.config.policies import MultiPolicyProduction, Policy, ProductionSettings, UnknownPolicy
from offab.errors import InputError
from offab.results.base import Reason, Record
from offab.results.online import OnlineProgress, OnlineTest

# The name of a single production policy, once the tests' policies are added beside it.
PRODUCTION_ARM = "(declared)"
ASSIGNED_ARM_COLUMN = "arm"  # the column that `online.assignments` adds to the log
_MAX_EXCLUDED_DAYS = 7  # that a test of the maximum duration can make up for
_MAX_ARRIVAL_DELAY = dt.timedelta(days=7)  # of a day's rows or responses


class OnlineTestSpec(Record):
    """A claimed test that is running, or whose rows may still be in the run's window."""

    candidate: str
    version: str
    arm: str
    first_day: dt.date  # as claimed; the arm's first row may be later
    ended_on: dt.date | None = None  # None while it is running
    reuses_arm: bool = False  # an earlier test had the same arm
    arm_reused_on: dt.date | None = None  # the first day of a later test with the same arm
    plan: OnlineTest | None = None
    metrics: dict[str, Metric] = {}  # as claimed: the goal, then the guardrails
    days_to_read: tuple[dt.date, dt.date] | None = None  # inclusive; None once the test has ended
    baseline_arm: str | None = None  # see `get_baseline_arm`
    is_declared: bool = False  # offab.yaml lists the arm in `production.policies`
    # The logging policy that the rows of an undeclared arm are routed to. None excludes them.
    policy_name: str | None = None
    exclusion_reason: str | None = None  # also None if the window has none of the arm's rows

    def get_last_day(self, day: dt.date) -> dt.date:
        """Return the last day, up to `day`, on which `arm` identifies this test."""
        return min(day, self.arm_reused_on - dt.timedelta(1)) if self.arm_reused_on else day

    def get_max_days(self, settings: OnlineSettings) -> int:
        """Return the maximum duration, which is never less than the planned one."""
        return max(settings.durations[-1], (self.plan and self.plan.days) or 0)

    def get_max_span_days(self, settings: OnlineSettings) -> int:
        """Return the maximum number of calendar days, including those that don't count."""
        return self.get_max_days(settings) + _MAX_EXCLUDED_DAYS

    @property
    def routing_key(self) -> tuple[object, ...]:
        """Every field that decides a row's policy, for the cache key of the extracted log."""
        days = self.first_day, self.ended_on, self.reuses_arm, self.arm_reused_on
        return self.arm, *days, self.is_declared, self.policy_name

    @property
    def notice(self) -> Reason | None:
        """The result's notice that the test's rows are excluded, if they are."""
        if not self.exclusion_reason:
            return None
        return Reason(
            code="test_rows_left_out",
            message=f"The rows of the online test of {self.candidate} are excluded from the "
            f"offline evaluation, because {self.exclusion_reason}.",
        )


def select_days_to_read(
    test: OnlineTestSpec,
    progress: OnlineProgress | None,
    settings: OnlineSettings,
    window: tuple[dt.date, dt.date],
) -> tuple[dt.date, dt.date]:
    """Return the first and last day of the log to read for a running test.

    `progress`, from an earlier run, bounds the range, so that a test which is never ended doesn't
    cost more to read each day. `window` is the first and last day of the offline evaluation.
    """
    start = max(test.first_day, settings.first_days.get(test.arm, test.first_day))
    end = test.get_last_day(window[1])
    if progress and progress.first_day and progress.first_day >= start:
        latest_end = progress.first_day + dt.timedelta(test.get_max_span_days(settings) - 1)
        return progress.first_day, min(end, latest_end)
    if progress and progress.status == "waiting" and not progress.alerts:
        return max(start, min(progress.date - _MAX_ARRIVAL_DELAY, window[0])), end
    return start, end


def get_arm_column(production: ProductionSettings, settings: OnlineSettings) -> str | None:
    """Return the log column that names each row's arm, if there is one."""
    if settings.assignments:
        return ASSIGNED_ARM_COLUMN
    return settings.column or (
        production.column if isinstance(production, MultiPolicyProduction) else None
    )


def get_declared_arms(production: ProductionSettings, settings: OnlineSettings) -> list[str]:
    """Return the arms whose policies `production` declares."""
    arm_column = get_arm_column(production, settings)
    if isinstance(production, MultiPolicyProduction) and production.column == arm_column:
        return list(production.policies)
    return []


def get_baseline_arm(production: ProductionSettings, settings: OnlineSettings) -> str | None:
    """Return `production.baseline` or its only policy, if the arm column names its policies."""
    arms = get_declared_arms(production, settings)
    if isinstance(production, MultiPolicyProduction) and arms:
        return arms[0] if len(arms) == 1 else production.baseline
    return None


def require_reusable_rows(
    declaration: Mapping[str, Any] | None, production: ProductionSettings, settings: OnlineSettings
) -> None:
    """Raise InputError with the `exclusion_reason` if a test's rows can't be used offline."""
    if not settings.reuse_rows:
        raise InputError("online.reuse_rows is false")
    if isinstance(production, UnknownPolicy):
        raise InputError("production has kind `unknown`, so it is estimated from its own rows only")
    if declaration and declaration.get("fallback") == PRODUCTION:
        raise InputError("its declaration has `fallback: production`")


def resolve_tested_policy(
    declaration: Mapping[str, Any] | None,
    tested_version: str,
    compute_version: Callable[[Policy], str],
) -> Policy:
    """Return the policy that served a test's rows, from the declaration that was stored.

    Raises:
        InputError: It can't be loaded at `tested_version`. The message is the `exclusion_reason`.
    """
    if declaration is None:
        raise InputError("its queue entry has no declaration")
    policy: Policy = validate_settings(TypeAdapter(Policy), declaration, "its declaration")
    try:
        version = compute_version(policy)
    except InputError:
        raise InputError("the files of the tested model are missing") from None
    if version != tested_version:
        raise InputError(
            f"the files of the tested model have changed: version {tested_version} was claimed, "
            f"and they are now version {version}"
        )
    return policy.model_copy(update={"trained_until": None})


def choose_policy_name(
    test: OnlineTestSpec, production: ProductionSettings, used_names: Collection[str]
) -> str:
    """Return a name for the test's policy that is not in `production` or `used_names`."""
    reserved_names = {PRODUCTION_ARM, *used_names, *getattr(production, "policies", ())}
    return f"{test.arm} from {test.first_day}" if test.arm in reserved_names else test.arm


def add_test_arms(
    production: ProductionSettings,
    arm_column: str,
    policies: dict[str, Policy],
    baseline: str | None,
) -> MultiPolicyProduction:
    """Return `production` with the tests' `policies` added.

    `baseline` applies only if `production` has several policies; a single one is the baseline.
    """
    assert not isinstance(production, UnknownPolicy)
    if isinstance(production, MultiPolicyProduction):
        changes = {"policies": production.policies | policies, "baseline": baseline}
        return production.model_copy(update=changes)
    return MultiPolicyProduction(
        column=arm_column, policies={PRODUCTION_ARM: production} | policies, baseline=PRODUCTION_ARM
    )
