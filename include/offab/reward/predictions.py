"""The responses on a block's rows, with the reward model's predictions."""

from dataclasses import dataclass, replace

import numpy as np

from offab.metrics.columns import MetricColumns
from offab.metrics.responses import Response
from offab.propensity.block import Block
from offab.propensity.history import RequestHistory
from offab.propensity.logging_policy import KnownLogging, LoggingPolicy, UnknownLogging
from offab.propensity.logging_spec import LoggingKind
from offab.propensity.policy import AlignedPolicy
from offab.reward.block_features import FeatureBuilder
from offab.reward.features import Features
from offab.reward.fitted import FittedModels
from offab.reward.summary import ResponseSummary


@dataclass(frozen=True, eq=False)
class RewardPredictions:
    """One response and its predictions. The arrays are by row, except `relevance`."""

    response: Response
    summary: ResponseSummary
    # The row's share of its item, request or user, so that a repeated value counts once.
    unit_shares: np.ndarray
    reward: np.ndarray  # r in docs/method.md
    prediction: np.ndarray  # q
    residual: np.ndarray  # r - q
    relevance: np.ndarray | None = None  # by action; None if the prediction is the mean response

    @classmethod
    def from_mean(
        cls, columns: MetricColumns, response: Response, summary: ResponseSummary
    ) -> RewardPredictions:
        """Predict the sample's mean response for every row."""
        unit_shares = columns.compute_unit_shares(response.level)
        reward, prediction = response.get_values(columns) * unit_shares, summary.mean * unit_shares
        return cls(response, summary, unit_shares, reward, prediction, reward - prediction)

    def with_relevance(self, block: Block, relevance: np.ndarray) -> RewardPredictions:
        """Predict by the position-based model, from each action's relevance."""
        examination = self.summary.examination.by_position[block.rows.position]
        prediction = relevance[block.actions.index_by_row] * examination
        residual = self.reward - prediction
        return replace(self, prediction=prediction, residual=residual, relevance=relevance)

    def with_repeats(self, history: RequestHistory) -> RewardPredictions:
        """Multiply each row's prediction by the factor of its repeat count."""
        assert self.summary.repeat_curve
        factors = self.summary.repeat_curve.get_factors(history.counts.earlier_impressions)
        prediction = self.prediction * factors
        return replace(self, prediction=prediction, residual=self.reward - prediction)

    def estimate_variances(self, sample_weight: np.ndarray) -> np.ndarray:
        """Return each row's variance: proportional to its prediction, unless that is signed."""
        is_constant = self.summary.is_signed or self.relevance is None
        scale = self.unit_shares if is_constant else self.prediction
        squares = self.residual**2 / np.where(self.unit_shares > 0, self.unit_shares, 1)
        return scale * (sample_weight @ squares / (sample_weight @ scale or 1))


@dataclass(frozen=True, eq=False)
class BlockPredictions:
    """All that the fitted models predict for one block."""

    fitted: FittedModels
    columns: MetricColumns
    feature_builder: FeatureBuilder
    constant: dict[str, RewardPredictions]  # by response: the mean
    shared: dict[str, RewardPredictions]  # by response: the shared model's if any, else the mean
    # The logging policy of the reported estimators. A top-k or unknown one has no usable
    # propensities, so this is then a softmax surrogate.
    reported_logging_policy: LoggingPolicy

    def predict_adjusted(
        self, response: str, candidate: str, policy: AlignedPolicy
    ) -> RewardPredictions | None:
        """Return the predictions of a candidate's private model, or None if it has none."""
        if not (adjustment := self.fitted.adjustments.get((response, candidate))):
            return None
        shared = self.shared[response]
        assert shared.relevance is not None
        features = self.feature_builder.build_features([candidate], [policy])
        return shared.with_relevance(policy.block, adjustment(features, shared.relevance))


def predict_block(
    logging_policy: LoggingPolicy,
    fitted: FittedModels,
    feature_builder: FeatureBuilder,
    features: Features,
) -> BlockPredictions:
    """Apply the fitted models to a block. `features` are those of `fitted.shared_policies`."""
    block = logging_policy.block
    columns = MetricColumns(block.rows, fitted.definitions)
    constant = {
        name: RewardPredictions.from_mean(columns, response, fitted.summaries[name])
        for name, response in fitted.responses.items()
    }
    shared = dict(constant)
    for name, model in fitted.models.items():
        relevance = model.predict_relevance(features)
        _scale_unlogged_actions(block, relevance, fitted.summaries[name].unlogged_item_scale or 1)
        if (arm_factors := fitted.summaries[name].arm_factors) is not None:
            context_factors = arm_factors[logging_policy.arms.compute_context_arm_indices()]
            relevance *= context_factors[block.actions.context_indices]
        shared[name] = constant[name].with_relevance(block, relevance)
    reported = _build_reported_logging_policy(logging_policy, fitted, features)
    return BlockPredictions(fitted, columns, feature_builder, constant, shared, reported)


def _scale_unlogged_actions(block: Block, relevance: np.ndarray, scale: float) -> None:
    """Multiply `relevance` in place by `scale`, on the actions that no row shows."""
    if scale < 1:
        logged_relevance = relevance[block.actions.index_by_row]
        relevance *= scale
        relevance[block.actions.index_by_row] = logged_relevance


def _build_reported_logging_policy(
    logging_policy: LoggingPolicy, fitted: FittedModels, features: Features
) -> LoggingPolicy:
    match logging_policy:
        case UnknownLogging() if fitted.logging_policy_model:
            scores = fitted.logging_policy_model.predict_scores(features)
            return logging_policy.make_learned_surrogate(scores)
        case KnownLogging() if logging_policy.arms.spec.kind is LoggingKind.TOP_K:
            return logging_policy.make_softmax_surrogate()
    return logging_policy
