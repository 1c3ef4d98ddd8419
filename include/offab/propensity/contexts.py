"""The distinct contexts of a block: rows that every policy and the reward model treat alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np

from offab.kernels import hashing
from offab.log.impressions import Impressions


@dataclass(frozen=True, eq=False)
class Contexts:
    """The contexts of some impressions, numbered in the order of their first rows."""

    rows: Impressions
    index_by_row: np.ndarray
    first_rows: np.ndarray  # by context
    row_counts: np.ndarray  # by context
    folds: np.ndarray  # by context: the reward model's cross-fitting fold

    @classmethod
    def from_keys(
        cls, rows: Impressions, folds: np.ndarray, keys: Sequence[np.ndarray]
    ) -> Contexts:
        """Group the rows that agree in `folds` and in every key. Each holds a code for each row."""
        codes = hashing.combine_codes([folds, *keys], len(rows))
        index_by_row, first_rows = hashing.factorize(codes)
        return cls(rows, index_by_row, first_rows, np.bincount(index_by_row), folds[first_rows])

    def __len__(self) -> int:
        return len(self.first_rows)

    def get_codes(self, column: str) -> np.ndarray:
        """Return each context's code in a log column that is constant within contexts."""
        return self.rows.get_codes(column)[self.first_rows]

    def select_after(self, day: date | None) -> np.ndarray:
        """Return a mask of the contexts later than `day`; all of them if it is None."""
        if day is None:
            return np.ones(len(self), bool)
        return self.get_codes("day") > encode_day(day)


def encode_day(day: date) -> int:
    """Return the code that the log's `day` column has for a date: days since 1970-01-01."""
    return (day - date(1970, 1, 1)).days


def get_day_codes(rows: Impressions) -> np.ndarray:
    """Return each row's day code, or zeros if the log has no days."""
    return rows.get_codes("day") if rows.has_column("day") else np.zeros(len(rows), np.int64)
