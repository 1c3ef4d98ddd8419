"""Records the CRC-32 of files as they are written, and verifies it as they are copied."""

import io
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, cast

from zlib_ng.zlib_ng import crc32

from offab.storage.files import Directory

_BLOCK_BYTES = 2**20


class _ChecksumWriter(io.RawIOBase):
    def __init__(self, sink: IO[bytes]) -> None:
        self._sink, self.checksum = sink, 0

    def writable(self) -> bool:
        return True

    def write(self, data: Buffer) -> int:
        self.checksum = crc32(data, self.checksum)
        return self._sink.write(data)


@dataclass(frozen=True)
class ChecksumDirectory(Directory):
    """A view of a directory that records the checksum of each file that is written through it."""

    checksums: dict[str, int] = field(default_factory=dict)  # by name

    def write(self, name: str, content: bytes | str) -> None:
        super().write(name, content)
        self.checksums[name] = crc32(content.encode() if isinstance(content, str) else content)

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        with super().create(name) as sink:
            writer = _ChecksumWriter(sink)
            yield cast(IO[bytes], writer)
        self.checksums[name] = writer.checksum


class _ChecksumError(OSError):
    """Discards the copy of a damaged file."""


def copy_file(
    source: Directory, name: str, target: Directory, new_name: str, checksum: int
) -> bool:
    """Copy a file. Return False, and create nothing, on an I/O error or another `checksum`."""
    try:
        with source.open(name) as stream, target.create(new_name) as sink:
            writer = _ChecksumWriter(sink)
            while block := stream.read(_BLOCK_BYTES):
                writer.write(block)
            if writer.checksum != checksum:
                raise _ChecksumError
    except OSError:
        return False
    return True
