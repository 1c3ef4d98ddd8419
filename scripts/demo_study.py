"""`make demo-study`: both of the study's DAGs, with an online test in a simulated shop between."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from rich.console import Console

from offab import pareto
from offab.sessions.shop import Shop
from offab.study.results import Design, StudyResult
from offab.study.terminal import print_design, print_result
from offab.study.workflow import ANALYSIS_FILE, Study, get_report_directory
from scripts.local_airflow import CHECKOUT
from scripts.serverless import run_dag

SESSIONS = 60_000
STEPS = {
    "train_model": "trains one model for every trade-off of clicks and orders",
    "design_test": "measures its front, picks the groups and sizes the test",
    "analyse_results": "tests each offline metric against each KPI",
}

PROJECT = """\
# A project for the study alone, which reads no log.
log: {path: logs/*.parquet}
metrics:
  click: {role: goal}
production: {kind: logged, column: propensity}
"""

STUDY = """\
sessions: {path: sessions.jsonl}
groups: 8
metrics: [recall, od, product, noise]
kpis:
  ctr: {rate: clicks/impressions, baseline: 0.11, trials_per_user: 5}
  conversion: {rate: orders/clicks, baseline: 0.2, trials_per_user: 0.55}
  units: {count: units/users, baseline: 0.14}
hypotheses:
  H1: {metric: recall, kpi: ctr, direction: up}
  H2: {metric: od, kpi: conversion, direction: up}
  H3: {metric: product, kpi: units, direction: up}
  H4: {metric: recall, kpi: conversion, direction: down}
traffic: {effect: 0.3, users_per_day: 20000}
results: {path: online/results.csv, offline: online/noise.csv, users: users}
"""


def main(directory: Path = CHECKOUT / ".demo") -> int:
    console = Console(highlight=False, markup=False)
    project, home, shop = directory / "study-shop", directory / "study-airflow", Shop()
    for previous_output in project, home:
        shutil.rmtree(previous_output, ignore_errors=True)
    console.print(f"Simulating a shop: {SESSIONS:,} sessions among {shop.items} items.")
    study = write_project(shop, project)

    run_study_dag("offab_study_design", home, project, console)
    design = study.load_design()
    print_design(design, console)

    console.print("\nSimulating that test: users respond to what their group's model shows them.")
    with console.status("Users are visiting the shop"):
        run_online_test(shop, design, project / "online")

    run_id = run_study_dag("offab_study_analysis", home, project, console)
    stored = get_report_directory(study.project, run_id).read(ANALYSIS_FILE)
    print_result(StudyResult.model_validate_json(stored), console)
    console.print(f"The project: {project}", soft_wrap=True)
    console.print("All of it is simulated. The metric `noise` is a random number for each group.")
    return 0


def write_project(shop: Shop, project: Path, sessions: int = SESSIONS) -> Study:
    shop.write_sessions(project / "sessions.jsonl", sessions)
    (project / "studies").mkdir()
    (project / "offab.yaml").write_text(PROJECT)
    (project / "studies" / "front.yaml").write_text(STUDY)
    return Study.open(project)


def run_online_test(shop: Shop, design: Design, directory: Path, seed: int = 0) -> None:
    """Simulate the experiment platform, with the traffic that `design` requires."""
    model = pareto.load(design.checkpoint)
    groups = {
        name: model.serving(point.preference, design.front.k)
        for name, point in design.groups.items()
    }
    users = (f"user-{number}" for number in range((design.users_per_group or 0) * len(groups)))
    results = shop.online_test(groups, {user: design.group_of(user) for user in users}, seed=seed)
    noise = np.random.default_rng(seed).random(len(groups))
    directory.mkdir(exist_ok=True)
    results.to_csv(directory / "results.csv", index=False)
    pd.DataFrame({"group": list(groups), "noise": noise}).to_csv(
        directory / "noise.csv", index=False
    )


def run_study_dag(dag_id: str, home: Path, project: Path, console: Console) -> str:
    def report_task(task_id: str) -> None:
        if task_id in STEPS:
            console.print(f"  {task_id:<17}{STEPS[task_id]}")
            status.update(f"{task_id} is running")

    console.print(f"Running the Airflow DAG {dag_id}, on SQLite and with no server.")
    with console.status("Airflow is starting") as status:
        run = run_dag(home, [project], dag_id=dag_id, on_task=report_task)
    if run.state != "success":
        sys.exit(f"The run failed. Airflow's log: {run.log}")
    console.print()
    return run.run_id


if __name__ == "__main__":
    try:
        sys.exit(main(*map(Path, sys.argv[1:2])))
    except KeyboardInterrupt:
        sys.exit(130)
