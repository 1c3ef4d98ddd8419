"""The Python API: the same pipeline on tables in memory, without Airflow or a project directory."""

import copy
import datetime as dt
import importlib
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias
from uuid import uuid4

import cloudpickle
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from offab.config.base import validate_settings
from offab.config.batch import parse_batch
from offab.config.log import LogSettings
from offab.config.project import Project, ProjectSettings
from offab.errors import InputError
from offab.pipeline.planning import find_last_logged_day
from offab.pipeline.scratch import prepare_scratch_run
from offab.pipeline.steps import estimate_run
from offab.report.html import render_report, render_summary
from offab.results import RunResult, Uplift
from offab.runtime.tempdirs import create_temporary_directory
from offab.storage.files import open_atomic, to_safe_name

Table: TypeAlias = pd.DataFrame | pa.Table  # noqa: UP040 - isinstance refuses a `type` statement
_UPLIFT_COLUMNS = ("uplift", "uplift_low", "uplift_high")
_PATH_KEYS = ("path", "table", "model")
_UNPICKLER_SOURCE = (
    "import pathlib, pickle\ncall = pickle.loads(pathlib.Path(__file__ + '.pickle').read_bytes())"
)


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `evaluate`, with its parts as DataFrames."""

    result: RunResult  # everything that `offab run --json` prints

    @property
    def production(self) -> dict[str, float]:
        """Each metric's mean in the log."""
        return self.result.production

    @property
    def baseline(self) -> dict[str, float]:
        """Each metric's mean under the baseline: production's main policy, with no exploration."""
        return self.result.production | self.result.baseline

    @property
    def estimates(self) -> pd.DataFrame:
        """One row for each candidate, metric and estimator."""
        columns = ["candidate", "metric", "estimator", "value", *_UPLIFT_COLUMNS]
        return _to_frame(
            [dict(row) for row in self.result.estimates], columns, ["value", *_UPLIFT_COLUMNS]
        )

    @property
    def decisions(self) -> pd.DataFrame:
        """One row for each candidate, best first."""
        rows = [
            dict(row) | {"code": row.reasons[0].code, "reason": row.reasons[0].message}
            for row in self.result.decisions
        ]
        float_columns = [*_UPLIFT_COLUMNS, "chance_better", "expected_uplift"]
        return _to_frame(
            rows,
            ["candidate", "verdict", *float_columns, "estimator", "code", "reason"],
            float_columns,
        )

    @property
    def diagnostics(self) -> pd.DataFrame:
        """One row for each candidate, on its importance weights."""
        float_columns = ["effective_sample_size", "mean_weight", "max_weight", "cap", "model_share"]
        return _to_frame(
            [dict(row) for row in self.result.diagnostics],
            ["candidate", "rows", *float_columns],
            float_columns,
        )

    def compare(self, first: str, second: str) -> Uplift:
        """Return the paired difference on the goal, `first` - `second`, with its 95% interval."""
        return self.result.compare(first, second)

    def save_report(self, path: str | Path) -> None:
        """Write the report as one HTML file."""
        with open_atomic(Path(path)) as file:
            file.write(render_report(self.result).encode())

    def _repr_html_(self) -> str:
        return render_summary(self.result)

    def __repr__(self) -> str:
        return repr(self.decisions[["candidate", "verdict", *_UPLIFT_COLUMNS, "code"]])


def _to_frame(
    rows: list[dict[str, Any]], columns: list[str], float_columns: list[str]
) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(float_columns, float))


def evaluate(
    log: Table | str | Path,
    *,
    production: Mapping[str, Any],
    candidates: Mapping[str, Mapping[str, Any]],
    metrics: str | Mapping[str, Mapping[str, Any]] = "click",
    date: dt.date | str | None = None,
    trained_until: dt.date | str | None = None,
    **settings: Any,
) -> Evaluation:
    """Estimate what each candidate would have scored on the log, and give each a verdict.

    Policies, `metrics` and `settings` are written as in offab.yaml. The keys of its `log` section,
    such as `columns`, go directly among the settings. A table may replace any path
    (`table` is another name for `path`), a fitted model for a model's `path` (or `model`), and a
    function as a `callable`. One name for `metrics` is the goal. `date` ends the window, if
    `window_days` sets one; the default is the log's last day. `trained_until` is for each candidate
    that has none of its own. Nothing is queued or stored. Invalid input raises `offab.InputError`.
    """
    if isinstance(settings.get("pool"), Table | Path):
        settings["pool"] = {"path": settings["pool"]}
    log_keys = LogSettings.model_fields
    raw_settings = {
        "log": {"path": log}
        | {key: settings.pop(key) for key in list(settings) if key in log_keys},
        "metrics": {metrics: {"role": "goal"}} if isinstance(metrics, str) else metrics,
        "production": production,
        **settings,
    }
    with create_temporary_directory() as directory:
        sys.path.append(directory)  # functions are written there as modules
        try:
            result_json = _run_evaluation(
                _write_objects(raw_settings, Path(directory)),
                _write_objects({"candidates": candidates}, Path(directory))
                | {"trained_until": trained_until},
                date,
            )
        except InputError as error:
            raise InputError(str(error).replace(f"{directory}/", "")) from None
        finally:
            sys.path.remove(directory)
    return Evaluation(RunResult.model_validate_json(result_json.replace(f"{directory}/", "")))


