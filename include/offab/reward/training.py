"""Trains the reward models on the sampled rows.

A candidate's scores are good features, but they may encode the responses that it is evaluated on.
So only *trusted* candidates feed the shared model. Each *isolated* one gets a private adjustment
of that model, which affects no other candidate's estimate.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import compress
from typing import Any

import numpy as np

from offab.errors import InputError
from offab.kernels import hashing
from offab.metrics.columns import MetricDefinitions
from offab.metrics.items import ItemTable
from offab.metrics.responses import Response
from offab.propensity.contexts import encode_day
from offab.propensity.logging_spec import LoggingKind, LoggingSpec
from offab.propensity.traffic import TrafficAllocation
from offab.reward.adjustment import CandidateAdjustment
from offab.reward.factors import select_distinct_policies
from offab.reward.features import TrainingSample
from offab.reward.fitted import FittedModels
from offab.reward.leakage import is_leaking
from offab.reward.model import (
    RewardModel,
    fit_position_effects,
    is_signed,
    suppress_fit_warnings,
    train_reward_model,
)
from offab.reward.position_bias import (
    PositionProfile,
    assume_examination,
    declare_examination,
    measure_examination,
)
from offab.reward.propensity import LoggingPolicyModel
from offab.reward.rank_normalization import RankNormalizer
from offab.reward.sampling import SampledRows
from offab.reward.summary import ExaminationModel, ResponseSummary
from offab.runtime.parallel import map_in_threads
from offab.runtime.progress import map_with_progress
from offab.stats.constants import ITEM_ERROR, RANDOMIZED_SLOPE_ERROR

_MAX_SHARED_CANDIDATES = 64


@dataclass(frozen=True)
class TrainingCandidate:
    """What training needs to know of a candidate that isn't of kind `logged`."""

    can_leak: bool  # it may have been trained on the log, since it declares no end of training
    last_training_day: date | None
    mean_pool_size: float


@dataclass(frozen=True)
class FeaturePolicies:
    """The policies whose scores are features, by role."""

    # The baseline arm, if its scores are known. Other arms often repeat those scores, which would
    # then count twice.
    baseline: list[str]
    trusted: list[str]
    isolated: list[str]
    # The scores of retrievers and of shared rankers, each with the policies that supply it.
    derived: Mapping[str, list[str]] = field(default_factory=dict)

    @property
    def shared(self) -> list[str]:
        policies = [*self.baseline, *self.trusted]
        return policies + [name for name, users in self.derived.items() if {*users} <= {*policies}]

    @property
    def names(self) -> list[str]:
        return [*self.shared, *self.isolated]


@dataclass(frozen=True)
class TrainingSpec:
    """The inputs of training, besides the sample."""

    logging: LoggingSpec
    traffic: TrafficAllocation
    definitions: MetricDefinitions
    responses: dict[str, Response]
    candidates: Mapping[str, TrainingCandidate]
    policies: FeaturePolicies
    declared_examination: np.ndarray | None  # (positions,): from log.position_bias
    preferred_responses: set[str]  # those of which more is better
    log_row_count: int
    seed: int
    # Returns the factory of reward_model.estimator, or None for the built-in model.
    load_estimator_factory: Callable[[], Callable[[], Any] | None]


def split_by_leakage_risk(
    baseline: list[str], candidates: Mapping[str, TrainingCandidate], first_day: date | None
) -> FeaturePolicies:
    """Isolate the candidates that may have seen the log, and the surplus of a large batch."""

    def is_trusted(candidate: TrainingCandidate) -> bool:
        last_day = candidate.last_training_day
        return not (candidate.can_leak or (last_day and first_day and last_day >= first_day))

    eligible = sorted(name for name, candidate in candidates.items() if is_trusted(candidate))
    indices = np.linspace(0, len(eligible) - 1, min(len(eligible), _MAX_SHARED_CANDIDATES)).round()
    trusted = [eligible[int(index)] for index in indices]
    return FeaturePolicies(baseline, trusted, [name for name in candidates if name not in trusted])


def _isolate_separating(policies: FeaturePolicies, rows: SampledRows) -> FeaturePolicies:
    """Isolate the candidates whose scores encode the logging policy's choices."""
    separating = set(compress(policies.shared, rows.separation.find_separating()))
    return replace(
        policies,
        trusted=[name for name in policies.trusted if name not in separating],
        isolated=policies.isolated + [name for name in policies.trusted if name in separating],
    )


