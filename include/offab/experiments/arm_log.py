"""The log's rows with their arms, and their aggregation into the records of one test."""

import datetime as dt
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.config.metrics import Metric
from offab.experiments.days import HOURS_PER_DAY
from offab.experiments.user_days import (
    ARM,
    CONTROL,
    GROUP_COUNT,
    OTHER,
    OTHER_TEST,
    MetricValues,
    UserDays,
)
from offab.kernels.hashing import search_sorted_exact
from offab.log.impressions import Impressions
from offab.metrics.columns import MetricColumns, MetricDefinitions
from offab.storage.partitioning import BucketRange

ARM_COLUMN = "_arm"  # each row's arm as a string, which is empty if it has none


@dataclass(frozen=True)
class ArmLog:
    """The checked rows of consecutive days.

    Attributes:
        read_shard: Returns the rows of a range of buckets, with ARM_COLUMN; None if it has none.
    """

    days: Sequence[dt.date]
    shards: Sequence[BucketRange]
    read_shard: Callable[[BucketRange], pa.Table | None]

    def iter_tables(self) -> Iterator[pa.Table]:
        return filter(None, map(self.read_shard, self.shards))


@dataclass(frozen=True)
class LogSummary:
    """When each arm was served, and how busy each hour was.

    Times are timestamps or, in a log that has only dated files, days.

    Attributes:
        time_ranges: By day and arm: the time of its first and of its last row.
        visits: Shape (days, HOURS_PER_DAY): the distinct users in each local hour.
    """

    time_ranges: Mapping[tuple[dt.date, str], tuple[dt.date, dt.date]]
    visits: np.ndarray

    def find_start(self, arm: str) -> tuple[dt.date, dt.date] | None:
        """Return the day and the time of the arm's first row, if it has one."""
        starts = [
            (day, start) for (day, name), (start, _) in self.time_ranges.items() if name == arm
        ]
        return min(starts, default=None)

    def list_concurrent_arms(self, arm: str) -> set[str]:
        """Return the arms that have a row after the first one of `arm`, on one of its days."""
        start = self.find_start(arm)
        return {
            name
            for (day, name), (_, end) in self.time_ranges.items()
            if start and (day, arm) in self.time_ranges and end >= start[1]
        }


def summarize_log(log: ArmLog, timezone: str) -> LogSummary:
    """Read every shard once."""
    times: dict[tuple[dt.date, str], list[dt.date]] = defaultdict(list)
    visits = np.zeros((len(log.days), HOURS_PER_DAY), np.int64)
    for table in log.iter_tables():
        time_column = _get_time_column(table)
        ranges = table.group_by(["day", ARM_COLUMN]).aggregate([(time_column, "min_max")])
        for row in ranges.to_pylist():
            times[row["day"], row[ARM_COLUMN]] += row[f"{time_column}_min_max"].values()
        hours = _get_day_indices(table, log.days[0]) * HOURS_PER_DAY
        if time_column == "timestamp":
            hours += pc.hour(table["timestamp"].cast(pa.timestamp("us", timezone))).to_numpy()
        distinct = pa.table({"hour": hours, "unit": table["_unit"]}).group_by(["hour", "unit"])
        visit_hours = distinct.aggregate([])["hour"].to_numpy()
        visits += np.bincount(visit_hours, minlength=visits.size).reshape(visits.shape)
    return LogSummary({key: (min(ends), max(ends)) for key, ends in times.items()}, visits)


