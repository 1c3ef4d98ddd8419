"""Finds the files of a project's Python modules, without importing them."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path, PurePosixPath


def list_code_files(modules: Iterable[str], root: Path) -> list[str]:
    """Return the files under `root` of `modules`, then those of the modules that they import.

    Imports are followed at any depth, including those inside functions and the implicit import of
    a parent package. An imported file without code, such as an empty __init__.py, is left out.
    """
    direct_files = [file for module in modules for file in _find_module_files(module, root)]
    has_code: dict[str, bool] = {}
    pending = list(direct_files)
    while pending:
        if (file := pending.pop()) not in has_code:
            tree = _parse_file(root / file)
            has_code[file] = len(tree.body) > (ast.get_docstring(tree) is not None)
            for module in _iter_imports(tree, ".".join(PurePosixPath(file).parent.parts)):
                pending += _find_module_files(module, root)
    imported_files = {file for file in has_code if has_code[file]} - set(direct_files)
    return [*direct_files, *sorted(imported_files)]


def _find_module_files(module: str, root: Path) -> list[str]:
    stem = module.replace(".", "/")
    names = (f"{stem}.py", f"{stem}/__init__.py") if module else ()
    return [name for name in names if (root / name).is_file()]


def _parse_file(file: Path) -> ast.Module:
    """A file that doesn't parse has no imports here; the worker that imports it reports it."""
    with suppress(SyntaxError, ValueError, OSError, RecursionError):
        return ast.parse(file.read_bytes())
    return ast.Module([ast.Pass()], [])


def _iter_imports(tree: ast.Module, package: str) -> Iterator[str]:
    """Yield each name that may be a module that `tree` imports, with its parent packages."""
    names = [package]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import beyond the top-level package
                module = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{module}.{alias.name}" for alias in node.names]
    for name in names:
        parts = name.split(".")
        yield from (".".join(parts[:count]) for count in range(1, len(parts) + 1))
