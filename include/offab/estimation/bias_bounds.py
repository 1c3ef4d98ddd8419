"""The bias that each assumption may add to the gate's estimate (docs/method.md, "The interval").

Every value is in units of the response, as a mean over the log's rows.
"""

import math
from dataclasses import dataclass

import numpy as np

from offab.reward.summary import ExaminationModel, ResponseSummary
from offab.stats.constants import (
    EXTRAPOLATION_ERROR,
    HIDDEN_COMPETITION,
    HIDDEN_SIGNAL_EFFECT,
    INTERACTION_ERROR,
    ITEM_ERROR,
    UNSCORED_RANK_FACTOR,
)
from offab.stats.intervals import Z_95, BiasBound, UpliftEstimate

# These names appear in a result's `biases`.
REWARD_MODEL_BOUND = "reward model"
INTERACTION_BOUND = "interactions within a list"
HIDDEN_SIGNAL_BOUND = "signals that only production had"
POSITION_BIAS_BOUND = "position bias"
RANK_SLOPE_BOUND = "the value of production's ranking"
UNSEEN_ITEMS_BOUND = "unseen items"
UNCOVERED_MASS_BOUND = "too rare to check"
# The bounds whose size is assumed, and which online results therefore calibrate.
CALIBRATED_BOUNDS = frozenset(
    (
        REWARD_MODEL_BOUND,
        INTERACTION_BOUND,
        HIDDEN_SIGNAL_BOUND,
        POSITION_BIAS_BOUND,
        RANK_SLOPE_BOUND,
    )
)
# The precision of probabilities. It keeps a copy of the baseline from winning on rounding error.
PROBABILITY_TOLERANCE = 1e-6


@dataclass(frozen=True)
class RewardRange:
    """A response's moments and range on the log, which bound its mean on unobserved items."""

    mean: float
    root_mean_square: float
    minimum: float
    maximum: float
    sign: int  # 1 if more is better, otherwise -1

    @property
    def worst_mean(self) -> float:
        """The worst value: the mean moved by one root mean square, within the range.

        It is 0 for clicks or sales. A mean of many rows is never as extreme as a single row.
        """
        return min(max(self.mean - self.sign * self.root_mean_square, self.minimum), self.maximum)

    @property
    def worst_and_best(self) -> tuple[float, float]:
        """The ends of the range, the worse one first."""
        return (self.minimum, self.maximum) if self.sign > 0 else (self.maximum, self.minimum)

    def compute_bound(self, name: str, mass: float, predicted_value: float) -> BiasBound:
        """Return the worst-case bound for probability `mass` that was given `predicted_value`.

        It runs from `worst_mean` to twice the larger of the prediction and the log's mean.
        """
        magnitude = abs(self.mean) if self.minimum == 0 else self.root_mean_square
        upside = min(
            abs(mass * self.worst_and_best[1] - predicted_value),
            max(abs(predicted_value), mass * magnitude),
        )
        downside = abs(mass * self.worst_mean - predicted_value)
        return BiasBound.from_endpoints(
            name, -self.sign * downside, self.sign * upside, is_worst_case=True
        )


def compute_reward_model_bound(
    uncovered_value: float,
    excess_value: float,
    model_error: float,
    item_error: float,
    value_by_item: np.ndarray,
) -> BiasBound:
    """Bound the reward model's error on the value that the cap leaves out.

    Args:
        uncovered_value: The magnitude of that predicted value.
        excess_value: Its difference from the same mass at the log's mean response. The larger it
            is, the more an error in the model's slope matters.
        model_error: The model's relative error.
        item_error: The relative deviation of an item's own effect.
        value_by_item: `uncovered_value` by bucket of items. Errors cancel over many items but not
            over a few, which the Herfindahl index measures.
    """
    herfindahl_index = 0.0
    if value_by_item.any():
        herfindahl_index = float(value_by_item @ value_by_item) / value_by_item.sum() ** 2
    item_deviation = uncovered_value * item_error * math.sqrt(herfindahl_index)
    # The link is logarithmic, so an error in the slope compounds as the predicted gain grows.
    extrapolated_value = abs(excess_value)
    if 0 < excess_value < uncovered_value:
        extrapolated_value = -uncovered_value * math.log1p(-excess_value / uncovered_value)
    shared_error = max(uncovered_value * model_error, EXTRAPOLATION_ERROR * extrapolated_value)
    deviation = math.hypot(shared_error, item_deviation)
    return BiasBound.from_standard_deviation(REWARD_MODEL_BOUND, deviation)


def compute_hidden_signal_bound(
    uncovered_value: float, excess_value: float, sign: int
) -> BiasBound:
    """Allow for the logging policy having excluded items on features that the reward model lacks.

    Those items may be worse than predicted by HIDDEN_SIGNAL_EFFECT, or no better than logged ones
    despite `excess_value`.
    """
    shortfall = max(HIDDEN_SIGNAL_EFFECT * uncovered_value, sign * excess_value)
    return BiasBound.from_endpoints(HIDDEN_SIGNAL_BOUND, -sign * shortfall)


