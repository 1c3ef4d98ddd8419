"""Production on a block: the logging policy, which wrote the log, and the baseline to beat.

There is one class for each degree of knowledge, and `build_logging_policy` selects it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self, override

import numpy as np

from offab.metrics.columns import Level
from offab.policies.distributions import ScoreDistribution, TabularDistribution
from offab.propensity.arms import MIN_PROPENSITY, Arms
from offab.propensity.block import Block
from offab.propensity.logged import LoggedPropensities
from offab.propensity.logging_spec import LoggingKind
from offab.propensity.mixture import Mixture, MixtureComponent
from offab.propensity.policy import AlignedPolicy, PolicyPropensities
from offab.propensity.slate_weights import LoggedSlates
from offab.propensity.traffic import TrafficAllocation, compute_greedy_weights


@dataclass(frozen=True, eq=False)
class Baseline:
    """What the uplifts are measured against: production's main arm, without its exploration."""

    row_weights: np.ndarray  # its importance weights, by item and position
    is_defined: np.ndarray  # by context
    mixture: Mixture | None = None  # None if only `row_weights` is known
    propensities: PolicyPropensities | None = None  # `mixture`, as one policy
    is_logging_policy: bool = False

    @classmethod
    def from_logging_policy(
        cls, mixture: Mixture, row_propensities: np.ndarray, action_marginals: np.ndarray
    ) -> Baseline:
        is_defined = np.ones(len(mixture.block.contexts), bool)
        row_weights = (row_propensities > 0) * 1.0
        return cls(
            row_weights, is_defined, mixture, mixture.merge_components(action_marginals), True
        )


@dataclass(frozen=True, eq=False)
class LoggingPolicy(ABC):
    """The denominator of the importance weights, on one block."""

    arms: Arms
    row_propensities: np.ndarray  # 0 on a row that the policy can't explain
    action_marginals: np.ndarray  # (actions, positions), float32; zeros if they aren't known
    baseline: Baseline

    @property
    def block(self) -> Block:
        return self.arms.block

    def compute_pool_mask(self) -> np.ndarray:
        """Return, by action, whether the policy could show the item; True if that isn't known."""
        return np.ones(len(self.block.actions), bool)

    @abstractmethod
    def compute_draw_counts(self) -> np.ndarray:
        """Return, by context, the Monte Carlo draws behind the marginals; 0 if they are exact."""

    @abstractmethod
    def compute_slate_log_probabilities(
        self, slates: LoggedSlates, level: Level | None
    ) -> np.ndarray:
        """Return the policy's result of `LoggedSlates.compute_log_probabilities`."""


@dataclass(frozen=True, eq=False)
class MarginalLogging(LoggingPolicy):
    """A logging policy with marginals for every action, whether declared or estimated."""

    mixture: Mixture

    @classmethod
    def from_mixture(
        cls,
        arms: Arms,
        mixture: Mixture,
        row_propensities: np.ndarray,
        baseline: Baseline | None = None,
    ) -> Self:
        """By default the policy is its own baseline."""
        marginals = mixture.compute_action_marginals()
        baseline = baseline or Baseline.from_logging_policy(mixture, row_propensities, marginals)
        return cls(arms, row_propensities, marginals, baseline, mixture)

    @override
    def compute_draw_counts(self) -> np.ndarray:
        return self.mixture.compute_draw_counts()

    def _make_surrogate(self, mixture: Mixture) -> Self:
        row_propensities = np.maximum(mixture.compute_row_propensities(), MIN_PROPENSITY)
        return self.from_mixture(self.arms, mixture, row_propensities)


class KnownLogging(MarginalLogging):
    """Every arm is declared, so the marginals are exact or sampled from the true policy."""

    @classmethod
    def from_arms(cls, arms: Arms, traffic: TrafficAllocation) -> KnownLogging:
        block, arm_shares = arms.block, _choose_arm_shares(arms, traffic)
        components, row_propensities = [], np.zeros(len(block.rows))
        for arm, shares in arm_shares.items():
            components.append(MixtureComponent(arms.propensities[arm], shares))
            row_shares = shares.take(block.contexts.index_by_row)
            row_propensities += arms.compute_arm_propensities(arm) * row_shares
        mixture = Mixture(block, components)
        greedy, is_defined = _build_baseline_mixture(arms, traffic.baseline_arm)
        if len(components) == 1 and greedy.components[0][0] is components[0][0]:
            return cls.from_mixture(arms, mixture, row_propensities)
        weights = divide_or_zero(greedy.compute_row_propensities(), row_propensities)
        baseline = Baseline(weights, is_defined, greedy, greedy.merge_components())
        return cls.from_mixture(arms, mixture, row_propensities, baseline)

    def make_softmax_surrogate(self) -> KnownLogging:
        """Return a softmax over each top-k arm's scores, for the reported estimators."""
        components = [
            MixtureComponent(propensities.to_softmax(), shares)
            for propensities, shares in self.mixture.components
        ]
        return self._make_surrogate(Mixture(self.block, components))

    @override
    def compute_pool_mask(self) -> np.ndarray:
        if self.arms.spec.has_known_pools:
            return self.mixture.compute_pool_mask()
        return super().compute_pool_mask()

    @override
    def compute_slate_log_probabilities(
        self, slates: LoggedSlates, level: Level | None
    ) -> np.ndarray:
        return slates.compute_log_probabilities(self.mixture, level)


