"""The variance that a screening test would have, from its contenders' overlap on a few users."""

from collections.abc import Sequence

import numpy as np

from offab.config.online import OnlineSettings
from offab.experiments.screening.design import DEFAULT_TRAFFIC
from offab.experiments.traffic import TrafficModel


def compute_design_effects(
    exposures: Sequence[np.ndarray | None], production: np.ndarray | None
) -> list[float]:
    """Return `ScreeningForecast.design_effects`. They barely depend on the share of the traffic.

    Args:
        exposures: For each contender, best first: its share of the exposure by action. None if only
            its own arm's rows could count for it.
        production: The same for production; None if its rows can't count for a contender.
    """
    effects, total = [], np.zeros(1)
    for count, added in enumerate(exposures, start=1):
        total = total if added is None else total + added
        mixture = total * DEFAULT_TRAFFIC / count
        if production is not None:
            mixture = mixture + (1 - DEFAULT_TRAFFIC) * production
        precisions = np.divide(1, mixture, out=np.zeros(len(mixture)), where=mixture > 0)
        variances = [
            count / DEFAULT_TRAFFIC + 1
            if exposure is None
            else exposure**2 @ precisions + 1
            if production is None
            else (exposure - production) ** 2 @ precisions
            for exposure in exposures[:count]
        ]
        effects.append(float(np.median(variances)) * DEFAULT_TRAFFIC)
    return effects


def compute_relative_variances(traffic: TrafficModel, settings: OnlineSettings) -> dict[int, float]:
    """Return `ScreeningForecast.relative_variances` for each duration that `settings` allow."""
    remaining_share = 1 - traffic.predict_explained_share(settings.cuped_days)
    variances = {}
    for days in settings.durations:
        transient, persistent = traffic.predict_variance(days)
        variance = transient + remaining_share * persistent
        variances[days] = variance / traffic.predict_value(days) ** 2
    return variances
