"""The keys by which impressions are joined to the pools of a staged table."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from offab.log.impressions import Impressions
from offab.policies.staged import StagedTable

_BEFORE_FIRST_PERIOD = np.iinfo(np.int64).min


def get_period_starts(
    staged: StagedTable, rows: Impressions, row_indices: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """Return, for each selected row, the latest `valid_from` or day of `staged` at or before it.

    The unit is microseconds or days since 1970. A row before the first period gets the lowest
    int64, which matches no pool.
    """
    if staged.valid_from_times:
        starts, times = staged.valid_from_times, rows.table["timestamp"].cast(pa.int64()).to_numpy()
    else:
        starts, times = staged.days, rows.get_codes("day")
    period_indices = np.searchsorted(starts, times[row_indices], "right")
    return np.array([_BEFORE_FIRST_PERIOD, *starts])[period_indices]


def get_context_key_codes(tables: Iterable[StagedTable], rows: Impressions) -> list[np.ndarray]:
    """Return columns of codes such that rows equal in all of them share a pool in every table."""
    columns: dict[str, None] = {}
    tables_by_periods: dict[tuple[int, ...], StagedTable] = {}
    for staged in tables:
        columns |= dict.fromkeys([*staged.keys, "day"] if staged.days else staged.keys)
        if staged.valid_from_times:
            tables_by_periods[tuple(staged.valid_from_times)] = staged
    return [
        *map(rows.get_codes, columns),
        *(get_period_starts(staged, rows) for staged in tables_by_periods.values()),
    ]
