"""The files in which a run leaves each model's scores for the next run.

An entry is the directory extracts/scores/CREATED_AT.NAME.RANDOM. Its one file appears atomically
and never changes, so it needs no lock or lease: a reader that loses it scores again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO
from uuid import uuid4

from offab.config.project import Project
from offab.storage.cache import LogCache, is_expired, is_retention_enabled, make_entry_name
from offab.storage.files import Directory

_FILE_NAME = "scores.zip"


@dataclass(frozen=True)
class ScoreStore:
    """A project's score files. A `name` has no dot, and identifies one policy across runs."""

    project: Project

    @property
    def directory(self) -> Directory:
        return LogCache(self.project).directory / "scores"

    def open_latest(self, name: str) -> IO[bytes]:
        """Open the newest file of `name`, or raise FileNotFoundError."""
        if not (entries := self._list_complete_entries(name)):
            raise FileNotFoundError(f"{self.directory.url} has no entry named '{name}'.")
        return (self.directory / entries[-1]).open(_FILE_NAME)

    @contextmanager
    def replace_latest(self, name: str) -> Iterator[IO[bytes]]:
        """Yield a new file. If the block ends without an error, it replaces the existing ones."""
        earlier_entries = self._list_complete_entries(name)
        entry = self.directory / make_entry_name(name, uuid4().hex[:8])
        try:
            with entry.create(_FILE_NAME) as sink:
                yield sink
        except BaseException:
            entry.remove()
            raise
        for earlier_entry in earlier_entries:
            (self.directory / earlier_entry).remove()

    def evict_expired(self) -> None:
        """Remove the entries, complete or not, that `store.keep_work_days` no longer allows."""
        for entry in self._list_entries():
            if is_expired(self.project, entry) or not is_retention_enabled(self.project):
                (self.directory / entry).remove()

    def _list_entries(self) -> list[str]:
        return [entry for entry in self.directory.list_names() if entry[:8].isdecimal()]

    def _list_complete_entries(self, name: str) -> list[str]:
        return [
            entry
            for entry in self._list_entries()
            if f".{name}." in entry and (self.directory / entry).exists(_FILE_NAME)
        ]
