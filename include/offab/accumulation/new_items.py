"""The part of a candidate's lists, and of its gain, that lies outside production's pool."""

from dataclasses import dataclass, field

import numpy as np

from offab.propensity.logging_policy import LoggingPolicy
from offab.propensity.policy import PolicyPropensities
from offab.reward.predictions import RewardPredictions
from offab.stats.mergeable import KEEP_FIRST, Mergeable


@dataclass(frozen=True)
class NewItemStatistics(Mergeable):
    """Sums over a candidate's evaluation rows, times their sample weights."""

    rows: float  # at whose position it shows an item that is new to production
    gain: float  # on those rows, at the ranking cap; 0 if the goal has no reward model
    is_pool_known: bool = field(metadata=KEEP_FIRST)  # whether production declares its pool


def find_known_actions(logging_policy: LoggingPolicy) -> np.ndarray:
    """Return, by action, whether it is in the baseline's pool, or else whether it was logged."""
    actions, baseline = logging_policy.block.actions, logging_policy.baseline.propensities
    if baseline is None:
        return np.bincount(actions.index_by_row, minlength=len(actions)) > 0
    policy = baseline.policy
    return np.append(policy.distribution.scores > -np.inf, False).take(policy.score_entries)


def measure_new_items(
    candidate: PolicyPropensities,
    is_known: np.ndarray,
    sample_weight: np.ndarray,
    goal: tuple[RewardPredictions, np.ndarray] | None,
    *,
    is_pool_known: bool,
) -> NewItemStatistics:
    """Give each row's gain to the new items by their probability at its position.

    Args:
        is_known: The result of `find_known_actions`.
        goal: The goal's predictions, and the candidate's weighted gain on each row.
    """
    block, support = candidate.policy.block, candidate.support
    contexts, marginals = block.actions.context_indices[support.actions], candidate.marginals

    def sum_marginals(action_values: np.ndarray) -> np.ndarray:
        """Return, by row, the expectation of `action_values` at its context and position."""
        values = action_values[support.actions]
        columns = (marginals[support.entries, index] for index in range(block.position_count))
        sums = [np.bincount(contexts, column * values, len(block.contexts)) for column in columns]
        return np.column_stack(sums).ravel()[block.context_position_by_row]

    mass = candidate.mass.ravel()[block.context_position_by_row]
    new_mass = (mass - sum_marginals(is_known)).clip(0, 1)
    new_rows = float(sample_weight @ new_mass)
    if goal is None or (relevance := goal[0].relevance) is None:
        return NewItemStatistics(new_rows, 0.0, is_pool_known)
    predictions, row_gains = goal
    gain = row_gains @ new_mass
    if candidate.is_random:  # a position holds both kinds of item, whose relevance differs
        excess = sum_marginals(relevance * ~is_known) - new_mass * sum_marginals(relevance)
        examination = predictions.summary.examination.by_position[block.rows.position]
        gain += sample_weight @ (excess * examination)
    return NewItemStatistics(new_rows, float(gain), is_pool_known)
