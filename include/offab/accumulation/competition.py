"""Sufficient statistics for competition between the responses in one list.

`estimation/competition.py` turns them into a rate.
"""

from dataclasses import dataclass

import numpy as np

from offab.stats.clustered import ROWS, ClusteredSums, Term
from offab.stats.mergeable import Mergeable

# The sum of products of residuals at two positions: between a user's requests, less within them.
COVARIANCE_DEFICIT = Term("covariance deficit")
SQUARED_RESIDUAL = Term("squared residual")
SQUARED_RESIDUAL_BY_LATER_RESPONSES = Term("squared residual x later responses")
_TERMS = ROWS, COVARIANCE_DEFICIT, SQUARED_RESIDUAL, SQUARED_RESIDUAL_BY_LATER_RESPONSES


@dataclass(frozen=True)
class CompetitionStatistics(Mergeable):
    """Competition makes two responses in one list rarer than two in one user's different lists.

    A user with a single request is compared with independent responses instead. Differences
    between users' response rates then mask part of the effect, so the two groups are kept apart.
    """

    returning_users: ClusteredSums
    single_request_users: ClusteredSums

    @classmethod
    def from_residuals(
        cls,
        residual: np.ndarray,
        later_responses: np.ndarray,
        position: np.ndarray,
        request: np.ndarray,
        user: np.ndarray,
    ) -> CompetitionStatistics:
        """Each argument has one value for each row.

        Args:
            residual: The response less its prediction.
            later_responses: The responses expected below the row in its list.
            position: The position's index, from 0.
            request: The request's index, from 0.
            user: The user's index, from 0.
        """
        request_user = np.zeros(request.max() + 1, np.int64)
        request_user[request] = user
        request_counts, squares = np.bincount(request_user), np.bincount(user, residual * residual)
        within = (np.bincount(request_user, np.bincount(request, residual) ** 2) - squares) / 2
        position_count = position.max() + 1
        totals = np.bincount(
            user * position_count + position, residual, len(request_counts) * position_count
        ).reshape(-1, position_count)
        all_pairs = (totals.sum(axis=1) ** 2 - (totals**2).sum(axis=1)) / 2
        between = (all_pairs - within) / np.maximum(request_counts - 1, 1)
        weighted_squares = np.bincount(user, residual * residual * later_responses)
        by_user = np.stack([np.bincount(user), between - within, squares, weighted_squares])
        return cls(
            ClusteredSums.from_user_sums(_TERMS, by_user * (request_counts > 1)),
            ClusteredSums.from_user_sums(_TERMS, by_user * (request_counts == 1)),
        )
