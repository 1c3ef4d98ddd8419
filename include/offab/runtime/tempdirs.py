"""Temporary directories that hold users' rows, and so are removed even after a SIGKILL."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _MARKER_FILE = "offab-", ".locked-while-in-use"


@contextmanager
def create_temporary_directory() -> Iterator[str]:
    """Yield the path of a directory that is locked while in use, and removed afterwards."""
    remove_abandoned_directories()
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX) as directory,
        _lock_directory(directory, fcntl.LOCK_EX),
    ):
        Path(directory, _MARKER_FILE).touch()
        yield directory


def remove_abandoned_directories() -> None:
    """Remove the marked directories that aren't locked. A process's locks end when it does."""
    for directory in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # locked, another user's, or already removed
            if (directory / _MARKER_FILE).exists():
                with _lock_directory(directory, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(directory)


@contextmanager
def _lock_directory(directory: Path | str, operation: int) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
