"""The reader interface that every file format and every source implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import reduce
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from offab.errors import InputError, format_suggestion
from offab.sources.files import File
from offab.sources.formats.arrow_types import make_prototype, to_plain_column
from offab.sources.parsing import (
    Column,
    add_column_context,
    extract_field,
    parse_literal,
    to_ids,
    to_numbers,
)
from offab.sources.time_range import TimeRange

BATCH_ROWS, SAMPLE_ROWS = 2**20, 1_000
FieldPath = tuple[str, ...]  # a column, followed by the names of nested fields
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class MissingColumnError(InputError):
    def __init__(self, source_name: str, column: str, hint: str, remedy: str) -> None:
        super().__init__(f"{source_name} has no column '{column}'. {hint} {remedy}".strip())
        self.column, self.hint = column, hint


class Reader(ABC):
    """One open file or query result, with the source's own column names and types.

    A dotted name such as `items.id` selects a field of a record, or of each record in a list.
    A subclass must implement `_read_tables`.

    Attributes:
        name: Identifies the data in messages.
        stored_columns: The columns in the data itself.
        columns: `stored_columns`, followed by the keys of `partition_values`.
        partition_values: Constant columns that only the path holds, as in Hive partitions.
        day: The date that the data is filed under, if any.
        decimal_comma: Whether a comma in a number is known to be the decimal mark.
        is_untyped: Whether the format stores every value as text.
        total_row_count: The number of rows that were read, once all of them have been.
    """

    decimal_comma = False
    is_untyped = False
    total_row_count: int | None = None

    def __init__(
        self,
        name: str,
        stored_columns: list[str],
        partition_values: Mapping[str, str] = {},
        day: date | None = None,
    ) -> None:
        self.name, self.stored_columns = name, stored_columns
        self.partition_values, self.day = partition_values, day
        normalized = set(map(normalize_column_name, stored_columns))
        self.columns = stored_columns + [
            key for key in partition_values if normalize_column_name(key) not in normalized
        ]
        self._paths: dict[str, FieldPath] = {column: (column,) for column in self.columns}
        self._conditions: dict[str, str | bool] = {}
        self._sampled_records: dict[FieldPath, list[dict[str, Any]]] = {}

    @abstractmethod
    def _read_tables(self, paths: list[FieldPath], batch_size: int) -> Iterator[pa.Table]:
        """Yield the columns that `paths` start at. Fields on no path may be left out."""

    def _sample_values(self, column: str) -> list[Any]:
        """Return some values of `column`, from which the fields of its records are inferred."""
        return to_sample(self._read_tables([(column,)], SAMPLE_ROWS), column)

    def push_down_time_range(self, column: str, time_range: TimeRange) -> bool:
        """Skip data that metadata shows to have no timestamp `column` in `time_range`.

        Returns whether any row may be skipped because of `time_range`.
        """
        return False

    def raise_if_changed(self) -> None:  # noqa: B027
        """Raise InputError if the data is known to have changed since it was listed."""

    @property
    def is_empty(self) -> bool:
        """Whether there are no columns, as in the part file of a task that had no rows."""
        return not self.stored_columns

    def list_fields(self, column: str) -> list[str]:
        """Return the field names of a column that `find_column` returned, if it holds records."""
        records = self._sample_records(self._paths[column])
        return list({str(key): None for record in records for key in record})

    def find_column(self, name: str) -> str | None:
        """Return the source's spelling of a column or dotted field name, or None if absent."""
        column = _find_name(name, self.columns, self.name)
        for dot in (index for index, character in enumerate(name) if character == "."):
            parent = None if column else self.find_column(name[:dot])
            if parent and (
                field := _find_name(name[dot + 1 :], self.list_fields(parent), self.name)
            ):
                column = f"{parent}.{field}"
                self._paths[column] = (*self._paths[parent], field)
        return column

    def require_column(self, name: str, remedy: str, parent: str | None = None) -> str:
        """Return the result of `find_column`, or raise MissingColumnError.

        The message suggests a column or a field of `parent`, and ends with `remedy`.
        """
        if (column := self.find_column(name)) is not None:
            return column
        parent = self.find_column(name.rpartition(".")[0]) if "." in name else parent
        fields = [f"{parent}.{field}" for field in self.list_fields(parent)] if parent else []
        return require_column(name, [*self.columns, *fields], self.name, remedy)

    def read_batches(
        self, columns: Iterable[str], batch_size: int = BATCH_ROWS
    ) -> Iterator[pa.Table]:
        """Yield non-empty tables of `columns`, which must be names that `find_column` returned."""
        columns = list(columns)
        for table in self.read_stored_batches(columns, batch_size):
            if self._conditions:
                table = table.filter(self.match_where(table))
            if len(table):
                yield self.extract_columns(table, columns)

    def set_where(self, where: Mapping[str, str | bool]) -> None:
        """Make `read_batches` yield only the rows that have all these values, by column."""
        self._conditions = {
            self.require_column(column, "Correct `where`."): value
            for column, value in where.items()
        }

    def match_where(self, stored_table: pa.Table) -> Column:
        """Return whether each row has the values of `set_where`. A null equals no value."""
        table, masks = self.extract_columns(stored_table, self._conditions), []
        for column, value in self._conditions.items():
            with add_column_context(self.name, column):
                if isinstance(value, bool):
                    masks.append(pc.equal(to_numbers(table[column], lenient=True), float(value)))
                else:
                    masks.append(pc.equal(to_ids(table[column]), value))
        return reduce(pc.and_, masks).fill_null(False)

    def read_stored_batches(self, columns: Iterable[str], batch_size: int) -> Iterator[pa.Table]:
        """Yield non-empty tables of the top-level columns that hold `columns`, with none parsed.

        They also hold the columns of `set_where`, and the rows that it excludes.
        """
        paths = dict.fromkeys(self._paths[column] for column in (*columns, *self._conditions))
        stored_paths = [path for path in paths if path[0] in self.stored_columns]
        tables = self._read_tables(stored_paths or [(self.stored_columns[0],)], batch_size)
        row_count = 0
        for table in filter(len, tables):
            row_count += len(table)
            yield pa.table(list(map(to_plain_column, table.columns)), table.column_names)
        self.total_row_count = row_count

    def extract_columns(self, table: pa.Table, columns: Iterable[str]) -> pa.Table:
        """Return `columns` for any rows of a table that `read_stored_batches` yielded."""
        arrays = {}
        for column in columns:
            top_level, *fields = self._paths[column]
            if top_level in self.stored_columns:
                with add_column_context(self.name, column):
                    arrays[column] = reduce(extract_field, fields, table[top_level])
            else:
                value = self.partition_values[top_level]
                scalar = pa.scalar(None if value == _HIVE_NULL else value, "str")
                arrays[column] = pa.repeat(scalar, len(table))
        return pa.table(arrays)

    def _sample_records(self, path: FieldPath) -> list[dict[str, Any]]:
        if path not in self._sampled_records:
            if len(path) > 1:
                values = [record.get(path[-1]) for record in self._sample_records(path[:-1])]
            else:
                values = self._sample_values(path[0]) if path[0] in self.stored_columns else []
            values = [parse_literal(value) if isinstance(value, str) else value for value in values]
            self._sampled_records[path] = [
                element
                for value in values
                for element in (value if isinstance(value, list) else [value])
                if isinstance(element, dict)
            ]
        return self._sampled_records[path]


