"""`fallback: production`: in a context that its table lacks, a candidate is the baseline."""

from dataclasses import dataclass

import numpy as np

from offab.propensity.joined_policy import JoinedPolicy


@dataclass(frozen=True, eq=False)
class BaselineFallback:
    """The contexts in which every quantity of a candidate takes the baseline's value."""

    is_active: np.ndarray  # by context
    is_used: bool  # in any context

    @classmethod
    def from_policy(cls, policy: JoinedPolicy) -> BaselineFallback:
        is_active = policy.uses_fallback & (policy.pool_indices < 0)
        return cls(is_active, bool(is_active.any()))

    @classmethod
    def make_unused(cls, context_count: int) -> BaselineFallback:
        return cls(np.zeros(context_count, bool), False)

    def apply(
        self,
        candidate: np.ndarray,
        baseline: np.ndarray | float,
        context_indices: np.ndarray | None = None,
        axis: int = 0,
    ) -> np.ndarray:
        """Return `candidate`, with the values of `baseline` in the fallback contexts.

        Args:
            context_indices: The context of each element along `axis`, such as of each row. By
                default, that axis is the contexts themselves.
        """
        if not self.is_used:
            return candidate
        mask = self.is_active if context_indices is None else self.is_active[context_indices]
        shape = [-1 if dimension == axis else 1 for dimension in range(candidate.ndim)]
        return np.where(mask.reshape(shape), baseline, candidate)
