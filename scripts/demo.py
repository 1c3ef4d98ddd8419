"""`make demo`: the real DAG turns a simulated log and 50 candidates into a queue and a report."""

import shutil
import subprocess
import sys
from pathlib import Path

from rich.console import Console

from offab.config.project import Project
from offab.results import RunResult
from offab.simulator import SCENARIOS, Truth, true_uplifts, write_project
from offab.storage import archive
from scripts.local_airflow import CHECKOUT, MAIN_DAG
from scripts.serverless import DagRun, run_dag

DEMO = CHECKOUT / ".demo"
PROJECT = "shop"
WORLD = SCENARIOS["top-k"]
STEPS = {
    "plan_runs": "chooses the batch and the day",
    "extract_logs": "reads the log and shards it by user",
    "check_quality": "checks every row with Great Expectations",
    "load_models": "reads each model's scores",
    "fit_reward_model": "learns to predict clicks",
    "simulate_propensities": "works out how likely each model was to show each item",
    "compute_estimators": "estimates what each candidate would have scored",
    "gate_candidates": "gives verdicts, fills the queue and writes the report",
}


def main(directory: Path = DEMO) -> int:
    console = Console(highlight=False, markup=False)
    project = directory / PROJECT
    row_count = WORLD.requests * WORLD.positions
    console.print(
        f"Simulating a shop: {row_count:,} shown items, and {WORLD.candidates} trained candidates "
        f"that serve their top {WORLD.positions}.\nProduction does too, but shows a random list "
        f"to {WORLD.exploration:.0%} of the requests."
    )
    truth = write_project(WORLD, project)
    shutil.rmtree(project / ".offab", ignore_errors=True)  # each demo starts with an empty queue

    console.print(f"Running the Airflow DAG {MAIN_DAG}, on SQLite and with no server.")
    run = _run_with_progress(directory / "airflow", project, console)
    outcome = next(iter(archive.list_outcomes(Project.load(project), run.run_id)), None)
    if run.state != "success" or not isinstance(outcome, RunResult):
        cause = getattr(outcome, "message", "")
        console.print(f"The run failed. {cause}\nAirflow's log: {run.log}", soft_wrap=True)
        return 1
    _print_summary(outcome, truth, project, console)
    return 0


def _run_with_progress(home: Path, project: Path, console: Console) -> DagRun:
    shutil.rmtree(home, ignore_errors=True)
    pending_steps = dict(STEPS)

    def report_task(task_id: str) -> None:
        step = task_id.split(".")[0]
        if step in pending_steps:
            console.print(f"  {step:<23}{pending_steps.pop(step)}")
            status.update(f"{step} is running")

    with console.status("Airflow is starting") as status:
        return run_dag(home, [project], on_task=report_task)


def _print_summary(result: RunResult, truth: Truth, project: Path, console: Console) -> None:
    from offab.report.terminal import print_results

    console.print()
    print_results(result, console, true_uplifts(truth, result.goal))
    console.print("\nThe experiment queue:", style="bold")
    subprocess.run([sys.executable, "-m", "offab", "queue", "list", project], check=True)
    console.print(f"\nThe project: {project}\nThe report:  {result.report}", soft_wrap=True)
    console.print("All of it is simulated. `make airflow` opens the same shop in Airflow's UI.")


if __name__ == "__main__":
    try:
        sys.exit(main(*map(Path, sys.argv[1:2])))
    except KeyboardInterrupt:
        sys.exit(130)
