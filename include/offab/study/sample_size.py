"""Power analysis: the users per group that a study's online test needs."""

import math
from collections.abc import Mapping

import numpy as np
from scipy import optimize, stats

from offab.config.study import AnalysisSettings, Kpi, Traffic
from offab.study.analysis import DECLARED_ALPHA_SHARE
from offab.study.regression import NOMINAL_ALPHA, Floats
from offab.study.results import RequiredSampleSize

POWER = 0.8


def compute_sample_sizes(
    metrics: Mapping[str, Mapping[str, float]], settings: AnalysisSettings, traffic: Traffic
) -> list[RequiredSampleSize]:
    """Return a sample size for each hypothesis, or for each pair if none is declared.

    `metrics` holds the offline values by metric and group.
    """
    values = {name: np.array(list(by_group.values())) for name, by_group in metrics.items()}
    pairs = [(hypothesis.metric, hypothesis.kpi) for hypothesis in settings.hypotheses.values()]
    alpha_share = DECLARED_ALPHA_SHARE if pairs else 0.5
    pairs = pairs or [(metric, kpi) for kpi in settings.kpis for metric in settings.metrics]
    alpha = (
        NOMINAL_ALPHA * alpha_share / len(pairs)
    )  # one-sided, at the strictest step of Holm's correction
    return [
        _compute_sample_size(metric, values.get(metric), kpi, settings.kpis[kpi], traffic, alpha)
        for metric, kpi in pairs
    ]


def _compute_sample_size(
    metric: str, values: Floats | None, kpi_name: str, kpi: Kpi, traffic: Traffic, alpha: float
) -> RequiredSampleSize:
    if values is None:
        return RequiredSampleSize(
            metric=metric, kpi=kpi_name, obstacle="the design doesn't measure this metric"
        )
    if kpi.baseline is None:
        return RequiredSampleSize(
            metric=metric, kpi=kpi_name, obstacle=f"set kpis.{kpi_name}.baseline"
        )
    if np.ptp(values) == 0:
        return RequiredSampleSize(
            metric=metric, kpi=kpi_name, obstacle="the metric is the same in every group"
        )
    # On the relative scale, the noncentrality is `signal` over one group's standard deviation.
    signal = traffic.effect * np.linalg.norm(values / values.mean() - 1)
    max_sampling_variance = (
        signal / _solve_noncentrality(len(values) - 2, alpha)
    ) ** 2 - traffic.group_noise**2
    if max_sampling_variance <= 0:
        obstacle = "no traffic outweighs group_noise; add groups"
        return RequiredSampleSize(metric=metric, kpi=kpi_name, obstacle=obstacle)
    variance_factor = 1 if kpi.is_count else 1 - kpi.baseline
    user_variance = kpi.dispersion * variance_factor / (kpi.baseline * kpi.trials_per_user)
    return RequiredSampleSize(
        metric=metric,
        kpi=kpi_name,
        users_per_group=math.ceil(user_variance / max_sampling_variance),
    )


def _solve_noncentrality(degrees_of_freedom: int, alpha: float) -> float:
    """Return the noncentrality at which a one-sided t test at `alpha` has the power POWER."""
    critical_value = stats.t.isf(alpha, degrees_of_freedom)
    return optimize.brentq(
        lambda mean: stats.nct.sf(critical_value, degrees_of_freedom, mean) - POWER,
        0,
        2 * critical_value + 2,
    )
