"""The conclusion of `offab explore`: the cheapest sufficient option, or why there is none."""

import math
from dataclasses import dataclass
from statistics import median

from offab.experiments.exploration import RandomizationOption


@dataclass(frozen=True)
class ExplorationComparison:
    """Every option that could be priced."""

    options: list[RandomizationOption]
    # By candidate: the share of its lists that is outside production's pool. Empty if not known.
    outside_pool_shares: dict[str, float]
    notes: list[str]  # what the prices assume, and why any option is missing

    def list_advice(self, uplift: float) -> list[str]:
        """Return paragraphs on how to prove a relative gain of `uplift`, and then the notes."""
        counts = [len(option.list_provable(uplift)) for option in self.options]
        if not any(counts):
            return [self._explain_no_option(uplift), *self._describe_screening(), *self.notes]
        # An option suffices if it covers half as many candidates as the one that covers most.
        sufficient = [
            option
            for option, count in zip(self.options, counts, strict=True)
            if 2 * count >= max(counts)
        ]
        option = min(sufficient, key=lambda option: (bool(option.policy), option.cost))
        coverage = f"{len(option.list_provable(uplift))} of {len(option.detectable)} candidates"
        gain = f"a gain of {100 * uplift:.3g}% for {coverage}"
        advice = f"Today's log can already prove {gain}."
        if option.policy:
            advice = f"The cheapest way to prove {gain} is {format_option(option)}."
        return [advice, *self._describe_screening(), *self.notes]

    def _describe_screening(self) -> list[str]:
        return [
            f"`offab screen` starts a screening test. {option.screening.summary}"
            for option in self.options
            if option.screening
        ]

    def _explain_no_option(self, uplift: float) -> str:
        text = f"No option would prove a gain of {100 * uplift:.3g}%."
        outside_share = median(self.outside_pool_shares.values() or [0.0])
        if outside_share >= uplift:
            return (
                f"{text} The median candidate takes {outside_share:.0%} of its lists from outside "
                "production's pool, which no randomness within that pool can show. Only serving "
                "the candidates' own lists can, as a screening test does."
            )
        best = min(self.options, key=compute_median_uplift)
        if math.isinf(best_uplift := compute_median_uplift(best)):
            return (
                f"{text} The log has too few responses to check the items that the candidates "
                "prefer, under any of them. Lengthen log.window_days, or use a more frequent goal."
            )
        return (
            f"{text} The log has too few responses: at best, {format_option(best)} proves "
            f"{best_uplift:.1%} for the median candidate. That would take up to "
            f"{math.ceil((best_uplift / uplift) ** 2):,} times the traffic or the days."
        )


def compute_median_uplift(option: RandomizationOption) -> float:
    """Return the median candidate's least provable uplift, which is infinite if it has none."""
    if option.screening:
        return option.screening.detectable_uplift
    uplifts = [math.inf if value is None else value for value in option.detectable.values()]
    return median(uplifts or [math.inf])


def format_option(option: RandomizationOption) -> str:
    """Return the option's settings as one phrase."""
    if option.screening:
        return f"a screening test on {100 * option.screening.traffic:.3g}% of the users"
    settings = (f"{key} {value}" for key, value in option.policy.items() if key != "sampling")
    return ", ".join(settings) or "production as today"
