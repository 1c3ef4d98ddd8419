"""Reads a result from a driver that returns Python rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from offab.runtime.garbage_collection import pause_gc
from offab.sources.formats.reader import SAMPLE_ROWS, FieldPath, Reader
from offab.sources.parsing import from_python

type Rows = Sequence[Sequence[Any]]

_FETCH_ROWS = 100_000


class RowReader(Reader):
    """`fetch_rows(n)` returns about n more rows, and none at the end of the result."""

    def __init__(self, name: str, columns: list[str], fetch_rows: Callable[[int], Rows]) -> None:
        super().__init__(name, columns)
        self._fetch_rows, self._first_rows = fetch_rows, fetch_rows(SAMPLE_ROWS)

    def _sample_values(self, column: str) -> list[Any]:
        index = self.stored_columns.index(column)
        return [row[index] for row in self._first_rows]

    def _read_tables(self, paths: list[FieldPath], batch_size: int) -> Iterator[pa.Table]:
        table = self._to_table(self._first_rows, paths)
        while table is not None:
            yield table
            with pause_gc():  # garbage collection would take twice as long as reading
                table = self._to_table(self._fetch_rows(min(batch_size, _FETCH_ROWS)), paths)

    def _to_table(self, rows: Rows, paths: list[FieldPath]) -> pa.Table | None:
        if not rows:
            return None
        columns = dict(zip(self.stored_columns, zip(*rows, strict=True), strict=True))
        return pa.table({name: from_python(columns[name]) for name, *_ in paths})
