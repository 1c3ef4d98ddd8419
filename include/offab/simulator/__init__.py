"""A simulated shop whose true rates are known: for the demo, the tests and the validation."""

from pathlib import Path

from offab.simulator.world import SCENARIOS, Truth, World

__all__ = ["SCENARIOS", "Truth", "World", "true_uplifts", "write_project"]


def write_project(world: World, directory: Path) -> Truth:
    """Write offab.yaml, batches/sweep.yaml, logs/, models/ and truth.json; return the truth.

    `directory` must be new, empty, or an earlier simulation, which is replaced.
    """
    from offab.simulator.files import write_files  # defers importing NumPy and Arrow

    return write_files(world, Path(directory))


def true_uplifts(truth: Truth, metric: str) -> dict[str, float]:
    """Return each candidate's true rate of `metric` minus production's."""
    base = truth["production"][metric]
    return {name: rates[metric] - base for name, rates in truth.items() if name != "production"}
