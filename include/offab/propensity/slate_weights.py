"""Probabilities and importance weights of slates, and of their prefixes.

A `level` says what a row's probability covers: its whole request, all its user's requests, or,
if None, the prefix of its slate down to the row (the cascade model). The probability is NaN if
only the policy's marginals are known, and they don't determine it.
"""

from dataclasses import dataclass

import numpy as np

from offab.errors import InputError
from offab.kernels import hashing
from offab.kernels.ragged import locate_items
from offab.metrics.columns import Level, MetricColumns
from offab.policies.distributions import ScoreDistribution
from offab.propensity.logged import LoggedPropensities
from offab.propensity.mixture import Mixture
from offab.propensity.policy import PolicyPropensities

_MAX_LOG_WEIGHT = 69.0  # keeps the squared weights finite


@dataclass(frozen=True, eq=False)
class LoggedSlates:
    """A block's rows, arranged as one slate for each request."""

    columns: MetricColumns
    order: np.ndarray  # the rows, sorted by request and position
    offsets: np.ndarray  # delimits each request in `order`
    has_gap: np.ndarray  # by row: a higher position of its slate isn't logged

    @classmethod
    def from_columns(cls, columns: MetricColumns) -> LoggedSlates:
        positions = columns.rows.position
        order = np.lexsort((positions, columns.request))
        offsets = hashing.find_run_offsets(columns.request[order])
        ranks = np.empty(len(order), np.int64)
        ranks[order] = np.arange(len(order)) - np.repeat(offsets[:-1], np.diff(offsets))
        return cls(columns, order, offsets, positions != ranks)

    def require_complete(self, weight_kind: str) -> None:
        """Raise InputError unless every request's slate is logged with no gap."""
        rows = self.columns.rows
        if not rows.has_column("request_id"):
            raise InputError(f"estimators.weights: {weight_kind} needs the log's request_id.")
        if self.has_gap.any():
            example = rows.describe_row(int(self.has_gap.argmax()), ["request_id", "position"])
            raise InputError(
                f"estimators.weights: {weight_kind} needs each request's whole list, but column "
                f"'position' has a gap. Log every position, or remove the setting."
                f"\nExample: {example}"
            )

    def compute_log_probabilities(
        self, policy: Mixture | LoggedPropensities, level: Level | None
    ) -> np.ndarray:
        """Return, by row, the policy's log probability of what was logged at `level`."""
        if isinstance(policy, LoggedPropensities):
            prefixes = self._infer_prefixes(policy.row_propensities, policy.is_random)
            return self._aggregate_prefixes(prefixes, level)
        total = np.full(len(self.order), -np.inf)
        for propensities, context_shares in policy.components:
            shares = context_shares[policy.block.contexts.index_by_row]
            with np.errstate(divide="ignore", invalid="ignore"):
                prefixes = self._compute_prefixes(propensities)
                term = self._aggregate_prefixes(prefixes, level) + np.log(shares)
                total = np.logaddexp(total, np.where(shares > 0, term, -np.inf))
        return total

    def _aggregate_prefixes(self, prefixes: np.ndarray, level: Level | None) -> np.ndarray:
        prefixes = np.where(self.has_gap, np.nan, prefixes)
        if level is None:
            return prefixes
        units, last_rows = self.columns.get_unit_indices(level), self.order[self.offsets[1:] - 1]
        return np.bincount(units[last_rows], prefixes[last_rows])[units]

    def _infer_prefixes(self, row_propensities: np.ndarray, is_random: bool) -> np.ndarray:
        """Marginals determine a prefix's probability if they are 0 or 1, or at the top position."""
        order, offsets = self.order, self.offsets
        zero_counts = np.cumsum(row_propensities[order] == 0)
        earlier_zero_counts = np.repeat(np.r_[0, zero_counts][offsets[:-1]], np.diff(offsets))
        result = np.empty(len(order))
        is_impossible = zero_counts > earlier_zero_counts
        result[order] = np.where(is_impossible, -np.inf, np.nan if is_random else 0)
        with np.errstate(divide="ignore"):
            return np.where(self.columns.rows.position == 0, np.log(row_propensities), result)

    def _compute_prefixes(self, propensities: PolicyPropensities) -> np.ndarray:
        policy, distribution = propensities.policy, propensities.policy.distribution
        if not isinstance(distribution, ScoreDistribution):
            row_propensities = propensities.compute_row_propensities()
            return self._infer_prefixes(row_propensities, propensities.is_random)
        order, offsets = self.order, self.offsets
        # A slate is sampled once, so its first row's pool applies to all, even across midnight.
        contexts = policy.block.contexts.index_by_row[order[offsets[:-1]]]
        items, result = self.columns.rows.get_codes("item_id")[order], np.empty(len(order))
        actions = policy.block.actions
        row_actions = locate_items(offsets, items, contexts, actions.offsets, actions.items)
        entries = np.where(row_actions >= 0, policy.score_entries[row_actions], -1)
        result[order] = distribution.compute_prefix_log_probabilities(
            offsets, policy.pool_indices[contexts], entries
        )
        return result


@dataclass(frozen=True, eq=False)
class SlateWeightCalculator:
    """Computes importance weights at one level, against one logging policy."""

    slates: LoggedSlates
    level: Level | None
    logging_log_probabilities: np.ndarray  # by row

    def compute_weights(self, policy: Mixture | LoggedPropensities) -> np.ndarray:
        """Return each row's weight: 0 if the logging policy can't explain it, NaN if unknown."""
        target = self.slates.compute_log_probabilities(policy, self.level)
        with np.errstate(invalid="ignore"):
            log_weights = target - self.logging_log_probabilities
        log_weights[self.logging_log_probabilities == -np.inf] = -np.inf
        return np.exp(np.minimum(log_weights, _MAX_LOG_WEIGHT))
