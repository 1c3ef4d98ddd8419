"""Weights that make each arm's rows comparable with the baseline arm's.

On the items that two arms both show, responses depend on the arm only if the arms' users differ.
"""

from dataclasses import dataclass

import numpy as np

from offab.kernels.jit import kernel
from offab.propensity.logging_policy import LoggingPolicy, can_mix_arms
from offab.propensity.traffic import TrafficAllocation


@dataclass(frozen=True, eq=False)
class ArmOverlap:
    """Arms are indexed in the order of `LoggingSpec.arms`."""

    arm_indices: np.ndarray  # by row: the arm that served it
    # (rows, arms): the row's weight in the comparison of that arm with the baseline arm. It is 0
    # unless one of the two served the row. It is also 0 if the arms can't be mixed.
    weights: np.ndarray

    @classmethod
    def from_logging_policy(cls, logging: LoggingPolicy, traffic: TrafficAllocation) -> ArmOverlap:
        """Weight both arms' rows to the smaller of their two expected counts of each action."""
        arms, block = logging.arms, logging.block
        arm_indices = arms.compute_context_arm_indices()[block.contexts.index_by_row]
        weights = np.zeros((len(arms.served), len(block.rows)), np.float32)
        if not can_mix_arms(arms, traffic):
            return cls(arm_indices, weights.T)
        first_column = np.zeros_like(block.rows.position)

        def compute_expected_counts(arm: str) -> np.ndarray:
            propensities = arms.propensities[arm]
            by_entry = propensities.marginals @ traffic.position_shares.astype(np.float32)
            counts = propensities.gather_row_values(by_entry[:, None], first_column)
            shares = traffic.get_context_shares(arm, block.contexts)
            return np.multiply(counts, shares.take(block.contexts.index_by_row), out=counts)

        baseline = compute_expected_counts(traffic.baseline_arm)
        baseline_index = list(arms.served).index(traffic.baseline_arm)
        for index, arm in enumerate(arms.served):
            if index != baseline_index:
                counts = compute_expected_counts(arm)
                _fill_weights(arm_indices, index, baseline_index, counts, baseline, weights[index])
        return cls(arm_indices, weights.T)


@kernel
def _fill_weights(
    arm_indices: np.ndarray,
    arm: int,
    baseline_arm: int,
    counts: np.ndarray,
    baseline_counts: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(out)):
        served_count = counts[row] * (arm_indices[row] == arm)
        served_count += baseline_counts[row] * (arm_indices[row] == baseline_arm)
        out[row] = min(counts[row], baseline_counts[row]) / served_count if served_count > 0 else 0
