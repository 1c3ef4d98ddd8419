"""Against the Open Bandit Pipeline 0.5.7, which runs in an environment of its own."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.speed.measure import (
    CACHE,
    BenchmarkSettings,
    Measurement,
    measure_best_time,
    measure_process,
    measure_run,
)
from benchmarks.speed.shapes import write_project_settings
from offab.estimation.estimators import (
    ESTIMATORS,
    RESPONSE,
    EstimatorOptions,
    select_required_terms,
)
from offab.kernels import plackett_luce
from offab.stats.clustered import ROWS, ClusteredSums, sum_terms_by_user
from offab.stats.intervals import UpliftEstimate

POSITIONS, CAP = 3, 3.0
_DEPENDENCIES = "numpy pandas scipy scikit-learn matplotlib seaborn pyyaml tqdm torch"
Data = dict[str, np.ndarray]


def make_bandit_data(rows: int, items: int, candidates: int, contexts: int) -> Data:
    """Simulated. Each row is its own observation, as obp assumes."""
    rng = np.random.default_rng(0)
    relevance = rng.normal(size=(contexts, items))
    scores = relevance + rng.normal(size=(1 + candidates, contexts, items))
    marginals = np.zeros((scores.size, POSITIONS))
    plackett_luce.fill_marginals(
        np.arange(0, scores.size + 1, items), scores.ravel(), 1.0, marginals
    )
    marginals = marginals.reshape(*scores.shape, POSITIONS)
    marginals /= marginals.sum(axis=2, keepdims=True)
    context, position = rng.integers(contexts, size=rows), rng.integers(POSITIONS, size=rows)
    # Inverting one cumulative sum samples every row's item at once.
    cumulative = marginals[0].transpose(0, 2, 1).ravel().cumsum()
    action = cumulative.searchsorted(context * POSITIONS + position + rng.random(rows)) % items
    q = 1 / (1 + np.exp(3 - 0.5 * relevance))[:, :, None] / np.arange(1, POSITIONS + 1)
    reward = (rng.random(rows) < q[context, action, position]).astype(int)
    logged = {"context": context, "position": position, "action": action, "reward": reward}
    return logged | {
        "pscore": marginals[0][context, action, position],
        "b": marginals[1:],
        "q": q,
        "scores": scores,
    }


def estimate_with_offab(data: Data, names: Sequence[str]) -> list[dict[str, float]]:
    """Return each estimator's value for each candidate. Intervals are computed too, for timing."""
    formulas = {name: ESTIMATORS[name](EstimatorOptions(CAP)) for name in names}
    flat_indices = np.ravel_multi_index(
        (data["context"], data["action"], data["position"]), data["q"].shape
    )
    context_positions = data["context"] * POSITIONS + data["position"]
    r = data["reward"].astype(float)
    columns = {"1": np.ones(len(r)), "r": r, "e": r - data["q"].take(flat_indices), "dm": r}
    terms = [ROWS, RESPONSE, *select_required_terms(formulas.values(), columns)]
    units, values = np.arange(len(r) + 1), []
    by_position = np.ascontiguousarray(data["q"].transpose(0, 2, 1))
    for b in data["b"]:
        columns["dm"] = np.einsum("cki,cik->ck", by_position, b).take(context_positions)
        sums = ClusteredSums.from_user_sums(
            terms, sum_terms_by_user(terms, b.take(flat_indices) / data["pscore"], columns, units)
        )
        estimates = {name: formula(sums) for name, formula in formulas.items()}
        for estimate in estimates.values():
            UpliftEstimate.from_linearized(
                estimate - sums.compute_mean(RESPONSE), sums.user_count
            ).as_uplift()
        values.append({name: estimate.value for name, estimate in estimates.items()})
    return values


def run_obp(data: Data, task: str) -> Measurement:
    python = CACHE / "obp/bin/python"
    if not (CACHE / "obp/ready").exists():
        install = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([sys.executable, "-m", "venv", CACHE / "obp"], check=True)
        subprocess.run([*install, *_DEPENDENCIES.split()], check=True)
        subprocess.run(
            [*install, "--no-deps", "--ignore-requires-python", "obp==0.5.7"], check=True
        )
        (CACHE / "obp/ready").touch()
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "data.npz"), **data)
        return measure_process(
            python, Path(__file__).with_name("obp_worker.py"), Path(directory, "data.npz"), task
        )


def make_small_data() -> Data:
    return make_bandit_data(rows=2_000, items=12, candidates=1, contexts=20)


def benchmark_against_obp(bench: BenchmarkSettings) -> Iterator[str]:
    (expected,) = json.loads(run_obp(make_small_data(), "values").output)["values"]
    (actual,) = estimate_with_offab(make_small_data(), list(expected))
    max_difference = max(abs(actual[name] / expected[name] - 1) for name in expected)
    yield (
        f"{len(expected)} estimators agree with obp's to {max_difference:.0e}: "
        f"{json.dumps(expected)}"
    )

    rows, contexts = bench.scale_count(100_000, 2_000), bench.scale_count(1_000, 20)
    data = make_bandit_data(rows, items=80, candidates=50, contexts=contexts)
    obp_seconds = json.loads(run_obp(data, "intervals").output)["seconds"]
    offab_seconds = measure_best_time(3, lambda: estimate_with_offab(data, ["is", "snips", "dr"]))
    yield (
        f"IS, SNIPS and DR with intervals: {offab_seconds:.3f} s, obp {obp_seconds:.1f} s, "
        f"{obp_seconds / offab_seconds:.0f} times"
    )

    data = make_bandit_data(rows, items=1_000, candidates=50, contexts=contexts)
    with tempfile.TemporaryDirectory() as directory:
        _write_project(data, Path(directory))
        measure_run(Path(directory))  # compiles the kernels
        measurement = measure_run(Path(directory))
    peak = run_obp(data | {"b": data["b"][:2], "scores": np.empty(0)}, "intervals").gigabytes
    yield (
        f"1,000 items: the whole run on 50 candidates {measurement.gigabytes:.2f} GB in "
        f"{measurement.seconds:.1f} s, obp on a slice of 2 candidates {peak:.1f} GB, "
        f"a share of {measurement.gigabytes / peak:.2f}"
    )


def _write_project(data: Data, directory: Path) -> None:
    log = {"user_id": data["context"], "position": data["position"] + 1, "item_id": data["action"]}
    pd.DataFrame(log | {"click": data["reward"]}).to_parquet(directory / "log.parquet")
    user, item = np.indices(data["scores"].shape[1:]).reshape(2, -1)
    policies = []
    for index, scores in enumerate(data["scores"]):
        table = pd.DataFrame({"user_id": user, "item_id": item, "score": scores.ravel()})
        table.to_parquet(directory / f"{index}.parquet")
        policies.append({"kind": "scores", "path": f"{index}.parquet", "sampling": "softmax"})
    settings = {
        "log": {"path": "log.parquet", "columns": {"request_id": None}},
        "metrics": {"click": {"role": "goal"}},
        "production": policies[0],
    }
    candidates = {f"b{index}": policy for index, policy in enumerate(policies[1:])}
    write_project_settings(directory, settings, candidates)
