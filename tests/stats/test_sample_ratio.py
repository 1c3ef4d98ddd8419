import pytest
from scipy import stats

from offab.stats.sample_ratio import run_sample_ratio_test


def test_the_p_value_agrees_with_scipy():
    result = run_sample_ratio_test([510, 270, 220], [2, 1, 1])
    assert result.expected_counts.tolist() == [500, 250, 250]
    assert result.p_value == pytest.approx(stats.chisquare([510, 270, 220], [500, 250, 250]).pvalue)
    assert (result.worst_index, result.is_mismatch) == (2, False)


def test_a_group_that_lost_users_is_a_mismatch():
    assert run_sample_ratio_test([5_000, 4_500], [0.5, 0.5]).is_mismatch
