"""Everything that is fitted on a sample of the log, before the whole log is accumulated."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from offab.metrics.columns import MetricDefinitions
from offab.metrics.items import ItemTable
from offab.metrics.responses import Response
from offab.propensity.traffic import TrafficAllocation
from offab.results import RepeatStatus
from offab.reward.rank_normalization import RankNormalizer
from offab.reward.summary import ResponseSummary

if TYPE_CHECKING:  # they import scikit-learn, which is slow to load
    from offab.reward.adjustment import CandidateAdjustment
    from offab.reward.model import RewardModel
    from offab.reward.propensity import LoggingPolicyModel


@dataclass(frozen=True)
class FittedModels:
    """The output of the fit_reward_model step."""

    traffic: TrafficAllocation
    definitions: MetricDefinitions
    item_groups: ItemTable | None  # for the mips estimator
    responses: dict[str, Response]
    summaries: dict[str, ResponseSummary]  # by response
    normalizers: dict[str, RankNormalizer]  # by policy
    shared_policies: list[str]  # those whose scores are features of `models`
    leaking: list[str]  # the candidates whose scores reveal the logged responses
    models: dict[str, RewardModel]  # by item-level response; empty if all candidates are `logged`
    adjustments: dict[tuple[str, str], CandidateAdjustment]  # by (response, candidate)
    logging_policy_model: LoggingPolicyModel | None  # for an unknown logging policy
    # Those of `shared_policies` that aren't policies; see `FeaturePolicies.derived`.
    derived_features: Mapping[str, list[str]]
    repeat_status: RepeatStatus = "untested"
    has_request_contexts: bool = False  # whether each request must be a context of its own

    def list_unsigned_models(self) -> list[str]:
        """Return the responses whose model is a product of factors."""
        return [name for name in self.models if not self.summaries[name].is_signed]
