"""offab installed outside the checkout and made read-only, by the steps in docs/deployment.md."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

import offab
from offab.results import RunResult
from scripts.local_airflow import CHECKOUT, LocalAirflow
from tests.dags.builders import (
    assert_same,
    install_notification_hook,
    read_notices,
    read_stored_outcome,
    write_small_project,
)
from tests.plugins.frames import get_plugin_frame

pytestmark = pytest.mark.services  # building the wheel fetches its build back end

SOURCES = ["pyproject.toml", "README.md", "LICENSE", "include/offab", "dags", "plugins"]
# File permissions apply to root only without the capability to override them.
DROP_PRIVILEGES = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
EXAMPLE_DAG = "offab_example_train"
COUNT_CACHE_HITS = """
import numpy as np
from offab.kernels.hashing import hash_values
hash_values(np.arange(3))
print(len(hash_values.stats.cache_hits))
"""


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that the Dockerfile builds from, as they are now."""
    directory = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        if (CHECKOUT / name).is_dir():
            shutil.copytree(
                CHECKOUT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(CHECKOUT / name, directory / name)
    git = ["git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run_command(*git, *arguments)
    return directory


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_command(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory, repository
    )
    return next(directory.glob("*.whl"))


def install(venv, source):
    """Returns the installed package's directory."""
    run_command(sys.executable, "-m", "venv", "--without-pip", venv)
    run_command(
        sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-deps", source
    )
    [packages] = venv.glob("lib/*/site-packages")
    # Airflow and the other dependencies come from the environment that runs the tests.
    # Its own offab is left out, since Airflow would load the entry points of both.
    (dependencies := venv / "dependencies").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith("offab"):
            (dependencies / path.name).symlink_to(path)
    (packages / "dependencies.pth").write_text(str(dependencies))
    return packages / "offab"


def read_package_files(package):
    files = (file for file in package.rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {file.relative_to(package).as_posix(): file.read_bytes() for file in files}


def test_from_a_git_url_it_runs_a_project_and_joins_an_existing_airflow(
    tmp_path, repository, wheel
):
    venv, home, shop = (
        tmp_path / "venv",
        tmp_path / "airflow",
        write_small_project(tmp_path / "shop"),
    )
    package = install(venv, f"git+{repository.as_uri()}")
    assert read_package_files(package) == read_package_files(install(tmp_path / "wheel", wheel))
    assert wheel.name.startswith(f"offab-{offab.__version__}-")
    # The next test compiles the kernels. This one copies them, to save a minute.
    for compiled in (CHECKOUT / "include/offab").rglob("*.nb[ic]"):
        destination = package / compiled.relative_to(CHECKOUT / "include/offab")
        if destination.parent.is_dir():
            shutil.copy(compiled, destination)

    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "OFFAB_PROJECTS": str(shop)}
    env["AIRFLOW__CORE__LOAD_EXAMPLES"] = "false"

    def run(*arguments):
        return run_command(venv / "bin/python", "-m", *arguments, env=env, cwd=tmp_path)

    result = RunResult.model_validate_json(run("offab", "run", shop, "--batch=sweep", "--json"))
    assert "promote" in {decision.verdict for decision in result.decisions}

    (home / "dags").mkdir(parents=True)
    (home / "dags/theirs.py").write_text("from airflow.sdk import DAG\ndag = DAG('theirs')\n")
    run("airflow", "db", "migrate")
    run("offab", "airflow", "install")
    listed = run("airflow", "dags", "list", "--local", "--output=json").splitlines()[-1]
    loaded = {Path(dag["fileloc"]).name for dag in json.loads(listed)}
    assert loaded >= {"theirs.py", "offline_ab_test.py", "offab_review.py", "offab_study.py"}


@pytest.fixture(scope="module")
def image(tmp_path_factory, wheel):
    """An installation from the wheel, with the Dockerfile's kernels, which is then read-only."""
    directory = tmp_path_factory.mktemp("image")
    venv, home = directory / "venv", directory / "home"
    package = install(venv, wheel)
    dockerfile = (CHECKOUT / "Dockerfile").read_text()
    assert "RUN env --unset NUMBA_CACHE_DIR offab compile" in dockerfile
    assert 'NUMBA_CPU_FEATURES=""' in dockerfile
    pattern = "X86_CPU_NAME" if platform.machine() == "x86_64" else "NUMBA_CPU_NAME"
    cpu_name = re.search(rf"{pattern}=([\w-]+)", dockerfile)[1]
    env = {"PATH": os.environ["PATH"], "HOME": str(home)}
    env |= {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": ""}
    for arguments in (["airflow", "install"], ["compile"]):
        run_command(venv / "bin/offab", *arguments, env=env)
    read_only = [venv, home / "airflow/dags", home / "airflow/plugins"]
    run_command("chmod", "-R", "a-w", *read_only)
    assert subprocess.run([*DROP_PRIVILEGES, "touch", package / "new"]).returncode != 0
    yield SimpleNamespace(venv=venv, home=home, env=env)
    run_command("chmod", "-R", "u+w", *read_only)


def test_from_a_wheel_and_read_only_it_runs_the_cli_the_dag_and_the_plugin(tmp_path, image):
    python, shop = image.venv / "bin/python", write_small_project(tmp_path / "shop")
    (config := image.home / "airflow/config").mkdir(parents=True)
    env = image.env | {"OFFAB_PROJECTS": str(shop), "NUMBA_CACHE_DIR": str(tmp_path / "volume")}
    env["OFFAB_NOTIFY"] = install_notification_hook(config)["OFFAB_NOTIFY"]

    def run(*command, **variables):
        return run_command(*DROP_PRIVILEGES, *command, env=env | variables, cwd=tmp_path)

    imported = run(python, "-c", "import offab; print(offab.__file__)")
    assert Path(imported).is_relative_to(image.venv)
    # No cache directory is writable, as for an arbitrary user id on a read-only file system.
    unwritable = {"HOME": str(image.venv), "NUMBA_CACHE_DIR": str(image.venv / "volume")}
    assert run(python, "-c", COUNT_CACHE_HITS, **unwritable).split() == ["1"]
    cli_output = run(image.venv / "bin/offab", "run", shop, "--batch=sweep", "--json")

    airflow = [python, "-m", "airflow"]
    run(*airflow, "db", "migrate")
    shutil.rmtree(shop / ".offab")
    run(*airflow, "dags", "test", "offline_ab_test", AIRFLOW__CORE__LOAD_EXAMPLES="false")

    assert_same(read_stored_outcome(shop, None), RunResult.model_validate_json(cli_output))
    assert [notice["failed"] for notice in read_notices(config)] == [False]
    # Neither the command nor the DAG's tasks compiled anything.
    assert [file.name for file in tmp_path.glob("volume/*/*.nbc")] == []


def test_a_dag_trains_a_model_and_registers_it_only_if_it_is_promoted(tmp_path, image):
    shop = tmp_path / "shop"
    world = {"deterministic": True, "exploration": 0.5, "requests": 12_000}
    write_small_project(shop, **world)
    (dags := tmp_path / "dags").mkdir()
    shutil.copy(image.home / f"airflow/dags/{EXAMPLE_DAG}.py", dags)
    # Airflow's processes must run on the installation's interpreter.
    launcher = tmp_path / "bin/airflow"
    launcher.parent.mkdir()
    launcher.write_text(f'#!/bin/sh\nexec "{image.venv}/bin/python" -m airflow "$@"\n')
    launcher.chmod(0o755)
    env = image.env | {
        "PATH": os.pathsep.join([str(launcher.parent), os.environ["PATH"]]),
        "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
        "AIRFLOW__CORE__PLUGINS_FOLDER": str(image.home / "airflow/plugins"),
    }
    with LocalAirflow(tmp_path / "airflow", [shop], env=env) as airflow:
        [plugin] = [
            plugin
            for plugin in airflow.call_api("GET", "/plugins")["plugins"]
            if plugin["name"] == "offab"
        ]
        assert "offab_pages.plugin" in plugin["source"]
        assert airflow.call_api("GET", "/plugins/importErrors")["import_errors"] == []
        providers = airflow.call_api("GET", "/providers")["providers"]
        assert "offab" in {provider["package_name"] for provider in providers}

        # The runs are sequential: of two concurrent runs of a batch, only the later one may queue.
        run_ids = {}
        for features, is_promoted in (("*", True), ("production", False)):
            run_id = run_ids[features] = airflow.trigger({"features": features}, EXAMPLE_DAG)
            assert airflow.wait(run_id, EXAMPLE_DAG) == "success"
            tasks = airflow.list_task_instances(run_id, EXAMPLE_DAG)
            assert {task["task_id"]: task["state"] for task in tasks} == {
                "train": "success",
                "evaluate": "success",
                "register": "success" if is_promoted else "skipped",
            }
            task_path = f"/dags/{EXAMPLE_DAG}/dagRuns/{quote(run_id)}/taskInstances/evaluate"
            [decision] = airflow.call_api("GET", f"{task_path}/xcomEntries/return_value")["value"]
            assert (decision["verdict"] == "promote") == is_promoted
            link = airflow.call_api("GET", f"{task_path}/links")["extra_links"]["Report"]
            stored = read_stored_outcome(shop, f"{EXAMPLE_DAG}.evaluate/{run_id}")
            assert airflow.create_client("viewer").get(link).text == Path(stored.report).read_text()
            assert airflow.create_client(None).get(link).status_code == 401

        [event] = airflow.call_api("GET", "/assets/events")["asset_events"]
        assert (event["name"], event["extra"]["candidates"]) == ("offab_promotions", ["blend"])
        assert event["source_run_id"] == run_ids["*"]
        assert_report_tab_opens(airflow, run_ids["*"])


def assert_report_tab_opens(airflow, run_id):
    """With OFFAB_SCREENSHOTS=docs/images, this also takes the docs' screenshot."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        context = browser.new_context(viewport={"width": 1440, "height": 960})
        context.set_default_timeout(120_000)
        token = airflow.create_client().headers["Authorization"].removeprefix("Bearer ")
        context.add_cookies([{"name": "_token", "value": token, "url": airflow.url}])
        page = context.new_page()
        task_url = f"{airflow.url}/dags/{EXAMPLE_DAG}/runs/{quote(run_id)}/tasks/evaluate"
        page.goto(f"{task_url}/plugin/offab-task-report")
        report = get_plugin_frame(page).locator("body")
        expect(report).to_contain_text("blend", timeout=120_000)
        assert report.evaluate("() => origin") == "null"
        if directory := os.environ.get("OFFAB_SCREENSHOTS"):
            page.screenshot(path=Path(directory, "airflow-operator.png"))
        browser.close()
