import re
import shutil
import stat
import subprocess
import sys
import tomllib

import pytest
import yaml

from scripts.compose_env import EXTRAS, make_compose_variables
from scripts.local_airflow import CHECKOUT
from tests.dags.compose import COMPOSE


def write_env(directory):
    command = [
        sys.executable,
        CHECKOUT / "scripts/compose_env.py",
        directory,
        "--out",
        directory / "env",
    ]
    command += ["--extras", "pareto", "onnx"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def env_file(tmp_path):
    (tmp_path / "offab.yaml").touch()
    write_env(tmp_path).check_returncode()
    return tmp_path / "env"


def test_secrets_are_private_new_each_time_and_never_replaced(env_file):
    written = env_file.read_text()
    assert stat.S_IMODE(env_file.stat().st_mode) == 0o600
    assert make_compose_variables(env_file.parent)["ADMIN_PASSWORD"] not in written
    assert write_env(env_file.parent).returncode == 2
    assert env_file.read_text() == written


def test_a_directory_with_no_project_is_refused(tmp_path):
    assert "no offab.yaml" in write_env(tmp_path).stderr


def test_every_variable_is_generated_and_no_secret_has_a_default(tmp_path):
    text, optional = COMPOSE.read_text(), {"AIRFLOW_PORT", "OFFAB_EXTRAS"}
    assert set(re.findall(r"\$\{(\w+):\?", text)) | optional == set(
        make_compose_variables(tmp_path)
    )
    assert set(re.findall(r"\$\{(\w+):?-", text)) == optional


def test_the_image_can_have_every_extra():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    locked = re.findall(r"--extra (\w+)", (CHECKOUT / "Makefile").read_text())
    assert {*EXTRAS, *locked} == set(project["optional-dependencies"])


def test_ports_are_on_loopback_and_every_server_has_a_health_check():
    services = yaml.safe_load(COMPOSE.read_text())["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port.split(":")[0] for port in ports] == ["127.0.0.1"]
    assert [name for name in services if "healthcheck" not in services[name]] == ["migrate"]


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose isn't installed")
def test_compose_gives_the_workers_the_extras_and_the_config_directory(env_file):
    command = ["docker-compose", "--file", COMPOSE, "--env-file", env_file, "config"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    worker = yaml.safe_load(process.stdout)["services"]["worker"]
    assert worker["build"]["args"]["EXTRAS"] == "pareto,onnx"
    mounts = {volume["target"]: volume["source"] for volume in worker["volumes"]}
    assert mounts["/opt/airflow/config"] == str(CHECKOUT / "config")
    assert env_file.with_name("config").is_dir()
