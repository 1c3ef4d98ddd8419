"""Reads the table under online.assignments."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from offab.config.online import AssignmentSettings
from offab.kernels.hashing import encode_ids
from offab.log.scan import SourceBatch, scan_partition
from offab.log.spec import LogSpec
from offab.sources.base import Partition
from offab.sources.formats.reader import Reader
from offab.sources.parsing import Column, ColumnValueError, to_ids, to_keys
from offab.sources.time_range import TimeRange

# `time` is in microseconds since the epoch, and `day` is in log.timezone.
ASSIGNMENT_SCHEMA = pa.schema(
    {"user_code": pa.int64(), "arm": pa.string(), "day": pa.date32(), "time": pa.int64()}
)


def read_assignment_rows(
    spec: LogSpec, settings: AssignmentSettings, partition: Partition, time_range: TimeRange
) -> Iterator[pa.Table]:
    """Yield tables of ASSIGNMENT_SCHEMA, each with a user's first row for each arm and day.

    `time` is moved back by `skew_minutes`. Rows with no user id are dropped: they match no user.
    """
    source_columns = dict(settings.columns)

    def resolve_columns(reader: Reader) -> dict[str, str]:
        remedy = "Correct `columns` under online.assignments."
        return {
            name: reader.require_column(column, remedy) for name, column in source_columns.items()
        }

    def to_assignments(batch: SourceBatch) -> pa.Table:
        users = batch.convert_column("user_id", to_keys)
        times = batch.convert_column("timestamp", _require_non_null).cast(pa.int64())
        columns = {
            "user_code": encode_ids(users),
            "arm": batch.convert_column("arm", lambda arms: _require_non_null(to_ids(arms))),
            "day": batch.table["day"],
            "time": pc.subtract(times, round(settings.skew_minutes * 60e6)),
        }
        table = pa.table(columns).cast(ASSIGNMENT_SCHEMA).filter(users.is_valid())
        first_rows = table.group_by(["user_code", "arm", "day"]).aggregate([("time", "min")])
        return first_rows.rename_columns({"time_min": "time"}).select(ASSIGNMENT_SCHEMA.names)

    return scan_partition(
        spec,
        settings,
        partition,
        time_range,
        resolve_columns,
        to_assignments,
        expected_columns=list(source_columns.values()),
    )


def _require_non_null(column: Column) -> Column:
    if column.null_count:
        raise ColumnValueError("has empty cells, so assignments would be lost. Fill them in.")
    return column
