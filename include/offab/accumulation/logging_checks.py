"""The statistics that test whether the declared logging policy produced the log."""

import numpy as np

from offab.accumulation.statistics import (
    ITEM_HASH_BUCKETS,
    LOGGING_FIT_TERMS,
    DuplicateSlateStatistics,
    LoggingPolicyFitStatistics,
)
from offab.accumulation.user_counts import UserContextCounts
from offab.kernels import hashing
from offab.metrics.columns import MetricColumns
from offab.propensity.logging_policy import KnownLogging, LoggingPolicy
from offab.propensity.marginal_kernels import compute_marginal_moments, sum_over_positions
from offab.stats.clustered import ClusteredSums

_MIN_PROBABILITY = 1e-9  # keeps one outlier from dominating the test
_MIN_DRAW_COUNT = 100  # marginals from fewer Monte Carlo draws are too noisy to test
_CACHE_WINDOW_HOURS = (1, 6)


def compute_fit_statistics(
    logging: LoggingPolicy,
    columns: MetricColumns,
    counts: UserContextCounts,
    item_buckets: np.ndarray,
) -> LoggingPolicyFitStatistics | None:
    """Return None unless the policy's marginals are declared, and precise enough to test.

    `counts` must cover all of the block's rows.
    """
    if not isinstance(logging, KnownLogging):
        return None
    draw_counts = logging.compute_draw_counts()
    if np.any((draw_counts > 0) & (draw_counts < _MIN_DRAW_COUNT)):
        return None
    block, rows, actions = logging.block, logging.block.rows, logging.block.actions
    propensities, marginals = logging.row_propensities, logging.action_marginals
    log_marginals = np.maximum(marginals, np.float32(_MIN_PROBABILITY))
    np.log(log_marginals, out=log_marginals)
    moments = compute_marginal_moments(actions.offsets, marginals, log_marginals)
    mass, expected_propensity, expected_log, expected_squared_log = moments
    surprise = np.log(np.maximum(propensities, _MIN_PROBABILITY))
    surprise -= expected_log.take(block.context_position_by_row)
    weight, user_starts = rows.sample_weight, rows.unit_offsets[:-1]
    by_user = np.stack(  # LOGGING_FIT_TERMS
        [
            np.add.reduceat(weight, user_starts),
            np.add.reduceat(surprise * weight * (propensities > 0), user_starts),
            counts.sum_context_position_values(expected_squared_log - expected_log**2),
            counts.sum_context_position_values(mass),
            np.add.reduceat(weight * (propensities == 0), user_starts),
        ]
    )
    expected_counts = sum_over_positions(actions.offsets, marginals, counts.totals)
    by_position = [
        np.bincount(rows.position, propensities * weight, block.position_count),
        np.einsum("cp,cp->p", counts.totals, expected_propensity),
    ]
    return LoggingPolicyFitStatistics(
        ClusteredSums.from_user_sums(LOGGING_FIT_TERMS, by_user),
        observed_counts=np.bincount(item_buckets[actions.index_by_row], weight, ITEM_HASH_BUCKETS),
        expected_counts=np.bincount(item_buckets, expected_counts, ITEM_HASH_BUCKETS),
        excess_repeats=_count_excess_repeats(logging, columns) + float(weight @ (weight - 1)),
        by_position=np.stack(by_position),
        position_gap_count=_count_position_gaps(columns),
    )


def compute_duplicate_slate_statistics(
    logging: LoggingPolicy, columns: MetricColumns, log_row_count: int
) -> DuplicateSlateStatistics | None:
    """Count the users who got equal slates close in time, as under a cache. Needs timestamps."""
    rows, requests = columns.rows, columns.request
    if not rows.has_column("timestamp"):
        return None
    first_rows = hashing.factorize(requests)[1]
    slate_hashes = np.zeros(len(first_rows), np.int64)
    row_hashes = hashing.hash_values(hashing.hash_values(rows.get_codes("item_id")) + rows.position)
    # np.add.at takes its fast path only if the two dtypes are the same object.
    np.add.at(slate_hashes, requests, row_hashes.view(slate_hashes.dtype))
    # A probable slate recurs whether or not it is cached.
    is_improbable = np.bincount(requests, logging.row_propensities < 0.5) > 0
    slate_hashes, first_rows = slate_hashes[is_improbable], first_rows[is_improbable]
    days = rows.get_codes("day")[first_rows]
    hours = rows.get_values("timestamp")[first_rows].astype("M8[h]")
    # A user who gets one slate twice in a day counts once.
    codes = hashing.combine_codes([slate_hashes, days, columns.user[first_rows]], len(days))
    kept = hashing.factorize(codes)[1]
    slate_hashes, days, hours = slate_hashes[kept], days[kept], hours[kept].view(np.int64)

    observed, expected = np.zeros((2, len(_CACHE_WINDOW_HOURS)))
    if same_day_pairs := _count_equal_pairs(days):
        duplicate_pairs = _count_equal_pairs(days, slate_hashes)
        for index, window_hours in enumerate(_CACHE_WINDOW_HOURS):
            windows = hours // window_hours
            observed[index] = _count_equal_pairs(days, windows, slate_hashes)
            expected[index] = duplicate_pairs * _count_equal_pairs(days, windows) / same_day_pairs
    squared_share = (len(rows) / log_row_count) ** 2
    return DuplicateSlateStatistics(observed, expected, squared_share, len(is_improbable))


def _count_excess_repeats(logging: LoggingPolicy, columns: MetricColumns) -> float:
    """Return the pairs of rows with equal user, position and item, minus their expected count."""
    rows = columns.rows
    user_positions = columns.user * logging.block.position_count + rows.position
    other_row_counts = np.bincount(user_positions)[user_positions] - 1
    repeats = _count_equal_pairs(
        rows.get_codes("item_id"), rows.position, offsets=rows.unit_offsets
    )
    return float(repeats - other_row_counts @ logging.row_propensities)


def _count_position_gaps(columns: MetricColumns) -> float:
    """Return 0 for a log that has no request ids, or that is declared as sampled."""
    rows = columns.rows
    if not rows.has_column("request_id") or rows.has_column("_weight"):
        return 0.0
    slate_lengths = np.zeros(columns.request.max() + 1)
    np.maximum.at(slate_lengths, columns.request, rows.position + 1.0)
    return float(slate_lengths.sum() - len(rows))


def _count_equal_pairs(*keys: np.ndarray, offsets: np.ndarray | None = None) -> float:
    """Return the number of ordered pairs that agree in every key, within any `offsets`."""
    sizes = np.bincount(hashing.factorize(hashing.combine_codes(keys, len(keys[0])), offsets)[0])
    return float(sizes @ (sizes - 1))
