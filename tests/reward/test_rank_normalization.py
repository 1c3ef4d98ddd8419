"""Rank normalization of a policy's scores, against a binary search of the knots."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab.reward.rank_normalization import RankNormalizer

SHAPES = {
    "normal": lambda x: x,
    "single precision": lambda x: x.astype(np.float32),
    "skewed": lambda x: np.exp(12 * x),
    "timestamps": lambda x: 1.8e15 + np.round(100 * x),
    "three values": np.sign,
    "constant": np.zeros_like,
    "tiny": lambda x: x * 1e-310,
    "as wide as floats go": lambda x: np.tanh(x) * 1.7e308,
    "masked": lambda x: np.where(x < 0, -np.inf, x),
}


@pytest.mark.parametrize("shape", SHAPES)
@given(st.integers(0, 1000))
def test_values_and_summaries(shape, seed):
    rng = np.random.default_rng(seed)
    scores = SHAPES[shape](rng.normal(size=2000))
    normalizer, offsets = (
        RankNormalizer.from_scores(scores[:500]),
        np.r_[0, rng.integers(1, 50, 60).cumsum()],
    )
    score_indices = rng.integers(-1, len(scores), offsets[-1]).astype(np.int32)
    logged_shares, out = rng.random((2, len(score_indices)), np.float32)

    summaries = normalizer.normalize_into(scores, score_indices, offsets, logged_shares, out)
    values = normalizer.values[
        normalizer.knots.searchsorted(np.append(scores, -np.inf)[score_indices])
    ]
    for context, actions in enumerate(np.split(np.arange(len(score_indices)), offsets[1:-1])):
        context_values = values[actions]
        assert out[actions] == pytest.approx(context_values - context_values.mean(), abs=1e-5)
        expected = (
            context_values.mean(),
            context_values.std(),
            (context_values - context_values.mean()) @ logged_shares[actions],
        )
        assert summaries[:, context] == pytest.approx(expected, abs=1e-4)
