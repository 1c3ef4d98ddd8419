"""Computes a verdict on each pair of offline metric and KPI from the groups' totals."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field

import numpy as np
from scipy import special

from offab.config.study import AnalysisSettings, Direction, Hypothesis
from offab.results import Reason
from offab.stats.multiplicity import adjust_holm
from offab.stats.sample_ratio import run_sample_ratio_test
from offab.study.regression import (
    ALPHA,
    NOMINAL_ALPHA,
    Floats,
    Outcomes,
    RegressionResult,
    fit_regression,
)
from offab.study.results import (
    BestGroup,
    Group,
    HypothesisResult,
    Pair,
    SampleRatio,
    StudyResult,
    StudyVerdict,
)

# The share of alpha that a declared hypothesis spends on its own direction. The rest tests the
# opposite direction, so that the hypothesis can be contradicted.
DECLARED_ALPHA_SHARE = 0.9

PairKey = tuple[str, str]  # (metric, KPI)
NamedHypothesis = tuple[str, Hypothesis]

_VERDICT_BY_REASON: dict[str, StudyVerdict] = {"rises": "predicts", "falls": "inverse"}
_REASON_MESSAGES = {
    "rises": "The KPI rises with the metric, by more than the groups' scatter explains.",
    "falls": "The KPI falls as the metric rises, by more than the groups' scatter explains.",
    "invalid_test": "The test's groups may not be comparable; see the notice.",
    "no_common_days": "Some groups never ran on the same day as the others, so a difference "
    "between them may be one between days.",
    "no_fit": "No finite slope fits these counts, as when all groups but one have no success.",
    "many_pairs": "This pair would pass by itself, but with this many pairs, chance alone "
    "would often give a result as strong.",
    "few_groups": "Only the Wald test passes, and it credits the metric with any difference "
    "between the groups. A test with more groups would settle it.",
    "no_evidence": "The groups show no trend that chance doesn't explain.",
}


@dataclass(frozen=True)
class GroupObservations:
    """An online test aggregated by group. Every array has shape (group_count,)."""

    names: list[str]
    metrics: Mapping[str, Floats]  # by offline metric
    outcomes: Mapping[str, Outcomes]  # by KPI
    users: Floats | None = None
    common_day_users: Floats | None = None  # on the days when every group ran; None: `users`
    planned_shares: Floats | None = None  # None: equal
    unlinked_kpis: Collection[str] = ()  # those for which common days don't connect all groups
    notices: list[Reason] = field(default_factory=list)


def analyse_observations(
    observations: GroupObservations, settings: AnalysisSettings
) -> StudyResult:
    """Regress every KPI on every offline metric, with Holm's correction across the pairs."""
    hypotheses: dict[PairKey, NamedHypothesis] = {
        (hypothesis.metric, hypothesis.kpi): (name, hypothesis)
        for name, hypothesis in settings.hypotheses.items()
    }
    alpha_shares = {
        (metric, kpi): _get_positive_alpha_share(hypotheses.get((metric, kpi)))
        for kpi in settings.kpis
        for metric in settings.metrics
    }
    regressions = {
        (metric, kpi): None
        if kpi in observations.unlinked_kpis
        else fit_regression(observations.metrics[metric], observations.outcomes[kpi], share)
        for (metric, kpi), share in alpha_shares.items()
    }
    p_values = {
        key: _compute_group_p_value(regression, alpha_shares[key])
        for key, regression in regressions.items()
    }
    # Declared hypotheses are a separate family, so exploratory pairs don't reduce their power.
    adjusted_p_values = adjust_holm(p_values) | adjust_holm(
        {key: p_values[key] for key in hypotheses}
    )
    sample_ratio, notices = _check_sample_ratio(observations)
    is_valid = not (sample_ratio and sample_ratio.mismatch)

    pairs = []
    for key, regression in regressions.items():
        metric, kpi = key
        outcomes = observations.outcomes[kpi]
        if kpi in observations.unlinked_kpis:
            reason_code = "no_common_days"
        elif not is_valid:
            reason_code = "invalid_test"
        else:
            reason_code = _choose_reason_code(regression, p_values[key], adjusted_p_values[key])
        pair = _make_pair(key, reason_code, hypotheses.get(key), outcomes.is_count)
        if regression:
            estimates = _compute_estimates(regression, observations.metrics[metric], outcomes)
            estimates |= {"group_p": p_values[key], "adjusted_p": adjusted_p_values[key]}
            pair = pair.model_copy(update=estimates)
        pairs.append(pair)
    return StudyResult(
        pairs=pairs,
        groups=_make_groups(observations),
        best=[
            _find_best_group(observations, name, kpi.better, pairs)
            for name, kpi in settings.kpis.items()
            if is_valid and name not in observations.unlinked_kpis
        ],
        sample_ratio=sample_ratio,
        notices=notices + observations.notices,
    )


def _get_positive_alpha_share(named_hypothesis: NamedHypothesis | None) -> float:
    if named_hypothesis is None:
        return 0.5
    _, hypothesis = named_hypothesis
    return DECLARED_ALPHA_SHARE if hypothesis.direction == "up" else 1 - DECLARED_ALPHA_SHARE


