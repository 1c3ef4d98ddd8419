"""Each way of computing probabilities, against enumeration."""

import math
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

from offab.config.policies import ScoreTablePolicy
from offab.kernels import plackett_luce, thompson
from offab.kernels.plackett_luce.prefixes import compute_prefix_log_probabilities
from offab.policies.distributions import DistributionOptions
from offab.policies.kinds import build_distribution
from offab.policies.pools import Pools


def compute_next_item_probabilities(scores, selected, sampling, temperature):
    remaining = [i for i, s in enumerate(scores) if i not in selected and s > -math.inf]
    if sampling == "proportional":
        remaining = [i for i in remaining if scores[i] > 0]
    if not remaining:
        return {}
    best = max(scores[i] for i in remaining)
    odds = {
        "softmax": lambda i: math.exp((scores[i] - best) / temperature),
        "proportional": lambda i: scores[i] / best,
        "top_k": lambda i: float(scores[i] == best),
        "uniform": lambda i: 1.0,
    }[sampling]
    total = sum(map(odds, remaining))
    return {i: odds(i) / total for i in remaining}


def enumerate_marginals(scores, positions, sampling, temperature=1.0, epsilon=None):
    if sampling == "epsilon_greedy":
        greedy, uniform = (enumerate_marginals(scores, positions, s) for s in ("top_k", "uniform"))
        return (1 - epsilon) * greedy + epsilon * uniform
    out, sets = np.zeros((len(scores), positions)), {frozenset(): 1.0}
    for position in range(positions):
        next_states = defaultdict(float)
        for selected, probability in sets.items():
            for item, p in compute_next_item_probabilities(
                scores, selected, sampling, temperature
            ).items():
                out[item, position] += probability * p
                next_states[selected | {item}] += probability * p
        sets = next_states
    return out


def make_distribution(pools, positions, **policy_settings):
    offsets = np.cumsum([0, *map(len, pools)])
    scores = {"score": np.concatenate(pools).astype(float)}
    table = Pools(np.arange(len(pools)), offsets, np.arange(offsets[-1]), scores)
    declaration = ScoreTablePolicy(kind="scores", path="x", **policy_settings)
    return build_distribution(
        table, declaration, DistributionOptions(positions, 1, seed=7, is_production=True)
    )


def assert_exact(pools, positions, **policy_settings):
    actual = make_distribution(pools, positions, **policy_settings).compute_marginals()
    expected = np.vstack(
        [enumerate_marginals(pool, positions, **policy_settings) for pool in pools]
    )
    is_large = expected > 1e-9
    np.testing.assert_allclose(actual[is_large], expected[is_large], rtol=1e-6)
    np.testing.assert_allclose(actual[~is_large], expected[~is_large], atol=1e-14)
    assert (actual >= 0).all()


def make_pools_strategy(scores):
    return st.lists(st.lists(scores, min_size=1, max_size=8), min_size=1, max_size=3)


TIED = st.sampled_from([0.0, 1.0, -3.0, 25.0])
LOGITS = (
    TIED | st.floats(-8, 8) | st.floats(-60, 60) | st.floats(-1e300, 1e300) | st.just(-math.inf)
)
POSITIONS = st.integers(1, 9)


@given(make_pools_strategy(LOGITS), POSITIONS, st.sampled_from([1.0, 0.01, 7.0]))
@example([[1e15, 1e15 + 1, 1e15 + 2]], 2, 0.3)
@example([[0, -39, -80, -121, -160, -160.5, -161]], 7, 1.0)
def test_softmax(pools, positions, temperature):
    assert_exact(pools, positions, sampling="softmax", temperature=temperature)


@given(
    make_pools_strategy(st.sampled_from([0.0, 1.0, 1e-200, 1e200]) | st.floats(1e-12, 1e6)),
    POSITIONS,
)
def test_proportional(pools, positions):
    assert_exact(pools, positions, sampling="proportional")


@given(make_pools_strategy(LOGITS), POSITIONS, st.floats(0, 1))
def test_greedy(pools, positions, epsilon):
    assert_exact(pools, positions, sampling="top_k")
    assert_exact(pools, positions, sampling="epsilon_greedy", epsilon=epsilon)


