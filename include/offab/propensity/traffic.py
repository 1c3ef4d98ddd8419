"""How the whole log's traffic is divided among the positions and the logging policy's arms."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from offab.config.evaluation import PRODUCTION
from offab.kernels import hashing
from offab.log.impressions import Impressions
from offab.propensity.contexts import Contexts, get_day_codes
from offab.propensity.logging_spec import LoggingKind, LoggingSpec, get_arm_label
from offab.stats.constants import GREEDY_WEIGHT_TOLERANCE, MAX_EXPLORATION_PROPENSITY

_MIN_GREEDY_PROPENSITY = 0.5  # exclusive


@dataclass(frozen=True)
class TrafficAllocation:
    """The shares of the log's sample weight, and the arm that is the baseline."""

    position_shares: np.ndarray
    baseline_arm: str
    days: np.ndarray  # day codes, ascending; a single 0 if the log has no days or one arm
    arm_shares: dict[str, np.ndarray]  # by arm, and then by day; empty if there is one arm
    # Whether the logged propensities are all near 1 or near 0, as an epsilon-greedy policy's are.
    is_logged_greedy: bool
    is_assignment_random: bool = True  # False once the log has shown that the arms' users differ

    def get_context_shares(self, arm: str, contexts: Contexts) -> np.ndarray:
        """Return, by context, the arm's share of the traffic on the context's day."""
        days = get_day_codes(contexts.rows)[contexts.first_rows]
        return self.arm_shares[arm][self.days.searchsorted(days)]


def measure_traffic(
    chunks: Iterable[Impressions], spec: LoggingSpec, position_count: int
) -> TrafficAllocation:
    """Return the allocation of the log whose rows are `chunks`, in one pass."""
    position_weights = np.zeros(position_count)
    arm_day_weights = Counter[tuple[int, int]]()
    greedy_weight = max_exploration_propensity = 0.0
    for rows in chunks:
        position_weights += np.bincount(rows.position, rows.sample_weight, position_count)
        if spec.arm_column:
            arm_day_weights.update(_sum_by_arm_and_day(rows, spec.arm_column))
        elif spec.kind is LoggingKind.LOGGED:
            column = spec.arms[PRODUCTION].propensity_column
            assert column is not None
            propensities = rows.get_values(column)
            greedy_weight += rows.sample_weight @ compute_greedy_weights(propensities)
            is_exploration = propensities <= _MIN_GREEDY_PROPENSITY
            max_exploration_propensity = max(
                max_exploration_propensity, propensities.max(initial=0, where=is_exploration)
            )
    total_weight = position_weights.sum()
    position_shares = position_weights / total_weight
    if not spec.arm_column:
        is_greedy = (
            0 < max_exploration_propensity < MAX_EXPLORATION_PROPENSITY
            and abs(greedy_weight / total_weight - 1) < GREEDY_WEIGHT_TOLERANCE
        )
        return TrafficAllocation(position_shares, PRODUCTION, np.zeros(1), {}, bool(is_greedy))

    days = sorted({day for _, day in arm_day_weights})
    arm_weights = {}
    for arm in spec.arms:
        code = hashing.encode_id(get_arm_label(arm))
        arm_weights[arm] = np.array([arm_day_weights[code, day] for day in days], float)
    baseline_arm = spec.declared_baseline or max(
        arm_weights, key=lambda arm: (not spec.arms[arm].is_uniform, arm_weights[arm].sum())
    )
    day_weights = np.maximum(sum(arm_weights.values()), 1e-300)
    arm_shares = {arm: weights / day_weights for arm, weights in arm_weights.items()}
    return TrafficAllocation(position_shares, baseline_arm, np.array(days), arm_shares, False)


def compute_greedy_weights(propensities: np.ndarray) -> np.ndarray:
    """Return the importance weights of the policy that always shows the most probable item."""
    is_greedy = propensities > _MIN_GREEDY_PROPENSITY
    return np.divide(1, propensities, out=np.zeros(len(propensities)), where=is_greedy)


def _sum_by_arm_and_day(rows: Impressions, arm_column: str) -> dict[tuple[int, int], float]:
    keys = [rows.get_codes(arm_column), get_day_codes(rows)]
    group_indices, first_rows = hashing.factorize(hashing.combine_codes(keys, len(rows)))
    groups = zip(*(key[first_rows].tolist() for key in keys), strict=True)
    return dict(zip(groups, np.bincount(group_indices, rows.sample_weight), strict=True))
