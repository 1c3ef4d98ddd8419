"""The studies: worlds of the product's own simulator, and of the two independent generators."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path

from benchmarks.worlds import (
    make_field,
    make_interactions,
    make_retrieval,
    make_violations,
    make_world,
)
from offab import simulator

LAST_DAY = date(2026, 3, 7)
CANDIDATES = 12
_DATA_FILES = {"jester": make_world.JESTER}


@dataclass(frozen=True)
class Study:
    make: Callable[..., object]  # called as make(directory, seed=seed)
    seeds: int
    data_file: Path | None = None  # public data that the user provides
    has_recipe: bool = False
    is_ranking_truth: bool = False  # whether the truth is that of `Decision.ranking_uplift`

    @property
    def can_run(self) -> bool:
        return self.data_file is None or self.data_file.exists()

    def write(self, directory: Path, seed: int) -> dict[str, dict[str, float]]:
        """Write the world unless it exists, and return its true rates."""
        if not (directory / "truth.json").exists():
            self.make(directory, seed=seed)
        return json.loads((directory / "truth.json").read_text())


def _make_world_study(
    scenario: str, seeds: int = 2, has_recipe: bool = False, **options: float
) -> Study:
    make = partial(
        make_world.make_project, scenario=scenario, **{"candidates": CANDIDATES, **options}
    )
    return Study(make, seeds, _DATA_FILES.get(scenario), has_recipe)


def _make_field_study(seeds: int, **options: str) -> Study:
    return Study(
        partial(make_field.make_project, **options), seeds, _DATA_FILES.get(options["shop"])
    )


def _write_simulator_project(directory: Path, scenario: str, seed: int) -> None:
    world = simulator.SCENARIOS[scenario].with_candidates(CANDIDATES)
    simulator.write_project(replace(world, seed=seed, last_day=LAST_DAY), directory)


def _write_retrieval_project(directory: Path, serving: str, seed: int) -> None:
    settings = make_retrieval.Settings(serving=serving, seed=seed)
    make_retrieval.write_project(make_retrieval.World(settings), directory)


_SHOPS, _SERVINGS, _FLAWS = make_field.CHOICES.values()
STUDIES = {
    **{
        f"real/{strength}-{serving}-{batch_size}": Study(
            partial(
                make_interactions.make_project,
                strength=strength,
                serving=serving,
                batch_size=batch_size,
            ),
            seeds,
            make_interactions.MOVIELENS,
        )
        for strength in make_interactions.PRODUCTIONS
        for serving in make_interactions.SERVINGS
        for batch_size, seeds in ((1, 12), (3, 8), (12, 4))
    },
    **{
        f"violation/{name}": Study(
            partial(make_violations.make_project, scenario=name),
            10,
            is_ranking_truth=name == "softmax-baseline",
        )
        for name in make_violations.SCENARIOS
    },
    **{
        f"field/{shop}-{serving}": _make_field_study(5, shop=shop, serving=serving)
        for shop in _SHOPS
        for serving in _SERVINGS
    },
    **{
        f"flaw/{shop}-{serving}-{flaw}": _make_field_study(1, shop=shop, serving=serving, flaw=flaw)
        for shop in _SHOPS
        for serving in ("softmax", "epsilon")
        for flaw in _FLAWS[1:]
    },
    **{
        f"retrieval/{serving}": Study(partial(_write_retrieval_project, serving=serving), 5)
        for serving in make_retrieval.CHOICES["serving"]
    },
    **{
        f"world/{n}": _make_world_study(n, 5, has_recipe=True)
        for n in ("plain", "cascade", "sharp", "jester")
    },
    "world/plain-50": _make_world_study("plain", 5, candidates=50),
    "world/null": _make_world_study("null", seeds=30),
    **{
        f"world/{name}": _make_world_study(name)
        for name in ("clickbait", "new-items", "new-items-bad", "deterministic")
    },
    "world/misdeclared": _make_world_study("misdeclared", candidates=4),
    "world/misdeclared-0.7": _make_world_study("misdeclared", served_temperature=0.7, candidates=4),
    **{
        f"own/{name}": Study(partial(_write_simulator_project, scenario=name), 2)
        for name in simulator.SCENARIOS
        if name != "mixed"
    },
}
