"""Time and memory measurement, and the settings of one benchmark run."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from offab.simulator import World, write_project

CHECKOUT = Path(__file__).parents[2]
CACHE = CHECKOUT / ".cache"
LAST_DAY = date(2026, 3, 7)


@dataclass(frozen=True)
class BenchmarkSettings:
    size: float = 1.0  # of each input, as a share of the size that the docs quote
    cache: Path = CACHE / "bench"
    baseline: Path | None = None  # the `include` directory of another revision
    repeats: int = 1  # of each whole run

    def scale_count(self, count: int, minimum: int = 1) -> int:
        return max(minimum, round(count * self.size))

    def prepare_project(self, name: str, write: Callable[[Path], object]) -> Path:
        """Return a generated project's directory, calling `write` once for each size."""
        directory = self.cache / f"{name}-{self.size:g}"
        if not (directory / "written").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            write(directory)
            (directory / "written").touch()
        return directory

    def prepare_simulation(self, name: str, users: int = 4_000, **parameters: object) -> Path:
        """Return a project from `offab.simulator`."""
        users = self.scale_count(users, minimum=200)
        world = World(users=users, requests=10 * users, last_day=LAST_DAY, seed=2_000, **parameters)
        return self.prepare_project(name, lambda directory: write_project(world, directory))


@dataclass(frozen=True)
class Measurement:
    seconds: float
    gigabytes: float  # the peak resident size
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB"


def measure_best_time(
    repeats: int, function: Callable[[], object], clock: Callable[[], float] = time.perf_counter
) -> float:
    """Return the minimum of `repeats` timings in seconds, after one warm-up call."""
    function()
    return min(measure_time(function, clock) for _ in range(repeats))


def measure_time(
    function: Callable[[], object], clock: Callable[[], float] = time.perf_counter
) -> float:
    start = clock()
    function()
    return clock() - start


# A child inherits its parent's peak resident size, so a small launcher starts the command.
_LAUNCHER = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[2:]); "
    "open(sys.argv[1], 'w').write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)); "
    "sys.exit(status)"
)


def measure_process(*command: object, **variables: str) -> Measurement:
    with tempfile.NamedTemporaryFile("r") as peak_file:
        start = time.perf_counter()
        arguments = [sys.executable, "-S", "-c", _LAUNCHER, peak_file.name, *map(str, command)]
        output = subprocess.check_output(arguments, text=True, env=os.environ | variables)
        unit = 1 if sys.platform == "darwin" else 1024
        return Measurement(time.perf_counter() - start, int(peak_file.read()) * unit / 1e9, output)


def measure_command(*arguments: object, package: Path | None = None) -> Measurement:
    """Run the CLI from the source tree `package`. Only the public CLI works in every revision."""
    path = str(package or CHECKOUT / "include")
    return measure_process(sys.executable, "-m", "offab", *arguments, PYTHONPATH=path)


def measure_run(
    directory: Path, batch: str = "sweep", package: Path | None = None, clear_store: bool = True
) -> Measurement:
    """Measure `offab run`. `clear_store` first removes any cached log of an earlier run."""
    if clear_store:
        shutil.rmtree(directory / ".offab", ignore_errors=True)
    return measure_command(
        "run", directory, "--batch", batch, "--date", LAST_DAY, "--json", package=package
    )


def export_revision(revision: str, cache: Path) -> Path:
    """Return a git revision's `include` directory, to run with this environment's libraries."""
    git = ["git", "-C", str(CHECKOUT)]
    commit = subprocess.check_output([*git, "rev-parse", f"{revision}^{{commit}}"], text=True)
    directory = cache / "revisions" / commit.strip()
    if not directory.exists():
        archive = subprocess.check_output([*git, "archive", commit.strip(), "include/offab"])
        directory.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    return directory / "include"
