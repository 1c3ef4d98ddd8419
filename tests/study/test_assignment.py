import pandas as pd
from scipy import stats

from offab.study.assignment import assign_group


def test_hash_matches_the_documented_formula():
    # printf 'front:user-1' | sha256sum
    assert assign_group("user-1", "front", range(2**32)) == 0x35B19695
    assert assign_group(17, "front", "abcde") == assign_group("17", "front", "abcde")


def test_assignments_are_uniform_and_independent_between_salts():
    first_groups, second_groups = (
        [assign_group(user, salt, "abcde") for user in range(20_000)] for salt in "12"
    )
    counts = pd.crosstab(pd.Series(first_groups), pd.Series(second_groups)).to_numpy()
    assert counts.shape == (5, 5)
    assert stats.chisquare(counts.ravel()).pvalue > 0.01
