"""`take_rows` against Arrow's take, and `factorize` against a dictionary."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab.kernels.hashing import factorize
from offab.kernels.ragged import take_rows


@pytest.mark.parametrize("make_list_type", [pa.list_, pa.large_list])
@pytest.mark.parametrize(
    ("lists", "value_type"),
    [
        ([[9], [1, -2], [], [3]], pa.int32()),
        ([[9.0], [0.5, -np.inf], [], [3.0]], pa.float64()),
        ([[9], [1, None], [], [3]], pa.int64()),
        ([[9], [1, 2], None, [3]], pa.int64()),
        ([["z"], ["a", "b"], [], ["c"]], pa.string()),
    ],
)
def test_take_rows_matches_arrow_on_a_sliced_column(make_list_type, lists, value_type):
    array = pa.array(lists, make_list_type(value_type)).slice(1)
    for indices in (np.array([2, 0, 1, 0]), np.empty(0, np.int64)):
        for column in (pa.chunked_array([array]), pa.chunked_array([array[:1], array[1:]])):
            assert take_rows(column, indices).equals(array.take(indices))


@given(st.lists(st.lists(st.integers(-3, 3), max_size=12), max_size=5))
def test_factorize_keeps_equal_values_of_different_segments_apart(segments):
    offsets = np.cumsum([0, *map(len, segments)])
    values = np.array([value for segment in segments for value in segment], np.int64)
    keys = [(start, value) for start, stop in pairwise(offsets) for value in values[start:stop]]
    distinct_keys = list(dict.fromkeys(keys))

    indices, first_rows = factorize(values, offsets)

    assert indices.tolist() == list(map(distinct_keys.index, keys))
    assert first_rows.tolist() == list(map(keys.index, distinct_keys))