def _run_evaluation(raw_settings: Any, raw_batch: Any, raw_date: dt.date | str | None) -> str:
    """Validate the settings, run the pipeline in a temporary store, and return its JSON."""
    project = Project(Path.cwd(), validate_settings(ProjectSettings, raw_settings, "evaluate()"))
    batch = parse_batch(project, raw_batch, "evaluate()")
    day = (
        validate_settings(dt.date, raw_date, "date") if raw_date else find_last_logged_day(project)
    )
    with prepare_scratch_run(project, "candidates", day, batch) as run:
        return estimate_run(run).model_dump_json()


def _write_objects(value: Any, directory: Path, name: str = "", is_model: bool = False) -> Any:
    """Return `value` with each table, model and function replaced by a reference to a new file.

    Args:
        name: The keys that lead to `value`, joined by hyphens. It becomes the file's name.
        is_model: Whether `value` is part of a `kind: model` policy.
    """
    if isinstance(value, Mapping):
        kind = value.get("kind")
        is_policy, is_model = isinstance(kind, str), is_model or kind == "model"
        keys = {key: "path" if is_policy and key in _PATH_KEYS else key for key in value}
        return {
            keys[key]: _write_objects(item, directory, f"{name}-{key}", is_model)
            for key, item in value.items()
        }
    if isinstance(value, np.ndarray | pd.Index) and _is_embedding_array(name, value):
        file = _make_unique_path(directory, name.removeprefix("-"), ".npy")
        np.save(file, np.asarray(value, str if value.dtype.kind == "O" else None))
        return str(file)
    if isinstance(value, np.ndarray | np.generic | pd.Index):
        return _write_objects(value.tolist(), directory, name, is_model)
    if isinstance(value, list | tuple):
        return [
            _write_objects(item, directory, f"{name}-{index}", is_model)
            for index, item in enumerate(value)
        ]
    name = re.sub(f"^-|-({'|'.join(_PATH_KEYS)})$", "", name)
    if is_model and (hasattr(value, "predict") or hasattr(value, "predict_proba")):
        file = _make_unique_path(directory, name, ".pickle")
        file.write_bytes(cloudpickle.dumps(value))
        return str(file)
    if isinstance(value, Table):
        file = _make_unique_path(directory, name, ".parquet")
        try:
            table = pa.Table.from_pandas(value) if isinstance(value, pd.DataFrame) else value
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise InputError(f"{name}: {error}. Give each column one name and one type.") from None
        pq.write_table(
            table, file, compression="none", use_dictionary=False, write_statistics=False
        )
        return str(file)
    if callable(value) or hasattr(value, "get_params"):
        module = f"function_{uuid4().hex}"
        call = value if callable(value) else partial(copy.deepcopy, value)
        (directory / f"{module}.py.pickle").write_bytes(cloudpickle.dumps(call))
        (directory / f"{module}.py").write_text(_UNPICKLER_SOURCE)
        importlib.invalidate_caches()
        return f"{module}:call"
    return str(value) if isinstance(value, Path) else value


def _is_embedding_array(name: str, array: np.ndarray | pd.Index) -> bool:
    """Return whether `array` is a matrix of embeddings, or their ids."""
    setting = name.rpartition("-")[2]
    is_embedding = setting in (("users", "items") if array.ndim == 2 else ("user_ids", "item_ids"))
    return is_embedding and "-parameters-" not in name


def _make_unique_path(directory: Path, name: str, suffix: str) -> Path:
    file = directory / f"{to_safe_name(name)}{suffix}"
    return file.with_stem(f"{file.stem}-{uuid4().hex[:6]}") if file.exists() else file
