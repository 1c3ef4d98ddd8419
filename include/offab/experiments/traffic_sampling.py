"""Building a `TrafficModel` from the log's first shards, which are a random sample of users."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from offab.config.metrics import Metric
from offab.experiments.traffic import TrafficModel
from offab.log.impressions import Impressions
from offab.metrics.columns import MetricColumns, MetricDefinitions
from offab.storage.partitioning import BUCKET_COUNT, BucketRange, LogLayout

_MIN_RESPONSES = 2_000  # enough to estimate the goal's variance to within a few percent
_MAX_SHARDS = 5
_MAX_DAYS = 56  # the most recent are used


def sample_traffic(
    layout: LogLayout,
    read_shard: Callable[[BucketRange], pa.Table | None],
    definitions: MetricDefinitions,
    goal_name: str,
    goal: Metric,
    logged_value: float,
    cap_users: bool,
) -> TrafficModel | None:
    """Read shards until they have enough responses, and aggregate the goal by user and period.

    Returns None if the goal is not a ratio of sums over users, or if the sample has no responses.
    `logged_value` is the goal's value in the whole log. `cap_users` caps them as the analysis will.
    """
    chunks, user_count, response_count = [], 0, 0
    for shard in layout.shards[:_MAX_SHARDS]:
        rows = Impressions.from_unsorted_table(read_shard(shard))
        columns = MetricColumns(rows, definitions)
        if (ratio := columns.compute_ratio_columns(goal_name, goal)) is None:
            return None
        weighted_ratio = (values * rows.sample_weight for values in ratio)
        chunks.append((user_count + columns.user, _get_times(rows, layout), *weighted_ratio))
        user_count += len(rows.unit_offsets) - 1
        response_count += int(np.count_nonzero(ratio[0]))
        if response_count >= _MIN_RESPONSES:
            break
    users, times, numerators, denominators = map(np.concatenate, zip(*chunks, strict=True))
    periods, periods_per_day = _assign_periods(times, layout)
    is_kept, period_count = periods >= 0, int(periods.max()) + 1
    flat_indices = (users * period_count + periods)[is_kept]

    def sum_by_user_and_period(values: np.ndarray) -> np.ndarray:
        sums = np.bincount(flat_indices, values[is_kept], user_count * period_count)
        return sums.reshape(user_count, period_count)

    traffic = TrafficModel(
        sum_by_user_and_period(numerators),
        sum_by_user_and_period(denominators),
        sum_by_user_and_period(np.ones(len(users))) > 0,
        periods_per_day,
        sampling_rate=1 if shard == layout.shards[-1] else shard[1] / BUCKET_COUNT,
        # A response that describes the user, and not an item or a request, doesn't accumulate.
        is_per_user=goal.per == "user"
        and definitions.levels[goal.get_response_columns(goal_name)[0]] != "user",
    )
    if not (traffic.numerators.any() and traffic.denominators.any()):
        return None
    if cap_users:
        traffic = traffic.cap_users()
    # A rare response's variance is proportional to its rate, which the whole log estimates better.
    is_rare = response_count < _MIN_RESPONSES and numerators.min() >= 0 and logged_value > 0
    sample_value = numerators.sum() / denominators.sum()
    return replace(traffic, variance_factor=logged_value / sample_value) if is_rare else traffic


def _get_times(rows: Impressions, layout: LogLayout) -> np.ndarray:
    """Return each row's day number or, in a log of one day, its timestamp."""
    if not layout.days:
        return np.zeros(len(rows), np.int64)
    if len(layout.days) == 1 and "timestamp" in layout.columns:
        return rows.get_values("timestamp").view(np.int64)
    return rows.get_codes("day")


def _assign_periods(times: np.ndarray, layout: LogLayout) -> tuple[np.ndarray, int | None]:
    """Return each row's period index, negative for an excluded row, and `periods_per_day`."""
    if not layout.days or times.min() == times.max():
        return np.zeros(len(times), np.int64), None
    if len(layout.days) == 1:  # the two halves of the day show how often users return
        return (times > np.median(times)) * 1, 2
    day_indices = times - times.min()
    row_counts = np.bincount(day_indices)
    # The log may start or end in the middle of a day, which would underestimate the traffic.
    is_partial = row_counts < np.median(row_counts) / 2
    first_index, last_index = int(is_partial[0]), len(row_counts) - 1 - int(is_partial[-1])
    if last_index <= first_index:
        first_index, last_index = 0, len(row_counts) - 1
    first_index = max(first_index, last_index + 1 - _MAX_DAYS)
    return np.where(day_indices <= last_index, day_indices - first_index, -1), 1
