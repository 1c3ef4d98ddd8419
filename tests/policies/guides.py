"""Runs the examples of a page of the manual, in order, in the working directory."""

import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from offab.cli import app

DOCS = Path(__file__).parents[2] / "docs"


def run_guide(name):
    """Return the variables of its Python blocks, and the result of each of its commands."""
    variables, results = {}, []
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (DOCS / name).read_text(), re.DOTALL):
        if file := re.match(r"# (\S+)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, variables)
        elif language == "sh":
            for line in code.splitlines():
                result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
                assert result.exit_code == 0, result.output
                results.append(result)
    return variables, results