def _compute_group_p_value(regression: RegressionResult | None, positive_share: float) -> float:
    """Return the two-sided p-value whose upper tail gets `positive_share` of alpha."""
    if regression is None:
        return 1.0
    return min(
        regression.p_positive / positive_share, regression.p_negative / (1 - positive_share), 1.0
    )


def _choose_reason_code(
    regression: RegressionResult | None, group_p: float, adjusted_p: float
) -> str:
    if regression is None:
        return "no_fit"
    if adjusted_p <= NOMINAL_ALPHA:
        return "rises" if regression.slope > 0 else "falls"
    if group_p <= NOMINAL_ALPHA:
        return "many_pairs"
    return "few_groups" if regression.wald_p <= ALPHA else "no_evidence"


def _make_pair(
    key: PairKey, reason_code: str, named_hypothesis: NamedHypothesis | None, is_count: bool
) -> Pair:
    metric, kpi = key
    verdict = _VERDICT_BY_REASON.get(reason_code, "unproven")
    return Pair(
        metric=metric,
        kpi=kpi,
        model="poisson" if is_count else "logistic",
        verdict=verdict,
        reason=Reason(code=reason_code, message=_REASON_MESSAGES[reason_code]),
        hypothesis=_evaluate_hypothesis(*named_hypothesis, verdict) if named_hypothesis else None,
    )


def _evaluate_hypothesis(
    name: str, hypothesis: Hypothesis, verdict: StudyVerdict
) -> HypothesisResult:
    direction = hypothesis.direction
    if verdict == "unproven":
        return HypothesisResult(name=name, direction=direction, status="unproven")
    is_supported = (verdict == "predicts") == (direction == "up")
    return HypothesisResult(
        name=name, direction=direction, status="supported" if is_supported else "contradicted"
    )


def _compute_estimates(
    regression: RegressionResult, metric_values: Floats, outcomes: Outcomes
) -> dict[str, float]:
    """Return the numeric fields of a `Pair`: the regression's, and the elasticity as `effect`."""
    estimates = asdict(regression)
    del estimates["p_positive"], estimates["p_negative"]
    if metric_values.min() < 0:
        return estimates  # an elasticity is undefined unless the metric is on a ratio scale
    # The elasticity d log KPI / d log metric, at the mean of the groups' metric values.
    mean = float(metric_values.mean())
    fitted_rate = float(
        outcomes.family.link.inverse(regression.intercept + regression.slope * mean)
    )
    factor = mean * (1 if outcomes.is_count else 1 - fitted_rate)
    return estimates | {
        f"effect{suffix}": estimates[f"slope{suffix}"] * factor for suffix in ("", "_low", "_high")
    }


def _make_groups(observations: GroupObservations) -> list[Group]:
    rates = {kpi: outcomes.rates for kpi, outcomes in observations.outcomes.items()}
    return [
        Group(
            name=name,
            users=None if observations.users is None else int(observations.users[index]),
            metrics={metric: values[index] for metric, values in observations.metrics.items()},
            kpis={kpi: values[index] for kpi, values in rates.items()},
        )
        for index, name in enumerate(observations.names)
    ]


def _find_best_group(
    observations: GroupObservations, kpi: str, direction: Direction, pairs: list[Pair]
) -> BestGroup:
    outcomes, names = observations.outcomes[kpi], observations.names
    signed_rates = outcomes.rates if direction == "up" else -outcomes.rates
    best_index = int(np.argmax(signed_rates))
    # Totals don't show how events cluster by user, so the sampling variance is multiplied by the
    # dispersion of the best-fitting metric's regression, or by 1 if that is larger.
    dispersions = [
        pair.dispersion for pair in pairs if pair.kpi == kpi and pair.dispersion is not None
    ]
    dispersion = max(1, min(dispersions, default=1))
    variances = dispersion * outcomes.pooled_rate * outcomes.variance_factor / outcomes.trials
    # Bonferroni's correction over all ordered pairs of groups, since any could have been the best.
    critical_value = -special.ndtri(ALPHA / (len(names) * (len(names) - 1)))
    margins = critical_value * np.sqrt(variances + variances[best_index])
    is_tied = signed_rates[best_index] - signed_rates <= margins
    return BestGroup(
        kpi=kpi,
        group=names[best_index],
        value=outcomes.rates[best_index],
        tied_with=[names[index] for index in np.flatnonzero(is_tied) if index != best_index],
    )


def _check_sample_ratio(observations: GroupObservations) -> tuple[SampleRatio | None, list[Reason]]:
    """Return the sample ratio test, or None without user counts, and a notice if it fails."""
    users, shares = observations.common_day_users, observations.planned_shares
    if users is None:
        users = observations.users
    if users is None or not users.any():
        return None, []
    test = run_sample_ratio_test(users, np.ones_like(users) if shares is None else shares)
    sample_ratio = SampleRatio(p_value=test.p_value, mismatch=test.is_mismatch)
    if not test.is_mismatch:
        return sample_ratio, []
    index = test.worst_index
    notice = Reason(
        code="sample_ratio_mismatch",
        message="The groups didn't get their planned shares of the users: "
        f"'{observations.names[index]}' has {users[index]:,.0f} where "
        f"{test.expected_counts[index]:,.0f} were expected. No verdict is given, since the users "
        "who went missing may differ.",
        remedy="Find where users are lost. If the split was unequal by plan, give the column "
        "of planned shares as `share`.",
    )
    return sample_ratio, [notice]
