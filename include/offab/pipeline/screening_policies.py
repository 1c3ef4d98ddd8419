"""Reads policies onto a block whose actions are only those that a screening test needs."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from offab.config.evaluation import PRODUCTION
from offab.config.policies import KeyedPolicy
from offab.pipeline.evaluation_inputs import EvaluationInputs
from offab.pipeline.policy_join import PolicyJoiner
from offab.propensity.actions import ActionSpace
from offab.propensity.block import Block
from offab.propensity.contexts import Contexts
from offab.propensity.joined_policy import JoinedPolicy
from offab.propensity.logging_policy import Baseline
from offab.propensity.mixture import Mixture
from offab.propensity.policy import AlignedPolicy, PolicyPropensities
from offab.propensity.reference import ProductionRanking


class BlockPolicies:
    """The actions are the logged items, what `shown_by` may show, and a softmax production's pools.

    A policy that has no pool for a context falls back to production there, as serving must.
    """

    def __init__(
        self,
        inputs: EvaluationInputs,
        contexts: Contexts,
        production_name: str = PRODUCTION,
        shown_by: Iterable[str] = (),
    ) -> None:
        self._policies = inputs.settings.production_policies | inputs.valid_candidates
        self._joiner, self._context_count = PolicyJoiner(inputs, contexts), len(contexts)
        production = self._join_policy(production_name)
        has_ranking = getattr(production and production.distribution, "epsilon", 0) is None
        actions = ActionSpace.from_policies(
            contexts, [production] if production and has_ranking else []
        )
        actions = actions.add_candidates(filter(None, map(self._join_policy, shown_by)))
        self.block = Block.from_actions(contexts, actions, inputs.log.position_count)
        self.production = self._compute_propensities(production) if production else None

    def read_policy(self, name: str) -> PolicyPropensities | None:
        """Return None if the run lacks the policy, or knows it only on the logged rows."""
        joined = self._join_policy(name)
        return self._compute_propensities(joined) if joined else None

    @cached_property
    def production_ranking(self) -> ProductionRanking | None:
        """None unless production samples by softmax or in proportion."""
        if not self.production:
            return None
        is_defined = np.ones(self._context_count, bool)
        baseline = Baseline(
            np.ones(len(self.block.rows)), is_defined, Mixture.from_policy(self.production)
        )
        return ProductionRanking.from_baseline(baseline)

    def _join_policy(self, name: str) -> JoinedPolicy | None:
        if not isinstance(policy := self._policies.get(name), KeyedPolicy):
            return None
        policy = policy.model_copy(update={"fallback": policy.fallback or PRODUCTION})
        return self._joiner.join_policy(name, policy, np.ones(self._context_count, bool))

    def _compute_propensities(self, joined: JoinedPolicy) -> PolicyPropensities:
        entries = self.block.actions.locate_entries(joined)
        return PolicyPropensities.from_policy(AlignedPolicy(self.block, joined, entries))
