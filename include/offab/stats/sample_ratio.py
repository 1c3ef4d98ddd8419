"""The sample ratio mismatch (SRM) test of an experiment's groups."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

SAMPLE_RATIO_ALPHA = 0.001


@dataclass(frozen=True)
class SampleRatioTest:
    p_value: float
    expected_counts: np.ndarray  # (groups,)
    worst_index: int  # of the group that contributes most to the chi-squared statistic

    @property
    def is_mismatch(self) -> bool:
        return not self.p_value >= SAMPLE_RATIO_ALPHA  # an undefined p-value fails the test


def run_sample_ratio_test(user_counts: ArrayLike, planned_shares: ArrayLike) -> SampleRatioTest:
    """Run Pearson's chi-squared test of each group's number of users against its planned share.

    `planned_shares` must be positive, and are normalized to sum to 1.
    """
    counts, shares = np.asarray(user_counts, float), np.asarray(planned_shares, float)
    expected_counts = counts.sum() * shares / shares.sum()
    contributions = (counts - expected_counts) ** 2 / expected_counts
    p_value = float(special.chdtrc(len(counts) - 1, contributions.sum()))
    return SampleRatioTest(p_value, expected_counts, int(contributions.argmax()))
