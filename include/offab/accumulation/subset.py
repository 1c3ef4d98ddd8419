"""The rows of a block on which some candidates are evaluated, and what those candidates share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from offab.accumulation.estimator_columns import EstimatorColumnAccumulator
from offab.accumulation.interactions import InteractionInputs
from offab.accumulation.labels import get_label_indices
from offab.accumulation.logging_tables import LoggingTables, list_slate_levels
from offab.accumulation.paired_sums import PairedAccumulator, PairedSums, Reference
from offab.accumulation.plan import EstimationPlan, ResponseKey
from offab.accumulation.slate_metrics import SlateMeasurement, SlateMetricCalculator
from offab.accumulation.slices import SliceAccumulator
from offab.accumulation.statistics import (
    BASELINE,
    COUNT,
    DENOMINATOR,
    ITEM_HASH_BUCKETS,
    LOGGED,
    NUMERATOR,
    RESPONDED,
    SOLE_RESPONSE,
)
from offab.accumulation.user_counts import UserContextCounts
from offab.accumulation.weights import WeightCalculator
from offab.kernels import hashing
from offab.propensity.arm_overlap import ArmOverlap
from offab.propensity.history import RequestHistory
from offab.propensity.logged import TargetPolicy
from offab.propensity.logging_policy import LoggingPolicy, can_mix_arms
from offab.propensity.logging_spec import LoggingKind
from offab.propensity.slate_weights import LoggedSlates
from offab.reward.predictions import BlockPredictions, RewardPredictions
from offab.stats.clustered import ROWS, ClusteredSums, Term, sum_terms_by_user


@dataclass(frozen=True, eq=False)
class BlockState:
    """What all evaluation subsets of a block share."""

    plan: EstimationPlan
    predictions: BlockPredictions
    logging: LoggingTables
    reported_logging: LoggingTables  # the same object, unless the logging policy has a surrogate
    slate_metrics: SlateMetricCalculator | None  # None if the run has no slate metric
    history: RequestHistory | None  # None unless repeats change a response
    arm_overlap: ArmOverlap | None  # None if no importance weight could use the arms' assignment

    @classmethod
    def from_predictions(
        cls, logging_policy: LoggingPolicy, predictions: BlockPredictions, plan: EstimationPlan
    ) -> BlockState:
        columns, surrogate = predictions.columns, predictions.reported_logging_policy
        item_hashes = hashing.hash_values(logging_policy.block.actions.items)
        item_buckets = (item_hashes & (ITEM_HASH_BUCKETS - 1)).astype(np.uint8)
        slates = LoggedSlates.from_columns(columns) if list_slate_levels(plan) else None
        logging = reported = LoggingTables.from_policy(logging_policy, plan, item_buckets, slates)
        if surrogate is not logging_policy:
            reported = LoggingTables.from_policy(surrogate, plan, item_buckets, slates)
        slate_metrics = None
        if columns.definitions.item_tables:
            slate_metrics = SlateMetricCalculator(logging_policy, columns, plan)
        fitted, history, overlap = predictions.fitted, None, None
        if any(summary.repeat_curve for summary in fitted.summaries.values()):
            history = RequestHistory.from_block(logging_policy.block, columns)
        if can_mix_arms(logging_policy.arms, fitted.traffic):
            overlap = ArmOverlap.from_logging_policy(logging_policy, fitted.traffic)
        return cls(plan, predictions, logging, reported, slate_metrics, history, overlap)


class ResponseAccumulator:
    """Sums the gate's and the reported estimators' terms, for one response and its predictions."""

    def __init__(
        self,
        state: BlockState,
        counts: UserContextCounts,
        predictions: RewardPredictions,
        slice_accumulators: Mapping[str, SliceAccumulator],
    ) -> None:
        plan, self._response = state.plan, predictions.response.name
        is_replayed = predictions.summary.repeat_curve and predictions.relevance is not None
        history = state.history if is_replayed else None
        self._gate = WeightCalculator(state.logging, predictions, counts, plan, history)
        self._reported = self._gate
        if history or state.reported_logging is not state.logging:
            self._reported = WeightCalculator(state.reported_logging, predictions, counts, plan)
        interactions = None
        has_slates = state.predictions.feature_builder.block.position_count > 1
        is_randomized = plan.logging.kind is LoggingKind.RANDOMIZED
        if has_slates and is_randomized and predictions.relevance is not None:
            interactions = InteractionInputs.from_columns(
                state.predictions.columns, counts.sample_weight, predictions.residual
            )
        arm_indices = state.arm_overlap.arm_indices if state.arm_overlap else None
        self._paired = PairedAccumulator(self._gate, arm_indices, interactions, slice_accumulators)
        self._last_reference: tuple[TargetPolicy, Reference] | None = None
        item_groups = state.predictions.fitted.item_groups
        self._columns = EstimatorColumnAccumulator(self._reported, plan, item_groups)

    def compute_sums(
        self,
        candidate: TargetPolicy,
        reported_candidate: TargetPolicy,
        reference: TargetPolicy | None,
    ) -> tuple[PairedSums, PairedSums | None]:
        """Return the sums against the baseline, and the gate's sums against any `reference`.

        `reported_candidate` replaces `candidate` against a surrogate logging policy.
        """
        weights = self._gate.compute_weights(candidate)
        paired, against_reference = self._paired.compute_sums(
            weights, self._sum_reference(reference) if reference else None
        )
        if against_reference:
            by_user = self._label_terms(against_reference.by_user)
            against_reference = against_reference._replace(by_user=by_user)
        if self._reported is not self._gate:
            weights = self._reported.compute_weights(reported_candidate)
        by_user = paired.by_user | self._columns.compute_sums(reported_candidate, weights)
        return paired._replace(by_user=self._label_terms(by_user)), against_reference

    def _sum_reference(self, policy: TargetPolicy) -> Reference:
        """Top-k candidates usually share one reference. A race only repeats some work."""
        if (last := self._last_reference) and last[0] is policy:
            return last[1]
        reference = self._paired.build_reference(self._gate.compute_weights(policy))
        self._last_reference = policy, reference
        return reference

    def _label_terms(self, by_user: dict[Term, np.ndarray]) -> dict[Term, np.ndarray]:
        return {term.with_response(self._response): values for term, values in by_user.items()}


class EvaluationSubset:
    """The rows of some contexts. The other rows remain in the arrays, with a sample weight of 0.

    Attributes:
        accumulators: One for each of `response_keys`.
        baseline_slate_metrics: By slate metric.
    """

    def __init__(
        self,
        state: BlockState,
        context_mask: np.ndarray,
        response_keys: Iterable[ResponseKey],
        is_sliced: bool,
    ) -> None:
        logging_policy, predictions = state.logging.policy, state.predictions
        block, columns, baseline = (
            logging_policy.block,
            predictions.columns,
            logging_policy.baseline,
        )
        self._state, self._user_offsets = state, block.rows.unit_offsets
        self.sample_weight = block.rows.sample_weight * context_mask[block.contexts.index_by_row]
        self.counts = UserContextCounts(block, columns.user, self.sample_weight)
        self._slice_accumulators = {
            dimension: SliceAccumulator(
                self._user_offsets,
                get_label_indices(block.rows, dimension, labels),
                len(labels),
                self.sample_weight,
                block.context_position_by_row,
            )
            for dimension, labels in (state.plan.slice_labels.items() if is_sliced else ())
        }
        self.accumulators = {}
        for key in response_keys:
            by_response = predictions.shared if key.uses_model else predictions.constant
            self.accumulators[key] = self.build_accumulator(by_response[key.response])

        self.baseline_slate_metrics: dict[str, SlateMeasurement] = {}
        if calculator := state.slate_metrics:
            # If only the baseline's weights are known, they reweight the logged slates.
            weight = self.sample_weight * (1 if baseline.mixture else baseline.row_weights)
            slates = calculator.baseline_slates
            self.baseline_slate_metrics = calculator.measure_slates(slates, weight)
        self._metric_sums = {name: self._sum_metric_terms(name) for name in state.plan.metrics}

    @property
    def user_row_counts(self) -> np.ndarray:
        """By user: the total sample weight."""
        return self._metric_sums[self._state.plan.goal][ROWS]

    def build_accumulator(self, predictions: RewardPredictions) -> ResponseAccumulator:
        """Only the goal's first response is sliced."""
        plan = self._state.plan
        is_sliced = predictions.response.name in plan.metric_responses[plan.goal][:1]
        slice_accumulators = self._slice_accumulators if is_sliced else {}
        return ResponseAccumulator(self._state, self.counts, predictions, slice_accumulators)

    def sum_by_user(self, row_values: np.ndarray) -> np.ndarray:
        return sum_terms_by_user([ROWS], row_values, {"1": row_values}, self._user_offsets)[0]

    def build_clustered_sums(self, metric: str, by_user: dict[Term, np.ndarray]) -> ClusteredSums:
        """Return the sums of the metric's own terms, followed by a candidate's in `by_user`."""
        all_terms = self._metric_sums[metric] | by_user
        return ClusteredSums.from_user_sums(list(all_terms), np.stack(list(all_terms.values())))

    def _sum_metric_terms(self, name: str) -> dict[Term, np.ndarray]:
        metric, columns = self._state.plan.metrics[name], self._state.predictions.columns
        weight = self.sample_weight
        baseline_weight = weight * self._state.logging.policy.baseline.row_weights
        # Coverage is no ratio of sums over rows.
        numerator, denominator = columns.compute_ratio_columns(name, metric) or (0.0, 1.0)
        row_values = {
            ROWS: weight,
            BASELINE: baseline_weight,
            NUMERATOR: numerator * baseline_weight,
            DENOMINATOR: denominator * baseline_weight,
            COUNT: denominator * weight,
            LOGGED: numerator * weight,
        }
        if metric.any:
            has_response, request_response_counts = columns.count_responses(metric.any)
            row_values[RESPONDED] = has_response * baseline_weight
            row_values[SOLE_RESPONSE] = row_values[RESPONDED] * (request_response_counts == 1)
        if metric.item_table:
            row_values[NUMERATOR] = self.baseline_slate_metrics[name].row_values
            row_values[DENOMINATOR] = row_values[COUNT]
        return {term: self.sum_by_user(values) for term, values in row_values.items()}
