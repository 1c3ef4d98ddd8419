"""The one list of a run's input files.

Planning fingerprints it and sizes the tasks by it. The steps check against it that a file didn't
change while they read it. `offab check` validates it, and `offab propensities` refuses to overwrite
a file in it. A setting that names a file needs an entry in `list_run_inputs`, and nothing else.
"""

from contextlib import suppress
from enum import StrEnum, auto
from pathlib import Path

from pydantic import BaseModel

from offab.config.batch import Batch, find_batch_files, load_batch
from offab.config.metrics import ItemTableSettings
from offab.config.policies import ModelPolicy, Policy, PythonPolicy
from offab.config.project import Project, ProjectSettings
from offab.errors import InputError
from offab.policies.code_files import list_code_files
from offab.policies.model_files import list_model_paths
from offab.policies.staged import get_side_table_paths
from offab.sources.files import find_files
from offab.sources.inventory import compute_fingerprint, require_input, sum_file_sizes
from offab.storage.files import compute_digest

# The prefix of the names of inputs that aren't policies. No candidate's name can have it.
_RESERVED_PREFIX = "production/#"


class InputKind(StrEnum):
    LOG = auto()  # the impressions, their response tables and assignments, and the custom suite
    POLICY = auto()
    SIDE_TABLE = auto()  # features, unavailable items and logged pools
    ITEM_TABLE = auto()  # of a metric, or of `estimators.item_groups`
    REWARD_ESTIMATOR = auto()  # the project's module that `reward_model.estimator` names


class RunInput(BaseModel, frozen=True):
    """The files behind one policy or setting.

    Attributes:
        name: A policy's name, or a reserved name. It is the key in the result's `fingerprints`.
        paths: File names, directories or patterns, as the settings give them.
        fingerprint: Of the files when the run was planned. Empty if they couldn't be listed.
    """

    name: str
    kind: InputKind
    paths: tuple[str, ...]
    fingerprint: str = ""

    @property
    def label(self) -> str:
        """Its name in error messages."""
        return self.name.removeprefix(_RESERVED_PREFIX)

    def compute_fingerprint(self, root: Path) -> str:
        """Return a digest of the files' names, sizes and modification stamps. Reads no file."""
        return compute_digest([compute_fingerprint(path, root) for path in self.paths])

    def measure_bytes(self, root: Path) -> int:
        return sum(sum_file_sizes(path, root) for path in self.paths)

    def require_exists(self, root: Path) -> None:
        """Raise InputError if one of `paths` matches no file."""
        try:
            for path in self.paths:
                require_input(path, root)
        except InputError as error:
            raise InputError(f"{self.label}: {error}") from None

    def require_unchanged(self, root: Path) -> None:
        """Raise InputError if the files no longer have the planned fingerprint."""
        if (current_fingerprint := self.compute_fingerprint(root)) != self.fingerprint:
            raise InputError(
                f"The input files of '{self.label}' ({', '.join(self.paths)}) changed after the "
                f"run began: expected fingerprint '{self.fingerprint}', found "
                f"'{current_fingerprint}'. Start a new run."
            )


def list_run_inputs(project: Project, batch: Batch) -> list[RunInput]:
    """Return every input of a run of `batch`, without fingerprints."""
    settings, root = project.settings, project.root
    log_paths = [*(source.path for source in settings.log.sources), settings.log.expectations]
    if settings.online.assignments:
        log_paths.append(settings.online.assignments.path)
    policies = settings.production_policies | batch.candidates
    paths_by_kind: dict[InputKind, dict[str, list[str]]] = {
        InputKind.LOG: {f"{_RESERVED_PREFIX}log": [path for path in log_paths if path]},
        InputKind.POLICY: {
            name: list_policy_files(policy, root) for name, policy in policies.items()
        },
        InputKind.SIDE_TABLE: {
            name: [path] for name, path in get_side_table_paths(settings).items()
        },
        InputKind.ITEM_TABLE: {
            f"{_RESERVED_PREFIX}{setting}": [table.path]
            for setting, table in collect_item_tables(settings).items()
        },
    }
    if module_files := _list_module_files(settings.reward_model.estimator, root):
        name = f"{_RESERVED_PREFIX}reward_model.estimator"
        paths_by_kind[InputKind.REWARD_ESTIMATOR] = {name: module_files}
    return [
        RunInput(name=name, kind=kind, paths=paths)
        for kind, paths_by_name in paths_by_kind.items()
        for name, paths in paths_by_name.items()
    ]


def collect_item_tables(settings: ProjectSettings) -> dict[str, ItemTableSettings]:
    """Return the item tables of the metrics and of MIPS, by the setting that declares each."""
    tables = {f"metrics.{name}": metric.item_table for name, metric in settings.metrics.items()}
    tables["estimators.item_groups"] = settings.estimators.item_groups
    return {setting: table for setting, table in tables.items() if table}


def list_policy_files(policy: Policy, root: Path) -> list[str]:
    """Return a policy's paths, with the files that its function imports or its model loads."""
    paths = policy.files
    if isinstance(policy, PythonPolicy):
        paths = _list_module_files(policy.callable, root)
    elif isinstance(policy, ModelPolicy) and policy.files:
        paths = list_model_paths(policy.path, root)
    return [*paths, *policy.retrieval_files]


def _list_module_files(reference: str | None, root: Path) -> list[str]:
    """Return the files under `root` of a MODULE:NAME reference's module and of its imports."""
    return list_code_files([reference.split(":")[0]], root) if reference else []


def fingerprint_inputs(
    inputs: list[RunInput], root: Path, log_fingerprint: str
) -> dict[str, RunInput]:
    """Return `inputs` by name, each with its current fingerprint.

    Args:
        log_fingerprint: A digest of the window's partitions, which may be queries. The log's files
            outside the window don't affect the run.
    """

    def add_fingerprint(run_input: RunInput) -> RunInput:
        fingerprint = log_fingerprint if run_input.kind == InputKind.LOG else ""
        with suppress(InputError):  # the step that reads the input reports it, under its name
            fingerprint = fingerprint or run_input.compute_fingerprint(root)
        return run_input.model_copy(update={"fingerprint": fingerprint})

    return {run_input.name: add_fingerprint(run_input) for run_input in inputs}


def find_input_with_file(project: Project, file: Path) -> RunInput | None:
    """Return an input, of any valid batch of the project, that includes the existing `file`."""
    inputs_by_path: dict[str, RunInput] = {}
    for batch_name in find_batch_files(project):
        with suppress(InputError):  # an invalid batch is reported when it is run
            for run_input in list_run_inputs(project, load_batch(project, batch_name)):
                inputs_by_path |= dict.fromkeys(run_input.paths, run_input)
    for path, run_input in inputs_by_path.items():
        if "://" not in path:
            with suppress(InputError):  # likewise a path that can't be listed
                if any(file.samefile(match.url) for match in find_files(path, project.root)):
                    return run_input
    return None
