"""The outputs of the preparation steps, from which the fitting and the accumulation start."""

from dataclasses import dataclass, field
from pathlib import Path

from offab.config.evaluation import PRODUCTION
from offab.config.policies import (
    KeyedPolicy,
    LoggedPolicy,
    MultiPolicyProduction,
    Policy,
    SamplingSettings,
    ThompsonPolicy,
    UniformPolicy,
)
from offab.config.project import ProjectSettings
from offab.policies.staged import StagedTable
from offab.propensity.logging_spec import ArmSpec, LoggingKind, LoggingSpec
from offab.storage.files import Directory
from offab.storage.partitioning import LogLayout


@dataclass(frozen=True)
class EvaluationInputs:
    """A run's settings, extracted log and staged tables."""

    root: Path
    work_directory: Directory
    settings: ProjectSettings
    candidates: dict[str, Policy]
    log: LogLayout
    staged: dict[str, StagedTable]  # production's policies, the candidates, and the side tables
    has_request_contexts: bool = False  # see `FittedModels`
    baseline_arm: str | None = None  # see `TrafficAllocation`; None until that is measured
    logging: LoggingSpec = field(init=False)

    def __post_init__(self) -> None:
        spec = _build_logging_spec(self.settings, self.log, self.staged)
        object.__setattr__(self, "logging", spec)

    def get_staging_errors(self) -> dict[str, str]:
        """Return a new dict with the error of each candidate whose staging failed."""
        return {name: error for name in self.candidates if (error := self.staged[name].error)}

    @property
    def valid_candidates(self) -> dict[str, Policy]:
        """Those that were staged without an error."""
        candidates = self.candidates.items()
        return {name: policy for name, policy in candidates if not self.staged[name].error}

    @property
    def candidates_with_pools(self) -> dict[str, Policy]:
        """The valid candidates whose probabilities are known beyond the logged rows."""
        candidates = self.valid_candidates.items()
        return {name: policy for name, policy in candidates if not isinstance(policy, LoggedPolicy)}

    def list_secondary_top_k_arms(self) -> list[str]:
        """Return the top-k arms besides the baseline. Only the items that they show are actions."""
        policies = self.settings.production_policies
        if len(policies) < 2:
            return []
        return [
            name for name in policies if name != self.baseline_arm and _is_top_k(policies[name])
        ]

    def list_candidates_with_own_pools(self) -> list[str]:
        """Return those whose pools may hold items that aren't among the logging policy's actions.

        Policies with equal pools share their staged files, and then differ only by `fallback`.
        """
        policies, secondary = self.settings.production_policies, self.list_secondary_top_k_arms()
        shared = [
            (self.staged[name].files, policy.fallback)
            for name, policy in policies.items()
            if isinstance(policy, KeyedPolicy) and name not in secondary
        ]
        return [
            name
            for name, policy in self.candidates_with_pools.items()
            if isinstance(policy, KeyedPolicy)
            and (self.staged[name].files, policy.fallback) not in shared
        ]


def _build_logging_spec(
    settings: ProjectSettings, log: LogLayout, staged: dict[str, StagedTable]
) -> LoggingSpec:
    production, policies = settings.production, settings.production_policies
    if not policies:
        kind = LoggingKind.UNKNOWN
    elif any(isinstance(policy, LoggedPolicy) for policy in policies.values()):
        kind = LoggingKind.LOGGED
    elif all(map(_is_top_k, policies.values())):
        kind = LoggingKind.TOP_K
    else:
        kind = LoggingKind.RANDOMIZED
    # A table no longer than a slate, with no sampling, holds only the items that were shown.
    has_known_pools = kind is not LoggingKind.LOGGED and any(
        staged[name].mean_pool_size > log.position_count or _is_sampled_at_random(policy)
        for name, policy in policies.items()
    )
    arm_column = declared_baseline = None
    if isinstance(production, MultiPolicyProduction):
        arm_column = production.column
        declared_baseline = production.baseline and f"{PRODUCTION}/{production.baseline}"
    return LoggingSpec(
        kind=kind,
        arms={name: _build_arm_spec(name, policy) for name, policy in policies.items()},
        arm_column=arm_column,
        declared_baseline=declared_baseline,
        has_known_pools=has_known_pools,
        allows_zero_propensity=settings.unavailable is not None,
        position_labels=log.position_labels,
    )


def _build_arm_spec(name: str, policy: Policy) -> ArmSpec:
    is_uniform = isinstance(policy, UniformPolicy)
    return ArmSpec(
        propensity_column=policy.column if isinstance(policy, LoggedPolicy) else None,
        is_uniform=is_uniform,
        only_explores=is_uniform or _explores_every_position(policy),
        source=", ".join([*policy.files, *policy.retrieval_files]) or name,
        key_columns=list(policy.key_columns),
    )


def _explores_every_position(policy: Policy) -> bool:
    return (
        isinstance(policy, SamplingSettings)
        and policy.epsilon == 1
        and not policy.epsilon_positions
    )


def _shows_only_top_items(policy: Policy) -> bool:
    return isinstance(policy, SamplingSettings) and (
        policy.sampling == "top_k" or policy.epsilon == 0
    )


def _is_top_k(policy: Policy) -> bool:
    return _shows_only_top_items(policy) and not getattr(policy, "swap_probability", None)


def _is_sampled_at_random(policy: Policy) -> bool:
    if isinstance(policy, UniformPolicy | ThompsonPolicy):
        return True
    has_sampling = isinstance(policy, SamplingSettings) and policy.sampling is not None
    return has_sampling and not _shows_only_top_items(policy)
