"""Models with scikit-learn's interface, including pipelines and wrappers of other estimators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from . import ModelError, lightgbm_models, xgboost_models
from .adapter import Columns, FeatureTypes, ModelAdapter, ModelOptions, get_thread_count
from .features import NUMBER, TEXT, FeatureType, Vocabulary
from .predictions import ClassScores, label_probabilities
from .provenance import has_only_library_code

# The pool's column that each input of an estimator holds unchanged, or None for a derived one.
_Inputs: TypeAlias = "Sequence[str | None]"
# The attributes in which a wrapper keeps the fitted estimators that get its own input.
_DELEGATE_ATTRIBUTES = (
    "best_estimator_",
    "calibrated_classifiers_",
    "estimators_",
    "regressor_",
    "estimator_",
    "estimator",
    "base_estimator",
)


def adapt_estimator(model: Any, options: ModelOptions) -> ModelAdapter:
    """Adapt any object that can predict."""
    adapter = _adapt_by_library(model, options)
    return replace(adapter, has_only_library_code=partial(has_only_library_code, model))


def _adapt_by_library(model: Any, options: ModelOptions) -> ModelAdapter:
    library = _get_library(model)
    if library in ("lightgbm", "xgboost") and type(model).__name__ == "Booster":
        module = lightgbm_models if library == "lightgbm" else xgboost_models
        return module.adapt_booster(model, options)
    if not hasattr(model, "predict") and not hasattr(model, "predict_proba"):
        raise ModelError(
            f"it holds a {type(model).__name__}, which can't predict. Save the model alone."
        )
    if options.iterations:
        raise ModelError("`iterations` applies to a LightGBM or XGBoost booster alone. Remove it.")
    _configure_estimators(model, options)
    recorded_names = _get_feature_names(model, options)
    features = options.resolve_features(recorded_names)
    takes_arrays = recorded_names is None and hasattr(model, "n_features_in_")

    def infer_types(sample: Columns) -> FeatureTypes:
        tracer = _TypeTracer(sample, options)
        tracer.trace(model, features)
        return tracer.types

    adapter = ModelAdapter(
        features,
        lambda frame: _predict(model, frame.to_numpy() if takes_arrays else frame),
        infer_types,
    )
    if library == "xgboost":
        return xgboost_models.add_encoding_checks(adapter, model.get_booster(), options)
    return adapter


def _get_library(model: Any) -> str:
    """Return the package of the model's class, or of a base class if that is a boosting library."""
    packages = [base.__module__.partition(".")[0] for base in type(model).__mro__]
    return next((name for name in packages if name in ("lightgbm", "xgboost")), packages[0])


def _get_feature_names(model: Any, options: ModelOptions) -> Sequence[str] | None:
    library = _get_library(model)
    if library == "lightgbm":
        return lightgbm_models.get_feature_names(model.booster_, options)
    if library == "xgboost":
        return model.get_booster().feature_names
    if library == "catboost" and not all(map(str.isdigit, model.feature_names_)):
        return model.feature_names_
    names = getattr(model, "feature_names_in_", None)
    if names is None:
        return None
    for estimator in _iter_estimators(model, set()):
        # A wrapper may report the names of its LightGBM model, which has altered them.
        booster: Any = getattr(estimator, "booster_", None)
        if _get_library(booster) == "lightgbm" and booster.feature_name() == list(names):
            return lightgbm_models.get_feature_names(booster, options)
    return names


def _predict(model: Any, inputs: Any) -> Any:
    labels = getattr(model, "classes_", None)
    if hasattr(model, "predict_proba"):
        values = model.predict_proba(inputs)
        if labels is None:
            return label_probabilities(np.asarray(values))
        if isinstance(values, list):  # one array for each target
            return dict(enumerate(map(ClassScores, values, labels)))
        return ClassScores(values, labels)
    if labels is None:
        return model.predict(inputs)
    if hasattr(model, "decision_function"):
        return ClassScores(model.decision_function(inputs), labels, is_probability=False)
    raise ModelError(
        "the classifier predicts labels alone, which can't rank items. Save one that has "
        "predict_proba or decision_function, or compute a score in a `python` policy."
    )


def _configure_estimators(model: Any, options: ModelOptions) -> None:
    """Limit each estimator to the worker's threads, and tell XGBoost the missing value."""
    thread_count = get_thread_count()
    for estimator in _iter_estimators(model, set()):
        library = _get_library(estimator)
        if library == "lightgbm":
            estimator.set_params(num_threads=thread_count)  # takes precedence over its aliases
        elif library == "xgboost":
            estimator.n_jobs = thread_count
            if estimator.__sklearn_is_fitted__():
                booster = estimator.get_booster()
                booster.set_param("nthread", thread_count)
                estimator.missing = xgboost_models.resolve_missing_value(
                    booster, options, estimator.missing
                )
        elif library == "sklearn" and vars(estimator).get("n_jobs") not in (None, 1):
            estimator.n_jobs = thread_count


