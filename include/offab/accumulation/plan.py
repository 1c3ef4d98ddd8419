"""Every choice of estimator and weight for a run, decided once before any block is accumulated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Literal, NamedTuple

from offab.accumulation.statistics import EstimatorName
from offab.config.metrics import Metric
from offab.errors import InputError
from offab.metrics.columns import Level
from offab.metrics.responses import Response
from offab.propensity.logging_spec import LoggingKind, LoggingSpec
from offab.reward.summary import ResponseSummary
from offab.stats.clustered import Term

type WeightKind = Literal["item_position", "position_based", "cascade", "list"]

# The default strata: bounds on a context's predicted value, as multiples of the mean response.
STRATUM_EDGES = (1 / 1.5, 1.0, 1.5)


class ResponseKey(NamedTuple):
    """A response, and whether a reward model predicts it. A `logged` candidate never uses one."""

    response: str
    uses_model: bool


@dataclass(frozen=True)
class ResponsePlan:
    """How the gate's estimate of one response is computed."""

    estimator: EstimatorName
    caps: tuple[float, float]  # the ranking cap and the proof cap
    uses_slate_weights: bool  # and not weights by item
    slate_level: Level | None  # for those; see propensity/slate_weights.py
    is_uncovered_mass_exact: bool


@dataclass(frozen=True)
class ReportedEstimatorPlan:
    """The settings of the estimators that are reported beside the gate's."""

    cap: float
    zero_capping: bool
    epsilon: float  # added to the logging propensity
    strata_column: str | None  # None for strata by STRATUM_EDGES
    strata_labels: list[str]  # the values of that column
    stratum_count: int
    formula_terms: Sequence[Sequence[Term]]  # the terms that each formula reads


@dataclass(frozen=True)
class CandidatePlan:
    last_training_day: date | None  # it is evaluated on later rows only
    is_logged: bool
    has_retrieval: bool = False


@dataclass(frozen=True)
class EstimationPlan:
    """What is accumulated, for which candidates, and with which estimators."""

    logging: LoggingSpec
    batch: list[str]  # all candidates, in the order of ShardStatistics.gain_totals
    candidates: Mapping[str, CandidatePlan]  # those that were staged without an error
    metrics: Mapping[str, Metric]
    goal: str
    metric_responses: Mapping[str, list[str]]  # a ratio has two, and a slate metric has none
    responses: Mapping[ResponseKey, ResponsePlan]
    weight_kind: WeightKind | None  # estimators.weights
    reported: ReportedEstimatorPlan
    slice_labels: Mapping[str, list[str]]  # by dimension; empty unless the goal is by item
    unit_column: str | None
    log_row_count: int
    seed: int


def plan_response(
    response: Response,
    summary: ResponseSummary,
    *,
    uses_model: bool,
    logging: LoggingSpec,
    weight_kind: WeightKind | None,
    assumed_model_error: float,
    allow_pooling: bool,
) -> ResponsePlan:
    """Select the gate's estimator, caps and weights for one response.

    Args:
        allow_pooling: False once the log has contradicted the position-based model.

    Raises:
        InputError: `weight_kind` needs more than is known of the logging policy.
    """
    caps = summary.compute_caps(assumed_model_error)
    uses_slate_weights = weight_kind in ("cascade", "list")
    slate_level: Level | None = "request" if weight_kind == "list" else None
    if not uses_model:
        caps = caps[1], caps[1]  # no model could replace what the ranking cap removes
        if response.level == "item":
            return ResponsePlan("is_paired", caps, uses_slate_weights, slate_level, False)
        return ResponsePlan("is_lists", caps, True, response.level, False)
    is_pooled = allow_pooling and _can_pool(logging, weight_kind, summary)
    is_declared = logging.kind in (LoggingKind.RANDOMIZED, LoggingKind.TOP_K)
    return ResponsePlan(
        "dr_pooled" if is_pooled else "dr_paired",
        caps,
        uses_slate_weights,
        slate_level,
        is_uncovered_mass_exact=is_declared and not uses_slate_weights,
    )


def make_weight_kind_error(weight_kind: str, requirement: str, policy: str) -> InputError:
    """Return the error for an `estimators.weights` that needs more than `policy` declares."""
    return InputError(
        f"estimators.weights: {weight_kind} needs {requirement} of {policy}. "
        "Declare it with kind: scores, or remove the setting."
    )


def _can_pool(
    logging: LoggingSpec, weight_kind: WeightKind | None, summary: ResponseSummary
) -> bool:
    if logging.kind is LoggingKind.LOGGED:
        if weight_kind == "position_based":
            raise make_weight_kind_error(weight_kind, "every item's probability", "production")
        return False
    has_several_positions = len(summary.examination.by_position) > 1
    return has_several_positions and (
        weight_kind == "position_based" or (weight_kind is None and not summary.is_signed)
    )
