"""What this user can't read is an error, and is never treated as absent."""

import os
import subprocess
import sys

import pytest

# File permissions apply to root only without the capabilities to override them.
DROP_PRIVILEGES = (
    ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
)
LIST_FILES_SOURCE = """
import sys, pathlib
from offab import InputError
from offab.sources.files import find_files
for path in sys.argv[1:]:
    try:
        print(*(file.name for file in find_files(path, pathlib.Path.cwd())))
    except InputError as error:
        print(error)
"""
PATHS = ["logs", "logs/*", "logs/*/*.csv", "logs/*/1.csv", "logs/**/*.csv", "logs/{date}/1.csv"]


def run_python(directory, restricted_path, mode, *arguments):
    (directory / restricted_path).chmod(mode)
    try:
        command = [*DROP_PRIVILEGES, sys.executable, *arguments]
        return subprocess.run(command, cwd=directory, capture_output=True, text=True)
    finally:
        (directory / restricted_path).chmod(0o755)


def write_logs(directory, *names):
    for name in names:
        (directory / "logs" / name).mkdir(parents=True)
        (directory / "logs" / name / "1.csv").write_text("a\n1\n")


@pytest.mark.parametrize("mode", [0o000, 0o444])
def test_an_unreadable_directory_of_the_log_is_refused(tmp_path, mode):
    write_logs(tmp_path, "2026-03-01", "2026-03-02")
    paths = [*PATHS, "logs/2026-03-02/1.csv"]
    lines = run_python(
        tmp_path, "logs/2026-03-02", mode, "-c", LIST_FILES_SOURCE, *paths
    ).stdout.splitlines()
    expected_prefix = f"offab can't read {tmp_path}/logs/2026-03-02"
    assert [line.startswith(expected_prefix) for line in lines] == [True] * len(paths), lines


@pytest.mark.parametrize("name", ["_temporary", ".snapshot", "lost+found"])
def test_an_unreadable_directory_that_holds_no_data_is_skipped(tmp_path, name):
    write_logs(tmp_path, "2026-03-01", name)
    lines = run_python(
        tmp_path, f"logs/{name}", 0, "-c", LIST_FILES_SOURCE, *PATHS
    ).stdout.splitlines()
    assert lines == ["logs/2026-03-01/1.csv"] * len(PATHS)


@pytest.mark.parametrize("restricted_path", ["shop", "shop/.offab"])
def test_an_unreadable_project_or_queue_is_not_an_empty_one(tmp_path, restricted_path):
    (tmp_path / "shop/.offab").mkdir(parents=True)
    settings = "log: {path: log}\nmetrics: {click: {role: goal}}\nproduction: {kind: uniform}\n"
    (tmp_path / "shop/offab.yaml").write_text(settings)
    process = run_python(tmp_path, restricted_path, 0o444, "-m", "offab", "queue", "list", "shop")
    assert (process.returncode, "permission denied" in process.stderr) == (2, True), process.stderr