class FileReader(Reader):
    """A reader of one file."""

    def __init__(self, file: File, stored_columns: list[str]) -> None:
        super().__init__(file.name, stored_columns, file.hive_partitions, file.day)
        self._file = file

    def raise_if_changed(self) -> None:
        self._file.raise_if_changed()

    def list_row_group_sizes(self) -> list[int]:
        """Return the row count of each row group. A text format has no row groups."""
        return []

    def select_row_groups(self, indices: range) -> None:
        """Read only these row groups."""


class SchemaReader(Reader):
    """A reader of data whose Arrow schema is known before any row is read."""

    def __init__(self, name: str, schema: pa.Schema, day: date | None = None) -> None:
        super().__init__(name, schema.names, day=day)
        self._schema = schema

    def _sample_values(self, column: str) -> list[Any]:
        try:
            return [make_prototype(self._schema.field(column).type, is_top_level=True)]
        except LookupError:
            return super()._sample_values(column)


def regroup_batches(batches: Iterable[pa.RecordBatch], batch_size: int) -> Iterator[pa.Table]:
    """Yield tables of at most `batch_size` rows, concatenating smaller batches of one schema."""
    for _, compatible_batches in groupby(batches, lambda batch: batch.schema):
        buffer: list[pa.RecordBatch] = []
        row_count = 0
        for batch in compatible_batches:
            for start in range(0, len(batch), batch_size):
                rows = batch.slice(start, batch_size)
                if row_count + len(rows) > batch_size:
                    yield pa.Table.from_batches(buffer).combine_chunks()
                    buffer, row_count = [], 0
                buffer.append(rows)
                row_count += len(rows)
        if buffer:
            yield pa.Table.from_batches(buffer).combine_chunks()


def find_timestamp_field(schema: pa.Schema, name: str | None, source_name: str) -> pa.Field | None:
    """Return the top-level column that matches `name`, if it has a timestamp type."""
    column = name and _find_name(name, schema.names, source_name)
    is_timestamp = column and pa.types.is_timestamp(schema.field(column).type)
    return schema.field(column) if is_timestamp else None


def to_sample(tables: Iterator[pa.Table], column: str) -> list[Any]:
    """Return the first values of `column` in the first table, as Python objects."""
    table = next(tables, None)
    return table[column][:SAMPLE_ROWS].to_pylist(maps_as_pydicts="lossy") if table else []


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded and stripped, with underscores for spaces."""
    return name.strip().casefold().replace(" ", "_")


def require_column(name: str, columns: Sequence[str], source_name: str, remedy: str) -> str:
    """Return the one of `columns` that matches `name`, or raise MissingColumnError."""
    column = _find_name(name, columns, source_name)
    if column is None:
        hint = format_suggestion(name, [column[:60] for column in columns if column])
        raise MissingColumnError(source_name, name, hint, remedy)
    return column


def _find_name(name: str, columns: Sequence[str], source_name: str) -> str | None:
    """An exact match takes precedence over a normalized one."""
    matches = [column for column in columns if column == name] or [
        column for column in columns if normalize_column_name(column) == normalize_column_name(name)
    ]
    if len(matches) > 1:
        raise InputError(
            f"{source_name} has {len(matches)} columns named '{name}'. Keep one of them."
        )
    return matches[0] if matches else None
