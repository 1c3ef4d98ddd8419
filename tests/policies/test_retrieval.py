"""A policy with `retrieval` must equal a table of the scores that pandas gives its pools."""

import joblib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter
from sklearn.linear_model import LinearRegression

from offab import InputError
from offab.config.batch import parse_batch
from offab.config.policies import Policy
from offab.config.project import Project, ProjectSettings
from offab.kernels.merge import argsort_lists, merge_lists
from offab.pipeline.input_files import list_policy_files
from offab.pipeline.stage_policies import compute_policy_version
from offab.policies import process
from offab.policies.two_stage import contexts
from offab.report.html import render_report
from tests.policies.ranking import (
    FEATURE_TABLES,
    IMPRESSIONS,
    ITEM_FEATURES,
    ITEMS,
    KEYS,
    POOLS,
    REQUEST_TABLE,
    USER_FEATURES,
    USERS,
    assert_equal_estimates,
    evaluate,
    get_reasons,
    make_formula_policy,
)
from tests.policies.scoring import InProcessWorker, start_in_process_worker

FORMULA = "thrift * price"
TRENDING = pd.DataFrame({"item_id": [3, 1, 4, 15, 9]})


def make_pools(seed, size=10):
    rng = np.random.default_rng(seed)
    items = rng.random((USERS, ITEMS)).argsort()[:, :size].ravel()
    users = np.arange(USERS).repeat(size)
    return pd.DataFrame({"user_id": users, "item_id": items, "score": rng.normal(size=len(users))})


FIRST, SECOND = make_pools(1), make_pools(2)


def select_top(pools, top_n):
    return pools.sort_values("score", ascending=False).groupby("user_id").head(top_n)


def make_reference(pools, formula=FORMULA, key=("user_id",)):
    """Return the policy whose table has the scores of `formula` for the distinct `pools`."""
    pools = pools.drop_duplicates([*key, "item_id"]).merge(USER_FEATURES).merge(ITEM_FEATURES)
    table = pools[[*key, "item_id"]].assign(score=pools.eval(formula))
    return {"kind": "scores", "table": table, "key": list(key), "sampling": "top_k"}


def evaluate_pairs(pairs, **settings):
    """Assert that each candidate has the estimates of its reference, and return the evaluation."""
    candidates = {name: candidate for name, (candidate, _) in pairs.items()}
    candidates |= {f"{name} table": reference for name, (_, reference) in pairs.items()}
    evaluation = evaluate(candidates, **{"reward_model": FEATURE_TABLES} | settings)
    assert_equal_estimates(evaluation, {name: f"{name} table" for name in pairs})
    return evaluation


@pytest.fixture(autouse=True)
def use_small_chunks_and_no_processes(monkeypatch):
    monkeypatch.setattr(contexts, "_ENTRIES_PER_CHUNK", 4_000)
    monkeypatch.setattr(process.WorkerManager, "start_worker", start_in_process_worker)


def rank_by_relative_price(_contexts, _positions, _rng, pool):
    return -(pool["price"] - pool.groupby("user_id")["price"].transform("mean")).abs()


