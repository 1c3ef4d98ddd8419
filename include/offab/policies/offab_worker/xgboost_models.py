"""XGBoost: its boosters, and the feature types of any of its models."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from . import ModelError
from .adapter import ModelAdapter, ModelOptions, get_thread_count, import_library
from .features import NUMBER, FeatureType
from .predictions import ClassScores

_INSPECTED_ITERATIONS = 20  # the trees that show how the training data was encoded


def adapt_booster(booster: Any, options: ModelOptions) -> ModelAdapter:
    """Predict as XGBoost's scikit-learn interface does: up to the best iteration."""
    features = options.resolve_features(booster.feature_names)
    booster.set_param("nthread", get_thread_count())
    learner = json.loads(booster.save_config())["learner"]
    objective = learner["objective"]["name"]
    is_softmax = objective == "multi:softmax"  # its own prediction is a label
    iteration_count = options.iterations or int(booster.attr("best_iteration") or -1) + 1
    missing = resolve_missing_value(booster, options, np.nan)

    def predict(frame: pd.DataFrame) -> Any:
        if learner["gradient_booster"]["name"] == "gblinear":  # it has no in-place prediction
            matrix = import_library("xgboost").DMatrix(frame, missing=missing)
            values = booster.predict(matrix, output_margin=is_softmax, validate_features=False)
        else:
            values = booster.inplace_predict(
                frame,
                iteration_range=(0, iteration_count),
                predict_type="margin" if is_softmax else "value",
                missing=missing,
                validate_features=False,
            )
        if is_softmax:
            values = np.exp(values - values.max(axis=1, keepdims=True))
            values /= values.sum(axis=1, keepdims=True)
        if objective.startswith("multi:"):
            return ClassScores(values, range(values.shape[1]))
        is_binary = objective == "binary:logistic" and values.ndim == 1
        return ClassScores(values, [0, 1]) if is_binary else values

    types = dict(zip(features, list_types(booster, features), strict=False))
    return add_encoding_checks(ModelAdapter(features, predict, lambda _: types), booster, options)


def resolve_missing_value(booster: Any, options: ModelOptions, default: float) -> float:
    """Return the value that XGBoost must take as missing: `options.missing`, or else `default`.

    If the trees show that training had no missing values, `options.missing` replaced the nulls
    before XGBoost got them, and so is an ordinary number to it.
    """
    if not isinstance(options.missing, float):
        return default
    trees = [] if np.isnan(options.missing) else _read_trees(booster, booster.num_boosted_rounds())
    return default if trees and not _has_learned_missing_values(trees) else options.missing


def list_types(booster: Any, names: Sequence[str | None]) -> list[FeatureType]:
    """Return the type of each input. A category whose values aren't recorded is a numeric code."""
    categories = _read_categories(booster)
    return [
        FeatureType.from_categories(categories[index]) if index in categories else NUMBER
        for index in range(len(names))
    ]


def _read_categories(booster: Any) -> dict[int, np.ndarray]:
    """Return the categories by input index. XGBoost records them since version 3.1."""
    if "c" not in (booster.feature_types or ()) or not hasattr(booster, "get_categories"):
        return {}
    if booster.get_categories().empty():
        return {}
    import_library("pyarrow")
    pairs = booster.get_categories(export_to_arrow=True).to_arrow()
    return {
        index: array.to_numpy(zero_copy_only=False)
        for index, (_, array) in enumerate(pairs)
        if array is not None and len(array)
    }


def add_encoding_checks(adapter: ModelAdapter, booster: Any, options: ModelOptions) -> ModelAdapter:
    """Refuse a pool that contradicts the trees on what the file omits: codes and missing values."""
    features = adapter.features
    categorical = {i for i, kind in enumerate(booster.feature_types or ()) if kind == "c"}
    coded = [
        index
        for index in sorted(categorical - set(_read_categories(booster)))
        if features[index] not in options.categories
    ]
    # A sparse matrix has no names, and XGBoost takes its zeros as missing.
    may_be_sparse = booster.feature_names is None and options.missing is None
    trees = _read_trees(booster, _INSPECTED_ITERATIONS) if coded or may_be_sparse else []
    may_be_sparse = may_be_sparse and _has_learned_missing_values(trees)
    unmatched_codes = {
        features[index]: codes for index in coded if (codes := _list_split_codes(trees, index))
    }
    if not (unmatched_codes or may_be_sparse):
        return adapter
    has_zeros = has_nulls = False

    def predict(frame: pd.DataFrame) -> Any:
        nonlocal has_zeros, has_nulls
        if may_be_sparse and not has_nulls:
            has_nulls = bool(frame.isna().any(axis=None))
            has_zeros = has_zeros or bool((frame == 0).any(axis=None))
        for name, codes in list(unmatched_codes.items()):
            if frame[name].isin(codes).any():
                del unmatched_codes[name]
        return adapter.predict(frame)

    def validate_pool() -> None:
        for name in unmatched_codes:
            raise ModelError(
                f"the model takes '{name}' as codes from 0, but doesn't record their categories, "
                "and the pool has none of the codes that it splits on. List the categories in the "
                f"order of training, as in `categories: {{{name}: [10, 20]}}`."
            )
        if has_zeros and not has_nulls:
            raise ModelError(
                "the model was trained with missing values, and the pool has zeros but no nulls. "
                "Set `missing: 0` if it was trained on a sparse matrix, and else `missing: nan`."
            )

    return replace(adapter, predict=predict, validate_pool=validate_pool)


def _read_trees(booster: Any, iteration_count: int) -> list[dict[str, Any]]:
    if json.loads(booster.save_config())["learner"]["gradient_booster"]["name"] == "gblinear":
        return []
    first_rounds = booster[: min(iteration_count, booster.num_boosted_rounds())]
    ensemble = json.loads(first_rounds.save_raw("json"))["learner"]["gradient_booster"]
    return ensemble.get("gbtree", ensemble)["model"]["trees"]


def _has_learned_missing_values(trees: list[dict[str, Any]]) -> bool:
    """Without missing values in training, every numeric split has the same default direction."""
    directions = {
        is_left
        for tree in trees
        for is_left, child, is_categorical in zip(
            tree["default_left"], tree["left_children"], tree["split_type"], strict=True
        )
        if child >= 0 and not is_categorical
    }
    return len(directions) > 1


def _list_split_codes(trees: list[dict[str, Any]], feature_index: int) -> set[int]:
    return {
        code
        for tree in trees
        for node, start, size in zip(
            tree["categories_nodes"],
            tree["categories_segments"],
            tree["categories_sizes"],
            strict=True,
        )
        if tree["split_indices"][node] == feature_index
        for code in tree["categories"][start : start + size]
    }
