"""`Pools`: the items among which a policy chooses in each context, as ragged arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from offab.kernels import hashing
from offab.kernels.ragged import take_rows


@dataclass(frozen=True)
class Pools:
    """Pool p belongs to `contexts[p]` and holds the entries `offsets[p]:offsets[p + 1]`.

    An entry is one item of one pool. Contexts and items are int64 codes.
    """

    contexts: np.ndarray  # (pool_count,)
    offsets: np.ndarray  # (pool_count + 1,)
    items: np.ndarray  # (entry_count,)
    values: Mapping[str, np.ndarray] = field(default_factory=dict)  # such as score; (entry_count,)

    @classmethod
    def from_entries(
        cls, contexts: np.ndarray, items: np.ndarray, values: Mapping[str, np.ndarray]
    ) -> tuple[Pools, np.ndarray]:
        """Group entries by context. Return the pools and each pool's first index in the input.

        Sorting is skipped if the runs of equal contexts are long, so a context whose entries aren't
        adjacent may get several pools. `from_arrow` merges them.
        """
        offsets = hashing.find_run_offsets(contexts)
        first_indices = offsets[:-1]
        if len(offsets) * 4 > len(contexts):  # the contexts are interleaved
            order = np.argsort(contexts, kind="stable")
            items, values = items[order], {name: column[order] for name, column in values.items()}
            offsets = hashing.find_run_offsets(contexts[order])
            first_indices = order[offsets[:-1]]
        return cls(contexts[first_indices], offsets, items, values), first_indices

    @classmethod
    def from_arrow(
        cls, table: pa.Table | None, selected_contexts: np.ndarray | None = None
    ) -> Pools:
        """Read rows written by `to_arrow` into one pool per context, in ascending order of context.

        If `selected_contexts` is given, it must be sorted, and all other contexts are dropped.
        """
        if table is None:
            return cls(np.empty(0, np.int64), np.zeros(1, np.int64), np.empty(0, np.int64))
        contexts = table["context"].to_numpy()
        order = np.argsort(contexts, kind="stable")
        if selected_contexts is not None:
            order = order[hashing.search_sorted_exact(contexts[order], selected_contexts) >= 0]
        run_offsets = hashing.find_run_offsets(contexts[order])
        names = [name for name in table.column_names if name not in ("context", "_bucket")]
        lists = {name: take_rows(table[name], order) for name in names}
        offsets = lists["item"].offsets.to_numpy()[run_offsets].astype(np.int64)
        values = {name: column.values.to_numpy() for name, column in lists.items()}
        items = values.pop("item").astype(np.int64)
        return cls(contexts[order][run_offsets[:-1]], offsets, items, values)

    def to_arrow(self) -> pa.Table:
        """Return a row per pool: `context`, and a list column for `item` and for each value."""
        # The narrowest integer type for the items can halve the bytes to write.
        max_magnitude = max(int(self.items.max(initial=0)), -int(self.items.min(initial=0)))
        items = self.items.astype(
            np.int16 if max_magnitude < 2**15 else np.int32 if max_magnitude < 2**31 else np.int64
        )
        offsets = pa.array(self.offsets, pa.int32())
        columns = {"item": items, **self.values}
        lists = {name: pa.ListArray.from_arrays(offsets, flat) for name, flat in columns.items()}
        return pa.table({"context": self.contexts, **lists})

    @property
    def sizes(self) -> np.ndarray:
        """The number of entries in each pool."""
        return np.diff(self.offsets)

    @property
    def entry_pool_indices(self) -> np.ndarray:
        """The pool index of each entry."""
        return np.repeat(np.arange(len(self.contexts)), self.sizes)

    def deduplicate_items(self) -> tuple[Pools, np.ndarray]:
        """Return the pools without duplicate items or values, and each old entry's new index."""
        codes = hashing.combine_codes([self.entry_pool_indices, self.items], len(self.items))
        new_entries, first_entries = hashing.factorize(codes)
        offsets = first_entries.searchsorted(self.offsets)
        return Pools(self.contexts, offsets, self.items[first_entries]), new_entries
