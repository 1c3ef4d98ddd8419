"""The sufficient statistics of a shard. They merge with `+`, and don't grow with the log.

Arrays "by cap" have two elements: for the ranking cap, and for the proof cap.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from offab.accumulation.competition import CompetitionStatistics
from offab.accumulation.new_items import NewItemStatistics
from offab.reward.arm_assignment import ArmSums
from offab.stats.clustered import RAW_WEIGHT, ROWS, ClusteredSums, Term, make_capped_weight
from offab.stats.constants import DIAGNOSTIC_CAP
from offab.stats.mergeable import KEEP_FIRST, KEEP_MAX, KEEP_MIN, Mergeable
from offab.stats.weight_histogram import WeightHistogram

TOP_ROW_COUNT = 5
# Items are hashed into buckets, so that the statistics' size doesn't depend on the catalogue's.
ITEM_HASH_BUCKETS = 256
EstimatorName = Literal["dr_pooled", "dr_paired", "is_paired", "is_lists", "exact"]

# A metric's terms, times the baseline's importance weight: 1, the numerator and the denominator.
BASELINE, NUMERATOR, DENOMINATOR = Term("baseline"), Term("numerator"), Term("denominator")
# The numerator and the denominator as logged, with no importance weight.
LOGGED, COUNT = Term("logged"), Term("count")
# For `any` metrics: the rows with a response, and those with their request's only response.
RESPONDED, SOLE_RESPONSE = Term("responded"), Term("sole response")

# The paired estimator's columns; each pair is by cap. dv is the candidate's capped weight minus
# the baseline's, r is the reward and q is its prediction.
GAINS = "gain", "gain at limit"  # the predicted gain + dv (r - q)
DRIFTS = "drift", "drift at limit"  # dv q - the part of the predicted gain that the weights cover
WEIGHT_GAPS = "gap", "gap at limit"  # dv
CONTRAST = "contrast"  # the per-position estimate - the pooled one; its mean is 0 if pooling holds
PAIRED_COLUMNS = (*GAINS, *DRIFTS, *WEIGHT_GAPS, CONTRAST)

# The terms of the test of the mean weight, which no setting of the reported estimators affects: the
# weight at DIAGNOSTIC_CAP, the raw weight, and the expectation of the first.
CHECKED_WEIGHTS = Term("checked", make_capped_weight(DIAGNOSTIC_CAP)), Term("checked", RAW_WEIGHT)
EXPECTED_CHECKED_WEIGHT = Term("checked z")

# The terms of the logging policy's goodness-of-fit test, where a is a row's propensity: log a minus
# its expectation, the variance of log a, the sum of the marginals over items, and whether a is 0.
LOGGING_FIT_TERMS = (ROWS, Term("surprise"), Term("spread"), Term("mass"), Term("impossible"))


def _merge_top_rows(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the TOP_ROW_COUNT (weight, reward) rows whose product is largest in magnitude."""
    rows = np.vstack([left, right])
    return rows[np.argsort(np.abs(rows[:, 0] * rows[:, 1]))[-TOP_ROW_COUNT:]]


def _merge_largest_user(left: tuple[float, str], right: tuple[float, str]) -> tuple[float, str]:
    """A user who is split over blocks has consecutive blocks, so equal ids are added."""
    return (left[0] + right[0], left[1]) if left[1] == right[1] else max(left, right)


@dataclass(frozen=True)
class UncoveredMass(Mergeable):
    """The part of a policy that the capped importance weights don't cover, summed over rows."""

    mass: np.ndarray  # by cap: the probability that capping removes
    value: np.ndarray  # by cap: its predicted reward
    # (caps, ITEM_HASH_BUCKETS): the magnitude of that reward, and of that of the unseen items.
    value_by_item_bucket: np.ndarray
    unseen_mass: float = 0  # the probability of items outside the logging policy's pool
    unseen_value: float = 0  # their predicted reward
    unlisted_mass: float = 0  # the part of `unseen_mass` that the reward model can't predict
    unlisted_value: float = 0  # its imputed reward
    empty_rows: float = 0  # the rows at whose position the policy would show no item
    forgone_value: float = 0  # the baseline's predicted reward on those rows


@dataclass(frozen=True)
class ResponseStatistics(Mergeable):
    """One candidate's statistics on one response, besides its clustered sums."""

    estimator: EstimatorName = field(metadata=KEEP_FIRST)
    caps: tuple[float, float] = field(metadata=KEEP_FIRST)
    weight_histogram: WeightHistogram
    implied_variance: np.ndarray  # by cap: the variance of the total gain, for independent rows
    by_position: np.ndarray  # (3, positions): the predicted gain, dv q and the gain
    top_rows: np.ndarray = field(metadata={"merge": _merge_top_rows})  # (weight, reward) rows
    moved_weight: float  # the sum over rows of max(u - w, 0), times the sample weight
    response_count: int  # the items, requests or users with a non-zero response
    uncovered: UncoveredMass | None = None  # None without a reward model
    # If False, `uncovered` is partial, and the mass is estimated from the mean weight.
    is_uncovered_mass_exact: bool = field(default=False, metadata=KEEP_FIRST)
    # The total gain's derivatives in the log factors; None where the estimate has no such factor.
    repeat_gradient: np.ndarray | None = None  # by repeat count
    arm_gradient: np.ndarray | None = None  # by arm
    # The sum and the sum of squares of the users' cross terms (interactions.py). None unless the
    # log has random slates.
    interaction_moments: np.ndarray | None = None


