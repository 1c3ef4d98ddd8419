"""Separates position bias from the logging policy's ranking (docs/method.md, "Position bias").

Responses decline down a slate for two reasons: examination, and the rank of the items there. The
*rank slope* d says how much is due to rank: relevance falls as ((rank + 1) / 2)**-d. A policy that
always puts an item at the same position can't tell the two apart, so the curve is declared, or
measured from the log's randomness, or assumed.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from offab.kernels import hashing
from offab.reward.features import TrainingSample
from offab.reward.summary import ExaminationModel
from offab.stats.constants import (
    CURVE_ALPHA,
    EXAMINATION_ERROR,
    HIDDEN_RANK_SLOPE,
    HIDDEN_SLOPE_DECAY,
    ITEM_ERROR,
    MIN_MEASURED_INFORMATION,
    RANK_SLOPE_ERROR,
)

_NEWTON_STEPS = 6


@dataclass(frozen=True)
class PositionProfile:
    """One response's means by position, on the training sample. Arrays have shape (positions,)."""

    row_shares: np.ndarray  # of the whole log
    response_shares: np.ndarray
    log_rates: np.ndarray  # the logarithm of the mean response
    log_ranks: np.ndarray  # the mean of `Features.log_rank`, centered
    # The error that the items' own effects give a rank slope that is fitted on this sample.
    item_slope_error: float
    response_count: int  # of the rows with a positive response

    @classmethod
    def from_sample(cls, sample: TrainingSample, response: np.ndarray) -> PositionProfile:
        """`response` has one value for each row of `sample`. Negative ones count as 0."""
        weights, totals, log_rank_totals = (
            np.bincount(sample.position, column * sample.sample_weight, len(sample.row_shares))
            for column in (1, response.clip(0), sample.features.log_rank)
        )
        # A pseudo-count of one mean response keeps a rare position's rate above 0.
        pseudo_count = totals.sum() / max(np.count_nonzero(response > 0), 1) or 1.0
        totals, mean = totals + pseudo_count, (totals.sum() or 1.0) / weights.sum()
        shares, log_ranks = totals / totals.sum(), log_rank_totals / np.maximum(weights, 1e-12)
        log_rates = np.log(totals / (weights + pseudo_count / mean))
        centered = np.where(weights > 0, log_ranks - np.average(log_ranks, weights=weights), 0)
        return cls(
            sample.row_shares,
            shares,
            log_rates,
            centered,
            _compute_item_slope_error(sample),
            int(np.count_nonzero(response > 0)),
        )

    @property
    def _centered_ranks(self) -> np.ndarray:
        return self.log_ranks - self.response_shares @ self.log_ranks

    @property
    def _rank_variance(self) -> float:
        return float(self.response_shares @ self._centered_ranks**2)

    def compute_rank_slope(self, examination: np.ndarray | float) -> float:
        """Return the rank slope that explains the part of the decline that `examination` leaves."""
        residuals = self.log_rates - np.log(examination)
        covariance = self.response_shares @ (self._centered_ranks * residuals)
        return float(-covariance / self._rank_variance) if self._rank_variance > 1e-9 else 0.0

    def contradicts(self, examination: np.ndarray) -> bool:
        """Return whether the curve falls clearly faster than the responses do.

        The logging policy would then put its worst items first, so the curve is more likely wrong.
        """
        information = self.response_count * self._rank_variance
        error = math.hypot(max(information, 1e-9) ** -0.5, self.item_slope_error, RANK_SLOPE_ERROR)
        return bool(special.ndtr(self.compute_rank_slope(examination) / error) < CURVE_ALPHA)

    def build_model(
        self, examination: np.ndarray, slope_error: float, *, is_declared: bool = False
    ) -> ExaminationModel:
        """Return a curve that is scaled to a mean of 1, with no evidence from randomness."""
        size = len(examination)
        # In a fitted curve, the items' own effects resemble position bias.
        curve_error = slope_error if is_declared else math.hypot(slope_error, self.item_slope_error)
        covariance = np.outer(self.log_ranks, self.log_ranks) * curve_error**2
        return ExaminationModel(
            by_position=examination / (examination @ self.row_shares),
            row_shares=self.row_shares,
            information=np.zeros((size, size)),
            prior_precision=np.linalg.inv(covariance + np.eye(size) * EXAMINATION_ERROR**2),
            rank_slope_error=slope_error,
            item_slope_error=self.item_slope_error,
            source="declared" if is_declared else "assumed",
        )


def _compute_item_slope_error(sample: TrainingSample) -> float:
    """Return the standard error of a rank slope, clustered by item, for effects of size ITEM_ERROR.

    It is near 0 if each item appears at many ranks. If everyone gets the same few items in the same
    order, the slope rests on those few items, however many rows there are.
    """
    log_ranks = sample.features.log_rank
    # The few rows that explore don't outweigh the logging policy's own slates in the fit.
    weights = sample.sample_weight * (log_ranks < math.log(len(sample.row_shares) / 2 + 0.75))
    if not weights.any():
        return 0.0
    centered = log_ranks - np.average(log_ranks, weights=weights)
    if (variation := float(weights @ centered**2)) < 1e-9 * weights.sum():
        return 0.0
    by_item = np.bincount(hashing.factorize(sample.features.items)[0], weights * centered)
    return ITEM_ERROR * float(np.linalg.norm(by_item)) / variation


