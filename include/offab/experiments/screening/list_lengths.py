"""How far down the arms' lists go, as they are declared and as the log shows them.

A declared list may be shorter than the log's longest, and the log may hold only a part of a list,
as when users don't scroll. The arms can share rows only if that part is the same in all of them.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from offab.experiments.screening.allocation import Allocation
from offab.experiments.screening.blocks import PRODUCTION_INDEX, ScreeningBlock
from offab.propensity.logging_policy import divide_or_zero
from offab.stats.constants import ARM_TOLERANCE

_MIN_REFERENCE_USERS = 30
_MIN_DEVIATION = 4  # in standard errors. A false positive costs only precision.


@dataclass(frozen=True)
class ListLengths:
    """What the log shows of the lists' lengths. An arm is *irregular* if it has its own reach.

    Attributes:
        reach: By position: the regular arms' rows for each request whose declared list fills it.
        is_irregular: By arm. Production is regular.
        rows_per_request: (arms, positions).
    """

    reach: np.ndarray
    is_irregular: np.ndarray
    rows_per_request: np.ndarray

    @classmethod
    def measure(cls, blocks: Iterable[ScreeningBlock], allocation: Allocation) -> ListLengths:
        """Some rows of `blocks` must count under `allocation`."""
        sums = np.sum([_sum_block(block, allocation) for block in blocks], axis=0)
        is_irregular = _find_irregular_arms(sums[2:])
        rows, requests, filled_rows, filling_requests = sums[:4]
        reach = divide_or_zero(
            filled_rows[~is_irregular].sum(axis=0), filling_requests[~is_irregular].sum(axis=0)
        )
        return cls(reach, is_irregular, divide_or_zero(rows, requests))


def compute_declared_lengths(block: ScreeningBlock, arm: int, allocation: Allocation) -> np.ndarray:
    """Return, by row, the length of the arm's list. An unknown list fills every position."""
    policy = block.served[arm]
    if not policy or (arm == PRODUCTION_INDEX and allocation.is_production_mismatched):
        return np.full(len(block.arm), len(allocation.position_weights), np.int32)
    if arm == PRODUCTION_INDEX or not policy.uses_baseline.any():
        return policy.list_length
    fallback = compute_declared_lengths(block, PRODUCTION_INDEX, allocation)
    return np.where(policy.uses_baseline, fallback, policy.list_length)


def _sum_block(block: ScreeningBlock, allocation: Allocation) -> np.ndarray:
    """Return seven sums over the users, with shape (7, arms, positions).

    They are of the rows, the requests, x, y, x**2, x y and y**2. A user's y is the number of their
    requests whose declared list fills the position, and x is the number of its rows in those.
    """
    arm_count, position_count = len(block.served), len(allocation.position_weights)
    weights = (allocation.shares[block.arm, block.day] > 0) * (
        1.0 if block.sample_weight is None else block.sample_weight
    )
    sums = np.zeros((7, arm_count, position_count))
    for arm in range(arm_count):
        if not len(rows := np.flatnonzero(block.arm == arm)):
            continue
        lengths = compute_declared_lengths(block, arm, allocation)[rows]
        positions, row_weights = block.position[rows], weights[rows]
        users = np.cumsum(np.diff(block.user[rows], prepend=block.user[rows[0]]) != 0)
        cells, size = users * (position_count + 1), (users[-1] + 1) * (position_count + 1)
        x, by_length = (
            np.bincount(cells + index, values, size).reshape(-1, position_count + 1)
            for index, values in (
                (positions, row_weights * (positions < lengths)),
                (lengths, row_weights * block.request_shares[rows]),
            )
        )
        x, y = x[:, :-1], by_length[:, ::-1].cumsum(axis=1)[:, -2::-1]
        sums[0, arm] = np.bincount(positions, row_weights, position_count)
        sums[1, arm] = by_length.sum()
        sums[2:, arm] = [values.sum(axis=0) for values in (x, y, x * x, x * y, y * y)]
    return sums


def _find_irregular_arms(moments: np.ndarray) -> np.ndarray:
    """Compare each arm's reach with production's, or with all arms' where production has few users.

    `moments` are the last five sums of `_sum_block`.
    """
    rows, requests, _, _, squared_requests = moments
    user_counts = divide_or_zero(requests**2, squared_requests)[PRODUCTION_INDEX]
    x, y, xx, xy, yy = np.where(
        user_counts >= _MIN_REFERENCE_USERS, moments[:, PRODUCTION_INDEX], moments.sum(axis=1)
    )
    reach = divide_or_zero(x, y)
    variance = np.maximum(xx - 2 * reach * xy + reach**2 * yy, 0)
    variances = divide_or_zero(variance, yy) * squared_requests
    variances += divide_or_zero(variance, y**2) * requests**2
    limits = np.maximum(_MIN_DEVIATION * np.sqrt(variances), ARM_TOLERANCE * reach * requests)
    is_irregular = (np.abs(rows - reach * requests) > limits).any(axis=1)
    is_irregular[PRODUCTION_INDEX] = False
    return is_irregular
