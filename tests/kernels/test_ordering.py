"""`order_lists` against NumPy's lexsort."""

import numpy as np
import pytest

from offab.kernels.ordering import order_lists


@pytest.mark.parametrize("distinct_count", [1, 5, 10**9])
@pytest.mark.parametrize("has_infinities", [False, True])
def test_each_list_is_sorted_by_value_and_then_by_key(distinct_count, has_infinities):
    rng, sizes = np.random.default_rng(0), [0, 1, 7, 100, 400, 401, 0, 2000, 3]
    offsets, list_indices = np.r_[0, np.cumsum(sizes)], np.repeat(np.arange(len(sizes)), sizes)
    values = rng.integers(distinct_count, size=offsets[-1]).astype(np.float64)
    if has_infinities:
        values[::3] = -np.inf
    tie_keys = rng.permutation(len(values))
    expected = np.lexsort((-tie_keys, -values, list_indices))

    np.testing.assert_array_equal(order_lists(offsets, values, tie_keys), expected)

    order = order_lists(offsets, values)
    np.testing.assert_array_equal(values[order], values[expected])
    np.testing.assert_array_equal(list_indices[order], list_indices)
    assert len(set(order)) == len(values)
