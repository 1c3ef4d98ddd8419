"""Encodes `Features` as the dense, scaled matrix that any scikit-learn estimator accepts.

The scales define the prior, because a ridge penalty expects the same effect from every column.
"""

from dataclasses import dataclass

import numpy as np

from offab.reward.factors import compute_factor_weights
from offab.reward.features import Features, TrainingSample
from offab.reward.rank_normalization import SUMMARY_COUNT
from offab.reward.target_encoding import TargetEncoder

_ITEM = "item"
_QUADRATIC_TERM_COUNT = 3
_MAX_COMPONENTS = 64
_MIN_DEVIATION = np.float32(0.01)
_MAX_Z_SCORE = 6.0
# Contexts, positions and the logging policy's rank are control variables, with a lower penalty.
_CONTEXT_SCALE, _POSITION_SCALE, _RANK_SCALE = 3.0, 10.0, np.float32(2)
_RANK_TERM_COUNT, _RANK_PRODUCT_SCALE = 2, np.float32(0.3)
_FACTOR_SCALE = 3**-0.5  # up to three factors share the prior variance of one feature


@dataclass(frozen=True)
class FeatureEncoder:
    """Builds the reward model's design matrix, whose groups of columns are, in order:

    1. Each policy's score.
    2. The scores' common factors.
    3. Three quadratic terms. They let relevance saturate among the best items, and let scores
       matter more in contexts where they vary more.
    4. Principal components of the context's summaries. They keep users who have both higher
       response rates and higher scores from confounding the scores' effect (Mundlak, 1978).
    5. The project's custom features.
    6. An indicator of each position. The top position is the reference, so its column is 0.
       If the examination curve is fixed, this group is `Features.log_rank` and its product with
       the candidates' mean score. The product lets their scores matter more among the items that
       the logging policy passed over, which is where their gains come from.
    """

    score_scale: np.float32  # the policies share the prior variance of one feature
    factor_weights: np.ndarray  # (factors, policies)
    spread_moments: tuple[np.float32, np.float32]  # mean and deviation of `Features.spread`
    components: np.ndarray  # (components, policies * SUMMARY_COUNT)
    component_means: np.ndarray
    target_encoders: dict[str, TargetEncoder]  # of the categorical custom features
    custom_moments: dict[str, tuple[float, float]]  # mean and deviation of each one that varies
    position_count: int | None  # None if the examination curve is fixed

    @classmethod
    def fit(
        cls,
        sample: TrainingSample,
        rows: np.ndarray,
        target: np.ndarray,
        *,
        with_items: bool,
        with_positions: bool,
    ) -> tuple[FeatureEncoder, np.ndarray]:
        """Return the encoder fitted on `rows` of the sample, and those rows' design matrix.

        `target` has one value for each of `rows`. `with_items` adds the item as a custom feature.
        `with_positions` gives each position a free effect.
        """
        features, position = sample.features, sample.position[rows]
        position_means = np.bincount(position, target) / np.maximum(np.bincount(position), 1)
        target_encoders, custom_columns, custom_moments = {}, {}, {}
        raw_columns = features.custom_features | ({_ITEM: features.items} if with_items else {})
        for name, raw_column in raw_columns.items():
            column = raw_column[rows]
            if column.dtype.kind == "i":
                residual, user = target - position_means[position], sample.user[rows]
                target_encoders[name], column = TargetEncoder.fit(column, residual, user)
            finite = column[np.isfinite(column)]
            if len(finite) and finite.std() > 1e-6 * abs(finite.mean()):
                custom_columns[name] = column
                custom_moments[name] = float(finite.mean()), float(finite.std())

        contexts = np.flatnonzero(np.bincount(features.context[rows]))
        score_scale = np.float32(max(len(features.policies), 1) ** -0.5)
        spread = features.spread[contexts]
        encoder = cls(
            score_scale,
            _FACTOR_SCALE * compute_factor_weights(sample.covariance).astype(np.float32),
            (spread.mean(), max(spread.std(), _MIN_DEVIATION)),
            *_fit_components(sample, contexts, _CONTEXT_SCALE * score_scale),
            target_encoders,
            custom_moments,
            len(sample.row_shares) if with_positions else None,
        )
        inputs = encoder._build_inputs(features, rows, custom_columns)
        if encoder.position_count:
            below_top = np.flatnonzero(position)
            inputs[below_top, position[below_top] - encoder.position_count] = _POSITION_SCALE
        return encoder, inputs

    def transform(self, features: Features, rows: np.ndarray) -> np.ndarray:
        """Return the design matrix of `rows` at the top position, with shape (rows, columns)."""
        return self._build_inputs(features, rows, self._encode_custom_features(features, rows))

    def compute_linear_predictor(
        self, features: Features, rows: np.ndarray, coefficients: np.ndarray
    ) -> np.ndarray:
        """Return `transform(features, rows) @ coefficients`, without building the matrix."""
        score_coef, factor_coef, quadratic_coef, context_coef, custom_coef, last_coef = np.split(
            coefficients.astype(np.float32), self._group_ends[:-1]
        )
        score_coef = score_coef * self.score_scale + factor_coef @ self.factor_weights
        by_context = context_coef @ self.components @ features.flat_summaries
        by_context = by_context - context_coef @ self.component_means
        total = (score_coef @ features.scores).take(rows)
        total += quadratic_coef * self.score_scale @ self._compute_quadratic_terms(features, rows)
        total += by_context.take(features.context.take(rows))
        if not self.position_count:
            total += last_coef @ _compute_rank_terms(features, rows)
        custom_columns = self._encode_custom_features(features, rows)
        for coefficient, (name, column) in zip(custom_coef, custom_columns.items(), strict=True):
            total += coefficient * self._standardize(name, column)
        return total

    @property
    def _group_ends(self) -> np.ndarray:
        """The index after each group of columns."""
        factor_count, policy_count = self.factor_weights.shape
        sizes = policy_count, factor_count, _QUADRATIC_TERM_COUNT, len(self.components)
        return np.cumsum(
            (*sizes, len(self.custom_moments), self.position_count or _RANK_TERM_COUNT)
        )

    def _compute_quadratic_terms(self, features: Features, rows: np.ndarray) -> np.ndarray:
        mean, deviation = self.spread_moments
        by_context = ((features.spread - mean) / deviation).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        spread = by_context.take(features.context.take(rows))
        mean_score, logging_score = (
            features.mean_score.take(rows),
            features.logging_score.take(rows),
        )
        return np.stack([mean_score**2, mean_score * spread, logging_score * spread])

    def _encode_custom_features(
        self, features: Features, rows: np.ndarray
    ) -> dict[str, np.ndarray]:
        raw_columns, columns = features.custom_features | {_ITEM: features.items}, {}
        for name in self.custom_moments:
            column, encoder = raw_columns[name][rows], self.target_encoders.get(name)
            columns[name] = encoder.transform(column) if encoder else column
        return columns

    def _standardize(self, name: str, column: np.ndarray) -> np.ndarray:
        """Return clipped z-scores, with 0 for a missing value."""
        mean, deviation = self.custom_moments[name]
        return np.nan_to_num((column - mean) / deviation).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)

    def _build_inputs(
        self, features: Features, rows: np.ndarray, custom_columns: dict[str, np.ndarray]
    ) -> np.ndarray:
        inputs = np.zeros((self._group_ends[-1], len(rows)), np.float32)
        scores, factors, quadratic, contexts, custom, _ = np.split(inputs, self._group_ends[:-1])
        features.scores.take(rows, axis=1, out=scores, mode="clip")
        factors[:] = self.factor_weights @ scores
        scores *= self.score_scale
        quadratic[:] = self._compute_quadratic_terms(features, rows) * self.score_scale
        by_context = self.components @ features.flat_summaries - self.component_means[:, None]
        by_context.take(features.context[rows], axis=1, out=contexts, mode="clip")
        for out, (name, column) in zip(custom, custom_columns.items(), strict=True):
            out[:] = self._standardize(name, column)
        if not self.position_count:
            inputs[-_RANK_TERM_COUNT:] = _compute_rank_terms(features, rows)
        return inputs.T


def _compute_rank_terms(features: Features, rows: np.ndarray) -> np.ndarray:
    log_rank = features.log_rank.take(rows)
    product = _RANK_PRODUCT_SCALE * log_rank * features.candidate_score.take(rows)
    return np.stack([_RANK_SCALE * log_rank, product])


def _fit_components(
    sample: TrainingSample, contexts: np.ndarray, scale: np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading principal components of the contexts' summaries, and their means.

    A ridge penalty would shrink the other components to nearly 0.
    """
    features = sample.features
    is_used = np.arange(SUMMARY_COUNT) < SUMMARY_COUNT - (not sample.has_lists)
    centered = features.flat_summaries.take(contexts, axis=1).astype(np.float64)
    mean = centered.mean(axis=1)
    centered -= mean[:, None]
    centered[~np.tile(is_used, len(features.policies))] = 0
    variances, directions = np.linalg.eigh(centered @ centered.T / len(contexts))
    components = directions[:, variances > 1e-6][:, -_MAX_COMPONENTS:].T * scale
    return components.astype(np.float32), (components @ mean).astype(np.float32)
