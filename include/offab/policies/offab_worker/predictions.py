"""Selects the score among a model's outputs, or asks for the setting `output`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from . import ModelError

# The pairs of labels, negative then positive, that leave no doubt about the positive class.
_BINARY_LABELS = (("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"))
_MAX_NAMES_IN_MESSAGE = 10


class ClassScores(NamedTuple):
    """A classifier's scores, of shape (row_count, class_count).

    The shape (row_count,) holds the second of two classes alone.
    """

    values: np.ndarray
    labels: Sequence[Any] | None  # None if they are text that the file doesn't reveal
    is_probability: bool = True


def select_scores(prediction: Any, output: str | None, row_count: int) -> np.ndarray:
    """Return the column `output` of `prediction` as float64, or else its only possible score."""
    columns, default = _name_columns(prediction, row_count)
    name = default if output is None else output
    names_by_folded_name = {key.casefold(): key for key in columns}
    if name is not None and name.casefold() in names_by_folded_name:
        name = name if name in columns else names_by_folded_name[name.casefold()]
        return np.asarray(columns[name], np.float64)
    names = ", ".join(f"'{key}'" for key in list(columns)[:_MAX_NAMES_IN_MESSAGE])
    if output is not None:
        raise ModelError(f"it has no output '{output}'. Set `output` to one of {names}.")
    raise ModelError(
        f"it has the outputs {names}. Set `output` to the one to rank by, or combine them in a "
        "`python` policy."
    )


def label_probabilities(values: Any) -> Any:
    """Return an unlabelled pair of complementary probabilities as the classes 0 and 1."""
    is_pair = isinstance(values, np.ndarray) and values.shape[1:] == (2,)
    if is_pair and (values >= 0).all() and np.allclose(values.sum(axis=1), 1, atol=1e-4):
        return ClassScores(values, [0, 1])
    return values


def _name_columns(prediction: Any, row_count: int) -> tuple[dict[str, Any], str | None]:
    """Return each column by name, and the name of the score if that is unambiguous."""
    if isinstance(prediction, ClassScores):
        return _name_classes(prediction, row_count)
    if isinstance(prediction, (Mapping, pd.DataFrame)):
        columns: dict[str, Any] = {}
        default = None
        for key, part in prediction.items():
            part_columns, part_default = _name_columns(part, row_count)
            if part_default is not None:
                columns[default := str(key)] = part_columns[part_default]
            if len(part_columns) > 1:
                prefix = f"{key}." if len(prediction.keys()) > 1 else ""
                columns |= {prefix + name: column for name, column in part_columns.items()}
        return columns, default if len(prediction.keys()) == 1 else None
    matrix = _to_matrix(prediction, row_count)
    columns = {str(index): column for index, column in enumerate(matrix.T)}
    return columns, "0" if len(columns) == 1 else None


def _name_classes(scores: ClassScores, row_count: int) -> tuple[dict[str, Any], str | None]:
    columns = list(_to_matrix(scores.values, row_count).T)
    if scores.labels is None:
        return {str(index): column for index, column in enumerate(columns)}, None
    names = [
        str(int(label) if isinstance(label, (float, np.floating)) and label % 1 == 0 else label)
        for label in scores.labels
    ]
    if len(columns) == 1 and len(names) == 2:
        columns.insert(0, float(scores.is_probability) - columns[0])
    folded_names = [name.casefold() for name in names]
    positives = [pair[1] for pair in _BINARY_LABELS if sorted(pair) == sorted(folded_names)]
    default = names[folded_names.index(positives[0])] if positives else None
    return dict(zip(names, columns, strict=True)), default


def _to_matrix(values: Any, row_count: int) -> np.ndarray:
    array = np.asarray(values)
    if array.shape[:1] != (row_count,):
        raise ModelError(
            f"it predicts an array of shape {array.shape} for {row_count:,} items. A ranker gives "
            "one row of scores for each item."
        )
    return array.reshape(row_count, -1)
