"""Reading the days of each running online test, and passing them to the analysis."""

import datetime as dt
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from offab.errors import InputError
from offab.experiments.analysis import InterimAnalysis, make_waiting_progress
from offab.experiments.arm_log import ARM_COLUMN, ArmLog, UserDaysBuilder, summarize_log
from offab.experiments.arms import OnlineTestSpec, get_arm_column
from offab.experiments.control import UnknownControlError, select_control
from offab.experiments.days import find_partial_days
from offab.experiments.routing import get_arms
from offab.pipeline import artifacts
from offab.pipeline.log_layout import load_log_layout
from offab.pipeline.metric_definitions import load_metric_definitions
from offab.pipeline.online_logs import (
    StoredSequence,
    count_attribution_days,
    find_last_complete_day,
    open_checked_days,
)
from offab.pipeline.online_plans import add_test_plans, read_metric_columns
from offab.pipeline.online_rows import load_assignments
from offab.pipeline.run import Run
from offab.results import Reason, RunResult
from offab.results.online import OnlineFindings, OnlineProgress
from offab.sources.time_range import DAY
from offab.storage.partitioning import BucketRange


def add_online_tests(run: Run, result: RunResult) -> RunResult:
    """Return `result` with test plans and running tests' progress. The queue is not changed."""
    return add_test_plans(run, result).model_copy(update={"online": analyze_online_tests(run)})


def analyze_online_tests(run: Run) -> OnlineFindings | None:
    """Return each running test's progress and the run's notices about tests; None if neither."""
    tests = run.plan.online_tests
    with ExitStack() as stack:
        analyzer = _TestAnalyzer(run, stack)
        progress = [analyzer.analyze_test(test) for test in tests if test.days_to_read]
    notices = [*(test.notice for test in tests if test.notice), *analyzer.notices]
    return OnlineFindings(tests=progress, notices=notices) if progress or notices else None


