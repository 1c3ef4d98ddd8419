"""Memoization for work that several threads may request at once."""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any

from offab.errors import InputError


class KeyedMemo:
    """Computes each key's value once. Other threads that request that key wait for it."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, Lock] = {}
        self._results: dict[Hashable, Any] = {}
        self._errors: dict[Hashable, str] = {}

    def __call__[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()` or its stored result. An InputError is stored, and raised again."""
        with self._locks.setdefault(key, Lock()):
            if key in self._errors:
                raise InputError(self._errors[key])
            if key not in self._results:
                try:
                    self._results[key] = compute()
                except InputError as error:
                    self._errors[key] = str(error)
                    raise
            return self._results[key]
