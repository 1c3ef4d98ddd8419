"""Pauses Python's garbage collector during work that allocates many objects and frees few."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

_lock = Lock()
# A stack, shared by all threads, of the collector's state when each active pause began.
_was_enabled: list[bool] = []


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable the collector until the last of any overlapping pauses ends."""
    with _lock:
        _was_enabled.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            if _was_enabled.pop():
                gc.enable()
