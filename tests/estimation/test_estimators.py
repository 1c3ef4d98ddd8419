"""Each estimator and its interval, against a slow reference implementation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab.accumulation.slices import SliceAccumulator, estimate_slice_uplift
from offab.estimation.estimators import (
    ESTIMATORS,
    RESPONSE,
    EstimatorOptions,
    select_required_terms,
)
from offab.propensity.marginal_kernels import compute_inverse_expected_weight
from offab.stats.clustered import ROWS, ClusteredSums, sum_terms_by_user
from offab.stats.weight_histogram import WeightHistogram

CAP = 3.0


def make_random_rows(seed, users=40):
    rng = np.random.default_rng(seed)
    user = np.sort(np.r_[np.arange(users), rng.integers(users, size=300)])
    n = len(user)
    names = ("r", "q", "dm", "z", "g")
    rows = {name: rng.uniform(0.1, 1, n) for name in names}
    return rows | {"user": user, "w": rng.lognormal(0, 1.2, n), "stratum": rng.integers(2, size=n)}


def compute_reference(name, rows, counts, zero_capping=False, beta=None):
    """`counts` is how many times each row counts."""

    def compute_mean(values, where=True):
        return np.sum(values * counts * where) / np.sum(counts * where)

    w, r, e, dm = rows["w"], rows["r"], rows["r"] - rows["q"], rows["dm"]
    v = np.where(w > CAP, 0 if zero_capping else CAP, w)
    strata = [rows["stratum"] == s for s in (0, 1)]
    return {
        "is": lambda: compute_mean(w * r),
        "cis": lambda: compute_mean(v * r),
        "snips": lambda: compute_mean(w * r) / compute_mean(w),
        "replay": lambda: compute_mean(w * r) / compute_mean(w),
        "ncis": lambda: compute_mean(v * r) / compute_mean(v),
        "piece_ncis": lambda: sum(
            compute_mean(s) * compute_mean(v * r, s) / compute_mean(v, s) for s in strata
        ),
        "point_ncis": lambda: compute_mean(v * r / rows["z"]),
        "beta_ips": lambda: beta + compute_mean(w * (r - beta)),
        "mips": lambda: compute_mean(rows["g"] * r),
        "dm": lambda: compute_mean(dm),
        "dr": lambda: compute_mean(dm + w * e),
        "dr_capped": lambda: compute_mean(dm + np.minimum(w, CAP) * e),
        "dr_switch": lambda: compute_mean(dm + w * (w <= CAP) * e),
        "dr_shrunk": lambda: compute_mean(dm + 36 * w / (w**2 + 36) * e),
        "sndr": lambda: compute_mean(dm) + compute_mean(w * e) / compute_mean(w),
    }[name]()


def compute_influences(statistic, user):
    """Return each user's influence, by central differences in the user's weight."""
    steps = [1e-6 * (user == user_id) for user_id in np.unique(user)]
    return np.array([(statistic(1 + step) - statistic(1 - step)) / 2e-6 for step in steps])


def compute_best_beta(rows):
    w, r, user = rows["w"], rows["r"], rows["user"]
    x = compute_influences(lambda counts: np.average((w - 1) * r, weights=counts), user)
    y = compute_influences(lambda counts: np.average(w, weights=counts), user)
    return x @ y / (y @ y)


def accumulate_sums(rows, formulas):
    indicators = {f"in {s}": (rows["stratum"] == s) * 1.0 for s in (0, 1)}
    columns = {
        "1": np.ones(len(rows["r"])),
        "r": rows["r"],
        "e": rows["r"] - rows["q"],
        "dm": rows["dm"],
        "r/z": rows["r"] / rows["z"],
        "g r": rows["g"] * rows["r"],
        **indicators,
        **{f"r {name}": rows["r"] * values for name, values in indicators.items()},
    }
    terms = list(dict.fromkeys([ROWS, RESPONSE, *select_required_terms(formulas, columns)]))
    offsets = np.r_[0, np.cumsum(np.bincount(rows["user"]))]
    # Two shards, to test that they merge.
    shards = (offsets[:16], offsets[15:])
    first, second = (
        ClusteredSums.from_user_sums(
            terms, sum_terms_by_user(terms, rows["w"], columns, shard_offsets)
        )
        for shard_offsets in shards
    )
    return first + second


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize(("seed", "zero_capping"), [(0, False), (1, True)])
def test_value_and_variance_of_the_uplift(name, seed, zero_capping):
    rows = make_random_rows(seed)
    formula = ESTIMATORS[name](EstimatorOptions(CAP, zero_capping, stratum_count=2))
    sums, beta = accumulate_sums(rows, [formula]), compute_best_beta(rows)

    def compute_uplift(counts):
        return compute_reference(name, rows, counts, zero_capping, beta) - np.average(
            rows["r"], weights=counts
        )

    actual = formula(sums) - sums.compute_mean(RESPONSE)
    assert actual.value == pytest.approx(compute_uplift(np.ones(len(rows["r"]))), rel=1e-6)
    assert actual.variance == pytest.approx(
        (compute_influences(compute_uplift, rows["user"]) ** 2).sum() * 40 / 39, rel=1e-5
    )


def test_a_ratio_with_no_weight_is_none_and_not_zero():
    rows = make_random_rows(0)
    formula = ESTIMATORS["snips"](EstimatorOptions())
    assert formula(accumulate_sums(rows | {"w": rows["w"] * 0}, [formula])) is None


@given(st.integers(0, 1000), st.sampled_from([1.0, 3.0, 10.0, np.inf]))
def test_the_histogram_gives_any_caps_moments(seed, cap):
    rows = make_random_rows(seed)
    w = rows["w"] ** 3
    histogram = WeightHistogram.from_weights(w[:100]) + WeightHistogram.from_weights(w[100:])
    v = np.minimum(w, cap)
    assert histogram.compute_moments(cap) == pytest.approx([(v**n).sum() for n in range(3)])
    assert histogram.compute_effective_sample_size(cap) == pytest.approx(v.sum() ** 2 / (v @ v))
    assert histogram.max_weight == w.max()


def test_a_slice_has_its_own_mean_and_error_by_user():
    rows = make_random_rows(2)
    row_indices = np.arange(len(rows["r"]))
    offsets = rows["user"].searchsorted(np.arange(rows["user"].max() + 2))
    sample_weight = np.ones(len(row_indices))
    accumulator = SliceAccumulator(offsets, rows["stratum"], 2, sample_weight, row_indices)
    corrections = rows["r"] - rows["dm"]
    gains = accumulator.sum_by_group(rows["dm"], row_indices.astype(np.uint32), corrections)
    actual = estimate_slice_uplift(accumulator.compute_sums(gains)[1])
    r, user = (rows[name][rows["stratum"] == 1] for name in ("r", "user"))
    by_user = compute_influences(lambda counts: np.average(r, weights=counts), user)
    assert actual.value == pytest.approx(r.mean())
    assert actual.standard_error**2 == pytest.approx(
        by_user @ by_user * len(by_user) / (len(by_user) - 1)
    )


def test_midzuno_sen_removes_most_of_the_bias_of_few_draws():
    rng, draws, trials = np.random.default_rng(0), 20, 40_000
    a, b = np.array([0.9, 0.09, 0.01]), np.array([0.2, 0.3, 0.5])
    counted = (rng.multinomial(draws, b, trials) / draws).reshape(-1, 1)
    action_arrays = np.arange(trials + 1) * 3, np.arange(3 * trials, dtype=np.int32)

    def compute_mean_inverse(declared_draws):
        marginal_arrays = counted, np.tile(a, trials)[:, None], np.full(trials, declared_draws)
        return compute_inverse_expected_weight(
            *action_arrays, *marginal_arrays, 0.0, 2.0, False
        ).mean()

    exact = 1 / np.minimum(b, 2 * a).sum()
    assert exact == pytest.approx(2.5)
    # As in a run, the cap is applied to the Monte Carlo probabilities.
    noisy = np.mean(1 / np.minimum(counted.reshape(-1, 3), 2 * a).sum(axis=1))
    assert compute_mean_inverse(0) == pytest.approx(noisy)
    assert abs(compute_mean_inverse(draws) - exact) < 0.5 * abs(noisy - exact)
