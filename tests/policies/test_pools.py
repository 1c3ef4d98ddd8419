"""Formulas and functions over log.pool, against the same scores given as tables."""

import json
from functools import cache
from itertools import permutations

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import offab
from offab import InputError
from offab.log import pools
from offab.policies import expressions
from offab.policies.retrievers import base, logged
from tests.policies.ranking import (
    FEATURE_TABLES,
    IMPRESSIONS,
    JOINED,
    KEYS,
    LOG,
    POOL,
    POOLS,
    POSITIONS,
    PRODUCTION,
    REQUESTS,
    SHOWN,
    assert_equal_estimates,
    evaluate,
    get_estimates,
    get_reasons,
    group_by_request,
    make_formula_policy,
    make_log,
    make_table_policy,
)

BLEND = POOLS.p_click * POOLS.p_buy**0.5
CANDIDATES = {
    "formula": make_formula_policy("p_click * pow(p_buy, 0.5)"),
    "table": make_table_policy(BLEND),
}
SHUFFLED = POOLS.sample(frac=1, random_state=0)


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    """Make the pools span every kind of batch boundary."""
    monkeypatch.setattr(pools, "_REQUESTS_PER_READ", 400)
    monkeypatch.setattr(pools, "_ENTRIES_PER_READ", 3_001)
    monkeypatch.setattr(pools, "_BYTES_PER_TABLE", 90_000)
    monkeypatch.setattr(base, "_ENTRIES_PER_BATCH", 2_001)
    monkeypatch.setattr(logged, "_MAX_VALUES_IN_MEMORY", 12_000)


def write_log_file(tmp_path, suffix, table):
    frame, file = pd.DataFrame(table.to_pydict()), tmp_path / f"log.{suffix}"
    if suffix == "jsonl":
        frame.to_json(file, orient="records", lines=True, date_format="iso", double_precision=15)
    else:
        frame.map(lambda value: json.dumps(value) if isinstance(value, list) else value).to_csv(
            file
        )
    return file


PARALLEL = make_log(
    **{name: group_by_request(POOLS, name) for name in ("p_click", "p_buy")}
).append_column("retrieved", group_by_request(POOLS, "item_id"))
NESTED = POOLS.assign(sku=POOLS.item_id, model=POOLS[["p_click"]].to_dict("records"))
REPEATED = pa.Table.from_pandas(IMPRESSIONS).append_column(
    "scored", LOG["scored"].take(np.repeat(np.arange(REQUESTS), POSITIONS))
)
POOL_LAYOUTS = {
    "records": lambda _: {},
    "records in JSON Lines": lambda directory: {"log": write_log_file(directory, "jsonl", LOG)},
    "records in CSV": lambda directory: {"log": write_log_file(directory, "csv", LOG)},
    "nested records": lambda _: {
        "log": make_log(scored=group_by_request(NESTED, ["sku", "model", "p_buy"])),
        "pool": {"items": "scored", "columns": {"item_id": "sku", "p_click": "model.p_click"}},
    },
    "parallel lists": lambda _: {"log": PARALLEL, "pool": "retrieved"},
    "parallel lists in CSV": lambda directory: {
        "log": write_log_file(directory, "csv", PARALLEL),
        "pool": "retrieved",
    },
    "on each row shown": lambda _: {"log": REPEATED, "items": None},
    "a table": lambda _: {"pool": SHUFFLED.astype({"item_id": str})},
    "a table without users": lambda _: {"pool": POOLS.drop(columns="user_id")},
    "a table of lists": lambda _: {
        "log": IMPRESSIONS,
        "items": None,
        "pool": {"path": LOG.select(["request_id", "scored"]), "items": "scored"},
    },
    "anonymous users": lambda _: {"anonymous_users": [3, 4]},
}


