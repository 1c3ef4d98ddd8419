"""The daily analysis of a running test: the days that count, its stopping rule and its status."""

import datetime as dt
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any

from offab.config.online import OnlineSettings
from offab.experiments import alerts
from offab.experiments.arms import OnlineTestSpec
from offab.experiments.comparison import get_analysis_alpha
from offab.experiments.effects import (
    are_covariates_balanced,
    compute_effect_statistics,
    estimate_effect,
)
from offab.experiments.groups import GroupCounts, count_groups
from offab.experiments.periods import DailyCounts, Period, compute_harmonic_mean, find_periods
from offab.experiments.user_days import UserDays
from offab.report.numbers import UpliftScale, format_count
from offab.results.base import Reason
from offab.results.online import OnlineEffect, OnlinePeriod, OnlineProgress

# With this share of its planned users a test has about 77% power, so it isn't extended.
MIN_SHARE_OF_PLANNED_USERS = 0.9


def make_waiting_progress(
    test: OnlineTestSpec, date: dt.date, message: str, alert: Reason | None = None
) -> OnlineProgress:
    """Return the progress of a test that has no days to analyze, for the run on `date`."""
    return OnlineProgress(
        **_get_identity(test),
        date=date,
        status="waiting",
        message=message,
        alerts=[alert] if alert else [],
    )


@dataclass(frozen=True)
class _Checkpoint:
    """The test after some of its days, before any metric is read."""

    days: list[int]  # the indices of those that count
    periods: Sequence[Period]
    counts: GroupCounts
    is_final: bool
    split_alert: Reason | None


