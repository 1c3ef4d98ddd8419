"""What a sample of the log shows about one response, before the whole log is accumulated."""

import math
from dataclasses import dataclass

import numpy as np

from offab.results import PositionBiasSource
from offab.reward.repeat_curve import RepeatCurve
from offab.stats.constants import (
    FEW_POLICIES,
    FITTING_ERROR,
    ITEM_ERROR,
    MIN_PROOF_CAP,
    MIN_RANKING_CAP,
    RESPONSES_PER_WEIGHT,
)
from offab.stats.weight_histogram import WEIGHT_BIN_EDGES


@dataclass(frozen=True)
class ExaminationModel:
    """The position-based model: expected response = item's relevance x position's examination."""

    by_position: np.ndarray  # the examination factors
    row_shares: np.ndarray  # by position: its share of the log's rows
    # (positions, positions): the Fisher information on the factors' logarithms, from the logging
    # policy's randomness alone.
    information: np.ndarray
    prior_precision: np.ndarray  # of the same logarithms, before that information
    rank_slope_error: float  # one standard deviation; see reward/position_bias.py
    source: PositionBiasSource
    item_slope_error: float = 0  # a further error of the rank slope, from the items' own effects

    @property
    def exposure(self) -> np.ndarray:
        """By position: the examination that an item gets there, per row of the log."""
        return self.by_position * self.row_shares

    @property
    def responses_below(self) -> np.ndarray:
        """By position: the responses expected lower in the slate, in units of the mean response."""
        shares = self.exposure / self.exposure.sum()
        return (1 - np.cumsum(shares)).clip(0) / np.maximum(self.row_shares, 1e-12)


@dataclass(frozen=True)
class ResponseSummary:
    """One response's statistics on the reward model's training sample."""

    mean: float
    response_rate: float  # the share of rows with a non-zero response
    effective_response_count: float  # Kish's effective size of the sample's responses
    log_to_sample_ratio: float  # of their row counts
    is_signed: bool
    examination: ExaminationModel
    # The factor for the predicted relevance of items that weren't logged; None unless the logging
    # policy's scores are hidden. It is below 1 if the model rates that policy below random.
    unlogged_item_scale: float | None = None
    # Both are None unless the log shows such an effect; see reward/offsets.py.
    repeat_curve: RepeatCurve | None = None
    arm_factors: np.ndarray | None = None  # by arm
    # The policies whose scores are features of the model, with near duplicates counted once.
    distinct_policy_count: float = math.inf
    item_error: float = ITEM_ERROR  # the deviation of an item's own effect; larger if so measured
    effective_item_count: float = math.inf  # Kish's, of the items' shares of the sample's rows

    def compute_model_error(self, assumed_error: float) -> float:
        """Return the reward model's relative error, as one standard deviation.

        It combines `assumed_error`, which grows if few policies supply features, the fitting error,
        and the error that `unlogged_item_scale` reveals. It is at least the error of the logged
        items' mean effect, which sets the level of all predictions.
        """
        assumed_error *= math.sqrt(1 + FEW_POLICIES / max(self.distinct_policy_count, 1))
        fitting_error = FITTING_ERROR / math.sqrt(max(self.effective_response_count, 1))
        level_error = self.item_error / math.sqrt(self.effective_item_count)
        observed_error = 1 / (self.unlogged_item_scale or 1) - 1
        return max(math.hypot(assumed_error, fitting_error, min(observed_error, 1)), level_error)

    def compute_caps(self, assumed_error: float) -> tuple[float, float]:
        """Return the ranking cap, and the proof cap: the largest weight that the log can check.

        Capping leaves a share m of a candidate to the model. With n responses, that adds the
        squared bias (error m)**2, and the capped rows keep a variance near m cap / n. Their sum is
        least near cap = error**2 m n, which is evaluated at m = 1/2.
        """
        response_count = self.effective_response_count * self.log_to_sample_ratio
        proof_cap = max(response_count / RESPONSES_PER_WEIGHT, MIN_PROOF_CAP)
        optimal_cap = self.compute_model_error(assumed_error) ** 2 * response_count / 2
        ranking_cap = max(min(optimal_cap, proof_cap), MIN_RANKING_CAP)
        return _round_down_to_bin_edge(ranking_cap), _round_down_to_bin_edge(proof_cap)


def _round_down_to_bin_edge(cap: float) -> float:
    """A weight histogram gives exact moments only for caps that are bin edges."""
    return max(edge for edge in WEIGHT_BIN_EDGES if edge <= cap)