@cache
def compute_reference_ips():
    """Inverse propensity scoring, with production's probabilities summed over every list."""
    weights = POOLS.p_buy.to_numpy().reshape(REQUESTS, POOL)
    weights = weights / weights.sum(axis=1, keepdims=True)
    marginals = np.zeros((REQUESTS, POOL, POSITIONS))
    for order in permutations(range(POOL), POSITIONS):
        ordered_weights = weights[:, order]
        marginals[:, order, range(POSITIONS)] += (
            ordered_weights / (1 - ordered_weights.cumsum(1) + ordered_weights)
        ).prod(1)[:, None]
    shown = SHOWN.index.to_numpy().reshape(REQUESTS, POSITIONS) % POOL
    best = np.argsort(-BLEND.to_numpy().reshape(REQUESTS, POOL))[:, :POSITIONS]
    propensity = marginals[np.arange(REQUESTS)[:, None], shown, range(POSITIONS)]
    return np.mean((shown == best) * SHOWN.click.to_numpy().reshape(shown.shape) / propensity)


@pytest.mark.parametrize("layout", POOL_LAYOUTS)
def test_each_pool_layout_matches_a_score_table(layout, tmp_path):
    evaluation = evaluate(CANDIDATES, **POOL_LAYOUTS[layout](tmp_path))
    assert_equal_estimates(evaluation, {"formula": "table"})
    assert get_estimates(evaluation)["is"]["formula"] == pytest.approx(
        compute_reference_ips(), rel=1e-5
    )


