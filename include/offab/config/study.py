"""studies/NAME.yaml: one study of which offline metrics predict online results."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from offab.config.base import Settings, validate_settings
from offab.config.location import ProjectLocation
from offab.config.yaml_files import read_yaml
from offab.errors import InputError, format_suggestion

MIN_GROUPS = 3  # a line fits any two points
MAX_GROUPS = 10_000
MAX_GROUPS_BY_DAY, MAX_DAYS = 1_000, 3_660
MAX_PAIRS = 1_000

Direction = Literal["up", "down"]


class Kpi(Settings):
    """SUCCESSES/TRIALS, as columns of the results. Without /TRIALS, each row is one trial."""

    rate: str | None = None  # at most one success in a trial
    count: str | None = None  # any number, such as units/users
    better: Direction = "up"
    # The inputs of the power analysis.
    baseline: float | None = Field(None, gt=0)
    trials_per_user: float = Field(1, gt=0)
    dispersion: float = Field(2, ge=1)  # the variance relative to independent events

    @model_validator(mode="after")
    def _validate_ratio(self) -> Self:
        if (self.rate is None) == (self.count is None):
            raise ValueError("give either rate or count, such as rate: clicks/impressions")
        if len(self.columns) > 2 or not all(self.columns):
            raise ValueError(
                f"'{self.rate or self.count or ''}' isn't SUCCESSES/TRIALS; name two columns, "
                "such as clicks/impressions"
            )
        if self.rate and self.baseline and self.baseline >= 1:
            raise ValueError(
                f"a rate's baseline must be below 1, such as 0.05, not {self.baseline}"
            )
        return self

    @property
    def columns(self) -> list[str]:
        return [name.strip() for name in (self.rate or self.count or "").split("/")]

    @property
    def is_count(self) -> bool:
        return self.count is not None


class Hypothesis(Settings):
    """A relation that is declared before the online test."""

    metric: str
    kpi: str
    direction: Direction  # the sign of the KPI's change as the metric increases


class AnalysisSettings(Settings):
    """The offline metrics and KPIs to analyse. Every metric is tested against every KPI."""

    metrics: list[str] = Field(min_length=1)
    kpis: dict[str, Kpi] = Field(min_length=1)
    hypotheses: dict[str, Hypothesis] = Field(default_factory=dict)

    @field_validator("metrics")
    @classmethod
    def _deduplicate_metrics(cls, metrics: list[str]) -> list[str]:
        return list(dict.fromkeys(metrics))

    @model_validator(mode="after")
    def _validate_hypotheses(self) -> Self:
        if (pair_count := len(self.metrics) * len(self.kpis)) > MAX_PAIRS:
            raise ValueError(f"{pair_count:,} pairs of metric and KPI; the limit is {MAX_PAIRS:,}")
        for name, hypothesis in self.hypotheses.items():
            for value, allowed_values in (
                (hypothesis.metric, self.metrics),
                (hypothesis.kpi, list(self.kpis)),
            ):
                if value not in allowed_values:
                    raise ValueError(
                        f"hypothesis {name} names '{value}', which isn't in metrics or kpis. "
                        + format_suggestion(value, allowed_values)
                    )
        hypothesis_counts = Counter(
            (hypothesis.metric, hypothesis.kpi) for hypothesis in self.hypotheses.values()
        )
        for (metric, kpi), count in hypothesis_counts.items():
            if count > 1:
                raise ValueError(f"{count} hypotheses are about {metric} and {kpi}; keep one")
        return self


class OnlineResults(Settings):
    """The online test's table, with one row per group or per event, and its column names."""

    path: str
    group: str | None = None  # default: the column `group`, if there is one
    day: str | None = None  # default: a column such as `day` or `date`, if there is one
    by_day: bool = True  # False pools the days, even if groups ran on different ones
    leave_out: list[str] = Field(default_factory=list)  # groups, such as a control
    offline: str | None = None  # a table of each group's offline metrics, joined by group
    users: str | None = None  # the column of user counts
    user_id: str | None = None
    share: str | None = None  # the column of planned traffic shares; default: equal

    @model_validator(mode="after")
    def _validate_user_columns(self) -> Self:
        if self.users and self.user_id:
            raise ValueError("give either users or user_id, not both")
        if self.share and not (self.users or self.user_id):
            raise ValueError("share is checked against the users; give users or user_id as well")
        return self


class SessionData(Settings):
    """The sessions that the study's model is trained and evaluated on."""

    path: str
    columns: dict[str, str | None] = Field(default_factory=dict)  # `type: null`: all are clicks
    test_share: float = Field(0.1, gt=0, lt=1)


class Traffic(Settings):
    """The effect size and the traffic that the online test is sized for."""

    effect: float = Field(0.2, gt=0)  # +1% of the metric moves the KPI by this many percent
    group_noise: float = Field(0, ge=0, le=1)  # relative standard deviation between groups
    users_per_day: int | None = Field(None, ge=1)  # new to the test, over all groups


class StudySettings(AnalysisSettings):
    sessions: SessionData | None = None  # None: the groups are external models
    training: dict[str, Any] = Field(default_factory=dict)  # offab.pareto.settings.Training
    k: int = Field(20, ge=1)
    groups: int = Field(5, ge=MIN_GROUPS, le=50)
    salt: str | None = None  # of the hash that splits users; default: the study's name
    traffic: Traffic = Traffic()
    results: OnlineResults | None = None


def list_study_files(project: ProjectLocation) -> dict[str, Path]:
    """Return the path of each study, by name."""
    files = sorted((project.root / "studies").glob("*"))
    return {file.stem: file for file in files if file.suffix in (".yaml", ".yml")}


def find_study(project: ProjectLocation, name: str | None) -> Path:
    """Return the path of the study `name`, which may be None if there is only one study."""
    # Looked up among the files, which prevents path traversal through `name`.
    files = list_study_files(project)
    if name is None and len(files) == 1:
        return next(iter(files.values()))
    if name is None or name not in files:
        problem = "needs a study's name" if name is None else f"has no study '{name}'"
        raise InputError(
            f"{project.root / 'studies'} {problem}. {format_suggestion(name or '', files)}"
        )
    return files[name]


def load_study(file: Path) -> StudySettings:
    return validate_settings(StudySettings, read_yaml(file), str(file))
