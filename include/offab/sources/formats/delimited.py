"""CSV and TSV, including spreadsheet exports. Every value is read as text, so 007 stays 007."""

import csv
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from offab.errors import InputError
from offab.limits import MAX_ROW_BYTES
from offab.sources.files import File
from offab.sources.formats.reader import FieldPath, FileReader, normalize_column_name

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINES = 50
# Fewer lines of free text may have a row's number of delimiters by coincidence.
_MIN_ROWS_IN_UNCLOSED_QUOTE = 3


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    end_offset: int  # in bytes from the start of the file


class DelimitedReader(FileReader):
    """Detects the header line and the delimiter in `head`, the file's first bytes."""

    is_untyped = True

    def __init__(
        self,
        file: File,
        head: bytes,
        open_stream: Callable[[], pa.NativeFile],
        expected_columns: Sequence[str],
    ) -> None:
        self._header, self._open_stream = _find_header(head, expected_columns), open_stream
        super().__init__(file, self._header.names)
        self._has_rows = bool(head[self._header.end_offset :].strip())
        self.decimal_comma = self._header.delimiter == ";"

    def _read_tables(self, paths: list[FieldPath], batch_size: int) -> Iterator[pa.Table]:
        if not self._has_rows:
            return
        columns, stream = [path[0] for path in paths], self._open_stream()
        invalid_rows: list[pyarrow.csv.InvalidRow] = []

        def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
            if not row.text.strip(_DELIMITERS + ' "\x1a'):
                return "skip"
            invalid_rows.append(row)
            return "error"

        # Every column is parsed, since an unclosed quote in any of them can absorb rows.
        types = {
            str(index): pa.string() if name in columns else pa.binary()
            for index, name in enumerate(self.stored_columns)
        }
        stream.read(self._header.end_offset)
        try:
            for batch in pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=MAX_ROW_BYTES, column_names=list(types)
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._header.delimiter,
                    newlines_in_values=True,
                    invalid_row_handler=skip_if_blank,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=types, null_values=[""], strings_can_be_null=True
                ),
            ):
                for column in batch.columns:
                    self._reject_unclosed_quote(column)
                yield _drop_blank_and_header_rows(
                    pa.table({name: batch[self.stored_columns.index(name)] for name in columns})
                )
        except pa.ArrowInvalid as error:
            if "straddl" in str(error):
                raise InputError(
                    f"{self.name} has a row of over {MAX_ROW_BYTES >> 20} MB, which is the limit "
                    "for CSV, or a quote that never closes. Remove the cell, or save as Parquet."
                ) from None
            if not invalid_rows:
                raise
            row = invalid_rows[0]
            raise InputError(
                f"{self.name}: the header has {row.expected_columns} cells, but a row has "
                f"{row.actual_columns}. Quote cells that hold the delimiter "
                f"{self._header.delimiter!r}, and remove notes, totals and truncated rows.\n"
                f"    {row.text[:120]!r}"
            ) from None

    def _reject_unclosed_quote(self, column: pa.Array) -> None:
        """A quoted value may hold line breaks, but not lines with a row's number of delimiters."""
        content = column.buffers()[2]
        if not content or b"\n" not in content.to_pybytes():
            return
        delimiter, column = self._header.delimiter.encode(), column.cast(pa.binary())
        for value in column.filter(pc.match_substring(column, "\n")).to_pylist():
            lines = list(filter(bytes.strip, value.splitlines()[1:-1]))
            widths = {line.count(delimiter) + 1 for line in lines}
            if len(lines) >= _MIN_ROWS_IN_UNCLOSED_QUOTE and widths == {len(self.stored_columns)}:
                raise InputError(
                    f"{self.name}: a cell opens a quote and doesn't close it, so the rows after it "
                    "would be lost. Quote such cells, and double the quotes inside them.\n"
                    f"    {value[:60].decode(errors='replace')!r}"
                )


def _find_header(head: bytes, expected_columns: Sequence[str]) -> _Header:
    """Return the first line with the most expected columns, with ties broken by column count."""
    expected = {
        normalize_column_name(name)
        for column in expected_columns
        for name in (column, column.split(".")[0])
    }
    headers, end_offset = [], 0
    for line in head.splitlines(keepends=True)[:_MAX_HEADER_LINES]:
        end_offset += len(line)
        text = line.decode("utf-8-sig", errors="replace").rstrip("\r\n")
        for delimiter in _DELIMITERS:
            try:
                names = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            headers.append(_Header(names, delimiter, end_offset))

    def score_header(header: _Header) -> tuple[int, int]:
        names = [normalize_column_name(name) for name in header.names if name.strip()]
        # The first name may be blank, above a data frame's index.
        column_count = len(names) + (len(names) > 1 and not header.names[0].strip())
        return len(expected.intersection(names)), column_count

    return max(headers, key=score_header, default=_Header([""] if head else [], ",", end_offset))


def _drop_blank_and_header_rows(table: pa.Table) -> pa.Table:
    """Header rows recur in a file that was concatenated from several."""

    def is_blank_or_header(name: str) -> pa.ChunkedArray:
        values = pc.utf8_trim(table[name], " \t\ufeff")
        return pc.is_in(values, pa.array([None, "", name.strip()], pa.string()))

    first_name, *other_names = table.column_names
    mask = is_blank_or_header(first_name)
    if not pc.any(mask).as_py():
        return table
    return table.filter(pc.invert(reduce(pc.and_, map(is_blank_or_header, other_names), mask)))