def test_each_source_gives_the_pool_that_pandas_does():
    rng = np.random.default_rng(3)
    users, items, ids = (
        rng.normal(size=(USERS, 4)),
        rng.normal(size=(ITEMS, 4)),
        rng.permutation(40),
    )
    products = pd.DataFrame(users @ items.T).rename_axis(index="user_id", columns="item_id")
    products = products.stack().rename("score").reset_index()
    everyone = TRENDING.merge(USER_FEATURES[["user_id"]], how="cross")
    by_request = TRENDING.merge(REQUEST_TABLE[KEYS], how="cross")
    ranked = FIRST.assign(retrieval_rank=FIRST.groupby("user_id").score.rank(ascending=False))
    cold_rows = TRENDING.assign(user_id="cold", score=1.0)
    with_cold = pd.concat([FIRST.query("user_id >= 20").astype({"user_id": str}), cold_rows])
    daily = pd.concat([FIRST.assign(day="2026-02-20"), SECOND.assign(day="2026-03-03")])
    padding = pd.DataFrame({"user_id": range(USERS), "item_id": -1, "score": -3.4028235e38})
    priced = FIRST.merge(ITEM_FEATURES[["item_id", "price"]])
    deviations = priced.assign(gap=priced.price - priced.groupby("user_id").price.transform("mean"))
    hurried = FIRST.merge(REQUEST_TABLE[[*KEYS, "hurry"]])
    cases = {
        "top": ({"path": FIRST, "top_n": 5}, select_top(FIRST, 5)),
        "padded": (pd.concat([padding, FIRST]), FIRST),
        "unscored": ({"path": FIRST.iloc[:, :2], "top_n": 4}, FIRST.groupby("user_id").head(4)),
        "ranks": (
            {"path": FIRST.assign(rank=-ranked.retrieval_rank), "top_n": 4},
            select_top(FIRST.assign(score=-FIRST.score), 4),
        ),
        "union": ([FIRST, {"path": TRENDING, "key": []}], pd.concat([FIRST, everyone])),
        "cold": (
            {"path": with_cold, "fallback": "cold"},
            pd.concat([FIRST.query("user_id >= 20"), everyone.query("user_id < 20")]),
        ),
        "rows": ({"users": users, "items": items, "top_n": 6}, select_top(products, 6)),
        "ids": (
            {"users": users, "items": items, "item_ids": ids.astype(str), "top_n": 6},
            select_top(products.assign(item_id=ids[products.item_id]), 6),
        ),
    }
    pairs = {
        name: (make_formula_policy(FORMULA, retrieval=retrieval), make_reference(pools))
        for name, (retrieval, pools) in cases.items()
    }
    function = {"kind": "python", "callable": rank_by_relative_price, "sampling": "top_k"}
    pairs |= {
        "daily": (
            make_formula_policy(FORMULA, retrieval=daily),
            make_reference(daily, key=["user_id", "day"]),
        ),
        "logged": (
            make_formula_policy(FORMULA, retrieval=["production", {"path": TRENDING, "key": []}]),
            make_reference(pd.concat([POOLS, by_request]), key=KEYS),
        ),
        "features": (
            make_formula_policy("price / retrieval_rank + retrieval_score", retrieval=FIRST),
            make_reference(ranked, "price / retrieval_rank + score"),
        ),
        "request": (
            make_formula_policy("price * (hurry - 0.5)", retrieval=FIRST),
            make_reference(hurried, "price * (hurry - 0.5)", KEYS),
        ),
        "window": (
            make_formula_policy("-abs(price - avg(price) over ())", retrieval=FIRST),
            make_reference(deviations, "-abs(gap)"),
        ),
        "function": (function | {"retrieval": FIRST}, make_reference(deviations, "-abs(gap)")),
    }
    # A ranker that depends on the pool must not be given the union with another policy's pool.
    for name in ("window", "function"):
        other = SECOND.merge(ITEM_FEATURES[["item_id", "price"]])
        other["gap"] = other.price - other.groupby("user_id").price.transform("mean")
        pairs[f"other {name}"] = (
            pairs[name][0] | {"retrieval": SECOND},
            make_reference(other, "-abs(gap)"),
        )
    evaluate_pairs(pairs, reward_model=FEATURE_TABLES | {"features": ["hurry"]})


@pytest.mark.parametrize("features", [["thrift", "price"], ["price", "retrieval_score"]])
def test_a_shared_model_scores_each_distinct_pair_once(monkeypatch, tmp_path, features):
    inputs = pd.DataFrame(np.eye(3)[:, :2], columns=features)
    joblib.dump(LinearRegression().fit(inputs, [1, 2, 0]), tmp_path / "ranker.joblib")
    predicted_counts, call = [], InProcessWorker.call

    def count_predictions(worker, method, /, **arguments):
        if method == "predict":
            predicted_counts.append(arguments["table"]["rows"])
        return call(worker, method, **arguments)

    monkeypatch.setattr(InProcessWorker, "call", count_predictions)
    # Production's pool holds every logged item, and the candidates' pools overlap with it.
    logged = IMPRESSIONS[["user_id", "item_id"]].drop_duplicates().assign(score=0.0)
    production = {"kind": "model", "path": tmp_path / "ranker.joblib", "retrieval": logged}
    formula = f"{features[0]} + 2 * {features[1].removeprefix('retrieval_')}"
    pairs = {
        name: (
            {"ranker": "production", "retrieval": retrieval},
            make_reference(pools, formula),
        )
        for name, (retrieval, pools) in {
            "first": (FIRST, FIRST),
            "second": (SECOND, SECOND),
            "union": (["production", SECOND], pd.concat([logged, SECOND])),
        }.items()
    }
    evaluate_pairs(pairs, production=production | {"sampling": "epsilon_greedy", "epsilon": 1})
    entries = pd.concat([logged, FIRST, SECOND]).merge(logged[["user_id"]].drop_duplicates())
    pair_columns = ["user_id", "item_id", *["score"] * ("retrieval_score" in features)]
    assert sum(predicted_counts) == len(entries.drop_duplicates(pair_columns))


