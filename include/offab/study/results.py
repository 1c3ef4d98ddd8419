"""The schema of a study's stored results and of `--json`. None means not computable."""

from typing import Literal

from pydantic import Field, computed_field

from offab.config.study import Direction
from offab.results import Reason, Record
from offab.sessions.front import Front, Point
from offab.study.assignment import assign_group

StudyVerdict = Literal["predicts", "inverse", "unproven"]


class HypothesisResult(Record):
    """A declared hypothesis and its outcome."""

    name: str
    direction: Direction
    status: Literal["supported", "contradicted", "unproven"]


class Pair(Record):
    """One offline metric against one KPI. Intervals are 95%, with the group as the unit."""

    metric: str
    kpi: str
    model: Literal["logistic", "poisson"]
    verdict: StudyVerdict
    reason: Reason
    hypothesis: HypothesisResult | None = None
    intercept: float | None = None
    slope: float | None = None  # per unit of the metric
    slope_low: float | None = None
    slope_high: float | None = None
    effect: float | None = None  # +1% of the metric gives this many percent of the KPI
    effect_low: float | None = None
    effect_high: float | None = None
    wald_p: float | None = None
    group_p: float | None = None  # with the group as the unit
    adjusted_p: float | None = None  # group_p, corrected for the other pairs; gives the verdict
    dispersion: float | None = None


class Group(Record):
    """One group's offline metrics and online KPIs."""

    name: str
    users: int | None = None
    metrics: dict[str, float]
    kpis: dict[str, float]


class BestGroup(Record):
    """The group that did best on one KPI."""

    kpi: str
    group: str
    value: float
    tied_with: list[str]  # the groups that aren't significantly different from it
    preference: tuple[float, ...] | None = None  # its point on the front


class SampleRatio(Record):
    """The sample ratio mismatch test of the groups' user counts."""

    p_value: float
    mismatch: bool


class StudyResult(Record):
    """The analysis of one online test."""

    schema_version: Literal[1] = Field(1, alias="schema")
    pairs: list[Pair]
    groups: list[Group]
    best: list[BestGroup]
    sample_ratio: SampleRatio | None = None  # None: the results don't count users
    notices: list[Reason] = Field(default_factory=list)
    report: str | None = None

    # A study of one pair repeats its result at the top level.
    @computed_field  # type: ignore[prop-decorator]
    @property
    def slope(self) -> float | None:
        return self.pairs[0].slope if len(self.pairs) == 1 else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def wald_p(self) -> float | None:
        return self.pairs[0].wald_p if len(self.pairs) == 1 else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> StudyVerdict | None:
        return self.pairs[0].verdict if len(self.pairs) == 1 else None

    def pair(self, metric: str, kpi: str) -> Pair:
        """Return the result for `metric` and `kpi`."""
        return {(pair.metric, pair.kpi): pair for pair in self.pairs}[metric, kpi]


class RequiredSampleSize(Record):
    """The sample size that one pair needs for a verdict with 80% power."""

    metric: str
    kpi: str
    users_per_group: int | None = None
    obstacle: str | None = None  # why `users_per_group` is None


class Design(Record):
    """The online test to run: a point of the front for each group, and the split of users."""

    schema_version: Literal[1] = Field(1, alias="schema")
    study: str
    salt: str
    groups: dict[str, Point]  # in the order that the hash indexes them
    front: Front
    effect: float  # the elasticity that the test is sized to detect
    needs: list[RequiredSampleSize] = Field(default_factory=list)
    users_per_group: int | None = None  # the maximum over `needs`
    days: int | None = None
    checkpoint: str  # the directory of the model to serve
    basis: str  # a digest of all settings and data that determine the groups
    report: str | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def is_too_weak(self) -> bool:
        """Whether no point of the front beats popularity on recall. No test is planned then."""
        return not self.front.beats_popularity

    def group_of(self, user_id: str | int) -> str:
        """Return the name of the group that `user_id` is assigned to."""
        return assign_group(user_id, self.salt, list(self.groups))

    @property
    def offline_metrics(self) -> dict[str, dict[str, float]]:
        """Values by metric and group, for the metrics that every group has."""
        by_metric: dict[str, dict[str, float]] = {}
        for group, point in self.groups.items():
            for metric, estimate in point.metrics.items():
                if estimate.value is not None:
                    by_metric.setdefault(metric, {})[group] = estimate.value
        return {
            name: values for name, values in by_metric.items() if len(values) == len(self.groups)
        }
