"""Importance weights on a screening test's rows, against the mixture of its arms."""

from functools import cached_property

import numpy as np

from offab.experiments.screening.allocation import Allocation
from offab.experiments.screening.blocks import PRODUCTION_INDEX, RowPolicy, ScreeningBlock
from offab.experiments.screening.list_lengths import ListLengths, compute_declared_lengths
from offab.propensity.logging_policy import divide_or_zero


class ArmMixture:
    """The arms of one block at each day's shares.

    An arm is *pooled* if its lists are known and their lengths are regular.

    Attributes:
        sample_weight: By row; 0 where the row doesn't count.
        pooled: The pooled arms' policies, by arm index.
        is_pooled_row: Whether the row's item came from a pooled arm's own list.
    """

    def __init__(self, block: ScreeningBlock, allocation: Allocation, lengths: ListLengths) -> None:
        self.block, self.lengths = block, lengths
        self._allocation, self._shares = allocation, allocation.shares
        self._row_shares = allocation.shares[block.arm, block.day]
        self.sample_weight = (self._row_shares > 0) * (
            1.0 if block.sample_weight is None else block.sample_weight
        )
        self.pooled = {
            index: policy
            for index, policy in enumerate(block.served)
            if policy and not lengths.is_irregular[index]
        }
        if allocation.is_production_mismatched:
            del self.pooled[PRODUCTION_INDEX]
        self.is_pooled_row = np.zeros(len(block.arm), bool)
        for index, policy in self.pooled.items():
            self.is_pooled_row |= (block.arm == index) & (np.diff(policy.marginals.indptr) > 0)
        self.position_count = len(allocation.position_weights)

    def get_shares(self, arm: int) -> np.ndarray:
        """Return, by row, the arm's share of the users on the row's day."""
        return self._shares[arm][self.block.day]

    def compute_own_weights(self, arm: int) -> np.ndarray:
        """Return the weights of an A/B test: the inverse of the arm's share on its own rows."""
        return divide_or_zero((self.block.arm == arm) * 1.0, self._row_shares)

    def compute_regular_weights(self) -> np.ndarray:
        """Return the weights with which the regular arms' requests stand for all requests."""
        is_regular = ~self.lengths.is_irregular
        shares = (is_regular @ self._shares)[self.block.day]
        return divide_or_zero(is_regular[self.block.arm] * 1.0, shares)

    def compute_declared_lengths(self, arm: int) -> np.ndarray:
        """Return, by row, the length of the arm's list."""
        return compute_declared_lengths(self.block, arm, self._allocation)

    def compute_fill_weights(self, list_lengths: np.ndarray) -> np.ndarray:
        """Return the weights with which the rows stand for the impressions of such lists."""
        return (self.block.position < list_lengths) * self._inverse_fill_shares

    @cached_property
    def _inverse_fill_shares(self) -> np.ndarray:
        """By row: 1 over the share of the regular arms that fill its position, if it is theirs."""
        block = self.block
        shares, is_counted = np.zeros(len(block.arm)), np.zeros(len(block.arm), bool)
        for arm in np.flatnonzero(~self.lengths.is_irregular).tolist():
            is_filled = block.position < self.compute_declared_lengths(arm)
            shares += self.get_shares(arm) * is_filled
            is_counted |= is_filled & (block.arm == arm)
        return divide_or_zero(is_counted * 1.0, shares)

    def compute_marginals(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Return the pooled arms' marginals, summed at their shares, for `rows` or for all."""
        days = self.block.day if rows is None else self.block.day[rows]
        total = np.zeros(len(days) * self.position_count)
        for index, policy in self.pooled.items():
            entries = (policy.marginals if rows is None else policy.marginals[rows]).tocoo(False)
            values = entries.data * self._shares[index].take(days.take(entries.row))
            np.add.at(
                total, entries.row.astype(np.int64) * self.position_count + entries.col, values
            )
        return total.reshape(-1, self.position_count)


class ExposureWeights:
    """Weights that pool an item's rows over the arms and the positions that showed it.

    Attributes:
        marginals: (rows, positions): the mixture's.
        inverse_exposure: By row: 1 over the mixture's exposure of its item, or 0 if not pooled.
        position_posterior: (rows, positions): each position's share of that exposure.
    """

    def __init__(self, mixture: ArmMixture, position_exposure: np.ndarray) -> None:
        self.position_exposure, self.marginals = position_exposure, mixture.compute_marginals()
        by_position = self.marginals * position_exposure
        self.inverse_exposure = divide_or_zero(mixture.is_pooled_row * 1.0, by_position.sum(axis=1))
        self.position_posterior = by_position * self.inverse_exposure[:, None]

    def compute_exposure(self, policy: RowPolicy) -> np.ndarray:
        return policy.marginals @ self.position_exposure

    def compute_weights(
        self, policy: RowPolicy, mask: np.ndarray, residual: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights in `mask`, and the gradient of `weights @ residual` in log(curve)."""
        inverse_exposure = self.inverse_exposure * mask
        weights = self.compute_exposure(policy) * inverse_exposure
        by_position = (residual * inverse_exposure) @ policy.marginals * self.position_exposure
        return weights, by_position - (residual * weights) @ self.position_posterior
