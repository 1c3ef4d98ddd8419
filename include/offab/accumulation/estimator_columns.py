"""The columns that the reported estimators sum. A `Term` is a column times a function of w.

| Column | Value on a row |
| 1, r | 1, and the reward |
| e | The residual, r - q |
| dm | The sum over items of b q, at the row's context and position |
| z | The expected capped weight, at the row's context and position |
| r/z | r over the expectation of v, which is z unless `capping`, `epsilon` or draws change it |
| g r | r times b / a of the item's whole group |
| in S, r in S | 1 and r within stratum S, and 0 outside |

Each is multiplied by the row's sample weight. estimation/estimators.py has the formulas.
"""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from offab.accumulation.exposure import ExposureResult
from offab.accumulation.labels import get_label_indices
from offab.accumulation.plan import STRATUM_EDGES, EstimationPlan
from offab.accumulation.row_weights import expand_rows, find_nonzero_rows, find_user_offsets
from offab.accumulation.statistics import CHECKED_WEIGHTS, EXPECTED_CHECKED_WEIGHT
from offab.accumulation.weights import CandidateWeights, WeightCalculator
from offab.metrics.items import ItemTable
from offab.propensity.logged import TargetPolicy
from offab.propensity.logging_policy import MarginalLogging, divide_or_zero
from offab.propensity.marginal_kernels import compute_inverse_expected_weight
from offab.propensity.policy import PolicyPropensities
from offab.stats.clustered import UNWEIGHTED, Term, sum_terms_by_user

# The weights count as sparse if fewer than half of this many leading rows have a non-zero one.
_SPARSITY_PROBE_ROWS = 1024


