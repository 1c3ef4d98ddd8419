"""How often the track record trusts an offline metric, from simulated past tests.

Run it as `python -m benchmarks.past_tests`.
"""

import datetime as dt
from collections import Counter

import numpy as np

from offab.queue import Entry, Evidence, OnlineResult
from offab.study.track_record import compute_track_record

UPLIFT_DEVIATION = 0.03  # of the true relative uplifts, between tests
ONLINE_ERROR = 0.01  # the standard error of each online result


def simulate_tests(rng: np.random.Generator, test_count: int, correlation: float) -> list[Entry]:
    """Return tests whose difference in `ndcg` has `correlation` with the true uplift.

    `random` is independent of it. Each test has its own control, whose metrics vary more than the
    differences do.
    """
    entries = []
    for index in range(test_count):
        truth, metric_noise, random_value, online_noise = rng.normal(size=4)
        difference = correlation * truth + np.sqrt(1 - correlation**2) * metric_noise
        uplift = UPLIFT_DEVIATION * truth + ONLINE_ERROR * online_noise
        control = rng.uniform(0.2, 0.4)
        evidence = Evidence(
            run_id="",
            batch="",
            date=dt.date(2026, 1, 1),
            verdict=None,
            goal="click",
            direction="up",
            baseline=1,
            tags={"ndcg": control + 0.01 * difference, "random": control + 0.01 * random_value},
            control_tags={"ndcg": control, "random": control},
        )
        margin = 1.96 * ONLINE_ERROR
        entries.append(
            Entry(
                candidate=f"model-{index}",
                version="imported",
                state="finished",
                reason="",
                latest=evidence,
                when_queued=evidence,
                online=OnlineResult(
                    uplift=uplift, uplift_low=uplift - margin, uplift_high=uplift + margin
                ),
                changed_at=dt.datetime(2026, 1, 1, tzinfo=dt.UTC),
            )
        )
    return entries


def measure_trust_rates(trial_count: int, test_count: int, correlation: float) -> dict[str, float]:
    """Return the share of trials in which each metric is trusted."""
    rng, counts = np.random.default_rng(0), Counter[str]()
    for _ in range(trial_count):
        record = compute_track_record(simulate_tests(rng, test_count, correlation), "click")
        counts.update(score.metric for score in record.metrics if score.trusted)
    return {name: counts[name] / trial_count for name in ("ndcg", "random")}


def main() -> None:
    print(
        "| Tests | Correlation with the true uplift | It is trusted | A random metric is trusted |"
    )
    print("|---|---|---|---|")
    for test_count, correlation in ((12, 0.9), (12, 0.7), (12, 0.5), (24, 0.7)):
        rates = measure_trust_rates(1_000, test_count, correlation)
        print(f"| {test_count} | {correlation} | {rates['ndcg']:.1%} | {rates['random']:.1%} |")


if __name__ == "__main__":
    main()
