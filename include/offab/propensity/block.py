"""The unit of computation: as many of a shard's users as fit in memory with their actions."""

from dataclasses import dataclass

import numpy as np

from offab.log.impressions import Impressions
from offab.propensity.actions import ActionSpace
from offab.propensity.contexts import Contexts


@dataclass(frozen=True, eq=False)
class Block:
    """Impressions, grouped by user, with their contexts and actions."""

    rows: Impressions
    contexts: Contexts
    actions: ActionSpace
    position_count: int
    # Each row's index in a flattened array of shape (contexts, positions).
    context_position_by_row: np.ndarray

    @classmethod
    def from_actions(cls, contexts: Contexts, actions: ActionSpace, position_count: int) -> Block:
        flat_indices = contexts.index_by_row * position_count + contexts.rows.position
        return cls(contexts.rows, contexts, actions, position_count, flat_indices)

    def sum_by_context_position(self, row_values: np.ndarray) -> np.ndarray:
        """Return the sums of `row_values`, with shape (contexts, positions)."""
        size = len(self.contexts) * self.position_count
        sums = np.bincount(self.context_position_by_row, row_values, size)
        return sums.reshape(-1, self.position_count)