class EstimatorColumnAccumulator:
    """Sums the reported estimators' terms by user, for one response and its predictions.

    A sum skips the rows whose weight or reward is 0, which are usually most of them.
    """

    def __init__(
        self, calculator: WeightCalculator, plan: EstimationPlan, item_groups: ItemTable | None
    ) -> None:
        logging, predictions = calculator.logging_policy, calculator.predictions
        block, sample_weight = logging.block, calculator.counts.sample_weight
        self._calculator, self._logging, self._block = calculator, logging, block
        self._settings = settings = plan.reported
        self._is_per_position = plan.weight_kind in (None, "item_position")

        self._rewarded_rows = rewarded = np.flatnonzero(predictions.reward)
        self._rewarded_offsets = rewarded.searchsorted(block.rows.unit_offsets)
        self._rewarded_context_positions = block.context_position_by_row[rewarded]
        rewards = (predictions.reward * sample_weight)[rewarded]
        self._reward_index_by_row = np.full(len(block.rows), -1, np.int32)
        self._reward_index_by_row[rewarded] = np.arange(len(rewarded))
        has_model, self._strata = predictions.relevance is not None, self._assign_strata()
        self._residuals = predictions.residual * sample_weight if has_model else None
        # The first are on all rows, and the second on the rewarded rows only.
        self._row_columns = self._select_row_columns(slice(None))
        self._reward_columns = {"r": rewards} | self._split_by_stratum("r in", rewards, rewarded)

        # The columns that depend on the candidate's marginals.
        has_marginals = has_model and isinstance(logging, MarginalLogging)
        is_plainly_capped = not (settings.epsilon or settings.zero_capping)
        self._has_normalized_reward = has_marginals and self._is_per_position
        self._has_z = self._has_normalized_reward and is_plainly_capped
        self._item_groups = item_groups if has_marginals else None
        self._logging_group_propensities = self._compute_logging_group_propensities()
        is_available = {
            "dm": has_model,
            "z": self._has_z,
            "g r": self._item_groups is not None,
            "r/z": self._has_normalized_reward,
        }
        columns = [*self._row_columns, *self._reward_columns]
        columns += [column for column, available in is_available.items() if available]

        self._shared_sums: dict[Term, np.ndarray] = {}  # the same for every candidate
        self._row_terms: list[Term] = []
        self._reward_terms: list[Term] = []
        for term in _select_terms(settings.formula_terms, columns):
            self._add_term(term)

    def compute_sums(
        self, candidate: TargetPolicy, weights: CandidateWeights
    ) -> dict[Term, np.ndarray]:
        """Return each term's sums by user."""
        rows, weight = self._select_weight(candidate, weights)
        row_columns, row_count = self._row_columns, len(self._block.rows)
        probe = weight[:_SPARSITY_PROBE_ROWS]
        if len(rows) < row_count or np.count_nonzero(probe) < len(probe) // 2:
            kept = np.flatnonzero(weight != 0)
            rows, weight = rows.take(kept).astype(np.intp), weight.take(kept)
            row_columns = self._select_row_columns(rows)
        row_offsets = find_user_offsets(rows, self._block.rows.unit_offsets)
        checked_sums = sum_terms_by_user(
            CHECKED_WEIGHTS, weight, {"checked": row_columns["1"]}, row_offsets
        )
        sums = self._shared_sums | dict(zip(CHECKED_WEIGHTS, checked_sums, strict=True))
        reward_columns = self._reward_columns
        if epsilon := self._settings.epsilon:
            propensities = self._logging.row_propensities[rows]
            weight = weight * (propensities / (propensities + epsilon))
        if weights.exposure and isinstance(candidate, PolicyPropensities):
            counts = self._calculator.counts
            if self._has_normalized_reward:
                z = candidate.fallback.apply(weights.exposure.checked_capped_weight, 1)
                sums[EXPECTED_CHECKED_WEIGHT] = counts.sum_context_position_values(z)
            sums[Term("dm")] = counts.sum_direct_values(weights.rows)
            if self._has_z:
                z = self._get_expected_capped_weight(candidate, weights.exposure)
                sums[Term("z")] = counts.sum_context_position_values(z)
            reward_columns = reward_columns | self._compute_reward_columns(
                candidate, weights.exposure
            )

        row_sums = sum_terms_by_user(self._row_terms, weight, row_columns, row_offsets)
        rewarded_weight = self._select_rewarded_weight(rows, weight)
        reward_sums = sum_terms_by_user(
            self._reward_terms, rewarded_weight, reward_columns, self._rewarded_offsets
        )
        sums |= zip(self._row_terms, row_sums, strict=True)
        sums |= zip(self._reward_terms, reward_sums, strict=True)
        return sums

    def _select_row_columns(self, rows: np.ndarray | slice) -> dict[str, np.ndarray]:
        sample_weight = self._calculator.counts.sample_weight[rows]
        columns = {"1": sample_weight} | self._split_by_stratum("in", sample_weight, rows)
        return columns if self._residuals is None else columns | {"e": self._residuals[rows]}

    def _split_by_stratum(
        self, prefix: str, values: np.ndarray, rows: np.ndarray | slice
    ) -> dict[str, np.ndarray]:
        """Return a column for each stratum. `values` has an element for each of `rows`."""
        if self._strata is None:
            return {}
        strata, count = self._strata[rows], self._settings.stratum_count
        return {f"{prefix} {stratum}": values * (strata == stratum) for stratum in range(count)}

    def _select_rewarded_weight(self, rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return the weight of each rewarded row, given those of `rows`."""
        if len(rows) == len(self._block.rows):
            return weight[self._rewarded_rows]
        rewarded_weight = np.zeros(len(self._rewarded_rows) + 1)  # the last is for the index -1
        rewarded_weight[self._reward_index_by_row[rows]] = weight
        return rewarded_weight[:-1]

    def _add_term(self, term: Term) -> None:
        if term.column in self._row_columns:
            columns, offsets = self._row_columns, self._block.rows.unit_offsets
            terms = self._row_terms
        else:
            columns, offsets = self._reward_columns, self._rewarded_offsets
            terms = self._reward_terms
        if term.weight == UNWEIGHTED and term.column in columns:
            values = columns[term.column]
            [self._shared_sums[term]] = sum_terms_by_user([term], values, columns, offsets)
        elif term.column not in ("dm", "z"):  # those two don't depend on the logged item
            terms.append(term)

    def _assign_strata(self) -> np.ndarray | None:
        """Return each row's stratum: by a log column, or by the context's predicted value."""
        if column := self._settings.strata_column:
            labels = self._settings.strata_labels
            return get_label_indices(self._block.rows, column, labels).astype(np.uint8)
        relevance, summary = (
            self._calculator.baseline_relevance,
            self._calculator.predictions.summary,
        )
        if relevance is None:
            return None
        context_values = relevance @ summary.examination.exposure
        edges = abs(summary.mean) * np.array(STRATUM_EDGES)
        strata = np.searchsorted(edges, context_values).astype(np.uint8)
        return strata[self._block.contexts.index_by_row]

    def _select_weight(
        self, candidate: TargetPolicy, weights: CandidateWeights
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows outside which the weights are 0, and the weights on those rows."""
        rows, weight = weights.rows.nonzero_rows, weights.rows.weight
        if (exposure := weights.exposure) and self._is_per_position:
            rows, weight = exposure.rows.nonzero_rows, exposure.per_position_weight
        if not candidate.fallback.is_used:
            return rows, weight
        weight = candidate.fallback.apply(
            expand_rows(rows, weight, len(self._block.rows)),
            self._logging.baseline.row_weights,
            self._block.contexts.index_by_row,
        )
        rows = find_nonzero_rows(weight)
        return rows, weight[rows]

    def _get_expected_capped_weight(
        self, candidate: PolicyPropensities, exposure: ExposureResult
    ) -> np.ndarray:
        return candidate.fallback.apply(exposure.expected_capped_weight, min(self._settings.cap, 1))

    def _compute_reward_columns(
        self, candidate: PolicyPropensities, exposure: ExposureResult
    ) -> dict[str, np.ndarray]:
        columns = {}
        if self._item_groups:
            group_weights = self._compute_group_weights(candidate, self._item_groups)
            columns["g r"] = self._reward_columns["r"] * group_weights
        if self._has_normalized_reward:
            columns["r/z"] = self._normalize_rewards(candidate, exposure)
        return columns

    def _normalize_rewards(
        self, candidate: PolicyPropensities, exposure: ExposureResult
    ) -> np.ndarray:
        settings, rewards = self._settings, self._reward_columns["r"]
        if self._has_z and candidate.policy.distribution.draw_counts is None:
            z = self._get_expected_capped_weight(candidate, exposure)
            return divide_or_zero(rewards, z.ravel().take(self._rewarded_context_positions))
        inverse_z = compute_inverse_expected_weight(
            self._block.actions.offsets,
            candidate.lookup_entries(),
            candidate.marginals,
            self._logging.action_marginals,
            candidate.policy.get_draw_counts(),
            settings.epsilon,
            settings.cap,
            settings.zero_capping,
        )
        inverse_z = candidate.fallback.apply(inverse_z, 1 / min(settings.cap, 1))
        return rewards * inverse_z.ravel().take(self._rewarded_context_positions)

    def _compute_logging_group_propensities(self) -> np.ndarray:
        logging, rows = self._logging, self._rewarded_rows
        if not (self._item_groups and isinstance(logging, MarginalLogging)):
            return np.empty(0)
        group_propensities = logging.mixture.compute_group_propensities(self._item_groups, rows)
        # Monte Carlo draws may have missed the logged item.
        return np.maximum(group_propensities, logging.row_propensities[rows])

    def _compute_group_weights(
        self, candidate: PolicyPropensities, groups: ItemTable
    ) -> np.ndarray:
        rows = self._rewarded_rows
        propensities = candidate.compute_group_propensities(groups, rows)
        return candidate.fallback.apply(
            divide_or_zero(propensities, self._logging_group_propensities),
            self._logging.baseline.row_weights[rows],
            self._block.contexts.index_by_row[rows],
        )


def _select_terms(formula_terms: Iterable[Sequence[Term]], columns: Collection[str]) -> list[Term]:
    """Return the plain reward, and the distinct terms of the formulas that `columns` allow."""
    allowed = (terms for terms in formula_terms if all(term.column in columns for term in terms))
    return list(dict.fromkeys([Term("r"), *(term for terms in allowed for term in terms)]))
