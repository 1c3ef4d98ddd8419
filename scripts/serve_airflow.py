"""`make airflow`: Airflow's UI on loopback, serving OFFAB_PROJECTS or else the demo's shop."""

import os
import signal
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from offab.config.projects import find_project_directories
from offab.errors import InputError
from offab.simulator import write_project
from scripts.demo import DEMO, PROJECT, WORLD
from scripts.local_airflow import CHECKOUT, MAIN_DAG, LocalAirflow

HOME = CHECKOUT / ".airflow"
_SCHEDULE_HINT = "\nFor daily runs too, start it with OFFAB_SCHEDULE='0 0 * * *'."


def prepare_demo_project() -> Path:
    """Return the demo's project, simulating it again if its log does not include yesterday."""
    directory = DEMO / PROJECT
    yesterday = datetime.now(UTC).date() - timedelta(days=1)
    if not any(directory.glob(f"logs/*{yesterday}*")):
        print("Simulating the demo's shop.")
        write_project(WORLD, directory)
    return directory


def make_airflow(home: Path, projects: list[Path], port: int = 8080) -> LocalAirflow:
    """Schedule only on request: a trigger unpauses the DAG, which would start a scheduled run."""
    return LocalAirflow(home, projects, port=port, schedule=bool(os.environ.get("OFFAB_SCHEDULE")))


def main() -> None:
    projects = list(find_project_directories().values()) or [prepare_demo_project()]
    print("Starting Airflow; this takes about 15 seconds.", flush=True)
    with make_airflow(HOME, projects) as airflow:
        airflow.wait_for_dag()
        print(
            f"\n  Open      {airflow.url}/dags/{MAIN_DAG}"
            f"\n  User      admin\n  Password  {airflow.passwords['admin']}"
            f"\n  Projects  {', '.join(map(str, projects))}\n"
            "\nPress Trigger to start a run, then open its Report tab. Ctrl-C stops Airflow."
            + ("" if os.environ.get("OFFAB_SCHEDULE") else _SCHEDULE_HINT),
            flush=True,
        )
        while True:
            airflow.check_alive()
            time.sleep(1)


if __name__ == "__main__":
    # The servers run in separate sessions, so this process must survive the signal to stop them.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            main()
    except (InputError, RuntimeError, TimeoutError) as error:
        sys.exit(f"Error: {error}")
