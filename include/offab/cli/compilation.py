"""`offab compile`: fills Numba's cache ahead of time, by evaluating small simulated shops."""

from pathlib import Path
from typing import Any

_SAMPLINGS: dict[str, dict[str, Any]] = {
    "top_k": {"sampling": "top_k"},
    "softmax": {"sampling": "softmax"},
    "epsilon_greedy": {"sampling": "epsilon_greedy", "epsilon": 0.2},
}


def compile_kernels() -> None:
    """Compile the numerical kernels now, so that no later run has to. Use it to build an image."""
    from dataclasses import replace

    from offab.runtime.tempdirs import create_temporary_directory
    from offab.simulator import World, write_project

    softmax = World(users=300, requests=2_000, candidates=1, days=2, click_odds=0.3)
    top_k = replace(softmax, deterministic=True)
    worlds = {
        "softmax": softmax,
        "epsilon_greedy": replace(top_k, exploration=_SAMPLINGS["epsilon_greedy"]["epsilon"]),
        "top_k": top_k,
    }
    for sampling, world in worlds.items():
        with create_temporary_directory() as directory:
            write_project(world, shop := Path(directory, "shop"))
            _evaluate_shop(shop, sampling)
        print(f"Compiled the kernels for a production with `sampling: {sampling}`.")


def _evaluate_shop(directory: Path, sampling: str) -> None:
    """Evaluate each way of sampling, from tables of both float types, which compile separately."""
    import pandas as pd

    from offab.api import evaluate

    log = pd.read_parquet(directory / "logs")
    production, candidate = (
        pd.read_parquet(directory / f"models/{name}.parquet") for name in ("production", "model-01")
    )
    for dtype in ("float32", "float64"):
        scores = candidate.astype({"score": dtype})
        tables = {"same_pools": scores, "own_pools": scores.iloc[1:]}
        candidates = {
            f"{pools}-{name}": {"kind": "scores", "table": table} | settings
            for pools, table in tables.items()
            for name, settings in _SAMPLINGS.items()
        }
        declarations = [
            {"kind": "scores", "table": production.astype({"score": dtype})} | _SAMPLINGS[sampling]
        ]
        if sampling == "top_k":
            declarations.append({"kind": "unknown"})
        for declaration in declarations:
            evaluate(
                log,
                production=declaration,
                candidates=candidates,
                trained_until="earlier",
                segments=["device"],
            )
