"""A directory, local or in object storage, whose files are written atomically."""

import errno
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

import fsspec

from offab.errors import InputError

_STORE_REMEDY = "set store.url in offab.yaml to a directory that is writable"
_VERSION_KEYS = ("size", "ETag", "etag", "mtime", "created")  # on Linux, `created` is the ctime


@dataclass(frozen=True)
class Directory:
    """A local path or an fsspec URL. The `name` of a file in it may contain slashes."""

    url: str

    @cached_property
    def _filesystem(self) -> Any:
        # Other workers write here too, so a cached listing would go stale.
        return fsspec.url_to_fs(self.url, use_listings_cache=False)[0]

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def __truediv__(self, name: str) -> Directory:
        return Directory(self.get_path(name))

    def get_path(self, name: str) -> str:
        return f"{self.url}/{name}"

    def exists(self, name: str) -> bool:
        return bool(self._filesystem.exists(self.get_path(name)))

    def list_names(self) -> list[str]:
        """Return the sorted names of its direct children; none if it doesn't exist."""
        try:
            paths = self._filesystem.ls(self.url, detail=False)
        except FileNotFoundError, NotADirectoryError:
            return []
        return sorted(path.rstrip("/").rsplit("/", 1)[-1] for path in paths)

    def list_file_versions(self) -> dict[str, str]:
        """Return the size and the modification stamp of each file at any depth, by name."""
        prefix = self._filesystem._strip_protocol(self.url)
        return {
            path.removeprefix(f"{prefix}/"): " ".join(str(info.get(key)) for key in _VERSION_KEYS)
            for path, info in self._filesystem.find(self.url, detail=True).items()
        }

    def open(self, name: str) -> IO[bytes]:
        return self._filesystem.open(self.get_path(name), "rb", block_size=2**20)

    def read(self, name: str) -> bytes:
        return self._filesystem.cat_file(self.get_path(name))

    def write(self, name: str, content: bytes | str) -> None:
        data = content.encode() if isinstance(content, str) else content
        if not self.is_local:
            with _translate_permission_errors(self.get_path(name), _STORE_REMEDY):
                # One request, where `create` makes three.
                self._filesystem.pipe_file(self.get_path(name), data)
            return
        with self.create(name) as file:
            file.write(data)

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """Yield a stream for a file that appears only if the block ends without an error."""
        if self.is_local:
            with open_atomic(Path(self.get_path(name)), _STORE_REMEDY) as file:
                yield file
            return
        upload = self._filesystem.open(self.get_path(name), "wb", autocommit=False)
        try:
            with upload:
                yield upload
            upload.commit()
        except BaseException:
            upload.discard()
            raise

    def remove(self) -> None:
        """Remove the directory, or the file, at `url`, if it exists."""
        try:
            with _translate_permission_errors(self.url, _STORE_REMEDY):
                self._filesystem.rm(self.url, recursive=True)
        except FileNotFoundError:
            return


@contextmanager
def open_atomic(path: Path, remedy: str = "choose another path") -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` if the block ends without an error.

    Args:
        remedy: The alternative that the message for a permission error suggests.
    """
    temporary_path = path.with_name(f".{uuid4().hex}.partial")
    with _translate_permission_errors(path, remedy):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = temporary_path.open("wb")
    try:
        with file:
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def _translate_permission_errors(path: Path | str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not (isinstance(error, PermissionError) or error.errno == errno.EROFS):
            raise
        raise InputError(
            f"offab can't write to {error.filename or path}: {error.strerror or error}. "
            f"Give this user permission to write there, or {remedy}."
        ) from None


def to_safe_name(text: str) -> str:
    """Return `text` if it is a safe file name, or else a readable form of it with a digest."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,99}", text):
        return text
    readable = re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[:60]
    return f"{readable or 'x'}.{compute_digest(text)[:10]}"


def compute_digest(*parts: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of the parts' `repr`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
