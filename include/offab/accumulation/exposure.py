"""A policy's weights by item, its direct-method value, and the mass that the weights don't cover.

An item's per-position weight is b / a. Its pooled weight, under the position-based model, is
sum(b t) / sum(a t) over the positions, where t is `ExaminationModel.exposure`.
"""

from dataclasses import dataclass, replace

import numpy as np

from offab.accumulation import exposure_kernels
from offab.accumulation.logging_tables import LoggingTables, invert_propensities
from offab.accumulation.plan import ResponsePlan
from offab.accumulation.row_weights import RowWeights
from offab.accumulation.statistics import UncoveredMass
from offab.propensity.policy import MIN_ROUNDED_MASS, PolicyPropensities
from offab.reward.summary import ExaminationModel
from offab.stats.constants import DIAGNOSTIC_CAP

_MASS_TOLERANCE = 1e-4  # the rounding error of a sum of probabilities in float32
_MIN_KNOWN_MASS = 0.01  # below it, a policy's known items say too little about its unseen ones


@dataclass(frozen=True, eq=False)
class ExposureResult:
    """The output of `ExposureCalculator` for one policy."""

    rows: RowWeights
    per_position_weight: np.ndarray  # by non-zero row: b / a, whether or not the gate pools
    expected_relevance: np.ndarray  # (contexts, positions): dm before the examination factor
    expected_capped_weight: np.ndarray  # (contexts, positions): z, the sum of min(b, cap a)
    checked_capped_weight: np.ndarray  # the same at DIAGNOSTIC_CAP, in place of estimators.cap
    uncovered: UncoveredMass


