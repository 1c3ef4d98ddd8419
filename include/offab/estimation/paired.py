"""The gate's estimate of a candidate's change in one response (docs/method.md, "The estimate").

    mean(dm of the candidate - dm of the baseline) + mean((min(w, c) - min(u, c)) (r - q))

accumulation/gains.py sums this expression by user as the columns GAINS, at two caps c. This module
takes its mean, and adds the variance and the bias bounds. The best estimate uses the reward model
for what the cap leaves out, and for items outside the logging policy's pool. The proof uses the
larger cap, and the worst case for all of those.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from offab.accumulation.statistics import CONTRAST, DRIFTS, GAINS, WEIGHT_GAPS, ResponseStatistics
from offab.estimation import bias_bounds, offset_bounds
from offab.estimation.bias_bounds import PROBABILITY_TOLERANCE, RewardRange
from offab.reward.repeat_curve import RepeatCurve
from offab.reward.summary import ResponseSummary
from offab.stats.clustered import ClusteredSums, Term
from offab.stats.constants import MODEL_ERROR_THRESHOLD
from offab.stats.intervals import Z_95, BiasBound, UpliftEstimate
from offab.stats.linearized import LinearizedValue

# Indices into `ResponseStatistics.caps`, and into everything else that is kept for each cap.
RANKING_CAP_INDEX, PROOF_CAP_INDEX = 0, 1


class PredictedMass(NamedTuple):
    """Part of a candidate's probability and its predicted response, both as means over rows."""

    mass: float
    value: float


class ModelErrorMeasurement(NamedTuple):
    """The reward model's relative error on the mass between the two caps."""

    value: float
    standard_error: float  # infinite if there is no such mass


@dataclass(frozen=True)
class ResponseChange:
    """The candidate's response less the baseline's, as a mean over rows."""

    mean: LinearizedValue
    # The variance that the weights imply, beyond the variance by user. It accounts for rows with
    # a large weight that had no response.
    extra_variance: float = 0
    bounds: tuple[BiasBound, ...] = ()


