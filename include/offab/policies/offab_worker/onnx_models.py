"""ONNX models, with one input for each feature or one input matrix of all features."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from . import ModelError
from .adapter import ModelAdapter, ModelOptions, get_thread_count, import_library
from .features import FeatureType
from .onnx_graph import find_class_labels
from .predictions import ClassScores, label_probabilities

_NUMPY_TYPES = {"float": "float32", "double": "float64", "string": "object"}


def load_onnx(path: str, options: ModelOptions) -> ModelAdapter:
    runtime = import_library("onnxruntime")
    session_options = runtime.SessionOptions()
    session_options.intra_op_num_threads = get_thread_count()
    session_options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = runtime.InferenceSession(path, session_options, providers=["CPUExecutionProvider"])
    inputs, outputs = session.get_inputs(), session.get_outputs()
    # A classifier also outputs its predicted labels.
    label_outputs = [
        spec for spec in outputs if "label" in spec.name.lower() and _is_label_type(spec.type)
    ]
    output_names = [spec.name for spec in outputs if spec not in label_outputs]
    if not output_names:
        raise ModelError("it outputs labels alone, which can't rank items. Export its scores too.")
    labels = find_class_labels(Path(path).read_bytes()) if label_outputs else None
    has_text_labels = any("string" in spec.type for spec in label_outputs)

    is_matrix = len(inputs) == 1 and (
        inputs[0].shape[1:] not in ([], [1]) or options.features is not None
    )
    features = options.resolve_features(None if is_matrix else [spec.name for spec in inputs])
    specs = inputs * len(features) if is_matrix else inputs
    types = {name: _get_feature_type(spec) for name, spec in zip(features, specs, strict=True)}
    batch_size = next((spec.shape[0] for spec in inputs if _has_fixed_batch_size(spec)), None)

    def label_output(values: Any) -> Any:
        if isinstance(values, list):  # ZipMap gives {label: probability} for each row
            keys = list(values[0])
            columns = [[row[key] for row in values] for key in keys]
            return ClassScores(np.array(columns).T, keys)
        if labels and values.shape[1:] == (len(labels),):
            is_index = has_text_labels and not isinstance(labels[0], str)  # of an inner estimator
            return ClassScores(values, None if is_index else labels)
        return ClassScores(values, None) if has_text_labels else label_probabilities(values)

    def predict(frame: pd.DataFrame) -> Any:
        feed = {
            spec.name: _to_tensor(frame if is_matrix else frame[spec.name], spec) for spec in inputs
        }
        results = _run_in_batches(session, output_names, feed, batch_size or len(frame))
        return dict(zip(output_names, map(label_output, results), strict=True))

    return ModelAdapter(features, predict, lambda _: types, has_only_library_code=lambda: True)


def _is_label_type(onnx_type: str) -> bool:
    return onnx_type.startswith(("tensor(int", "tensor(string", "tensor(bool"))


def _has_fixed_batch_size(spec: Any) -> bool:
    return bool(spec.shape) and isinstance(spec.shape[0], int) and spec.shape[0] > 0


def _get_dtype(spec: Any) -> np.dtype:
    name = spec.type.removeprefix("tensor(").removesuffix(")")
    return np.dtype(_NUMPY_TYPES.get(name, name))


def _get_feature_type(spec: Any) -> FeatureType:
    dtype = _get_dtype(spec)
    return FeatureType("text" if dtype.kind == "O" else "number", dtype=dtype)


def _to_tensor(values: Any, spec: Any) -> np.ndarray:
    array = values.to_numpy(_get_dtype(spec))
    return array.reshape(len(values), -1) if len(spec.shape) == 2 else array.ravel()


def _run_in_batches(
    session: Any, output_names: list[str], feed: dict[str, np.ndarray], batch_size: int
) -> list[Any]:
    """Return each output for all rows. The last batch is padded with copies of the last row."""
    row_count = len(next(iter(feed.values())))
    if batch_size == row_count:
        return session.run(output_names, feed)
    rows = np.minimum(np.arange(row_count + -row_count % batch_size), row_count - 1)
    batches = [
        session.run(output_names, {name: tensor[indices] for name, tensor in feed.items()})
        for indices in rows.reshape(-1, batch_size)
    ]
    return [
        [row for part in parts for row in part][:row_count]
        if isinstance(parts[0], list)
        else np.concatenate(list(map(np.atleast_1d, parts)))[:row_count]
        for parts in zip(*batches, strict=True)
    ]
