"""Removes unavailable items, such as those out of stock, from a policy's pools."""

from dataclasses import dataclass

import numpy as np

from offab.kernels import hashing
from offab.kernels.ragged import gather_runs, locate_items
from offab.policies.pools import Pools


@dataclass(frozen=True)
class AvailablePools:
    """One pool for each distinct pair of an original pool and a set of unavailable items."""

    pools: Pools  # without values
    pool_indices: np.ndarray  # for each context; -1 if it had no pool or has no item left
    source_entries: np.ndarray  # each entry's index in the original pools
    position_shifts: np.ndarray | None  # for `kind: lists`: how many positions each entry moves up

    def select_values(self, original_values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the original pools' values for the remaining entries."""
        values = {name: column[self.source_entries] for name, column in original_values.items()}
        if self.position_shifts is not None:
            values["position"] = values["position"] - self.position_shifts
        return values


def remove_unavailable_items(
    pools: Pools, pool_indices: np.ndarray, unavailable: Pools, unavailable_indices: np.ndarray
) -> AvailablePools:
    """Subtract each context's unavailable items from its pool.

    `pool_indices` and `unavailable_indices` give each context's index in `pools` and in
    `unavailable`, or -1 for none.
    """
    has_pool, radix = pool_indices >= 0, len(unavailable.contexts) + 1
    pair_codes = (pool_indices * radix + unavailable_indices + 1)[has_pool]
    pairs, pair_indices = np.unique(pair_codes, return_inverse=True)
    pair_pools, pair_sets = pairs // radix, pairs % radix - 1
    sizes = pools.sizes[pair_pools]
    offsets = np.r_[0, sizes.cumsum()]
    entries = gather_runs(np.arange(len(pools.items)), pools.offsets[pair_pools], sizes)
    items = gather_runs(pools.items, pools.offsets[pair_pools], sizes)
    is_kept = locate_items(offsets, items, pair_sets, unavailable.offsets, unavailable.items) < 0

    position_shifts = None
    if "draw" in pools.values:
        entry_pairs = np.repeat(np.arange(len(pairs)), sizes)
        slates = hashing.combine_codes([entry_pairs, pools.values["draw"][entries]], len(entries))
        positions = pools.values["position"][entries]
        position_shifts = _count_removed_above(slates, positions, ~is_kept)[is_kept]

    kept_sizes = sizes - np.diff(np.flatnonzero(~is_kept).searchsorted(offsets))
    has_items = kept_sizes > 0
    new_pool_indices = np.full(len(pool_indices), -1)
    new_pool_indices[has_pool] = np.where(has_items, np.cumsum(has_items) - 1, -1)[pair_indices]
    kept_offsets = np.r_[0, kept_sizes[has_items].cumsum()]
    kept_pools = Pools(pools.contexts[pair_pools[has_items]], kept_offsets, items[is_kept])
    return AvailablePools(kept_pools, new_pool_indices, entries[is_kept], position_shifts)


def _count_removed_above(
    slates: np.ndarray, positions: np.ndarray, is_removed: np.ndarray
) -> np.ndarray:
    """Return, for each entry, the number of removed entries above it in its slate."""
    order = np.lexsort((positions, slates))
    offsets = hashing.find_run_offsets(slates[order])
    cumulative = np.r_[0, np.cumsum(is_removed[order])]
    counts = np.empty(len(order), np.int64)
    counts[order] = cumulative[:-1] - np.repeat(cumulative[offsets[:-1]], np.diff(offsets))
    return counts
