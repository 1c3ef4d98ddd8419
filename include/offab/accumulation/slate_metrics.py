"""Metrics of the slates themselves, such as coverage. They are sampled, and need no weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offab.accumulation.plan import EstimationPlan
from offab.accumulation.statistics import SlateMetricStatistics
from offab.kernels import hashing, slate_sampling
from offab.metrics.columns import MetricColumns
from offab.metrics.items import ItemTable
from offab.policies.distributions import ScoreDistribution
from offab.propensity.logging_policy import KnownLogging, LoggingPolicy
from offab.propensity.mixture import Mixture
from offab.propensity.policy import PolicyPropensities


@dataclass(frozen=True, eq=False)
class Slates:
    """A policy's slate for each logged request. The arrays are (requests, positions)."""

    items: np.ndarray
    is_filled: np.ndarray
    is_joint: bool = True  # if False, each position was sampled from its marginals independently


class SlateMeasurement(NamedTuple):
    row_values: np.ndarray  # each row's term of the metric's numerator, times its weight
    statistics: SlateMetricStatistics


class SlateMetricCalculator:
    """Samples slates for a block's requests, with the same random numbers for every policy.

    Attributes:
        baseline_slates: The baseline's, or the logged ones unless every arm is declared.
    """

    def __init__(
        self, logging_policy: LoggingPolicy, columns: MetricColumns, plan: EstimationPlan
    ) -> None:
        block, rows = logging_policy.block, columns.rows
        self._rows, self._metrics = rows, plan.metrics
        self._tables: Mapping[str, ItemTable] = columns.definitions.item_tables
        first_rows = hashing.factorize(columns.request)[1]
        self._request_contexts = block.contexts.index_by_row[first_rows]
        self._shape = len(first_rows), block.position_count
        self._row_indices = columns.request, rows.position
        min_hashes = np.full(len(first_rows), np.iinfo(np.int64).max)
        np.minimum.at(min_hashes, columns.request, rows.compute_row_hashes())
        self._seeds = hashing.hash_values(min_hashes + plan.seed)
        baseline = logging_policy.baseline.mixture
        if baseline and isinstance(logging_policy, KnownLogging):
            self.baseline_slates = self._sample_slates(baseline)
        else:
            self.baseline_slates = self.build_logged_slates()

    def build_logged_slates(self) -> Slates:
        items, is_filled = np.zeros(self._shape, np.int64), np.zeros(self._shape, bool)
        items[self._row_indices] = self._rows.get_codes("item_id")
        is_filled[self._row_indices] = True
        return Slates(items, is_filled)

    def sample_candidate_slates(self, candidate: PolicyPropensities) -> Slates:
        slates, baseline = self._sample_slates(Mixture.from_policy(candidate)), self.baseline_slates
        fallback, contexts = candidate.fallback, self._request_contexts
        return Slates(
            fallback.apply(slates.items, baseline.items, contexts),
            fallback.apply(slates.is_filled, baseline.is_filled, contexts),
            slates.is_joint,
        )

    def measure_slates(self, slates: Slates, weight: np.ndarray) -> dict[str, SlateMeasurement]:
        """Return each slate metric's measurement, where `weight` is by row."""
        return {name: self._measure_metric(name, slates, weight) for name in self._tables}

    def _sample_slates(self, policy: Mixture) -> Slates:
        """The mixture's components must have disjoint contexts."""
        items, is_filled = np.zeros(self._shape, np.int64), np.zeros(self._shape, bool)
        is_joint = True
        for propensities, shares in policy.components:
            distribution, entries = propensities.policy.distribution, np.full(self._shape, -1)
            context_pools = np.where(shares > 0, propensities.policy.pool_indices, -1)
            pool_indices = context_pools[self._request_contexts]
            if isinstance(distribution, ScoreDistribution) and propensities.is_random:
                pools = distribution.pools
                entries = distribution.sample_slates(pool_indices, self._seeds)
            else:
                pools = propensities.select_kept_pools()
                slate_sampling.sample_from_marginals(
                    pools.offsets, propensities.marginals, pool_indices, self._seeds, entries
                )
                is_joint &= not propensities.is_random or self._shape[1] == 1
            items[entries >= 0] = pools.items[entries[entries >= 0]]
            is_filled |= entries >= 0
        return Slates(items, is_filled, is_joint)

    def _measure_metric(self, name: str, slates: Slates, weight: np.ndarray) -> SlateMeasurement:
        metric, table, row_indices = self._metrics[name], self._tables[name], self._row_indices
        if metric.coverage:
            is_counted = slates.is_filled[row_indices] & (weight > 0)
            items = hashing.search_sorted_exact(slates.items[row_indices][is_counted], table.items)
            counts = np.bincount(items[items >= 0], minlength=len(table.items)).astype(np.int32)
            statistics = SlateMetricStatistics(impression_counts=counts)
            return SlateMeasurement(np.zeros(len(weight)), statistics)
        groups = np.where(slates.is_filled, table.lookup_groups(slates.items), -1)
        if metric.share:
            is_selected = (groups == table.selected_group)[row_indices]
            return SlateMeasurement(is_selected * weight, SlateMetricStatistics())
        # `distinct`: count each group's first occurrence in a slate.
        request_groups = np.arange(len(groups))[:, None] * (table.group_count + 1) + groups + 1
        is_first = np.zeros(self._shape, bool)
        is_first.ravel()[hashing.factorize(request_groups.ravel())[1]] = True
        statistics = SlateMetricStatistics(0.0 if slates.is_joint else float(weight.sum()))
        return SlateMeasurement((is_first & slates.is_filled)[row_indices] * weight, statistics)
