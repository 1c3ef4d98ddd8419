"""LightGBM: its boosters, and the feature types of any of its models."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from . import ModelError
from .adapter import Columns, ModelAdapter, ModelOptions
from .features import NUMBER, FeatureType, Vocabulary, parse_number
from .predictions import ClassScores, label_probabilities


def adapt_booster(booster: Any, options: ModelOptions) -> ModelAdapter:
    recorded_names = get_feature_names(booster, options)
    features = options.resolve_features(recorded_names)
    is_binary = _read_header(booster).get("objective", "").startswith("binary")

    def predict(frame: pd.DataFrame) -> Any:
        values = booster.predict(frame, num_iteration=options.iterations)
        return ClassScores(values, [0, 1]) if is_binary else label_probabilities(values)

    def infer_types(sample: Columns) -> dict[str, FeatureType]:
        return dict(zip(features, list_types(booster, features, sample, options), strict=False))

    return ModelAdapter(features, predict, infer_types)


def get_feature_names(booster: Any, options: ModelOptions) -> list[str] | None:
    """Return the recorded names, with the spaces that LightGBM replaced by underscores."""
    names = booster.feature_name()
    if names == [f"Column_{index}" for index in range(len(names))]:
        return None
    columns = options.features or options.pool_columns
    originals = {column.replace(" ", "_"): column for column in columns}
    return [name if name in columns else originals.get(name, name) for name in names]


def list_types(
    booster: Any, names: Sequence[str | None], sample: Columns, options: ModelOptions
) -> list[FeatureType]:
    """Return the type of each input. `names` has None for an input that isn't a pool's column."""
    types = [NUMBER] * len(names)
    if booster.pandas_categorical:
        categorical_types = list(map(FeatureType.from_categories, booster.pandas_categorical))
        vocabularies = [
            feature_type.vocabulary for feature_type in categorical_types if feature_type.vocabulary
        ]
        indices = _find_pandas_categoricals(booster, vocabularies, names, sample, options)
        for index, feature_type in zip(indices, categorical_types, strict=True):
            types[index] = feature_type
    return types


def _find_pandas_categoricals(
    booster: Any,
    vocabularies: list[Vocabulary],
    names: Sequence[str | None],
    sample: Columns,
    options: ModelOptions,
) -> list[int]:
    """Return the input index of each vocabulary.

    LightGBM records the vocabularies in input order, but not their inputs. By default these are
    the inputs that it splits as categories; but an ordered category is split as a number, and
    `categorical_feature` may list plain integers. So the inputs are found by elimination.
    """
    declared = [i for i, name in enumerate(names) if options.types.get(name or "") == "category"]
    if len(declared) == len(vocabularies):
        return declared
    infos = _read_header(booster)["feature_infos"].split()
    ranges = list(map(_parse_value_range, infos))
    by_model = [
        [index for index, bounds in enumerate(ranges) if _may_be_codes(bounds, vocabulary)]
        for vocabulary in vocabularies
    ]
    if indices := _find_unique_assignment(by_model):
        return indices
    by_pool = [
        [i for i in candidates if _fits(sample.get(names[i] or ""), vocabulary, ranges[i])]
        for vocabulary, candidates in zip(vocabularies, by_model, strict=True)
    ]
    if indices := _find_unique_assignment(by_pool):
        return indices
    parameters = type(booster)(model_str=booster.model_to_string(num_iteration=1)).params
    default = sorted(map(int, parameters.get("categorical_feature", ())))
    if len(default) == len(vocabularies) and all(map(list.__contains__, by_model, default)):
        return default
    raise ModelError(
        f"the model doesn't record which {len(vocabularies)} of its features were pandas "
        "categories in training. List them all, as in `types: {brand: category}`."
    )


def _read_header(booster: Any) -> dict[str, str]:
    header = booster.model_to_string(num_iteration=1).partition("\nTree=")[0]
    return dict(re.findall(r"^(\w+)=(.*)$", header, re.MULTILINE))


def _parse_value_range(feature_info: str) -> tuple[float, float] | None:
    """Return the least and greatest value in training, or None for an input that is unused."""
    if feature_info == "none":
        return None
    values = [float(value) for value in feature_info.strip("[]").split(":")]
    is_categorical = not feature_info.startswith("[")  # it lists -1 for a null
    return 0 if is_categorical else min(values), max(values)


def _may_be_codes(bounds: tuple[float, float] | None, vocabulary: Vocabulary) -> bool:
    return all(bound % 1 == 0 and 0 <= bound < len(vocabulary.categories) for bound in bounds or ())


def _fits(
    values: np.ndarray | None, vocabulary: Vocabulary, bounds: tuple[float, float] | None
) -> bool:
    """Return whether `values` match `vocabulary`, and no less often than they fit `bounds`."""
    if values is None:
        return False
    low, high = bounds or (-np.inf, np.inf)
    numbers = pd.Series([parse_number(str(value)) for value in values], dtype=float)
    match_count = (vocabulary.encode(values) >= 0).sum()
    return bool(pd.isna(values).all() or match_count >= max(numbers.between(low, high).sum(), 1))


def _find_unique_assignment(candidates: list[list[int]]) -> list[int] | None:
    """Return the increasing sequence with one element of each list, if there is exactly one."""
    earliest, latest = [-np.inf], [np.inf]
    for forward, backward in zip(candidates, reversed(candidates), strict=True):
        earliest.append(min((i for i in forward if i > earliest[-1]), default=np.inf))
        latest.append(max((i for i in backward if i < latest[-1]), default=-np.inf))
    return list(map(int, earliest[1:])) if earliest[1:] == latest[:0:-1] else None
