"""What a run knows of the policy that wrote its log. It is decided once, for all blocks."""

from dataclasses import dataclass
from enum import Enum, auto


class LoggingKind(Enum):
    """How much is known of the logging policy's probabilities."""

    RANDOMIZED = auto()  # every arm's marginals are known, and some arm isn't declared as top k
    TOP_K = auto()  # every arm is declared as top k
    LOGGED = auto()  # some arm's propensities are a log column, so only the rows' are known
    UNKNOWN = auto()  # only the impressions are known


@dataclass(frozen=True)
class ArmSpec:
    """One of the policies that served the log."""

    propensity_column: str | None  # for an arm of kind `logged`
    is_uniform: bool
    only_explores: bool  # it is uniform, or its epsilon is 1
    source: str  # for messages: its files, or its name
    key_columns: list[str]  # for messages


@dataclass(frozen=True)
class LoggingSpec:
    """The logging policy's kind and arms."""

    kind: LoggingKind
    # Named "production", or "production/VALUE" for each value of `arm_column`. Empty if UNKNOWN.
    arms: dict[str, ArmSpec]
    arm_column: str | None  # the log column that names each row's arm, if there are several
    declared_baseline: str | None  # a key of `arms`
    # Whether the items that it chose from are known, and not only those that it showed.
    has_known_pools: bool
    # Whether a row with propensity 0 is only counted, and is no error. A table of unavailable
    # items is never exact, so it allows such rows.
    allows_zero_propensity: bool
    position_labels: list[str]

    @property
    def has_synthetic_propensities(self) -> bool:
        """Whether the reported estimators use a surrogate softmax for the logging policy."""
        return self.kind in (LoggingKind.TOP_K, LoggingKind.UNKNOWN)

    @property
    def has_hidden_scores(self) -> bool:
        """Whether it chose its slates by scores that the reward model can't use as features."""
        return not self.has_known_pools and self.kind is not LoggingKind.LOGGED


def get_arm_label(arm_name: str) -> str:
    """Return the value that `arm_column` has for the arm "production/VALUE"."""
    return arm_name.split("/", 1)[1]
