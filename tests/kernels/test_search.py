"""The lookup of codes in a sorted array."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from offab.kernels.hashing import search_sorted_exact

CODES = st.lists(st.integers(-9, 9) | st.integers(-(2**63), 2**63 - 1), max_size=40)


@given(CODES, CODES)
def test_the_search_finds_the_first_match_among_any_codes(queries, codes):
    queries, codes = [*queries, *codes], sorted(codes)
    indices = search_sorted_exact(np.array(queries, np.int64), np.array(codes, np.int64))
    assert indices.tolist() == [codes.index(code) if code in codes else -1 for code in queries]
