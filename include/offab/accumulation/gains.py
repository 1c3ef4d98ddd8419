"""The sums of the paired doubly robust estimator.

A policy's value on a row is dm + min(w, cap) (r - q). A candidate's gain is its value minus the
baseline's. Both go through the same arithmetic, so a copy of the baseline gains exactly 0.
Where repeats change the response, min(w, cap) is multiplied by the policy's `Replay.row_ratios`.

A policy's sums don't depend on what it is compared with, so they are computed once. The kernels
visit only its `RowWeights.nonzero_rows`.
"""

from typing import NamedTuple

import numpy as np

from offab.accumulation.interactions import InteractionInputs
from offab.accumulation.row_weights import RowWeights, expand_rows
from offab.accumulation.user_counts import UserContextCounts
from offab.kernels.jit import kernel
from offab.propensity.block import Block
from offab.reward.predictions import RewardPredictions


class PolicyValues(NamedTuple):
    """One policy's sums."""

    weights: RowWeights
    ratios: np.ndarray | None  # by row: `Replay.row_ratios`
    by_user: np.ndarray  # (PAIRED_COLUMNS, users)
    by_position: np.ndarray  # (3, positions): dm, min(w, cap) q and the value
    # By non-zero row: the value at the ranking cap less `direct_value`, times the sample weight.
    corrections: np.ndarray
    cross_terms: np.ndarray | None  # by user; see interactions.py


class BaselineValues(NamedTuple):
    """A policy's sums, with what is needed to compare other policies with it."""

    values: PolicyValues
    row_weights: np.ndarray  # on every row
    variances: np.ndarray  # by cap: the variance that its weights imply
    total_weight: float


class Gains(NamedTuple):
    """A candidate's sums minus the baseline's, laid out as in `PolicyValues`."""

    by_user: np.ndarray
    by_position: np.ndarray
    implied_variance: np.ndarray  # by cap
    moved_weight: float  # see `ResponseStatistics`


class GainCalculator:
    """Computes policies' values and gains, for one response and its predictions."""

    def __init__(
        self,
        block: Block,
        counts: UserContextCounts,
        predictions: RewardPredictions,
        caps: tuple[float, float],
        interactions: InteractionInputs | None,
    ) -> None:
        self._block, self._counts, self._caps = block, counts, caps
        self._positions = block.rows.position.astype(np.uint16)
        # A row with sample weight n counts as n independent impressions, so its variance is
        # multiplied by n, and not by n**2.
        variances = predictions.estimate_variances(block.rows.sample_weight)
        self._residuals, self._predictions, self._variances = (
            counts.sample_weight * column
            for column in (predictions.residual, predictions.prediction, variances)
        )
        if interactions and np.array_equal(interactions.residuals, self._residuals):
            self._residuals = interactions.residuals  # so that the kernel reads one array less
        self._interactions = interactions

    def compute_values(self, policy: RowWeights, ratios: np.ndarray | None) -> PolicyValues:
        counts, rows = self._counts, policy.nonzero_rows
        residuals, predictions = self._residuals, self._predictions
        if ratios is not None:
            residuals, predictions = residuals * ratios, predictions * ratios
        interactions = self._interactions
        by_user, by_position, corrections, cross_terms = _sum_weighted_terms(
            self._block.rows.unit_offsets,
            rows,
            policy.weight,
            policy.contrast,
            self._positions,
            self._block.position_count,
            counts.sample_weight,
            residuals,
            predictions,
            interactions,
            *self._caps,
        )
        direct_by_user = counts.sum_direct_values(policy)
        direct_by_position = np.einsum("cp,cp->p", counts.totals, policy.direct_value)
        if policy.row_direct_value is not None:
            direct = policy.row_direct_value * counts.sample_weight[rows]
            direct_by_position += np.bincount(self._positions[rows], direct, by_position.shape[1])
            corrections += direct
        by_user[:2] += direct_by_user  # GAINS
        by_user[2:4] -= (  # DRIFTS
            direct_by_user
            if policy.covered_value is None
            else list(map(counts.sum_context_values, policy.covered_value))
        )
        by_position[::2] += direct_by_position  # the rows of dm and of the value
        return PolicyValues(
            policy, ratios, by_user, by_position, corrections, cross_terms if interactions else None
        )

    def build_baseline(self, values: PolicyValues) -> BaselineValues:
        policy = values.weights
        row_weights = expand_rows(policy.nonzero_rows, policy.weight, len(self._block.rows))
        variances, total_weight = self._compare_weights(values, row_weights, values.ratios)
        return BaselineValues(values, row_weights, variances[:, 1], total_weight)

    def compute_gains(self, values: PolicyValues, baseline: BaselineValues) -> Gains:
        variances, shared_weight = self._compare_weights(
            values, baseline.row_weights, baseline.values.ratios
        )
        # On the rows outside the candidate's support, only the baseline's weights add variance.
        outside_variance = np.maximum(baseline.variances - variances[:, 1], 0)
        return Gains(
            values.by_user - baseline.values.by_user,
            values.by_position - baseline.values.by_position,
            variances[:, 0] + outside_variance,
            baseline.total_weight - shared_weight,
        )

    def compute_row_values(self, values: PolicyValues) -> np.ndarray:
        """Return each row's value at the ranking cap, times its sample weight."""
        direct_values = values.weights.direct_value.take(self._block.context_position_by_row)
        row_values = self._counts.sample_weight * direct_values
        row_values[values.weights.nonzero_rows] += values.corrections
        return row_values

    def _compare_weights(
        self, values: PolicyValues, baseline_weight: np.ndarray, baseline_ratios: np.ndarray | None
    ) -> tuple[np.ndarray, float]:
        return _sum_paired_terms(
            values.weights.nonzero_rows,
            values.weights.weight,
            values.ratios,
            baseline_weight,
            baseline_ratios,
            self._counts.sample_weight,
            self._variances,
            *self._caps,
        )


