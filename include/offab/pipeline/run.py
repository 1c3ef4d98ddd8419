"""`Run`: a plan, and the work directory in which its steps store their artifacts."""

import datetime as dt
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from offab.config.policies import Policy
from offab.config.project import Project
from offab.log.spec import LogSpec
from offab.pipeline import artifacts
from offab.pipeline.artifacts import Artifact, WorkDirectory
from offab.pipeline.input_files import InputKind
from offab.pipeline.log_spec import build_log_spec
from offab.pipeline.plan import RunPlan
from offab.storage import archive
from offab.storage.cache import LogCache
from offab.storage.files import Directory


@dataclass(frozen=True)
class TaskShare:
    """The part of a step's work that task `index` of `count` does."""

    index: int = 0
    count: int = 1

    def select[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this task's items, assigned round-robin."""
        return items[self.index :: self.count]


ALL_WORK = TaskShare()


@dataclass(frozen=True)
class Run:
    """One batch's evaluation on one window.

    `url` is its directory, whose name includes a digest of `plan`. So an artifact that exists there
    was computed from the same settings and input files.
    """

    url: str
    plan: RunPlan

    @classmethod
    def open(cls, url: str) -> Run:
        return cls(url, artifacts.PLAN.read(Directory(url)))

    @property
    def project(self) -> Project:
        return Project(self.plan.root, self.plan.settings)

    @property
    def batch_name(self) -> str:
        return self.plan.header.batch

    @property
    def day(self) -> dt.date:
        """The window's last day."""
        return self.plan.header.date

    @property
    def policies(self) -> dict[str, Policy]:
        """Production's policies and the candidates, by name."""
        return self.plan.settings.production_policies | self.plan.batch.candidates

    @property
    def log_spec(self) -> LogSpec:
        return build_log_spec(self.project, self.day, self.plan.batch, self.plan.shared_columns)

    @cached_property
    def work_directory(self) -> Directory:
        return WorkDirectory(self.url, self.cache_directory)

    @property
    def cache_directory(self) -> Directory:
        """The cache entry that holds its extracted log."""
        return self._log_cache.directory / self.plan.cache_entry

    @property
    def result_directory(self) -> Directory:
        """The archive's directory for its result and report."""
        return archive.get_run_directory(self.project, self.plan.header.run_id, self.batch_name)

    @property
    def _log_cache(self) -> LogCache:
        return LogCache(self.project)

    @property
    def is_log_checked(self) -> bool:
        return self._log_cache.is_checked(self.plan.cache_entry)

    @property
    def is_open(self) -> bool:
        """Whether it still holds the lease on its cache entry, which its steps need."""
        return self._log_cache.is_leased(self.plan.cache_entry, self.plan.header.identity)

    @property
    def is_published(self) -> bool:
        return self.has_artifact(artifacts.PUBLISHED_RESULT)

    def has_artifact[T](self, artifact: Artifact[T]) -> bool:
        return artifact.exists(self.work_directory)

    def load[T](self, artifact: Artifact[T]) -> T:
        return artifact.read(self.work_directory)

    def compute_if_absent[T](self, artifact: Artifact[T], compute: Callable[[], T]) -> None:
        """Store `compute()` atomically unless the artifact exists, so a retry repeats no work."""
        if not self.has_artifact(artifact):
            artifact.write(self.work_directory, compute())

    def load_or_compute[T](self, artifact: Artifact[T], compute: Callable[[], T]) -> T:
        """Return the stored value, so that the first attempt and a retry get the same one."""
        self.compute_if_absent(artifact, compute)
        return self.load(artifact)

    def require_input_unchanged(self, name: str) -> None:
        """Raise InputError if this input changed since planning. Call it after reading it."""
        self.plan.inputs[name].require_unchanged(self.plan.root)

    def require_inputs_unchanged(self, *kinds: InputKind) -> None:
        """As `require_input_unchanged`, for every input of these kinds."""
        for run_input in self.plan.inputs.values():
            if run_input.kind in kinds:
                run_input.require_unchanged(self.plan.root)

    def release_lease(self) -> None:
        """End the run without removing its files, which its other tasks may be using."""
        self._log_cache.release_lease(self.plan.cache_entry, self.plan.header.identity)

    def close(self, *, keep_result: bool = False) -> None:
        """Release the lease, remove the run's directory, and evict unused cache entries.

        Args:
            keep_result: Keep the plan and the published result, which a retry of the last step
                needs, until the retention period ends.
        """
        self.release_lease()
        directory = Directory(self.url)
        if keep_result:
            kept_keys = {
                artifacts.PLAN.key,
                artifacts.START_TIME.key,
                artifacts.PUBLISHED_RESULT.key,
            }
            for name in set(directory.list_names()) - kept_keys:
                (directory / name).remove()
        else:
            directory.remove()
        self._log_cache.evict_expired()