def test_the_result_splits_lists_and_uplift_between_new_items_and_reordering():
    unlogged = pd.DataFrame({"item_id": [100, 101, 102]})
    evaluation = evaluate(
        {
            "reordered": make_formula_policy("item_id", retrieval=["log.pool"]),
            "one new": make_formula_policy(
                "item_id", retrieval=["production", {"path": unlogged[:1], "key": []}]
            ),
            "all new": make_formula_policy("item_id", retrieval={"path": unlogged, "key": []}),
            "no retrieval": make_formula_policy("item_id"),
        }
    )
    effects = {effect.candidate: effect for effect in evaluation.result.retrieval}
    shares = {name: effect.new_share for name, effect in effects.items()}
    assert shares == pytest.approx({"reordered": 0, "one new": 1 / 3, "all new": 1})
    uplifts = evaluation.decisions.set_index("candidate").uplift
    assert effects["reordered"].reordering_uplift == pytest.approx(uplifts["reordered"])
    [diagnostics] = [row for row in evaluation.result.diagnostics if row.candidate == "one new"]
    slices = {(row.dimension, row.label): row.uplift for row in diagnostics.slices}
    assert effects["one new"].new_item_uplift == pytest.approx(slices["position", "1"] / 3)
    assert "33% of its positions hold items outside" in render_report(evaluation.result)


def test_the_reward_model_learns_from_a_retrievers_scores():
    rng = np.random.default_rng(4)
    pools = make_pools(5, ITEMS)
    log = pools.sample(frac=1, random_state=0).assign(position=1, request_id=range(len(pools)))
    log["click"] = (rng.random(len(log)) < 1 / (1 + np.exp(1 - 2 * log.pop("score")))) * 1
    # The ranker is constant, so only the retriever says which items get clicks.
    candidates = {"constant": make_formula_policy("0", retrieval=pools)}
    result = evaluate(candidates, log, items=None, pool=None, production={"kind": "uniform"}).result
    assert result.reward_models[0].auc > 0.8


def test_a_ranker_gets_text_ids_as_text():
    def add_prefix(table):
        return table.assign(item_id="sku-" + table.item_id.astype(str))

    reference = make_reference(FIRST, "item_id * 1.0")
    formula = "cast(substr(item_id, 5) as integer)"
    evaluate_pairs(
        {
            "text": (
                make_formula_policy(formula, retrieval=add_prefix(FIRST)),
                reference | {"table": add_prefix(reference["table"])},
            )
        },
        log=add_prefix(IMPRESSIONS),
        items=None,
        pool=None,
        production={"kind": "uniform"},
        reward_model={},
    )


def test_an_invalid_retrieval_fails_only_its_own_candidate():
    retrievals = {
        "valid": FIRST,
        "new item": FIRST.replace({"item_id": {7: 777}}),
        "repeated": pd.concat([FIRST, FIRST[:1]]),
        "missing users": FIRST.query("user_id > 50"),
        "other users": [FIRST, FIRST.assign(user_id=FIRST.user_id + 10**6)],
        "few ids": {"users": np.eye(3), "items": np.eye(3), "item_ids": np.arange(2)},
    }
    candidates = {
        name: make_formula_policy(FORMULA, retrieval=retrieval)
        for name, retrieval in retrievals.items()
    }
    candidates |= {
        "logged feature": {"ranker": "production", "retrieval": FIRST},
        "no score": make_formula_policy("retrieval_score", retrieval=FIRST.iloc[:, :2]),
        "no user": make_formula_policy(FORMULA, retrieval={"path": TRENDING, "key": []}, key=[]),
    }
    evaluation = evaluate(candidates, reward_model=FEATURE_TABLES)
    assert set(evaluation.estimates.candidate) == {"valid"}
    for name, message in {
        "new item": "is NaN, empty or infinite",
        "repeated": "is listed twice",
        "missing users": "has nothing for the user_id",
        "other users": "has items for none of the log's values of user_id",
        "few ids": "has 2 ids",
        "logged feature": "needs 'p_buy' for retrieved items",
        "no score": "has no column 'score'",
        "no user": "add user_id to the policy's `key`",
    }.items():
        assert message in get_reasons(evaluation)[name]


