"""The `online` section of offab.yaml: how online tests are planned and read from the log."""

from datetime import date
from typing import Self

from pydantic import Field, PositiveFloat, model_validator

from offab.config.base import Settings
from offab.config.source import SourceSettings

DAYS_PER_WEEK = 7


class AssignmentColumns(Settings):
    """The table's name for each column."""

    user_id: str = "user_id"
    arm: str = "arm"
    timestamp: str = "timestamp"


class AssignmentSettings(SourceSettings):
    """A table of the times at which users were assigned, or exposed, to arms."""

    columns: AssignmentColumns = AssignmentColumns()
    skew_minutes: float = Field(1, ge=0, le=24 * 60)  # how far its timestamps may lag the log's

    @model_validator(mode="after")
    def _validate_query_parameters(self) -> Self:
        if len(self.bound_parameters) == 1:
            raise ValueError("a query must use both :start and :end, or neither")
        return self


class OnlineSettings(Settings):
    column: str | None = None  # the log column that names the arm which served each row
    assignments: AssignmentSettings | None = None  # in place of `column`
    control: str | None = None  # the arm that tests are compared with
    # Each arm's share of the users, in any unit, if the platform doesn't follow the plan.
    shares: dict[str, PositiveFloat] = Field(default_factory=dict)
    first_days: dict[str, date] = Field(default_factory=dict)  # by arm: where to restart
    traffic: float = Field(1, gt=0, le=1)  # the share of all users that tests may take
    max_days: int = Field(28, ge=1, le=366)
    whole_weeks: bool = True
    reuse_rows: bool = True  # False excludes the tests' rows from the offline evaluation
    cap_users: bool = True  # False gives outlying users their full influence
    cuped_days: int = Field(7, ge=0, le=366)  # the days before a test that CUPED reads; 0 for none

    @model_validator(mode="after")
    def _reject_two_sources_of_arms(self) -> Self:
        if self.column and self.assignments:
            raise ValueError("column and assignments each give the arms; keep one")
        return self

    @model_validator(mode="after")
    def _check_max_days(self) -> Self:
        if self.max_days < self.step_days:
            raise ValueError(
                f"max_days={self.max_days} is less than a week; raise it, or set whole_weeks: false"
            )
        return self

    @property
    def step_days(self) -> int:
        """The granularity of a test's duration."""
        return DAYS_PER_WEEK if self.whole_weeks else 1

    @property
    def durations(self) -> range:
        """The durations, in days, that a plan may have."""
        return range(self.step_days, self.max_days + 1, self.step_days)
