"""The `log` section of offab.yaml."""

from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from offab.config.base import Settings, reject_unknown_keys
from offab.config.database import Database
from offab.config.pool import PoolSettings
from offab.config.source import SourceSettings

UNDECIDED = "CHECK"  # the placeholder that `offab init` writes for a value that it can't infer


class Columns(Settings):
    """The log's name for each canonical column. None says that the log has none."""

    timestamp: str | None = "timestamp"
    request_id: str | None = "request_id"
    user_id: str | None = "user_id"
    position: str | None = "position"
    item_id: str = "item_id"


class ResponseSettings(SourceSettings):
    """A table of the events behind one metric, to be joined to the impressions."""

    within_hours: float = Field(gt=0, le=24 * 90)  # the attribution window
    skew_minutes: float = Field(10, ge=0, le=24 * 60)  # how far event timestamps may lag the log's
    match: list[str] | None = Field(None, min_length=1)  # default: the request, or user, and item
    value: str | None = None  # the column to sum
    complete: bool = False  # no more events will come, so no impression is too recent
    columns: dict[str, str] = Field(default_factory=dict)  # canonical name: the table's name

    @property
    def attribution_window(self) -> timedelta:
        return timedelta(hours=self.within_hours)


class LogSettings(SourceSettings):
    """The source of the impressions, its window, and the meaning of its columns."""

    window_days: int | None = Field(None, ge=1, le=3660)
    timezone: str = "UTC"
    first_position: int = Field(1, ge=0, le=1)
    columns: Columns = Columns()
    wait_hours: float = Field(6, ge=0, le=23)  # how long a scheduled run waits for a late day
    items: str | None = None  # with one row per request: the column that lists its items
    pool: PoolSettings | None = None
    chosen: dict[str, str] = Field(default_factory=dict)  # metric: the column of its items' ids
    responses: dict[str, ResponseSettings] = Field(default_factory=dict)  # by metric
    max_unmatched: float = Field(0.2, ge=0, le=1)  # the share of responses that may match nothing
    min_matched: float = Field(0.2, ge=0, le=1)  # the share below which a side table is refused
    expectations: str | None = (
        None  # a Great Expectations suite file, run after the built-in checks
    )
    weight: str | None = None  # in a sampled log: the column of inverse sampling probabilities
    sample_unit: Literal["row", "request", "user"] = "row"  # what that sample keeps or drops whole
    pinned_positions: list[int] = Field(default_factory=list)  # not filled by the policy
    pinned: str | None = None  # the column that marks rows which the policy didn't choose
    # The examination of each position from the top, as measured elsewhere. Only ratios matter.
    position_bias: list[Annotated[float, Field(ge=1e-6, le=1e6)]] | None = Field(None, min_length=1)
    anonymous_users: list[str] = Field(default_factory=list)  # ids that many visitors share

    @model_validator(mode="after")
    def _validate_required_columns(self) -> Self:
        if self.items == UNDECIDED:
            raise ValueError(
                f"items is still {UNDECIDED}; name the column that lists the items shown"
            )
        if self.sample_unit != "row" and not self.weight:
            raise ValueError("sample_unit needs weight, the column of the sampled log's weights")
        if self.pinned_positions and not self.has_positions:
            raise ValueError("pinned_positions needs the log's position, which is null")
        if min(self.pinned_positions, default=1) < self.first_position:
            raise ValueError(
                f"pinned_positions count from {self.first_position}, as the log does, "
                f"but include {min(self.pinned_positions)}"
            )
        columns = self.columns
        if self.pinned and self.has_positions and not (columns.request_id or columns.timestamp):
            raise ValueError(
                "pinned needs a request_id or a timestamp, to tell which list a row belongs to"
            )
        if self.anonymous_users and not columns.user_id:
            raise ValueError("anonymous_users needs the log's user_id, which is null")
        return self

    @property
    def has_positions(self) -> bool:
        return bool(self.columns.position or self.items)

    @model_validator(mode="after")
    def _validate_query_parameters(self) -> Self:
        for source in self.sources:
            if source.query and self.window_days and source.bound_parameters != {"start", "end"}:
                raise ValueError(
                    "with window_days, a query must use :start and :end: add "
                    "WHERE timestamp >= :start AND timestamp < :end"
                )
            if source.bound_parameters and not self.window_days:
                raise ValueError("a query with :start and :end needs window_days")
        return self

    @model_validator(mode="after")
    def _validate_response_columns(self) -> Self:
        for metric, responses in self.responses.items():
            if metric in self.chosen:
                raise ValueError(f"'{metric}' is under both chosen and responses; keep one")
            known = [*Columns.model_fields, *self.get_match_columns(responses)]
            reject_unknown_keys(responses.columns, known, f"responses.{metric}.columns")
            for column in ("timestamp", *self.get_match_columns(responses)):
                if getattr(self.columns, column, column) is None:
                    raise ValueError(f"responses.{metric} needs the log's {column}, which is null")
        return self

    def get_match_columns(self, responses: ResponseSettings) -> list[str]:
        """Return the columns that join an event of `responses` to an impression."""
        return responses.match or [
            "request_id" if self.columns.request_id else "user_id",
            "item_id",
        ]

    @property
    def matched_metrics(self) -> list[str]:
        """The metrics whose responses are matched with impressions by id."""
        return [*self.responses, *self.chosen]

    @property
    def sources(self) -> list[SourceSettings]:
        return [self, *self.responses.values()]

    @property
    def databases(self) -> list[Database]:
        return [source.database for source in self.sources if source.database]
