"""`Screening`: the API of screening tests, which the command, the pages and Python all use."""

import datetime as dt
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from offab.config.project import Project
from offab.errors import InputError, format_suggestion
from offab.experiments.arms import get_arm_column
from offab.experiments.screening import design
from offab.queue import STATES, Queue, UnknownEntry
from offab.queue import screening as stored
from offab.queue.claims import MAX_FIRST_DAY_OFFSET
from offab.queue.records import ScreeningEvent
from offab.results import RunResult
from offab.results.screening import ScreeningTest
from offab.storage import archive


@dataclass(frozen=True)
class Screening:
    """A project's screening tests, of which one runs at a time. Each action is idempotent."""

    queue: Queue

    @classmethod
    def open(cls, project: Project | Path | str) -> Screening:
        """`project` may be the directory that holds offab.yaml."""
        return cls(Queue.open(project if isinstance(project, Project) else Project.load(project)))

    def list_tests(self) -> list[ScreeningTest]:
        """Return all tests, oldest first."""
        return stored.list_screening_tests(self.queue)

    def list_events(self, limit: int | None = None) -> list[ScreeningEvent]:
        """Return the audit log, or its last `limit` events, oldest first."""
        return stored.list_screening_events(self.queue, limit)

    def get_latest_test(self) -> ScreeningTest:
        """Return the running test, or else the last one. Raises UnknownEntry if there is none."""
        if not (tests := self.list_tests()):
            raise UnknownEntry("The project has no screening test. Start one for a batch.")
        return tests[-1]

    def preview(
        self,
        batch: str,
        *,
        traffic: float = design.DEFAULT_TRAFFIC,
        top: int | None = None,
        uplift: float = design.DEFAULT_UPLIFT,
        first_day: dt.date | None = None,
    ) -> ScreeningTest:
        """Return the test that `start` would store, from the latest run of `batch`.

        Args:
            traffic: The share of all users that the arms take together.
            top: The number of contenders. By default, up to 20 that may be better.
            uplift: The relative gain that the test should be long enough to prove.
            first_day: The first day whose rows count. Default: the day after that run's.
        """
        number = len(self.list_tests()) + 1
        return self._prepare_design(batch, traffic, top, uplift, first_day)(number)

    def start(
        self,
        batch: str,
        *,
        by: str,
        traffic: float = design.DEFAULT_TRAFFIC,
        top: int | None = None,
        uplift: float = design.DEFAULT_UPLIFT,
        first_day: dt.date | None = None,
        reason: str = "",
    ) -> ScreeningTest:
        """Store the test of `preview`, with the actor `by`. Raises WrongState if another runs."""
        settings = self.queue.project.settings
        if not get_arm_column(settings.production, settings.online):
            raise InputError(
                "offab.yaml doesn't say where the log holds each user's arm, so no run could "
                "analyze a screening test. Set `online: {column: arm}`, or online.assignments."
            )
        design_test = self._prepare_design(batch, traffic, top, uplift, first_day)
        return stored.start_screening_test(self.queue, design_test, by=by, reason=reason)

    def stop(self, *, by: str, reason: str = "", number: int | None = None) -> ScreeningTest:
        """End the latest test, or test `number`, today. What it has proven stays proven."""
        return stored.stop_screening_test(self.queue, by=by, reason=reason, number=number)

    def write_lists(self, path: Path | str, *, all_users: bool = False) -> int:
        """Write the running test's lists as a Parquet file, and return its row count.

        With `all_users`, each arm has a list for every user, and not only for its own.
        """
        from offab.pipeline.screening_lists import write_lists

        return write_lists(
            self.queue.project, self.get_latest_test(), Path(path), all_users=all_users
        )

    def _prepare_design(
        self, batch: str, traffic: float, top: int | None, uplift: float, first_day: dt.date | None
    ) -> Callable[[int], ScreeningTest]:
        """Return the function from a test's number to its design."""
        settings, result = self.queue.project.settings, self._find_latest_result(batch)
        if traffic > settings.online.traffic:
            raise InputError(
                f"traffic={traffic:g} must be a share of the users, such as 0.05, and no more than "
                f"online.traffic, which is {settings.online.traffic:g}."
            )
        first_day = first_day or result.date + dt.timedelta(days=1)
        earliest = min(result.date, self.queue.today) - MAX_FIRST_DAY_OFFSET
        latest = max(result.date, self.queue.today) + MAX_FIRST_DAY_OFFSET
        if not earliest <= first_day <= latest:
            raise InputError(
                f"first_day={first_day} is implausible: the batch was evaluated for {result.date}. "
                f"Give a day from {earliest} to {latest}."
            )
        excluded = {
            (entry.candidate, entry.version)
            for entry in self.queue.entries(STATES)
            if entry.withdrawn_by or entry.state in ("running", "finished")
        }
        price = design.price_screening_test(
            result, settings, traffic=traffic, top=top, uplift=uplift, excluded=excluded
        )
        return partial(design.design_test, result, price, settings, first_day)

    def _find_latest_result(self, batch: str) -> RunResult:
        project = self.queue.project
        outcomes = archive.iter_outcomes_newest_first(project, batch)
        if result := next((entry for entry in outcomes if isinstance(entry, RunResult)), None):
            return result
        raise InputError(
            f"No run of batch '{batch}' has a result. Run it first. "
            + format_suggestion(batch, archive.list_batch_names(project))
        )