def parse_candidates(root, production, candidates):
    settings = {"log": {"path": "log.csv"}, "metrics": {"click": {"role": "goal"}}}
    project = Project(root, ProjectSettings(**settings, production=production))
    return parse_batch(project, {"candidates": candidates}, "batch.yaml").candidates


def test_references_and_globs_become_a_complete_versioned_declaration(tmp_path):
    for name in ("als.csv", "sweep/b.csv", "sweep/a.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        FIRST.to_csv(tmp_path / name)
    exploration = {"sampling": "epsilon_greedy", "epsilon": 0.1}
    production = make_formula_policy(FORMULA, retrieval={"path": "als.csv"}, **exploration)
    grid = {"retrieval.path": "sweep/*.csv"}
    candidates = parse_candidates(
        tmp_path,
        production,
        {
            "sweep": {"ranker": "production", "grid": grid},
            "add": {"ranker": "production", "retrieval": ["production"], "grid": grid},
            "cut": {"ranker": "production", "grid": {"retrieval.top_n": [5]}},
        },
    )
    assert {name: list_policy_files(policy, tmp_path) for name, policy in candidates.items()} == {
        "sweep[retrieval.path=sweep/a.csv]": ["sweep/a.csv"],
        "sweep[retrieval.path=sweep/b.csv]": ["sweep/b.csv"],
        "add[retrieval.path=sweep/a.csv]": ["als.csv", "sweep/a.csv"],
        "add[retrieval.path=sweep/b.csv]": ["als.csv", "sweep/b.csv"],
        "cut[retrieval.top_n=5]": ["als.csv"],
    }
    policy = candidates["cut[retrieval.top_n=5]"]
    assert (policy.score, policy.sampling, policy.retrieval[0].top_n) == (FORMULA, "top_k", 5)
    stored = TypeAdapter(Policy).validate_python(policy.model_dump(mode="json", exclude_none=True))
    version = compute_policy_version(policy, tmp_path)
    assert compute_policy_version(stored, tmp_path) == version
    SECOND.to_csv(tmp_path / "als.csv")
    assert compute_policy_version(stored, tmp_path) != version


@pytest.mark.parametrize(
    ("production", "declaration", "message"),
    [
        ({"kind": "unknown"}, {"ranker": "production"}, "its kind is unknown"),
        ({"kind": "uniform"}, {"ranker": "production"}, "can't score other items"),
        ({"kind": "uniform"}, make_formula_policy("1", retrieval="production"), "isn't declared"),
        (make_formula_policy("1"), {"ranker": "model.txt"}, "only the word production"),
        (
            make_formula_policy("1"),
            {"ranker": "production", "grid": {"retrieval.path": "*.csv"}},
            "no file in",
        ),
        (
            make_formula_policy("1"),
            {"ranker": "production", "retrieval": {"path": "a.csv", "topn": 3}},
            "Did you mean 'top_n'",
        ),
    ],
)
def test_an_unresolvable_declaration_is_refused(tmp_path, production, declaration, message):
    with pytest.raises(InputError, match=message):
        parse_candidates(tmp_path, production, {"new": declaration})


@given(st.lists(st.lists(st.lists(st.integers(-3, 3)), min_size=3, max_size=3), min_size=1))
def test_merging_and_sorting_lists_agree_with_python(arrays):
    lists = [values for array in arrays for values in array]
    keys = np.array([key for values in lists for key in values], np.int64)
    boundaries = np.cumsum([0, *map(len, lists)])
    offsets = np.stack([boundaries[start : start + 4] for start in range(0, len(lists), 3)])
    merged_offsets, first_indices, inverse = merge_lists(offsets, keys)
    merged = [part.tolist() for part in np.split(keys[first_indices], merged_offsets[1:-1])]
    rows = zip(*arrays, strict=True)
    assert merged == [list(dict.fromkeys(key for values in row for key in values)) for row in rows]
    assert keys[first_indices][inverse].tolist() == keys.tolist()
    expected = [key for values in lists for key in sorted(values)]
    assert keys[argsort_lists(boundaries, keys)].tolist() == expected
