"""Everything that estimation reads: the merged statistics, and what is known of the run."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from offab.accumulation.statistics import CandidateStatistics, ShardStatistics
from offab.config.grid import Variant
from offab.config.metrics import Metric
from offab.estimation.estimators import EstimatorOptions
from offab.results import RepeatStatus
from offab.reward.repeat_curve import RepeatCurve
from offab.reward.summary import ResponseSummary


@dataclass(frozen=True)
class CandidateInfo:
    """What is known of a candidate apart from its statistics."""

    version: str
    variant: Variant | None  # its point in a grid
    can_leak: bool  # its declaration doesn't rule out training on the log's responses
    is_leaking: bool  # it failed the leakage test
    input_error: str | None


@dataclass(frozen=True)
class EstimationInputs:
    statistics: ShardStatistics  # merged over all shards
    candidates: Mapping[str, CandidateInfo]  # the whole batch, in its order
    metrics: Mapping[str, Metric]
    goal: str
    metric_responses: Mapping[str, Sequence[str]]  # empty for a slate metric; two for a ratio
    summaries: Mapping[str, ResponseSummary]  # by response
    slice_labels: Mapping[str, Sequence[str]]  # by dimension: day, position and each segment
    assumed_model_error: float
    weight_kind: str | None  # the setting `estimators.weights`
    estimator_options: EstimatorOptions
    is_logging_policy_unknown: bool
    has_synthetic_propensities: bool  # the logging policy is top k or unknown
    repeat_status: RepeatStatus
    arm_labels: Sequence[str]  # empty unless production has several policies
    baseline_arm_index: int  # into `arm_labels`, if there are any
    user_level_responses: Collection[str]  # those that have one value for each user

    @property
    def repeat_curves(self) -> dict[str, RepeatCurve]:
        """By response; empty unless the log shows an effect of repeats."""
        summaries = self.summaries.items()
        return {name: summary.repeat_curve for name, summary in summaries if summary.repeat_curve}

    @property
    def has_slate_weights(self) -> bool:
        return self.weight_kind in ("cascade", "list")

    @property
    def goal_response(self) -> str | None:
        """The goal's first response; None if the goal is a slate metric."""
        return next(iter(self.metric_responses[self.goal]), None)

    def is_evaluated(self, name: str) -> bool:
        """Return whether the candidate is valid and has rows after its `trained_until`."""
        if self.candidates[name].input_error is not None:
            return False
        candidate = self.statistics.candidates.get(name)
        return bool(candidate and candidate.sums[self.goal].row_count)

    def select_evaluated(self) -> dict[str, CandidateStatistics]:
        candidates = self.statistics.candidates
        return {name: candidates[name] for name in candidates if self.is_evaluated(name)}

    def compute_monte_carlo_variance(
        self, candidate: CandidateStatistics, response: str, cap: float
    ) -> float:
        """Return the relative variance that probabilities estimated from draws add to a mean.

        One draw's mean response is assumed to have a coefficient of variation of 1. A pool that
        users share has rows in every block, so the square of its row count is up to `block_count`
        times the sum of the blocks' squares.
        """
        histogram = candidate.responses[response].weight_histogram
        row_count, _, squared_weights = histogram.compute_moments(cap)
        logging_noise = self.statistics.logging.monte_carlo_noise * squared_weights / row_count
        noise = candidate.monte_carlo_noise + logging_noise
        return noise * self.statistics.block_count / row_count**2
