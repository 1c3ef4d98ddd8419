"""Loads a trained ranker from any supported format, behind one scoring interface.

The contract: a model gets each feature with the type, categories and missing value that it was
trained on, and gives the score that its own library would. What its file doesn't record is a
setting in ModelOptions.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from . import ModelError
from .adapter import Columns, FeatureTypes, ModelAdapter, ModelOptions, import_library
from .estimators import adapt_estimator
from .features import FeatureKind, FeatureType
from .mlflow_models import download_model, load_mlflow
from .onnx_models import load_onnx
from .predictions import select_scores
from .provenance import compute_files_digest, describe_environment


class Ranker:
    """A loaded model. Call `resolve_types` once, then `compute_scores`, then `validate_pool`."""

    def __init__(self, path: str, options: ModelOptions) -> None:
        self._path = Path(path if Path(path).exists() else download_model(path))
        self._files_digest = compute_files_digest(self._path)
        self._adapter, self._options = _load_model(str(self._path), options), options
        self.features = self._adapter.features
        self._types: FeatureTypes = {}
        for setting in ("types", "categories", "missing"):
            values = getattr(options, setting)
            for name in values if isinstance(values, dict) else ():
                if name not in self.features:
                    raise ModelError(
                        f"`{setting}` names '{name}', which isn't a feature of the model. Its "
                        f"features are {', '.join(self.features[:20])}."
                    )

    def resolve_types(self, sample: Columns) -> dict[str, FeatureKind]:
        """Fix each feature's type, and return the kind of column that the model takes for it."""
        recorded = self._adapter.infer_types(sample)
        self._types = {
            name: self._apply_settings(name, recorded.get(name, FeatureType()))
            for name in self.features
        }
        return {name: feature_type.kind for name, feature_type in self._types.items()}

    def compute_scores(self, columns: Columns) -> np.ndarray:
        """Return one float64 score for each row."""
        frame = pd.DataFrame(
            {
                name: feature_type.convert(name, columns[name], self._get_missing_value(name))
                for name, feature_type in self._types.items()
            }
        )
        return select_scores(self._adapter.predict(frame), self._options.output, len(frame))

    def validate_pool(self) -> None:
        """Raise ModelError if the rows that were scored show that a setting is needed."""
        if self._adapter.validate_pool:
            self._adapter.validate_pool()

    def describe_dependencies(self) -> str | None:
        """Return all that a row's score depends on besides its features, or None if unknown.

        It is None too if the model must see every row. Call it after `resolve_types`.
        """
        types = self._types.values()
        if (
            self._adapter.validate_pool
            or any(type_.encoding == "category" and not type_.vocabulary for type_ in types)
            or not self._adapter.has_only_library_code()
            or compute_files_digest(self._path) != self._files_digest  # changed while loading
        ):
            return None
        options = replace(self._options, pool_columns=())
        return repr((self._files_digest, options, self._types, describe_environment()))

    def _apply_settings(self, name: str, recorded: FeatureType) -> FeatureType:
        declared_type = self._options.types.get(name)
        if name in self._options.categories:
            if recorded.vocabulary or recorded.kind == "text":
                raise ModelError(f"the model encodes '{name}' itself. Remove it from `categories`.")
            return FeatureType.from_categories(self._options.categories[name], "code")
        if declared_type is None or declared_type in (recorded.kind, recorded.encoding):
            return recorded
        if recorded.kind is not None:
            raise ModelError(
                f"the model takes '{name}' as {recorded.kind}, and `types` says {declared_type}. "
                "Remove it from `types`; if the model takes its codes, list it under `categories`."
            )
        if declared_type == "category":
            return replace(recorded, encoding="category")
        return FeatureType("text" if declared_type == "text" else "number")

    def _get_missing_value(self, name: str) -> Any:
        """A single number applies to the numeric features alone."""
        missing, feature_type = self._options.missing, self._types[name]
        if isinstance(missing, dict):
            return missing.get(name)
        is_numeric = feature_type.kind != "text" and feature_type.encoding == "plain"
        return missing if isinstance(missing, float) and is_numeric else None


def _load_model(path: str, options: ModelOptions) -> ModelAdapter:
    file = Path(path)
    if file.is_dir():
        return load_mlflow(path, options)
    if file.suffix.lower() == ".onnx":
        return load_onnx(path, options)
    if file.suffix.lower() in (".json", ".ubj"):
        return adapt_estimator(import_library("xgboost").Booster(model_file=path), options)
    with file.open("rb") as stream:
        if stream.readline(8).strip() == b"tree":
            return adapt_estimator(import_library("lightgbm").Booster(model_file=path), options)
    try:
        model = import_library("joblib").load(path)
    except (KeyError, IndexError, EOFError, ValueError) as error:
        raise ModelError(
            f"it doesn't load ({type(error).__name__}: {error}). Save the model with joblib, in "
            "LightGBM's text format, as XGBoost's .json or .ubj, as .onnx, or with MLflow."
        ) from None
    return adapt_estimator(model, options)
