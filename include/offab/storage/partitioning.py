"""The layout of the extracted log: users hash into buckets, and a shard is a range of buckets.

A shard bounds memory use and holds all the rows of its users. This module accesses no file.
"""

from collections.abc import Sequence
from datetime import date

from pydantic import BaseModel

from offab.kernels.buckets import BUCKET_COUNT as BUCKET_COUNT

BucketRange = tuple[int, int]  # half-open: (start, stop)

# Columns that the extracted rows have only with certain settings.
WEIGHT_COLUMN = "_weight"  # with `log.weight`
PINNED_COLUMN = "_pinned"  # with `log.pinned`
# Followed by a metric of `log.chosen`: the chosen ids that aren't in the request's list.
UNMATCHED_COLUMN_PREFIX = "_unmatched "
# With pinned positions, where `position` is the rank among the unpinned ones.
LOGGED_POSITION_COLUMN = "_logged_position"

SHARD_ROWS = 200_000
_MAX_SHARD_COUNT = 2_048
# For parallelism, a small log has up to this many shards, if each gets the minimum row count.
_SMALL_LOG_SHARD_COUNT = 4
_MIN_SHARD_ROWS = 25_000


def plan_shards(rows_by_bucket: Sequence[int]) -> list[BucketRange]:
    """Return bucket ranges with about equal row counts.

    They depend only on the log, so that results don't depend on the machine.
    """
    row_count = sum(rows_by_bucket)
    min_shard_count = min(_SMALL_LOG_SHARD_COUNT, row_count // _MIN_SHARD_ROWS)
    shard_count = min(max(1, min_shard_count, -(-row_count // SHARD_ROWS)), _MAX_SHARD_COUNT)
    shards, start_bucket, start_row, stop_row = [], 0, 0, 0
    for bucket, bucket_rows in enumerate(rows_by_bucket):
        stop_row += bucket_rows
        # A large bucket may cross several of the equally spaced boundaries, but ends one shard.
        if (
            bucket_rows
            and stop_row * shard_count // row_count > start_row * shard_count // row_count
        ):
            shards.append((start_bucket, bucket + 1))
            start_bucket, start_row = bucket + 1, stop_row
    return shards


class LogLayout(BaseModel):
    """The files, shards and columns of the extracted log."""

    files: list[str]  # spill files, relative to the work directory
    shards: list[BucketRange]
    row_count: int  # excludes pinned rows
    total_weight: float = 0  # the sum of the sample weights; `row_count` if the log has none
    columns: list[str]
    days: list[date] | None  # every day from the first that has rows to the last
    position_count: int  # of the positions that the policy fills
    position_labels: list[str] = []  # the log's value for each of those positions
    anonymous_users: list[str] = []  # their requests are separate units, in any shard
    labels: dict[str, list[str]]  # the values of each segment and strata column
    numeric_features: list[str]  # the reward model's features that are numeric in every row

    @property
    def unit_column(self) -> str | None:
        return get_unit_column(self.columns)


def get_unit_column(columns: Sequence[str]) -> str | None:
    """Return the column by which rows are bucketed, and standard errors are clustered."""
    return next((name for name in ("user_id", "request_id") if name in columns), None)
