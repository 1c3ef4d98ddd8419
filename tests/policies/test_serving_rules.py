"""Unavailable items and tables that change in time, against equivalent explicit tables."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offab import InputError
from offab.kernels import monte_carlo, thompson
from offab.pipeline import block_splitting
from offab.policies.availability import remove_unavailable_items
from offab.policies.pools import Pools
from tests.pipeline.shop import (
    BETTER,
    ITEMS,
    LOG,
    PRODUCTION,
    WORSE,
    evaluate,
    get_decisions,
    get_uplifts,
)

DAYS = pd.date_range("2026-03-01", "2026-03-04").date
UNAVAILABLE = pd.DataFrame({"day": DAYS[[0, 0, 2]], "item_id": [1, 2, 5]})


def drop_unavailable(table, unavailable=UNAVAILABLE):
    daily = table.merge(pd.DataFrame({"day": DAYS}), how="cross")
    return (
        daily.merge(unavailable, how="left", indicator=True)
        .query("_merge == 'left_only'")
        .iloc[:, :-1]
    )


def make_available_log(unavailable=UNAVAILABLE):
    """Return the requests that showed no unavailable item."""
    affected_requests = LOG.assign(day=LOG.timestamp.dt.date).merge(unavailable).request_id
    return LOG[~LOG.request_id.isin(affected_requests)]


@pytest.mark.parametrize(
    "unavailable",
    [
        UNAVAILABLE,
        pd.DataFrame({"user_id": [0, 0, 0, 7], "item_id": [1, 1, 3, 2]}),
        UNAVAILABLE[:0],
    ],
    ids=["by day", "by user", "none"],
)
def test_unavailable_items_are_removed_from_every_policys_pools(unavailable):
    arms = pd.DataFrame({"item_id": range(ITEMS), "alpha": np.arange(1, ITEMS + 1), "beta": 5})
    everyone = arms.merge(pd.DataFrame({"user_id": LOG.user_id.unique()}), how="cross")
    key = [name for name in unavailable if name != "item_id"]
    thompson_key = [name for name in key if name != "day"]
    log = make_available_log(unavailable)
    declared = evaluate(
        log,
        settings={"unavailable": {"path": unavailable, "key": key}},
        top=BETTER.as_scores(sampling="top_k"),
        soft=WORSE.as_embeddings(),
        bandit={"kind": "thompson", "table": arms},
    )
    explicit = evaluate(
        log,
        PRODUCTION.as_scores(drop_unavailable(PRODUCTION.to_table(), unavailable)),
        top=BETTER.as_scores(drop_unavailable(BETTER.to_table(), unavailable), sampling="top_k"),
        soft=WORSE.as_scores(drop_unavailable(WORSE.to_table(), unavailable)),
        bandit={
            "kind": "thompson",
            "table": drop_unavailable(everyone if thompson_key else arms, unavailable),
            "key": thompson_key,
        },
    )
    for estimator in ("is", "ncis"):
        expected = get_uplifts(explicit, estimator).to_dict()
        assert get_uplifts(declared, estimator).to_dict() == pytest.approx(expected, rel=1e-5)


def test_later_items_of_a_list_move_up_past_unavailable_ones():
    ranked = BETTER.to_table().sort_values("score", ascending=False)
    lists = ranked.assign(draw=1, position=ranked.groupby("user_id").cumcount() + 1)
    evaluation = evaluate(
        make_available_log(),
        settings={"unavailable": {"path": UNAVAILABLE, "key": ["day"]}},
        lists={"kind": "lists", "table": lists},
        top=BETTER.as_scores(sampling="top_k"),
    )
    assert get_uplifts(evaluation, "is")["lists"] == pytest.approx(
        get_uplifts(evaluation, "is")["top"]
    )


item_sets = st.lists(st.lists(st.integers(0, 5), min_size=1, unique=True), min_size=1)


@given(item_sets, item_sets, st.data())
def test_each_pool_keeps_exactly_its_available_items(item_lists, unavailable, data):
    def make_pools(lists):
        offsets = np.r_[0, np.cumsum(list(map(len, lists)))]
        return Pools(np.arange(len(lists)), offsets, np.concatenate(lists))

    pair = st.tuples(st.integers(-1, len(item_lists) - 1), st.integers(-1, len(unavailable) - 1))
    pairs = np.array(data.draw(st.lists(pair, min_size=1)))
    available = remove_unavailable_items(
        make_pools(item_lists), pairs[:, 0].copy(), make_pools(unavailable), pairs[:, 1].copy()
    )
    assert (
        available.pools.items.tolist()
        == make_pools(item_lists).items[available.source_entries].tolist()
    )
    remaining = [*map(list, np.split(available.pools.items, available.pools.offsets[1:-1])), []]
    for (pool, missing), index in zip(pairs, available.pool_indices, strict=True):
        assert remaining[index] == [
            i for i in [*item_lists, []][pool] if i not in [*unavailable, []][missing]
        ]
        assert bool(remaining[index]) == (index >= 0)


def test_an_invalid_table_of_unavailable_items_stops_the_run():
    with pytest.raises(InputError, match=r"unavailable: .*no column 'user_id'"):
        settings = {"unavailable": {"path": UNAVAILABLE, "key": ["user_id"]}}
        evaluate(settings=settings, b=BETTER.as_scores())


@pytest.mark.parametrize("zone", ["UTC", "Asia/Seoul"])
def test_a_row_uses_the_latest_table_at_or_before_its_timestamp(zone):
    switch = LOG.timestamp.iloc[4_000].floor("us")
    log = LOG.assign(half=np.where(LOG.timestamp < switch, "early", "late"))
    local = switch.tz_convert(zone).tz_localize(None)
    start_times = [pd.Timestamp("2026-01-01"), local, pd.Timestamp("2026-04-01")]
    tables = [BETTER.to_table(), WORSE.to_table(), BETTER.to_table()]
    timed = pd.concat(t.assign(since=start) for t, start in zip(tables, start_times, strict=True))
    halves = pd.concat([tables[0].assign(half="early"), tables[1].assign(half="late")])
    evaluation = evaluate(
        log,
        settings={"timezone": zone},
        timed=BETTER.as_scores(timed, columns={"valid_from": "since"}),
        by_key=BETTER.as_scores(halves, key=["user_id", "half"]),
        too_late=BETTER.as_scores(WORSE.to_table().assign(valid_from=local)),
    )
    assert get_uplifts(evaluation, "is")["timed"] == pytest.approx(
        get_uplifts(evaluation, "is")["by_key"]
    )
    assert (
        "has nothing for the user_id and timestamp" in get_decisions(evaluation).reason["too_late"]
    )


def test_an_unkeyed_thompson_sampler_is_computed_once_per_period(monkeypatch):
    calls, exact = [], thompson.integrate_marginals
    monkeypatch.setattr(
        thompson, "integrate_marginals", lambda *arguments: calls.append(1) or exact(*arguments)
    )
    monkeypatch.setattr(block_splitting, "_MAX_CELLS_PER_BLOCK", 30_000)  # several blocks
    hours = pd.date_range("2026-02-20", "2026-03-04 23:00", freq="12h", tz="UTC")
    arms = pd.DataFrame({"item_id": range(ITEMS), "beta": 9}).merge(
        pd.DataFrame({"valid_from": hours}), how="cross"
    )
    arms["alpha"] = np.random.default_rng(0).integers(1, 9, len(arms))
    log = LOG.assign(hour=LOG.timestamp.dt.floor("12h").astype(str))
    timed = evaluate(log, b={"kind": "thompson", "table": arms})
    assert len(calls) == 10  # the window's four days, and one before it for other time zones
    by_key = arms.assign(hour=arms.pop("valid_from").astype(str))
    keyed = evaluate(log, b={"kind": "thompson", "table": by_key, "key": ["hour"]})
    assert get_uplifts(timed, "is")["b"] == pytest.approx(get_uplifts(keyed, "is")["b"])


def test_an_unkeyed_monte_carlo_policy_is_simulated_once(monkeypatch):
    calls, fill = [], monte_carlo.fill_marginals
    monkeypatch.setattr(
        monte_carlo, "fill_marginals", lambda *arguments: calls.append(1) or fill(*arguments)
    )
    monkeypatch.setattr(block_splitting, "_MAX_CELLS_PER_BLOCK", 30_000)  # several blocks
    table = pd.DataFrame({"item_id": range(ITEMS), "score": np.linspace(0, 1, ITEMS)})
    exact = {"kind": "scores", "table": table, "key": [], "sampling": "softmax"}
    uplifts = get_uplifts(evaluate(LOG, exact=exact, drawn=exact | {"method": "monte_carlo"}), "is")
    assert len(calls) == 1
    assert uplifts["drawn"] == pytest.approx(uplifts["exact"], abs=1e-3)
