"""Models that MLflow saved, in a directory or in its registry."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from . import ModelError
from .adapter import ModelAdapter, ModelOptions, import_library
from .estimators import adapt_estimator
from .features import FeatureType
from .onnx_models import load_onnx
from .predictions import label_probabilities


def download_model(uri: str) -> str:
    """Return the local directory of the model at an MLflow URI."""
    return import_library("mlflow").artifacts.download_artifacts(uri)


def load_mlflow(directory: str, options: ModelOptions) -> ModelAdapter:
    """Load the underlying model if possible, since pyfunc predicts the labels of a classifier."""
    import_library("mlflow")  # so that the error for a missing library names the extra
    metadata = import_library("mlflow.models").Model.load(directory)
    schema = metadata.get_input_schema()
    names = schema.input_names() if schema and schema.has_input_names() else None
    if "onnx" in metadata.flavors:
        features = options.features or (names if names and not schema.is_tensor_spec() else None)
        file = Path(directory, metadata.flavors["onnx"]["data"])
        return load_onnx(str(file), replace(options, features=features))
    model = import_library("mlflow.pyfunc").load_model(directory)
    types = {}
    for name, dtype in zip(names, schema.numpy_types(), strict=True) if names else ():
        if dtype.kind in "UO":
            types[name] = FeatureType("text")
        elif dtype.kind in "fiub":
            types[name] = FeatureType("number", dtype=dtype)  # pyfunc rejects any other type
    if {"sklearn", "lightgbm", "xgboost", "catboost"} & set(metadata.flavors):
        options = replace(options, features=options.features or names)
        adapter = adapt_estimator(model.get_raw_model(), options)
        kinds = {name: FeatureType(feature_type.kind) for name, feature_type in types.items()}
        return replace(adapter, infer_types=lambda sample: kinds | adapter.infer_types(sample))
    return ModelAdapter(
        options.resolve_features(names),
        lambda frame: label_probabilities(model.predict(frame)),
        lambda _: types,
    )


def resolve_registry_uri(uri: str) -> str:
    """Return models:/NAME/VERSION for a URI that names an alias, a stage or `latest`."""
    client = import_library("mlflow").MlflowClient()
    reference = uri.removeprefix("models:/").strip("/")
    name, separator, label = reference.rpartition("/" if "/" in reference else "@")
    if separator == "@":
        version = client.get_model_version_by_alias(name, label).version
    else:
        stages = None if label.lower() == "latest" else [label]
        versions = [int(entry.version) for entry in client.get_latest_versions(name, stages)]
        if not versions:
            raise ModelError(f"MLflow's registry has no version of '{name}' at '{label}'.")
        version = max(versions)
    return f"models:/{name}/{version}"
