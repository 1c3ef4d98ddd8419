"""How often `offab study` is wrong, and how often it finds a true relation, in simulated tests.

python -m benchmarks.study_errors [TRIALS]
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from offab.config.study import AnalysisSettings, Kpi
from offab.study.analysis import GroupObservations, analyse_observations
from offab.study.day_adjustment import adjust_for_days
from offab.study.regression import ALPHA, Outcomes

Sizes = Callable[[np.random.Generator, int], np.ndarray]
Schedule = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of the group's number and the day's

DAYS = 21
DRIFT = 0.01  # of the KPI, relative, in a day


def schedule_staggered(group: np.ndarray, day: np.ndarray) -> np.ndarray:
    return day >= 3 * group


def schedule_ramp_up(group: np.ndarray, day: np.ndarray) -> np.ndarray:
    return np.where(day >= 3 * group, 1, 0.1)


def schedule_chained(group: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Each group shares just one day with the next."""
    return (day >= 2 * group) & (day <= 2 * group + 2)


def make_equal_sizes(trials: float) -> Sizes:
    return lambda rng, groups: np.full(groups, trials)


def draw_unequal_sizes(rng: np.random.Generator, groups: int) -> np.ndarray:
    return np.round(10 ** rng.uniform(4, 7, groups))


def make_sizes_with_outlier(rng: np.random.Generator, groups: int) -> np.ndarray:
    return np.append(np.full(groups - 1, 5e4), 1e7)


_MILLION_TRIALS = make_equal_sizes(1e6)


@dataclass(frozen=True)
class Scenario:
    """Groups whose metric runs from 0.3 to 0.5, around a KPI of 0.05."""

    groups: int = 5
    sizes: Sizes = _MILLION_TRIALS
    group_noise: float = 0.05  # the KPI's relative deviation from causes other than the metric
    effect: float = 0  # the true elasticity
    degrees_of_freedom: float = 1e9  # the noise's degrees of freedom
    skewed: bool = False  # the noise, and the spacing of the metric
    basket: int | None = None  # for a count: the units in one purchase
    extra_metrics: int = 0  # random ones
    schedule: Schedule | None = None  # each group's traffic by day, while the KPI drifts up

    def draw(self, rng: np.random.Generator) -> GroupObservations:
        metric = 0.3 + 0.2 * np.linspace(0, 1, self.groups) ** (3 if self.skewed else 1)
        noise = self.group_noise * (
            rng.exponential(size=self.groups)
            if self.skewed
            else rng.standard_t(self.degrees_of_freedom, self.groups)
        )
        rates = np.minimum(0.05 * np.exp(self.effect * (metric / 0.4 - 1) + noise), 1)
        trials = self.sizes(rng, self.groups)
        if self.basket:
            successes = self.basket * rng.poisson(trials * rates / self.basket)
        else:
            successes = rng.binomial(trials.astype(int), rates)
        outcomes = Outcomes(successes.astype(float), trials, bool(self.basket))
        if self.schedule:
            outcomes = self._draw_daily_outcomes(rng, rates, trials, self.schedule)
        extra = {f"random{n}": rng.random(self.groups) for n in range(self.extra_metrics)}
        return GroupObservations(
            names=[f"g{n}" for n in range(self.groups)],
            metrics={"metric": metric, **extra},
            outcomes={"kpi": outcomes},
        )

    def _draw_daily_outcomes(
        self, rng: np.random.Generator, rates: np.ndarray, sizes: np.ndarray, schedule: Schedule
    ) -> Outcomes:
        group, day = np.indices((self.groups, DAYS))
        trials = np.round(schedule(group, day) * sizes[:, None] / DAYS)
        level = np.exp(DRIFT * day + rng.normal(0, 0.05, DAYS))
        successes = rng.binomial(trials.astype(int), rates[:, None] * level) * 1.0
        pooled = Outcomes(successes.sum(axis=1), trials.sum(axis=1))
        return adjust_for_days(pooled, successes, trials) or pooled


def simulate_rejection_rates(
    scenario: Scenario, trials: int, seed: int = 0, **overrides: object
) -> tuple[float, float]:
    """Return the shares of trials with any verdict but `unproven`, and with any Wald p < 0.05."""
    rng = np.random.default_rng(seed)
    verdict_count = wald_count = 0
    for _ in range(trials):
        observed = scenario.draw(rng)
        questions = {
            "metrics": list(observed.metrics),
            "kpis": {"kpi": Kpi(rate="kpi")},
            **overrides,
        }
        pairs = analyse_observations(observed, AnalysisSettings.model_validate(questions)).pairs
        verdict_count += any(pair.verdict != "unproven" for pair in pairs)
        wald_count += any(pair.wald_p is not None and pair.wald_p < ALPHA for pair in pairs)
    return verdict_count / trials, wald_count / trials


TYPICAL = Scenario()
STAGGERED = replace(TYPICAL, schedule=schedule_staggered)
UNRELATED = {
    "5 groups of a million trials": TYPICAL,
    "3 groups": replace(TYPICAL, groups=3),
    "20 groups": replace(TYPICAL, groups=20),
    "5 groups of 10,000 to 10 million trials": replace(TYPICAL, sizes=draw_unequal_sizes),
    "5 groups, one 200 times the others": replace(TYPICAL, sizes=make_sizes_with_outlier),
    "5 groups, heavy-tailed differences": replace(TYPICAL, degrees_of_freedom=3),
    "5 unevenly spaced groups, skewed differences": replace(TYPICAL, skewed=True),
    "5 groups of 200 trials": replace(TYPICAL, sizes=make_equal_sizes(200)),
    "5 unequal groups, a count sold in tens": replace(TYPICAL, sizes=draw_unequal_sizes, basket=10),
    "5 groups, any of 5 metrics": replace(TYPICAL, extra_metrics=4),
    "5 groups that don't differ at all": replace(TYPICAL, group_noise=0),
    "5 groups that start 3 days apart, under drift": STAGGERED,
    "the same, differing only in their days": replace(STAGGERED, group_noise=0),
    "5 groups ramped up 3 days apart, under drift": replace(
        TYPICAL, schedule=schedule_ramp_up, group_noise=0
    ),
    "10 groups in relay, under drift": replace(
        TYPICAL, groups=10, schedule=schedule_chained, group_noise=0
    ),
}
CLEAR = replace(TYPICAL, effect=0.9, group_noise=0.02)
RELATED = {
    "5 groups, +0.9% per 1%, 2% from other causes": CLEAR,
    "the same, 10,000 to 10 million trials": replace(CLEAR, sizes=draw_unequal_sizes),
    "5 groups, -0.2% per 1%, 2% from other causes": replace(CLEAR, effect=-0.2),
    "the same, 10 groups": replace(CLEAR, effect=-0.2, groups=10),
    "5 groups that start 3 days apart, +0.9% per 1%": replace(CLEAR, schedule=schedule_staggered),
}


def main(trials: int = 1_000) -> None:
    for title, scenarios in ("No relation", UNRELATED), ("A true relation", RELATED):
        print(f"\n| {title} | Verdict given | Wald p < 0.05 |\n|---|---|---|")
        for seed, (name, scenario) in enumerate(scenarios.items()):
            verdict, wald = simulate_rejection_rates(scenario, trials, seed)
            print(f"| {name} | {verdict:.1%} | {wald:.1%} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
