"""Sessions as flat arrays of clicks, and their split by time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.errors import InputError

NEVER = np.iinfo(np.int64).max
UNKNOWN = -1


@dataclass(frozen=True, eq=False)
class Sessions:
    """All sessions' clicks, concatenated. Times are Unix milliseconds."""

    ids: pa.Array  # by session
    users: pa.Array
    lengths: np.ndarray
    items: np.ndarray  # by click: an index into the catalogue
    times: np.ndarray
    order_times: np.ndarray  # the session's next order of the clicked item, or NEVER
    catalogue: pa.Array

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        """The index of each session's first click."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def last_clicks(self) -> np.ndarray:
        """The index of each session's last click."""
        return self.starts + self.lengths - 1

    @cached_property
    def session_indices(self) -> np.ndarray:
        """The index of each click's session."""
        return np.repeat(np.arange(len(self), dtype=np.int32), self.lengths)

    @cached_property
    def is_ordered(self) -> np.ndarray:
        """Whether each click is followed by an order of its item."""
        return self.order_times != NEVER

    @cached_property
    def next_clicks(self) -> np.ndarray:
        """The indices of the prediction targets: every click except a session's first."""
        return np.delete(np.arange(len(self.items)), self.starts)

    @property
    def click_counts(self) -> np.ndarray:
        return np.bincount(self.items, minlength=len(self.catalogue))

    def split(
        self, test_share: float = 0.1, test_from: datetime | None = None
    ) -> tuple[Sessions, Sessions]:
        """Return the events before a cutoff, and the sessions that start at or after it.

        The cutoff is `test_from`, or else the start of the latest `test_share` of the sessions.
        """
        cutoff = to_milliseconds(test_from) if test_from else self._find_test_start(test_share)
        past = self.select(self.times < cutoff)
        # Orders after the cutoff would leak labels into training.
        past = replace(
            past, order_times=np.where(past.order_times < cutoff, past.order_times, NEVER)
        )
        held_out = self.select_since(cutoff)
        for relation, subset in (("before", past), ("from", held_out)):
            if not len(subset.next_clicks):
                raise InputError(
                    f"No session {relation} {to_datetime(cutoff):%Y-%m-%d %H:%M:%S} UTC has two "
                    f"clicks, so there is nothing to predict. The clicks span {self.period}; "
                    "split them at another time, or provide more sessions."
                )
        return past, held_out

    def select_since(self, cutoff: int) -> Sessions:
        """Return the sessions that start at or after `cutoff`, in Unix milliseconds."""
        return self.select((self.times[self.starts] >= cutoff)[self.session_indices])

    def select(self, click_mask: np.ndarray) -> Sessions:
        """Return the clicks where `click_mask` is true, dropping sessions that become empty."""
        lengths = np.bincount(self.session_indices[click_mask], minlength=len(self))
        is_kept = lengths > 0
        return Sessions(
            ids=self.ids.filter(is_kept),
            users=self.users.filter(is_kept),
            lengths=lengths[is_kept],
            items=self.items[click_mask],
            times=self.times[click_mask],
            order_times=self.order_times[click_mask],
            catalogue=self.catalogue,
        )

    @property
    def period(self) -> str:
        first, last = to_datetime(self.times.min()), to_datetime(self.times.max())
        return f"{first:%Y-%m-%d %H:%M:%S} to {last:%Y-%m-%d %H:%M:%S} UTC"

    def _find_test_start(self, test_share: float) -> int:
        if not 0 < test_share < 1:
            raise InputError(f"The test share must be between 0 and 1, not {test_share}.")
        test_count = max(1, round(test_share * len(self)))
        return int(np.sort(self.times[self.starts])[-test_count])


# Returns each session's next list, of shape (session_count, k), as indices into its catalogue.
ServingFunction = Callable[[Sessions], np.ndarray]


def find_item_indices(catalogue: pa.Array, item_ids: pa.Array) -> np.ndarray:
    """Return the index of each of `item_ids` in `catalogue`, or UNKNOWN."""
    return pc.index_in(item_ids, catalogue).fill_null(UNKNOWN).to_numpy()


def to_milliseconds(timestamp: datetime) -> int:
    """Return Unix milliseconds. A naive `timestamp` is read as UTC."""
    return round(
        (timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)).timestamp() * 1000
    )


def to_datetime(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
