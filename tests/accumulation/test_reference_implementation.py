"""The gate's estimate, against a slow implementation of docs/method.md on dense arrays.

Only the fitted reward model's relevance, examination and repeat curve are taken from the product.
"""

import itertools

import numpy as np
import pytest
from scipy import stats

from offab.config.batch import Batch
from offab.config.project import Project, ProjectSettings
from offab.pipeline.accumulate import iter_block_predictions
from offab.pipeline.scratch import prepare_scratch_run
from offab.pipeline.steps import estimate_run
from tests.pipeline.repeat_shop import RepeatShop
from tests.pipeline.small_shop import K, Shop, make_policy

USER_COUNT, ITEM_COUNT = 150, 7
SLATES = np.array(list(itertools.permutations(range(ITEM_COUNT), K)))


def enumerate_marginals(scores, temperature, epsilon=0):
    """Return an array of shape (users, items, positions), by enumerating every slate."""
    marginals = np.zeros((USER_COUNT, ITEM_COUNT, K))
    for user, user_scores in enumerate(scores):
        if temperature:
            odds = np.exp(user_scores / temperature)
            remaining_odds = odds.sum() - odds[SLATES].cumsum(1) + odds[SLATES]
            probabilities = (odds[SLATES] / remaining_odds).prod(1)
        else:
            is_greedy = (np.argsort(-user_scores)[:K] == SLATES).all(1)
            probabilities = is_greedy * (1 - epsilon) + epsilon / len(SLATES)
        np.add.at(marginals[user], (SLATES, np.arange(K)), probabilities[:, None])
    return marginals


def serve_ranking_like(scores, candidate_scores, candidate):
    """Return the marginals that give each rank under `scores` the candidate's for that rank."""
    marginals, users = np.empty_like(candidate), np.arange(USER_COUNT)[:, None]
    marginals[users, np.argsort(-scores)] = candidate[users, np.argsort(-candidate_scores)]
    return marginals


def compute_reference_uplift(
    log, logging, baseline, candidate, relevance, examination, cap, is_pooled
):
    """Return the uplift and its standard error, clustered by user. `log.n` is the sample weight."""
    position_shares = np.array([log.n[log.position == k + 1].sum() for k in range(K)]) / log.n.sum()
    gains = []
    for user, item, k, r in zip(log.user_id, log.item_id, log.position - 1, log.click, strict=True):
        t = examination * position_shares if is_pooled else np.eye(K)[k]
        q = relevance[user, item] * examination[k]
        values = []
        for policy in (candidate, baseline):
            w = policy[user, item] @ t / (logging[user, item] @ t)
            dm = policy[user, :, k] @ relevance[user] * examination[k]
            values.append(dm + min(w, cap) * (r - q))
        gains.append(values[0] - values[1])
    uplift = np.average(gains, weights=log.n)
    influences = np.bincount(log.user_id, (gains - uplift) * log.n) / log.n.sum()
    return uplift, np.sqrt(influences @ influences * USER_COUNT / (USER_COUNT - 1))


def run_product(directory, log, production, candidates, weight_kind):
    """Return the result, the predicted relevance by user and item, and the response's summary."""

    def write_policy(name, policy):
        policy.pop("table").to_parquet(directory / f"{name}.parquet")
        return policy | {"path": f"{name}.parquet"}

    log.to_parquet(directory / "log.parquet")
    settings = ProjectSettings(
        log={"path": "log.parquet", "weight": "n" if "n" in log else None},
        metrics={"click": {"role": "goal"}},
        production=write_policy("production", production),
        estimators={"weights": weight_kind},
    )
    batch = Batch(
        candidates={name: write_policy(name, policy) for name, policy in candidates.items()},
        trained_until="earlier",
    )
    relevance, last_day = np.zeros((USER_COUNT, ITEM_COUNT)), log.timestamp.max().date()
    with prepare_scratch_run(Project(directory, settings), "batch", last_day, batch) as run:
        result = estimate_run(run)
        for block, block_predictions in iter_block_predictions(run):
            predictions = block_predictions.shared["click"]
            users = block.contexts.get_codes("user_id")[block.actions.context_indices]
            relevance[users, block.actions.items] = predictions.relevance
    return result, relevance, predictions.summary


