"""What staging shares between policies, and how its work grows."""

import numpy as np
import pandas as pd
import pytest

from offab.config.policies import SETTINGS_BY_KIND, ExpressionPolicy, KeyedPolicy, LoggedPolicy
from offab.pipeline import block_splitting, policy_join
from offab.policies import kinds
from offab.policies.retrievers import table as table_retriever
from offab.storage import partitioning
from tests.pipeline.shop import BETTER, LOG, PRODUCTION, WORSE, evaluate, get_uplifts


@pytest.fixture(autouse=True)
def use_small_shards(monkeypatch):
    monkeypatch.setattr(partitioning, "SHARD_ROWS", 1_200)


def record_results(monkeypatch, module, name):
    results, function = [], getattr(module, name)

    def record_call(*arguments):
        results.append(function(*arguments))
        return results[-1]

    monkeypatch.setattr(module, name, record_call)
    return results


def test_every_kind_that_has_pools_is_staged():
    assert set(kinds.POLICY_KINDS) == {*SETTINGS_BY_KIND.values(), ExpressionPolicy} - {
        LoggedPolicy
    }
    assert all(issubclass(kind, KeyedPolicy) for kind in kinds.POLICY_KINDS)


@pytest.mark.parametrize("order", ["in order", "shuffled"])
def test_tables_with_the_same_pools_share_them_and_keep_their_own_scores(
    order, monkeypatch, tmp_path
):
    staged = record_results(monkeypatch, table_retriever, "stage_shared_pools")
    declarations = {}
    for name, model in {"better": BETTER, "worse": WORSE}.items():
        table = model.to_table().astype({"score": "float64" if name == "worse" else "float32"})
        table = table if order == "in order" else table.sample(frac=1, random_state=0)
        (tmp_path / name).mkdir()
        table[:501].to_parquet(tmp_path / name / "0.parquet", row_group_size=99)
        table[501:].to_parquet(tmp_path / name / "1.parquet")
        table.astype({"score": "float64"}).to_csv(tmp_path / f"{name}.csv")
        declarations[name] = model.as_scores(tmp_path / name)
        declarations[f"{name} as text"] = model.as_scores(tmp_path / f"{name}.csv")
    other_items = BETTER.to_table().assign(item_id=lambda table: 7 - table.item_id)
    other_items.to_csv(tmp_path / "other.csv")
    declarations["other"] = BETTER.as_scores(other_items)
    declarations["other as text"] = BETTER.as_scores(tmp_path / "other.csv")
    uplifts = get_uplifts(evaluate(**declarations), "is")
    assert len(staged) == 3  # production's, the two models', and the other items'
    for name in ("better", "worse", "other"):
        assert uplifts[name] == pytest.approx(uplifts[f"{name} as text"], rel=1e-5)


def test_a_table_by_request_alone_is_read_once_and_not_by_every_shard(monkeypatch):
    row_counts = []
    read_spill = policy_join.read_spill

    def read_unfiltered(work_directory, files, buckets, _contexts):
        tables = list(read_spill(work_directory, files, buckets))
        row_counts.append(sum(map(len, tables)))
        return tables

    monkeypatch.setattr(policy_join, "read_spill", read_unfiltered)
    requests = LOG[["request_id", "user_id"]].drop_duplicates()
    table = requests.merge(PRODUCTION.to_table()).drop(columns="user_id")
    unlogged = table.assign(request_id=table.request_id + 10**6)
    by_request = {"table": pd.concat([table, unlogged]), "key": ["request_id"]}
    evaluation = evaluate(
        production=PRODUCTION.as_scores() | by_request,
        b=PRODUCTION.as_scores(sampling="top_k") | by_request,
    )
    assert len(row_counts) >= 8
    # Each policy is read for the reward model and the weights, and one shard for the forecast of
    # a screening test.
    assert sum(row_counts) <= 2 * (2 * len(requests) + max(row_counts))
    expected = evaluate(b=PRODUCTION.as_scores(sampling="top_k"))
    assert get_uplifts(evaluation, "is")["b"] == pytest.approx(get_uplifts(expected, "is")["b"])


def compute_scores(contexts, positions, rng):
    return [dict(enumerate(BETTER.scores[user])) for user in contexts["user_id"]]


def test_an_anonymous_id_that_occurs_in_every_shard_has_one_pool():
    evaluation = evaluate(
        settings={"anonymous_users": [0, 1]},
        table=BETTER.as_scores(),
        embeddings=BETTER.as_embeddings(),
        function={"kind": "python", "callable": compute_scores, "sampling": "softmax"},
    )
    expected = get_uplifts(evaluate(b=BETTER.as_scores()), "is")["b"]
    np.testing.assert_allclose(get_uplifts(evaluation, "is"), [expected] * 3, rtol=1e-5)


def test_a_user_with_too_many_requests_is_split_into_blocks_with_the_same_totals(monkeypatch):
    requests = LOG[["request_id", "user_id"]].drop_duplicates()
    heavy = LOG.assign(user_id=LOG.user_id.where(LOG.user_id >= 60, 0))

    def make_policy_by_request(model):
        table = requests.merge(model.to_table()).drop(columns="user_id")
        return model.as_scores(table, key=["request_id"])

    unsplit = evaluate(heavy, make_policy_by_request(PRODUCTION), b=make_policy_by_request(BETTER))
    monkeypatch.setattr(block_splitting, "_MAX_CELLS_PER_BLOCK", 20_000)
    monkeypatch.setattr(block_splitting, "_MAX_CELLS_PER_USER", 60_000)
    joined_policies = record_results(monkeypatch, policy_join.PolicyJoiner, "join_policy")
    split = evaluate(heavy, make_policy_by_request(PRODUCTION), b=make_policy_by_request(BETTER))
    assert (
        max(len(joined_policy.pool_indices) for joined_policy in joined_policies) < 600
    )  # of the user's 1,500 requests
    assert split.result.rows == unsplit.result.rows
    assert get_uplifts(split, "is")["b"] == pytest.approx(get_uplifts(unsplit, "is")["b"])
