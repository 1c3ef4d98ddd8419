"""Builders of small online test results."""

import pandas as pd

CTR = "clicks/impressions"


def make_five_groups(**columns):
    """Click-through rate follows recall closely, with an elasticity near 1."""
    table = {
        "group": ["a", "b", "c", "d", "e"],
        "recall": [0.30, 0.32, 0.34, 0.36, 0.38],
        "clicks": [30_100, 32_050, 33_800, 36_300, 37_900],
        "impressions": 1_000_000,
    }
    return pd.DataFrame(table | columns)
