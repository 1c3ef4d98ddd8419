"""The rows of some users on a screening test's days, with what each policy would have shown."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from offab.metrics.columns import MetricColumns
from offab.metrics.responses import Response
from offab.propensity.policy import PolicyPropensities

PRODUCTION_INDEX = 0  # among the arms; the contenders follow in the test's order


@dataclass(frozen=True)
class RowPolicy:
    """One policy on a block's rows."""

    # (rows, positions): the probability that it shows the row's item at each position.
    marginals: sparse.csr_array
    list_length: np.ndarray  # by row: the number of positions that it fills
    uses_baseline: np.ndarray  # by row: it has no list, and production serves the request

    @classmethod
    def from_propensities(cls, policy: PolicyPropensities, row_indices: np.ndarray) -> RowPolicy:
        """Return `policy` on the rows `row_indices` of its block."""
        block = policy.policy.block
        contexts = block.contexts.index_by_row[row_indices]
        actions = block.actions.index_by_row[row_indices]
        uses_baseline = policy.fallback.is_active[contexts]
        marginals = sparse.csr_array(policy.compute_action_marginals())[actions]
        lengths = (policy.mass > 0.5).sum(axis=1, dtype=np.int16)
        return cls(marginals, lengths[contexts], uses_baseline)


@dataclass(frozen=True)
class ResponseColumn:
    """One response on a block's rows."""

    values: np.ndarray  # a value that a request or a user has is divided among its rows
    unit_shares: np.ndarray  # each row's share of the impression, request or user that has it

    @classmethod
    def from_response(
        cls, response: Response, columns: MetricColumns, row_indices: np.ndarray
    ) -> ResponseColumn:
        level, values = response.level, columns.compute_row_values(response.column)
        if response.is_indicator:
            has_response, response_counts = columns.count_responses(response.column)
            level, values = "request", has_response / np.maximum(response_counts, 1)
        return cls(values[row_indices], columns.compute_unit_shares(level)[row_indices])


@dataclass(frozen=True)
class ScreeningBlock:
    """Arrays are by row, sorted by user and then by time. It holds all the rows of its users.

    Attributes:
        user: An index from 0.
        day: An index from the first day that was read.
        arm: The index of the arm that served the row.
        sample_weight: None unless the log is sampled.
        request_shares: The row's share of its request, so that the weighted sum counts requests.
        counts: By metric, except ratios: the column whose sum is its denominator.
        earlier_totals: By response, with shape (2, users): its total and its number of units on
            the days before the test.
        served: By arm; None if its probabilities are unknown.
        baseline: Production without its exploration, if it is known.
        references: By arm: production's ranking served as that arm is, under a softmax production.
    """

    user: np.ndarray
    day: np.ndarray
    position: np.ndarray
    arm: np.ndarray
    sample_weight: np.ndarray | None
    request_shares: np.ndarray
    responses: Mapping[str, ResponseColumn]
    counts: Mapping[str, np.ndarray]
    earlier_totals: Mapping[str, np.ndarray]
    served: Sequence[RowPolicy | None]
    baseline: RowPolicy | None
    references: Mapping[int, RowPolicy]

    def sum_by_user(self, values: np.ndarray) -> np.ndarray:
        """Return the sum for each user who has rows."""
        return np.add.reduceat(values, self.user_starts)

    @cached_property
    def user_starts(self) -> np.ndarray:
        """The first row of each user who has rows."""
        return np.flatnonzero(np.diff(self.user, prepend=-1))

    def find_unexplained_rows(self) -> np.ndarray:
        """Return a mask of the rows that their own arm's declaration can't have shown.

        A contender's item must also be at its declared position, since it may only reorder.
        """
        is_unexplained = np.zeros(len(self.arm), bool)
        for index, policy, rows in self._iter_declared_rows():
            if index == PRODUCTION_INDEX:
                is_unexplained[rows] = np.diff(policy.marginals.indptr)[rows] == 0
            else:
                is_unexplained[rows] = self._get_probabilities(policy, rows) == 0
        return is_unexplained

    def find_distinguishing_rows(self) -> np.ndarray:
        """Return two masks of the contenders' rows, with shape (2, rows).

        The first has those that are typical of the contender and not of production. The second has
        those that are typical of production and impossible for the contender.
        """
        masks = np.zeros((2, len(self.arm)), bool)
        if production := self.served[PRODUCTION_INDEX]:
            for index, policy, rows in self._iter_declared_rows():
                if index != PRODUCTION_INDEX:
                    arm_probabilities = self._get_probabilities(policy, rows)
                    excess = arm_probabilities - self._get_probabilities(production, rows)
                    masks[:, rows] = excess > 0.5, (arm_probabilities == 0) & (excess < -0.5)
        return masks

    def _iter_declared_rows(self) -> Iterator[tuple[int, RowPolicy, np.ndarray]]:
        """Yield each known arm's index, its policy, and its rows that didn't use the fallback."""
        for index, policy in enumerate(self.served):
            if policy and len(rows := np.flatnonzero((self.arm == index) & ~policy.uses_baseline)):
                yield index, policy, rows

    def _get_probabilities(self, policy: RowPolicy, rows: np.ndarray) -> np.ndarray:
        """Return the probability that `policy` shows each row's item at the row's position."""
        return policy.marginals[rows, self.position[rows]]
