"""Tables as libraries export them, against the same scores in a plain table."""

import numpy as np
import pandas as pd

import offab
from tests.policies.ranking import assert_equal_estimates, get_estimates, get_reasons

USERS, ITEMS, TOP_N = 60, 12, 5
_rng = np.random.default_rng(0)
USER_VECTORS, ITEM_VECTORS = _rng.normal(size=(USERS, 11)), _rng.normal(size=(ITEMS, 11))
SCORES = USER_VECTORS @ ITEM_VECTORS.T
LOG = pd.DataFrame(
    {
        "request_id": np.arange(1800) // 3,
        "user_id": _rng.integers(USERS, size=600).repeat(3),
        "position": np.tile([1, 2, 3], 600),
        "item_id": _rng.random((600, ITEMS)).argsort()[:, :3].ravel(),
        "click": _rng.integers(2, size=1800),
    }
)
TOP_ITEMS = (-SCORES).argsort()[:, :TOP_N]
TOP_SCORES = np.take_along_axis(SCORES, TOP_ITEMS, axis=1)
ALL_ITEMS = np.tile(range(ITEMS), (USERS, 1))


def evaluate(candidates):
    policies = {
        name: {"kind": "scores", "sampling": "softmax"} | c for name, c in candidates.items()
    }
    return offab.evaluate(
        LOG, production={"kind": "uniform"}, candidates=policies, trained_until="earlier"
    )


def make_table(items, scores):
    users = np.arange(USERS).repeat(items.shape[1])
    return pd.DataFrame({"user_id": users, "item_id": items.ravel(), "score": scores.ravel()})


def make_lists(items, scores):
    return pd.DataFrame({"user_id": range(USERS), "item_id": list(items), "score": list(scores)})


def test_nested_and_padded_top_n_lists(tmp_path):
    records = [
        {
            "input": {"userId": str(user)},
            "output": {"recommendedItems": list(map(str, items)), "scores": list(scores)},
            "error": None,
        }
        for user, (items, scores) in enumerate(zip(TOP_ITEMS, TOP_SCORES, strict=True))
    ]
    records.append({"input": {"userId": "unknown"}, "output": None, "error": "no such user"})
    pd.DataFrame(records).to_json(
        tmp_path / "batch.json.out", orient="records", lines=True, double_precision=15
    )
    personalize = {
        "user_id": "input.userId",
        "item_id": "output.recommendedItems",
        "score": "output.scores",
    }
    plain = make_table(TOP_ITEMS, TOP_SCORES)
    spark = plain.assign(top=plain[["item_id", "score"]].to_dict("records"))
    spark = spark.groupby("user_id").top.agg(list).reset_index()
    padded_items, padded_scores = TOP_ITEMS.copy(), TOP_SCORES.astype(np.float32)
    padded_items[::3, 3:] = -1
    padded_scores[::3, 2:] = np.finfo(np.float32).min  # a filtered item, then the padding
    padded = make_table(padded_items, padded_scores)
    evaluation = evaluate(
        {
            "plain": {"table": plain},
            "personalize": {"path": tmp_path / "batch.json.out", "columns": personalize},
            "spark": {"table": spark, "columns": {"item_id": "top.item_id", "score": "top.score"}},
            "parallel": {"table": make_lists(TOP_ITEMS, TOP_SCORES)},
            "reversed": {"table": make_lists(TOP_ITEMS[:, ::-1], TOP_SCORES[:, ::-1])},
            "unequal": {"table": make_lists(TOP_ITEMS, TOP_SCORES[:, 1:])},
            "short": {"table": padded.query("score > -1e30")},
            "padded": {"table": padded},
            "padded lists": {"table": make_lists(padded_items, padded_scores)},
        }
    )
    pairs = dict.fromkeys(["personalize", "spark", "parallel", "reversed"], "plain")
    assert_equal_estimates(evaluation, pairs | {"padded": "short", "padded lists": "short"})
    assert "lists 4 values for 5" in get_reasons(evaluation)["unequal"]


def test_factors_are_paired_by_name_and_biases_are_added():
    def make_factors(key, vectors, prefix="f"):
        return pd.DataFrame(vectors).add_prefix(prefix).rename_axis(key).reset_index()

    def make_policy(users, items, **settings):
        return {"kind": "embeddings", "users": users, "items": items} | settings

    users, items = make_factors("user_id", USER_VECTORS), make_factors("item_id", ITEM_VECTORS)
    user_biases, item_biases = np.linspace(30, 60, USERS), np.linspace(-3, 3, ITEMS)
    spark_users, spark_items = (
        pd.DataFrame({"id": range(len(vectors)), "features": list(vectors)})
        for vectors in (USER_VECTORS, ITEM_VECTORS)
    )
    spark = {"user_id": "id", "item_id": "id", "vector": "features"}
    biased_scores = SCORES + user_biases[:, None] + item_biases
    candidates = {
        "plain": {"table": make_table(ALL_ITEMS, SCORES)},
        "biased": {"table": make_table(ALL_ITEMS, biased_scores), "sampling": "proportional"},
        "shuffled": make_policy(users, items[items.columns[::-1]]),
        "sorted": make_policy(make_factors("user_id", USER_VECTORS, "u").sort_index(axis=1), items),
        "spark": make_policy(spark_users, spark_items, columns=spark),
        "wide": make_policy(
            users.assign(bias=user_biases), items.assign(bias=item_biases), sampling="proportional"
        ),
        "renamed": make_policy(
            spark_users.assign(user_bias=user_biases),
            spark_items.assign(b=item_biases),
            columns=spark | {"item_bias": "b"},
            sampling="proportional",
        ),
        "unpaired": make_policy(users.rename(columns={"f0": "age"}), items),
        "intercept": make_policy(users, items.assign(intercept=item_biases)),
    }
    evaluation = evaluate(candidates)
    estimates, reasons = get_estimates(evaluation)["is"], get_reasons(evaluation)
    for names, reference in (("shuffled sorted spark", "plain"), ("wide renamed", "biased")):
        np.testing.assert_allclose(estimates[names.split()], estimates[reference], rtol=1e-5)
    assert "has the column 'age'" in reasons["unpaired"]
    assert "columns: {item_bias: intercept}" in reasons["intercept"]
