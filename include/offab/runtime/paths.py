"""Distinguishes a local path that doesn't exist from one that this user may not access.

pathlib and glob treat the two alike, which would silently omit part of a log, or a whole queue.
"""

import errno
import os
from pathlib import Path

from offab.errors import InputError

_NOT_FOUND_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def stat_or_none(path: Path) -> os.stat_result | None:
    """Return None if `path` doesn't exist. Raise InputError if permission is denied."""
    try:
        return path.stat()
    except PermissionError:
        raise make_permission_error(path) from None
    except OSError as error:
        if error.errno in _NOT_FOUND_ERRNOS:
            return None
        raise


def make_permission_error(path: Path) -> InputError:
    return InputError(
        f"offab can't read {path}: permission denied. "
        "Give this user permission to read it, and to enter its directories."
    )
