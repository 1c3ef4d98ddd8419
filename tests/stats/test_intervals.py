"""How bias bounds enter an interval."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab.stats.intervals import Z_95, BiasBound, UpliftEstimate

SIZES = st.floats(0, 5)
BOUNDS = st.builds(BiasBound, st.just("x"), st.floats(-5, 0), SIZES, st.booleans())
UPLIFTS = st.builds(
    UpliftEstimate,
    st.floats(-20, 20),
    st.floats(0.1, 5),
    st.floats(2, 1e6),
    st.lists(BOUNDS, max_size=3).map(tuple),
)


def test_worst_cases_add_linearly_and_other_bounds_add_in_quadrature():
    model_bound = BiasBound.from_standard_deviation("model", 4)
    uplift = UpliftEstimate(
        10, 3, 1e9, (model_bound, BiasBound("unseen", -1, 2, is_worst_case=True))
    )
    assert (uplift.low, uplift.high) == pytest.approx((9 - 5 * Z_95, 12 + 5 * Z_95))


@given(UPLIFTS)
def test_the_p_value_and_the_probability_agree_with_the_interval(uplift):
    assert uplift.compute_p_value(uplift.low) == pytest.approx(0.05)
    assert uplift.compute_probability_above(uplift.low) == pytest.approx(0.975)
    assert uplift.compute_probability_above(uplift.high) == pytest.approx(0.025)
    unbiased = uplift.without_bound("x")
    assert uplift.low <= unbiased.low < unbiased.high <= uplift.high


@given(UPLIFTS, st.floats(0.1, 10))
def test_a_negative_factor_swaps_the_ends_of_the_interval(uplift, factor):
    scaled = uplift.scale(-factor)
    assert (scaled.low, scaled.high) == pytest.approx((-factor * uplift.high, -factor * uplift.low))
