"""The statistics of the gate's estimator: a candidate against the baseline, on one response."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from offab.accumulation.exposure import ExposureResult
from offab.accumulation.gains import BaselineValues, GainCalculator, PolicyValues
from offab.accumulation.interactions import InteractionInputs
from offab.accumulation.offset_gradients import OffsetGradients, compute_offset_gradients
from offab.accumulation.row_weights import RowWeights
from offab.accumulation.slices import SliceAccumulator
from offab.accumulation.statistics import PAIRED_COLUMNS, TOP_ROW_COUNT, ResponseStatistics
from offab.accumulation.weights import CandidateWeights, WeightCalculator
from offab.kernels.jit import kernel
from offab.stats.clustered import Term
from offab.stats.weight_histogram import WeightHistogram

_PAIRED_TERMS = list(map(Term, PAIRED_COLUMNS))


class PairedSums(NamedTuple):
    by_user: dict[Term, np.ndarray]
    statistics: ResponseStatistics
    slices: dict[str, np.ndarray]  # see SliceAccumulator; empty against a reference
    compute_row_gains: Callable[[], np.ndarray]  # times the sample weight


class PolicySums(NamedTuple):
    """The sums of one policy that don't depend on what it is compared with."""

    values: PolicyValues
    exposure: ExposureResult | None
    gradients: OffsetGradients


class Reference(NamedTuple):
    """A policy with which candidates are compared: the baseline, or a candidate's reference."""

    sums: PolicySums
    values: BaselineValues


class PairedAccumulator:
    """Rows outside the evaluation subset have a sample weight of 0 in `calculator.counts`."""

    def __init__(
        self,
        calculator: WeightCalculator,
        arm_indices: np.ndarray | None,
        interactions: InteractionInputs | None,
        slice_accumulators: Mapping[str, SliceAccumulator],
    ) -> None:
        self._arm_indices, self._slice_accumulators = arm_indices, slice_accumulators
        predictions, counts = calculator.predictions, calculator.counts
        self._calculator, self._plan = calculator, calculator.plan
        self._gain_calculator = GainCalculator(
            calculator.logging_policy.block, counts, predictions, self._plan.caps, interactions
        )
        self._is_evaluated = counts.sample_weight != 0
        self._row_count = int(np.count_nonzero(self._is_evaluated))
        self._rewards = predictions.reward * counts.sample_weight
        self._max_reward = float(np.abs(self._rewards).max())
        self._response_count = round(predictions.unit_shares @ (self._rewards != 0))
        self._baseline = self.build_reference(
            CandidateWeights(calculator.baseline, None, calculator.baseline_replay)
        )
        self._baseline_slices = self._sum_slice_groups(self._baseline.sums.values)

    def build_reference(self, weights: CandidateWeights) -> Reference:
        sums = self._sum_policy(weights)
        return Reference(sums, self._gain_calculator.build_baseline(sums.values))

    def compute_sums(
        self, weights: CandidateWeights, reference: Reference | None
    ) -> tuple[PairedSums, PairedSums | None]:
        """Return a candidate's sums against the baseline, and against any `reference`."""
        sums = self._sum_policy(weights)
        histogram, rows = self._build_histogram(weights.rows), weights.rows
        top_rows = _find_top_rows(rows.nonzero_rows, rows.weight, self._rewards, self._max_reward)

        def compare_with(other: Reference, slices: dict[str, np.ndarray]) -> PairedSums:
            def compute_row_gains() -> np.ndarray:
                compute_row_values = self._gain_calculator.compute_row_values
                return compute_row_values(sums.values) - compute_row_values(other.sums.values)

            gains = self._gain_calculator.compute_gains(sums.values, other.values)
            gradients = sums.gradients - other.sums.gradients
            uncovered = interaction_moments = None
            if sums.exposure:
                uncovered = self._calculator.add_baseline_mass(
                    sums.exposure.uncovered, other.sums.exposure
                )
            if sums.values.cross_terms is not None:
                by_user = sums.values.cross_terms - other.sums.values.cross_terms
                interaction_moments = np.array([by_user.sum(), by_user @ by_user])
            statistics = ResponseStatistics(
                estimator=self._plan.estimator,
                caps=self._plan.caps,
                weight_histogram=histogram,
                implied_variance=gains.implied_variance,
                by_position=gains.by_position,
                top_rows=top_rows,
                moved_weight=gains.moved_weight,
                response_count=self._response_count,
                uncovered=uncovered,
                is_uncovered_mass_exact=self._plan.is_uncovered_mass_exact,
                repeat_gradient=gradients.by_count,
                arm_gradient=gradients.by_arm,
                interaction_moments=interaction_moments,
            )
            by_term = dict(zip(_PAIRED_TERMS, gains.by_user, strict=True))
            return PairedSums(by_term, statistics, slices, compute_row_gains)

        slices = {
            name: self._slice_accumulators[name].compute_sums(values - self._baseline_slices[name])
            for name, values in self._sum_slice_groups(sums.values).items()
        }
        against_reference = compare_with(reference, {}) if reference else None
        return compare_with(self._baseline, slices), against_reference

    def _sum_slice_groups(self, values: PolicyValues) -> dict[str, np.ndarray]:
        weights = values.weights
        return {
            name: slices.sum_by_group(
                weights.direct_value, weights.nonzero_rows, values.corrections
            )
            for name, slices in self._slice_accumulators.items()
        }

    def _sum_policy(self, weights: CandidateWeights) -> PolicySums:
        return PolicySums(
            self._gain_calculator.compute_values(weights.rows, weights.row_ratios),
            weights.exposure,
            compute_offset_gradients(self._calculator, weights, self._arm_indices),
        )

    def _build_histogram(self, rows: RowWeights) -> WeightHistogram:
        weight = rows.weight
        if self._row_count < len(self._is_evaluated):
            weight = weight[self._is_evaluated.take(rows.nonzero_rows)]
        return WeightHistogram.from_weights(weight, zero_count=self._row_count - len(weight))


@kernel
def _find_top_rows(
    rows: np.ndarray, weight: np.ndarray, rewards: np.ndarray, max_reward: float
) -> np.ndarray:
    """Return up to TOP_ROW_COUNT (weight, reward) with the largest non-zero product in magnitude.

    `max_reward` bounds the magnitude of `rewards`, so that most of them needn't be read.
    """
    top_rows, magnitudes = np.empty((TOP_ROW_COUNT, 2)), np.zeros(TOP_ROW_COUNT)
    count, smallest, threshold = 0, 0, 0.0
    for index in range(len(rows)):
        if weight[index] * max_reward <= threshold:
            continue
        reward = rewards[rows[index]]
        if abs(weight[index] * reward) > threshold:
            top_rows[smallest, 0], top_rows[smallest, 1] = weight[index], reward
            magnitudes[smallest] = abs(weight[index] * reward)
            count, smallest = min(count + 1, TOP_ROW_COUNT), int(magnitudes.argmin())
            threshold = magnitudes[smallest]
    return top_rows[:count]
