"""The JIT decorators for hot loops, and their disk cache.

`_DependencyCache` overrides private Numba methods, so pyproject.toml bounds Numba's version.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import numba
import numpy as np
from numba.core import caching
from numba.core.runtime import rtsys


def kernel[F: Callable[..., object]](function: F) -> F:
    """Compile `function` with Numba, release the GIL, and cache the machine code on disk.

    Airflow tasks can start threads but not processes, so parallelism depends on releasing the GIL.
    Floating-point sums may be reassociated for vectorization; NaN and infinity keep their
    semantics.
    """
    return _compile(function)


def inline_kernel[F: Callable[..., object]](function: F) -> F:
    """Compile `function` as a kernel that is inlined into its callers.

    It must not allocate, because it is compiled without atomic reference counting of arrays.
    """
    return _compile(function, _nrt=False, forceinline=True)


def _compile[F: Callable[..., object]](function: F, **options: Any) -> F:
    fastmath_flags = {"reassoc", "contract", "nsz"}
    dispatcher: Any = numba.njit(
        function, nogil=True, error_model="numpy", fastmath=fastmath_flags, **options
    )
    with suppress(RuntimeError):  # the function has no source file, so each process recompiles
        dispatcher._cache = _DependencyCache(function)
    return cast(F, dispatcher)


class _ReadOnlyLocator(caching.InTreeCacheLocator):
    """Selects the package's own cache if no directory is writable, where Numba would have none."""

    def ensure_cache_path(self) -> None:
        pass


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = [*caching.CompileResultCacheImpl._locator_classes, _ReadOnlyLocator]


class _DependencyCache(caching.FunctionCache):
    """A Numba cache whose key includes a kernel's callees and constants.

    Numba checks only the kernel's source file, although it compiles callees and constants into the
    kernel. Here the cache file's name includes a digest of all of them. It includes the signature
    too, because two processes that add different signatures to one index file can overwrite each
    other's code.

    Kernels that were compiled into the package's `__pycache__` are loaded even if that directory is
    read-only or NUMBA_CACHE_DIR is set, so that an image can ship them.
    """

    _impl_class = _CacheImpl

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Initialize only Numba's runtime; the base method loads the whole compiler."""
        rtsys.initialize(target_context)
        key = self._index_key(sig, target_context.codegen())
        package_cache = str(Path(inspect.getfile(self._py_func)).with_name("__pycache__"))
        for directory in dict.fromkeys([self.cache_path, package_cache]):
            with suppress(PermissionError):
                if (data := self._open_index(directory).load(key)) is not None:
                    return self._impl.rebuild(target_context, data)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # the directory is read-only or full, so the next process compiles
            super().save_overload(sig, data)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """Numba calls this just before each load and save, when all callees are defined."""
        key = super()._index_key(sig, codegen)
        key_parts = {_hash_file(__file__), numba.__version__, str(key)}
        key_parts.update(_iter_dependency_keys(self._py_func, set()))
        digest = _hash_bytes(str(sorted(key_parts)).encode())
        self._index_name = f"{self._impl.filename_base}.{digest}"
        self._cache_file = self._open_index(self.cache_path)
        return key

    def _open_index(self, directory: str) -> caching.IndexDataCacheFile:
        """The name has the source's digest, so it needs no stamp, which an image's layer alters."""
        return caching.IndexDataCacheFile(directory, self._index_name, None)


def _iter_dependency_keys(function: FunctionType, visited: set[object]) -> Iterator[str]:
    """Yield source digests and constants for `function` and its dependencies in its package."""
    visited.add(function)
    yield _hash_file(inspect.getfile(function))
    package, names = _get_package_name(function), set(_iter_global_names(function.__code__))
    for name, value in _resolve_names(function.__globals__, names, package):
        source = inspect.unwrap(value)  # the Python function behind a kernel or an intrinsic
        if isinstance(value, np.ndarray):
            yield f"{name} {value.dtype} {value.shape} {_hash_bytes(value.tobytes())}"
        elif isinstance(value, int | float | str | tuple | np.generic):
            yield f"{name} {value!r}"
        elif _get_package_name(source) == package:
            if isinstance(source, FunctionType) and source not in visited:
                yield from _iter_dependency_keys(source, visited)
            elif isinstance(source, type):
                yield _hash_file(inspect.getfile(source))


def _resolve_names(
    scope: dict[str, Any], names: set[str], package: str
) -> Iterator[tuple[str, Any]]:
    """Yield (name, value) for `names` in `scope`, and in the modules of `package` it imports."""
    for name in names & scope.keys():
        if not isinstance(value := scope[name], ModuleType):
            yield name, value
        elif _get_package_name(value) == package:
            for attribute, attribute_value in _resolve_names(vars(value), names - {name}, package):
                yield f"{name}.{attribute}", attribute_value


def _iter_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_global_names(constant)


def _get_package_name(value: object) -> str:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(module).partition(".")[0]


@cache
def _hash_file(path: str) -> str:
    return _hash_bytes(Path(path).read_bytes())


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