@dataclass(frozen=True)
class InterimAnalysis:
    """One run's analysis of one test.

    Attributes:
        date: Of the run.
        first_day: The day with index 0 in `shards`.
        last_day: The last day that is over, and whose responses have arrived.
        shards: The test's records. They are iterated several times.
        partial_days: The days that aren't whole, each with a clause that says why.
        concurrent_shares: The planned traffic shares of the tests that may share the control.
    """

    test: OnlineTestSpec
    control: str
    settings: OnlineSettings
    date: dt.date
    first_day: dt.date
    last_day: dt.date
    shards: Iterable[UserDays]
    partial_days: Mapping[dt.date, str] = field(default_factory=dict)
    concurrent_shares: Sequence[float] = ()

    def compute_progress(self) -> OnlineProgress:
        """Analyze the test at the first duration at which it can stop, or else at `last_day`."""
        day_count = min(
            (self.last_day - self.first_day).days + 1, self.test.get_max_span_days(self.settings)
        )
        daily_counts = reduce(
            add, (DailyCounts.from_shard(shard, day_count) for shard in self.shards)
        )
        causes = self._find_excluded_days(daily_counts)
        days = [index for index in range(day_count) if self._get_day(index) not in causes]
        if not days:
            message = f"The log has no whole day since {self.first_day} with both groups."
            alert = alerts.check_excluded_days(causes)
            return make_waiting_progress(self.test, self.date, message, alert)
        checkpoint = self._find_checkpoint(daily_counts, days)
        if checkpoint.is_final and len(checkpoint.days) >= self._stopping_durations[0]:
            last_day = self._get_day(checkpoint.days[-1])
            causes = {day: cause for day, cause in causes.items() if day < last_day}
        return self._build_progress(checkpoint, causes)

    def _get_day(self, index: int) -> dt.date:
        return self.first_day + dt.timedelta(index)

    def _find_excluded_days(self, daily_counts: DailyCounts) -> dict[dt.date, str]:
        """A day with only one group would confound the arm with the day."""
        causes = {}
        for index, (arm_count, control_count) in enumerate(daily_counts.user_counts):
            if (day := self._get_day(index)) in self.partial_days:
                causes[day] = self.partial_days[day]
            elif not arm_count:
                causes[day] = f"the arm '{self.test.arm}' has no rows"
            elif not control_count:
                causes[day] = f"the control '{self.control}' has no rows"
        return causes

    @property
    def _stopping_durations(self) -> list[int]:
        """The numbers of days after which the test may stop, in ascending order."""
        max_days, step_days = self.test.get_max_days(self.settings), self.settings.step_days
        planned_days = self.test.plan and self.test.plan.days
        return [*range(planned_days or step_days, max_days, step_days), max_days]

    def _find_checkpoint(self, daily_counts: DailyCounts, days: list[int]) -> _Checkpoint:
        """The stopping rule reads only numbers of users, so a late run finds the same last day."""
        durations, mismatched = self._stopping_durations, None
        last_count = min(len(days), durations[-1])
        for day_count in (*(count for count in durations if count < last_count), last_count):
            is_last = day_count == durations[-1] or (
                day_count == len(days)
                and len(daily_counts.user_counts) == self.test.get_max_span_days(self.settings)
            )
            checkpoint = self._make_checkpoint(daily_counts, days[:day_count], is_last)
            # A test that ended with a mismatch resumes only if its ramp-up was not over.
            if mismatched and (
                checkpoint.split_alert or len(checkpoint.periods) <= len(mismatched.periods)
            ):
                checkpoint = mismatched
            elif checkpoint.is_final and checkpoint.split_alert:
                mismatched = checkpoint
            elif checkpoint.is_final:
                break
        return checkpoint

    def _make_checkpoint(
        self, daily_counts: DailyCounts, days: list[int], is_last: bool
    ) -> _Checkpoint:
        periods, counts = count_groups(self.shards, find_periods(daily_counts, days))
        effective_user_count = compute_harmonic_mean(*counts.user_counts)
        effective_user_count *= daily_counts.compute_effective_share(periods)
        plan = self.test.plan
        is_final = is_last or bool(
            len(days) in self._stopping_durations
            and plan
            and effective_user_count >= MIN_SHARE_OF_PLANNED_USERS * plan.users_per_group
        )
        split_alert = alerts.check_sample_ratio(
            self._describe_periods(periods, counts),
            counts,
            self.test,
            self.control,
            self.settings,
            self.concurrent_shares,
        )
        return _Checkpoint(days, periods, counts, is_final, split_alert)

    def _describe_periods(
        self, periods: Sequence[Period], counts: GroupCounts
    ) -> list[OnlinePeriod]:
        return [
            OnlinePeriod(
                first_day=self._get_day(days[0]),
                last_day=self._get_day(days[-1]),
                users=arm_count,
                control_users=control_count,
            )
            for days, (arm_count, control_count) in zip(
                periods, counts.period_user_counts.tolist(), strict=True
            )
        ]

    def _build_progress(
        self, checkpoint: _Checkpoint, excluded_days: Mapping[dt.date, str]
    ) -> OnlineProgress:
        counts, is_final = checkpoint.counts, checkpoint.is_final
        statistics = compute_effect_statistics(
            self.shards,
            checkpoint.periods,
            cap_users=self.settings.cap_users,
            use_cuped=are_covariates_balanced(counts),
        )
        alpha = get_analysis_alpha(is_final, self._stopping_durations[-1])
        effects = [
            estimate_effect(name, metric, statistics.metrics.get(name), counts, alpha)
            for name, metric in self.test.metrics.items()
        ]
        # These prevent a result from being recorded.
        validity_alerts = [checkpoint.split_alert, alerts.check_crossover(counts, self.test)]
        if is_final:
            validity_alerts += [
                alerts.check_day_count(len(checkpoint.days), self._stopping_durations[0]),
                alerts.check_goal_interval(effects[0]),
            ]
        if is_invalid := any(validity_alerts):
            effects = [_remove_significance(effect) for effect in effects]
        all_alerts = (
            *validity_alerts,
            *map(alerts.check_guardrail, effects),
            alerts.check_excluded_days(excluded_days),
        )
        progress = OnlineProgress(
            **_get_identity(self.test),
            control=self.control,
            date=self.date,
            status=("invalid" if is_invalid else "complete") if is_final else "running",
            first_day=self.first_day,
            last_day=self._get_day(checkpoint.days[-1]),
            days=len(checkpoint.days),
            excluded_days=sorted(excluded_days),
            periods=self._describe_periods(checkpoint.periods, counts),
            users=int(counts.user_counts[0]),
            control_users=int(counts.user_counts[1]),
            capped_users=statistics.capped_user_count,
            effects=effects,
            alerts=list(filter(None, all_alerts)),
        )
        return progress.model_copy(update={"message": self._format_message(progress)})

    def _format_message(self, progress: OnlineProgress) -> str:
        goal, duration = progress.effects[0], format_count(progress.days, "day")
        if progress.status == "invalid":
            return f"The test reached its end after {duration}, but no result was recorded."
        if progress.status == "complete":
            broken = [effect.metric for effect in progress.effects if effect.status == "broken"]
            warning = f" It broke a guardrail: {', '.join(broken)}." if broken else ""
            return f"The test was complete after {duration}.{warning}"
        durations = self._stopping_durations
        total_days, extension = durations[-1], ""
        if self.test.plan:
            total_days = next(days for days in durations if days > progress.days)
            if total_days != durations[0]:
                extension = ", extended because it has fewer users than planned"
        uplift = UpliftScale(goal.control).format_estimate(goal)
        return (
            f"Day {progress.days} of {total_days}{extension}. "
            f"The uplift in {goal.metric} so far: {uplift}."
        )


def _remove_significance(effect: OnlineEffect) -> OnlineEffect:
    """Groups that aren't comparable have no winner, but a broken guardrail is still reported."""
    return effect if effect.status == "broken" else effect.model_copy(update={"status": "unproven"})


def _get_identity(test: OnlineTestSpec) -> dict[str, Any]:
    return test.model_dump(include={"candidate", "version", "arm", "plan"})
