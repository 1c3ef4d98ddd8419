"""Each feature through each interface, on a small and a large input."""

import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, closing
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pandas as pd

import offab
from benchmarks.dag_overhead import measure_overhead
from benchmarks.speed.measure import (
    LAST_DAY,
    BenchmarkSettings,
    measure_best_time,
    measure_command,
    measure_run,
    measure_time,
)
from benchmarks.speed.shapes import Settings, prepare_large, read_project, write_project_settings
from offab.report.html import render_report
from offab.runtime import progress
from offab.study.api import study
from scripts.local_airflow import MAIN_DAG, LocalAirflow

USERS = (1_000, 20_000)  # with 10 lists of 5 each
CANDIDATES = 5
_FUNCTION = """
import numpy as np, pandas as pd
table = pd.read_parquet("{path}")
users = table["user_id"].drop_duplicates()
items, scores = (table[c].to_numpy().reshape(len(users), -1) for c in ("item_id", "score"))
user_index = pd.Index(users)
def recommend(contexts, positions, rng):
    rows = user_index.get_indexer(contexts["user_id"])
    times = rng.standard_exponential(scores[rows].shape, np.float32) / np.exp(scores[rows])
    return np.take_along_axis(items[rows], times.argsort()[:, :positions], 1)
"""


def _iter_source_cases(world: Path, directory: Path) -> Iterator[tuple[str, Settings]]:
    log = pd.read_parquet(world / "logs")
    yield "Parquet, scores", {}
    log.to_csv(directory / "log.csv", index=False)
    yield "CSV", {"log": {"path": str(directory / "log.csv")}}
    log.to_json(directory / "log.jsonl", orient="records", lines=True, date_format="iso")
    yield "JSON Lines", {"log": {"path": str(directory / "log.jsonl")}}
    with closing(sqlite3.connect(directory / "log.db")) as database:
        log.to_sql("shown", database, index=False)
    query = {"query": "SELECT * FROM shown", "database": {"url": f"sqlite:///{directory}/log.db"}}
    yield "SQL (SQLite)", {"log": query | {"path": None}}
    log.query("click == 1")[["timestamp", "request_id", "item_id"]].to_parquet(
        directory / "clicks.parquet"
    )
    clicks = {"path": str(directory / "clicks.parquet"), "within_hours": 1, "complete": True}
    yield "joined responses", {"log": {"path": str(world / "logs"), "responses": {"click": clicks}}}
    yield "reward features", {"reward_model": {"features": ["device"]}}
    yield "cascade weights", {"estimators": {"weights": "cascade"}}


def _iter_policy_cases(world: Path, directory: Path) -> Iterator[tuple[str, Settings]]:
    """Yield (name, settings) for one policy of each kind."""
    path, rng = str(world / "models/model-01.parquet"), np.random.default_rng(0)
    scores = pd.read_parquet(path)
    users, items = scores["user_id"].unique(), scores["item_id"].unique()

    def save_table(name: str, table: pd.DataFrame) -> str:
        table.to_parquet(directory / f"{name}.parquet")
        return str(directory / f"{name}.parquet")

    def save_embeddings(key: str, ids: np.ndarray) -> str:
        return save_table(
            key, pd.DataFrame({key: ids, "vector": list(rng.normal(size=(len(ids), 32)) / 3)})
        )

    yield (
        "Monte Carlo",
        {"kind": "scores", "path": path, "sampling": "softmax", "method": "monte_carlo"},
    )
    marginals = scores.merge(pd.DataFrame({"position": range(1, 6)}), how="cross")
    marginals["probability"] = 1 / scores.groupby("user_id").size().max()
    yield "probabilities", {"kind": "probabilities", "path": save_table("marginals", marginals)}
    draws = [
        scores.sample(frac=1, random_state=n).groupby("user_id").head(5).assign(draw=n)
        for n in range(20)
    ]
    lists = pd.concat(draw.assign(position=draw.groupby("user_id").cumcount()) for draw in draws)
    yield "lists (20 draws)", {"kind": "lists", "path": save_table("lists", lists)}
    towers = {
        "users": save_embeddings("user_id", users),
        "items": save_embeddings("item_id", items),
    }
    yield "embeddings", {"kind": "embeddings", **towers, "retrieve": 100, "sampling": "softmax"}
    (directory / "box.py").write_text(_FUNCTION.format(path=path))
    yield "python", {"kind": "python", "callable": "box:recommend"}
    beta = pd.DataFrame({"item_id": items, "alpha": rng.uniform(5, 50, len(items)), "beta": 500.0})
    yield "thompson", {"kind": "thompson", "path": save_table("beta", beta)}
    yield "uniform", {"kind": "uniform"}