@pytest.mark.parametrize("is_pooled", [True, False])
@pytest.mark.parametrize(("temperature", "epsilon"), [(0.4, 0), (0, 0.1), (0, 0)])
def test_the_uplift_and_its_standard_error_match_the_reference(
    tmp_path, temperature, epsilon, is_pooled
):
    shop = Shop(0, USER_COUNT, ITEM_COUNT)
    production_scores = shop.make_scores(0.5)
    candidate_scores = shop.make_scores(0.8, shop.sample_error())
    log = shop.simulate_log(production_scores, temperature, 2_000, epsilon)
    log = log.eval("n = 1 + request_id % 3")
    exploration = {"sampling": "epsilon_greedy", "epsilon": epsilon} if epsilon else {}
    result, relevance, summary = run_product(
        tmp_path,
        log,
        make_policy(production_scores, temperature, **exploration),
        {"top_k": make_policy(candidate_scores, 0), "softmax": make_policy(candidate_scores, 1)},
        "position_based" if is_pooled else "item_position",
    )

    examination = summary.examination.by_position
    logging = enumerate_marginals(production_scores, temperature, epsilon)
    baseline = enumerate_marginals(production_scores, temperature)
    decisions = {decision.candidate: decision for decision in result.decisions}
    assert len(result.diagnostics) == 2
    for diagnostics in result.diagnostics:
        candidate = enumerate_marginals(candidate_scores, diagnostics.candidate == "softmax")
        expected_by_cap = {
            point.cap: compute_reference_uplift(
                log, logging, baseline, candidate, relevance, examination, point.cap, is_pooled
            )
            for point in diagnostics.by_cap
        }
        assert len(expected_by_cap) == 2
        for point in diagnostics.by_cap:
            uplift, error = expected_by_cap[point.cap]
            assert point.uplift == pytest.approx(uplift, abs=1e-7)
            assert point.uplift_high - point.uplift == pytest.approx(1.976 * error, rel=1e-3)
        decision = decisions[diagnostics.candidate]
        uplift, error = expected_by_cap[diagnostics.cap]
        assert decision.uplift == pytest.approx(uplift, abs=1e-7)
        assert decision.uplift_low < uplift - 1.97 * error
        assert uplift - 1.97 * error < uplift + 1.97 * error < decision.uplift_high
        if not temperature:
            assert decision.ranking_uplift is None
            continue
        reference = serve_ranking_like(production_scores, candidate_scores, candidate)
        ranking_uplifts = [
            compute_reference_uplift(
                log, logging, reference, candidate, relevance, examination, cap, is_pooled
            )[0]
            for cap in expected_by_cap
        ]
        assert pytest.approx(decision.ranking_uplift.uplift, abs=1e-7) in ranking_uplifts


def test_items_outside_the_pool_get_the_reward_models_prediction(tmp_path):
    shop = Shop(0, USER_COUNT, ITEM_COUNT)
    production_scores, candidate_scores = shop.make_scores(0.5), shop.make_scores(0.8)
    production_scores[np.arange(USER_COUNT), np.arange(USER_COUNT) % ITEM_COUNT] = -np.inf
    log = shop.simulate_log(production_scores, 0, 2_000).assign(n=1)
    production = make_policy(production_scores, 0)
    production["table"] = production["table"][np.isfinite(production["table"].score)]
    result, relevance, summary = run_product(
        tmp_path, log, production, {"b": make_policy(candidate_scores, 0)}, "position_based"
    )

    examination = summary.examination.by_position
    logging, candidate = (enumerate_marginals(s, 0) for s in (production_scores, candidate_scores))
    uplift, _ = compute_reference_uplift(
        log, logging, logging, candidate, relevance, examination, result.diagnostics[0].cap, True
    )
    assert result.decisions[0].support.unseen_share > 0.1
    assert result.decisions[0].uplift == pytest.approx(uplift, abs=1e-7)


def compute_replayed_uplift(log, logging, baseline, candidate, relevance, summary, cap):
    """Return the pooled uplift under a repeat curve. Every user has the same number of requests."""
    examination, request_count = summary.examination.by_position, len(log) // K // USER_COUNT
    curve = summary.repeat_curve.get_factors(np.arange(request_count))
    user, item, k = log.user_id.to_numpy(), log.item_id.to_numpy(), log.position.to_numpy() - 1
    f = curve[log.groupby(["user_id", "item_id"]).cumcount()]
    sums = log.assign(weighted=f * examination[k], weight=examination[k])
    sums = sums.groupby(["user_id", "item_id"])[["weighted", "weight"]].transform("sum")
    h, q = sums.weighted / sums.weight, relevance[user, item] * examination[k] * f
    values = []
    for policy in (candidate, baseline):
        shown = policy.sum(axis=2).clip(max=1)[..., None]
        counts = np.arange(request_count)
        g = np.mean([stats.binom.pmf(counts, t, shown) @ curve for t in counts], axis=0)
        w = (policy @ examination / (logging @ examination))[user, item]
        dm = np.einsum("uik,ui,k->uk", policy, relevance * g, examination)[user, k]
        values.append(dm + np.minimum(w, cap) * g[user, item] / h * (log.click - q))
    return np.mean(values[0] - values[1])


@pytest.mark.parametrize(("temperature", "epsilon"), [(1, 0), (0, 0.5)])
def test_the_replayed_uplift_matches_the_reference(tmp_path, temperature, epsilon):
    shop = RepeatShop(0, lambda count: 4 * 0.7**count, USER_COUNT, ITEM_COUNT)
    production_scores = shop.make_scores(0.5)
    candidate_scores = shop.make_scores(0.8, shop.sample_error())
    log, _ = shop.serve_visits(production_scores, temperature, epsilon)
    exploration = {"sampling": "epsilon_greedy", "epsilon": epsilon} if epsilon else {}
    result, relevance, summary = run_product(
        tmp_path,
        log,
        make_policy(production_scores, temperature, **exploration),
        {"top_k": make_policy(candidate_scores, 0), "softmax": make_policy(candidate_scores, 1)},
        "position_based",
    )

    logging = enumerate_marginals(production_scores, temperature, epsilon)
    baseline = enumerate_marginals(production_scores, temperature)
    assert result.repeat_effect.status == "found"
    assert len(result.diagnostics) == 2
    for diagnostics in result.diagnostics:
        candidate = enumerate_marginals(candidate_scores, diagnostics.candidate == "softmax")
        for point in diagnostics.by_cap:
            expected = compute_replayed_uplift(
                log, logging, baseline, candidate, relevance, summary, point.cap
            )
            assert point.uplift == pytest.approx(expected, abs=1e-6)
