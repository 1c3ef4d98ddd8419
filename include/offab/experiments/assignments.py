"""The arm of each log row, from a table of the times at which users were assigned to arms."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from offab.experiments.arms import OnlineTestSpec
from offab.experiments.days import HOURS_PER_DAY
from offab.kernels.hashing import encode_ids

_NEVER = np.datetime64("9999-12-31")
_MICROSECONDS_PER_HOUR = 3_600 * 10**6
# An arm with this many assignments, in this many distinct hours of its last 24, was being exposed.
_MIN_FINAL_EXPOSURES, _MIN_FINAL_HOURS = 30, 6


@dataclass(frozen=True)
class Assignments:
    """Assignments of users to arms, sorted by user and then by time.

    Each holds from its time until the user's next one, or until its last day is over.

    Attributes:
        arms: The names that `arm_indices` refers to.
        user_codes: As `encode_ids` returns them.
        times: In microseconds since the epoch.
        days: The local day of each time, as datetime64[D].
        last_days: Likewise, the last day on which each holds.
    """

    arms: Sequence[str]
    user_codes: np.ndarray
    arm_indices: np.ndarray
    times: np.ndarray
    days: np.ndarray
    last_days: np.ndarray

    @classmethod
    def from_table(cls, table: pa.Table, tests: Sequence[OnlineTestSpec]) -> Assignments:
        """Build them from the columns `user_code`, `arm`, `time` and `day`, which have no nulls.

        The table doesn't say when an arm stopped. That of an ended test stops with the test, or
        with the last assignment to it, whichever is later.
        """
        table = table.sort_by([(name, "ascending") for name in ("user_code", "time", "arm")])
        arms = table["arm"].combine_chunks().dictionary_encode()
        assignments = cls(
            arms.dictionary.to_pylist(),
            table["user_code"].to_numpy(),
            arms.indices.to_numpy(),
            table["time"].to_numpy(),
            table["day"].to_numpy(),
            np.full(len(table), _NEVER),
        )
        for test in tests:
            if (is_in_test := assignments._match_test(test)).any():
                last_day = test.ended_on or dt.date.max
                last_day = max(last_day, assignments.days[is_in_test].max().item())
                assignments.last_days[is_in_test] = test.get_last_day(last_day)
        return assignments

    def _match_test(self, test: OnlineTestSpec) -> np.ndarray:
        """Return which assignments are to the test's arm, and not for another test of that name."""
        first_day = test.first_day if test.reuses_arm else dt.date.min
        return (
            (self.arm_indices == (self.arms.index(test.arm) if test.arm in self.arms else -1))
            & (self.days >= np.datetime64(first_day))
            & (self.days <= np.datetime64(test.get_last_day(dt.date.max)))
        )

    def is_test_served(self, test: OnlineTestSpec, first_day: dt.date, last_day: dt.date) -> bool:
        """Return whether an assignment to the test's arm holds on any of these days."""
        holds = (self.days <= np.datetime64(last_day)) & (
            self.last_days >= np.datetime64(first_day)
        )
        return first_day <= last_day and bool((self._match_test(test) & holds).any())

    def find_stop_day(self, test: OnlineTestSpec) -> dt.date | None:
        """Return the day of the arm's last assignment, if later days would have had some too.

        Returns None if they were made in batches, or had become rare. First exposures may all fall
        on the first day, so that day alone is no evidence.
        """
        is_in_test = self._match_test(test)
        hours = self.times[is_in_test] // _MICROSECONDS_PER_HOUR
        final_hours = hours[hours > hours.max(initial=0) - HOURS_PER_DAY]
        if (
            _MIN_FINAL_EXPOSURES <= len(final_hours) < len(hours)
            and len(np.unique(final_hours)) >= _MIN_FINAL_HOURS
        ):
            return self.days[is_in_test].max().item()
        return None

    def select_since_test(self, test: OnlineTestSpec) -> Assignments:
        """Drop the assignments from before the first day with one to the test's arm.

        The control of an earlier test would otherwise add users whom this test never exposed.
        """
        is_kept = self.days >= self.days[self._match_test(test)].min(initial=_NEVER)
        names = ("user_codes", "arm_indices", "times", "days", "last_days")
        return replace(self, **{name: getattr(self, name)[is_kept] for name in names})

    def lookup_arms(self, rows: pa.Table) -> pa.Array:
        """Return the arm of each canonical log row, or null if its user had none at its time."""
        if not len(self.user_codes):
            return pa.nulls(len(rows), pa.string())
        user_codes = encode_ids(rows["user_id"])
        times = rows["timestamp"].cast(pa.int64()).fill_null(0).to_numpy()
        # A binary search of all rows at once, each among its own user's assignments.
        starts = self.user_codes.searchsorted(user_codes, "left")
        lows, highs = starts, self.user_codes.searchsorted(user_codes, "right")
        while (is_open := lows < highs).any():
            middles = np.where(is_open, (lows + highs) // 2, 0)
            is_earlier = self.times[middles] <= times
            lows = np.where(is_open & is_earlier, middles + 1, lows)
            highs = np.where(is_open & ~is_earlier, middles, highs)
        indices = lows - 1
        holds = (lows > starts) & (rows["day"].to_numpy() <= self.last_days[indices])
        return pa.array(self.arms).take(pa.array(self.arm_indices[indices], mask=~holds))