@pytest.mark.parametrize(("items", "positions"), [(1000, 10), (300, 100), (40, 40), (20_000, 3)])
@pytest.mark.parametrize("score_std", [0, 2, 200])
def test_large_pools_fill_each_position_once(items, positions, score_std):
    scores = np.random.default_rng(0).normal(size=items) * score_std
    actual = make_distribution([scores], positions, sampling="softmax").compute_marginals()
    np.testing.assert_allclose(actual.sum(axis=0, dtype=float), 1, rtol=1e-6)
    assert actual.sum(axis=1).max() < 1 + 1e-6
    top = np.exp(scores - scores.max())
    np.testing.assert_allclose(actual[:, 0], top / top.sum(), rtol=1e-6, atol=1e-15)


def enumerate_marginals_by_level(levels, counts, positions):
    """Enumerate a pool with few distinct scores. A state counts each group's selected items."""
    out, states = np.zeros((len(levels), positions)), {(0,) * len(levels): 1.0}
    for position in range(positions):
        next_states = defaultdict(float)
        for selected, probability in states.items():
            odds = np.exp(levels) * (np.array(counts) - selected)
            for group in np.flatnonzero(odds):
                step = probability * odds[group] / odds.sum()
                out[group, position] += step / counts[group]
                next_states[(*selected[:group], selected[group] + 1, *selected[group + 1 :])] += (
                    step
                )
        states = next_states
    return np.repeat(out, counts, axis=0)


SCORE_GROUPS = st.tuples(
    st.floats(-4, 4) | st.floats(-25, 25), st.integers(1, 3) | st.integers(20, 400)
)


@given(st.lists(SCORE_GROUPS, min_size=2, max_size=5), st.integers(1, 10))
def test_large_pools_agree_with_enumeration(groups, positions):
    levels, counts = zip(*groups, strict=True)
    actual = make_distribution(
        [np.repeat(levels, counts)], positions, sampling="softmax"
    ).compute_marginals()
    expected = enumerate_marginals_by_level(levels, counts, positions)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-15)


@given(st.integers(11, 100), st.integers(-3, 12), st.integers(1, 40), st.floats(-9, 3))
@example(100, 0, 1, 0.0)
@example(100, 5, 5, -0.01)
def test_long_lists_from_nearly_tied_pools(positions, extra_count, others, level):
    levels, counts = (0.0, level), (positions + extra_count, others)
    actual = make_distribution(
        [np.repeat(levels, counts)], positions, sampling="softmax"
    ).compute_marginals()
    expected = enumerate_marginals_by_level(levels, counts, positions)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-15)


@given(st.lists(SCORE_GROUPS, min_size=2, max_size=3), st.integers(13, 100))
@settings(max_examples=25)
@example([(0.0, 199), (7.0, 1)], 100)
@example([(0.0, 3), (-39.5, 400), (-90.0, 2)], 70)
def test_long_lists_agree_with_enumeration(groups, positions):
    levels, counts = zip(*groups, strict=True)
    actual = make_distribution(
        [np.repeat(levels, counts)], positions, sampling="softmax"
    ).compute_marginals()
    expected = enumerate_marginals_by_level(levels, counts, positions)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-15)


def integrate_reference_marginals(scores, positions):
    """The kernel's integral, on a fine even grid in log t, with no division and no shortcut."""
    log_t = np.arange(-np.logaddexp.reduce(scores) - 25, 7 - np.sort(scores)[-positions], 0.06)
    z = np.exp(np.minimum(scores[:, None] + log_t, 6.5))
    q, p = np.exp(-z), -np.expm1(-z)

    def integrate_leave_one_out(items, others):
        if len(items) == 1:
            return [others @ (z * q)[items[0]] * 0.06]
        results, halves = [], np.array_split(items, 2)
        for kept, multiplied in (halves, halves[::-1]):
            product = others.copy()
            for item in multiplied:
                product[1:] = product[1:] * q[item] + product[:-1] * p[item]
                product[0] *= q[item]
            results += integrate_leave_one_out(kept, product)
        return results

    no_arrivals = np.eye(positions, 1) * np.ones(len(log_t))
    return np.array(integrate_leave_one_out(np.arange(len(scores)), no_arrivals))


@pytest.mark.parametrize(
    ("items", "positions"), [(100, 10), (200, 20), (200, 50), (70, 70), (200, 100)]
)
@pytest.mark.parametrize("score_std", [0.3, 1.5, 4, 30])
def test_distinct_scores_agree_with_the_reference_integral(items, positions, score_std):
    scores = np.random.default_rng(items).normal(size=items) * score_std
    actual = make_distribution([scores], positions, sampling="softmax").compute_marginals()
    np.testing.assert_allclose(
        actual, integrate_reference_marginals(scores, positions), rtol=1e-6, atol=1e-15
    )


