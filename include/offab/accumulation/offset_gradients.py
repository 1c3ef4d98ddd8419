"""The gain's derivatives in the repeat curve and the arms' factors, for their bias bounds."""

from typing import NamedTuple

import numpy as np

from offab.accumulation.weights import CandidateWeights, WeightCalculator


class OffsetGradients(NamedTuple):
    """The derivatives of a total at the ranking cap, in the logarithms of the factors.

    A field is None if there is no such factor.
    """

    by_count: np.ndarray | None = None  # by repeat count
    by_arm: np.ndarray | None = None

    def __sub__(self, other: OffsetGradients) -> OffsetGradients:
        pairs = zip(self, other, strict=True)
        return OffsetGradients(*(None if left is None else left - right for left, right in pairs))


def compute_offset_gradients(
    calculator: WeightCalculator, weights: CandidateWeights, arm_indices: np.ndarray | None
) -> OffsetGradients:
    """Return the gradients of one policy's value. Those of a gain are the difference of two.

    `arm_indices` is by row, and None unless the arms' assignment is tested.
    """
    replayer, predictions = calculator.replayer, calculator.predictions
    if predictions.relevance is None or (not replayer and arm_indices is None):
        return OffsetGradients()
    rows = weights.rows.nonzero_rows.astype(np.intp)
    # A larger factor raises each row's prediction, which its residual subtracts.
    derivatives = -np.minimum(weights.rows.weight, calculator.plan.caps[0])
    derivatives *= calculator.counts.sample_weight[rows] * predictions.prediction[rows]
    by_count = by_arm = None
    if replayer and (replay := weights.replay):
        derivatives *= replay.row_ratios[rows]
        count_totals = np.bincount(
            replayer.row_counts[rows], derivatives, len(replay.value_by_count)
        )
        by_count = replay.value_by_count + count_totals
    if arm_indices is not None:
        arm_count = len(calculator.logging_policy.arms.served)
        # np.bincount returns integers if there are no rows.
        by_arm = np.bincount(arm_indices[rows], derivatives, arm_count).astype(np.float64)
    return OffsetGradients(by_count, by_arm)
