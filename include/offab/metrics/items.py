"""The item tables of the `mips` estimator and of the slate metrics."""

from dataclasses import dataclass

import numpy as np

from offab.kernels import hashing


@dataclass(frozen=True)
class ItemTable:
    """Maps items to groups. Items that it doesn't list form group 0."""

    items: np.ndarray  # codes, ascending
    groups: np.ndarray  # each item's group index, from 1
    selected_group: int | None = None  # the group that a `share` metric measures

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    def lookup_groups(self, items: np.ndarray) -> np.ndarray:
        """Return the group index of each item code."""
        return np.append(self.groups, 0)[hashing.search_sorted_exact(items, self.items)]
