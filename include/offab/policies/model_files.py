"""The files that make up a trained model: listing them, and copying them from object storage."""

import shutil
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from posixpath import basename, dirname, join, normpath, relpath

from offab.errors import InputError
from offab.policies.offab_worker.onnx_graph import list_external_files
from offab.runtime.tempdirs import create_temporary_directory
from offab.sources.files import File, find_files, require_files
from offab.sources.patterns import has_date_placeholder
from offab.sources.remote import get_filesystem


def list_model_paths(path: str, root: Path) -> list[str]:
    """Return `path`, then the path of each file that the model loads but `path` doesn't match."""
    companions: list[str] = []
    with suppress(InputError):  # reported when the model is staged
        if not has_date_placeholder(path) and (files := find_files(path, root)):
            companions = _list_companions(_find_entry_point(path, files), files)
    return [path, *(name for name in companions if _affects_predictions(name, path, root))]


def fetch_model(path: str, files: list[File], root: Path, stack: ExitStack) -> str:
    """Return the local path of a model file or MLflow directory, downloading it if it is remote.

    Args:
        path: The policy's `path`, for messages.
        files: The files of one model that `path` matches.
        stack: Deletes the download when it exits.
    """
    entry_point = _find_entry_point(path, files)
    url = dirname(entry_point.url) if _is_mlflow(entry_point) else entry_point.url
    if entry_point.is_local:
        return url
    directory = Path(stack.enter_context(create_temporary_directory()))
    companions = _list_companions(entry_point, files)
    for file in [*files, *(file for name in companions for file in require_files(name, root))]:
        target = directory / file.url.removeprefix(f"{dirname(entry_point.url)}/")
        target.parent.mkdir(parents=True, exist_ok=True)
        with file.open() as source, target.open("wb") as sink:
            shutil.copyfileobj(source, sink)
    return str(directory if _is_mlflow(entry_point) else directory / basename(url))


def _is_mlflow(file: File) -> bool:
    return basename(file.url) == "MLmodel"


def _find_entry_point(path: str, files: list[File]) -> File:
    """Return the model's only file, or the outermost MLmodel file."""
    entry_point = min(filter(_is_mlflow, files), key=lambda file: len(file.url), default=files[0])
    prefix = f"{dirname(entry_point.url)}/"
    if len(files) > 1 and not (
        _is_mlflow(entry_point) and all(file.url.startswith(prefix) for file in files)
    ):
        raise InputError(
            f"{path} matches {len(files)} files. Name one model: a file, or a directory that "
            "MLflow saved. For several, list them in a grid, as in grid: {path: [a, b]}."
        )
    return entry_point


def _list_companions(entry_point: File, files: list[File]) -> list[str]:
    """Return ONNX's external weights, or the hidden files of an MLflow directory."""
    if _is_mlflow(entry_point):
        filesystem = get_filesystem(entry_point.url)
        directory = filesystem._strip_protocol(dirname(entry_point.url))
        names = [relpath(name, directory) for name in filesystem.find(directory, on_error="raise")]
    elif entry_point.url.lower().endswith(".onnx"):
        names = list(_read_external_names(entry_point))
    else:
        return []
    paths = {join(dirname(entry_point.name), name) for name in names if "__pycache__" not in name}
    return sorted(paths - {file.name for file in files})


@lru_cache(64)
def _read_external_names(file: File) -> tuple[str, ...]:
    """Cached by the file's size and version. ONNX Runtime reports a file that is invalid."""
    with file.open() as stream, suppress(ValueError, KeyError):
        names = map(normpath, list_external_files(stream.read()))
        return tuple(name for name in names if not name.startswith(("/", "../")))
    return ()


def _affects_predictions(name: str, path: str, root: Path) -> bool:
    """Empty markers and dotfiles, which file systems and editors add, leave the version alone."""
    has_dot_segment = any(part.startswith(".") for part in name.split("/")[path.count("/") :])
    return not has_dot_segment and all(file.size for file in find_files(name, root))