@dataclass
class _TestAnalyzer:
    """Analyzes one run's tests. Those with the same days and metrics share their extracted log."""

    run: Run
    stack: ExitStack
    notices: list[Reason] = field(default_factory=list)
    _days_runs: dict[str, Run | None] = field(default_factory=dict)

    def analyze_test(self, test: OnlineTestSpec) -> OnlineProgress:
        """Return the progress of a running test. An input error becomes an alert."""
        try:
            return self._compute_progress(test)
        except UnknownControlError as error:
            message = "The test's control is not known."
            alert = Reason(
                code="control_unknown",
                message=f"The test of {test.candidate} has no control. {error}",
                remedy="Set online.control to the arm of the control group.",
            )
        except InputError as error:
            message = "The test's days can't be read."
            alert = Reason(
                code="test_unreadable",
                message=str(error),
                remedy="Correct the log, or restart after those days with online.first_days.",
            )
        return make_waiting_progress(test, self.run.day, message, alert)

    def _compute_progress(self, test: OnlineTestSpec) -> OnlineProgress:
        assert test.days_to_read
        settings, all_tests = self.run.plan.settings, self.run.plan.online_tests
        if not (days_run := self._open_days(test, *test.days_to_read)):
            return self._make_unserved_progress(test)
        log = self._make_arm_log(days_run, test, is_earlier=False)
        summary = summarize_log(log, settings.log.timezone)
        last_day = find_last_complete_day(days_run)
        if not (start := summary.find_start(test.arm)) or start[0] > last_day:
            return self._make_unserved_progress(test)
        test_arms = {other.arm for other in all_tests}
        other_arms = summary.list_concurrent_arms(test.arm) - test_arms
        control = select_control(test, other_arms, settings.online)
        earlier_log = self._open_earlier_log(test)
        visits, earlier_days = summary.visits, earlier_log.days if earlier_log else ()
        if earlier_log:  # with few days of its own, a test has no usual day to compare with
            visits = np.vstack([visits, summarize_log(earlier_log, settings.log.timezone).visits])
        builder = UserDaysBuilder(
            test.arm,
            control,
            test_arms - {test.arm},
            *start,
            test.metrics,
            load_metric_definitions(days_run),
        )
        plans = (other.plan for other in all_tests if other.plan)
        analysis = InterimAnalysis(
            test,
            control,
            settings.online,
            date=self.run.day,
            first_day=start[0],
            last_day=last_day,
            shards=StoredSequence(
                days_run, artifacts.USER_DAYS, builder.iter_shards(log, earlier_log)
            ),
            partial_days=self._find_unassigned_days(test, log.days)
            | find_partial_days(log.days, visits, earlier_days)
            | self._find_unwritten_days(days_run),
            concurrent_shares=[plan.traffic_share for plan in plans if plan.traffic_share],
        )
        return analysis.compute_progress()

    def _open_days(self, test: OnlineTestSpec, first_day: dt.date, last_day: dt.date) -> Run | None:
        """Return None if these days have no rows."""
        if first_day > last_day:
            return None
        settings, key = self.run.plan.settings, repr((first_day, last_day, test.metrics))
        if key not in self._days_runs:
            arm_column = get_arm_column(settings.production, settings.online)
            columns = (arm_column,) if arm_column and not settings.online.assignments else ()
            self._days_runs[key] = self.stack.enter_context(
                open_checked_days(self.run, first_day, last_day, test.metrics, columns)
            )
        days_run = self._days_runs[key]
        return days_run if days_run and load_log_layout(days_run).row_count else None

    def _open_earlier_log(self, test: OnlineTestSpec) -> ArmLog | None:
        """Return the days before the claim's first day, for CUPED, unless they can't be used."""
        settings = self.run.plan.settings
        if not settings.log.columns.user_id:
            return None
        end_day = test.first_day - count_attribution_days(settings.log, test.metrics) * DAY
        first_day = end_day - settings.online.cuped_days * DAY
        try:
            days_run = self._open_days(test, first_day, end_day - DAY)
        except InputError as error:
            message = f"The online test of {test.candidate} is analyzed without CUPED. {error}"
            self.notices.append(Reason(code="cuped_unavailable", message=message))
            return None
        return self._make_arm_log(days_run, test, is_earlier=True) if days_run else None

    def _make_arm_log(self, days_run: Run, test: OnlineTestSpec, *, is_earlier: bool) -> ArmLog:
        settings, layout = self.run.plan.settings, load_log_layout(days_run)
        arm_column = get_arm_column(settings.production, settings.online)
        assert arm_column
        assignments = load_assignments(self.run)
        if assignments and not is_earlier:
            assignments = assignments.select_since_test(test)

        def read_shard(shard: BucketRange) -> pa.Table | None:
            if not (table := read_metric_columns(days_run, layout, shard, arm_column)):
                return None
            if assignments:
                arms = assignments.lookup_arms(table).fill_null("")
            else:
                arms = get_arms(table, arm_column)
            return table.append_column(ARM_COLUMN, arms)

        return ArmLog(days_run.log_spec.days or [], layout.shards, read_shard)

    def _find_unassigned_days(
        self, test: OnlineTestSpec, days: Sequence[dt.date]
    ) -> dict[dt.date, str]:
        """Return those of `days` after the platform stopped recording exposures to the arm."""
        assignments = load_assignments(self.run)
        stop_day = assignments and assignments.find_stop_day(test)
        cause = f"online.assignments has no exposure to '{test.arm}' since {stop_day}"
        return {day: cause for day in days if stop_day and day > stop_day}

    def _find_unwritten_days(self, days_run: Run) -> dict[dt.date, str]:
        """Return the days that a writer has not committed, in the log or in the assignments."""
        spec, assignments = days_run.log_spec, self.run.plan.settings.online.assignments
        return {
            day: "a directory has no _SUCCESS file"
            for source in filter(None, (spec.settings, assignments))
            for day in spec.create_source(source).find_incomplete_days(spec.days or [])
        }

    def _make_unserved_progress(self, test: OnlineTestSpec) -> OnlineProgress:
        assert test.days_to_read
        settings = self.run.plan.settings
        source = f"its column '{get_arm_column(settings.production, settings.online)}' contains"
        if settings.online.assignments:
            source = "online.assignments gives one of its user ids the arm"
        message = (
            f"The log has no complete day since {test.days_to_read[0]} on which {source} "
            f"'{test.arm}'. If the arm or the first day is wrong, use `offab queue amend`."
        )
        return make_waiting_progress(test, self.run.day, message)
