"""The same run with its log in Parquet, Delta, Iceberg and PostgreSQL."""

import json
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import write_deltalake
from pyiceberg.catalog.sql import SqlCatalog

from benchmarks.speed.measure import BenchmarkSettings, measure_run
from benchmarks.speed.shapes import SHAPES, prepare_medium, read_project, write_project_settings

_TARGET_RATIOS = {"Delta": 1.3, "Iceberg": 1.3, "PostgreSQL": 1.4}


def benchmark_sources(bench: BenchmarkSettings) -> Iterator[str]:
    world = prepare_medium(bench)
    with ExitStack() as stack:
        projects = {
            "Parquet": world,
            "Delta": stack.enter_context(_copy_to_table(world, _write_delta)),
            "Iceberg": stack.enter_context(_copy_to_table(world, _write_iceberg)),
            "PostgreSQL": stack.enter_context(SHAPES["postgres"].serve(world)).project,
        }
        row_count = json.loads(measure_run(world).output)["rows"]  # this also compiles the kernels
        rounds = [
            {name: _time_run(project, row_count) for name, project in projects.items()}
            for _ in range(bench.repeats)
        ]
    medians = {
        name: [statistics.median(times[name][index] for times in rounds) for index in (0, 1)]
        for name in projects
    }
    parquet_seconds, parquet_cpu_seconds = medians["Parquet"]
    yield f"`medium` with its log of {row_count:,} rows in each source"
    for name, (seconds, cpu_seconds) in medians.items():
        line = f"{name}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU"
        if name in _TARGET_RATIOS:
            line += (
                f"; {seconds / parquet_seconds:.2f} times Parquet's time (the aim is "
                f"{_TARGET_RATIOS[name]} at most), {cpu_seconds / parquet_cpu_seconds:.2f} times "
                "its CPU"
            )
        yield line


def _time_run(project: Path, expected_row_count: int) -> tuple[float, float]:
    """Return the elapsed seconds and the CPU seconds, which include the database server's."""
    start = _measure_children_cpu()
    measurement = measure_run(project)
    if (row_count := json.loads(measurement.output)["rows"]) != expected_row_count:
        raise SystemExit(f"{project} gave {row_count:,} rows; expected {expected_row_count:,}")
    return measurement.seconds, _measure_children_cpu() - start


def _measure_children_cpu() -> float:
    """Sum the finished children of this process and of its servers, such as their backends."""
    times = (process.cpu_times() for process in (psutil.Process(), *psutil.Process().children()))
    return sum(time.children_user + time.children_system for time in times)


@contextmanager
def _copy_to_table(world: Path, write: Callable[[Path, list[pa.Table]], str]) -> Iterator[Path]:
    """Yield a copy of the project whose log `write` stored, with one commit for each day."""
    with tempfile.TemporaryDirectory(dir=world.parent) as scratch:
        directory, (settings, candidates) = Path(scratch), read_project(world)
        days = []
        for file in sorted((world / "logs").glob("*.parquet")):
            table = pq.read_table(file).replace_schema_metadata()
            field = table.field("timestamp").with_type(pa.timestamp("us", "UTC"))
            days.append(
                table.cast(table.schema.set(table.schema.get_field_index(field.name), field))
            )
        settings["log"]["path"] = write(directory, days)
        (directory / "models").symlink_to(world / "models")
        write_project_settings(directory, settings, candidates)
        yield directory


def _write_delta(directory: Path, days: list[pa.Table]) -> str:
    for table in days:
        write_deltalake(directory / "shown", table, mode="append")
    return "shown"


def _write_iceberg(directory: Path, days: list[pa.Table]) -> str:
    catalog = SqlCatalog(
        "bench", uri=f"sqlite:///{directory}/catalog.db", warehouse=f"file://{directory}"
    )
    catalog.create_namespace("recs")
    iceberg_table = catalog.create_table("recs.shown", days[0].schema)
    for table in days:
        iceberg_table.append(table)
    return "recs/shown"