def train_models(
    spec: TrainingSpec,
    rows: SampledRows,
    normalizers: dict[str, RankNormalizer],
    item_groups: ItemTable | None,
    offsets: Mapping[str, np.ndarray],
) -> FittedModels:
    """Test the candidates for leakage, and fit each response's model, summary and adjustments.

    Args:
        offsets: By response, a known factor on each row; see reward/offsets.py.

    Raises:
        InputError: reward_model.estimator fails on the sample.
    """
    spec = replace(spec, policies=_isolate_separating(spec.policies, rows))
    trainer, policies = _Trainer(spec, rows, offsets), spec.policies
    tested = [*policies.trusted, *policies.isolated]
    leaking = list(compress(tested, map_in_threads(trainer.is_leaking, tested)))
    shared = [
        name
        for name in policies.shared
        if not set(leaking) & {name, *policies.derived.get(name, ())}
    ]
    modeled_responses = trainer.item_responses if spec.candidates else []
    models: dict[str, RewardModel] = {}
    summaries: dict[str, ResponseSummary] = {}
    for name in spec.responses:
        if twin := trainer.find_equal_response(name, models):
            quality = models[twin].quality.model_copy(update={"metric": name})
            models[name] = replace(models[twin], quality=quality)
            examination = summaries[twin].examination
        elif name in modeled_responses:
            models[name], examination = trainer.fit_model(name, shared)
        else:
            examination = trainer.build_flat_examination(name)
        summaries[name] = trainer.summarize_response(name, models.get(name), examination, shared)
    adjustments: dict[tuple[str, str], CandidateAdjustment] = {}
    for response, model in models.items():
        adjustments |= trainer.fit_adjustments(response, model, summaries[response], shared)
    logging_policy_model = None
    if spec.logging.kind is LoggingKind.UNKNOWN:
        logging_policy_model = LoggingPolicyModel.fit(
            rows.features.select_policies(shared), rows.negative_features.select_policies(shared)
        )
    return FittedModels(
        traffic=spec.traffic,
        definitions=spec.definitions,
        item_groups=item_groups,
        responses=spec.responses,
        summaries=summaries,
        normalizers=normalizers,
        shared_policies=shared,
        derived_features=policies.derived,
        leaking=leaking,
        models=models,
        adjustments=adjustments,
        logging_policy_model=logging_policy_model,
    )


