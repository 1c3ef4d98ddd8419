"""The next day's run, which reuses 13 of its 14 days, against the same run with an empty store."""

import json
import os
import shutil
import statistics
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.speed.measure import LAST_DAY, BenchmarkSettings, Measurement, measure_command
from benchmarks.speed.shapes import SHAPES, read_project, write_project_settings
from tests.result_comparison import find_differences

_WINDOW_DAYS = 14
_WARM_UP_SIZE = 0.01


def prepare_daily_project(bench: BenchmarkSettings) -> Path:
    """Return `pool-models`, with its requests spread over a file for each of 15 days."""

    def write(directory: Path) -> None:
        source = SHAPES["pool-models"].prepare(bench)
        shutil.copytree(source / "models", directory / "models")
        (directory / "logs").mkdir()
        log = pq.read_table(source / "logs").sort_by("timestamp")
        for age, indices in enumerate(np.array_split(np.arange(len(log)), _WINDOW_DAYS + 1)[::-1]):
            day = LAST_DAY - timedelta(days=age)
            midnight = datetime.combine(day, time(), UTC).timestamp()
            seconds = midnight + np.linspace(0, 86_400, len(indices), endpoint=False)
            timestamps = pa.array((seconds * 10**6).astype(np.int64), pa.timestamp("us", "UTC"))
            requests = log.take(indices).drop_columns("timestamp")
            pq.write_table(
                requests.append_column("timestamp", timestamps), directory / f"logs/{day}.parquet"
            )
        settings, candidates = read_project(source)
        settings["log"] |= {"path": "logs/{date}.parquet", "window_days": _WINDOW_DAYS}
        write_project_settings(directory, settings, candidates)

    return bench.prepare_project("daily-models", write)


def _measure_day(project: Path, day: date, *, clear_store: bool) -> tuple[Measurement, float]:
    """Return the run's measurement, and the CPU seconds of all its processes."""
    if clear_store:
        shutil.rmtree(project / ".offab", ignore_errors=True)
    # The queue is removed in any case, so that both runs of a day decide on the same state.
    for file in project.glob(".offab/queue.db*"):
        file.unlink()
    start = os.times()
    measurement = measure_command("run", project, "--batch", "sweep", "--date", day, "--json")
    end = os.times()
    cpu_seconds = end.children_user + end.children_system
    return measurement, cpu_seconds - start.children_user - start.children_system


def benchmark_next_day(bench: BenchmarkSettings) -> Iterator[str]:
    warm_up_project = prepare_daily_project(replace(bench, size=_WARM_UP_SIZE))
    for clear_store in (True, False):
        _measure_day(warm_up_project, LAST_DAY, clear_store=clear_store)
    project, ratios = prepare_daily_project(bench), []
    for _ in range(bench.repeats):
        _measure_day(project, LAST_DAY - timedelta(days=1), clear_store=True)
        reused, reused_cpu_seconds = _measure_day(project, LAST_DAY, clear_store=False)
        store_bytes = sum(file.stat().st_size for file in project.glob(".offab/**/*"))
        fresh, fresh_cpu_seconds = _measure_day(project, LAST_DAY, clear_store=True)
        if differences := find_differences(json.loads(reused.output), json.loads(fresh.output)):
            raise SystemExit(f"The results of {project} differ by more than 1e-9: {differences}")
        ratios.append(fresh.seconds / reused.seconds)
        yield (
            f"with an empty store {fresh}, {fresh_cpu_seconds:.0f} s of CPU; on the day after a "
            f"run {reused}, {reused_cpu_seconds:.0f} s of CPU; the results are equal to 1e-9; "
            f"the store holds {store_bytes / 1e9:.2f} GB"
        )
    yield f"the next day's run is {statistics.median(ratios):.2f} times faster (the aim is 3)"
