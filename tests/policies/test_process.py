"""No process of user code outlives a run, however the run ends."""

import signal
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest
import yaml

from offab import InputError, pipeline
from offab.config.policies import PythonPolicy
from offab.config.project import Project
from offab.policies.process import WorkerManager
from tests.pipeline.shop import LOG

RULES = """
import os, pathlib, re, subprocess, sys, time
from concurrent.futures import ProcessPoolExecutor

pool = ProcessPoolExecutor(2)

def recommend(contexts, positions, rng, behavior):
    pool.submit(abs, 1).result()
    sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    pids = [os.getpid(), os.getpgid(0), sleeper.pid, *pool._processes]
    pathlib.Path("pids.partial").write_text(" ".join(map(str, pids)))
    os.rename("pids.partial", "pids")
    if behavior == "raises":
        raise KeyError("no such user")
    if behavior == "dies":
        os._exit(3)
    if behavior == "hangs":
        re.match("(a+)+b", "a" * 100)  # in native code, which holds the GIL
    return [[1, 2, 3]] * len(contexts)
"""


def wait_until(condition, timeout):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_no_process_remains(directory):
    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    pids = list(map(int, (directory / "pids").read_text().split()))
    assert len(pids) >= 4
    wait_until(lambda: all(map(has_ended, pids)), 10)


@pytest.mark.parametrize(
    ("behavior", "message"),
    [
        ("returns", None),
        ("raises", "KeyError: 'no such user'"),
        ("dies", "ended with status 3"),
        ("hangs", "exceeded timeout_seconds"),
    ],
)
def test_a_functions_child_processes_are_killed_with_it(tmp_path, behavior, message):
    (tmp_path / "rules.py").write_text(RULES)
    timeout = 3 if behavior == "hangs" else 60
    policy = PythonPolicy(kind="python", callable="rules:recommend", timeout_seconds=timeout)

    def sample_lists():
        with WorkerManager().start_worker(tmp_path, policy, "rules") as worker:
            settings = {"parameters": {"behavior": behavior}, "position_count": 3, "seed": 0}
            worker.call("load_function", name=policy.callable, **settings)
            return worker.call("sample_lists", contexts={"rows": 1, "columns": {}})

    if message:
        with pytest.raises(InputError, match=message):
            sample_lists()
    else:
        assert set(sample_lists()) == {"sizes", "item_id"}
    assert_no_process_remains(tmp_path)


def write_hanging_project(directory, log):
    """Write a project whose candidate hangs, and return the command that runs it."""
    (directory / "rules.py").write_text(RULES)
    log.to_parquet(directory / "log.parquet")
    settings = {"log": {"path": "log.parquet"}, "metrics": {"click": {"role": "goal"}}}
    (directory / "offab.yaml").write_text(yaml.dump(settings | {"production": {"kind": "uniform"}}))
    rule = {"kind": "python", "callable": "rules:recommend", "parameters": {"behavior": "hangs"}}
    (directory / "batches").mkdir()
    (directory / "batches/b.yaml").write_text(yaml.dump({"candidates": {"rule": rule}}))
    return [sys.executable, "-m", "offab", "run", directory, "--batch", "b", "--dry-run"]


def test_a_log_that_fails_its_checks_never_reaches_users_code(tmp_path):
    command = write_hanging_project(tmp_path, pd.concat([LOG, LOG]))
    run = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert run.returncode == 2
    assert "duplicate" in run.stderr
    assert not (tmp_path / "pids").exists()


def test_workers_divide_the_threads_among_them(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFAB_THREADS", "6")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    write_hanging_project(tmp_path, LOG)
    (tmp_path / "rules.py").write_text(
        "import os\ndef recommend(*_, **__):\n    raise KeyError(os.environ['OMP_NUM_THREADS'])\n"
    )
    rule = {"kind": "python", "callable": "rules:recommend"}
    (tmp_path / "batches/b.yaml").write_text(yaml.dump({"candidates": {"a": rule, "b": {**rule}}}))
    run = pipeline.plan_run(Project.load(tmp_path), "b", None, dry_run=True)
    with pytest.raises(InputError, match="KeyError: '3'"):
        pipeline.run_pipeline(run)


@pytest.mark.services
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_terminates_the_run_and_its_workers(tmp_path, signal_number):
    command = write_hanging_project(tmp_path, LOG)
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's & ignores it
    ) as run:
        try:
            wait_until((tmp_path / "pids").exists, 120)
            run.send_signal(signal_number)
            run.communicate(timeout=30)  # a surviving process would hold the pipe open
        finally:
            run.kill()
    assert run.returncode != 0
    assert_no_process_remains(tmp_path)