@dataclass(frozen=True)
class PairedEstimator:
    """Compares one candidate with the baseline on one response."""

    sums: ClusteredSums
    response: str
    statistics: ResponseStatistics
    summary: ResponseSummary
    reward_range: RewardRange
    model_error: float  # relative; the assumed one, or the batch's measured one if that is larger
    competition_rate: float
    monte_carlo_variance: float  # relative to the squared mean response
    users_per_draw: float  # above 1 if the logged lists are cached
    is_randomized: bool  # whether the logging policy is
    has_slate_weights: bool  # cascade or whole-list weights, which already account for competition
    arms: offset_bounds.ArmAssessment | None
    # The log's repeat curves; empty if the weights span all of a user's requests.
    repeat_curves: Sequence[RepeatCurve]

    @property
    def has_model(self) -> bool:
        return self.statistics.estimator in ("dr_pooled", "dr_paired")

    @property
    def moved_share(self) -> float:
        """The share of the baseline's exposure that the candidate gives to other items."""
        return max(self.statistics.moved_weight / self.sums.row_count, 0.0)

    def get_cap(self, cap_index: int) -> float:
        return self.statistics.caps[cap_index]

    def compute_gain(self, cap_index: int) -> LinearizedValue:
        """Return the doubly robust difference in this module's formula, before any correction."""
        return self._compute_mean(GAINS[cap_index])

    def estimate_best(self, cap_index: int) -> ResponseChange:
        """Return the best estimate at one cap. Without a reward model, it equals the proof."""
        if not self.has_model:
            return self.estimate_proof()
        uncovered = self.statistics.uncovered
        assert uncovered
        model_error = self.summary.compute_model_error(self.model_error)
        measured = self.measure_model_error()
        if UpliftEstimate(*measured, self._degrees_of_freedom).is_significant():
            model_error = max(model_error, abs(measured.value))
        # The model predicts what the cap leaves out, and the items outside the logging pool.
        capped, outside = self.compute_uncovered_mass(cap_index), self.outside
        magnitude = self._compute_magnitude(capped) + self._compute_magnitude(outside)
        excess_value = self._compute_excess(capped) + self._compute_excess(outside)
        examination = self.summary.examination
        bounds = [
            self.reward_range.compute_bound(bias_bounds.UNSEEN_ITEMS_BOUND, *self.unlisted),
            bias_bounds.compute_reward_model_bound(
                magnitude,
                excess_value,
                model_error,
                self.summary.item_error,
                uncovered.value_by_item_bucket[cap_index],
            ),
            bias_bounds.compute_rank_slope_bound(magnitude, examination),
        ]
        if len(examination.by_position) > 1 and not self.has_slate_weights:
            checked_share = max(self.moved_share - capped.mass - self.unseen.mass, 0)
            bounds.append(
                bias_bounds.compute_interaction_bound(
                    checked_share, self.reward_range, self._measure_interaction()
                )
            )
        # The logging policy's scores are unknown outside its pool, or else on every unlogged item.
        unscored = self._compute_magnitude(outside), self._compute_excess(outside)
        if self.summary.unlogged_item_scale:
            unscored = magnitude, excess_value
        bounds.append(bias_bounds.compute_hidden_signal_bound(*unscored, self.reward_range.sign))
        return self._build_change(cap_index, bounds, is_proof=False)

    def estimate_proof(self) -> ResponseChange:
        """Return the estimate at the larger cap, with the worst case for what that leaves out."""
        uncovered = self.compute_uncovered_mass(PROOF_CAP_INDEX, use_upper_bound=True)
        bounds = [
            self.reward_range.compute_bound(bias_bounds.UNCOVERED_MASS_BOUND, *uncovered),
            self.reward_range.compute_bound(bias_bounds.UNSEEN_ITEMS_BOUND, *self.unseen),
            bias_bounds.compute_pooling_bound(self.pooling_contrast),
        ]
        return self._build_change(PROOF_CAP_INDEX, bounds, is_proof=True)

    def _build_change(
        self, cap_index: int, bounds: list[BiasBound], is_proof: bool
    ) -> ResponseChange:
        """Add the corrections and the bounds that the best estimate and the proof share."""
        statistics, reward_range = self.statistics, self.reward_range
        gain, row_count = self.compute_gain(cap_index), self.sums.row_count
        variance = self._compute_variance(gain, statistics.implied_variance[cap_index])

        predicted_gain, weighted_prediction, gain_by_position = statistics.by_position / row_count
        if statistics.estimator == "dr_pooled":
            examination = self.summary.examination
            bounds.append(
                bias_bounds.compute_position_bias_bound(
                    predicted_gain - weighted_prediction, examination, use_model_prior=not is_proof
                )
            )
            # A pooled residual is recorded at the logged position, not at the candidate's, so the
            # residuals' total is redistributed in proportion to exposure.
            shares = examination.exposure / examination.exposure.sum()
            gain_by_position = predicted_gain + (gain_by_position - predicted_gain).sum() * shares

        competition_loss = 0.0
        if not (self.has_slate_weights or self.summary.is_signed):
            competition_loss, competition_bound = bias_bounds.compute_competition_bound(
                gain_by_position, self.summary, self.competition_rate, is_proof
            )
            bounds.append(competition_bound)

        drift = self._to_test_statistic(self._compute_mean(DRIFTS[RANKING_CAP_INDEX]))
        if statistics.is_uncovered_mass_exact or (self.has_model and drift.value > 0):
            bounds.append(bias_bounds.compute_drift_bound(drift))
        bounds += [
            bias_bounds.compute_shared_draws_bound(self.monte_carlo_variance, reward_range.mean),
            bias_bounds.compute_cached_lists_bound(variance, self.users_per_draw, reward_range),
        ]
        bounds += self._iter_offset_bounds(is_proof)

        # An empty position has no response. Where fewer responses are better, that isn't a gain.
        forgone = statistics.uncovered.forgone_value / row_count if statistics.uncovered else 0.0
        empty_correction = forgone if reward_range.sign * forgone < 0 else 0.0
        mean = gain - competition_loss + empty_correction
        return ResponseChange(mean, variance - gain.variance, tuple(bounds))

    def _iter_offset_bounds(self, is_proof: bool) -> Iterator[BiasBound]:
        statistics, summary, row_count = self.statistics, self.summary, self.sums.row_count
        if summary.repeat_curve and statistics.repeat_gradient is not None:
            gradient = statistics.repeat_gradient / row_count
            yield offset_bounds.compute_repeat_bound(gradient, summary.repeat_curve)
        elif self.repeat_curves:
            yield offset_bounds.compute_unreplayed_bound(self.repeat_curves, self.reward_range.mean)
        if self.arms and statistics.arm_gradient is not None:
            contrasts = self.arms.contrasts.get(self.response, {})
            gradient = statistics.arm_gradient / row_count
            yield offset_bounds.compute_arm_bound(
                gradient, self.arms, contrasts, summary.arm_factors, is_proof
            )
            yield offset_bounds.compute_unverified_arm_bound(gradient, self.arms, contrasts)

    def compute_uncovered_mass(
        self, cap_index: int, use_upper_bound: bool = False
    ) -> PredictedMass:
        """Return the probability that the cap leaves out, excluding unseen items.

        `use_upper_bound` adds 1.96 standard errors where the mass is estimated from the weights.
        """
        uncovered, row_count = self.statistics.uncovered, self.sums.row_count
        if uncovered and self.statistics.is_uncovered_mass_exact:
            return PredictedMass(
                float(uncovered.mass[cap_index]) / row_count,
                float(uncovered.value[cap_index]) / row_count,
            )
        z, deficit = Z_95 * use_upper_bound, self._estimate_weight_deficit(cap_index)
        mass = max(deficit.value + z * deficit.standard_error - self.unseen.mass, 0)
        if self.summary.is_signed or not self.has_model:
            return PredictedMass(mass, mass * self.reward_range.mean)
        value = self._to_test_statistic(-self._compute_mean(DRIFTS[cap_index]))
        return PredictedMass(
            mass, max(value.value + z * value.standard_error - self.unseen.value, 0)
        )

    @cached_property
    def unseen(self) -> PredictedMass:
        """The probability on items that the logging policy can't show, and its predicted value."""
        uncovered, row_count = self.statistics.uncovered, self.sums.row_count
        if uncovered and self.statistics.is_uncovered_mass_exact:
            return PredictedMass(
                uncovered.unseen_mass / row_count, uncovered.unseen_value / row_count
            )
        deficit = self._estimate_weight_deficit(PROOF_CAP_INDEX)
        histogram, cap = self.statistics.weight_histogram, self.get_cap(PROOF_CAP_INDEX)
        clipped_mass = histogram.compute_mean(math.inf) - histogram.compute_mean(cap)
        mass = deficit.value - clipped_mass * self.has_model
        is_significant = replace(deficit, value=mass).is_significant(PROBABILITY_TOLERANCE)
        if not (is_significant and mass > 0) or (self.has_model and not self.is_randomized):
            return PredictedMass(0.0, 0.0)
        drift = self._compute_mean(DRIFTS[PROOF_CAP_INDEX]).value
        return PredictedMass(mass, -drift * mass / deficit.value)

    @property
    def unlisted(self) -> PredictedMass:
        """The part of `unseen` that the reward model can't predict, and its imputed value."""
        if not (uncovered := self.statistics.uncovered):
            return self.unseen
        row_count = self.sums.row_count
        return PredictedMass(
            uncovered.unlisted_mass / row_count, uncovered.unlisted_value / row_count
        )

    @property
    def outside(self) -> PredictedMass:
        """The rest of `unseen`: known items that the logging policy can't show."""
        unseen, unlisted = self.unseen, self.unlisted
        if unseen.mass <= unlisted.mass:
            return PredictedMass(0.0, 0.0)
        return PredictedMass(unseen.mass - unlisted.mass, unseen.value - unlisted.value)

    @property
    def pooling_contrast(self) -> UpliftEstimate:
        """The per-position estimate less the pooled one; 0 under the position-based model."""
        return self._to_test_statistic(self._compute_mean(CONTRAST))

    def measure_model_error(self) -> ModelErrorMeasurement:
        """Compare the estimates at the two caps, relative to the value predicted between them."""
        magnitude = self._compute_uncovered_magnitude(RANKING_CAP_INDEX)
        magnitude -= self._compute_uncovered_magnitude(PROOF_CAP_INDEX)
        min_magnitude = PROBABILITY_TOLERANCE * self.reward_range.root_mean_square
        if not (self.has_model and magnitude > min_magnitude):
            return ModelErrorMeasurement(0.0, math.inf)
        difference = self.compute_gain(PROOF_CAP_INDEX) - self.compute_gain(RANKING_CAP_INDEX)
        implied_variance = float(np.diff(np.sqrt(self.statistics.implied_variance))[0] ** 2)
        standard_error = math.sqrt(self._compute_variance(difference, implied_variance))
        return ModelErrorMeasurement(difference.value / magnitude, standard_error / magnitude)

    @property
    def _degrees_of_freedom(self) -> float:
        return self.sums.effective_user_count - 1

    def _measure_interaction(self) -> tuple[float, float] | None:
        """Return the mean of the cross term in accumulation/interactions.py, and its variance."""
        if (moments := self.statistics.interaction_moments) is None:
            return None
        row_count = self.sums.row_count
        return float(moments[0]) / row_count, float(moments[1]) * self.users_per_draw / row_count**2

    def _compute_mean(self, column: str) -> LinearizedValue:
        return self.sums.compute_mean(Term(column, response=self.response))

    def _compute_variance(self, mean: LinearizedValue, implied_variance: float) -> float:
        """Return the variance by user, but at least the one implied for independent rows."""
        return max(mean.variance, implied_variance / self.sums.row_count**2)

    def _to_test_statistic(self, mean: LinearizedValue) -> UpliftEstimate:
        """Inflate the error of a mean that depends on the logged items, which a cache repeats."""
        standard_error = mean.standard_error * math.sqrt(self.users_per_draw)
        return UpliftEstimate(mean.value, standard_error, self._degrees_of_freedom)

    def _estimate_weight_deficit(self, cap_index: int) -> UpliftEstimate:
        """Return the baseline's mean capped weight less the candidate's, net of empty positions."""
        uncovered = self.statistics.uncovered
        empty_share = uncovered.empty_rows / self.sums.row_count if uncovered else 0.0
        return self._to_test_statistic(-self._compute_mean(WEIGHT_GAPS[cap_index]) - empty_share)

    def _compute_uncovered_magnitude(self, cap_index: int) -> float:
        return self._compute_magnitude(self.compute_uncovered_mass(cap_index))

    def _compute_excess(self, predicted: PredictedMass) -> float:
        """Return the predicted value, less that of the same mass at the log's mean response."""
        return predicted.value - predicted.mass * self.reward_range.mean

    def _compute_magnitude(self, predicted: PredictedMass) -> float:
        mass, value = predicted
        return mass * self.reward_range.root_mean_square if self.summary.is_signed else abs(value)


def estimate_batch_model_error(measurements: Iterable[ModelErrorMeasurement]) -> float:
    """Return the root mean square of the candidates' model errors, net of their noise.

    Their noise comes largely from the same rows and doesn't average out, so each is reduced by
    MODEL_ERROR_THRESHOLD standard errors.
    """
    usable = [entry for entry in measurements if 0 < entry.standard_error < math.inf]
    if not usable:
        return 0.0
    values, standard_errors = np.array(usable).T
    noise = MODEL_ERROR_THRESHOLD * standard_errors
    excess = np.average(values**2 - noise**2, weights=standard_errors**-2)
    return math.sqrt(max(excess, 0))