def declare_examination(profile: PositionProfile, declared: np.ndarray) -> ExaminationModel:
    """Return the curve of `log.position_bias`.

    If it falls faster than the responses do, the logging policy would rank worse than chance. The
    curve is then more likely wrong, so the difference counts as its error.
    """
    slope_error = max(-profile.compute_rank_slope(declared), 0.0)
    return profile.build_model(declared, slope_error, is_declared=True)


def assume_examination(
    profile: PositionProfile, fitted: np.ndarray, policy_count: int, *, is_preferred: bool
) -> ExaminationModel:
    """Return the assumed curve, for a log without randomness.

    Args:
        fitted: The curve of a regression with a free effect for each position. It credits to the
            position whatever the scores don't explain, so it understates the rank slope.
        policy_count: The distinct policies whose scores that regression used.
        is_preferred: Whether more of this response is better. If not, the logging policy may rank
            its items in either direction, and only the error grows.
    """
    hidden_slope = HIDDEN_RANK_SLOPE / max(policy_count, 1) ** HIDDEN_SLOPE_DECAY
    # The rank can't explain more than the whole decline.
    remaining_slope = profile.compute_rank_slope(1.0) - profile.compute_rank_slope(fitted)
    shift = min(hidden_slope, max(remaining_slope, 0.0)) * is_preferred
    slope_error = math.hypot(RANK_SLOPE_ERROR, hidden_slope)
    return profile.build_model(fitted * np.exp(shift * profile.log_ranks), slope_error)


def measure_examination(
    prior: ExaminationModel, sample: TrainingSample, propensities: np.ndarray, response: np.ndarray
) -> ExaminationModel:
    """Update `prior` with a randomized log, and return the posterior mode.

    Given that an item got a response in some context, the probability that it was at position k is
    a(k) t(k) / sum(a t), where a is the logging propensity and t the position's exposure. The
    item's relevance cancels, so this conditional likelihood needs no reward model (Joachims,
    Swaminathan and Schnabel, 2017, use the same fact for swapped items). A declared curve is kept.

    Args:
        propensities: Shape (rows, positions): the logging policy's, for each row's item.
        response: By row. Only positive values are used.
    """
    rows = np.flatnonzero(response > 0)
    rows = rows[propensities[rows, sample.position[rows]] > 0]
    if not len(rows):
        return prior
    position, propensities = sample.position[rows], propensities[rows]
    counts = response[rows] * sample.sample_weight[rows]
    counts *= counts.sum() / (counts @ counts)  # they now sum to the effective size
    size, is_declared = len(prior.by_position), prior.source == "declared"
    observed, log_correction = np.bincount(position, counts, size), np.zeros(size)
    for _ in range(_NEWTON_STEPS):
        shares = propensities * (prior.exposure * np.exp(log_correction))
        shares /= shares.sum(axis=1, keepdims=True)
        expected = counts @ shares
        information = compute_information(shares, counts)
        if is_declared:
            break
        gradient = observed - expected - prior.prior_precision @ log_correction
        log_correction += np.linalg.solve(information + prior.prior_precision, gradient).clip(-1, 1)

    # Where ranks vary within a position, the responses measure the rank slope directly.
    log_ranks = sample.features.log_rank[rows]
    means = np.bincount(position, counts * log_ranks, size) / np.maximum(observed, 1e-12)
    slope_information = float(counts @ (log_ranks - means[position]) ** 2)
    slope_error = prior.rank_slope_error
    is_measured = is_curve_measured(information)
    examination = prior.by_position * np.exp(log_correction)
    return ExaminationModel(
        by_position=examination / (examination @ prior.row_shares),
        row_shares=prior.row_shares,
        information=information,
        prior_precision=prior.prior_precision,
        rank_slope_error=slope_error / math.sqrt(1 + slope_information * slope_error**2),
        item_slope_error=prior.item_slope_error,
        source="randomized" if is_measured and not is_declared else prior.source,
    )


def compute_information(shares: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the Fisher information on the log examination factors: (positions, positions).

    Args:
        shares: Shape (items, positions): where a response to the item falls, as probabilities.
        counts: By item: its responses.
    """
    return np.diag(counts @ shares) - (shares.T * counts) @ shares


def is_curve_measured(information: np.ndarray) -> bool:
    """Return whether it suffices for a curve that falls as a power of the position."""
    log_positions = np.log(np.arange(2, len(information) + 2))
    return bool(log_positions @ information @ log_positions >= MIN_MEASURED_INFORMATION)
