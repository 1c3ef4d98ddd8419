"""A real Airflow on loopback, as plain processes: for `make airflow`, tests and benchmarks."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx
import psutil

CHECKOUT = Path(__file__).parents[1]
MAIN_DAG = "offline_ab_test"
USERS = ("admin", "viewer")  # each is named after its role


def find_free_port(preferred: int = 0) -> int:
    """Return `preferred` if it is free on loopback, and otherwise any free port."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def make_airflow_environment(home: Path, projects: Sequence[Path]) -> dict[str, str]:
    """Return the variables for Airflow on SQLite in `home`, with this checkout's DAGs."""
    # The caller's own Airflow settings could name a production database.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AIRFLOW__", "AIRFLOW_C"))
    }
    return inherited | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        "OFFAB_PROJECTS": os.pathsep.join(str(project.resolve()) for project in projects),
        "AIRFLOW_HOME": str(home.resolve()),
        "AIRFLOW__CORE__DAGS_FOLDER": str(CHECKOUT / "dags"),
        "AIRFLOW__CORE__PLUGINS_FOLDER": str(CHECKOUT / "plugins"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",
        "AIRFLOW__CORE__PARALLELISM": "4",
        # With a shorter sleep, the scheduler's loop uses much of a core that tasks need.
        "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.3",
        # A finished task can hold its slot until its next heartbeat.
        "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "2",
    }