def _iter_projects(
    world: Path, directory: Path, users: int
) -> Iterator[tuple[str, Path, Settings, Settings]]:
    def make_softmax_policy(name: str) -> Settings:
        return {
            "kind": "scores",
            "path": str(world / f"models/{name}.parquet"),
            "sampling": "softmax",
        }

    base = {
        "log": {"path": str(world / "logs")},
        "metrics": {"click": {"role": "goal"}},
        "production": make_softmax_policy("production"),
    }
    batch = {f"m{n}": make_softmax_policy(f"model-{n:02}") for n in range(1, CANDIDATES + 1)}
    cases = [
        (name, base | settings, batch) for name, settings in _iter_source_cases(world, directory)
    ]
    cases += [(name, base, {"m": policy}) for name, policy in _iter_policy_cases(world, directory)]
    for index, (name, settings, candidates) in enumerate(cases):
        project = directory / f"case-{users}-{index}"
        write_project_settings(project, settings, candidates)
        shutil.copy(directory / "box.py", project)
        yield name, project, settings, candidates


def _run_with_api(project: Path, settings: Settings, candidates: Settings) -> offab.Evaluation:
    other_settings, log = dict(settings), dict(settings["log"])
    del other_settings["log"]
    with chdir(project):
        return offab.evaluate(log.pop("path"), candidates=candidates, **log, **other_settings)


def _time_dag_run(airflow: LocalAirflow, project: Path) -> float:
    run_id = airflow.trigger({"project": project.name, "batch": "sweep", "date": str(LAST_DAY)})
    assert airflow.wait(run_id) == "success", project
    run = airflow.call_api("GET", f"/dags/{MAIN_DAG}/dagRuns/{quote(run_id)}")
    start, end = (datetime.fromisoformat(run[key]) for key in ("queued_at", "end_date"))
    return (end - start).total_seconds()


def _make_cases(
    scratch: Path, bench: BenchmarkSettings
) -> list[tuple[str, str, Path, Settings, Settings]]:
    cases = []
    for users in USERS:
        world = bench.prepare_simulation(f"features-{users}", users, candidates=CANDIDATES)
        size = f"{len(pd.read_parquet(world / 'logs', columns=['item_id'])):,} rows"
        (directory := scratch / str(users)).mkdir()
        cases += [(size, *case) for case in _iter_projects(world, directory, users)]
    return cases


def benchmark_features(bench: BenchmarkSettings) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        cases = _make_cases(Path(scratch), bench)
        for size, name, project, *settings in cases:
            if size == cases[0][0]:
                _run_with_api(project, *settings)  # compiles what this feature needs
            api = measure_time(lambda p=project, s=settings: _run_with_api(p, *s))
            yield f"{name}, {size}: API {api:.1f} s, CLI {measure_run(project).seconds:.1f} s"


def benchmark_features_in_airflow(bench: BenchmarkSettings) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        cases = _make_cases(Path(scratch), bench)
        with LocalAirflow(Path(scratch, "airflow"), [case[2] for case in cases]) as airflow:
            for size, name, project, *_ in cases:
                yield f"{name}, {size}: DAG {_time_dag_run(airflow, project):.1f} s"


def benchmark_airflow(bench: BenchmarkSettings) -> Iterator[str]:
    for name, directory in {
        "demo": bench.prepare_simulation("demo"),
        "large": prepare_large(bench),
    }.items():
        timing = measure_overhead(directory, "sweep", str(LAST_DAY))
        yield (
            f"{name}: CLI {timing.cli:.1f} s, DAG {timing.dag:.1f} s, "
            f"{timing.dag - timing.cli:+.1f} s, {timing.dag / timing.cli:.2f} times"
        )


def benchmark_steps(bench: BenchmarkSettings) -> Iterator[str]:
    """Time the pipeline's steps, the report and the study separately."""
    for name, world in {
        "demo": bench.prepare_simulation("demo"),
        "large": prepare_large(bench),
    }.items():
        settings, candidates = read_project(world)
        _run_with_api(world, settings, candidates)  # compiles the kernels
        starts: dict[str, float] = {}
        token = progress.progress_listener.set(
            lambda title, *_, s=starts: s.setdefault(title, time.perf_counter())
        )
        result = _run_with_api(world, settings, candidates).result
        progress.progress_listener.reset(token)
        spans = zip(starts, np.diff([*starts.values(), time.perf_counter()]), strict=True)
        yield f"{name}: " + "; ".join(f"{title} {seconds:.1f} s" for title, seconds in spans)
        yield f"{name}: the report {measure_best_time(1, lambda r=result: render_report(r)):.2f} s"

    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        for groups in (5, bench.scale_count(10_000, 10)):
            recall, file = np.linspace(0.2, 0.4, groups), Path(scratch, f"{groups}.csv")
            clicks = rng.binomial(10**6, recall / 5)
            pd.DataFrame({"recall": recall, "clicks": clicks, "shown": 10**6}).to_csv(
                file, index=False
            )
            api = measure_best_time(1, lambda f=file: study(f, "recall", "clicks/shown"))
            cli = measure_command(
                "study", file, "--metric", "recall", "--kpi", "clicks/shown", "--json"
            )
            yield f"the study, {groups:,} groups: API {api:.2f} s, CLI {cli.seconds:.1f} s"
