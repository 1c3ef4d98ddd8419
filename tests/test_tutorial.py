"""Runs the examples of docs/tutorial.md in order, and compares their output with the page's."""

import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from offab.cli import app

TUTORIAL = Path(__file__).parents[1] / "docs/tutorial.md"


def extract_words(text):
    """Dates and last digits differ from run to run, and line breaks with the terminal's width."""
    return " ".join(word for word in text.split() if re.fullmatch(r"[A-Za-z_]+[.,:]?", word))


def run_command(command):
    result = CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    variables, printed = {}, ""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        if language == "python":
            exec(code, variables)
            printed = capsys.readouterr().out
        elif language == "yaml":
            Path(code.splitlines()[0].removeprefix("# ")).write_text(code)
        elif language == "sh":
            printed = "".join(map(run_command, code.splitlines()))
        else:
            for excerpt in code.split("\n...\n"):
                assert extract_words(excerpt) in extract_words(printed)
    assert "queued" in printed
    assert Path("report.html").exists()
