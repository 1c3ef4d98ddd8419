"""Converts a pool's columns to the types, categories and missing values of a model's training."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from . import ModelError

# None if the model doesn't record it, in which case the column keeps its stored type.
FeatureKind: TypeAlias = "Literal['number', 'text'] | None"


class Vocabulary:
    """The categories of one feature, in the order of their codes."""

    def __init__(self, categories: Iterable[Any]) -> None:
        self.categories = pd.Index(categories)
        self._values = self.categories.tolist()

    def __repr__(self) -> str:
        return f"Vocabulary({self._values!r})"

    @cached_property
    def kind(self) -> FeatureKind:
        if any(isinstance(value, str) for value in self._values):
            return "text"
        return "number" if all(isinstance(v, numbers.Real) for v in self._values) else None

    @cached_property
    def dtype(self) -> pd.CategoricalDtype:
        return pd.CategoricalDtype(self.categories)

    @cached_property
    def _codes(self) -> dict[Any, int]:
        """A text category is also found by its number, for a pool that stores "007" as 7."""
        codes = {value: code for code, value in enumerate(self._values)}
        for value, code in list(codes.items()):
            if isinstance(value, str):
                codes.setdefault(value.strip(), code)  # ids are read without outer whitespace
                if (number := parse_number(value)) is not None:
                    codes[number] = codes.get(_format_value(number), code)
        return codes

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Return the code of each value, or -1 for a null or an unseen category."""
        indices, distinct = pd.factorize(values)
        keys = pd.Index(distinct).tolist()
        if self.kind == "number":
            keys = [parse_number(key) if isinstance(key, str) else key for key in keys]
        return np.array([*(self._codes.get(key, -1) for key in keys), -1])[indices]


@dataclass(frozen=True)
class FeatureType:
    """The form in which a model takes one feature.

    Attributes:
        encoding: `category` for a pandas Categorical, `code` for the float codes of `vocabulary`,
            `object` for Python objects with `null` for a null, and `plain` for a NumPy column.
        dtype: The exact type of a typed input, as ONNX and MLflow have.
    """

    kind: FeatureKind = None
    encoding: Literal["plain", "object", "category", "code"] = "plain"
    vocabulary: Vocabulary | None = None
    dtype: np.dtype | None = None
    null: Any = np.nan

    @classmethod
    def from_categories(
        cls, categories: Iterable[Any], encoding: Literal["category", "code"] = "category"
    ) -> FeatureType:
        vocabulary = Vocabulary(categories)
        return cls(vocabulary.kind, encoding, vocabulary)

    def convert(self, name: str, values: np.ndarray, missing: Any) -> Any:
        """Return the column for the model. `missing` replaces nulls, unless it is None."""
        if missing is not None and (is_null := pd.isna(values)).any():
            values = self._fill_nulls(name, values, is_null, missing)
        if self.encoding == "category" and self.vocabulary is None:
            return pd.Categorical(self._to_text(values) if self.kind == "text" else values)
        if self.vocabulary and self.encoding in ("category", "code"):
            codes = self.vocabulary.encode(values)
            if self.encoding == "code":
                return np.where(codes < 0, np.nan, codes)
            return pd.Categorical.from_codes(codes, dtype=self.vocabulary.dtype)
        if self.kind == "text":
            values = self._to_text(values)
        if self.dtype is not None:
            return _cast_exactly(name, values, self.dtype)
        if self.encoding == "object":
            values = np.where(pd.isna(values), self.null, values.astype(object))
            return pd.Series(values, dtype=object)
        if self.kind == "number" and values.dtype == object:
            return np.where(pd.isna(values), np.nan, values).astype(np.float64)
        return values

    def _fill_nulls(
        self, name: str, values: np.ndarray, is_null: np.ndarray, missing: Any
    ) -> np.ndarray:
        if self.kind == "text" or (self.kind is None and values.dtype == object):
            if not isinstance(missing, str):  # the default for numeric features
                return values
            return np.where(is_null, missing, self._to_text(values))
        if (number := parse_number(str(missing))) is None:
            raise ModelError(f"`missing` gives '{missing}' for '{name}', which takes numbers.")
        return np.where(is_null, number, values)

    def _to_text(self, values: np.ndarray) -> np.ndarray:
        if values.dtype == object and pd.api.types.infer_dtype(values) in ("string", "empty"):
            return values
        indices, distinct = pd.factorize(values)
        texts = np.array([*map(_format_value, pd.Index(distinct).tolist()), None], object)
        if self.vocabulary:
            is_known = (codes := self.vocabulary.encode(distinct)) >= 0
            texts[:-1][is_known] = self.vocabulary.categories[codes[is_known]]
        return texts[indices]


NUMBER, TEXT = FeatureType("number"), FeatureType("text")


def parse_number(text: str) -> int | float | None:
    """Return the number or Boolean that `text` denotes, or None."""
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    return {"true": 1, "false": 0}.get(text.lower())


def _format_value(value: Any) -> str:
    """An integer column with a null is stored as floats, so 7.0 is formatted as 7."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _cast_exactly(name: str, values: np.ndarray, dtype: np.dtype) -> Any:
    """Raise ModelError for a value that `dtype` can't represent."""
    if dtype.kind == "f":
        return values.astype(dtype)
    if pd.isna(values).any():
        raise ModelError(
            f"the feature '{name}' has a null, which the model's input of type "
            f"{'string' if dtype.kind == 'O' else dtype} can't hold. Give the value that replaced "
            f"a null in training, as in `missing: {{{name}: -1}}`."
        )
    if dtype.kind == "O":
        return pd.Series(values, dtype=object)
    with np.errstate(invalid="ignore"):
        result = values.astype(dtype)
    if (is_changed := result != values).any():
        raise ModelError(
            f"the feature '{name}' holds {values[is_changed][0]}, which the model's input of type "
            f"{dtype} can't hold. Give the pool the values that the model was trained on."
        )
    return result
