"""The test of whether production's arms were assigned at random (docs/method.md)."""

import math
from collections.abc import Collection

import numpy as np

from offab.kernels.jit import kernel
from offab.propensity.arm_overlap import ArmOverlap
from offab.stats.clustered import ROWS, ClusteredSums, Term
from offab.stats.constants import ARM_ALPHA, ARM_TOLERANCE, MIN_RESPONSES, MIN_USERS
from offab.stats.intervals import UpliftEstimate

# Both hold one response, and are keyed by the arm's index in `LoggingSpec.arms`.
type ArmSums = dict[int, ClusteredSums]
type ArmContrasts = dict[int, UpliftEstimate]  # log(the arm's response / the baseline arm's)

# The sums of the weight, of the weighted relevance, and of the weight's square.
_ARM_TERMS, _BASELINE_TERMS = (
    tuple(Term(f"{side} {column}") for column in ("weight", "relevance", "squared weight"))
    for side in ("arm", "baseline")
)
_WEIGHT_TERMS = _ARM_TERMS[0], _BASELINE_TERMS[0]
_RESPONDED = Term("responded")
ARM_SUM_TERMS = (ROWS, _RESPONDED, *_ARM_TERMS, *_BASELINE_TERMS)


def sum_shared_items(
    overlap: ArmOverlap, relevance: np.ndarray, sample_weight: np.ndarray, user: np.ndarray
) -> ArmSums:
    """Return the sums over the items that each arm shares with the baseline arm.

    Args:
        relevance: Each row's response, divided by its examination and repeat factors.
        user: Each row's user index, from 0.
    """
    sums, terms = {}, ARM_SUM_TERMS
    user_count = int(user.max()) + 1
    for arm, weights in enumerate(np.ascontiguousarray(overlap.weights.T)):
        by_user = np.zeros((len(terms), user_count))
        _add_shared_rows(weights, overlap.arm_indices, arm, relevance, sample_weight, user, by_user)
        sums[arm] = ClusteredSums.from_user_sums(terms, by_user)
    return sums


@kernel
def _add_shared_rows(
    weights: np.ndarray,
    arm_indices: np.ndarray,
    arm: int,
    relevance: np.ndarray,
    sample_weight: np.ndarray,
    user: np.ndarray,
    by_user: np.ndarray,
) -> None:
    """Add the rows with a non-zero weight to `by_user`, which has shape (terms, users)."""
    for row in np.flatnonzero(weights):
        sums, weight = by_user[:, user[row]], weights[row] * sample_weight[row]
        first = 2 if arm_indices[row] == arm else 5  # of the side's three terms
        sums[0] += 1
        sums[1] += relevance[row] != 0
        sums[first] += weight
        sums[first + 1] += weight * relevance[row]
        sums[first + 2] += weight * weight


def estimate_arm_contrasts(sums_by_arm: ArmSums) -> ArmContrasts:
    """Return the contrast of each arm that shares enough rows with the baseline arm."""
    contrasts = {}
    for arm, sums in sums_by_arm.items():
        # A small arm's error rests on its own few users, however many the baseline arm has.
        user_count = min(map(sums.compute_effective_user_count, _WEIGHT_TERMS))
        if user_count < MIN_USERS:
            continue
        sides = [list(map(sums.compute_mean, terms)) for terms in (_ARM_TERMS, _BASELINE_TERMS)]
        if min(relevance.value for _, relevance, _ in sides) <= 0:
            continue
        # Kish's effective rows of each side, times the response rate of both.
        rate = sums.compute_mean(_RESPONDED).value * sums.row_count
        counts = [rate * weight.value**2 / square.value for weight, _, square in sides]
        if min(counts) < MIN_RESPONSES:
            continue
        arm_mean, baseline_mean = (relevance / weight for weight, relevance, _ in sides)
        ratio = arm_mean / baseline_mean
        error = ratio.standard_error / ratio.value
        contrasts[arm] = UpliftEstimate(math.log(ratio.value), error, min(user_count - 1, *counts))
    return contrasts


def is_assignment_rejected(by_response: Collection[ArmContrasts]) -> bool:
    """Return whether any arm differs from the baseline arm, with Bonferroni's correction."""
    contrasts = [contrast for by_arm in by_response for contrast in by_arm.values()]
    alpha = ARM_ALPHA / max(len(contrasts), 1)
    return any(contrast.is_significant(ARM_TOLERANCE, alpha) for contrast in contrasts)


def compute_arm_factors(contrasts: ArmContrasts, row_shares: np.ndarray) -> np.ndarray:
    """Return each arm's factor on the response, with a mean of 1 under the arms' `row_shares`.

    An arm without a contrast has the baseline arm's factor.
    """
    factors = np.ones(len(row_shares))
    for arm, contrast in contrasts.items():
        factors[arm] = math.exp(contrast.value)
    return factors / (factors @ row_shares)
