"""Each arm's share of the users on each day, as the log shows it, and the checks of the serving."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add

import numpy as np

from offab.experiments.screening.blocks import PRODUCTION_INDEX, ScreeningBlock
from offab.stats.mergeable import Mergeable

_MAX_UNEXPLAINED_SHARE = 0.1  # of an arm's rows, as for production in the offline evaluation
_MAX_SWITCH_SHARE, _MIN_SWITCHES = 0.5, 30


@dataclass(frozen=True)
class Allocation(Mergeable):
    """Counts of a test's traffic. `+` merges disjoint sets of users."""

    # (arms, days). A user whom two arms served on a day is divided between them by rows.
    visits: np.ndarray
    row_counts: np.ndarray  # (arms, days)
    unexplained_counts: np.ndarray  # (arms, days): see `ScreeningBlock.find_unexplained_rows`
    # (2, arms, days): see `ScreeningBlock.find_distinguishing_rows`.
    distinguishing_counts: np.ndarray
    user_counts: np.ndarray  # (arms,)
    position_weights: np.ndarray  # (positions,)
    # (2,): how often a contender's user next came on another day in the same arm, or in another.
    transition_counts: np.ndarray

    @classmethod
    def measure(
        cls, blocks: Iterable[ScreeningBlock], day_count: int, position_count: int
    ) -> Allocation:
        """`blocks` must not be empty."""
        return reduce(add, (cls._from_block(block, day_count, position_count) for block in blocks))

    @classmethod
    def _from_block(cls, block: ScreeningBlock, day_count: int, position_count: int) -> Allocation:
        arm_count = len(block.served)

        def sum_by_arm_and_day(values: np.ndarray | None) -> np.ndarray:
            sums = np.bincount(block.arm * day_count + block.day, values, arm_count * day_count)
            return sums.reshape(arm_count, day_count)

        if block.sample_weight is None:
            user_days = block.user * day_count + block.day
            visit_shares = 1 / np.bincount(user_days)[user_days]
        else:  # whether a sample has a user depends on the responses, so count the requests
            visit_shares = block.sample_weight * block.request_shares
        is_return = (np.diff(block.user) == 0) & (block.arm[:-1] != PRODUCTION_INDEX)
        is_switch = np.diff(block.arm) != 0
        is_transition = is_return & (is_switch | (np.diff(block.day) != 0))
        user_arms = np.flatnonzero(np.bincount(block.user * arm_count + block.arm))
        return cls(
            sum_by_arm_and_day(visit_shares),
            sum_by_arm_and_day(None),
            sum_by_arm_and_day(block.find_unexplained_rows()),
            np.stack(list(map(sum_by_arm_and_day, block.find_distinguishing_rows()))),
            np.bincount(user_arms % arm_count, minlength=arm_count),
            np.bincount(block.position, block.sample_weight, position_count),
            np.bincount(is_switch[is_transition], minlength=2),
        )

    @cached_property
    def is_mismatched(self) -> np.ndarray:
        """(arms, days): whether a contender's rows contradict its declaration."""
        is_mismatched = self.unexplained_counts > _MAX_UNEXPLAINED_SHARE * self.row_counts
        # A contender that is close to production is estimated from the few rows where they differ.
        arm_counts, production_counts = self.distinguishing_counts
        limits = _MAX_UNEXPLAINED_SHARE * (arm_counts + production_counts)
        is_mismatched |= production_counts > limits
        is_mismatched[PRODUCTION_INDEX] = False
        return is_mismatched

    @property
    def is_production_mismatched(self) -> bool:
        limit = _MAX_UNEXPLAINED_SHARE * self.row_counts[PRODUCTION_INDEX].sum()
        return bool(self.unexplained_counts[PRODUCTION_INDEX].sum() > limit)

    @cached_property
    def shares(self) -> np.ndarray:
        """(arms, days): 0 where the rows don't count, as on a day without production or arms."""
        visits = np.where(self.is_mismatched, 0, self.visits)
        visits = visits * ((visits[PRODUCTION_INDEX] > 0) & visits[1:].any(axis=0))
        return visits / np.maximum(visits.sum(axis=0), 1e-300)

    @property
    def position_shares(self) -> np.ndarray:
        return self.position_weights / self.position_weights.sum()

    @property
    def is_assigned_by_user(self) -> bool:
        """False if most of the contenders' users were in another arm when they next came."""
        switch_count = self.transition_counts[1]
        limit = max(_MIN_SWITCHES, _MAX_SWITCH_SHARE * self.transition_counts.sum())
        return bool(switch_count <= limit)
