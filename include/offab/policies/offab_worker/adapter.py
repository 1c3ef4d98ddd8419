"""The interface between a ranker and the library that loads its model."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from . import ModelError
from .features import FeatureType

_EXTRAS = {"lightgbm": "lightgbm", "xgboost": "xgboost", "onnxruntime": "onnx", "mlflow": "mlflow"}
Columns: TypeAlias = "Mapping[str, np.ndarray]"
FeatureTypes: TypeAlias = "dict[str, FeatureType]"


@dataclass(frozen=True)
class ModelOptions:
    """The settings of a `model` policy, as in docs/policies.md, and the pool's column names."""

    features: list[str] | None = None
    types: dict[str, str] = field(default_factory=dict)
    categories: dict[str, list[str]] = field(default_factory=dict)
    missing: float | str | dict[str, str] | None = None
    output: str | None = None
    iterations: int | None = None
    pool_columns: Sequence[str] = ()

    def resolve_features(self, recorded_names: Sequence[Any] | None) -> list[str]:
        """Return the model's recorded feature names if it has any, and else the declared ones."""
        if recorded_names is None:
            if self.features is None:
                raise ModelError(
                    "the model doesn't record the names of its features. List them under "
                    "`features`, in the order in which it was trained."
                )
            return self.features
        names = list(map(str, recorded_names))
        if unlisted := [name for name in names if name not in (self.features or names)]:
            raise ModelError(
                f"the model takes the feature '{unlisted[0]}', which `features` doesn't list. Add "
                "it, or remove `features`, since the model knows their names."
            )
        return names


@dataclass(frozen=True)
class ModelAdapter:
    """A loaded model.

    Attributes:
        features: The names of its inputs, in order.
        predict: Returns an array, a DataFrame, ClassScores, or a mapping of these by output name.
        infer_types: Returns the feature types that the model records, given a sample of the pool.
        validate_pool: Called after the last prediction. Raises ModelError if the whole pool shows
            that a setting is needed. None if the model has no such check.
        has_only_library_code: Returns whether it is known to run none of the user's code.
    """

    features: list[str]
    predict: Callable[[pd.DataFrame], Any]
    infer_types: Callable[[Columns], FeatureTypes]
    validate_pool: Callable[[], None] | None = None
    has_only_library_code: Callable[[], bool] = lambda: False


def import_library(name: str) -> Any:
    """Return the module `name`, or raise a ModelError that says how to install it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        extra = f"offab's extra '{_EXTRAS[name]}'" if name in _EXTRAS else "it"
        raise ModelError(
            f"it needs {error.name}, which isn't installed. Install {extra}, or set `interpreter` "
            "to the Python of an environment that can load the model."
        ) from None


def get_thread_count() -> int:
    """Return this worker's share of the cores, which offab passes in OMP_NUM_THREADS."""
    return int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 1)
