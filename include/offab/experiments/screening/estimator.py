"""A screening test's estimate of each contender's uplift (docs/method.md, "Screening tests").

    mean(dm of the contender - dm of the baseline) + mean((w - u) (r - q))

The weights aren't capped, since a contender's own arm covers all that it shows. The examination
curve is estimated from the same rows, and its influence is part of each user's.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Literal, NamedTuple

import numpy as np

from offab.config.metrics import Metric
from offab.experiments.screening.allocation import Allocation
from offab.experiments.screening.blocks import PRODUCTION_INDEX, RowPolicy, ScreeningBlock
from offab.experiments.screening.list_lengths import ListLengths
from offab.experiments.screening.response_model import ResponseModel, compute_information
from offab.experiments.screening.weights import ArmMixture, ExposureWeights
from offab.propensity.logging_policy import divide_or_zero
from offab.results.screening import ScreeningEffect
from offab.stats.clustered import ROWS, ClusteredSums, Term
from offab.stats.constants import MIN_RESPONSES
from offab.stats.intervals import UpliftEstimate
from offab.stats.linearized import LinearizedValue
from offab.stats.mergeable import Mergeable

_GAIN, _LEVEL, _COUNT = "gain", "level", "count"


ALL_ARMS = PRODUCTION_INDEX  # in place of one arm's index: all the contenders' arms together


class Comparison(NamedTuple):
    """A contender against the baseline or its reference.

    With `users`, it is the arm's users against production's, on the items that both were shown.
    """

    arm: int
    against: Literal["baseline", "reference", "users"] = "baseline"


@dataclass(frozen=True)
class _ResponseSums(Mergeable):
    """What one comparison needs of one response, besides the sums by user."""

    gradient: np.ndarray  # of the gain's total in the log examination factors
    implied_variance: float  # of that total, if the rows were independent
    # (2,): the observed and the expected responses, where the contender's weight is the larger.
    response_counts: np.ndarray
    leverage_moments: np.ndarray  # the sums of the users' squared and fourth-power weights
    totals_by_arm: np.ndarray  # of the absolute weighted responses on each arm's rows

    @property
    def response_count(self) -> float:
        """A very poor contender has few responses, which is itself the evidence against it."""
        return float(self.response_counts.max())


@dataclass(frozen=True)
class _Statistics(Mergeable):
    by_user: Mapping[Comparison, ClusteredSums]
    by_response: Mapping[tuple[Comparison, str], _ResponseSums]
    information: Mapping[str, np.ndarray]  # by pooled response
    # (contenders, contenders): the products of the users' gains on the first response.
    gain_products: np.ndarray


class _Target(NamedTuple):
    """A policy's weight and prediction on each row, and its weighted residual's gradient."""

    weight: np.ndarray
    prediction: np.ndarray
    gradient: np.ndarray | float = 0


class _ResponseAccumulator:
    """One response on one block."""

    def __init__(self, mixture: ArmMixture, model: ResponseModel) -> None:
        block, weight = mixture.block, mixture.sample_weight
        self._mixture, self._block, self._name = mixture, block, model.name
        self._model = model
        self._values, shape = block.responses[model.name].values, model.compute_shape(block)
        self._prediction = weight * model.mean * shape
        self._residual = weight * self._values - self._prediction
        self._variance = weight * shape * max(model.mean_square - model.mean**2, 0)
        self._responded_rows = np.flatnonzero(self._values)
        self._count_per_unit = 1 / (model.dispersion or 1)
        self._baseline: tuple[np.ndarray, _Target] | None = None
        self._exposure: ExposureWeights | None = None
        self.scores: dict[Term, np.ndarray] = {}
        if model.examination is not None:
            position_exposure = model.examination * mixture.lengths.reach
            self._exposure = exposure = ExposureWeights(mixture, position_exposure)
            residual = self._residual * mixture.is_pooled_row / model.dispersion
            for position, posterior in enumerate(exposure.position_posterior.T):
                scores = residual * ((block.position == position) - posterior)
                self.scores[_get_score_term(position, model.name)] = block.sum_by_user(scores)
            self.information = compute_information(
                exposure.position_posterior, self._prediction / model.dispersion
            )

    def accumulate(self, comparison: Comparison) -> tuple[dict[Term, np.ndarray], _ResponseSums]:
        """Return the sums over the days on which its arm was served, by user and in total."""
        block, (target, base) = self._block, self._select_targets(comparison)
        weight, predicted_gain = target.weight - base.weight, target.prediction - base.prediction
        by_user = {
            Term(_GAIN, response=self._name): block.sum_by_user(
                predicted_gain + weight * self._residual
            ),
            Term(_LEVEL, response=self._name): block.sum_by_user(
                base.prediction + base.weight * self._residual
            ),
        }
        predicted_gain -= weight * self._prediction
        gradient = np.bincount(block.position, predicted_gain, self._mixture.position_count)
        variances = weight * self._variance
        leverages = block.sum_by_user(np.abs(variances)) ** 2
        responded = self._responded_rows
        observed_count = np.count_nonzero(weight[responded] > 0)
        responses = weight[responded] * (self._residual[responded] + self._prediction[responded])
        return by_user | self.scores, _ResponseSums(
            gradient + target.gradient - base.gradient,
            float(weight @ variances),
            np.array([observed_count, self._prediction @ (weight > 0) * self._count_per_unit]),
            np.array([leverages.sum(), leverages @ leverages]),
            np.bincount(block.arm[responded], np.abs(responses), len(block.served)),
        )

    def _select_targets(self, comparison: Comparison) -> tuple[_Target, _Target]:
        """Return the contender and what it is compared with, which are 0 on other days."""
        if comparison.against == "users":
            return self._weight_shared_items(comparison.arm)
        arm, mask = comparison.arm, self._mixture.get_shares(comparison.arm) > 0
        policy = self._mixture.pooled.get(arm) if self._exposure else None
        # Where a contender falls back to production, the two don't differ.
        is_active = mask & ~policy.uses_baseline if policy else mask
        target, base = self._build_target(arm, policy, is_active), self._get_baseline(mask)
        if policy and policy.uses_baseline.any():
            target = _add_targets(target, self._get_baseline(mask & ~is_active))
        if comparison.against == "reference" and self._exposure:
            reference = self._block.references[arm]
            is_ranked = mask & ~reference.uses_baseline
            ranked = self._build_target(PRODUCTION_INDEX, reference, is_ranked)
            base = _add_targets(ranked, self._get_baseline(mask & ~is_ranked))
        return target, base

    def _get_baseline(self, mask: np.ndarray) -> _Target:
        """The last result is cached, since most contenders have the same days."""
        if not (self._baseline and np.array_equal(self._baseline[0], mask)):
            policy = self._block.baseline if PRODUCTION_INDEX in self._mixture.pooled else None
            self._baseline = mask, self._build_target(PRODUCTION_INDEX, policy, mask)
        return self._baseline[1]

    def _build_target(self, arm: int, policy: RowPolicy | None, mask: np.ndarray) -> _Target:
        """Return `policy` on the rows in `mask`. Without one, only the rows of `arm` count."""
        mixture = self._mixture
        if policy and self._exposure:
            weight, gradient = self._exposure.compute_weights(policy, mask, self._residual)
            fill_weight = mixture.compute_fill_weights(policy.list_length) * mask
            return _Target(weight, self._prediction * fill_weight, gradient)
        weight = mixture.compute_own_weights(arm) * mask
        if not self._model.is_per_item:
            return _Target(weight, self._prediction * mask)
        if mixture.lengths.is_irregular[arm]:
            return self._build_irregular_target(arm, weight, mask)
        lengths = mixture.compute_declared_lengths(arm)
        is_undeclared = self._block.position >= lengths  # no other row stands for these
        fill_weight = np.where(is_undeclared, weight, mixture.compute_fill_weights(lengths) * mask)
        return _Target(weight, self._prediction * fill_weight)

    def _build_irregular_target(self, arm: int, weight: np.ndarray, mask: np.ndarray) -> _Target:
        """Other arms' rows don't say which positions `arm` fills, so predict whole requests."""
        mixture, model, block = self._mixture, self._model, self._block
        examination = 1 if model.examination is None else model.examination
        request_mean = model.mean * (mixture.lengths.rows_per_request[arm] * examination).sum()
        requests = mixture.sample_weight * block.request_shares * model.compute_user_levels(block)
        control = request_mean * requests * (mixture.compute_regular_weights() * mask - weight)
        # The control variate's expectation is 0 under any curve, so it adds no gradient.
        gradient = -np.bincount(block.position, control, mixture.position_count)
        return _Target(weight, weight * self._prediction + control, gradient)

    def _weight_shared_items(self, arm: int) -> tuple[_Target, _Target]:
        """Weight both groups to the smaller of their two exposures of each item."""
        mixture, exposure = self._mixture, self._exposure
        if not exposure:
            unused = _Target(np.zeros(len(self._values)), np.zeros(len(self._values)))
            return unused, unused
        share, is_production = (
            mixture.get_shares(PRODUCTION_INDEX),
            self._block.arm == PRODUCTION_INDEX,
        )
        production = self._production_exposure
        if arm == ALL_ARMS:
            group_share, is_in_group = 1 - share, ~is_production
            group = (exposure.marginals @ exposure.position_exposure - share * production).clip(0)
        else:
            group_share, is_in_group = mixture.get_shares(arm), self._block.arm == arm
            group = group_share * exposure.compute_exposure(mixture.pooled[arm])
        shared = np.minimum(divide_or_zero(group, group_share), production) * mixture.is_pooled_row
        production_weight = divide_or_zero(shared * is_production, share * production)
        prediction = production_weight * self._prediction
        return (
            _Target(divide_or_zero(shared * is_in_group, group), prediction),
            _Target(production_weight, prediction),
        )

    @cached_property
    def _production_exposure(self) -> np.ndarray:
        assert self._exposure
        return self._exposure.compute_exposure(self._mixture.pooled[PRODUCTION_INDEX])


def _add_targets(first: _Target, second: _Target) -> _Target:
    """Return the policy that is each of the two on its own rows."""
    return _Target(*map(add, first, second, strict=True))


def _get_score_term(position: int, response: str) -> Term:
    return Term(f"score {position}", response=response)


def _list_comparisons(mixture: ArmMixture) -> list[Comparison]:
    """Each contender against the baseline comes first."""
    block = mixture.block
    comparisons = [Comparison(arm) for arm in range(1, len(block.served))]
    if PRODUCTION_INDEX in mixture.pooled:
        comparisons += [Comparison(arm, "reference") for arm in block.references]
        comparisons += [Comparison(arm, "users") for arm in mixture.pooled]
    return comparisons


def _accumulate_block(
    mixture: ArmMixture, models: Mapping[str, ResponseModel], impression_metrics: Collection[str]
) -> _Statistics:
    block = mixture.block
    accumulators = {name: _ResponseAccumulator(mixture, model) for name, model in models.items()}
    # Every policy's responses are divided by production's impressions: an empty position earns 0.
    fill_weights = mixture.compute_fill_weights(mixture.compute_declared_lengths(PRODUCTION_INDEX))
    counts = {
        metric: values * fill_weights if metric in impression_metrics else values
        for metric, values in block.counts.items()
    }
    by_user, by_response, gains = {}, {}, []
    for comparison in _list_comparisons(mixture):
        mask = mixture.get_shares(comparison.arm) > 0  # a contender is judged on its own days
        row_weights = mixture.sample_weight * mask
        columns = {ROWS: block.sum_by_user(row_weights)} | {
            Term(_COUNT, response=metric): block.sum_by_user(row_weights * values)
            for metric, values in counts.items()
        }
        for name, accumulator in accumulators.items():
            response_columns, sums = accumulator.accumulate(comparison)
            columns |= response_columns
            by_response[comparison, name] = sums
        gains.append(columns[Term(_GAIN, response=next(iter(models)))])
        by_user[comparison] = ClusteredSums.from_user_sums(
            list(columns), np.stack(list(columns.values()))
        )
    information = {name: entry.information for name, entry in accumulators.items() if entry.scores}
    contender_gains = np.stack(gains[: len(block.served) - 1])
    return _Statistics(by_user, by_response, information, contender_gains @ contender_gains.T)


class ScreeningEstimator:
    """Reads `blocks` once, and then estimates any comparison.

    `impression_metrics` are those whose denominator is the number of impressions.
    """

    def __init__(
        self,
        blocks: Iterable[ScreeningBlock],
        allocation: Allocation,
        lengths: ListLengths,
        models: Mapping[str, ResponseModel],
        impression_metrics: Collection[str],
    ) -> None:
        self._models = models
        mixtures = (ArmMixture(block, allocation, lengths) for block in blocks)
        self._statistics = reduce(
            add, (_accumulate_block(mixture, models, impression_metrics) for mixture in mixtures)
        )

    def estimate_effect(
        self, comparison: Comparison, name: str, metric: Metric, responses: Sequence[str]
    ) -> ScreeningEffect | None:
        """Return the uplift on the metric `name`, with no interval yet; None if it is undefined."""
        sums = self._statistics.by_user.get(comparison)
        if not (sums and sums.row_count):
            return None
        gains = [self._estimate_gain(comparison, response) for response in responses]
        levels = [sums.compute_mean(Term(_LEVEL, response=response)) for response in responses]
        if metric.ratio:
            denominator, new_denominator = levels[1], levels[1] + gains[1][0]
        else:
            denominator = new_denominator = sums.compute_mean(Term(_COUNT, response=name))
        if not (denominator.value and new_denominator.value):
            return None
        value, baseline = (levels[0] + gains[0][0]) / new_denominator, levels[0] / denominator
        uplift = value - baseline
        # The derivative in a ratio's denominator is that in its numerator, times minus the ratio.
        extra_variance = sum(
            variance * (factor / new_denominator.value) ** 2
            for (_, variance), factor in zip(gains, (1, value.value), strict=False)
        )
        totals = [self._statistics.by_response[comparison, response] for response in responses]
        return ScreeningEffect(
            metric=name,
            uplift=uplift.value,
            baseline=baseline.value,
            standard_error=math.sqrt(uplift.variance + extra_variance),
            degrees_of_freedom=_count_effective_users(totals[0]),
            is_pooled=all(self._models[response].examination is not None for response in responses),
            has_few_responses=min(entry.response_count for entry in totals) < MIN_RESPONSES,
        )

    def compute_correlations(self) -> np.ndarray:
        """Return the correlations of the contenders' estimates, whose means are negligible."""
        products = self._statistics.gain_products
        deviations = np.sqrt(np.maximum(products.diagonal(), 1e-300))
        correlations = products / deviations / deviations[:, None]
        np.fill_diagonal(correlations, 1)
        return correlations

    def compute_response_shares(self, comparison: Comparison, response: str) -> np.ndarray:
        """Return, by arm, its rows' weighted responses in the gain, relative to the baseline."""
        sums = self._statistics.by_user[comparison]
        level = abs(sums.compute_mean(Term(_LEVEL, response=response)).value) * sums.row_count
        return self._statistics.by_response[comparison, response].totals_by_arm / (level or 1)

    def estimate_arm_differences(self, response: str) -> dict[int, UpliftEstimate]:
        """Return the relative differences from production's users in `response`, on shared items.

        The keys are arm indices and ALL_ARMS, except those with few responses.
        """
        differences = {}
        for comparison, sums in self._statistics.by_user.items():
            totals = self._statistics.by_response[comparison, response]
            if comparison.against != "users" or totals.response_count < MIN_RESPONSES:
                continue
            gain, extra_variance = self._estimate_gain(comparison, response)
            standard_error = math.sqrt(gain.variance + extra_variance)
            estimate = UpliftEstimate(gain.value, standard_error, _count_effective_users(totals))
            if (level := sums.compute_mean(Term(_LEVEL, response=response)).value) > 0:
                differences[comparison.arm] = estimate.scale(1 / level)
        return differences

    def _estimate_gain(
        self, comparison: Comparison, response: str
    ) -> tuple[LinearizedValue, float]:
        """Return the change in `response` as a mean over rows, and its variance beyond the users'.

        One Newton step moves it to the examination curve that fits all the rows.
        """
        sums, model = self._statistics.by_user[comparison], self._models[response]
        totals = self._statistics.by_response[comparison, response]
        gain = sums.compute_mean(Term(_GAIN, response=response))
        extra_variance = max(totals.implied_variance / sums.row_count**2 - gain.variance, 0)
        if model.prior_deviation is None:
            return gain, extra_variance
        prior = model.prior_precision * np.eye(len(totals.gradient))
        hessian = self._statistics.information[response] + prior
        slopes = np.linalg.solve(hessian, totals.gradient - totals.gradient.mean())
        for position, slope in enumerate(slopes):
            gain += sums.compute_mean(_get_score_term(position, response)) * float(slope)
        gain -= float(slopes @ prior @ model.prior_deviation) / sums.row_count
        return gain, extra_variance + float(slopes @ prior @ slopes) / sums.row_count**2


def _count_effective_users(totals: _ResponseSums) -> float:
    """Return Satterthwaite's degrees of freedom, which a few heavy users in an arm make small."""
    squares, fourth_powers = totals.leverage_moments
    return max(float(squares**2 / fourth_powers), 1) if fourth_powers else 1
