"""The worker's RPC loop: handles offab's calls in sequence until its process group is killed."""

from __future__ import annotations

import faulthandler
import inspect
import os
import pickle
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from . import ModelError, mlflow_models, models, outputs
from .adapter import ModelOptions
from .arrays import PICKLE_PROTOCOL, PackedArray, pack_array, unpack_array
from .features import FeatureKind


class Server:
    """The worker's state. Its public methods are the remote calls."""

    def __init__(self) -> None:
        self.timeout = 60.0
        self.import_path = list(sys.path)
        self.rankers: dict[str, models.Ranker] = {}
        self.pool: dict[str, Any] | None = None

    def start(self, import_path: list[str], timeout: float) -> None:
        sys.path[:] = [str(Path.cwd()), *(import_path or sys.path[1:])]
        self.import_path = list(sys.path)
        self.set_timeout(timeout)

    def set_timeout(self, timeout: float) -> None:
        self.timeout = timeout

    def resolve_registry_uri(self, uri: str) -> str:
        return mlflow_models.resolve_registry_uri(uri)

    def load_model(self, path: str, options: dict[str, Any]) -> list[str]:
        """Load the ranker at `path`, and return its feature names in input order."""
        self.rankers[path] = models.Ranker(path, ModelOptions(**options))
        return self.rankers[path].features

    def list_project_modules(self) -> list[str]:
        """Return the names of the modules that were imported from the working directory."""
        root = Path.cwd()
        return [
            name
            for name, module in list(sys.modules.items())
            if (file := getattr(module, "__dict__", {}).get("__file__"))
            and str(file).startswith(str(root))  # paths are slow, and there are many modules
            and root.joinpath(*name.split(".")) in (Path(file).parent, Path(file).with_suffix(""))
        ]

    def resolve_types(self, path: str, sample: dict[str, Any]) -> dict[str, FeatureKind]:
        return self.rankers[path].resolve_types(_unpack_columns(sample))

    def describe_dependencies(self, path: str) -> str | None:
        """As `Ranker.describe_dependencies`; None if a module of the project has been imported."""
        return None if self.list_project_modules() else self.rankers[path].describe_dependencies()

    def unload_models(self) -> None:
        self.rankers.clear()
        sys.path[:] = self.import_path  # MLflow adds a model's `code` directory

    def predict(self, path: str, table: dict[str, Any]) -> PackedArray:
        return pack_array(self.rankers[path].compute_scores(_unpack_columns(table)))

    def validate_pool(self, path: str) -> None:
        self.rankers[path].validate_pool()

    def load_function(
        self,
        name: str,
        parameters: dict[str, Any],
        position_count: int,
        seed: int,
        varied_settings: Sequence[str] = (),
    ) -> None:
        """`varied_settings` are the policy's settings that a grid varies by their bare names."""
        function = pkgutil.resolve_name(name)
        for setting in varied_settings:
            if setting in parameters or setting in _list_keyword_parameters(function):
                raise ModelError(
                    f"the grid's key '{setting}' is both a setting of the policy and a parameter "
                    f"of the function. Write parameters.{setting} or policy.{setting}."
                )
        self.function = partial(function, **parameters)
        self.position_count, self.rng = position_count, np.random.default_rng(seed)

    def set_pool(self, table: dict[str, Any]) -> None:
        self.pool = table

    def compute_scores(self, contexts: dict[str, Any]) -> dict[str, PackedArray]:
        pool_row_count = self.pool["rows"] if self.pool else None
        keys = list(contexts["columns"])
        return outputs.parse_scores(
            self._call_function(contexts), keys, contexts["rows"], pool_row_count
        )

    def sample_lists(self, contexts: dict[str, Any]) -> dict[str, PackedArray]:
        return outputs.parse_lists(self._call_function(contexts), contexts["rows"])

    def _call_function(self, contexts: dict[str, Any]) -> Any:
        pool = {"pool": _unpack_frame(self.pool)} if self.pool else {}
        output = self.function(_unpack_frame(contexts), self.position_count, self.rng, **pool)
        return list(output) if hasattr(output, "__next__") else output


def _list_keyword_parameters(function: Any) -> list[str]:
    """Return the parameters after `contexts`, `positions` and `rng`, except `pool`."""
    return [name for name in list(inspect.signature(function).parameters)[3:] if name != "pool"]


def _unpack_columns(table: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: unpack_array(column) for name, column in table["columns"].items()}


def _unpack_frame(table: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame(_unpack_columns(table), index=range(table["rows"]))


def serve() -> None:
    connection_descriptor, traceback_descriptor = map(int, sys.argv[2:])
    del sys.argv[1:]
    connection, server = Connection(connection_descriptor), Server()
    # offab detects a crash by the connection closing, so no child process may inherit it.
    os.set_inheritable(connection_descriptor, False)
    os.register_at_fork(after_in_child=connection.close)
    while True:
        try:
            method, arguments = pickle.loads(connection.recv_bytes())
        except EOFError:
            return
        # faulthandler's timer doesn't need the GIL, so it also interrupts a hang in native code.
        faulthandler.dump_traceback_later(server.timeout, exit=True, file=traceback_descriptor)
        reply = _dispatch_call(server, method, arguments)
        faulthandler.cancel_dump_traceback_later()
        connection.send_bytes(pickle.dumps(reply, PICKLE_PROTOCOL))


def _dispatch_call(
    server: Server, method: str, arguments: dict[str, Any]
) -> tuple[str | None, Any]:
    """Return (error message, None) or (None, result)."""
    try:
        return None, getattr(server, method)(**arguments)
    except ModelError as model_error:
        return str(model_error), None
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = f"{Path(frame.filename).name}, line {frame.lineno}"
        cause = " ".join(str(error).split())[:500]
        # The exception's text may quote the call's rows, so it then goes on an example line.
        has_rows = "table" in arguments or "contexts" in arguments
        exception = type(error).__name__ if has_rows else f"{type(error).__name__}: {cause}"
        message = f"it raised {exception} ({location})."
        if isinstance(error, ModuleNotFoundError):
            message += " Install it, or set `interpreter` to the Python of an environment with it."
        if has_rows:
            message += f"\n    {type(error).__name__}: {cause}"
        return message, None
