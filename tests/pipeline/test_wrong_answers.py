"""Logs and batches on which a naive estimate is wrong with a narrow interval."""

import numpy as np
import pandas as pd
import pytest

from offab import InputError
from tests.pipeline.exact_propensities import LOG_WITH_PROPENSITIES, make_logged_policy
from tests.pipeline.shop import BETTER, LOG, PRODUCTION, Model, evaluate, get_decisions, get_uplifts


@pytest.mark.parametrize("mask", [-np.inf, -1e9, -12])
def test_nothing_is_proven_of_an_item_that_production_masks(mask):
    def with_new_item(model, score):
        table = model.to_table()
        return model.as_scores(
            pd.concat([table, table.query("item_id == 0").assign(item_id=99, score=score)])
        )

    evaluation = evaluate(production=with_new_item(PRODUCTION, mask), b=with_new_item(BETTER, 3.0))
    (decision,) = evaluation.result.decisions
    assert decision.verdict in ("review", "hold")
    if mask == -np.inf:
        assert decision.support.unseen_share > 0.25
    else:
        assert evaluation.diagnostics.model_share[0] > 0.25


@pytest.mark.parametrize(
    "production", [PRODUCTION.as_scores(), make_logged_policy("a")], ids=["scores", "logged"]
)
def test_a_candidate_that_leaks_the_clicks_changes_no_other_estimate(production):
    log = LOG_WITH_PROPENSITIES.assign(
        user_id=LOG.request_id
    )  # each user comes once, so a leak is evident
    users = LOG.groupby("request_id").user_id.first().reset_index()

    def get_scores_by_request(model):
        return (
            users.merge(model.to_table())
            .drop(columns="user_id")
            .rename(columns={"request_id": "user_id"})
        )

    if production["kind"] == "scores":
        production = PRODUCTION.as_scores(get_scores_by_request(PRODUCTION))
    leaky = get_scores_by_request(BETTER).merge(log[["user_id", "item_id", "click"]], how="left")
    leaky = BETTER.as_scores(leaky.query("click != 1"))
    good = BETTER.as_scores(get_scores_by_request(BETTER), trained_until="earlier")
    # Only known probabilities of every item can expose a false declaration.
    settings = {} if production["kind"] == "scores" else {"trained_until": None}
    alone, with_leaky = (
        evaluate(log, production, good=good),
        evaluate(log, production, settings, good=good, leaky=leaky),
    )
    assert (
        get_decisions(with_leaky).verdict["good"]
        == get_decisions(alone).verdict["good"]
        == "promote"
    )
    assert get_decisions(with_leaky).uplift["good"] == pytest.approx(
        get_decisions(alone).uplift["good"], rel=1e-4
    )
    assert get_decisions(with_leaky).verdict["leaky"] != "promote"


def test_a_log_that_isnt_the_declared_top_k_is_a_mismatch():
    evaluation = evaluate(production=PRODUCTION.as_scores(sampling="top_k"), b=BETTER.as_scores())
    assert "aren't its top items" in get_decisions(evaluation).reason["b"]


def test_rare_exploration_that_never_came_is_no_mismatch():
    production = PRODUCTION.as_scores(sampling="epsilon_greedy", epsilon=0.0003)
    evaluation = evaluate(
        Model(PRODUCTION.users * 1e6).simulate_log(), production, b=BETTER.as_scores()
    )
    assert "production_mismatch" not in [notice.code for notice in evaluation.result.notices]
    assert get_decisions(evaluation).verdict["b"] != "promote"


def test_a_guardrail_with_no_responses_isnt_kept():
    metrics = {"click": {"role": "goal"}, "order": {"role": "guardrail"}}
    evaluation = evaluate(LOG.assign(order=0), settings={"metrics": metrics}, b=BETTER.as_scores())
    assert get_decisions(evaluation).code["b"] == "guardrail_unproven"


@pytest.mark.parametrize("offset", [0, 0.3])
def test_neither_a_refund_nor_the_unit_changes_the_answer(offset):
    amounts = np.where(LOG.index == 0, -1, LOG.click - offset)
    cents, euros = (
        get_decisions(evaluate(LOG.assign(click=amounts * unit), b=BETTER.as_scores()))
        for unit in (100, 0.01)
    )
    assert cents.verdict["b"] == euros.verdict["b"] == "promote"
    assert cents.uplift_low["b"] == pytest.approx(euros.uplift_low["b"] * 1e4, rel=0.02)


def test_a_list_that_straddles_midnight_uses_its_first_rows_table():
    log = LOG.assign(timestamp=LOG.timestamp + pd.to_timedelta(LOG.position - 1, "h"))
    days = pd.concat(BETTER.to_table().assign(day=f"2026-03-0{day}") for day in range(1, 6))
    settings = {"estimators": {"weights": "cascade"}}
    uplifts = get_uplifts(
        evaluate(log, settings=settings, daily=BETTER.as_scores(days), fixed=BETTER.as_scores())
    )
    assert uplifts["daily"] == pytest.approx(uplifts["fixed"])


