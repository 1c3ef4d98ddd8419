"""The settings of offab.yaml, and the project directory that holds it."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Self
from zoneinfo import ZoneInfo

from pydantic import Field, field_validator, model_validator

from offab.config.base import Settings, validate_settings
from offab.config.database import Database
from offab.config.evaluation import PRODUCTION, EstimatorSettings, GateSettings, RewardModelSettings
from offab.config.log import Columns, LogSettings
from offab.config.metrics import Metric
from offab.config.online import OnlineSettings
from offab.config.policies import MultiPolicyProduction, Policy, ProductionSettings, UnknownPolicy
from offab.config.queue import QueueSettings
from offab.config.yaml_files import read_yaml
from offab.errors import InputError
from offab.limits import MAX_METRICS
from offab.runtime.paths import stat_or_none


class AvailabilitySettings(Settings):
    """Items that no policy could show, such as those out of stock."""

    path: str  # a table of item_id and the key's columns
    key: list[str] = Field(default_factory=list)
    columns: dict[str, str] = Field(default_factory=dict)  # canonical name: the table's name


class StoreSettings(Settings):
    url: str = ".offab"  # a directory, or s3://bucket/prefix
    keep_work_days: float = Field(3, ge=0)  # for the checked log, and unfinished runs' files

    def resolve_url(self, root: Path) -> str:
        """Return the store's URL or absolute path. A relative path starts at `root`."""
        return self.url if "://" in self.url else str(root / self.url)


class ProjectSettings(Settings):
    """The content of offab.yaml. docs/configuration.md describes each key."""

    log: LogSettings
    metrics: dict[str, Metric] = Field(max_length=MAX_METRICS)
    production: ProductionSettings
    unavailable: AvailabilitySettings | None = None
    estimators: EstimatorSettings = EstimatorSettings()
    reward_model: RewardModelSettings = RewardModelSettings()
    gate: GateSettings = GateSettings()
    segments: list[str] = Field(default_factory=list)
    queue: QueueSettings = QueueSettings()
    online: OnlineSettings = OnlineSettings()
    store: StoreSettings = StoreSettings()
    tasks: int | None = Field(None, ge=1, le=256)  # Airflow tasks per step; default by size
    seed: int = Field(0, ge=0, lt=2**32)

    @model_validator(mode="after")
    def _require_one_goal(self) -> Self:
        goals = [name for name, metric in self.metrics.items() if metric.role == "goal"]
        if len(goals) != 1:
            raise ValueError(f"metrics: exactly one needs role: goal, and {len(goals)} have it")
        return self

    @field_validator("metrics")
    @classmethod
    def _reject_reserved_metric_names(cls, metrics: dict[str, Metric]) -> dict[str, Metric]:
        if reserved_names := sorted({*Columns.model_fields, "day"} & set(metrics)):
            raise ValueError(
                f"'{reserved_names[0]}' describes a row; name the column of its response"
            )
        return metrics

    @model_validator(mode="after")
    def _reject_candidate_options_in_production(self) -> Self:
        for name, policy in self.production_policies.items():
            if policy.trained_until:
                raise ValueError(f"{name}: trained_until is for candidates; remove it")
            if getattr(policy, "fallback", None) == PRODUCTION:
                raise ValueError(f"{name}: its fallback is the key of default rows in its table")
        return self

    @model_validator(mode="after")
    def _require_assignment_keys(self) -> Self:
        for column in ("user_id", "timestamp"):
            if self.online.assignments and getattr(self.log.columns, column) is None:
                raise ValueError(f"online.assignments needs the log's {column}, which is null")
        return self

    @property
    def goal(self) -> str:
        return next(name for name, metric in self.metrics.items() if metric.role == "goal")

    @property
    def responses(self) -> dict[str, Metric]:
        """The metrics' response columns, each with the metric whose settings validate it."""
        metrics_by_column: dict[str, Metric] = {}
        for name, metric in self.metrics.items():
            for column in metric.get_response_columns(name):
                if column not in metrics_by_column or column == name:
                    metrics_by_column[column] = (
                        metric if column == name else Metric(role="watch", per=metric.per)
                    )
        return metrics_by_column

    @property
    def production_policies(self) -> dict[str, Policy]:
        """The logging policy's arms, as `production` or `production/ARM`. Empty if unknown."""
        if isinstance(self.production, MultiPolicyProduction):
            return {
                f"{PRODUCTION}/{name}": policy for name, policy in self.production.policies.items()
            }
        return {} if isinstance(self.production, UnknownPolicy) else {PRODUCTION: self.production}

    @property
    def databases(self) -> list[Database]:
        assignments = self.online.assignments
        return [
            *self.log.databases,
            *([assignments.database] if assignments and assignments.database else []),
            self.queue,
        ]


@dataclass(frozen=True)
class Project:
    """A project's settings, and the directory to which their paths are relative."""

    root: Path
    settings: ProjectSettings

    @classmethod
    def load(cls, directory: Path | str) -> Project:
        root = Path(directory).resolve()
        file = root / "offab.yaml"
        if not (stat_or_none(file) and file.is_file()):
            raise InputError(f"{directory} has no offab.yaml. `offab init` starts a project.")
        return cls(root, validate_settings(ProjectSettings, read_yaml(file), str(file)))

    @property
    def store_url(self) -> str:
        return self.settings.store.resolve_url(self.root)

    def get_yesterday(self, now: datetime | None = None) -> date:
        """Return the last complete day in the log's time zone."""
        zone = ZoneInfo(self.settings.log.timezone)
        return (now or datetime.now(zone)).astimezone(zone).date() - timedelta(days=1)
