"""Parquet, read by row group and by leaf column.

pyarrow.dataset isn't used, because it can't select one field of a list of records.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from offab.sources.files import File
from offab.sources.formats.arrow_types import make_prototype
from offab.sources.formats.reader import SAMPLE_ROWS, FieldPath, FileReader, to_sample
from offab.sources.parsing.timestamps import UTC_TIMESTAMP
from offab.sources.time_range import TimeRange


class ParquetReader(FileReader):
    def __init__(self, file: File, stream: Any) -> None:
        # Spark's INT96 timestamps overflow as nanoseconds.
        self._parquet = pq.ParquetFile(
            stream, coerce_int96_timestamp_unit="us", pre_buffer=False, buffer_size=2**20
        )
        self._schema = self._parquet.schema_arrow
        super().__init__(file, self._schema.names)
        self._leaf_paths = self._parquet.reader.column_paths
        self._row_groups: Sequence[int] = range(self._parquet.num_row_groups)

    def list_row_group_sizes(self) -> list[int]:
        return [self._parquet.metadata.row_group(index).num_rows for index in self._row_groups]

    def select_row_groups(self, indices: range) -> None:
        self._row_groups = indices

    def push_down_time_range(self, column: str, time_range: TimeRange) -> bool:
        row_group_count = len(self._row_groups)
        if [column] in self._leaf_paths and len(self._row_groups) > 1:
            leaf, metadata = self._leaf_paths.index([column]), self._parquet.metadata
            self._row_groups = [
                index
                for index in self._row_groups
                if _may_overlap(metadata.row_group(index).column(leaf), time_range)
            ]
        return len(self._row_groups) < row_group_count

    def _sample_values(self, column: str) -> list[Any]:
        try:
            return [make_prototype(self._schema.field(column).type, is_top_level=True)]
        except LookupError:
            # All partitions of a file sample its first rows, so that they find the same fields.
            row_groups = range(self._parquet.num_row_groups)
            return to_sample(self._read_row_groups(row_groups, [(column,)], SAMPLE_ROWS), column)

    def _read_tables(self, paths: list[FieldPath], batch_size: int) -> Iterator[pa.Table]:
        return self._read_row_groups(self._row_groups, paths, batch_size)

    def _read_row_groups(
        self, row_groups: Sequence[int], paths: list[FieldPath], batch_size: int
    ) -> Iterator[pa.Table]:
        if not row_groups:
            return
        leaves = sorted({leaf for path in paths for leaf in self._find_leaves(path)})
        int96_columns = {
            self._leaf_paths[leaf][0]
            for leaf in leaves
            if self._parquet.schema.column(leaf).physical_type == "INT96"
        }
        # Callers read several files concurrently, one for each thread.
        batches = self._parquet.reader.iter_batches(
            batch_size, row_groups, leaves, use_threads=False
        )
        for batch in batches:
            table = pa.Table.from_batches([batch])
            if int96_columns:  # Spark and Hive write these in UTC, without recording a time zone
                fields = (
                    _with_utc_timestamps(field) if field.name in int96_columns else field
                    for field in table.schema
                )
                table = table.cast(pa.schema(fields))
            yield table

    def _find_leaves(self, path: FieldPath) -> list[int]:
        """A leaf's path also has the levels of its lists, and lacks the keys of a map."""
        leaves = [leaf for leaf, names in enumerate(self._leaf_paths) if names[0] == path[0]]
        return [leaf for leaf in leaves if set(path) <= set(self._leaf_paths[leaf])] or leaves


def _with_utc_timestamps(field: pa.Field) -> pa.Field:
    if pa.types.is_struct(field.type):
        return field.with_type(pa.struct(map(_with_utc_timestamps, field.type)))
    return field.with_type(UTC_TIMESTAMP) if pa.types.is_timestamp(field.type) else field


def _may_overlap(chunk: pq.ColumnChunkMetaData, time_range: TimeRange) -> bool:
    """A chunk with null timestamps is always read, so that the caller can report them."""
    statistics = chunk.statistics
    if statistics is None or not statistics.has_min_max or statistics.null_count:
        return True
    low, high = statistics.min, statistics.max
    if not isinstance(low, datetime):
        return True
    start, end = time_range.to_comparable(is_naive=low.tzinfo is None)
    return low < end and high >= start
