"""The sums over a policy's support, against dense arrays, for slates of any length."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab.accumulation.exposure_kernels import sum_support
from offab.propensity.marginal_kernels import find_support

CONTEXT_COUNT, ITEM_COUNT, ENTRY_COUNT = 4, 9, 20
CAP, CAPS = np.float32(1.5), np.array([0.5, 2], np.float32)


@given(st.integers(0, 1000), st.sampled_from([1, 5, 16, 17, 100]))
def test_sums_by_position_and_by_action_match_dense_arrays(seed, position_count):
    rng, action_count = np.random.default_rng(seed), CONTEXT_COUNT * ITEM_COUNT
    entries = rng.integers(-1, ENTRY_COUNT, action_count, np.int32)
    kept_entries = np.arange(0, ENTRY_COUNT, 2, np.int32)
    action_offsets = np.arange(0, action_count + 1, ITEM_COUNT)
    offsets, actions, support_entries, _ = find_support(
        action_offsets, entries, kept_entries, ENTRY_COUNT
    )
    marginals = rng.random((len(kept_entries), position_count), np.float32)
    logging = rng.random((action_count, position_count), np.float32)
    relevance = rng.random(action_count, np.float32)
    position_exposure = rng.random(position_count, np.float32)
    is_in_pool = rng.random(action_count) < 0.8

    context_sums, exposures = sum_support(
        offsets,
        actions,
        support_entries,
        marginals,
        logging,
        is_in_pool,
        relevance,
        position_exposure,
        CAP,
        CAPS,
    )

    is_in_support = np.isin(entries, kept_entries)
    assert actions.tolist() == np.flatnonzero(is_in_support).tolist()
    target = marginals[entries // 2] * (is_in_support & is_in_pool)[:, None]
    capped = np.minimum(target, CAP * logging)
    terms = np.stack([target * relevance[:, None], target, capped])
    expected_sums = terms.reshape(3, CONTEXT_COUNT, ITEM_COUNT, position_count).sum(axis=2)
    assert context_sums == pytest.approx(expected_sums, abs=1e-5)
    excesses = [(target - cap * logging).clip(0) for cap in CAPS]
    expected_exposures = np.stack([target, capped, *excesses]) @ position_exposure
    assert exposures == pytest.approx(expected_exposures.T[actions], abs=1e-4)