class UnknownLogging(MarginalLogging):
    """Only the impressions are known, so the marginals are their empirical frequencies."""

    @classmethod
    def from_arms(cls, arms: Arms) -> UnknownLogging:
        block, rows = arms.block, arms.block.rows
        totals = block.sum_by_context_position(rows.sample_weight).ravel()
        frequencies = np.bincount(
            block.actions.index_by_row * block.position_count + rows.position,
            rows.sample_weight / totals[block.context_position_by_row],
            len(block.actions) * block.position_count,
        ).reshape(-1, block.position_count)
        table = TabularDistribution(block.actions.to_pools(), frequencies)
        mixture = _to_mixture(AlignedPolicy.from_action_distribution(block, table))
        return cls.from_mixture(arms, mixture, mixture.compute_row_propensities())

    def make_learned_surrogate(self, action_scores: np.ndarray) -> UnknownLogging:
        """Return a softmax over a model's scores, for the reported estimators."""
        block = self.block
        softmax = ScoreDistribution(
            block.actions.to_pools(), action_scores, block.position_count, None
        )
        policy = AlignedPolicy.from_action_distribution(block, softmax)
        return self._make_surrogate(_to_mixture(policy))

    @override
    def compute_slate_log_probabilities(
        self, slates: LoggedSlates, level: Level | None
    ) -> np.ndarray:
        """Each logged slate is taken to have been certain."""
        return np.zeros(len(self.block.rows))


class LoggedPropensityLogging(LoggingPolicy):
    """Some arm's propensities are a log column, so the policy is known on the logged rows only."""

    @classmethod
    def from_arms(cls, arms: Arms, traffic: TrafficAllocation) -> LoggedPropensityLogging:
        block, row_propensities = arms.block, arms.compute_declared_propensities()
        weights, is_defined = np.ones(len(block.rows)), np.ones(len(block.contexts), bool)
        if traffic.is_logged_greedy:
            weights = compute_greedy_weights(row_propensities)
        if traffic.arm_shares:
            shares = traffic.get_context_shares(traffic.baseline_arm, block.contexts)
            context_weights = divide_or_zero(arms.served[traffic.baseline_arm], shares)
            weights, is_defined = context_weights[block.contexts.index_by_row], shares > 0
            main_arm = arms.propensities.get(traffic.baseline_arm)
            if main_arm and (greedy := main_arm.remove_exploration()) is not main_arm:
                weights *= divide_or_zero(greedy.compute_row_propensities(), row_propensities)
        marginals = np.zeros((len(block.actions), block.position_count), np.float32)
        return cls(arms, row_propensities, marginals, Baseline(weights, is_defined))

    @override
    def compute_draw_counts(self) -> np.ndarray:
        return np.zeros(len(self.block.contexts), np.int64)

    @override
    def compute_slate_log_probabilities(
        self, slates: LoggedSlates, level: Level | None
    ) -> np.ndarray:
        policy = LoggedPropensities.from_values(self.block.contexts, self.row_propensities)
        return slates.compute_log_probabilities(policy, level)


def build_logging_policy(arms: Arms, traffic: TrafficAllocation) -> LoggingPolicy:
    """Return the logging policy and the baseline of the arms' block.

    Raises:
        InputError: An arm can't have shown a row that it served.
    """
    match arms.spec.kind:
        case LoggingKind.RANDOMIZED | LoggingKind.TOP_K:
            return KnownLogging.from_arms(arms, traffic)
        case LoggingKind.LOGGED:
            return LoggedPropensityLogging.from_arms(arms, traffic)
        case LoggingKind.UNKNOWN:
            return UnknownLogging.from_arms(arms)


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the ratio, or 0 where `denominator` isn't positive: such a row has no weight."""
    return np.divide(numerator, denominator, out=np.zeros(denominator.shape), where=denominator > 0)


def _to_mixture(policy: AlignedPolicy) -> Mixture:
    return Mixture.from_policy(PolicyPropensities.from_policy(policy))


def can_mix_arms(arms: Arms, traffic: TrafficAllocation) -> bool:
    """Return whether a random assignment would make the logging policy the mixture of its arms.

    A deterministic arm has no randomness except the assignment of users to it. The mixture needs
    one such arm, and a pool for each arm in every context.
    """
    policies = arms.propensities
    if len(arms.served) < 2 or arms.spec.kind is LoggingKind.LOGGED:
        return False
    if all(
        policy.is_random and not policy.policy.shows_only_top_items for policy in policies.values()
    ):
        return False
    contexts = arms.block.contexts
    return all(
        (policy.policy.pool_indices[traffic.get_context_shares(arm, contexts) > 0] >= 0).all()
        for arm, policy in policies.items()
    )


def _choose_arm_shares(arms: Arms, traffic: TrafficAllocation) -> dict[str, np.ndarray]:
    """Return each arm's mixture weight by context: its traffic share, or else whether it served."""
    if traffic.is_assignment_random and can_mix_arms(arms, traffic):
        return {arm: traffic.get_context_shares(arm, arms.block.contexts) for arm in arms.served}
    return {arm: served * 1.0 for arm, served in arms.served.items()}


def _build_baseline_mixture(arms: Arms, baseline_arm: str) -> tuple[Mixture, np.ndarray]:
    """Return the baseline, and a mask of the contexts in which it is defined.

    In a context for which `baseline_arm` has no pool, the baseline is the arm that served it. If
    that arm only explores, the context has no baseline.
    """
    has_pool = arms.propensities[baseline_arm].policy.pool_indices >= 0
    masks = {baseline_arm: has_pool} | {
        arm: arms.served[arm] & ~has_pool
        for arm, arm_spec in arms.spec.arms.items()
        if arm != baseline_arm and not arm_spec.only_explores
    }
    components = [
        MixtureComponent(arms.propensities[arm].remove_exploration(), mask * 1.0)
        for arm, mask in masks.items()
        if arm == baseline_arm or mask.any()
    ]
    return Mixture(arms.block, components), np.any(list(masks.values()), axis=0)