def compute_position_bias_bound(
    transferred_value: np.ndarray, examination: ExaminationModel, use_model_prior: bool
) -> BiasBound:
    """Propagate the examination factors' error to the estimate, by the delta method.

    Args:
        transferred_value: For each position, the value that pooling transfers to it from the
            others. Once centred, it is the estimate's gradient in the log examination factors.
        examination: Its `information` comes from the log's randomness alone.
        use_model_prior: Also count an assumed prior as evidence. A declared one always counts.
    """
    exposure = examination.exposure
    gradient = transferred_value - transferred_value.sum() * exposure / exposure.sum()
    has_prior = use_model_prior or examination.source == "declared"
    prior_precision = examination.prior_precision if has_prior else np.eye(len(gradient))
    variance = gradient @ np.linalg.solve(examination.information + prior_precision, gradient)
    return BiasBound.from_standard_deviation(POSITION_BIAS_BOUND, math.sqrt(max(variance, 0)))


def compute_rank_slope_bound(uncovered_value: float, examination: ExaminationModel) -> BiasBound:
    """Bound the error of extrapolating the rank slope to the value that the cap leaves out.

    Those items rank UNSCORED_RANK_FACTOR times lower than the slate's last item, and replace items
    that are halfway down it.
    """
    log_rank_difference = math.log(2 * UNSCORED_RANK_FACTOR)
    slope_error = math.hypot(examination.rank_slope_error, examination.item_slope_error)
    deviation = uncovered_value * slope_error * log_rank_difference
    return BiasBound.from_standard_deviation(RANK_SLOPE_BOUND, deviation)


def compute_interaction_bound(
    moved_share: float, reward_range: RewardRange, measured: tuple[float, float] | None
) -> BiasBound:
    """Bound the effect that a slate's items have on each other, as a normal posterior.

    Args:
        moved_share: The share of the baseline's exposure that the candidate gives to other items,
            less the uncovered mass, whose error the reward model's bound includes. It scales the
            prior.
        measured: The effect's first-order estimate and its variance, if the log has random slates.
    """
    # A response that hardly varies about its mean can't depend much on the other items.
    squared_mean = reward_range.mean**2
    squared_scale = min(squared_mean, max(reward_range.root_mean_square**2 - squared_mean, 0))
    mean, variance = 0.0, (INTERACTION_ERROR * moved_share) ** 2 * squared_scale
    if measured and variance:
        estimate, noise = measured
        shrinkage = variance / (variance + noise)
        mean, variance = shrinkage * estimate, shrinkage * noise
    # The estimate is of first order, so it may be off by half.
    margin = Z_95 * math.sqrt(variance) + abs(mean) / 2
    return BiasBound.from_endpoints(INTERACTION_BOUND, mean - margin, mean + margin)


def compute_competition_bound(
    gain_by_position: np.ndarray, summary: ResponseSummary, rate: float, is_worst_case: bool
) -> tuple[float, BiasBound]:
    """Return the gain lost at lower positions at the measured `rate`, and the bound that remains.

    The rate is a first-order estimate, so the bound allows for an error of half the loss.
    """
    responses_below = summary.examination.responses_below
    measured_loss = float(gain_by_position @ np.minimum(rate * summary.mean * responses_below, 1))
    hidden_loss = HIDDEN_COMPETITION * float(
        gain_by_position @ np.minimum(summary.response_rate * responses_below, 1)
    )
    endpoints = -hidden_loss - measured_loss / 2, measured_loss / 2
    bound = BiasBound.from_endpoints("competing responses", *endpoints, is_worst_case=is_worst_case)
    return measured_loss, bound


def compute_drift_bound(drift: UpliftEstimate) -> BiasBound:
    """Add a significant `drift` on both sides.

    The drift is the weighted mean of the predictions less the direct method's value. Its
    expectation is 0 if the logging policy is as declared.
    """
    size = abs(drift.value) if drift.is_significant() else 0.0
    return BiasBound("unexplained by production's declaration", -size, size, is_worst_case=True)


def compute_pooling_bound(contrast: UpliftEstimate) -> BiasBound:
    """Keep a proof from relying on a pooling `contrast` whose 95% interval excludes 0.

    Such a contrast may still be too weak to fail the batch's pooling test.
    """
    size = contrast.value if contrast.low > 0 or contrast.high < 0 else 0.0
    return BiasBound.from_endpoints("pooling over positions", size, is_worst_case=True)


def compute_shared_draws_bound(relative_variance: float, level: float) -> BiasBound:
    """Bound the Monte Carlo error of probabilities that many users share, and rounding error.

    `relative_variance` is relative to the square of the metric's `level`.
    """
    deviation = abs(level) * math.sqrt(relative_variance + PROBABILITY_TOLERANCE**2)
    return BiasBound.from_standard_deviation("shared draws", deviation)


def compute_cached_lists_bound(
    variance: float, users_per_draw: float, reward_range: RewardRange
) -> BiasBound:
    """Add the design effect of cached lists to the estimate's `variance`.

    The users who share one draw also share the reward model's error on its items.
    """
    response_variance = reward_range.root_mean_square**2 - reward_range.mean**2
    correlation = 0.0
    if response_variance > 0:
        correlation = min((ITEM_ERROR * reward_range.mean) ** 2 / response_variance, 1)
    deviation = math.sqrt(variance * correlation * (users_per_draw - 1))
    return BiasBound.from_standard_deviation("cached lists", deviation)
