"""Selects the batches of `offab run` and of the operator, which may be files anywhere."""

from pathlib import Path

from offab.config.batch import Batch, find_batch_files, list_active_batches, load_batch, parse_batch
from offab.config.project import Project
from offab.config.yaml_files import read_yaml
from offab.errors import InputError


def require_active_batches(project: Project) -> list[str]:
    """Return the names of the active batches, or raise InputError if there is none."""
    if not (names := list_active_batches(project)):
        raise InputError(
            f"{project.root / 'batches'} has no active batch. Add NAME.yaml with candidates, set "
            "`active: true` in one, or pass --batch."
        )
    return names


def resolve_batch(project: Project, name_or_file: str, directory: Path) -> tuple[str, Batch]:
    """Return the name under which the batch's verdicts are stored, and its content.

    A file is named by its stem. It keeps its suffix if another file of the project has that stem,
    because a run replaces its batch's verdicts for the day.

    Args:
        name_or_file: The NAME of batches/NAME.yaml, or a path that ends in .yaml or .yml.
        directory: Where a relative `name_or_file` starts.
    """
    file = directory / name_or_file
    if file.suffix not in (".yaml", ".yml"):
        return name_or_file, load_batch(project, name_or_file)
    batch = parse_batch(project, read_yaml(file), str(file))
    is_name_taken = find_batch_files(project).get(file.stem, file).resolve() != file.resolve()
    return file.name if is_name_taken else file.stem, batch
