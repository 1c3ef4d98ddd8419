"""Lists the files that a path matches, on disk or in object storage. Imports no numeric library."""

import glob
import os
from collections.abc import Iterator
from datetime import date
from functools import partial
from pathlib import Path
from stat import S_ISREG
from typing import IO, Any, NamedTuple

from pydantic import BaseModel
from zlib_ng.zlib_ng import crc32  # nine times as fast as the standard library's

from offab.errors import InputError
from offab.runtime.paths import make_permission_error, stat_or_none
from offab.sources.patterns import (
    has_date_placeholder,
    is_data_path,
    parse_file_day,
    parse_hive_partitions,
    to_glob,
)
from offab.sources.remote import get_filesystem, list_matching_objects

_CHECKSUM_BLOCK_BYTES = 2**18  # fits in the CPU cache


class _Entry(NamedTuple):
    """One file of a listing."""

    name: str
    url: str
    size: int
    version: str


class File(BaseModel, frozen=True):
    """A file as it was when it was listed."""

    url: str
    name: str  # as the user would write it: relative to the project
    size: int  # in bytes
    version: str  # modification times or an ETag; empty if the file system reports neither
    day: date | None = None  # from {date} or a Hive partition

    @property
    def hive_partitions(self) -> dict[str, str]:
        return parse_hive_partitions(self.name)

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def open(self) -> IO[bytes]:
        return get_filesystem(self.url).open(self.url, block_size=2**22)

    def raise_if_changed(self) -> None:
        """Raise InputError unless the file is as listed: results are keyed by that listing."""
        try:
            size, version = _get_size_and_version(
                Path(self.url).stat() if self.is_local else get_filesystem(self.url).info(self.url)
            )
        except FileNotFoundError:
            raise InputError(
                f"{self.name} changed after the run began: it no longer exists. Run again."
            ) from None
        if (size, version) != (self.size, self.version):
            raise InputError(
                f"{self.name} changed after the run began: expected {self.size:,} bytes at version "
                f"'{self.version}', found {size:,} bytes at version '{version}'. Run again."
            )


def find_files(path: str, root: Path) -> list[File]:
    """Return the data files that a name, directory, glob or {date} pattern matches, sorted."""
    pattern = to_glob(path)
    entries = _list_remote(pattern) if "://" in path else _list_local(pattern, root)
    files = [
        File(url=url, name=name, size=size, version=version, day=parse_file_day(path, name))
        for name, url, size, version in sorted(set(entries))
        if is_data_path(name, pattern)
    ]
    return [file for file in files if file.day] if has_date_placeholder(path) else files


def require_files(path: str, root: Path) -> list[File]:
    """Return the result of `find_files`, or raise InputError if it is empty."""
    files = find_files(path, root)
    if not files:
        location = "" if "://" in path or Path(path).is_absolute() else f" in {root}"
        raise InputError(f"{path} doesn't exist: no file matches it{location}. Correct the path.")
    return files


def compute_crc32(file: File) -> int:
    """Return the checksum of the file's bytes."""
    checksum = 0
    with file.open() as stream:
        while block := stream.read(_CHECKSUM_BLOCK_BYTES):
            checksum = crc32(block, checksum)
    return checksum


def _get_size_and_version(metadata: os.stat_result | dict[str, Any]) -> tuple[int, str]:
    if isinstance(metadata, os.stat_result):
        # `cp -p` restores mtime, but not ctime.
        return metadata.st_size, f"{metadata.st_mtime_ns} {metadata.st_ctime_ns}"
    versions = (metadata[key] for key in ("ETag", "etag", "mtime", "created") if key in metadata)
    return metadata["size"], str(next(versions, ""))


def _list_local(pattern: str, root: Path) -> Iterator[_Entry]:
    for match in [pattern] if stat_or_none(root / pattern) else _expand_glob(pattern, root):
        for name in _iter_files(Path(match), pattern, root):
            if (status := stat_or_none(root / name)) and S_ISREG(status.st_mode):
                yield _Entry(name.as_posix(), str(root / name), *_get_size_and_version(status))


def _expand_glob(pattern: str, root: Path) -> list[str]:
    """glob silently skips a directory that it may not search, so permissions are checked first."""
    search, prefix = partial(glob.glob, root_dir=root, recursive=True), Path(pattern)
    while glob.has_magic(str(prefix)):
        needs_listing = glob.has_magic(prefix.name) or prefix.parent.name == "**"
        mode = os.X_OK | os.R_OK if needs_listing else os.X_OK
        for directory in search(f"{prefix.parent}/"):
            if is_data_path(directory, pattern) and not os.access(root / directory, mode):
                raise make_permission_error(root / directory)
        prefix = prefix.parent
    return search(pattern)


def _iter_files(name: Path, pattern: str, root: Path) -> Iterator[Path]:
    """Yield `name` or, if it is a directory, the files in it at any depth."""
    if not is_data_path(name.as_posix(), pattern):
        return
    if not (root / name).is_dir():
        yield name
        return
    try:
        children = list(os.scandir(root / name))
    except PermissionError:
        raise make_permission_error(root / name) from None
    for child in children:
        # A symbolic link to a directory may form a cycle.
        if not (child.is_symlink() and (root / name / child.name).is_dir()):
            yield from _iter_files(name / child.name, pattern, root)


def _list_remote(pattern: str) -> Iterator[_Entry]:
    for url, info in list_matching_objects(pattern):
        yield _Entry(url, url, *_get_size_and_version(info))
