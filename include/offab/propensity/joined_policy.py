"""A policy's pools, matched to a block's contexts."""

from dataclasses import dataclass

import numpy as np

from offab.policies.distributions import SlateDistribution


@dataclass(frozen=True)
class JoinedPolicy:
    """A policy's distribution over slates, and the pool that it uses in each context.

    Policies with equal pools share these arrays and those of the pools, so they are read-only.
    """

    distribution: SlateDistribution
    # By context. -1 where the context isn't evaluated, falls back to the baseline, or has no
    # available item.
    pool_indices: np.ndarray
    uses_fallback: np.ndarray  # by context: the policy's table has no pool for it
    is_shared: bool  # several users may have the same pool
    retrieval_scores: np.ndarray | None = None  # by entry, with `retrieval`; higher is better

    @property
    def pools_identity(self) -> tuple[int, int]:
        """Equal for policies that share their pool arrays, for as long as both are alive."""
        return id(self.distribution.pools.items), id(self.pool_indices)
