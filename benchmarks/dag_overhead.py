"""What Airflow adds: one batch through `offab run`, then through the DAG under a real scheduler.

python -m benchmarks.dag_overhead PROJECT [--batch NAME] [--date DAY]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

import numpy as np

from offab.config.batch import list_active_batches
from offab.config.project import Project
from offab.results import RunResult
from offab.storage import archive
from offab.storage.cache import LogCache
from scripts.local_airflow import MAIN_DAG, LocalAirflow


@dataclass(frozen=True)
class Timing:
    cli: float
    dag: float  # from the trigger to the run's end
    tasks: dict[str, float]  # seconds in each task, summed over its mapped instances


def measure_overhead(directory: Path, batch: str | None = None, day: str | None = None) -> Timing:
    """Time dry runs, which leave the queue unchanged, after one that compiles the kernels."""
    project = Project.load(directory)
    batch = batch or list_active_batches(project)[0]
    command = [sys.executable, "-m", "offab", "run", str(directory), "--batch", batch]
    command += ["--dry-run", "--json", *(["--date", day] if day else [])]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    _clear_log_cache(project)
    start = time.perf_counter()
    cli_output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    cli = time.perf_counter() - start

    _clear_log_cache(project)
    with tempfile.TemporaryDirectory() as home, LocalAirflow(Path(home), [directory]) as airflow:
        run_id = airflow.trigger({"batch": batch, "date": day, "dry_run": True})
        state = airflow.wait(run_id, timeout=6 * 3600)
        run = airflow.call_api("GET", f"/dags/{MAIN_DAG}/dagRuns/{quote(run_id)}")
        instances = airflow.list_task_instances(run_id)

    results = [
        outcome
        for outcome in archive.list_outcomes(project, run_id)
        if isinstance(outcome, RunResult)
    ]
    if state != "success" or not _are_estimates_equal(
        results[0], RunResult.model_validate_json(cli_output)
    ):
        raise SystemExit(f"The DAG run ended in {state}, without the CLI's estimates.")
    tasks: dict[str, float] = {}
    for instance in sorted(instances, key=lambda instance: instance["start_date"]):
        tasks[instance["task_id"]] = tasks.get(instance["task_id"], 0) + instance["duration"]
    duration = datetime.fromisoformat(run["end_date"]) - datetime.fromisoformat(run["queued_at"])
    return Timing(cli, duration.total_seconds(), tasks)


def _clear_log_cache(project: Project) -> None:
    """Remove unleased cached logs, so that the next run includes the extraction."""
    extracts = LogCache(project).directory
    for name in extracts.list_names():
        if not (extracts / name / "leases").list_names():
            (extracts / name).remove()


def _are_estimates_equal(*results: RunResult) -> bool:
    first, second = (np.array([e.uplift for e in result.estimates], float) for result in results)
    return np.allclose(first, second, rtol=1e-9, atol=1e-13, equal_nan=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path)
    parser.add_argument("--batch", help="default: the first active one")
    parser.add_argument("--date", help="default: yesterday")
    options = parser.parse_args()
    timing = measure_overhead(options.project, options.batch, options.date)
    for task, seconds in timing.tasks.items():
        print(f"  {task:<30}{seconds:7.1f} s")
    print(
        f"CLI {timing.cli:.1f} s, DAG {timing.dag:.1f} s: {timing.dag - timing.cli:+.1f} s, "
        f"{timing.dag / timing.cli:.2f} times. The estimates are the same."
    )


if __name__ == "__main__":
    main()
