"""The child of `offab run` fails silently, so this tests the suite after the same imports."""

import subprocess
import sys

CHECK_IN_CHILD = """
import sys
from offab.cli import quality_process

quality_process._import_scipy_stats_lazily()
quality_process._import_without_backends()
import pandas as pd
from offab.quality.rules import Rule
from offab.quality.suite import find_failing_rows

rules = [Rule(kind, "x") for kind in ("not_null", "binary", "probability", "unique_item")]
rows = find_failing_rows(pd.DataFrame({"x": [1, None, 3, 0, 1]}), rules)
assert [indices.tolist() for indices in rows.values()] == [[1], [2], [2, 3], [0, 4]], rows
assert "sqlalchemy" not in sys.modules
import sqlalchemy
"""


def test_the_checks_work_without_the_optional_backends():
    command = [sys.executable, "-c", CHECK_IN_CHILD]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
