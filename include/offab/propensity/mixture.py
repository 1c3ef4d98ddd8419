"""A mixture of policies, with weights that depend on the context."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offab.metrics.items import ItemTable
from offab.policies.distributions import TabularDistribution
from offab.propensity.block import Block
from offab.propensity.policy import AlignedPolicy, PolicyPropensities


class MixtureComponent(NamedTuple):
    propensities: PolicyPropensities
    shares: np.ndarray  # by context: the mixture weight


@dataclass(frozen=True, eq=False)
class Mixture:
    """Its methods are those of `PolicyPropensities`, for the weighted sum of the components."""

    block: Block
    components: list[MixtureComponent]

    @classmethod
    def from_policy(cls, propensities: PolicyPropensities) -> Mixture:
        block = propensities.policy.block
        shares = np.ones(len(block.contexts))
        return cls(block, [MixtureComponent(propensities, shares)])

    def compute_action_marginals(self) -> np.ndarray:
        marginals = np.zeros((len(self.block.actions), self.block.position_count), np.float32)
        for propensities, shares in self.components:
            propensities.add_action_marginals(shares, marginals)
        return marginals

    def compute_row_propensities(self) -> np.ndarray:
        row_contexts, total = self.block.contexts.index_by_row, np.zeros(len(self.block.rows))
        for propensities, shares in self.components:
            total += propensities.compute_row_propensities() * shares.take(row_contexts)
        return total

    def compute_group_propensities(self, groups: ItemTable, row_indices: np.ndarray) -> np.ndarray:
        row_contexts = self.block.contexts.index_by_row[row_indices]
        terms = [
            propensities.compute_group_propensities(groups, row_indices) * shares[row_contexts]
            for propensities, shares in self.components
        ]
        return np.sum(terms, axis=0)

    def compute_draw_counts(self) -> np.ndarray:
        """Return, by context, the components' largest draw count; 0 if all are exact."""
        draw_counts = [
            propensities.policy.get_draw_counts() * (shares > 0)
            for propensities, shares in self.components
        ]
        return np.max(draw_counts, axis=0)

    def compute_pool_mask(self) -> np.ndarray:
        """Return, by action, whether it is in the core and in a pool that has a share."""
        actions = self.block.actions
        mask = np.zeros(len(actions), bool)
        for propensities, shares in self.components:
            propensities.policy.mark_pool_actions(shares, mask)
        return mask & actions.compute_core_mask() if len(self.components) > 1 else mask

    def merge_components(self, action_marginals: np.ndarray | None = None) -> PolicyPropensities:
        """Return one policy with the mixture's marginals, which the caller may already have."""
        (first, shares), *others = self.components
        if not others and shares.min() == 1:
            return first
        if action_marginals is None:
            action_marginals = self.compute_action_marginals()
        table = TabularDistribution(self.block.actions.to_pools(), action_marginals)
        return PolicyPropensities.from_policy(
            AlignedPolicy.from_action_distribution(self.block, table)
        )
