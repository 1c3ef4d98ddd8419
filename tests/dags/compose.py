"""The services of docker-compose.yaml as plain processes, with their settings and commands.

Only what a container would provide is replaced: addresses, the home directory and the host name.
"""

import re
import subprocess
from collections import defaultdict
from tempfile import TemporaryDirectory

import yaml

from scripts.compose_env import make_compose_variables
from scripts.local_airflow import CHECKOUT, LocalAirflow, find_free_port

COMPOSE = CHECKOUT / "docker-compose.yaml"
WORKERS = ("worker-1", "worker-2")


def interpolate(text, variables):
    pattern = r"\$\$|\$\{(\w+)(?::[?-][^}]*)?\}"
    return re.sub(pattern, lambda match: variables[match[1]] if match[1] else "$", text)


class ComposeAirflow(LocalAirflow):
    def __init__(self, home, project, postgres_url, env):
        super().__init__(home, [project])
        port, self.redis_port = self.url.rsplit(":", 1)[1], str(find_free_port())
        self.variables = make_compose_variables(project) | {"AIRFLOW_PORT": port}
        text = interpolate(COMPOSE.read_text(), self.variables)
        for address, local in {
            r"postgresql\+psycopg://\S+": postgres_url,
            r"postgres://\S+": postgres_url.replace("postgresql+psycopg", "postgres"),
            "redis:6379": f"127.0.0.1:{self.redis_port}",
            "-p 6379": f"-p {self.redis_port}",
            "http://api-server:8080": self.url,
            "/opt/airflow": str(self.home),
        }.items():
            text = re.sub(address, local, text)
        self.services = yaml.safe_load(text)["services"]
        self.env = {k: v for k, v in self.env.items() if not k.startswith("AIRFLOW__")} | {
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": port,
            "AIRFLOW__CORE__DAGS_FOLDER": str(CHECKOUT / "dags"),
            "AIRFLOW__CORE__PLUGINS_FOLDER": str(CHECKOUT / "plugins"),
            "AIRFLOW__LOGGING__BASE_LOG_FOLDER": str(self.home / "logs"),
        }
        self.overrides = env
        # Outside pytest's directory, whose path is too long for the socket of Python's fork server.
        self.temporary = defaultdict(TemporaryDirectory)

    def __exit__(self, *_):
        self.stop()
        for directory in self.temporary.values():
            directory.cleanup()

    def _get_service(self, name):
        return self.services["worker" if name in WORKERS else name]

    def _build_environment(self, name):
        """Each service has a home and a temporary directory to itself."""
        service_home = self.home / name
        service_home.mkdir(parents=True, exist_ok=True)
        private = {
            "AIRFLOW_HOME": str(service_home),
            "TMPDIR": self.temporary[name].name,
            "HOSTNAME": name,
        }
        return self.env | self._get_service(name)["environment"] | private | self.overrides

    def _run(self, name, command):
        env = self._build_environment(name)
        return subprocess.run(command, env=env, cwd=env["AIRFLOW_HOME"], capture_output=True)

    def _start_service(self, name, *extra_arguments):
        self.spawn(
            name,
            [*self._get_service(name)["command"], *extra_arguments],
            self._build_environment(name),
        )

    def _wait_healthy(self, name):
        _, check = self._get_service(name)["healthcheck"]["test"]
        self.wait_until(lambda: self._run(name, ["sh", "-c", check]).returncode == 0, name)

    def _start(self):
        self._start_service("redis", "--bind", "127.0.0.1", "--port", self.redis_port)
        self._wait_healthy("redis")
        migration = self._run("migrate", self.services["migrate"]["command"])
        assert migration.returncode == 0, migration.stderr
        names = ("api-server", "dag-processor", "scheduler", *WORKERS)
        for name in names:
            self._start_service(name)
        for name in names:
            self._wait_healthy(name)