def test_production_over_the_pool_matches_its_score_table():
    table_production = make_table_policy(POOLS.p_buy, sampling="proportional")
    actual, expected = (
        get_estimates(evaluate(CANDIDATES, production=p)) for p in (PRODUCTION, table_production)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def rerank(contexts, positions, rng, pool, penalty, by):
    pool = pool.sort_values("p_click", ascending=False)
    return pool.p_click - penalty * pool.groupby(["request_id", by]).cumcount()


def rank_by_price(contexts, positions, rng, pool):
    assert list(pool.columns) == [*KEYS, "item_id", "price"]
    lists = pool.sort_values("price").groupby("request_id").item_id.agg(list)
    return lists[contexts.request_id].tolist()


def test_formulas_and_functions_see_the_features_of_the_pool_the_row_the_user_and_the_item():
    rule = {"kind": "python", "callable": rerank, "pool": True, "sampling": "top_k"}
    share = JOINED.p_buy / JOINED.groupby("request_id").p_buy.transform("max")
    wide = POOLS.assign(brand=JOINED.brand)
    candidates = {
        "joined": make_formula_policy(
            "p_click - 0.1 * hurry * thrift * price + (brand = '1')::int"
        ),
        "timed": make_formula_policy("if(hour(timestamp) < 12, p_click, p_buy)"),
        "window": make_formula_policy("p_click + p_buy / max(p_buy) over ()"),
        "rule": rule | {"parameters": {"by": "brand"}, "grid": {"penalty": [0.1]}},
        "lists": {"kind": "python", "callable": rank_by_price, "features": ["price"], "draws": 1},
        "of a table": make_formula_policy(
            "p_click + w * (brand = liked)::int", table=wide, key=KEYS
        )
        | {"grid": {"w": [0.2], "liked": ["acme"]}},
    }
    expected = {
        "joined": JOINED.eval("p_click - 0.1 * hurry * thrift * price") + (JOINED.brand == "1"),
        "timed": JOINED.p_click.where(JOINED.timestamp.dt.hour < 12, JOINED.p_buy),
        "window": JOINED.p_click + share,
        "rule[penalty=0.1]": rerank(None, 0, None, JOINED, 0.1, "brand").sort_index(),
        "lists": -JOINED.price,
        "of a table[w=0.2,liked=acme]": JOINED.p_click + 0.2 * (JOINED.brand == "acme"),
    }
    tables = {f"{name} as a table": make_table_policy(scores) for name, scores in expected.items()}
    evaluation = evaluate(candidates | tables, reward_model=FEATURE_TABLES)
    assert_equal_estimates(
        evaluation, {name: f"{name} as a table" for name in expected if name != "lists"}
    )
    assert (
        get_estimates(evaluation)["is"]["lists"]
        == get_estimates(evaluation)["is"]["lists as a table"]
    )


def test_an_invalid_formula_fails_only_its_candidate_and_names_the_cause(tmp_path):
    secret = tmp_path / "secret.csv"
    secret.write_text("x\n1\n")
    broken = {
        "p_clik * 2": "Did you mean 'p_click'",
        "p_click *": "syntax error",
        "nosuch(p_click)": "isn't among the allowed functions",
        "ln(p_click - 0.2)": "is NaN, empty or infinite",
        "case when p_click > 0.1 then 1 end": "is NaN, empty or infinite",
        "brand": "Could not convert string 'acme'",
        "sum(p_click)": "one number for each item",
        "unnest([p_click, p_buy])": "isn't among the allowed functions",
        "p_click + random()": "isn't among the allowed functions",
        "len(range(10000000000))": "isn't among the allowed functions",
        "click": "known only after the request",
        "tags": "is a list outside the pool's records",
        "p_click, p_buy": "write one formula",
        "1; select 2": "write one formula",
        f"(select x from read_csv('{secret}'))": "can't query anything",
        f"x from '{secret}'": "write one formula",
        f"length(read_text('{secret}'))": "isn't among the allowed functions",
    }
    candidates = {f"c{index}": make_formula_policy(text) for index, text in enumerate(broken)}
    candidates |= {
        "shadow": make_formula_policy("p_buy", grid={"p_buy": [1]}),
        "typo": make_formula_policy("1", tmp=1),
    }
    with_tags = LOG.append_column("tags", LOG["shown"])
    evaluation = evaluate(CANDIDATES | candidates, with_tags, reward_model=FEATURE_TABLES)
    assert_equal_estimates(evaluation, {"formula": "table"})
    causes = dict(zip(candidates, broken.values(), strict=False))
    causes |= {"shadow[p_buy=1]": "both a column and a parameter", "typo": "unknown key 'tmp'"}
    for name, cause in causes.items():
        assert cause in get_reasons(evaluation)[name]
    assert (evaluation.decisions.verdict == "unreliable").sum() >= len(causes)


def test_the_database_that_evaluates_formulas_cannot_reach_a_file(tmp_path):
    (tmp_path / "secret.csv").write_text("x\n1\n")
    unchecked = expressions.Expression(
        "", f"select x from read_csv('{tmp_path}/secret.csv')", [], [], False
    )
    with pytest.raises(InputError, match="Permission Error"):
        expressions.evaluate_expressions([unchecked], pa.table({"a": [1]}))


def test_a_formula_over_a_feature_table_requires_trained_until():
    candidates = {"joined": make_formula_policy("-price"), "logged": make_formula_policy("p_click")}
    settings = {"items": "shown", "pool": "scored", "reward_model": FEATURE_TABLES}
    evaluation = offab.evaluate(LOG, production=PRODUCTION, candidates=candidates, **settings)
    assert "Set trained_until" in get_reasons(evaluation)["joined"]
    assert "logged" in get_estimates(evaluation).index


def test_requests_without_a_pool_need_a_fallback():
    production = make_table_policy(POOLS.p_buy, sampling="proportional")
    candidates = {
        "strict": make_formula_policy("p_click"),
        "lenient": make_formula_policy("p_click", fallback="production"),
    }
    evaluation = evaluate(candidates, pool=POOLS.query("request_id >= 90"), production=production)
    assert "about 10.0% of the log's rows. Log the pool" in get_reasons(evaluation)["strict"]
    assert "lenient" in get_estimates(evaluation).index


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pool": None}, "has no log.pool"),
        ({"pool": "scoerd"}, "Did you mean 'scored'"),
        ({"pool": pd.concat([POOLS, POOLS.tail(1)])}, "is listed twice"),
        ({"pool": POOLS.eval("request_id = -1 - request_id")}, "none of the window's requests"),
        ({"columns": {"request_id": None}}, "the log has no request_id"),
        ({"log": make_log(scored=group_by_request(NESTED, ["sku", "p_buy"]))}, "log.pool.columns"),
    ],
)
def test_an_invalid_pool_stops_a_production_that_needs_it(settings, message):
    with pytest.raises(InputError, match=message):
        evaluate({"a": make_formula_policy("p_buy")}, **settings)
