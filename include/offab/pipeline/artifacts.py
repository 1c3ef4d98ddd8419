"""Every artifact that one step stores for another: its key, its type and its encoding.

The artifacts of the log are in a `LogCache` entry, which several runs may share. The others are in
the run's own directory. `WorkDirectory` presents the two as one.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date, datetime
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, RootModel

from offab.log.source_days import SourceDays
from offab.pipeline.plan import RunPlan
from offab.policies.staged import StagedTable
from offab.quality.findings import Findings
from offab.results import QualityCheck, RunResult
from offab.results.quality import JoinMatch
from offab.storage.cache import CHECKED_MARKER, CheckedMarker
from offab.storage.files import Directory, to_safe_name
from offab.storage.partitioning import LogLayout

if TYPE_CHECKING:
    from offab.accumulation.statistics import ShardStatistics
    from offab.experiments.assignments import Assignments
    from offab.experiments.screening.blocks import ScreeningBlock
    from offab.experiments.user_days import UserDays
    from offab.log.attribution import Attribution
    from offab.metrics.columns import MetricDefinitions
    from offab.reward.fitted import FittedModels


@dataclass(frozen=True)
class Artifact[T]:
    """A file of a work directory that holds a `T`. A `key` with `{}` stands for one per member."""

    key: str
    encode: Callable[[T], bytes | str]
    decode: Callable[[bytes], T]

    def __getitem__(self, member: int | str) -> Self:
        """Return the artifact of one partition, shard, policy or task."""
        return replace(self, key=self.key.format(to_safe_name(str(member))))

    def exists(self, directory: Directory) -> bool:
        return directory.exists(self.key)

    def read(self, directory: Directory) -> T:
        return self.decode(directory.read(self.key))

    def write(self, directory: Directory, value: T) -> None:
        directory.write(self.key, self.encode(value))


def _define_json[M: BaseModel](key: str, model: type[M]) -> Artifact[M]:
    return Artifact(key, model.model_dump_json, model.model_validate_json)


def _define_pickle(key: str) -> Artifact[Any]:
    """A pickle names its classes' modules, so work directories are keyed by offab's version."""
    return Artifact(key, pickle.dumps, pickle.loads)


class PartitionSummary(BaseModel, ser_json_inf_nan="constants"):
    """The spill files of one extracted partition, and what `LogLayout` needs to know of them."""

    files: list[str] = []
    rows_by_bucket: dict[int, int] = {}
    columns: set[str] | None = None  # those that all its rows have; None if it has no rows
    days: set[date] = set()  # includes its first and its last day
    position_count: int = 0
    total_weight: float = 0
    labels: dict[str, set[str]] = {}  # the values of each segment and strata column
    text_features: set[str] = set()  # the reward model's features that aren't numeric
    # By which a later run decides whether it can copy the files.
    checksums: dict[str, int] = {}  # by file name, with its extension
    source_days: SourceDays = SourceDays()
    selected_days: list[date] | None = None  # those of `source_days` that are in the window
    has_cut_rows: bool = False  # whether rows were left out because responses hadn't arrived


class PassedChecks(CheckedMarker):
    """The results of the quality checks, of which none failed."""

    checks: list[QualityCheck]
    response_joins: list[JoinMatch]


class PassedJoins(BaseModel):
    """The matched shares of the side tables, of which none is too low."""

    joins: list[JoinMatch]


# Planning
PLAN = _define_json("plan.json", RunPlan)
START_TIME: Artifact[datetime] = Artifact(
    "started", datetime.isoformat, lambda content: datetime.fromisoformat(content.decode())
)

# extract_logs and check_quality, in the cache entry. The rows' spill files are under log/.
RESPONSE_JOINS: Artifact[dict[str, Attribution]] = _define_pickle("log/responses.pickle")
ASSIGNMENTS: Artifact[Assignments] = _define_pickle("log/assignments.pickle")
PARTITION_SUMMARY = _define_json("log/{}.json", PartitionSummary)
PARTITION_KEYS = _define_json("log/keys.json", RootModel[list[str | None]])
LOG_LAYOUT = _define_json("layout.json", LogLayout)
QUALITY_FINDINGS = _define_json("quality/{}.json", Findings)
PASSED_CHECKS = _define_json(CHECKED_MARKER, PassedChecks)
_CACHED_NAMES = frozenset({"log", "quality", LOG_LAYOUT.key, PASSED_CHECKS.key})

# load_models
STAGED_TABLE = _define_json("models/{}.json", StagedTable)
PASSED_JOINS = _define_json("joins.json", PassedJoins)

# fit_reward_model
METRIC_DEFINITIONS: Artifact[MetricDefinitions] = _define_pickle("definitions.pickle")
FITTED_MODELS: Artifact[FittedModels] = _define_pickle("reward.pickle")

# simulate_propensities. compute_estimators writes the second if the test of pooling fails.
SHARD_STATISTICS: Artifact[ShardStatistics] = _define_pickle("statistics/{}.pickle")
UNPOOLED_STATISTICS: Artifact[ShardStatistics] = _define_pickle("statistics/{}.unpooled.pickle")

# compute_estimators and gate_candidates
USER_DAYS: Artifact[UserDays] = _define_pickle("user-days/{}.pickle")  # of one online test
SCREENING_BLOCK: Artifact[ScreeningBlock] = _define_pickle("screening/{}.pickle")
UNPUBLISHED_RESULT = _define_json("unpublished.json", RunResult)
PUBLISHED_RESULT = _define_json("published.json", RunResult)

# A DAG run's tasks each write an empty file here, named TASK_ID.SHARE_INDEX, when they finish.
COMPLETED_TASKS_DIRECTORY = "done"


@dataclass(frozen=True)
class WorkDirectory(Directory):
    """A run's directory, in which the log's artifacts resolve to the run's cache entry."""

    cache_entry: Directory

    def get_path(self, name: str) -> str:
        is_cached = name.partition("/")[0] in _CACHED_NAMES
        return self.cache_entry.get_path(name) if is_cached else super().get_path(name)
