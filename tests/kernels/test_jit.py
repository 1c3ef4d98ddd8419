"""The cache of compiled kernels, across an upgrade. Each import simulates a new process."""

import importlib
import sys

import numba
import pytest

FILES = {
    "__init__": "",
    "limits": "STEP = 1",
    "unrelated": "OTHER = 1",
    "inner": """
from numba.extending import register_jitable
@register_jitable
def multiply(x):
    return 2 * x
""",
    "middle": """
from offab.kernels.jit import inline_kernel
from kernels import inner
from kernels.limits import STEP
@inline_kernel
def add_step(x):
    return inner.multiply(x) + STEP
""",
    "outer": """
from offab.kernels.jit import kernel
from kernels.middle import add_step
from kernels.unrelated import OTHER
@kernel
def run_outer(x):
    return add_step(x)
""",
}


@pytest.fixture
def run_after_edit(tmp_path, monkeypatch):
    """Edits one file, and returns the kernel's value and whether it came from the cache."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "kernels").mkdir()
    for name, text in FILES.items():
        (tmp_path / f"kernels/{name}.py").write_text(text)

    def run_after_edit(name="__init__", old="", new=""):
        (tmp_path / f"kernels/{name}.py").write_text(FILES[name].replace(old, new))
        importlib.import_module("offab.kernels.jit")._hash_file.cache_clear()
        importlib.invalidate_caches()
        kernel = importlib.import_module("kernels.outer").run_outer
        try:
            return kernel(10), bool(kernel.stats.cache_hits)
        finally:
            for module in [module for module in sys.modules if module.startswith("kernels")]:
                del sys.modules[module]

    return run_after_edit


def test_a_kernel_is_compiled_again_only_when_something_that_it_uses_changes(run_after_edit):
    assert run_after_edit() == (21, False)
    assert run_after_edit() == (21, True)
    assert run_after_edit("unrelated", "1", "2") == (21, True)
    assert run_after_edit("inner", "2 * x", "3 * x") == (31, False)
    assert run_after_edit("limits", "1", "5") == (35, False)
    assert run_after_edit() == (35, True)


def test_kernels_in_the_package_are_loaded_when_the_cache_is_elsewhere(
    run_after_edit, tmp_path, monkeypatch
):
    monkeypatch.setenv("NUMBA_CACHE_DIR", "")
    numba.config.reload_config()
    assert run_after_edit() == (21, False)
    with monkeypatch.context() as patch:
        patch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "volume"))
        numba.config.reload_config()
        assert run_after_edit() == (21, True)
        assert not list(tmp_path.glob("volume/*/*.nbc"))
        assert run_after_edit("limits", "1", "5") == (25, False)
        assert list(tmp_path.glob("volume/*/*.nbc"))
    numba.config.reload_config()
