"""The reward model: q(context, item, position) = relevance(context, item) x examination(position).

The product needs one prediction for each item, not one for each item and position. The model is
cross-fitted: users are split into folds, and each fold is predicted by a fit on the others.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score, roc_auc_score
from threadpoolctl import threadpool_limits

from offab.results import CalibrationBin, RewardQuality
from offab.reward.encoding import FeatureEncoder
from offab.reward.features import FOLD_COUNT, Features, TrainingSample
from offab.reward.poisson import ItemEffects, fit_with_effects, make_poisson_regressor
from offab.reward.target_encoding import lookup_values
from offab.runtime.parallel import map_in_threads

type EstimatorFactory = Callable[[], Any]  # returns an unfitted scikit-learn estimator

_MIN_FOLD_RESPONSES = 10
_BOOSTING_RESPONSES = 1_000  # boosted trees are tried with more responses than this
_ROWS_PER_CHUNK = 2**14
_CALIBRATION_BIN_COUNT = 10
_MIN_OFFSET = 1e-3  # relative to the mean prediction


@dataclass(frozen=True)
class _FoldModel:
    """Predicts one fold's relevance. Without an `encoder`, it predicts `mean`."""

    mean: float
    bounds: tuple[float, float] = (-np.inf, np.inf)
    encoder: FeatureEncoder | None = None
    estimator: Any = None
    target_scale: float = 1.0  # the estimator predicts the response divided by this
    item_effects: ItemEffects | None = None  # only the default Poisson regression has them

    def predict(self, features: Features, rows: np.ndarray) -> np.ndarray:
        if self.encoder is None or not len(rows):
            return np.full(len(rows), self.mean)
        if self.item_effects:
            predictor = self.encoder.compute_linear_predictor(features, rows, self.estimator.coef_)
            prediction = np.exp(predictor + np.float32(self.estimator.intercept_))
            items, factors, _ = self.item_effects
            prediction *= lookup_values(features.items.take(rows), items, factors, default=1)
        else:
            chunks = np.array_split(rows, -(-len(rows) // _ROWS_PER_CHUNK))
            matrices = (self.encoder.transform(features, chunk) for chunk in chunks)
            prediction = np.concatenate(list(map(self._predict_inputs, matrices)))
        return np.clip(prediction * self.target_scale, *self.bounds)

    def _predict_inputs(self, inputs: np.ndarray) -> np.ndarray:
        if is_classifier(self.estimator):
            return self.estimator.predict_proba(inputs)[:, 1]
        return self.estimator.predict(inputs)


class _Calibration(NamedTuple):
    """Multiplies the folds' predictions by `factor` exp(`rank_coefficient` log_rank)."""

    factor: float = 1.0  # makes the predictions' total equal the sample's
    rank_coefficient: float = 0.0


@dataclass(frozen=True)
class RewardModel:
    """The cross-fitted model of one response."""

    folds: list[_FoldModel]
    # A signed response is modelled as its excess over this, with no position bias. Otherwise 0.
    floor: float
    quality: RewardQuality
    calibration: _Calibration

    @property
    def item_error(self) -> float:
        """The fitted deviation of the items' own effects; 0 if the model has no such effects."""
        effects = [fold.item_effects for fold in self.folds if fold.item_effects]
        return sum(entry.deviation for entry in effects) / max(len(effects), 1)

    def predict_relevance(self, features: Features) -> np.ndarray:
        """Return each action's out-of-fold prediction before the examination factor, as float32."""
        return _predict_out_of_fold(self.folds, features, self.calibration, self.floor)


def _predict_out_of_fold(
    folds: Sequence[_FoldModel], features: Features, calibration: _Calibration, floor: float = 0
) -> np.ndarray:
    relevance = np.empty(len(features), np.float32)
    action_folds = features.fold.astype(np.int8).take(features.context)
    for fold, model in enumerate(folds):
        rows = np.flatnonzero(action_folds == fold)
        relevance[rows] = model.predict(features, rows) * calibration.factor
    if calibration.rank_coefficient:
        relevance *= np.exp(np.float32(calibration.rank_coefficient) * features.log_rank)
    relevance += floor
    return relevance


def is_signed(response: np.ndarray) -> bool:
    """Return whether negative values are over a quarter of the response's absolute total.

    A few refunds don't make a response signed: calibration subtracts them from the predictions.
    """
    return bool(response.sum() < np.abs(response).sum() / 2)


def train_reward_model(
    name: str,
    sample: TrainingSample,
    response: np.ndarray,
    examination: np.ndarray,
    make_estimator: EstimatorFactory | None,
    seed: int,
) -> RewardModel:
    """Cross-fit the model of `response`, which has one value for each row of `sample`.

    Without `make_estimator` it is a Poisson regression, unless there are custom features and
    boosted trees have a higher out-of-fold R**2. The `examination` curve is held fixed.
    """
    models = [_cross_fit(name, sample, response, examination, make_estimator)]
    has_enough_responses = np.count_nonzero(response) > _BOOSTING_RESPONSES
    if not make_estimator and sample.features.custom_features and has_enough_responses:
        # Fitting takes 6 times a fold's matrix, so large folds are fitted one at a time. OpenMP's
        # threads would busy-wait, which is several times slower on shared cores.
        thread_count = 1 if sample.features.is_large else None
        with threadpool_limits(thread_count, user_api="openmp") if thread_count else nullcontext():
            make_trees = partial(_make_boosted_trees, seed)
            models.append(_cross_fit(name, sample, response, examination, make_trees, thread_count))
    return max(models, key=lambda model: model.quality.r_squared or 0)


def fit_position_effects(sample: TrainingSample, response: np.ndarray) -> np.ndarray:
    """Return each position's factor in a Poisson regression that gives it a free effect."""
    target, weight, size = response.clip(0), sample.sample_weight, len(sample.row_shares)
    if size == 1 or not target.any():
        return np.ones(size)
    with suppress_fit_warnings():
        model = _fit_rows(sample, target, np.arange(len(target)), None, None)
    relevance = model.predict(sample.features, np.arange(len(target)))
    relevance = relevance * sample.compute_row_factors(np.ones(size))
    observed, expected = (
        np.bincount(sample.position, column * weight, size) for column in (target, relevance)
    )
    # A pseudo-count of one mean response keeps a rare position's factor above 0.
    pseudo_count = observed.sum() / np.count_nonzero(target)
    return (observed + pseudo_count) / (expected * observed.sum() / expected.sum() + pseudo_count)


@contextmanager
def suppress_fit_warnings() -> Iterator[None]:
    """Ignore convergence warnings, since the out-of-fold quality is reported in any case."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.simplefilter("ignore", LinAlgWarning)
        yield


def _make_boosted_trees(seed: int) -> Any:
    from sklearn.ensemble import HistGradientBoostingRegressor

    return HistGradientBoostingRegressor(
        loss="poisson", max_iter=80, max_depth=4, min_samples_leaf=200, random_state=seed
    )


def _cross_fit(
    name: str,
    sample: TrainingSample,
    response: np.ndarray,
    examination: np.ndarray,
    make_estimator: EstimatorFactory | None,
    thread_count: int | None = None,
) -> RewardModel:
    """Fit each fold, then calibrate the predictions out of fold.

    The Poisson regression takes a fixed `examination` as an offset. Other estimators may accept no
    offset, so they get free position effects, and the calibration moves the difference to the rank.
    """
    floor = float(response.min()) if is_signed(response) else 0.0
    target, sample_weight = np.maximum(response - floor, 0), sample.sample_weight
    offset, calibration = None if make_estimator else examination, _Calibration()
    with suppress_fit_warnings():
        folds = map_in_threads(
            lambda rows: _fit_rows(sample, target, rows, offset, make_estimator),
            [np.flatnonzero(sample.fold != fold) for fold in range(FOLD_COUNT)],
            thread_count,
        )
        relevance = _predict_out_of_fold(folds, sample.features, calibration)
        if make_estimator:
            coefficient = _fit_rank_effect(
                sample, target, relevance * sample.compute_row_factors(examination)
            )
            calibration = _Calibration(rank_coefficient=coefficient)
            relevance *= np.exp(coefficient * sample.features.log_rank)
    observed = (response - floor) @ sample_weight
    expected = (relevance * sample.compute_row_factors(examination)) @ sample_weight
    if observed > 0 and expected > 0:
        calibration = calibration._replace(factor=float(observed / expected))
    model_name = next((type(fold.estimator).__name__ for fold in folds if fold.encoder), "mean")
    prediction = relevance * calibration.factor * sample.compute_row_factors(examination) + floor
    quality = _measure_quality(name, model_name, response, prediction, sample_weight)
    return RewardModel(folds, floor, quality, calibration)


def _fit_rank_effect(sample: TrainingSample, target: np.ndarray, prediction: np.ndarray) -> float:
    """Return the coefficient of `log_rank` in a Poisson regression, with `prediction` as offset."""
    if not (target.any() and prediction.any()):
        return 0.0
    weight = sample.sample_weight
    target = target / np.average(target, weights=weight)
    offset = np.maximum(prediction / np.average(prediction, weights=weight), _MIN_OFFSET)
    regressor = make_poisson_regressor(target, weight)
    regressor.fit(sample.features.log_rank[:, None].astype(float), target / offset, weight * offset)
    return float(regressor.coef_[0])


def _fit_rows(
    sample: TrainingSample,
    response: np.ndarray,
    rows: np.ndarray,
    examination: np.ndarray | None,
    make_estimator: EstimatorFactory | None,
) -> _FoldModel:
    """Fit on `rows` of the sample. If `examination` is None, each position gets a free effect."""
    target, sample_weight = response[rows], sample.sample_weight[rows]
    mean = float(np.average(target, weights=sample_weight)) if len(rows) else 0.0
    if not len(rows) or (target != np.median(target)).sum() < _MIN_FOLD_RESPONSES:
        return _FoldModel(mean)
    encoder, inputs = FeatureEncoder.fit(
        sample, rows, target, with_items=bool(make_estimator), with_positions=examination is None
    )
    bounds = 0.0, float(target.max())
    if make_estimator is None:
        # Dividing the target by an offset and weighting by it adds its logarithm to the link.
        by_position = np.ones(len(sample.row_shares)) if examination is None else examination
        offset = sample.compute_row_factors(by_position)[rows]
        target, sample_weight = target / offset, sample_weight * offset
        bounds = 0.0, bounds[1] / float(by_position.max())
        user, items = sample.user[rows], sample.features.items[rows]
        regressor, effects = fit_with_effects(inputs, target / mean, sample_weight, user, items)
        return _FoldModel(mean, bounds, encoder, regressor, mean, effects)
    estimator = make_estimator()
    target_scale = 1.0 if is_classifier(estimator) else mean
    # Not every estimator accepts sample weights, so equal ones aren't passed.
    is_weighted = sample_weight.min() < sample_weight.max()
    fit_arguments = {"sample_weight": sample_weight} if is_weighted else {}
    estimator.fit(inputs, target / target_scale, **fit_arguments)
    return _FoldModel(mean, bounds, encoder, estimator, target_scale)


def _measure_quality(
    name: str, model_name: str, response: np.ndarray, prediction: np.ndarray, weight: np.ndarray
) -> RewardQuality:
    has_variance = response.min() < response.max()
    is_binary = has_variance and np.isin(response, (0, 1)).all()
    bins = np.array_split(np.argsort(prediction), min(_CALIBRATION_BIN_COUNT, len(prediction)))
    return RewardQuality(
        metric=name,
        model=model_name,
        rows=len(prediction),
        r_squared=r2_score(response, prediction, sample_weight=weight) if has_variance else None,
        auc=roc_auc_score(response, prediction, sample_weight=weight) if is_binary else None,
        calibration=[
            CalibrationBin(
                predicted=np.average(prediction[rows], weights=weight[rows]),
                observed=np.average(response[rows], weights=weight[rows]),
                rows=len(rows),
            )
            for rows in bins
        ],
    )
