"""Describes what a model's predictions depend on, so that offab can tell when to reuse them."""

from __future__ import annotations

import hashlib
import io
import os
import pickle
import platform
import sys
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from .onnx_graph import list_external_files

# The packages whose objects predict from their own state alone.
_LIBRARIES = frozenset(
    {"catboost", "lightgbm", "numpy", "pandas", "pyarrow", "scipy", "sklearn", "xgboost"}
)
# scikit-learn's compiled loss functions report the module `_loss`.
_HELPER_MODULES = frozenset({"_loss", "collections", "copyreg", "datetime", "functools"})
_BLOCK_BYTES = 2**20


class _NullSink(io.RawIOBase):
    def write(self, data: Any) -> int:
        return memoryview(data).nbytes


class _LibraryPickler(pickle.Pickler):
    """Raises PicklingError for any class or function from outside `_LIBRARIES`."""

    def reducer_override(self, value: Any) -> Any:
        definition = value if hasattr(value, "__qualname__") else type(value)
        module = getattr(definition, "__module__", None) or ""
        is_builtin = module == "builtins" and (isinstance(definition, type) or value is getattr)
        if not (is_builtin or module.partition(".")[0] in _LIBRARIES | _HELPER_MODULES):
            raise pickle.PicklingError(f"{definition} is from the module '{module}'.")
        return NotImplemented


def has_only_library_code(model: Any) -> bool:
    """Whether `model` holds no other code, which might read a file, the clock or the network."""
    try:
        _LibraryPickler(_NullSink(), pickle.HIGHEST_PROTOCOL).dump(model)
    except Exception:  # what can't be pickled can't be inspected
        return False
    return True


def compute_files_digest(path: Path) -> str:
    """Return the SHA-256 of a directory's files, or of a model file and its external weights."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if "__pycache__" not in file.parts)
    elif path.suffix.lower() == ".onnx":
        with suppress(ValueError, KeyError):  # ONNX Runtime reports a file that is invalid
            files += [path.parent / name for name in sorted(list_external_files(path.read_bytes()))]
    digest = hashlib.sha256()
    for file in filter(Path.is_file, files):
        name = "" if file == path else os.path.relpath(file, path)
        digest.update(repr((name, file.stat().st_size)).encode())
        with file.open("rb") as stream:
            for block in iter(partial(stream.read, _BLOCK_BYTES), b""):
                digest.update(block)
    return digest.hexdigest()


@cache
def describe_environment() -> list[str]:
    """Return the versions of Python and of all installed packages, and a digest of this package."""
    distributions = [
        path.name for directory in sys.path for path in sorted(Path(directory).glob("*.*-info"))
    ]
    worker_digest = compute_files_digest(Path(__file__).parent)
    return [sys.version, platform.machine(), worker_digest, *sorted(set(distributions))]
