"""JSON Lines: one object a line. Only the requested fields are kept."""

import io
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.json

from offab.errors import InputError
from offab.limits import MAX_LINE_BYTES
from offab.sources.files import File
from offab.sources.formats.reader import SAMPLE_ROWS, FieldPath, FileReader
from offab.sources.parsing import from_python, parse_json

_BLOCK_BYTES, _SAMPLE_BYTES = 2**25, 2**20


class JsonLinesReader(FileReader):
    """Infers the columns from the first lines, and from the first line with each expected field."""

    def __init__(self, file: File, stream: pa.NativeFile, expected_columns: Sequence[str]) -> None:
        self._stream = io.BufferedReader(stream)
        block = self._first_block = _read_block(file.name, self._stream, _BLOCK_BYTES)
        lines = io.BytesIO(block).readlines(_SAMPLE_BYTES)[:SAMPLE_ROWS]
        for field in {name for column in expected_columns for name in column.split(".")}:
            if (offset := block.find(f'"{field}"'.encode())) >= 0:
                lines.append(block[block.rfind(b"\n", 0, offset) + 1 : block.index(b"\n", offset)])
        self._sample = [_parse_line(file.name, line) for line in lines if line.strip()]
        super().__init__(file, list(dict.fromkeys(chain.from_iterable(self._sample))))

    def _sample_values(self, column: str) -> list[Any]:
        return [record.get(column) for record in self._sample]

    def _read_tables(self, paths: list[FieldPath], batch_size: int) -> Iterator[pa.Table]:
        table = _to_table(self._sample, paths)
        later_blocks = iter(lambda: _read_block(self.name, self._stream, _BLOCK_BYTES // 8), b"")
        for block in chain([self._first_block], later_blocks):
            try:
                table = pyarrow.json.read_json(
                    pa.BufferReader(block),
                    pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
                    pyarrow.json.ParseOptions(table.schema, unexpected_field_behavior="ignore"),
                )
                table.validate(full=True)
            except pa.ArrowException:  # Arrow rejects mixed types, and integers above 2^63
                lines = filter(bytes.strip, io.BytesIO(block))
                records = [_prune_fields(_parse_line(self.name, line), paths) for line in lines]
                table = _to_table(records, paths)
            yield from (
                table.slice(start, batch_size) for start in range(0, len(table), batch_size)
            )


def _read_block(file_name: str, stream: io.BufferedReader, min_bytes: int) -> bytes:
    """Return whole lines, or b"" at the end. Raises InputError for a line over MAX_LINE_BYTES."""
    block = stream.read(min_bytes) + stream.readline(MAX_LINE_BYTES + 1)
    block, start = block.replace(b"\r", b"\n"), 0
    while len(block) - start > MAX_LINE_BYTES:
        if not (start := block.rfind(b"\n", start, start + MAX_LINE_BYTES + 1) + 1):
            raise InputError(
                f"{file_name} has a line of over {MAX_LINE_BYTES >> 20} MB, which is the "
                "limit. Write one JSON object a line."
            )
    return block if block.endswith(b"\n") or not block else block + b"\n"


def _parse_line(file_name: str, line: bytes) -> dict[str, Any]:
    try:
        if isinstance(record := parse_json(line), dict):
            return record
    except UnicodeDecodeError:
        raise
    except ValueError:
        pass
    text = line[:120].decode(errors="replace").strip()
    raise InputError(
        f"{file_name}: a line isn't a JSON object. Write one object a line.\n    {text!r}"
    )


def _prune_fields(value: Any, paths: Sequence[FieldPath]) -> Any:
    """Return `value` without the fields that are on none of `paths`."""
    if not all(paths) or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [_prune_fields(element, paths) for element in value]
    return {
        key: _prune_fields(value.get(key), subpaths)
        for key, subpaths in _group_paths(paths).items()
    }


def _group_paths(paths: Sequence[FieldPath]) -> dict[str, list[FieldPath]]:
    """Return the remainders of `paths`, by their first name."""
    groups: dict[str, list[FieldPath]] = {}
    for path in paths:
        groups.setdefault(path[0], []).append(path[1:])
    return groups


def _to_table(records: Sequence[Mapping[str, Any]], paths: Sequence[FieldPath]) -> pa.Table:
    return pa.table(
        {
            name: from_python(_prune_fields([record.get(name) for record in records], subpaths))
            for name, subpaths in _group_paths(paths).items()
        }
    )
