"""The factors on a response that aren't the item's relevance or its position: repeats and arms.

They are estimated with a first fit of the reward models. If the log shows either, the models are
fitted again with the factors as offsets. Otherwise the first fit is final.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from offab.kernels import hashing
from offab.propensity.arm_overlap import ArmOverlap
from offab.propensity.history import RepeatCounts
from offab.propensity.logging_spec import LoggingKind, LoggingSpec
from offab.reward import arm_assignment
from offab.reward.fitted import FittedModels
from offab.reward.repeat_curve import RepeatSample, RepeatTest, fit_repeat_curves
from offab.reward.sampling import SampledRows


@dataclass(frozen=True)
class ResponseOffsets:
    repeats: RepeatTest
    # By response, and then by arm. Empty unless the arms' assignment is rejected.
    arm_factors: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def estimate(
        cls, fitted: FittedModels, rows: SampledRows, logging: LoggingSpec
    ) -> ResponseOffsets:
        """Test the sample for both effects. `fitted` must have been trained on `rows`."""
        user = hashing.factorize(rows.user_codes)[0]
        offsets = cls(_fit_repeat_curves(fitted, rows, logging, user))
        if not rows.overlap_weights.any():
            return offsets
        overlap = ArmOverlap(rows.arm_indices, rows.overlap_weights)
        row_factors, contrasts = offsets.compute_row_factors(rows), {}
        for name in fitted.list_unsigned_models():
            examination = fitted.summaries[name].examination.by_position[rows.positions]
            relevance = rows.responses[name] / (examination * row_factors.get(name, 1))
            sums = arm_assignment.sum_shared_items(overlap, relevance, rows.sample_weight, user)
            contrasts[name] = arm_assignment.estimate_arm_contrasts(sums)
        if not arm_assignment.is_assignment_rejected(contrasts.values()):
            return offsets
        shares = np.bincount(rows.arm_indices, rows.sample_weight, len(logging.arms))
        arm_factors = {
            name: arm_assignment.compute_arm_factors(by_arm, shares / shares.sum())
            for name, by_arm in contrasts.items()
        }
        return replace(offsets, arm_factors=arm_factors)

    def compute_row_factors(self, rows: SampledRows) -> dict[str, np.ndarray]:
        """Return, for each response that has any, the product of its factors on each row."""
        factors = {name: by_arm[rows.arm_indices] for name, by_arm in self.arm_factors.items()}
        for name, curve in self.repeats.curves.items():
            repeat_counts = RepeatCounts(*rows.repeat_counts.T).earlier_impressions
            factors[name] = factors.get(name, 1) * curve.get_factors(repeat_counts)
        return factors

    def attach_to_models(self, fitted: FittedModels) -> FittedModels:
        """Return `fitted` with the factors in its summaries."""
        summaries = {
            name: replace(
                summary,
                repeat_curve=self.repeats.curves.get(name),
                arm_factors=self.arm_factors.get(name),
            )
            for name, summary in fitted.summaries.items()
        }
        return replace(fitted, summaries=summaries, repeat_status=self.repeats.status)


def _fit_repeat_curves(
    fitted: FittedModels, rows: SampledRows, logging: LoggingSpec, user: np.ndarray
) -> RepeatTest:
    if not rows.repeat_counts.size:
        return RepeatTest("untested")
    is_declared = logging.kind in (LoggingKind.RANDOMIZED, LoggingKind.TOP_K)
    sample = RepeatSample(
        RepeatCounts(*np.ascontiguousarray(rows.repeat_counts.T, np.int64)),
        user,
        rows.positions,
        rows.day_codes,
        rows.arm_indices,
        rows.logging_marginals.sum(axis=1) if is_declared else None,
    )

    def predict_relevance(response: str) -> np.ndarray:
        if not (model := fitted.models.get(response)):
            return np.full(len(user), fitted.summaries[response].mean)
        return model.predict_relevance(rows.features.select_policies(fitted.shared_policies))

    responses = {
        name: rows.responses[name]
        for name, response in fitted.responses.items()
        if response.level == "item" and not fitted.summaries[name].is_signed
    }
    return fit_repeat_curves(sample, responses, predict_relevance)
