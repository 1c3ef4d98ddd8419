"""Each user's requests in time order, and the impressions of an item that precede each row."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offab.kernels import hashing
from offab.kernels.jit import kernel
from offab.metrics.columns import MetricColumns
from offab.propensity.block import Block


class RepeatCounts(NamedTuple):
    """Counts within the window, by row."""

    earlier_impressions: np.ndarray  # of the row's item to its user: the row's *repeat count*
    total_impressions: np.ndarray  # of the row's item to its user
    earlier_requests: np.ndarray  # of the row's user
    total_requests: np.ndarray  # of the row's user


@dataclass(frozen=True, eq=False)
class RequestHistory:
    """A block's rows, ordered by user, then by time, and grouped by request.

    A request whose rows are in several contexts has a group for each.
    """

    ordered_rows: np.ndarray
    request_offsets: np.ndarray  # delimits each request's part of `ordered_rows`
    user_offsets: np.ndarray  # delimits each user's requests
    counts: RepeatCounts

    @classmethod
    def from_block(cls, block: Block, columns: MetricColumns) -> RequestHistory | None:
        """Return None without user ids or timestamps, and for a sampled log, which omits rows."""
        rows = block.rows
        if rows.has_column("_weight") or not all(map(rows.has_column, ("user_id", "timestamp"))):
            return None
        requests, first_rows = hashing.factorize(columns.request)
        users = columns.user[first_rows]
        # The hash orders a user's simultaneous requests independently of the files' order.
        keys = [rows.get_values("timestamp")[first_rows], users]
        if rows.has_column("request_id"):
            keys.insert(0, hashing.hash_values(rows.get_codes("request_id")[first_rows]))
        ranks = np.empty(len(first_rows), np.int64)
        ranks[np.lexsort(keys)] = np.arange(len(first_rows))
        row_ranks = ranks[requests]
        sort_keys = row_ranks * len(block.contexts) + block.contexts.index_by_row
        ordered_rows = np.argsort(sort_keys, kind="stable")
        request_offsets = hashing.find_run_offsets(sort_keys[ordered_rows])
        request_counts = np.bincount(users)
        pair_codes = hashing.combine_codes([columns.user, rows.get_codes("item_id")], len(rows))
        counts = RepeatCounts(
            *_count_impressions(ordered_rows, hashing.factorize(pair_codes)[0]),
            earlier_requests=row_ranks - (request_counts.cumsum() - request_counts)[columns.user],
            total_requests=request_counts[columns.user],
        )
        return cls(
            ordered_rows, request_offsets, request_offsets.searchsorted(rows.unit_offsets), counts
        )


@kernel
def _count_impressions(
    ordered_rows: np.ndarray, pair_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return, by row, the earlier rows and all rows of its (user, item) pair."""
    totals, earlier = np.zeros(len(pair_indices), np.int64), np.empty(len(pair_indices), np.int64)
    for row in ordered_rows:
        earlier[row] = totals[pair_indices[row]]
        totals[pair_indices[row]] += 1
    return earlier, totals[pair_indices]