@dataclass(frozen=True)
class UserDaysBuilder:
    """Aggregates shards of the log into the records of one test.

    Attributes:
        other_test_arms: The arms of the project's other tests.
        first_day: The day of the arm's first row.
        start: That row's time. A test may start in the middle of a day, before which its users
            were in the control.
    """

    arm: str
    control: str
    other_test_arms: Collection[str]
    first_day: dt.date
    start: dt.date
    metrics: Mapping[str, Metric]
    definitions: MetricDefinitions

    def iter_shards(self, log: ArmLog, earlier_log: ArmLog | None) -> Iterator[UserDays]:
        """Yield the records of each shard of `log`, with covariates from `earlier_log`."""
        for shard in log.shards:
            if table := log.read_shard(shard):
                table = table.filter(pc.greater_equal(table[_get_time_column(table)], self.start))
            if table:
                yield self._aggregate(table, earlier_log.read_shard(shard) if earlier_log else None)

    def _aggregate(self, table: pa.Table, earlier_table: pa.Table | None) -> UserDays:
        table = Impressions.from_unsorted_table(table).table
        user_codes, users = np.unique(table["_unit"].to_numpy(), return_inverse=True)
        days = _get_day_indices(table, self.first_day)
        groups = np.select(
            [
                _match_arms(table, arms)
                for arms in ([self.arm], [self.control], self.other_test_arms)
            ],
            [ARM, CONTROL, OTHER_TEST],
            OTHER,
        )
        shape = (len(user_codes), days.max() + 1, GROUP_COUNT)
        keys, metrics = self._sum_metrics(table, np.ravel_multi_index((users, days, groups), shape))
        user, day, group = np.unravel_index(keys, shape)
        covariates, earlier_arms = {}, {}
        if earlier_table:
            earlier_users = search_sorted_exact(earlier_table["_unit"].to_numpy(), user_codes)
            if (is_returning := earlier_users >= 0).any():
                earlier_table = earlier_table.filter(is_returning)
                earlier_users = earlier_users[is_returning]
                indices, earlier_metrics = self._sum_metrics(earlier_table, earlier_users)
                for name, metric in earlier_metrics.items():
                    columns = self.metrics[name].get_response_columns(name)
                    if any(self.definitions.levels[column] == "user" for column in columns[:1]):
                        continue  # the earlier rows may repeat the value that the test caused
                    covariates[name] = np.zeros((2, len(user_codes)))
                    covariates[name][:, indices] = metric.values
                earlier_arms = {
                    arm: np.unique(earlier_users[_match_arms(earlier_table, [arm])])
                    for arm in pc.unique(earlier_table[ARM_COLUMN]).to_pylist()
                    if arm not in ("", self.control)
                }
        return UserDays(len(user_codes), user, day, group, metrics, covariates, earlier_arms)

    def _sum_metrics(
        self, table: pa.Table, keys: np.ndarray
    ) -> tuple[np.ndarray, dict[str, MetricValues]]:
        """Return the sorted distinct `keys`, and each metric's totals with each key as one user."""
        order = np.argsort(keys, kind="stable")
        table = table.set_column(table.column_names.index("_unit"), "_unit", pa.array(keys))
        rows = Impressions(table.take(order).combine_chunks())
        columns, metrics = MetricColumns(rows, self.definitions), {}
        for name, metric in self.metrics.items():
            if ratio := columns.compute_ratio_columns(name, metric):
                totals = [np.bincount(columns.user, part * rows.sample_weight) for part in ratio]
                metrics[name] = MetricValues(np.array(totals), self._find_user_level(name, metric))
        return keys[order[rows.unit_offsets[:-1]]], metrics

    def _find_user_level(self, name: str, metric: Metric) -> tuple[bool, bool]:
        """Return whether the metric's numerator and its denominator describe the user."""
        if metric.item_table or metric.any:
            return False, False
        levels = [self.definitions.levels[column] for column in metric.get_response_columns(name)]
        return levels[0] == "user", (metric.per or levels[-1]) == "user"


def _get_time_column(table: pa.Table) -> str:
    return "timestamp" if "timestamp" in table.column_names else "day"


def _get_day_indices(table: pa.Table, first_day: dt.date) -> np.ndarray:
    return (table["day"].to_numpy() - np.datetime64(first_day)).astype(np.int64)


def _match_arms(table: pa.Table, arms: Collection[str]) -> np.ndarray:
    return pc.is_in(table[ARM_COLUMN], pa.array(list(arms), pa.string())).to_numpy()