def test_invalid_candidates_dont_stop_the_batch():
    huge = {"kind": "python", "callable": lambda contexts, *_: [[2**63 + 5, 1, 2]] * len(contexts)}
    lost = {"kind": "lists", "path": "s4://models/lost.parquet"}
    table = get_decisions(
        evaluate(good=BETTER.as_scores(), huge=huge, text=make_logged_policy("item_id"), lost=lost)
    )
    assert table.code["lost"] == "invalid_input"
    assert (table.verdict["good"], table.code["text"]) == ("promote", "invalid_input")
    assert table.code["huge"] != "invalid_input"


def test_whole_lists_are_not_evaluated_as_their_top_items():
    log, settings = Model(0 * PRODUCTION.users).simulate_log(), {"columns": {"position": None}}
    with pytest.raises(InputError, match="evaluated on their first item alone"):
        evaluate(log, {"kind": "uniform"}, settings, b=BETTER.as_scores(sampling="top_k"))


@pytest.mark.parametrize("kind", ["logged", "lists", "python"])
def test_a_production_with_no_randomness_is_named_however_it_is_declared(kind):
    fixed = Model(PRODUCTION.users * 1e9)
    production = {
        "logged": make_logged_policy("a"),
        "lists": fixed.as_lists(draws=1),
        "python": {"kind": "python", "callable": fixed},
    }[kind]
    evaluation = evaluate(fixed.simulate_log().assign(a=1.0), production, b=BETTER.as_scores())
    assert "deterministic_production" in [notice.code for notice in evaluation.result.notices]
    assert get_decisions(evaluation).verdict["b"] != "promote"


def test_the_few_draws_of_a_fallback_widen_the_interval():
    draws = BETTER.as_lists(draws=10)["table"].query("user_id == 0")
    table = get_decisions(
        evaluate(
            shared={"kind": "lists", "table": draws, "key": []},
            fallback={"kind": "lists", "table": draws.assign(user_id="new"), "fallback": "new"},
        )
    )
    assert table.uplift_low["fallback"] == pytest.approx(table.uplift_low["shared"])


@pytest.mark.parametrize("column", ["click", "hindsight"])
def test_responses_given_as_a_candidates_probabilities_are_unreliable(column):
    log = LOG.assign(a=0.02, click=LOG.click * (LOG.index % 4 == 0))
    evaluation = evaluate(
        log.assign(hindsight=log.click, b=0.02),
        make_logged_policy("a"),
        odd=make_logged_policy(column),
        b=make_logged_policy("b"),
    )
    assert get_decisions(evaluation).verdict["odd"] == "unreliable"


@pytest.mark.parametrize(
    "production", [PRODUCTION.as_scores(), make_logged_policy("a")], ids=["scores", "logged"]
)
def test_short_lists_dont_count_as_fewer_skips(production):
    short = PRODUCTION.as_scores(PRODUCTION.to_table().query("user_id % 5 > 0 or item_id == 0"))
    metrics = {"skip": {"role": "goal", "direction": "down"}}
    log = LOG_WITH_PROPENSITIES.assign(skip=np.random.default_rng(0).random(len(LOG)) < 0.4)
    result = evaluate(log, production, {"metrics": metrics}, short=short).result
    (decision,) = result.decisions
    assert decision.uplift_low < 0 < decision.uplift_high
    assert decision.verdict != "promote"
    assert decision.reasons[-1].code == "short_lists"
    assert not result.notices


@pytest.mark.parametrize(("clicked_shift", "unclicked_shift"), [(-20, 20), (0, 20), (-20, 0)])
def test_a_candidate_that_avoids_the_logged_responses_is_leaking(clicked_shift, unclicked_shift):
    table = LOG[["request_id", "user_id"]].drop_duplicates().merge(PRODUCTION.to_table())
    table = table.merge(LOG[["request_id", "item_id", "click"]], how="left")
    table["score"] += table.click.map({1: clicked_shift, 0: unclicked_shift}).fillna(0)
    leak = PRODUCTION.as_scores(table[["request_id", "item_id", "score"]], key=["request_id"])
    settings = {"metrics": {"click": {"role": "goal", "direction": "down"}}}
    (decision,) = evaluate(settings=settings, b=leak).result.decisions
    assert (decision.verdict, decision.reasons[0].code) == ("unreliable", "leaks_responses")


def test_a_formula_over_a_backfilled_score_is_not_promoted_without_trained_until():
    rng = np.random.default_rng(0)
    pools = rng.random((6_000, 600)).argsort()[:, :8]
    shown, click = pools[:, :1], (rng.random((6_000, 1)) < 0.2) * 1  # all items have one rate
    in_sample_rate = (np.bincount(shown.ravel(), click.ravel()) + 1) / (
        np.bincount(shown.ravel()) + 5
    )
    pools = rng.permuted(pools, axis=1)
    log = pd.DataFrame({"request_id": range(6_000), "user_id": rng.integers(3_000, size=6_000)})
    log = log.assign(pool=list(pools), backfilled=list(in_sample_rate[pools]))
    (decision,) = evaluate(
        log.assign(shown=list(shown), click=list(click)),
        {"kind": "scores", "score": "0", "sampling": "softmax"},
        {"items": "shown", "pool": "pool", "trained_until": None},
        b={"kind": "scores", "score": "backfilled", "sampling": "top_k"},
    ).result.decisions
    assert (decision.verdict, decision.assumptions) == ("review", ["training_undeclared"])
