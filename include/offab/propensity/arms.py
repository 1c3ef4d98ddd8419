"""The logging policy's arms on a block, and each row's propensity under the arm that served it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from offab.errors import InputError
from offab.kernels import hashing
from offab.policies.distributions import ScoreDistribution
from offab.propensity.block import Block
from offab.propensity.contexts import Contexts
from offab.propensity.logged import get_logged_propensities
from offab.propensity.logging_spec import LoggingSpec, get_arm_label
from offab.propensity.messages import format_pinned_position_remedy
from offab.propensity.policy import AlignedPolicy, PolicyPropensities

# A softmax's probability may underflow. This floor keeps the squared weights finite.
MIN_PROPENSITY = 1e-30


def find_served_contexts(contexts: Contexts, spec: LoggingSpec) -> dict[str, np.ndarray]:
    """Return, by arm, a mask of the contexts that it served.

    Raises:
        InputError: The log names an arm that isn't declared.
    """
    if spec.arm_column is None:
        return {arm: np.ones(len(contexts), bool) for arm in spec.arms}
    codes = contexts.get_codes(spec.arm_column)
    served = {arm: codes == hashing.encode_id(get_arm_label(arm)) for arm in spec.arms}
    if (is_undeclared := ~np.any(list(served.values()), axis=0)).any():
        rows, row = contexts.rows, contexts.first_rows[is_undeclared.argmax()]
        raise InputError(
            f"{rows.table['_source'][row]}: {rows.describe_row(row, [spec.arm_column])} isn't "
            f"among production's policies ({', '.join(map(get_arm_label, spec.arms))}). "
            "Declare it in offab.yaml."
        )
    return served


@dataclass(frozen=True, eq=False)
class Arms:
    """The policies that served a block."""

    block: Block
    spec: LoggingSpec
    served: Mapping[str, np.ndarray]  # by arm: a mask of contexts
    propensities: Mapping[str, PolicyPropensities]  # by arm, except those of kind `logged`

    @classmethod
    def from_policies(
        cls,
        block: Block,
        spec: LoggingSpec,
        served: Mapping[str, np.ndarray],
        policies: Mapping[str, AlignedPolicy],
    ) -> Arms:
        propensities = {
            arm: PolicyPropensities.from_policy(policy) for arm, policy in policies.items()
        }
        return cls(block, spec, served, propensities)

    def compute_context_arm_indices(self) -> np.ndarray:
        """Return, by context, the index in `served` of the arm that served it; 0 with no arms."""
        indices = np.zeros(len(self.block.contexts), np.int64)
        for index, served in enumerate(self.served.values()):
            indices[served] = index
        return indices

    def compute_declared_propensities(self) -> np.ndarray:
        """Return each row's propensity under the arm that served it.

        Raises:
            InputError: That arm can't have shown the row's item.
        """
        contexts, result = self.block.contexts, np.zeros(len(self.block.rows))
        for arm, arm_spec in self.spec.arms.items():
            served = self.served[arm]
            if arm_spec.propensity_column is None:
                result += self.compute_arm_propensities(arm) * served[contexts.index_by_row]
            else:
                result += get_logged_propensities(contexts, arm_spec.propensity_column, served)
        return result

    def compute_arm_propensities(self, arm: str) -> np.ndarray:
        """Return an arm's propensity of every row, also of those that other arms served.

        Raises:
            InputError: The arm can't have shown the item of a row that it served.
        """
        block, policy = self.block, self.propensities[arm].policy
        row_contexts, distribution = block.contexts.index_by_row, policy.distribution
        is_served = self.served[arm].take(row_contexts)
        result = self.propensities[arm].compute_row_propensities()
        if distribution.draw_counts is not None:
            # Counting the logged slate as one more draw makes the inverse propensity finite, and
            # nearly unbiased.
            draw_counts = policy.get_draw_counts()[row_contexts]
            result = np.where(is_served, (result * draw_counts + 1) / (draw_counts + 1), result)
        # A top-k arm's propensities need no floor, so only its served rows of 0 are examined.
        rows = np.flatnonzero(is_served & (result == 0)) if policy.is_top_k else slice(None)
        is_possible = result > 0
        if isinstance(distribution, ScoreDistribution) and len(distribution.scores):
            pool_sizes = distribution.pools.sizes[policy.pool_indices[row_contexts[rows]]]
            entries = policy.score_entries[block.actions.index_by_row[rows]]
            is_in_pool = (entries >= 0) & (distribution.scores[entries] > -np.inf)
            is_possible[rows] = (block.rows.position[rows] < pool_sizes) & is_in_pool
        is_impossible = is_served & ~is_possible
        if is_impossible.any() and not self.spec.allows_zero_propensity:
            raise self._make_zero_propensity_error(arm, is_impossible, is_served)
        if isinstance(distribution, ScoreDistribution) and not distribution.has_full_support:
            return result  # its zeros are exact, and the fit test counts those rows
        return np.maximum(result, MIN_PROPENSITY) * is_possible

    def _make_zero_propensity_error(
        self, arm: str, is_impossible: np.ndarray, is_served: np.ndarray
    ) -> InputError:
        rows, arm_spec, row = self.block.rows, self.spec.arms[arm], int(is_impossible.argmax())
        example = rows.describe_row(row, [*arm_spec.key_columns, "position", "item_id"])
        remedy = (
            "Declare the model and the pools that served this window. Ids are compared as text."
        )
        positions = np.unique(rows.position[is_impossible])
        if len(positions) == 1 < self.block.position_count and is_impossible.sum() > 1:
            remedy = format_pinned_position_remedy(self.spec.position_labels[positions[0]])
        share = max(is_impossible.sum() / is_served.sum(), 0.001)
        return InputError(
            f"{arm_spec.source} gives a production probability of 0 to column 'item_id' on about "
            f"{share:.1%} of the logged rows, so it can't be the policy that showed them. {remedy}"
            f"\nExample: {example}, in {rows.table['_source'][row]}"
        )
