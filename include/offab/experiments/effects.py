"""A test's effect on each metric: from its records, through capped totals, to a status."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from offab.config.metrics import Metric
from offab.experiments.capping import TotalsHistogram, compute_cap_weights
from offab.experiments.comparison import (
    DENOMINATOR,
    HAS_COVARIATE,
    NUMERATOR,
    PRE_DENOMINATOR,
    PRE_NUMERATOR,
    TERM_COUNT,
    USERS,
    ComparisonSums,
    compare_groups,
)
from offab.experiments.groups import GroupCounts
from offab.experiments.periods import Period
from offab.experiments.user_days import CONTROL, UserDays
from offab.results.online import OnlineEffect
from offab.stats.mergeable import KEEP_FIRST, Mergeable
from offab.stats.sample_ratio import run_sample_ratio_test

type _CapKey = tuple[str, int, int]  # the metric, the period's index, and the numerator's term


@dataclass(frozen=True)
class MetricStatistics(Mergeable):
    """Sufficient statistics of one metric. `+` merges disjoint sets of users."""

    sums: ComparisonSums
    is_user_total: bool = field(metadata=KEEP_FIRST)
    negative_count: int  # of the users' numerators and denominators


@dataclass(frozen=True)
class EffectStatistics(Mergeable):
    """Sufficient statistics of all of a test's metrics. `+` merges disjoint sets of users."""

    metrics: dict[str, MetricStatistics] = field(default_factory=dict)
    capped_user_count: int = 0


def are_covariates_balanced(counts: GroupCounts) -> bool:
    """Return whether the groups were served alike before the test, which CUPED assumes.

    They weren't if the arm started before the claim's first day, or if an earlier test used the
    same hash of the user id. CUPED would then subtract that earlier effect.
    """
    return not any(
        earlier_counts.any()
        and run_sample_ratio_test(earlier_counts, counts.user_counts).is_mismatch
        for earlier_counts in counts.earlier_arm_counts.values()
    )


def compute_effect_statistics(
    shards: Iterable[UserDays], periods: Sequence[Period], *, cap_users: bool, use_cuped: bool
) -> EffectStatistics:
    """Aggregate each metric by user, period and group. With `cap_users`, iterate `shards` twice."""
    caps = _compute_caps(shards, periods, use_cuped) if cap_users else {}
    statistics = EffectStatistics()
    for shard in shards:
        metrics, is_capped = {}, np.zeros(shard.user_count, bool)
        for name, terms in _iter_user_terms(shard, periods, use_cuped):
            values = shard.metrics[name]
            scaled_term_count = 1 if values.is_user_level[1] else 2  # a user still counts as one
            for index, term, totals in _iter_pooled_totals(terms) if caps else ():
                weights = compute_cap_weights(totals, caps[name, index, term])
                terms[index, :, term : term + scaled_term_count] *= weights
                if term == NUMERATOR:
                    is_capped |= weights < 1
            metrics[name] = MetricStatistics(
                ComparisonSums.from_user_terms(terms),
                values.is_user_total,
                negative_count=int((terms[:, :, NUMERATOR : DENOMINATOR + 1] < 0).sum()),
            )
        statistics += EffectStatistics(metrics, int(is_capped.sum()))
    return statistics


def _compute_caps(
    shards: Iterable[UserDays], periods: Sequence[Period], use_cuped: bool
) -> dict[_CapKey, np.ndarray]:
    histograms: dict[_CapKey, TotalsHistogram] = {}
    for shard in shards:
        for name, terms in _iter_user_terms(shard, periods, use_cuped):
            for index, term, totals in _iter_pooled_totals(terms):
                key, histogram = (name, index, term), TotalsHistogram.from_totals(totals)
                histograms[key] = histograms[key] + histogram if key in histograms else histogram
    return {key: histogram.compute_caps() for key, histogram in histograms.items()}


def _iter_pooled_totals(terms: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield a period's index, a numerator's term, and that ratio's totals in either group."""
    for index, period_terms in enumerate(terms):
        for term in (NUMERATOR, PRE_NUMERATOR):
            yield index, term, period_terms[:, term : term + 2].sum(axis=0)


def _iter_user_terms(
    shard: UserDays, periods: Sequence[Period], use_cuped: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each metric's name, and its uncapped argument of `ComparisonSums.from_user_terms`."""
    period_by_day = np.full(max(shard.day.max(initial=0), periods[-1][-1]) + 1, -1)
    for index, days in enumerate(periods):
        period_by_day[days] = index
    record_periods = period_by_day[shard.day]
    records = np.flatnonzero((record_periods >= 0) & (shard.group <= CONTROL))
    shape = (len(periods), 2, shard.user_count)
    keys = np.ravel_multi_index(
        (record_periods[records], shard.group[records], shard.user[records]), shape
    )
    is_member = np.zeros(shape, bool)
    is_member.flat[keys] = True
    for name, values in shard.metrics.items():
        terms = np.zeros((len(periods), 2, TERM_COUNT, shard.user_count))
        terms[:, :, USERS] = is_member
        totals = values.sum_by_key(records, keys, is_member.size).reshape(2, *shape)
        terms[:, :, NUMERATOR], terms[:, :, DENOMINATOR] = totals
        if use_cuped and name in shard.covariates:
            numerators, denominators = shard.covariates[name]
            terms[:, :, PRE_NUMERATOR] = is_member * numerators
            # A user with no rows before the test had a total of 0, but no rate.
            terms[:, :, PRE_DENOMINATOR] = is_member * (1 if values.is_user_total else denominators)
            terms[:, :, HAS_COVARIATE] = is_member & (numerators != 0)
        yield name, terms


def estimate_effect(
    name: str,
    metric: Metric,
    statistics: MetricStatistics | None,
    counts: GroupCounts,
    alpha: float,
) -> OnlineEffect:
    """Return the arm's absolute uplift over the control, with its 1 - `alpha` interval.

    The goal is tested against 0, and a guardrail against its non-inferiority margin.
    """
    is_goal = metric.role == "goal"
    effect = OnlineEffect(metric=name, role="goal" if is_goal else "guardrail")
    if statistics is None:
        return effect
    active_shares = counts.period_total_counts / counts.total_user_count
    comparison = compare_groups(
        statistics.sums, active_shares if statistics.is_user_total else None
    )
    if comparison is None:
        return effect
    uplift, control = comparison.uplift, comparison.control
    # The arm's value can't be negative if no user's is, and a share can't exceed 1.
    is_share = (metric.kind == "binary" and metric.is_per_item) or metric.any or metric.share
    min_uplift = -np.inf if statistics.negative_count else -control
    max_uplift = 1 - control if is_share else np.inf

    def clip_uplift(value: float) -> float:
        return min(max(value, min_uplift), max_uplift)

    limit = 0 if is_goal else -metric.sign * metric.margin * abs(control)
    estimate = {
        "uplift": clip_uplift(uplift),
        "control": control,
        "limit": None if is_goal else limit,
    }
    if (margin := comparison.compute_margin_of_error(alpha, counts.user_counts.min())) is None:
        return effect.model_copy(update=estimate)
    excess = metric.sign * (uplift - limit)
    passed, failed = ("better", "worse") if is_goal else ("kept", "broken")
    inference = {
        "uplift_low": clip_uplift(uplift - margin),
        "uplift_high": clip_uplift(uplift + margin),
        "standard_error": comparison.variance**0.5,
        "variance_reduction": comparison.variance_reduction,
        "status": passed if excess > margin else failed if excess < -margin else "unproven",
    }
    return effect.model_copy(update=estimate | inference)
