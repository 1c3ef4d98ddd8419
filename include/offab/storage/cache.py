"""The cache of extracted and checked logs, which the batches of one project and day share.

An entry is the directory extracts/CREATED_AT.KEY.WRITER in the store. One run writes it, and others
use it only after it has passed its checks, so it needs no lock and works on S3 as on a disk. Each
run that uses an entry holds a lease on it, which is an empty file in the entry's directory.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel, ValidationError

from offab.config.project import Project
from offab.storage.files import Directory, compute_digest

CHECKED_MARKER = "quality.json"  # written last, and only if every check passed
_LEASES_DIRECTORY = "leases"
_TIME_FORMAT = "%Y%m%dT%H%M%S"
_MAX_IDLE_ENTRIES = 2  # so that a backfill doesn't leave a copy of the log for each day
_MIN_RETENTION = timedelta(hours=1)  # so that concurrent runs don't remove each other's files


class CheckedMarker(BaseModel):
    """The field of CHECKED_MARKER by which a damaged entry is detected."""

    files_digest: str  # from `LogCache.compute_files_digest`


def get_retention_period(project: Project) -> timedelta:
    """Return the age at which cache entries and work directories are removed, even if in use."""
    return max(timedelta(days=project.settings.store.keep_work_days), _MIN_RETENTION)


def is_retention_enabled(project: Project) -> bool:
    """Whether `store.keep_work_days` allows an entry to outlive the runs that use it."""
    return timedelta(days=project.settings.store.keep_work_days) >= _MIN_RETENTION


def make_entry_name(key: str, writer: str) -> str:
    """Return the name of an entry that is created now."""
    return f"{datetime.now(UTC):{_TIME_FORMAT}}.{key}.{writer}"


def is_expired(project: Project, entry: str) -> bool:
    return _compute_age(entry) > get_retention_period(project)


@dataclass(frozen=True)
class LogCache:
    """A project's cache entries, each identified by the name of its directory."""

    project: Project

    @property
    def directory(self) -> Directory:
        return Directory(self.project.store_url) / "extracts"

    def acquire_lease(self, key: str, writer: str, holder: str) -> str:
        """Lease a checked entry that has `key`, or else one for `writer` to fill. Return its name.

        Args:
            key: A digest of everything on which the entry's content depends.
            writer: Identifies the run and its input, so that a retry resumes its own entry.
            holder: The name of the lease.
        """
        entries = [
            entry
            for entry in self._list_entries_newest_first()
            if entry.split(".")[1] == key and self._is_fresh(entry)
        ]
        for entry in list(filter(self.is_checked, entries)):
            if not self._is_intact(entry):
                entries.remove(entry)
                self.release_lease(entry, holder)
                if not self._has_leases(entry):
                    (self.directory / entry / CHECKED_MARKER).remove()
                    (self.directory / entry).remove()
                continue
            self._get_leases(entry).write(holder, b"")
            # `evict_expired` removes the marker and then lists the leases, so one sees the other.
            if self.is_checked(entry):
                return entry
            self.release_lease(entry, holder)
        incomplete_entries = (entry for entry in entries if entry.endswith(f".{writer}"))
        entry = next(incomplete_entries, make_entry_name(key, writer))
        self._get_leases(entry).write(holder, b"")
        return entry

    def is_checked(self, entry: str) -> bool:
        return (self.directory / entry).exists(CHECKED_MARKER)

    def list_intact_entries(self) -> list[Directory]:
        """Return the checked entries, newest first. With no lease, they may go at any time."""
        return [
            self.directory / entry
            for entry in self._list_entries_newest_first()
            if self._is_intact(entry)
        ]

    def compute_files_digest(self, entry: str) -> str:
        """Return a digest that changes if one of the entry's data files is changed or removed."""
        versions = (self.directory / entry).list_file_versions()
        return compute_digest(
            sorted(
                (name, version)
                for name, version in versions.items()
                if name.partition("/")[0] not in (_LEASES_DIRECTORY, CHECKED_MARKER)
                and not name.endswith(".partial")
            )
        )

    def _is_intact(self, entry: str) -> bool:
        """Whether a checked entry's files are as they were when it passed its checks."""
        try:
            content = (self.directory / entry).read(CHECKED_MARKER)
            expected_digest = CheckedMarker.model_validate_json(content).files_digest
            return expected_digest == self.compute_files_digest(entry)
        except FileNotFoundError, ValidationError:
            return False

    def is_leased(self, entry: str, holder: str) -> bool:
        return self._get_leases(entry).exists(holder)

    def release_lease(self, entry: str, holder: str) -> None:
        (self._get_leases(entry) / holder).remove()

    def evict_expired(self) -> None:
        """Remove the expired entries, and the unleased ones other than the newest reusable few."""
        idle_capacity = _MAX_IDLE_ENTRIES if self._should_keep_idle_entries() else 0
        for entry in self._list_entries_newest_first():
            has_expired = is_expired(self.project, entry)
            is_being_created = (self.directory / entry).list_names() in ([], [_LEASES_DIRECTORY])
            if (is_being_created or self._has_leases(entry)) and not has_expired:
                continue
            if idle_capacity and self.is_checked(entry) and self._is_fresh(entry):
                idle_capacity -= 1
                continue
            (self.directory / entry / CHECKED_MARKER).remove()
            if has_expired or not self._has_leases(entry):
                (self.directory / entry).remove()

    def _is_fresh(self, entry: str) -> bool:
        """Whether a run that leases it now has at least half the retention period to finish."""
        return _compute_age(entry) < get_retention_period(self.project) / 2

    def _should_keep_idle_entries(self) -> bool:
        """A query's rows are never reused by a later run, since a query has no fingerprint."""
        return is_retention_enabled(self.project) and not self.project.settings.log.databases

    def _get_leases(self, entry: str) -> Directory:
        return self.directory / entry / _LEASES_DIRECTORY

    def _has_leases(self, entry: str) -> bool:
        return bool(self._get_leases(entry).list_names())

    def _list_entries_newest_first(self) -> list[str]:
        return [name for name in reversed(self.directory.list_names()) if name[:8].isdecimal()]


def _compute_age(entry: str) -> timedelta:
    created_at = datetime.strptime(entry.split(".")[0], _TIME_FORMAT).replace(tzinfo=UTC)
    return datetime.now(UTC) - created_at