class LocalAirflow:
    """`with LocalAirflow(home, [project]) as airflow:` starts it, and stops it afterwards.

    With `schedule=False`, unpausing a DAG starts no daily run. `env` overrides any variable.
    """

    def __init__(
        self,
        home: Path,
        projects: Sequence[Path],
        *,
        port: int = 0,
        schedule: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.home = home.resolve()
        self.password_file = self.home / "passwords.json"
        port = find_free_port(port)
        self.url = f"http://127.0.0.1:{port}"
        self.env = make_airflow_environment(home, projects) | {
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(port),
            "AIRFLOW__API__BASE_URL": self.url,
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            # On a busy machine, the first reply to a task outlasts the default of 5 s.
            "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "120",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(
                f"{user}:{user}" for user in USERS
            ),
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(self.password_file),
            **({} if schedule else {"OFFAB_SCHEDULE": "none"}),
            "AIRFLOW__DAG_PROCESSOR__PARSING_PROCESSES": "1",
            "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "120",
            **(env or {}),
        }
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _start(self) -> None:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.password_file.exists():
            self.password_file.touch(mode=0o600)
            self.password_file.write_text(
                json.dumps({user: secrets.token_urlsafe(12) for user in USERS})
            )
        self.run_command("db", "migrate")
        self.spawn("api-server", ["airflow", "api-server"])
        self.spawn("dag-processor", ["airflow", "dag-processor"])
        self.spawn("scheduler", ["airflow", "scheduler", "--skip-serve-logs"])
        self.wait_until(self._is_healthy, "Airflow to start")

    def _is_healthy(self) -> bool:
        with suppress(httpx.TransportError):
            health = httpx.get(f"{self.url}/api/v2/monitor/health", trust_env=False).json()
            return health["scheduler"]["status"] == "healthy"
        return False

    def run_command(self, *arguments: str) -> str:
        """Run an `airflow` command, wait for it, and return its standard output."""
        process = subprocess.run(
            ["airflow", *arguments], env=self.env, cwd=self.home, capture_output=True, text=True
        )
        if process.returncode:
            raise RuntimeError(
                f"airflow {' '.join(arguments)} failed:\n{process.stdout}{process.stderr}"
            )
        return process.stdout

    def spawn(self, name: str, command: list[str], env: Mapping[str, str] | None = None) -> None:
        """Start a server, which logs to NAME.log in `home`."""
        variables = self.env | dict(env or {})
        with (self.home / f"{name}.log").open("wb") as log:
            self.processes[name] = subprocess.Popen(
                command,
                env=variables,
                cwd=variables["AIRFLOW_HOME"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def stop(self, *names: str, grace: float = 5) -> None:
        """Stop the named processes, or all, and their children. SIGKILL follows `grace` seconds."""
        processes: list[psutil.Process] = []
        for name in names or list(self.processes):
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(self.processes.pop(name).pid)
                processes += [parent, *parent.children(recursive=True)]
        for method_name in ("terminate", "kill") if grace else ("kill",):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    getattr(process, method_name)()
            _, processes = psutil.wait_procs(processes, timeout=grace or 1)

    def check_alive(self) -> None:
        for name, process in self.processes.items():
            if process.poll() is not None:
                log = self.home / f"{name}.log"
                raise RuntimeError(f"{name} stopped. {log} ends:\n{log.read_text()[-2000:]}")

    def wait_until[T](
        self, predicate: Callable[[], T | None], description: str, timeout: float = 300
    ) -> T:
        """Poll `predicate`, and return its first truthy value."""
        deadline = time.monotonic() + timeout
        while not (result := predicate()):
            self.check_alive()
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Waited {timeout:.0f} s for {description}. See the logs in {self.home}."
                )
            time.sleep(0.5)
        return result

    @property
    def passwords(self) -> dict[str, str]:
        return json.loads(self.password_file.read_text())

    def create_client(self, user: str | None = "admin") -> httpx.Client:
        """Return an HTTP client that is logged in as `user`, or anonymous if that is None."""
        client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        if user:
            login = {"username": user, "password": self.passwords[user]}
            token = client.post("/auth/token", json=login).raise_for_status().json()["access_token"]
            client.headers["Authorization"] = f"Bearer {token}"
        return client

    @cached_property
    def _admin(self) -> httpx.Client:
        return self.create_client()

    def call_api(self, method: str, path: str, body: object = None) -> Any:
        """Call Airflow's REST API, below /api/v2, as the admin."""

        def send_request() -> httpx.Response | None:
            response = self._admin.request(method, f"/api/v2{path}", json=body)
            # On 503, SQLite was locked and Airflow rolled back, so the request is safe to retry.
            return None if response.status_code == 503 else response

        response = self.wait_until(send_request, f"{method} {path}", timeout=60)
        if response.is_error:
            raise RuntimeError(f"{method} {path}: {response.status_code} {response.text}")
        return response.json() if response.content else None

    def wait_for_dag(self, dag_id: str = MAIN_DAG) -> None:
        self.wait_until(
            lambda: self._admin.get(f"/api/v2/dags/{dag_id}").is_success, f"{dag_id} to be parsed"
        )

    def unpause(self, dag_id: str = MAIN_DAG) -> None:
        self.wait_for_dag(dag_id)
        self.call_api("PATCH", f"/dags/{dag_id}", {"is_paused": False})

    def trigger(self, conf: Mapping[str, object] | None = None, dag_id: str = MAIN_DAG) -> str:
        """Unpause the DAG, start a manual run with no logical date, and return its id."""
        self.unpause(dag_id)
        body = {"logical_date": None, "conf": conf or {}}
        return self.call_api("POST", f"/dags/{dag_id}/dagRuns", body)["dag_run_id"]

    def wait(self, run_id: str, dag_id: str = MAIN_DAG, timeout: float = 600) -> str:
        """Wait for the run to end, and return its state: "success" or "failed"."""

        def get_final_state() -> str | None:
            state = self.call_api("GET", f"/dags/{dag_id}/dagRuns/{quote(run_id)}")["state"]
            return state if state in ("success", "failed") else None

        return self.wait_until(get_final_state, f"the run {run_id}", timeout)

    def list_task_instances(self, run_id: str, dag_id: str = MAIN_DAG) -> list[dict[str, Any]]:
        path = f"/dags/{dag_id}/dagRuns/{quote(run_id)}/taskInstances?limit=100"
        return self.call_api("GET", path)["task_instances"]
