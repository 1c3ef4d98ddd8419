"""End-to-end tests of the estimators' settings, the reward model's settings and the diagnostics."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.tree import DecisionTreeClassifier

from offab import InputError
from tests.pipeline.exact_propensities import (
    LOG_WITH_PROPENSITIES,
    ROW_INDICES,
    A,
    B,
    compute_step_probabilities,
    make_logged_policy,
)
from tests.pipeline.shop import (
    BETTER,
    CLICK_PROBABILITY,
    ITEMS,
    LOG,
    POSITIONS,
    PRODUCTION,
    USERS,
    WORSE,
    Model,
    evaluate,
    get_decisions,
    get_uplifts,
)

REWARDS = LOG.click.to_numpy()


@pytest.mark.parametrize(("capping", "epsilon"), [("max", 0), ("zero", 0), ("max", 0.01)])
def test_capped_estimators_match_enumerated_probabilities(capping, epsilon):
    log = LOG.assign(kind=np.where(LOG.user_id % 3, "x", "y"))
    options = {"cap": 2, "capping": capping, "epsilon": epsilon, "strata": "kind"}
    evaluation = evaluate(log, settings={"estimators": options}, b=BETTER.as_scores())
    w = B / (A + epsilon)
    v = np.where(w > 2, 2 if capping == "max" else 0, w)
    z, v = (A * v).sum(axis=1)[ROW_INDICES[0], ROW_INDICES[2]], v[ROW_INDICES]
    strata = [log.kind == kind for kind in "xy"]
    expected = {
        "is": np.mean(w[ROW_INDICES] * REWARDS),
        "cis": np.mean(v * REWARDS),
        "ncis": np.average(REWARDS, weights=v),
        "point_ncis": np.mean(v * REWARDS / z),
        "piece_ncis": sum(s.mean() * np.average(REWARDS[s], weights=v[s]) for s in strata),
    }
    values = evaluation.estimates.set_index("estimator").value
    assert values[list(expected)].to_dict() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("weights", ["cascade", "list"])
def test_slate_weights_match_enumerated_probabilities(weights):
    users, lists = ROW_INDICES[0][::POSITIONS], ROW_INDICES[1].reshape(-1, POSITIONS)
    w = (
        compute_step_probabilities(BETTER, users, lists)
        / compute_step_probabilities(PRODUCTION, users, lists)
    ).cumprod(axis=1)
    w = w.ravel() if weights == "cascade" else w[:, -1].repeat(POSITIONS)
    log = LOG.sample(frac=1, random_state=0)
    evaluation = evaluate(log, settings={"estimators": {"weights": weights}}, b=BETTER.as_scores())
    assert get_uplifts(evaluation, "is")["b"] == pytest.approx(
        np.mean(w * REWARDS) - REWARDS.mean(), rel=1e-5
    )
    with pytest.raises(InputError, match="whole list"):
        evaluate(
            log.query("not (request_id == 5 and position == 2)"),
            None,
            {"estimators": {"weights": weights}},
            b=BETTER.as_scores(),
        )


def test_position_based_weights_sum_exposure_over_positions():
    examination = np.arange(1, POSITIONS + 1) ** -0.5  # the true curve, which the product estimates
    w = ((B @ examination) / (A @ examination))[ROW_INDICES[:2]]
    evaluation = evaluate(
        settings={"estimators": {"weights": "position_based"}}, b=BETTER.as_scores()
    )
    assert get_uplifts(evaluation, "is")["b"] == pytest.approx(
        np.mean(w * REWARDS) - REWARDS.mean(), rel=0.02
    )


def test_every_estimators_interval_covers_the_true_uplift():
    rates = CLICK_PROBABILITY[:, :, None] / np.arange(1, POSITIONS + 1) ** 0.5
    true_uplift = ((B - A) * rates).sum(axis=1)[ROW_INDICES[0], ROW_INDICES[2]].mean()
    estimates = evaluate(b=BETTER.as_scores()).estimates.query("estimator not in ('cis', 'dm')")
    assert len(estimates) == 12
    assert ((estimates.uplift_low < true_uplift) & (true_uplift < estimates.uplift_high)).all()


def test_estimates_are_independent_of_row_order_and_table_type():
    shuffled = pa.Table.from_pandas(LOG.sample(frac=1, random_state=0).astype({"item_id": str}))
    first, second = (evaluate(log, b=BETTER.as_scores()).estimates for log in (LOG, shuffled))
    pd.testing.assert_frame_equal(first, second, rtol=1e-8)


def test_estimates_are_nearly_independent_of_shard_and_block_counts(monkeypatch):
    unsplit = evaluate(b=BETTER.as_scores())
    monkeypatch.setattr("offab.storage.partitioning.SHARD_ROWS", 3_000)
    monkeypatch.setattr("offab.pipeline.block_splitting._MAX_CELLS_PER_BLOCK", 3_000)
    split = evaluate(b=BETTER.as_scores())
    assert (unsplit.result.provenance.shards, split.result.provenance.shards) == (1, 3)
    model_free_query = "estimator in ('is', 'ncis', 'point_ncis', 'beta_ips')"
    pd.testing.assert_frame_equal(
        *(e.estimates.query(model_free_query) for e in (unsplit, split)), rtol=1e-8
    )
    assert get_uplifts(split, "dr")["b"] == pytest.approx(get_uplifts(unsplit, "dr")["b"], rel=0.02)


def test_the_reward_model_uses_custom_features_and_a_custom_estimator():
    is_responsive = LOG.user_id % 2 == 0
    log = LOG.assign(
        click=(is_responsive & (LOG.item_id < 4)).astype(int),
        device=np.where(is_responsive, "tv", "phone"),
    )
    items = pd.DataFrame({"item_id": range(ITEMS), "price": np.arange(ITEMS) * 2.5})
    users = pd.DataFrame({"user_id": range(USERS), "age": np.arange(USERS) % 2 * 30})

    def fit_and_get_quality(**model):
        evaluation = evaluate(log, settings={"reward_model": model}, b=BETTER.as_scores())
        return evaluation.result.reward_models[0]

    assert fit_and_get_quality().r_squared < 0.5
    assert fit_and_get_quality(features=["device"], item_features=items).r_squared > 0.9
    custom = fit_and_get_quality(user_features=users, estimator=DecisionTreeClassifier(max_depth=3))
    assert (custom.model, custom.auc) == ("DecisionTreeClassifier", pytest.approx(1, abs=0.01))
    named = fit_and_get_quality(estimator="sklearn.linear_model:Ridge", parameters={"alpha": "2"})
    assert named.model == "Ridge"


def test_the_reward_model_is_cross_fitted_by_user():
    user_labels = np.random.default_rng(0).integers(2, size=USERS)
    users = pd.DataFrame({"user_id": range(USERS), "noise": np.random.default_rng(1).random(USERS)})
    settings = {"reward_model": {"user_features": users, "estimator": DecisionTreeClassifier()}}
    log = LOG.assign(click=user_labels[LOG.user_id] * (LOG.index % 10 > 0))
    evaluation = evaluate(log, settings=settings, b=BETTER.as_scores())
    assert evaluation.result.reward_models[0].auc < 0.7


def test_money_count_and_signed_metrics_are_estimated():
    amounts = np.random.default_rng(0).lognormal(size=len(LOG))
    log = LOG.assign(money=LOG.click * amounts, profit=LOG.click * 3 - 1, skips=2 - LOG.click)
    metrics = {
        "money": {"role": "goal", "kind": "money"},
        "profit": {"role": "watch"},
        "skips": {"role": "guardrail", "direction": "down", "kind": "count"},
    }
    evaluation = evaluate(
        log, settings={"metrics": metrics}, b=BETTER.as_scores(), w=WORSE.as_scores()
    )
    assert get_decisions(evaluation).verdict.to_dict() == {"b": "promote", "w": "reject"}
    gate_uplifts = (
        evaluation.estimates.query("estimator in ('dr_pooled', 'dr_paired') and candidate == 'b'")
        .set_index("metric")
        .uplift
    )
    assert gate_uplifts["profit"] == pytest.approx(-3 * gate_uplifts["skips"], rel=0.15)


def test_logged_probabilities_give_the_same_weights():
    evaluation = evaluate(
        LOG_WITH_PROPENSITIES,
        make_logged_policy("a"),
        logged=make_logged_policy("b"),
        scores=BETTER.as_scores(),
        absent=make_logged_policy("c"),
    )
    assert get_uplifts(evaluation)["logged"] == pytest.approx(
        get_uplifts(evaluation)["scores"], rel=1e-5
    )
    assert get_decisions(evaluation).estimator.dropna().to_dict() == {
        "logged": "is_paired",
        "scores": "dr_paired",
    }
    assert "no column 'c'" in get_decisions(evaluation).reason["absent"]


@pytest.mark.parametrize("click", [0, 1])
def test_one_tiny_propensity_makes_a_logged_candidate_unreliable(click):
    log = LOG_WITH_PROPENSITIES.copy()
    log.loc[(log.click == click).idxmax(), "a"] = 1e-6
    decisions = get_decisions(
        evaluate(
            log, make_logged_policy("a"), logged=make_logged_policy("b"), scores=BETTER.as_scores()
        )
    )
    expected = get_decisions(
        evaluate(LOG_WITH_PROPENSITIES, make_logged_policy("a"), scores=BETTER.as_scores())
    )
    assert decisions.verdict["logged"] == "unreliable"
    assert decisions.uplift["scores"] == pytest.approx(expected.uplift["scores"], rel=0.15)


def test_misscaled_logged_propensities_are_detected():
    evaluation = evaluate(
        LOG_WITH_PROPENSITIES.eval("a = a / 2"), make_logged_policy("a"), b=BETTER.as_scores()
    )
    assert get_decisions(evaluation).code["b"] == "weights_mismatch"


@pytest.mark.parametrize(
    "production",
    [PRODUCTION.as_scores(temperature=1.5), BETTER.as_scores()],
    ids=["temperature", "another model"],
)
def test_a_misdeclared_production_gives_estimates_and_no_verdict(production):
    evaluation = evaluate(production=production, b=BETTER.as_scores())
    assert (get_decisions(evaluation).verdict["b"], get_decisions(evaluation).code["b"]) == (
        "unreliable",
        "production_mismatch",
    )
    assert get_uplifts(evaluation).notna().all()


@pytest.mark.parametrize(
    "production", [PRODUCTION.as_scores(), make_logged_policy("a")], ids=["scores", "logged"]
)
def test_items_outside_the_logging_support_lead_to_review(production):
    table = BETTER.to_table()
    new_items = table.sort_values("score").groupby("user_id").tail(1).assign(item_id=99)
    evaluation = evaluate(
        LOG_WITH_PROPENSITIES, production, b=BETTER.as_scores(pd.concat([table, new_items]))
    )
    (decision,) = evaluation.result.decisions
    assert (decision.verdict, decision.reasons[0].code) == ("review", "unseen_items")
    assert 0.15 < decision.support.unseen_share < 0.3
    assert 0 < decision.support.break_even_rate < decision.support.known_rate


def test_a_deterministic_production_is_ranked_and_only_the_gate_has_an_interval():
    log = Model(PRODUCTION.users * 1e6).simulate_log()
    top_k = {name: m.as_scores(sampling="top_k") for name, m in {"b": BETTER, "w": WORSE}.items()}
    evaluation = evaluate(log, PRODUCTION.as_scores(sampling="top_k"), **top_k)
    assert get_decisions(evaluation).verdict.to_dict() == {"b": "review", "w": "hold"}
    with_interval = evaluation.estimates.dropna(subset="uplift_low")
    assert set(with_interval.estimator) == {"dr_pooled"}


def test_an_evaluation_shows_in_a_notebook_and_saves_its_report(tmp_path):
    evaluation = evaluate(
        LOG.assign(tier=LOG.user_id % 2), settings={"segments": ["tier"]}, b=BETTER.as_scores()
    )
    evaluation.save_report(tmp_path / "report.html")
    assert "promote" in evaluation._repr_html_().lower()
    assert "tier" in (tmp_path / "report.html").read_text()
    slices = pd.DataFrame(map(dict, evaluation.result.diagnostics[0].slices))
    assert slices.groupby("dimension").rows.agg(["size", "sum"]).to_dict("index") == {
        name: {"size": size, "sum": len(LOG)}
        for name, size in {"day": 4, "position": 3, "tier": 2}.items()
    }


def test_unequal_item_frequencies_contradict_a_uniform_production():
    log = Model(np.tile(PRODUCTION.users[0], (USERS, 1))).simulate_log()
    (notice,) = evaluate(log, {"kind": "uniform"}, b=BETTER.as_scores()).result.notices
    assert "more or less often" in notice.message


def test_responses_that_compete_lower_the_gates_uplift():
    earlier_clicks = LOG.groupby("request_id").click.cumsum() - LOG.click
    first_clicks = evaluate(
        LOG.assign(click=LOG.click * (earlier_clicks == 0)), b=BETTER.as_scores()
    )
    assert [notice.code for notice in first_clicks.result.notices] == ["responses_compete"]
    assert get_uplifts(first_clicks, "dr_pooled")["b"] < 0.85 * get_uplifts(first_clicks, "dr")["b"]
    assert not evaluate(b=BETTER.as_scores()).result.notices
