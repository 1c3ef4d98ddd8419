"""The bias bounds for repeated impressions and for the arms' assignment (docs/method.md).

Every value is in units of the response, as a mean over the log's rows.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from offab.reward import arm_assignment
from offab.reward.arm_assignment import ArmContrasts, ArmSums
from offab.reward.repeat_curve import RepeatCurve
from offab.reward.summary import ResponseSummary
from offab.stats.constants import MAX_ARM_MARGIN, UNTESTED_ARM_EFFECT
from offab.stats.intervals import Z_95, BiasBound

# These names appear in a result's `biases`.
REPEAT_BOUND = "repeated impressions"
ARM_BOUND = "assignment of arms"
UNVERIFIED_ARM_BOUND = "arms that share few items"


@dataclass(frozen=True)
class ArmAssessment:
    """The test of the arms' assignment, on the whole log."""

    contrasts: Mapping[str, ArmContrasts]  # by response
    is_rejected: bool  # on the whole log, or on the reward model's sample
    is_corrected: bool  # the sample rejected it, so no importance weight uses the assignment
    baseline_arm: int  # its index

    @classmethod
    def from_sums(
        cls,
        sums: Mapping[str, ArmSums],
        summaries: Mapping[str, ResponseSummary],
        baseline_arm: int,
    ) -> ArmAssessment:
        contrasts = {name: arm_assignment.estimate_arm_contrasts(sums[name]) for name in sums}
        is_corrected = any(summary.arm_factors is not None for summary in summaries.values())
        is_rejected = is_corrected or arm_assignment.is_assignment_rejected(contrasts.values())
        return cls(contrasts, is_rejected, is_corrected, baseline_arm)

    @property
    def is_confirmed(self) -> bool:
        """Whether some arm could be tested, and none failed."""
        return any(self.contrasts.values()) and not self.is_rejected


def compute_repeat_bound(gradient: np.ndarray, curve: RepeatCurve) -> BiasBound:
    """Propagate the repeat curve's error to the estimate, by the delta method.

    `gradient` is by repeat count. It is centred, as the reward model absorbs the curve's scale.
    """
    gradient = gradient - gradient.sum() * curve.row_shares * curve.factors
    variance = gradient @ curve.log_covariance @ gradient
    return BiasBound.from_standard_deviation(REPEAT_BOUND, math.sqrt(max(variance, 0)))


def compute_unreplayed_bound(curves: Iterable[RepeatCurve], mean: float) -> BiasBound:
    """Bound an estimate that wasn't replayed, although the log shows an effect of repeats.

    The candidate may never repeat an item, or always do so.
    """
    endpoints = [(factor - 1) * mean for curve in curves for factor in curve.mean_factor_range]
    return BiasBound.from_endpoints(REPEAT_BOUND, 0, *endpoints)


def compute_arm_bound(
    gradient: np.ndarray,
    assessment: ArmAssessment,
    contrasts: ArmContrasts,
    arm_factors: np.ndarray | None,
    is_proof: bool,
) -> BiasBound:
    """Bound the effect of the differences between arms that `arm_factors` doesn't remove.

    If the assignment isn't rejected, the bound applies only to a proof, and only if the effect's
    95% interval excludes 0. `gradient` is by arm.
    """
    log_factors = np.zeros(len(gradient))
    if arm_factors is not None and contrasts:
        # The baseline arm has no contrast, and every arm without one has its factor.
        reference = next(arm for arm in range(len(gradient)) if arm not in contrasts)
        log_factors = np.log(arm_factors / arm_factors[reference])
    effect = sum(
        gradient[arm] * (contrast.value - log_factors[arm]) for arm, contrast in contrasts.items()
    )
    errors = (gradient[arm] * contrast.standard_error for arm, contrast in contrasts.items())
    margin = Z_95 * math.hypot(*errors)
    if assessment.is_rejected:
        return BiasBound.from_endpoints(ARM_BOUND, float(effect - margin), float(effect + margin))
    size = float(effect) if is_proof and abs(effect) > margin else 0.0
    return BiasBound.from_endpoints(ARM_BOUND, size, is_worst_case=True)


def compute_unverified_arm_bound(
    gradient: np.ndarray, assessment: ArmAssessment, contrasts: ArmContrasts
) -> BiasBound:
    """Bound the effect of the arms whose assignment the test has too little power to check.

    An arm that shares few items with the baseline arm passes the test whoever its users are.
    """
    effect, deviations = 0.0, []
    for arm, derivative in enumerate(gradient.tolist()):
        if arm not in contrasts:
            deviations.append(derivative * UNTESTED_ARM_EFFECT * (arm != assessment.baseline_arm))
        elif Z_95 * contrasts[arm].standard_error > MAX_ARM_MARGIN and not assessment.is_rejected:
            effect += derivative * contrasts[arm].value
            deviations.append(derivative * contrasts[arm].standard_error)
    margin = Z_95 * math.hypot(*deviations)
    return BiasBound.from_endpoints(UNVERIFIED_ARM_BOUND, effect - margin, effect + margin)
