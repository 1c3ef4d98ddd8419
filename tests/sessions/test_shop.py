import numpy as np
import pytest

from offab.errors import InputError
from offab.sessions.clicks import UNKNOWN
from offab.sessions.reading import read_sessions
from offab.sessions.shop import Shop

SHOP = Shop(items=100, seed=3)


def make_constant_recommender(items):
    return lambda sessions: np.tile(items, (len(sessions), 1))


def test_written_sessions_read_back_the_same(tmp_path):
    SHOP.write_sessions(tmp_path / "sessions.jsonl", 300)
    generated, read = SHOP.sessions(300), read_sessions(tmp_path / "sessions.jsonl")

    def list_clicks(sessions):
        ids = sessions.ids.take(sessions.session_indices)
        items = sessions.catalogue.take(sessions.items)
        columns = ids.to_pylist(), sessions.times, items.to_pylist(), sessions.order_times
        return sorted(zip(*columns, strict=True))

    assert list_clicks(read) == list_clicks(generated)


def test_visitors_respond_to_what_they_are_shown():
    past = SHOP.sessions(4_000)
    order_rates = np.bincount(past.items, past.is_ordered) / past.click_counts
    groups = {
        "clicked": make_constant_recommender(np.argsort(-past.click_counts)[:10]),
        "ordered": make_constant_recommender(np.argsort(-order_rates)[:10]),
        "empty": make_constant_recommender([UNKNOWN] * 10),
    }
    assignment = {f"u{n}": list(groups)[n % 3] for n in range(9_000)}

    table = SHOP.online_test(groups, assignment).set_index("group")

    clicked, ordered, empty = table.itertuples()
    assert table["users"].tolist() == [3_000] * 3
    assert clicked.clicks > 2 * ordered.clicks
    assert ordered.orders / ordered.clicks > 2 * clicked.orders / clicked.clicks
    assert ordered.impressions > ordered.clicks > ordered.units > ordered.orders > 0
    assert empty.impressions > empty.clicks == empty.units == 0


def test_the_seed_determines_the_visits():
    arguments = (
        {"a": make_constant_recommender(np.arange(20))},
        dict.fromkeys(map(str, range(200)), "a"),
    )
    assert SHOP.visits(*arguments).equals(SHOP.visits(*arguments))
    assert not SHOP.visits(*arguments).equals(SHOP.visits(*arguments, seed=1))


def test_a_group_needs_a_model():
    with pytest.raises(InputError, match="No model serves the group 'b'"):
        SHOP.online_test({"a": make_constant_recommender([1])}, {"u": "b"})
