"""What daily runs do to the queue while nothing changes, on simulated logs with a 14-day window.

python -m benchmarks.daily_runs sweep [SEEDS]   how often a sweep's entries are swapped
python -m benchmarks.daily_runs luck [SEEDS]    how often noise alone fills the queue
"""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, timedelta
from itertools import pairwise
from pathlib import Path

import pandas as pd
import yaml

from offab import pipeline
from offab.config.project import Project
from offab.queue import Queue
from offab.simulator import World, write_project

WINDOW, LAST_DAY, FIRST_SEED = 14, date(2026, 3, 31), 1_000
SHOP = World(users=1_000, pool=12, positions=3, window_days=WINDOW, days=WINDOW, last_day=LAST_DAY)

# Fifty variants that all beat production by about as much, so that noise decides the top five.
_SWEEP = replace(SHOP, candidates=50, production_skill=0.3, skills=(0.7, 0.8), click_odds=0.15)
SWEEPS = {"softmax": _SWEEP, "top-k": replace(_SWEEP, deterministic_candidates=True)}
SWEEPS["grid"] = replace(_SWEEP, candidates=2)
# No candidate is worse either, so each has the highest probability of a false positive.
NO_GAIN = replace(SHOP, candidates=20, ties=20)


def blend_models(directory: Path) -> None:
    """Replaces two candidates by a grid of fifty blends of them, whose neighbours hardly differ."""
    file = directory / "batches" / "sweep.yaml"
    batch = yaml.safe_load(file.read_text())
    first, second = (
        pd.read_parquet(directory / policy["path"]) for policy in batch["candidates"].values()
    )
    both = first.merge(second, on=["user_id", "item_id"], suffixes=("_a", "_b"))
    both.to_parquet(directory / "both.parquet")
    blend = {"kind": "scores", "path": "both.parquet", "sampling": "top_k"}
    blend["score"] = "alpha * score_a + (1 - alpha) * score_b"
    grid = {"grid": {"alpha": [step / 50 for step in range(50)]}}
    file.write_text(yaml.safe_dump(batch | {"candidates": {"blend": blend | grid}}))


def simulate_daily_runs(world: World, runs: int, seed: int) -> Iterator[tuple[set[str], ...]]:
    """Yield after each day's run: the gate's picks, the waiting entries, and the queued ones."""
    days = runs + WINDOW - 1
    with tempfile.TemporaryDirectory() as directory:
        write_project(replace(world, days=days, requests=400 * days, seed=seed), Path(directory))
        if world is SWEEPS["grid"]:
            blend_models(Path(directory))
        project = Project.load(directory)
        for days_ago in reversed(range(runs)):
            run = pipeline.plan_run(project, "sweep", LAST_DAY - timedelta(days_ago))
            decisions = pipeline.run_pipeline(run).decisions
            picks = {
                decision.candidate
                for decision in decisions
                if decision.verdict in ("promote", "review")
            }
            waiting = Queue.open(project).entries(["queued", "review"])
            queued = {entry.candidate for entry in waiting if entry.state == "queued"}
            yield picks, {entry.candidate for entry in waiting}, queued


def count_departures(days: tuple[set[str], ...]) -> int:
    return sum(len(before - after) for before, after in pairwise(days))


def report_turnover(seeds: int = 2) -> None:
    for name, world in SWEEPS.items():
        for seed in range(FIRST_SEED, FIRST_SEED + seeds):
            picks, waiting, _ = zip(*simulate_daily_runs(world, 14, seed), strict=True)
            print(
                f"{name:8} seed {seed}: {len(waiting[0])} entries on the first day and "
                f"{len(waiting[-1])} on the last. "
                f"{count_departures(picks)} picks were swapped, and {count_departures(waiting)} "
                "entries.",
                flush=True,
            )


def report_false_positives(seeds: int = 4) -> None:
    months = [list(simulate_daily_runs(NO_GAIN, 30, FIRST_SEED + seed)) for seed in range(seeds)]
    for column, description in enumerate(
        ("picked by the gate", "queued or awaiting review", "queued")
    ):
        shares = [statistics.mean(bool(day[column]) for day in month) for month in months]
        # Days of one seed share most of their log, so the seed is the unit.
        error = statistics.stdev(shares) / seeds**0.5
        print(
            f"Something was {description} on {statistics.mean(shares):.0%} of days (standard error "
            f"{error:.0%}), in {sum(map(bool, shares))} of {seeds} months."
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["sweep" | "luck" as name, *seeds]:
            {"sweep": report_turnover, "luck": report_false_positives}[name](*map(int, seeds))
        case _:
            sys.exit(__doc__)
