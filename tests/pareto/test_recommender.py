from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from offab import pareto
from offab.errors import InputError
from offab.pareto import recommender
from offab.pareto.settings import Training


@given(items=st.integers(1, 60), k=st.integers(1, 25), block=st.integers(1, 30))
def test_blockwise_top_k_equals_a_full_sort(items, k, block):
    vectors = torch.tensor(np.random.default_rng(items).normal(size=(3 + items, 4)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recommender, "_ITEMS_PER_BLOCK", block)
        _, actual = recommender.find_top_k(vectors[:3], vectors[3:], k)
    assert torch.equal(actual, (vectors[:3] @ vectors[3:].T).argsort(descending=True)[:, :k])


def test_a_list_depends_on_the_latest_clicks_alone(small_sessions, tmp_path):
    trained = pareto.train(small_sessions, Training(context=3, epochs=1, dropout=0.5), tmp_path)
    clicks = np.arange(len(small_sessions.items))
    lists = next(trained.iter_top_k(small_sessions, clicks[:60], (0.5, 0.5), 5))
    for click, scores in zip(lists.rows, lists.scores, strict=True):
        is_same_session = small_sessions.session_indices == small_sessions.session_indices[click]
        window = small_sessions.select(is_same_session & (click - 3 < clicks) & (clicks <= click))
        expected = next(trained.iter_top_k(window, window.last_clicks, (0.5, 0.5), 5))
        assert scores == pytest.approx(expected.scores[0], abs=1e-5)


def test_items_are_matched_by_id(model, split):
    sessions, serve = split[1], model.serving((1, 0), k=5)
    last = len(sessions.catalogue) - 1
    recoded = replace(sessions, items=last - sessions.items, catalogue=sessions.catalogue[::-1])
    assert np.array_equal(serve(sessions), last - serve(recoded))


def test_a_click_on_an_unknown_item_is_a_miss(model, split):
    names = split[1].catalogue.to_pylist()
    renamed = replace(split[1], catalogue=pa.array(["0", *(f"new{name}" for name in names[1:])]))
    front = pareto.evaluate(model, renamed, k=100, preferences=[(1, 0)])
    known_share = np.mean(renamed.items[renamed.next_clicks] == 0)
    assert front.points[0].metrics["recall"].value <= known_share


@pytest.mark.parametrize("preference", [(1,), (0.5, 0.6), (2, -1), (float("nan"), 1)])
def test_an_invalid_preference_is_refused(model, split, preference):
    with pytest.raises(InputError, match="isn't a preference vector"):
        model.serving(preference)(split[1])
