"""Greedy lists, against an enumeration of every list and every way of breaking ties."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab.kernels import greedy
from offab.policies.distributions import ScoreDistribution
from offab.policies.pools import Pools

SCORES = st.lists(st.sampled_from([-np.inf, -2.5, -0.0, 0.0, 1.0, 1e30]), min_size=1, max_size=5)
EXPLORATION = st.fixed_dictionaries(
    {
        "epsilon": st.sampled_from([0.0, 0.3, 1.0]),
        "epsilon_slots": st.sampled_from([(), (0, 1, 2, 3), (0,), (1, 3), (2,)]),
        "swap_probability": st.sampled_from([0.0, 0.2, 1.0]),
    }
)


def enumerate_slates(scores, positions, epsilon, epsilon_slots, swap_probability):
    """Return each slate's probability, as a dictionary."""
    eligible, probabilities = np.flatnonzero(scores > -np.inf), Counter()
    for shown in itertools.permutations(eligible, min(positions, len(eligible))):
        remaining, exploit_steps, explore_steps = list(eligible), [], []
        for item in shown:
            best = [other for other in remaining if scores[other] == scores[remaining].max()]
            exploit_steps.append((item in best) / len(best))
            explore_steps.append(1 / len(remaining))
            remaining.remove(item)
        probability = (1 - epsilon) * np.prod(exploit_steps) + epsilon * np.prod(explore_steps)
        if epsilon_slots:
            epsilons = np.array([epsilon * (k in epsilon_slots) for k in range(len(shown))])
            probability = np.prod((1 - epsilons) * exploit_steps + epsilons * explore_steps)
        probabilities[shown] += probability * (1 - swap_probability * (len(shown) > 1))
        for k in range(len(shown) - 1):
            swapped = (*shown[:k], shown[k + 1], shown[k], *shown[k + 2 :])
            probabilities[swapped] += probability * swap_probability / (len(shown) - 1)
    return probabilities


def enumerate_marginals(scores, positions, **settings):
    out = np.zeros((len(scores), positions))
    for shown, probability in enumerate_slates(scores, positions, **settings).items():
        out[list(shown), range(len(shown))] += probability
    return out


def make_distribution(pools, positions, dtype=np.float64, **settings):
    offsets, scores = np.cumsum([0, *map(len, pools)]), np.concatenate(pools).astype(dtype)
    entries = Pools(np.arange(len(pools)), offsets, np.arange(len(scores)))
    return ScoreDistribution(entries, scores, positions, **settings)


@given(
    st.lists(SCORES, min_size=1, max_size=3),
    st.integers(1, 4),
    EXPLORATION,
    st.sampled_from([np.float32, np.float64]),
)
def test_probabilities(pools, positions, settings, dtype):
    distribution = make_distribution(pools, positions, dtype, **settings)
    expected = np.vstack([enumerate_marginals(np.array(p), positions, **settings) for p in pools])
    assert distribution.compute_marginals() == pytest.approx(expected, abs=1e-12)
    if distribution.is_top_k:
        offsets, scores = distribution.pools.offsets, distribution.scores
        support = greedy.TopKSupport.from_scores(offsets, scores, positions)
        compact = np.zeros_like(expected)
        compact[support.entries] = support.compute_marginals()
        assert compact == pytest.approx(expected, abs=1e-7)


@given(SCORES, st.integers(1, 4), st.integers(1, 4), EXPLORATION)
def test_probabilities_of_prefixes(scores, positions, logged_count, settings):
    """The log may hold only the top of a list, and the pool isn't the first."""
    slates = enumerate_slates(np.array(scores), positions, **settings)
    size = min(positions, logged_count, len(scores))
    logged = list(itertools.permutations(range(-1, len(scores)), size))
    expected = [
        sum(value for slate, value in slates.items() if slate[:length] == shown[:length])
        for shown in logged
        for length in range(1, size + 1)
    ]
    entries = np.ravel(logged).astype(np.int32)
    distribution = make_distribution([[0.0], scores], positions, **settings)
    actual = distribution.compute_prefix_log_probabilities(
        np.arange(len(logged) + 1) * size, np.ones(len(logged), int), entries + (entries >= 0)
    )
    assert np.exp(actual) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("epsilon_slots", [(), (0, 1, 2), (1,)])
@pytest.mark.parametrize("swap_probability", [0.0, 0.4])
def test_drawn_lists_follow_the_probabilities(epsilon_slots, swap_probability):
    scores, requests = np.array([2.0, 1, 1, 0, -np.inf]), 40_000
    seeds = np.random.default_rng(0).integers(2**62, size=requests)
    settings = {
        "epsilon": 0.3,
        "epsilon_slots": epsilon_slots,
        "swap_probability": swap_probability,
    }
    distribution = make_distribution([scores], 3, **settings)
    lists = distribution.sample_slates(np.zeros(requests, int), seeds)
    frequencies = (lists[:, None, :] == np.arange(5)[:, None]).mean(axis=0)
    assert frequencies == pytest.approx(enumerate_marginals(scores, 3, **settings), abs=0.01)


@given(
    st.integers(0, 1000),
    st.sampled_from([1, 5, 33, 100]),
    st.sampled_from([3, 70, 300]),
    st.sampled_from([2, 50, 10**6]),
    st.sampled_from([np.float32, np.float64]),
)
def test_top_k_support_of_pools_of_different_sizes(seed, positions, max_pool_size, levels, dtype):
    rng = np.random.default_rng(seed)
    offsets = np.r_[0, rng.integers(1, max_pool_size, 70).cumsum()]
    scores = rng.integers(-levels, levels, offsets[-1]).astype(dtype)
    scores[rng.random(len(scores)) < 0.2] = -np.inf
    pools = np.split(scores, offsets[1:-1])
    higher_counts = np.concatenate([(pool > pool[:, None]).sum(axis=1) for pool in pools])
    tie_counts = np.concatenate([(pool == pool[:, None]).sum(axis=1) for pool in pools])
    shown = np.flatnonzero((higher_counts < positions) & (scores > -np.inf))

    support = greedy.TopKSupport.from_scores(offsets, scores, positions)
    assert support.entries.tolist() == shown.tolist()
    assert support.offsets.tolist() == shown.searchsorted(offsets).tolist()
    assert (support.higher_counts.tolist(), support.tie_counts.tolist()) == (
        higher_counts[shown].tolist(),
        tie_counts[shown].tolist(),
    )
