from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from offab.pareto.batches import BatchSampler
from offab.pareto.settings import Training


@settings(max_examples=15)
@given(context=st.integers(1, 35), batch_clicks=st.integers(10, 2_000))
def test_an_epoch_holds_every_next_click_once(small_sessions, context, batch_clicks):
    batches = BatchSampler(small_sessions, Training(context=context, batch_clicks=batch_clicks))
    seen, names = Counter(), np.array(batches.catalogue)
    for batch in map(
        batches.__getitem__, range(batches.steps_per_epoch, 2 * batches.steps_per_epoch)
    ):
        columns = names[batch.items[:, :-1]], names[batch.items[:, 1:]], batch.is_ordered[:, 1:]
        seen.update(zip(*(column[batch.is_valid] for column in columns), strict=True))
        assert batch.is_valid.shape[1] <= context
    items = np.array(small_sessions.catalogue)[small_sessions.items]
    clicks = small_sessions.next_clicks
    assert seen == Counter(
        zip(items[clicks - 1], items[clicks], small_sessions.is_ordered[clicks], strict=True)
    )


@pytest.mark.parametrize("beta", [0.5, 3])
def test_preferences_follow_the_dirichlet_distribution(small_sessions, beta):
    batches = BatchSampler(small_sessions, Training(concentration=beta))
    weights = np.concatenate([batches[step].preferences[:, 0] for step in range(100)])
    assert stats.kstest(weights, stats.beta(beta, beta).cdf).pvalue > 0.01