@pytest.mark.parametrize("positions", [3, 10, 30, 100])
def test_marginals_are_independent_of_other_pools_and_of_the_dtype(positions):
    rng = np.random.default_rng(0)
    sizes, spreads = [64, 0, 1, 200, 31, 5, 130, 33], [1, 1, 1, 9, 0, 1e30, 2, 300]
    pools = [np.float32(rng.normal(size=n) * s) for n, s in zip(sizes, spreads, strict=True)]
    pools[6][::3] = pools[2][0] = -np.inf

    def compute_marginals(pools, dtype):
        offsets = np.cumsum([0, *map(len, pools)])
        out = np.zeros((offsets[-1], positions), np.float32)
        plackett_luce.fill_marginals(offsets, np.concatenate(pools).astype(dtype), 0.7, out)
        return out

    separately = np.vstack([compute_marginals([pool], np.float64) for pool in pools])
    np.testing.assert_array_equal(compute_marginals(pools, np.float32), separately)


@given(
    make_pools_strategy(LOGITS),
    POSITIONS,
    st.sampled_from(
        [
            {"sampling": "softmax"},
            {"sampling": "top_k"},
            {"sampling": "epsilon_greedy", "epsilon": 0.3},
        ]
    ),
)
def test_monte_carlo_converges_and_is_deterministic(pools, positions, policy_settings):
    drawn = make_distribution(
        pools, positions, **policy_settings, method="monte_carlo", draws=20_000
    )
    expected = np.vstack(
        [enumerate_marginals(pool, positions, **policy_settings) for pool in pools]
    )
    np.testing.assert_allclose(drawn.compute_marginals(), expected, atol=0.018)
    np.testing.assert_array_equal(drawn.compute_marginals(), drawn.compute_marginals())


@given(st.lists(TIED | st.floats(-9, 9), min_size=1, max_size=6), st.randoms(use_true_random=False))
def test_prefix_probabilities(scores, random):
    shown = random.sample(range(len(scores)), len(scores))

    def apply_chain_rule(sampling):
        steps = [
            compute_next_item_probabilities(scores, shown[:k], sampling, 1)[i]
            for k, i in enumerate(shown)
        ]
        return np.cumprod(steps)

    offsets, pool_indices = np.array([0, len(scores)]), np.zeros(1, np.int64)
    no_slots = np.zeros(0, bool)
    arguments = offsets, pool_indices, np.array(shown, np.int32), offsets, np.array(scores), 1.0
    np.testing.assert_allclose(
        np.exp(compute_prefix_log_probabilities(*arguments, -1.0, no_slots)),
        apply_chain_rule("softmax"),
    )
    greedy = 0.8 * apply_chain_rule("top_k") + 0.2 * apply_chain_rule("uniform")
    np.testing.assert_allclose(
        np.exp(compute_prefix_log_probabilities(*arguments, 0.2, no_slots)), greedy
    )


def test_thompson_matches_quadrature_for_two_items():
    first, second = stats.beta(47, 12198), stats.beta(8, 3566)
    wins, _ = integrate.quad(lambda x: first.pdf(x) * second.cdf(x), 0, 0.02, epsabs=1e-12)
    actual = thompson.integrate_marginals(np.array([47.0, 8]), np.array([12198.0, 3566]), 3)
    np.testing.assert_allclose(actual, [[wins, 1 - wins, 0], [1 - wins, wins, 0]], rtol=1e-7)


SHAPES = st.floats(-2, 7).map(lambda power: 10**power)


@given(st.lists(st.tuples(SHAPES, SHAPES), min_size=1, max_size=6))
def test_thompson_marginals_are_doubly_stochastic(shapes):
    actual = thompson.integrate_marginals(*np.array(shapes).T, len(shapes))
    np.testing.assert_allclose([actual.sum(axis=0), actual.sum(axis=1)], 1, atol=1e-6)


def test_thompson_agrees_with_its_simulation():
    rng = np.random.default_rng(0)
    alpha, beta = rng.uniform(0.5, 60, 30), rng.uniform(500, 2000, 30)
    drawn = thompson.simulate_marginals(alpha, beta, 3, 50_000, rng)
    np.testing.assert_allclose(drawn, thompson.integrate_marginals(alpha, beta, 3), atol=0.01)