@dataclass(frozen=True)
class SlateMetricStatistics(Mergeable):
    """One policy's statistics on one metric of the slates themselves, such as coverage."""

    unknown_rows: float = 0  # the rows on which only the policy's marginals are known
    impression_counts: np.ndarray | None = None  # for `coverage`: by item of the catalogue


@dataclass(frozen=True)
class CandidateStatistics(Mergeable):
    """One candidate's statistics on its evaluation rows. An invalid one has only `errors`."""

    sums: dict[str, ClusteredSums] = field(default_factory=dict)  # by metric
    responses: dict[str, ResponseStatistics] = field(default_factory=dict)
    slate_metrics: dict[str, SlateMetricStatistics] = field(default_factory=dict)
    baseline_slate_metrics: dict[str, SlateMetricStatistics] = field(default_factory=dict)
    slices: dict[str, np.ndarray] = field(default_factory=dict)  # see SliceAccumulator
    fallback_rows: float = 0
    monte_carlo_noise: float = 0  # see PolicyPropensities.compute_monte_carlo_noise
    is_random: bool = field(default=False, metadata=KEEP_MAX)
    errors: tuple[str, ...] = ()
    new_items: NewItemStatistics | None = None  # for a candidate with `retrieval`
    # On the goal, with the candidate's reference (propensity/reference.py) as the baseline.
    against_reference: CandidateStatistics | None = None


@dataclass(frozen=True)
class ResponseMoments(Mergeable):
    """The moments and range of a response, counted once for each item, request or user."""

    count: float
    total: float
    sum_of_squares: float
    minimum: float = field(metadata=KEEP_MIN)
    maximum: float = field(metadata=KEEP_MAX)

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def root_mean_square(self) -> float:
        return math.sqrt(self.sum_of_squares / self.count)


@dataclass(frozen=True)
class LoggingPolicyFitStatistics(Mergeable):
    """The inputs of the goodness-of-fit tests of the declared logging policy."""

    sums: ClusteredSums  # of LOGGING_FIT_TERMS
    observed_counts: np.ndarray  # the rows in each item bucket
    expected_counts: np.ndarray
    excess_repeats: float  # ordered pairs of rows that share one draw, beyond the expected count
    by_position: np.ndarray  # (2, positions): the sums of the propensity and of its expectation
    position_gap_count: float  # the positions missing from the logged slates


@dataclass(frozen=True)
class DuplicateSlateStatistics(Mergeable):
    """The pairs of users who got the same improbable slate, by length of time window."""

    observed_pairs: np.ndarray
    expected_pairs: np.ndarray  # if each day's duplicates were independent of the time
    squared_block_shares: float  # of the log's rows; only pairs within one block are counted
    request_count: int


@dataclass(frozen=True)
class LoggingStatistics(Mergeable):
    """The statistics of the log and the logging policy, which no candidate affects."""

    sums: dict[str, ClusteredSums]  # by metric
    response_moments: dict[str, ResponseMoments]
    slate_metrics: dict[str, SlateMetricStatistics]  # of the logged slates
    baseline_slate_metrics: dict[str, SlateMetricStatistics]
    competition: dict[str, CompetitionStatistics]  # by response
    min_propensity: float = field(metadata=KEEP_MIN)  # among the positive ones
    max_propensity: float = field(metadata=KEEP_MAX)
    fit: LoggingPolicyFitStatistics | None
    duplicate_slates: DuplicateSlateStatistics | None
    monte_carlo_noise: float
    largest_user: tuple[float, str] = field(metadata={"merge": _merge_largest_user})  # rows, id
    # By response; None if no importance weight could use the arms' assignment.
    arm_sums: dict[str, ArmSums] | None = None
    has_random_arm: bool = field(default=False, metadata=KEEP_MAX)

    def get_largest_user_share(self, metric: str) -> tuple[float, str]:
        """Return the share of the rows that belongs to the user with the most, and their id."""
        row_count, user_id = self.largest_user
        return row_count / self.sums[metric].row_count, user_id

    @property
    def is_uniform(self) -> bool:
        return math.isclose(self.min_propensity, self.max_propensity, rel_tol=1e-6)


@dataclass(frozen=True)
class ShardStatistics(Mergeable):
    """The statistics of a block, a shard or the whole log."""

    logging: LoggingStatistics
    candidates: dict[str, CandidateStatistics]
    # The cross-products and totals, over users, of a vector: the user's row count, and then each
    # candidate's gain on the goal by cap, in the batch's order.
    gain_products: np.ndarray
    gain_totals: np.ndarray
    block_count: int = 1
