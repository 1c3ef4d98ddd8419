"""The arrays derived from a logging policy that all candidates and responses of a block share."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from offab.accumulation.plan import EstimationPlan
from offab.metrics.columns import Level
from offab.propensity.logging_policy import LoggingPolicy, divide_or_zero
from offab.propensity.slate_weights import LoggedSlates, SlateWeightCalculator

MAX_WEIGHT = 1e30  # keeps the squared weights finite


@dataclass(frozen=True, eq=False)
class LoggingTables:
    policy: LoggingPolicy
    is_in_pool: np.ndarray  # by action
    item_buckets: np.ndarray  # by action: the item's hash bucket
    draw_counts: np.ndarray  # by context
    inverse_propensities: np.ndarray  # by row
    slate_weights: Mapping[Level | None, SlateWeightCalculator]  # at the levels that the plan uses

    @classmethod
    def from_policy(
        cls,
        policy: LoggingPolicy,
        plan: EstimationPlan,
        item_buckets: np.ndarray,
        slates: LoggedSlates | None,
    ) -> LoggingTables:
        """`slates` is None if no response uses slate weights."""
        slate_weights = {}
        if slates:
            for level in list_slate_levels(plan):
                log_probabilities = policy.compute_slate_log_probabilities(slates, level)
                slate_weights[level] = SlateWeightCalculator(slates, level, log_probabilities)
        return cls(
            policy,
            policy.compute_pool_mask(),
            item_buckets,
            policy.compute_draw_counts(),
            invert_propensities(policy.row_propensities),
            slate_weights,
        )


def list_slate_levels(plan: EstimationPlan) -> list[Level | None]:
    """Return the distinct levels of the plan's slate weights."""
    responses = plan.responses.values()
    return list({response.slate_level for response in responses if response.uses_slate_weights})


def invert_propensities(propensities: np.ndarray) -> np.ndarray:
    """Return 1 / propensities, at most MAX_WEIGHT, and 0 where the propensity is 0."""
    return np.minimum(divide_or_zero(np.ones(len(propensities)), propensities), MAX_WEIGHT)