class _Trainer:
    def __init__(
        self, spec: TrainingSpec, rows: SampledRows, offsets: Mapping[str, np.ndarray]
    ) -> None:
        self.spec, self.rows, self.offsets = spec, rows, offsets
        self.position_count = len(spec.traffic.position_shares)
        self.sample = TrainingSample(
            rows.features,
            rows.positions,
            hashing.factorize(rows.user_codes)[0],
            rows.sample_weight,
            spec.traffic.position_shares,
            self.position_count > 1 and spec.logging.kind is not LoggingKind.LOGGED,
            rows.score_products / rows.action_count,
        )
        self.item_responses = [
            name for name, response in spec.responses.items() if response.level == "item"
        ]
        # Only a logging policy's known randomness can reveal a leak, or check the examination.
        self.is_randomized = spec.logging.kind is LoggingKind.RANDOMIZED

    def _select_sample(self, response: str, policies: list[str]) -> TrainingSample:
        return replace(self.sample.select_policies(policies), offset=self.offsets.get(response))

    def _select_evaluation_rows(self, candidate: str) -> np.ndarray:
        last_day, days = self.spec.candidates[candidate].last_training_day, self.rows.day_codes
        return days > encode_day(last_day) if last_day else np.ones(len(days), bool)

    def is_leaking(self, candidate: str) -> bool:
        return self.is_randomized and any(
            is_leaking(
                self.sample,
                candidate,
                self.spec.policies.baseline,
                self.rows.responses[response] != 0,
                self._select_evaluation_rows(candidate),
            )
            for response in self.item_responses
        )

    def find_equal_response(self, response: str, fitted: Iterable[str]) -> str | None:
        """Return one of `fitted` that gets the same model, as a 0/1 column and its indicator do."""
        spec, values, offsets = self.spec, self.rows.responses, self.offsets
        for other in fitted:
            if (
                spec.responses[other].column == spec.responses[response].column
                and (other in spec.preferred_responses) == (response in spec.preferred_responses)
                and np.array_equal(values[other], values[response])
                and np.array_equal(offsets.get(other, 1), offsets.get(response, 1))
            ):
                return other
        return None

    def fit_model(self, response: str, policies: list[str]) -> tuple[RewardModel, ExaminationModel]:
        """Determine the examination curve, and then fit the model with that curve held fixed."""
        make_estimator, values = self.spec.load_estimator_factory(), self.rows.responses[response]
        sample = self._select_sample(response, policies)

        def fit_response(name: str) -> tuple[RewardModel, ExaminationModel]:
            examination = self._determine_examination(name, policies)
            try:
                model = train_reward_model(
                    name, sample, values, examination.by_position, make_estimator, self.spec.seed
                )
            except (ValueError, TypeError, AttributeError) as error:
                if make_estimator is None:
                    raise
                raise InputError(
                    f"reward_model.estimator can't predict '{name}': {error}"
                ) from None
            return model, examination

        label = f"Fitting the reward model of {response}"
        return map_with_progress(label, fit_response, [response])[0]

    def build_flat_examination(self, response: str) -> ExaminationModel:
        profile = PositionProfile.from_sample(self.sample, self.rows.responses[response])
        return profile.build_model(np.ones(self.position_count), slope_error=0)

    def _determine_examination(self, response: str, policies: list[str]) -> ExaminationModel:
        spec, values = self.spec, self.rows.responses[response]
        if is_signed(values):
            return self.build_flat_examination(response)
        profile = PositionProfile.from_sample(self.sample, values)
        declared, is_preferred = spec.declared_examination, response in spec.preferred_responses
        if declared is not None and not (is_preferred and profile.contradicts(declared)):
            examination = declare_examination(profile, declared)
        elif self.is_randomized:  # the candidates' scores have no say in a measured curve
            fitted = fit_position_effects(
                self._select_sample(response, spec.policies.baseline), values
            )
            examination = profile.build_model(fitted, RANDOMIZED_SLOPE_ERROR)
        else:
            examination = assume_examination(
                profile,
                fit_position_effects(self._select_sample(response, policies), values),
                self._count_distinct(policies),
                is_preferred=is_preferred,
            )
        # Top-k arms that are assigned at random also show an item at random positions.
        if not (self.is_randomized or spec.logging.kind is LoggingKind.TOP_K):
            return examination
        return measure_examination(examination, self.sample, self.rows.logging_marginals, values)

    def _count_distinct(self, policies: list[str]) -> int:
        return len(select_distinct_policies(self.sample.select_covariance(policies)))

    def summarize_response(
        self,
        response: str,
        model: RewardModel | None,
        examination: ExaminationModel,
        policies: list[str],
    ) -> ResponseSummary:
        sample, values = self.sample, self.rows.responses[response]
        weighted_values, signed = values * sample.sample_weight, is_signed(values)
        sum_of_squares = weighted_values @ weighted_values
        effective_count = np.abs(weighted_values).sum() ** 2 / (sum_of_squares or 1)
        if response not in self.item_responses:  # it is repeated on each row of its request
            effective_count *= sample.row_shares[0]
        return ResponseSummary(
            mean=float(np.average(values, weights=sample.sample_weight)),
            response_rate=float(np.average(values != 0, weights=sample.sample_weight)),
            effective_response_count=float(effective_count),
            log_to_sample_ratio=self.spec.log_row_count / len(values),
            is_signed=signed,
            examination=examination,
            unlogged_item_scale=self._compute_unlogged_scale(model, policies) if model else None,
            distinct_policy_count=self._count_distinct(policies),
            item_error=max(model.item_error if model else 0, ITEM_ERROR),
            effective_item_count=sample.effective_item_count,
        )

    def _compute_unlogged_scale(self, model: RewardModel, policies: list[str]) -> float | None:
        """Return the factor that makes a random item no better than a logged one, on average.

        A model that is trained on logged items alone has selection bias, and can rate them below
        the rest. The logging policy is assumed to be no worse than random, if the pools are more
        than twice as long as a slate.
        """
        if not self.spec.logging.has_hidden_scores:
            return None
        pool_size = max(candidate.mean_pool_size for candidate in self.spec.candidates.values())
        if model.floor or pool_size <= 2 * self.position_count:
            return 1.0
        logged_mean, random_mean = (
            np.average(
                model.predict_relevance(features.select_policies(policies)),
                weights=self.sample.sample_weight,
            )
            for features in (self.rows.features, self.rows.negative_features)
        )
        return float(logged_mean / random_mean) if random_mean > logged_mean > 0 else 1.0

    def fit_adjustments(
        self, response: str, model: RewardModel, summary: ResponseSummary, shared: list[str]
    ) -> dict[tuple[str, str], CandidateAdjustment]:
        if not (candidates := self.spec.policies.isolated):
            return {}
        sample, values = self.sample, self.rows.responses[response]
        relevance = model.predict_relevance(sample.features.select_policies(shared))
        examination = summary.examination.by_position[sample.position]
        examination *= self.offsets.get(response, 1)

        def fit_adjustment(candidate: str) -> CandidateAdjustment | None:
            features = sample.features.select_policies([candidate])
            weight = sample.sample_weight * self._select_evaluation_rows(candidate)
            return CandidateAdjustment.fit(
                features, relevance, examination, values, weight, model.floor, sample.has_lists
            )

        with suppress_fit_warnings():
            label = "Fitting a model for each isolated candidate"
            adjustments = map_with_progress(label, fit_adjustment, candidates)
        return {
            (response, candidate): adjustment
            for candidate, adjustment in zip(candidates, adjustments, strict=True)
            if adjustment
        }
