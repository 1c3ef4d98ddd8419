"""Detects a file's format and compression from its content, and opens a reader for it."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from typing import Any

import pyarrow as pa

from offab.errors import InputError
from offab.limits import MAX_JSON_DEPTH
from offab.sources.files import File
from offab.sources.formats.parquet import ParquetReader
from offab.sources.formats.reader import FileReader
from offab.sources.remote import get_filesystem

_HEAD_BYTES = 2**20
_PARQUET_MAGIC, _ZIP_MAGIC, _UTF8_BOM = b"PAR1", b"PK\x03\x04", b"\xef\xbb\xbf"
_CODECS_BY_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_FORMAT_REMEDY = "Save it as Parquet, or as CSV or JSON Lines in UTF-8."


@contextmanager
def open_file(file: File, expected_columns: Sequence[str]) -> Iterator[FileReader]:
    """Yield a reader for `file`, and raise InputError for corrupt data that is read through it.

    `expected_columns` helps to find a CSV header, and JSON fields that few lines have.
    """
    try:
        with ExitStack() as stack:
            yield _create_reader(file, expected_columns, stack)
    except RecursionError:
        raise InputError(
            f"{file.name} has records nested over {MAX_JSON_DEPTH} levels deep, which is the limit."
            " Leave those fields out."
        ) from None
    except pa.ArrowMemoryError:
        raise
    except (pa.ArrowException, UnicodeDecodeError, OSError) as error:
        file.raise_if_changed()
        # Arrow reports corrupt data as a bare OSError with no errno. Others may be transient.
        is_system_error = isinstance(error, OSError) and (error.errno or type(error) is not OSError)
        if is_system_error and not isinstance(error, PermissionError):
            raise
        cause = str(error).strip()[:300]
        if "utf8" in cause.casefold().replace("-", ""):
            raise InputError(f"{file.name} isn't UTF-8 text. {_FORMAT_REMEDY}") from None
        raise InputError(f"{file.name} can't be read: {cause}. Export it again.") from None


def _create_reader(file: File, expected_columns: Sequence[str], stack: ExitStack) -> FileReader:
    # One read of a small file is faster than several.
    content = get_filesystem(file.url).cat_file(file.url) if file.size < _HEAD_BYTES else None

    def open_raw() -> Any:
        if content is not None:
            return pa.BufferReader(content)
        return stack.enter_context(pa.OSFile(file.url) if file.is_local else file.open())

    raw_stream = open_raw()
    magic = raw_stream.read(4)
    if magic == _PARQUET_MAGIC:
        return ParquetReader(file, raw_stream)
    codec = next((name for key, name in _CODECS_BY_MAGIC.items() if magic.startswith(key)), None)
    raw_stream.seek(0)
    head = pa.input_stream(raw_stream, compression=codec).read(_HEAD_BYTES)

    def open_decompressed() -> pa.NativeFile:
        return pa.input_stream(open_raw(), compression=codec)

    if head.startswith(_PARQUET_MAGIC):  # Parquet needs random access
        decompressed = stack.enter_context(TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(open_decompressed(), decompressed)
        return ParquetReader(file, decompressed)
    return _create_text_reader(file, head, open_decompressed, expected_columns)


def _create_text_reader(
    file: File,
    head: bytes,
    open_stream: Callable[[], pa.NativeFile],
    expected_columns: Sequence[str],
) -> FileReader:
    from offab.sources.formats.delimited import DelimitedReader
    from offab.sources.formats.json_lines import JsonLinesReader

    name, text = file.name, head.removeprefix(_UTF8_BOM).lstrip()
    if not text:
        return DelimitedReader(file, b"", open_stream, expected_columns)
    if name.casefold().endswith((".parquet", ".pq")):
        raise InputError(f"{name} can't be read: it isn't a Parquet file. Export it again.")
    if b"\0" in text[:1000] or text.startswith(_ZIP_MAGIC):
        raise InputError(
            f"{name} is a spreadsheet, UTF-16 text or other binary data. {_FORMAT_REMEDY}"
        )
    if text.startswith(b"[") and text[1:].lstrip().startswith(b"{"):
        raise InputError(f"{name} is one JSON array. Write one object a line (JSON Lines).")
    if text.startswith(b"{"):
        return JsonLinesReader(file, open_stream(), expected_columns)
    return DelimitedReader(file, head, open_stream, expected_columns)
