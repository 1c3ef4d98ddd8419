"""Each row's importance weight and direct-method value, for the baseline and for a candidate."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offab.accumulation.exposure import ExposureCalculator, ExposureResult
from offab.accumulation.logging_tables import MAX_WEIGHT, LoggingTables
from offab.accumulation.plan import EstimationPlan, ResponseKey, make_weight_kind_error
from offab.accumulation.replay import PolicyReplayer, Replay
from offab.accumulation.row_weights import RowWeights
from offab.accumulation.statistics import UncoveredMass
from offab.accumulation.user_counts import UserContextCounts
from offab.propensity.history import RequestHistory
from offab.propensity.logged import LoggedPropensities, TargetPolicy
from offab.propensity.logging_policy import UnknownLogging, divide_or_zero
from offab.propensity.mixture import Mixture
from offab.propensity.policy import PolicyPropensities
from offab.reward.predictions import RewardPredictions


class CandidateWeights(NamedTuple):
    rows: RowWeights
    exposure: ExposureResult | None  # None without a reward model
    replay: Replay | None = None  # None unless repeats change the response

    @property
    def row_ratios(self) -> np.ndarray | None:
        return self.replay.row_ratios if self.replay else None


class WeightCalculator:
    """Weights policies against one logging policy, for one response and its predictions.

    Attributes:
        baseline: The baseline's weights.
        baseline_relevance: The expected relevance of the baseline's item, with shape (contexts,
            positions); None without a reward model. If the baseline's marginals aren't known, it
            is the mean over the context's items.
        replayer: None unless `history` is given, and then so is `baseline_replay`.

    Raises:
        InputError: estimators.weights needs more than is known of the baseline.
    """

    def __init__(
        self,
        logging: LoggingTables,
        predictions: RewardPredictions,
        counts: UserContextCounts,
        plan: EstimationPlan,
        history: RequestHistory | None = None,
    ) -> None:
        """With `history`, each policy is replayed under the response's repeat curve."""
        self.replayer: PolicyReplayer | None = None
        self.baseline_replay: Replay | None = None
        if history:
            predictions = predictions.with_repeats(history)
            self.replayer = PolicyReplayer(
                logging.policy.block, history, predictions, counts.sample_weight
            )
            self.baseline_replay = self.replayer.logged
            declared = logging.policy.baseline.propensities
            if declared and not isinstance(logging.policy, UnknownLogging):
                self.baseline_replay = self.replayer.replay_policy(declared)
        self.logging_policy, self.predictions, self.counts = logging.policy, predictions, counts
        self._logging, self._weight_kind = logging, plan.weight_kind
        relevance, block = predictions.relevance, logging.policy.block
        key = ResponseKey(predictions.response.name, uses_model=relevance is not None)
        self.plan = plan.responses[key]
        self._exposure_calculator: ExposureCalculator | None = None
        self._baseline_exposure: ExposureResult | None = None
        self.baseline_relevance: np.ndarray | None = None
        if relevance is not None:
            examination = predictions.summary.examination
            calculator = self._exposure_calculator = ExposureCalculator(
                logging, examination, counts.totals, self.plan, plan.reported.cap
            )
            means = block.actions.sum_by_context(relevance) / np.diff(block.actions.offsets)
            default = np.repeat(means.astype(np.float32)[:, None], block.position_count, axis=1)
            if baseline := logging.policy.baseline.propensities:
                relevance = self._select_relevance(self.baseline_replay)
                self._baseline_exposure = calculator.compute_exposure(baseline, relevance, default)
                default = self._baseline_exposure.expected_relevance
            self.baseline_relevance = default
        self.baseline = self._compute_baseline_weights()

    def compute_weights(self, candidate: TargetPolicy) -> CandidateWeights:
        """Raises InputError if estimators.weights needs more than is known of the candidate."""
        exposure = replay = None
        if isinstance(candidate, PolicyPropensities) and self._exposure_calculator:
            assert self.baseline_relevance is not None
            replay = self._replay_candidate(candidate)
            exposure = self._exposure_calculator.compute_exposure(
                candidate, self._select_relevance(replay), self.baseline_relevance
            )
        if exposure and not self.plan.uses_slate_weights:
            rows = self._select_item_weights(exposure)
        else:
            rows = self._to_row_weights(self._compute_dense_weights(candidate), exposure)
        row_contexts = self.logging_policy.block.contexts.index_by_row
        rows = rows.apply_fallback(candidate.fallback, self.baseline, row_contexts)
        return CandidateWeights(rows, exposure, replay)

    def add_baseline_mass(
        self, uncovered: UncoveredMass, reference: ExposureResult | None = None
    ) -> UncoveredMass:
        """Add the uncovered mass of `reference`, or by default of the baseline.

        The baseline has some where another arm served the log.
        """
        exposure = reference or self._baseline_exposure
        if not (exposure and self.plan.is_uncovered_mass_exact):
            return uncovered
        baseline = exposure.uncovered
        return replace(
            uncovered, mass=uncovered.mass + baseline.mass, value=uncovered.value + baseline.value
        )

    def _replay_candidate(self, candidate: PolicyPropensities) -> Replay | None:
        if not (self.replayer and self.baseline_replay):
            return None
        return self.replayer.replay_candidate(candidate, self.baseline_replay)

    def _select_relevance(self, replay: Replay | None) -> np.ndarray:
        assert self.predictions.relevance is not None
        return replay.relevance if replay else self.predictions.relevance

    def _select_item_weights(self, exposure: ExposureResult) -> RowWeights:
        rows = exposure.rows
        if self.plan.is_uncovered_mass_exact:
            return rows
        return replace(rows, contrast=np.zeros(len(rows.weight)), covered_value=None)

    def _to_row_weights(self, weight: np.ndarray, exposure: ExposureResult | None) -> RowWeights:
        """Without `exposure`, dm is the same for all policies and cancels, so it is taken as 0."""
        direct_value = exposure.rows.direct_value if exposure else np.zeros_like(self.counts.totals)
        return RowWeights.from_dense(weight, direct_value)

    def _compute_dense_weights(self, candidate: TargetPolicy) -> np.ndarray:
        if self.plan.uses_slate_weights:
            if isinstance(candidate, PolicyPropensities):
                return self._compute_slate_weights(Mixture.from_policy(candidate), "the candidate")
            return self._compute_slate_weights(candidate, "the candidate")
        if self._weight_kind == "position_based":
            requirement = "every item's probability"
            raise make_weight_kind_error(self._weight_kind, requirement, "the candidate")
        propensities = candidate.compute_row_propensities()
        weight = divide_or_zero(propensities, self.logging_policy.row_propensities)
        return np.minimum(weight, MAX_WEIGHT)

    def _compute_baseline_weights(self) -> RowWeights:
        baseline, exposure = self.logging_policy.baseline, self._baseline_exposure
        weight = baseline.row_weights
        if self.plan.uses_slate_weights:
            if baseline.mixture and not baseline.is_logging_policy:
                weight = self._compute_slate_weights(baseline.mixture, "production", default=weight)
        elif exposure and not (baseline.is_logging_policy and self._logging.draw_counts.any()):
            # Computed as a candidate's is, so that a copy of the baseline has a gain of exactly 0.
            return self._select_item_weights(exposure)
        if exposure and self.plan.is_uncovered_mass_exact:
            return exposure.rows.with_dense_weights(weight)
        rows = self._to_row_weights(weight, exposure)
        if exposure or self.predictions.relevance is None:
            return rows
        row_values = rows.weight * self.predictions.prediction[rows.nonzero_rows]
        return replace(rows, row_direct_value=row_values)

    def _compute_slate_weights(
        self,
        policy: Mixture | LoggedPropensities,
        policy_label: str,
        default: np.ndarray | float = 0,
    ) -> np.ndarray:
        """An unknown weight is `default` for a response to a whole slate, and else an error."""
        calculator = self._logging.slate_weights[self.plan.slate_level]
        if self.plan.estimator == "is_lists":
            weight = calculator.compute_weights(policy)
            return np.where(np.isnan(weight), default, weight)
        assert self._weight_kind
        calculator.slates.require_complete(self._weight_kind)
        if np.isnan(weight := calculator.compute_weights(policy)).any():
            policies = f"production and of {policy_label}"
            raise make_weight_kind_error(self._weight_kind, "the scores", policies)
        return weight
