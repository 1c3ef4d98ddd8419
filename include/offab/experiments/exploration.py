"""What randomizing production would cost, and which uplifts its log could then prove."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from offab.estimation.bias_bounds import compute_position_bias_bound
from offab.policies.distributions import ScoreDistribution, TabularDistribution
from offab.propensity.block import Block
from offab.propensity.logging_policy import LoggingPolicy, divide_or_zero
from offab.propensity.policy import AlignedPolicy, PolicyPropensities
from offab.results import Record
from offab.results.screening import ScreeningPrice
from offab.reward.position_bias import compute_information, is_curve_measured
from offab.reward.predictions import RewardPredictions
from offab.stats.intervals import Z_95
from offab.stats.power import MDE_STANDARD_ERRORS

type Declaration = dict[str, str | int | float | list[int]]

_TEMPERATURES = (0.1, 0.25, 0.5, 1.0, 2.0)  # in standard deviations of the scores
_EPSILONS = (0.01, 0.05, 0.1, 0.25)
_SWAP_PROBABILITIES = (0.05, 0.25)
_LAST_POSITION_EPSILONS = (0.05, 0.25, 1.0)
_MAX_UNCOVERED_VALUE = 0.5  # as a share of the goal; beyond it, no uplift counts as provable


class RandomizationOption(Record):
    """One way to sample from production's scores, or a screening test."""

    policy: Declaration  # the settings to declare and serve; empty for the current ones
    cost: float  # the predicted share of the goal that it loses against the current policy
    # By candidate: the minimum relative uplift that one window of the log could prove, or None.
    detectable: dict[str, float | None]
    # The relative standard error of the last position's examination against the first's, from the
    # log's randomness alone. None if that can't measure it.
    position_bias_error: float | None = None
    screening: ScreeningPrice | None = None  # set if the option is a screening test

    @classmethod
    def from_screening(
        cls, price: ScreeningPrice, candidates: Sequence[str]
    ) -> RandomizationOption:
        """Each contender gets the median contender's detectable uplift, over the whole test."""
        detectable = {
            name: price.detectable_uplift if name in price.candidates else None
            for name in candidates
        }
        policy: Declaration = {"screening_traffic": price.traffic}
        return cls(policy=policy, cost=price.cost, detectable=detectable, screening=price)

    def list_provable(self, uplift: float) -> list[str]:
        """Return the candidates for which it could prove a relative gain of `uplift`."""
        return [
            name for name, value in self.detectable.items() if value is not None and value <= uplift
        ]


def infer_top_k_policy(logging_policy: LoggingPolicy) -> PolicyPropensities:
    """Return a stand-in for a production whose scores aren't known.

    It shows each context's most exposed items in order. Its pool is all of the block's actions,
    which are the logged items and those that the candidates rank.
    """
    block, pools = logging_policy.block, logging_policy.block.actions.to_pools()
    scores = np.exp(TabularDistribution(pools, logging_policy.action_marginals).scores)
    top_k = ScoreDistribution(pools, scores, block.position_count, epsilon=0.0)
    return PolicyPropensities.from_policy(AlignedPolicy.from_action_distribution(block, top_k))


def compute_outside_pool_share(
    production: PolicyPropensities, candidate: PolicyPropensities
) -> float:
    """Return the share of the candidate's probability that no sampling from production can show."""
    in_pool = candidate.compute_action_marginals()[production.policy.score_entries >= 0]
    total = candidate.mass.sum(dtype=np.float64)
    return float(max(1 - in_pool.sum(dtype=np.float64) / total, 0)) if total else 0.0


