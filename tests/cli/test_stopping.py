"""What a command leaves behind when it is stopped, and where it can't write."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from offab import pipeline
from offab.config.project import Project
from offab.runtime.tempdirs import create_temporary_directory
from tests.pipeline.shop_project import DAY, write_shop_project


@pytest.fixture
def shop(tmp_path, tmp_path_factory, monkeypatch):
    temporary_root = str(tmp_path_factory.mktemp("temporary"))
    monkeypatch.setenv("TMPDIR", temporary_root)
    monkeypatch.setattr(tempfile, "tempdir", temporary_root)
    return write_shop_project(tmp_path)


def run_and_signal(arguments, spill_directory, signal_number):
    """Signal the command once it has spilled rows, and return the child processes it had."""
    process = subprocess.Popen([sys.executable, "-m", "offab", *map(str, arguments)])
    while not any(spill_directory.rglob("*.arrow")):
        assert process.poll() is None
        time.sleep(0.02)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal_number)
    assert process.wait() == (143 if signal_number == signal.SIGTERM else -signal_number)
    return children


def test_sigterm_leaves_no_rows_and_no_process(shop):
    temporary_root = Path(tempfile.gettempdir())
    run_and_signal(["check", shop], temporary_root, signal.SIGTERM)
    assert list(temporary_root.iterdir()) == []
    children = run_and_signal(["run", shop, "--batch", "x", "--date", DAY], shop, signal.SIGTERM)
    assert not any(child.is_running() for child in children)
    assert list(shop.glob(".offab/work/*")) == []


def test_the_next_run_removes_what_a_killed_check_left_and_nothing_in_use(shop):
    temporary_root = Path(tempfile.gettempdir())
    (temporary_root / "offab-notes").mkdir()
    with create_temporary_directory() as in_use:
        run_and_signal(["check", shop], temporary_root, signal.SIGKILL)
        assert any(temporary_root.rglob("*.arrow"))
        pipeline.plan_run(Project.load(shop), "x", DAY, dry_run=True)
        assert set(temporary_root.iterdir()) == {Path(in_use), temporary_root / "offab-notes"}


def test_a_read_only_project_gives_status_2_and_the_remedy(shop):
    command = [sys.executable, "-m", "offab", "run", shop, "--batch", "x", "--date", str(DAY)]
    if os.geteuid() == 0:  # drop root's capability to bypass write permissions
        command = ["setpriv", "--bounding-set=-dac_override", *command]
    shop.chmod(0o555)
    try:
        for options in ([], ["--dry-run"]):
            process = subprocess.run([*command, *options], capture_output=True, text=True)
            assert process.returncode == 2, process.stderr
            assert ".offab" in process.stderr
            assert "store.url" in process.stderr
    finally:
        shop.chmod(0o755)