@kernel
def _sum_weighted_terms(
    user_offsets: np.ndarray,
    rows: np.ndarray,
    weight: np.ndarray,
    contrast: np.ndarray,
    positions: np.ndarray,
    position_count: int,
    sample_weight: np.ndarray,
    residuals: np.ndarray,
    predictions: np.ndarray,
    interactions: InteractionInputs | None,
    ranking_cap: float,
    proof_cap: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the weights' part of the four arrays of `PolicyValues`, from one pass over `rows`.

    Residuals and predictions include the sample weight. Names that begin with `proof_` are at the
    proof cap, and their counterparts at the ranking cap.
    """
    user_count, index, row_count = len(user_offsets) - 1, np.uint64(0), np.uint64(len(rows))
    by_user, by_position = np.empty((7, user_count)), np.zeros((3, position_count))
    corrections, cross_terms = np.empty(len(rows)), np.empty(user_count)
    request_count = 0 if interactions is None else len(interactions.request_weights)
    by_request = np.empty((request_count, 2))  # for one user: the sums of n w and of n w (r - q)
    for user in range(user_count):
        if interactions is not None:
            first_request = interactions.request_offsets[user]
            request_count = interactions.request_offsets[user + 1] - first_request
            by_request[:request_count] = 0
        gain = proof_gain = drift = proof_drift = gap = proof_gap = contrast_sum = cross_term = 0.0
        stop = user_offsets[user + 1]
        while index < row_count and rows[index] < stop:
            row = rows[index]
            n, residual, q = sample_weight[row], residuals[row], predictions[row]
            capped = _clip_weight(weight[index], ranking_cap)
            proof_capped = _clip_weight(weight[index], proof_cap)
            gap, proof_gap = gap + capped * n, proof_gap + proof_capped * n
            gain, proof_gain = gain + capped * residual, proof_gain + proof_capped * residual
            drift, proof_drift = drift + capped * q, proof_drift + proof_capped * q
            contrast_sum += contrast[index] * residual
            position, corrections[index] = positions[row], capped * residual
            by_position[1, position] += capped * q
            by_position[2, position] += capped * residual
            if interactions is not None:
                request, term = interactions.row_requests[row], capped * interactions.residuals[row]
                by_request[request, 0] += capped * n
                by_request[request, 1] += term
                cross_term -= term * n * (capped - 1)
            index += np.uint64(1)
        sums = gain, proof_gain, drift, proof_drift, gap, proof_gap, contrast_sum
        for column in range(len(sums)):
            by_user[column, user] = sums[column]
        if interactions is not None:
            for request in range(request_count):
                request_weight = interactions.request_weights[first_request + request]
                cross_term += by_request[request, 1] * (by_request[request, 0] - request_weight)
        cross_terms[user] = cross_term
    return by_user, by_position, corrections, cross_terms


@kernel
def _sum_paired_terms(
    rows: np.ndarray,
    weight: np.ndarray,
    ratios: np.ndarray | None,
    baseline_weight: np.ndarray,
    baseline_ratios: np.ndarray | None,
    sample_weight: np.ndarray,
    variances: np.ndarray,
    ranking_cap: float,
    proof_cap: float,
) -> tuple[np.ndarray, float]:
    """Sum over `rows` the terms that need both the policy's weight and the baseline's.

    Returns:
        An array of shape (caps, 2): the variance implied by the policy's weights minus the
        baseline's, and that implied by the baseline's alone. And the sum of the lesser weight.
    """
    implied = proof_implied = baseline_implied = proof_baseline_implied = shared_weight = 0.0
    for index in range(len(rows)):
        row = rows[index]
        capped = _clip_weight(weight[index], ranking_cap)
        proof_capped = _clip_weight(weight[index], proof_cap)
        baseline_capped = _clip_weight(baseline_weight[row], ranking_cap)
        proof_baseline_capped = _clip_weight(baseline_weight[row], proof_cap)
        shared_weight += sample_weight[row] * _clip_weight(weight[index], baseline_weight[row])
        if ratios is not None:
            capped, proof_capped = capped * ratios[row], proof_capped * ratios[row]
        if baseline_ratios is not None:
            baseline_capped *= baseline_ratios[row]
            proof_baseline_capped *= baseline_ratios[row]
        implied += (capped - baseline_capped) ** 2 * variances[row]
        proof_implied += (proof_capped - proof_baseline_capped) ** 2 * variances[row]
        baseline_implied += baseline_capped**2 * variances[row]
        proof_baseline_implied += proof_baseline_capped**2 * variances[row]
    sums = np.array([[implied, baseline_implied], [proof_implied, proof_baseline_implied]])
    return sums, shared_weight


@kernel
def _clip_weight(weight: float, cap: float) -> float:
    return weight if weight < cap else cap