@dataclass(frozen=True)
class OptionEvaluator:
    """Extrapolates from one block to the whole log.

    Attributes:
        production: A policy with a `ScoreDistribution`.
        predictions: A reward model's, for the goal, whose mean isn't 0.
        position_numbers: The log's number for each position.
    """

    production: PolicyPropensities
    candidates: Mapping[str, PolicyPropensities]
    predictions: RewardPredictions
    include_softmax: bool
    goal_sign: float
    log_row_count: int
    assumed_model_error: float
    position_numbers: Sequence[int]

    def evaluate_options(self) -> list[RandomizationOption]:
        """The first option is the current policy."""
        values, exposure = (
            self._compute_action_values(),
            self.predictions.summary.examination.exposure,
        )
        current_value, options = self.production.compute_action_marginals() @ exposure @ values, []
        for declaration, policy in self._iter_options():
            marginals = policy.compute_action_marginals()
            information = self._predict_information(marginals, values)
            loss = current_value - marginals @ exposure @ values
            option = RandomizationOption(
                policy=declaration,
                cost=self.goal_sign * loss / (abs(current_value) or 1),
                detectable=self._compute_detectable(policy, marginals, values, information),
                position_bias_error=_compute_curve_error(information),
            )
            options.append(option)
        return options

    def _compute_action_values(self) -> np.ndarray:
        """Return each action's value per unit of exposure, as a share of the mean response."""
        block, predictions = self.production.policy.block, self.predictions
        sample_weight = block.rows.sample_weight
        assert predictions.relevance is not None
        context_weights = block.sum_by_context_position(sample_weight).sum(axis=1)
        values = predictions.relevance * context_weights[block.actions.context_indices]
        return values / sample_weight.sum() / abs(predictions.summary.mean)

    def _predict_information(self, marginals: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the `ExaminationModel.information` that the reward model's sample would have."""
        summary = self.predictions.summary
        exposures = marginals * summary.examination.exposure
        totals = exposures.sum(axis=1)
        is_shown = totals > 0
        counts = (np.abs(values) * totals)[is_shown]
        counts *= summary.effective_response_count / (counts.sum() or 1)
        return compute_information(exposures[is_shown] / totals[is_shown, None], counts)

    def _compute_detectable(
        self,
        policy: PolicyPropensities,
        marginals: np.ndarray,
        values: np.ndarray,
        information: np.ndarray,
    ) -> dict[str, float | None]:
        """Return each candidate's minimum provable uplift, if `policy` had written the log."""
        if policy.policy.is_top_k:
            return dict.fromkeys(self.candidates)
        block, summary = policy.policy.block, self.predictions.summary
        examination = replace(summary.examination, information=information)
        squared_error = np.average(self.predictions.residual**2, weights=block.rows.sample_weight)
        relative_variance = squared_error / summary.mean**2 / self.log_row_count
        proof_cap = summary.compute_caps(self.assumed_model_error)[1]
        baseline_marginals = policy.remove_exploration().compute_action_marginals()
        logging, baseline = (
            marginals @ examination.exposure,
            baseline_marginals @ examination.exposure,
        )
        baseline_weights = divide_or_zero(baseline, logging)
        baseline_transfer = values @ baseline_marginals - (values * baseline_weights) @ marginals
        detectable: dict[str, float | None] = {}
        for name, candidate in self.candidates.items():
            target_marginals = candidate.compute_action_marginals()
            target = target_marginals @ examination.exposure
            weights = np.minimum(divide_or_zero(target, logging), proof_cap)
            squared_differences = logging * (weights - baseline_weights) ** 2
            variance = relative_variance * np.abs(values) @ squared_differences
            action_gains = (target - baseline) * values
            variance += _estimate_between_user_variance(block, action_gains, self.log_row_count)
            # Pooling moves value between positions, at the examination curve's error.
            covered_values = values * divide_or_zero(weights * logging, target)
            transfer = covered_values @ target_marginals - (values * weights) @ marginals
            transfer = (transfer - baseline_transfer) * examination.exposure
            variance += (compute_position_bias_bound(transfer, examination, False).high / Z_95) ** 2
            # The probability that is on items outside the block's actions.
            unseen_share = max(1 - target_marginals.sum() / (candidate.mass.sum() or 1), 0)
            uncovered = np.abs(values) @ (target - weights * logging) + unseen_share
            minimum_uplift = MDE_STANDARD_ERRORS * variance**0.5 + uncovered
            detectable[name] = minimum_uplift if uncovered < _MAX_UNCOVERED_VALUE else None
        return detectable

    def _iter_options(self) -> Iterator[tuple[Declaration, PolicyPropensities]]:
        production, distribution = self.production, self.production.policy.distribution
        assert isinstance(distribution, ScoreDistribution)
        yield {}, production
        for relative_temperature in _TEMPERATURES if self.include_softmax else ():
            temperature = float(f"{relative_temperature * distribution.compute_score_std():.3g}")
            softmax = production.to_softmax(relative_temperature)
            yield {"sampling": "softmax", "temperature": temperature}, softmax
        for declaration, greedy in self._iter_greedy_options(distribution.to_top_k()):
            yield declaration, production.with_distribution(greedy)

    def _iter_greedy_options(
        self, top_k: ScoreDistribution
    ) -> Iterator[tuple[Declaration, ScoreDistribution]]:
        for epsilon in _EPSILONS:
            yield (
                {"sampling": "epsilon_greedy", "epsilon": epsilon},
                replace(top_k, epsilon=epsilon),
            )
        if top_k.position_count == 1:
            return
        for probability in _SWAP_PROBABILITIES:
            swapped = replace(top_k, swap_probability=probability)
            yield {"sampling": "top_k", "swap_probability": probability}, swapped
        # A random last item moves no other, so only swaps tell what it would earn higher up.
        is_curve_declared = self.predictions.summary.examination.source == "declared"
        probability = 0.0 if is_curve_declared else _SWAP_PROBABILITIES[-1]
        last_slot = replace(
            top_k, epsilon_slots=(top_k.position_count - 1,), swap_probability=probability
        )
        for epsilon in _LAST_POSITION_EPSILONS:
            declaration: Declaration = {
                "sampling": "epsilon_greedy",
                "epsilon": epsilon,
                "epsilon_positions": [self.position_numbers[-1]],
            }
            if probability:
                declaration["swap_probability"] = probability
            yield declaration, replace(last_slot, epsilon=epsilon)


def _compute_curve_error(information: np.ndarray) -> float | None:
    """Return None unless the randomness links every position to the first."""
    if len(information) == 1 or not is_curve_measured(information):
        return None
    relative_to_first = information[1:, 1:]
    if np.linalg.eigvalsh(relative_to_first).min() < 1e-3:
        return None
    return float(np.sqrt(np.linalg.inv(relative_to_first)[-1, -1]))


def _estimate_between_user_variance(
    block: Block, action_gains: np.ndarray, log_row_count: int
) -> float:
    """Return the variance of the whole log's uplift that is due to users' unequal gains."""
    contexts = block.contexts
    context_gains = block.actions.sum_by_context(action_gains) / contexts.row_counts
    row_gains = context_gains[contexts.index_by_row]
    user_gains = np.add.reduceat(row_gains - row_gains.mean(), block.rows.unit_offsets[:-1])
    return float(user_gains @ user_gains) * len(block.rows) / log_row_count
