"""Offline metrics from the rank that a recommender gave each next click."""

from math import sqrt

import numpy as np
from scipy.special import stdtrit

from offab.errors import InputError
from offab.limits import MAX_POSITIONS
from offab.sessions.front import MetricEstimate

MISS = 0  # the rank of a click whose item is not in the list


def check_k(k: int) -> None:
    if not 1 <= k <= MAX_POSITIONS:
        raise InputError(f"K must be from 1 to {MAX_POSITIONS}, not {k}.")


def find_ranks(lists: np.ndarray, clicked: np.ndarray) -> np.ndarray:
    """Return the 1-based rank of each clicked item in its row of `lists`, or MISS."""
    matches = lists == clicked[:, None]
    return np.where(matches.any(axis=1), matches.argmax(axis=1) + 1, MISS)


def compute_offline_metrics(
    ranks: np.ndarray, is_ordered: np.ndarray, session_indices: np.ndarray, k: int
) -> dict[str, MetricEstimate]:
    """Return recall, order density (OD), their product, NDCG and MRR at `k`, over the clicks."""
    is_hit = (ranks != MISS) & (ranks <= k)
    rank = np.maximum(ranks, 1).astype(float)
    return {
        "recall": estimate_clustered_mean(is_hit, session_indices),
        "od": estimate_clustered_mean(is_ordered[is_hit], session_indices[is_hit]),
        "product": estimate_clustered_mean(is_hit & is_ordered, session_indices),
        "ndcg": estimate_clustered_mean(is_hit / np.log2(rank + 1), session_indices),
        "mrr": estimate_clustered_mean(is_hit / rank, session_indices),
    }


def estimate_clustered_mean(values: np.ndarray, session_indices: np.ndarray) -> MetricEstimate:
    """Return the mean of values in [0, 1], with a 95% confidence interval clustered by session.

    The delta method gives the variance of the ratio of two sums over sessions. The interval is
    Wilson's at the effective sample size for that variance, so it stays inside [0, 1] and has a
    positive width when there are no successes.
    """
    if not len(values):
        return MetricEstimate(value=None)
    mean = float(values.mean())
    session_count = np.count_nonzero(np.bincount(session_indices))
    if session_count < 2:
        return MetricEstimate(value=mean)
    residuals = np.bincount(session_indices, weights=values - mean)
    variance = float(residuals @ residuals) / len(values) ** 2 * session_count / (session_count - 1)
    effective_size = mean * (1 - mean) / variance if variance > 1e-24 else session_count
    shrinkage = stdtrit(session_count - 1, 0.975) ** 2 / effective_size
    center = (mean + shrinkage / 2) / (1 + shrinkage)
    half_width = sqrt(shrinkage * mean * (1 - mean) + shrinkage**2 / 4) / (1 + shrinkage)
    return MetricEstimate(
        value=mean,
        low=np.clip(center - half_width, 0, mean),
        high=np.clip(center + half_width, mean, 1),
    )