def _iter_estimators(value: Any, visited_ids: set[int]) -> Iterator[Any]:
    """Yield the estimators in `value`, at any depth."""
    if id(value) in visited_ids or isinstance(value, type):
        return
    visited_ids.add(id(value))
    children: Any = value if isinstance(value, (list, tuple)) else ()
    if hasattr(value, "get_params"):
        yield value
    if any(hasattr(value, name) for name in ("get_params", "predict", "predict_proba")):
        children = getattr(value, "__dict__", {}).values()
    for child in children:
        if not isinstance(child, (str, int, float)):
            yield from _iter_estimators(child, visited_ids)


class _TypeTracer:
    """Follows each column through a model to the first estimator that records its type."""

    def __init__(self, sample: Columns, options: ModelOptions) -> None:
        self.sample, self.options = sample, options
        self.types: FeatureTypes = {}

    def trace(self, estimator: Any, inputs: _Inputs) -> _Inputs:
        """Record the types of `inputs`, and return the outputs; empty if none is an input."""
        if estimator is None or isinstance(estimator, str):
            return [] if estimator == "drop" else inputs
        if not any(inputs) or getattr(estimator, "n_features_in_", len(inputs)) != len(inputs):
            return []
        library, class_name = _get_library(estimator), type(estimator).__name__
        if library in ("lightgbm", "xgboost") and not estimator.__sklearn_is_fitted__():
            return []  # a template, as in a feature selector
        if library == "lightgbm":
            booster = estimator.booster_
            self._record(
                inputs, lightgbm_models.list_types(booster, inputs, self.sample, self.options)
            )
        elif library == "xgboost":
            self._record(inputs, xgboost_models.list_types(estimator.get_booster(), inputs))
        elif library == "catboost":
            categorical = estimator.get_cat_feature_indices()
            self._record(inputs, [TEXT if i in categorical else NUMBER for i in range(len(inputs))])
        elif hasattr(estimator, "steps"):
            for _, step in estimator.steps:
                inputs = self.trace(step, inputs)
            return inputs
        elif library != "sklearn":
            return []
        elif class_name == "FunctionTransformer":
            return inputs if estimator.func is None else []
        elif class_name == "ColumnTransformer":
            return self._trace_columns(estimator, inputs)
        elif class_name == "SimpleImputer":
            return self._trace_imputer(estimator, inputs)
        elif hasattr(estimator, "categories_"):
            self._record(inputs, list(map(_get_encoder_type, estimator.categories_)))
        elif class_name.endswith("Vectorizer"):
            self._record(inputs, [TEXT])
        elif getattr(estimator, "_preprocessor", None) is not None:  # HistGradientBoosting
            self._record(self.trace(estimator._preprocessor, inputs), [NUMBER] * len(inputs))
        elif delegates := _list_delegates(estimator):
            for delegate in delegates:
                self.trace(delegate, inputs)
        else:
            self._record(inputs, [NUMBER] * len(inputs))
        return []

    def _trace_columns(self, transformer: Any, inputs: _Inputs) -> _Inputs:
        outputs: list[str | None] = []
        for name, step, _ in transformer.transformers_:
            selected = [inputs[i] for i in transformer._transformer_to_input_indices[name]]
            span = transformer.output_indices_[name]
            outputs += [*self.trace(step, selected)]
            outputs += [None] * (span.stop - len(outputs))
        return outputs

    def _trace_imputer(self, imputer: Any, inputs: _Inputs) -> _Inputs:
        """An imputer keeps the values, so a later step may refine their type."""
        is_kept = ~pd.isna(imputer.statistics_)
        # A constant says nothing of the column's type, unless the whole input was numeric.
        if imputer.strategy != "constant" or imputer._fit_dtype.kind != "O":
            kinds = ["text" if isinstance(v, str) else "number" for v in imputer.statistics_]
            self._record(inputs, [FeatureType(kind) for kind in kinds])  # type: ignore[arg-type]
        outputs = [name for name, is_output in zip(inputs, is_kept, strict=True) if is_output]
        indicator = getattr(imputer, "indicator_", None)
        return outputs + [None] * (len(indicator.features_) if indicator else 0)

    def _record(self, inputs: _Inputs, types: Sequence[FeatureType]) -> None:
        """A type with categories takes precedence, and a pandas category most of all."""
        for name, new in zip(inputs, types, strict=False):
            old = self.types.get(name or "")
            if name and (not old or (new.vocabulary and old.encoding != "category")):
                self.types[name] = new


def _list_delegates(wrapper: Any) -> list[Any]:
    if hasattr(wrapper, "transformer_list"):
        return [transformer for _, transformer in wrapper.transformer_list]
    if hasattr(wrapper, "estimators_features_"):  # bagging, which resamples a numeric array
        return []
    for name in _DELEGATE_ATTRIBUTES:
        if (value := vars(wrapper).get(name)) is not None:
            if isinstance(value, np.ndarray):  # the trees of gradient boosting
                return []
            return value if isinstance(value, list) else [value]
    return []


def _get_encoder_type(categories: np.ndarray) -> FeatureType:
    """An encoder treats None and NaN as different categories, so the trained one is passed."""
    is_null = pd.isna(categories)
    vocabulary = Vocabulary(categories[~is_null].tolist())
    if categories.dtype != object:
        return FeatureType(vocabulary.kind, "plain", vocabulary)
    return FeatureType(
        vocabulary.kind, "object", vocabulary, null=[*categories[is_null], np.nan][0]
    )