class ExposureCalculator:
    """Compares policies with the logging policy, under one reward model."""

    def __init__(
        self,
        logging: LoggingTables,
        examination: ExaminationModel,
        weight_totals: np.ndarray,
        plan: ResponsePlan,
        reported_cap: float,
    ) -> None:
        """`weight_totals` is the (contexts, positions) row weight."""
        block = self._block = logging.policy.block
        self._logging = logging
        self._weight_totals, self._context_weights = weight_totals, weight_totals.sum(axis=1)
        self._is_pooled = plan.estimator == "dr_pooled"
        self._caps, self._reported_cap = np.array(plan.caps, np.float32), reported_cap
        self._examination = examination.by_position
        self._position_exposure = examination.exposure.astype(np.float32)
        self._logging_exposure = logging.policy.action_marginals @ self._position_exposure
        row_exposure = self._logging_exposure[block.actions.index_by_row].astype(np.float64)
        if logging.draw_counts.any():  # the logged slate counts as one more draw
            draw_counts = logging.draw_counts[block.contexts.index_by_row]
            total = row_exposure * draw_counts + self._position_exposure[block.rows.position]
            row_exposure = np.where(draw_counts > 0, total / (draw_counts + 1), row_exposure)
        self._inverse_exposures = invert_propensities(row_exposure)
        self._row_actions = block.actions.index_by_row.astype(np.uint32)
        self._positions = block.rows.position.astype(np.uint16)

    def compute_exposure(
        self,
        policy: PolicyPropensities,
        action_relevance: np.ndarray,
        default_relevance: np.ndarray,
    ) -> ExposureResult:
        """`default_relevance`, by context and position, is imputed where nothing else is known."""
        support, logging = policy.support, self._logging
        (relevance, known_mass, checked_mass), exposures = self._sum_support(
            policy, action_relevance, logging.is_in_pool
        )
        capped_mass = checked_mass
        if self._reported_cap != DIAGNOSTIC_CAP:
            (_, _, capped_mass), _ = self._sum_support(
                policy, action_relevance, logging.is_in_pool, self._reported_cap
            )
        covered_value, uncovered_exposure, bucket_values = self._sum_uncovered(
            policy, action_relevance, exposures
        )
        uncovered = UncoveredMass(
            uncovered_exposure / self._position_exposure.sum(),
            bucket_values.sum(axis=1),
            np.abs(bucket_values),
        )
        if (policy.mass - known_mass).max() > _MASS_TOLERANCE:
            relevance, uncovered = self._add_unseen_items(
                policy, action_relevance, relevance, known_mass, default_relevance, uncovered
            )
        if policy.mass.min() < MIN_ROUNDED_MASS:
            uncovered = self._add_empty_positions(uncovered, policy, default_relevance)
        nonzero_rows, (per_position, pooled, contrast) = exposure_kernels.compute_row_weights(
            self._row_actions,
            self._positions,
            support.index_by_action,
            support.entries,
            policy.marginals,
            exposures,
            logging.inverse_propensities,
            self._inverse_exposures,
            np.float32(DIAGNOSTIC_CAP),
        )
        direct_value = relevance * self._examination
        weight = pooled if self._is_pooled else per_position
        rows = RowWeights(nonzero_rows, weight, contrast, direct_value, covered_value)
        return ExposureResult(rows, per_position, relevance, capped_mass, checked_mass, uncovered)

    def _sum_support(
        self,
        policy: PolicyPropensities,
        action_relevance: np.ndarray,
        action_mask: np.ndarray,
        cap: float = DIAGNOSTIC_CAP,
    ) -> tuple[np.ndarray, np.ndarray]:
        support = policy.support
        return exposure_kernels.sum_support(
            support.offsets,
            support.actions,
            support.entries,
            policy.marginals,
            self._logging.policy.action_marginals,
            action_mask,
            action_relevance,
            self._position_exposure,
            np.float32(cap),
            None if self._is_pooled else self._caps,
        )

    def _sum_uncovered(
        self, policy: PolicyPropensities, action_relevance: np.ndarray, exposures: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return exposure_kernels.sum_uncovered_exposure(
            policy.support.offsets,
            policy.support.actions,
            exposures,
            self._logging_exposure,
            action_relevance,
            self._logging.item_buckets,
            self._context_weights,
            self._caps if self._is_pooled else None,
        )

    def _add_unseen_items(
        self,
        policy: PolicyPropensities,
        action_relevance: np.ndarray,
        pool_relevance: np.ndarray,
        pool_mass: np.ndarray,
        default_relevance: np.ndarray,
        uncovered: UncoveredMass,
    ) -> tuple[np.ndarray, UncoveredMass]:
        """Return the expected relevance and `uncovered`, with the items outside the logging pool.

        Those that are actions get the reward model's prediction. The rest of the probability is
        *unlisted*, and gets the mean relevance of the policy's other items.
        """
        (outside_relevance, outside_mass, _), exposures = self._sum_support(
            policy, action_relevance, ~self._logging.is_in_pool
        )
        bucket_values = np.abs(self._sum_uncovered(policy, action_relevance, exposures)[2])
        relevance, mass = pool_relevance + outside_relevance, pool_mass + outside_mass
        unlisted_mass = policy.mass - mass
        unlisted_mass[unlisted_mass < _MASS_TOLERANCE] = 0
        unlisted_relevance = unlisted_mass * np.divide(
            relevance, mass, out=default_relevance.copy(), where=mass > _MIN_KNOWN_MASS
        )
        unseen_relevance = outside_relevance + unlisted_relevance
        return relevance + unlisted_relevance, replace(
            uncovered,
            value_by_item_bucket=uncovered.value_by_item_bucket + bucket_values,
            unseen_mass=self._sum_over_rows(outside_mass + unlisted_mass),
            unseen_value=self._sum_over_rows(unseen_relevance * self._examination),
            unlisted_mass=self._sum_over_rows(unlisted_mass),
            unlisted_value=self._sum_over_rows(unlisted_relevance * self._examination),
        )

    def _sum_over_rows(self, values: np.ndarray) -> float:
        return float(np.vdot(self._weight_totals, values))

    def _add_empty_positions(
        self, uncovered: UncoveredMass, policy: PolicyPropensities, default_relevance: np.ndarray
    ) -> UncoveredMass:
        mass = policy.fallback.apply(policy.mass, 1.0)
        empty_rows = self._weight_totals * (1 - mass) * (mass < MIN_ROUNDED_MASS)
        forgone_value = float(np.vdot(empty_rows, default_relevance * self._examination))
        return replace(uncovered, empty_rows=float(empty_rows.sum()), forgone_value=forgone_value)
