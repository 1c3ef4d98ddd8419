"""The vector width depends on AVX-512, so this runs the kernel tests at the other width."""

import subprocess
import sys
from pathlib import Path

import pytest

from offab.kernels.simd import WIDTH

pytestmark = pytest.mark.slow

# This changes the width and the cache's key, but not the instructions that are generated.
RUN_WITH_CPU_FEATURES = """
import sys, pytest
from numba.core.codegen import JITCPUCodegen

width, features, *files = sys.argv[1:]
real = JITCPUCodegen.magic_tuple
JITCPUCodegen.magic_tuple = lambda self: (*real(self), features)
from offab.kernels.simd import WIDTH

assert WIDTH == int(width)
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *files]))
"""


def test_probabilities_are_exact_at_the_other_width():
    width_and_features = ["16", "-avx512f"] if WIDTH == 32 else ["32", "+avx512f"]
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("probabilities", "greedy")]
    command = [sys.executable, "-c", RUN_WITH_CPU_FEATURES, *width_and_features, *files]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
