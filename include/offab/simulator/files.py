"""Writes a simulated world as a project directory."""

import io
import json
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from offab.config.evaluation import PRODUCTION
from offab.errors import InputError
from offab.simulator import ranker
from offab.simulator.models import Model, make_models
from offab.simulator.traffic import simulate
from offab.simulator.world import Truth, World

_MANIFEST = ".simulated"  # lists the files that a simulation wrote, and so may replace


def write_files(world: World, directory: Path) -> Truth:
    _remove_simulated_files(directory)
    last_day = world.last_day or datetime.now(UTC).date() - timedelta(days=1)
    production, *candidates = make_models(world)
    candidate_settings = {model.name: _make_policy_settings(world, model) for model in candidates}
    batch = {"trained_until": "earlier", "candidates": candidate_settings}
    for name, content in (
        ("offab.yaml", _make_project_settings(world, production)),
        ("batches/sweep.yaml", batch),
    ):
        text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=200)
        _register_file(directory, name).write_text(
            f"# Simulated. The true rates are in truth.json.\n{text}"
        )

    with ExitStack() as stack:
        writers: dict[str, pq.ParquetWriter] = {}

        def save(name: str, table: pa.Table) -> None:
            if name not in writers:
                dictionary_columns = ["user_id", "item_id", "device", "position"]
                file = _AppendingFile(_register_file(directory, name))
                writer = pq.ParquetWriter(file, table.schema, use_dictionary=dictionary_columns)
                writers[name] = stack.enter_context(writer)
            writers[name].write_table(table)

        truth = simulate(world, last_day, save)
    _register_file(directory, "truth.json").write_text(json.dumps(truth, indent=1))
    return truth


class _AppendingFile(io.RawIOBase):
    """A file that is open only during a write, because a large batch would exhaust descriptors."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        with self.path.open("ab") as file:
            return file.write(content)


def _remove_simulated_files(directory: Path) -> None:
    """Remove an earlier simulation's files. Reject a non-empty directory with no manifest."""
    if (directory / _MANIFEST).is_file():
        written = set((directory / _MANIFEST).read_text().splitlines())
        # Paths come from the directory listing, so an edited manifest cannot name outside files.
        for path in [*directory.glob("*"), *directory.glob("*/*")]:
            if path.relative_to(directory).as_posix() in written:
                path.unlink()
        (directory / _MANIFEST).write_text("")
    elif directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(
            f"{directory} holds files that the simulator didn't write. Name a new or empty "
            "directory."
        )


def _register_file(directory: Path, name: str) -> Path:
    """Add `name` to the manifest, and return its path, which must not exist yet."""
    path = directory / name
    if path.exists():
        raise InputError(f"The simulator didn't write {path}. Move it, or use another directory.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with (directory / _MANIFEST).open("a") as manifest:
        print(name, file=manifest)
    return path


def _make_project_settings(world: World, production: Model) -> dict[str, Any]:
    metrics: dict[str, Any] = {world.goal: {"role": "goal"}}
    if world.guardrail_margin is not None:
        metrics["order"] = {"role": "guardrail", "margin": world.guardrail_margin}
    two_stage_settings = {
        "reward_model": {"user_features": ranker.USER_TABLE, "item_features": ranker.ITEM_TABLE},
        "online": {"column": "arm"},  # where a screening test would log its arms
    }
    return {
        "log": {"path": "logs/*.parquet", "window_days": world.window},
        "metrics": metrics,
        "production": _make_policy_settings(world, production),
        "segments": ["device"],
        "gate": {"top": 5, "false_discovery_rate": 0.1},
    } | (two_stage_settings if world.retrieved else {})


def _make_policy_settings(world: World, model: Model) -> dict[str, Any]:
    table = {"path": f"models/{model.name}.parquet"}
    settings: dict[str, Any] = {"kind": "scores", **table}
    if world.retrieved:
        ranker_settings = {"kind": "scores", "score": ranker.FORMULA}
        is_production = model.category == PRODUCTION
        settings = (ranker_settings if is_production else {"ranker": PRODUCTION}) | {
            "retrieval": table
        }
    if model.category == PRODUCTION and world.exploration:
        return settings | {"sampling": "epsilon_greedy", "epsilon": world.exploration}
    if model.top_k:
        return settings | {"sampling": "top_k"}
    return settings | {"sampling": "softmax", "temperature": world.temperature}
