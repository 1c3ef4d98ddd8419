"""The whole of `offab run` on each shape: its time and memory, and how those grow."""

import json
import shutil
import statistics
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.speed.measure import BenchmarkSettings, Measurement, measure_best_time, measure_run
from benchmarks.speed.shapes import SHAPES, Shape, prepare_medium

_WARM_UP_SIZE = 0.01  # enough for several shards, whose arrays may be of other types


def prepare(shape: Shape, bench: BenchmarkSettings) -> BenchmarkSettings:
    """Write the project, and compile each revision's kernels on a small copy of it.

    The returned settings have no baseline if that revision rejects this shape.
    """
    shape.prepare(bench)
    with shape.serve(shape.prepare(replace(bench, size=_WARM_UP_SIZE))) as source:
        measure_run(source.project)
        try:
            if bench.baseline:
                measure_run(source.project, package=bench.baseline)
        except subprocess.CalledProcessError as error:
            if error.returncode != 2:
                raise
            return replace(bench, baseline=None)
    return bench


def _measure_complete_run(project: Path, package: Path | None = None) -> Measurement:
    """Measure a run, and fail if it skipped a candidate, which would understate its time."""
    measurement = measure_run(project, package=package)
    result = json.loads(measurement.output)
    estimated = {estimate["candidate"] for estimate in result["estimates"]}
    if skipped := [
        decision for decision in result["decisions"] if decision["candidate"] not in estimated
    ]:
        raise SystemExit(f"{project} has a candidate with no estimate: {skipped[0]}")
    return measurement


def _aggregate_measurements(measurements: list[Measurement]) -> Measurement:
    """Return the median time and the maximum memory."""
    seconds = statistics.median(measurement.seconds for measurement in measurements)
    return Measurement(
        seconds, max(measurement.gigabytes for measurement in measurements), measurements[0].output
    )


def benchmark_shape(name: str, bench: BenchmarkSettings, growth: bool = False) -> Iterator[str]:
    shape = SHAPES[name]
    baseline = prepare(shape, bench).baseline
    packages = [None, baseline] if baseline else [None]
    with shape.serve(shape.prepare(bench)) as source:
        read_seconds = measure_best_time(1, source.read)
        # Interleaved, because on a virtual machine a run is faster just after another has freed
        # memory.
        rounds = [
            [_measure_complete_run(source.project, package) for package in packages]
            for _ in range(bench.repeats)
        ]
    current, *baseline_results = (
        _aggregate_measurements(list(measurements)) for measurements in zip(*rounds, strict=True)
    )
    yield f"{shape.description}: {json.loads(current.output)['rows']:,} rows in this run"
    yield f"offab run {current}; reading its inputs once {read_seconds:.2f} s"
    for baseline_result in baseline_results:
        ratios = ", ".join(
            f"{baseline_round.seconds / current_round.seconds:.2f}"
            for current_round, baseline_round in rounds
        )
        yield (
            f"the baseline {baseline_result}; ours is "
            f"{baseline_result.seconds / current.seconds:.2f} times faster (each turn: {ratios})"
        )
    if bench.baseline and not baseline:
        yield "the baseline refuses this input"
    if growth and shape.has_multiple_shards:
        with shape.serve(shape.prepare(replace(bench, size=bench.size / 10))) as source:
            tenth = _measure_complete_run(source.project)
        yield (
            f"a tenth of the input {tenth}; ten times that takes "
            f"{current.seconds / tenth.seconds:.1f} times the time (the aim is 11 at most) and "
            f"{current.gigabytes / tenth.gigabytes:.2f} times the memory (1.5)"
        )


def benchmark_second_batch(bench: BenchmarkSettings) -> Iterator[str]:
    prepare(SHAPES["medium"], replace(bench, baseline=None))
    directory = prepare_medium(bench)
    shutil.copy(directory / "batches/sweep.yaml", directory / "batches/second.yaml")
    first, second = measure_run(directory), measure_run(directory, "second", clear_store=False)
    yield f"`medium`: the day's first batch {first}; a second with the same candidates {second}"
