"""One real DAG run with no server: `dag.test()` on SQLite, in a child process.

Airflow reads its settings on import and logs verbosely, so it gets a process and a log file.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.local_airflow import CHECKOUT, MAIN_DAG, make_airflow_environment


@dataclass(frozen=True)
class Task:
    task_id: str
    label: str | None  # of a mapped task
    state: str
    tries: int


@dataclass(frozen=True)
class DagRun:
    run_id: str
    state: str
    tasks: list[Task]
    events: dict[str, list[dict[str, Any]]]  # the extras of the run's asset events, by asset
    log: Path


def run_dag(
    home: Path,
    projects: Sequence[Path],
    conf: Mapping[str, object] | None = None,
    *,
    dag_id: str = MAIN_DAG,
    on_task: Callable[[str], object] = lambda task_id: None,
    env: Mapping[str, str] | None = None,
) -> DagRun:
    """Start a manual run with no logical date, and call `on_task` as each task starts."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    log = home / "airflow.log"
    with (
        log.open("wb") as log_file,
        subprocess.Popen(
            [sys.executable, "-m", __spec__.name, dag_id, json.dumps(conf or {})],
            env=make_airflow_environment(home, projects) | dict(env or {}),
            cwd=CHECKOUT,
            stdout=subprocess.PIPE,
            stderr=log_file,
        ) as child,
    ):
        for message in map(json.loads, child.stdout or ()):
            if "starting" in message:
                on_task(message["starting"])
            else:
                tasks = [Task(*fields) for fields in message.pop("tasks")]
                return DagRun(tasks=tasks, log=log, **message)
    raise RuntimeError(f"Airflow stopped. {log} ends:\n{log.read_text()[-2000:]}")


def _run_child(dag_id: str, conf: dict[str, Any]) -> None:
    messages = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    from airflow import settings
    from airflow.dag_processing.dagbag import BundleDagBag
    from airflow.listeners import hookimpl
    from airflow.sdk.listener import get_listener_manager
    from airflow.utils.db import upgradedb

    class ProgressListener:
        @hookimpl
        def on_task_instance_running(self, task_instance: Any) -> None:
            print(json.dumps({"starting": task_instance.task_id}), file=messages)

    upgradedb()
    get_listener_manager().add_listener(ProgressListener())
    directory = Path(settings.DAGS_FOLDER)
    bag = BundleDagBag(dag_folder=directory, bundle_path=directory, bundle_name="dags-folder")
    if dag_id not in bag.dags:
        sys.exit(f"No DAG '{dag_id}'. Import errors: {bag.import_errors}")
    dag: Any = bag.dags[dag_id]
    run = dag.test(logical_date=None, run_conf=conf)
    print(json.dumps(_summarize_run(run)), file=messages)


def _summarize_run(run: Any) -> dict[str, Any]:
    from airflow.models.asset import AssetEvent
    from airflow.utils.session import create_session
    from sqlalchemy import select

    events: dict[str, list[Any]] = {}
    with create_session() as session:
        for event in session.scalars(select(AssetEvent).filter_by(source_run_id=run.run_id)):
            events.setdefault(event.name, []).append(event.extra)
        tasks = [
            (ti.task_id, ti.rendered_map_index, ti.state, ti.try_number)
            for ti in run.get_task_instances(session=session)
        ]
    return {"run_id": run.run_id, "state": run.state, "tasks": tasks, "events": events}


if __name__ == "__main__":
    _run_child(sys.argv[1], json.loads(sys.argv[2]))
