"""Every kind of policy, evaluated end to end."""

import os
import time

import numpy as np
import pandas as pd
import pytest

from offab import InputError
from tests.pipeline.shop import (
    BETTER,
    ITEMS,
    LOG,
    PRODUCTION,
    USERS,
    WORSE,
    evaluate,
    get_decisions,
    get_uplifts,
)


def compute_scores(contexts, positions, rng):
    return [dict(enumerate(BETTER.scores[user])) for user in contexts["user_id"]]


def compute_score_frame(contexts, positions, rng):
    return BETTER.to_table().merge(contexts)


def test_a_candidates_estimate_does_not_depend_on_its_kind():
    shuffled = BETTER.to_table().sample(frac=1, random_state=0).astype({"user_id": str})
    evaluation = evaluate(
        scores=BETTER.as_scores(),
        shuffled=BETTER.as_scores(shuffled),
        proportional=BETTER.as_scores(
            shuffled.assign(score=np.exp(shuffled.score)), sampling="proportional"
        ),
        embeddings=BETTER.as_embeddings(),
        python_scores={"kind": "python", "callable": compute_scores, "sampling": "softmax"},
        python_frame={"kind": "python", "callable": compute_score_frame, "sampling": "softmax"},
        python={"kind": "python", "callable": BETTER},
        lists=BETTER.as_lists(),
        drawn=BETTER.as_scores(method="monte_carlo"),
    )
    table = get_decisions(evaluation)
    error = (table.uplift_high - table.uplift)["scores"] / 2
    for estimator in ("is", "ncis", "point_ncis", "dr", table.estimator["scores"]):
        differences = (
            get_uplifts(evaluation, estimator) - get_uplifts(evaluation, estimator)["scores"]
        ).abs()
        assert differences[["python", "lists", "drawn"]].max() < 0.5 * error
        assert differences.drop(["python", "lists", "drawn"]).max() < 1e-6
    assert list(table.verdict).count("promote") == 1  # the others are near-duplicates of it


@pytest.mark.parametrize(
    "declaration", [PRODUCTION.as_lists(), {"kind": "python", "callable": PRODUCTION}]
)
def test_a_monte_carlo_production_agrees_with_the_exact_one(declaration):
    exact, drawn = (evaluate(production=p, b=BETTER.as_scores()) for p in (None, declaration))
    assert get_decisions(drawn).verdict["b"] == "promote"
    assert get_decisions(drawn).uplift["b"] == pytest.approx(
        get_decisions(exact).uplift["b"], rel=0.04
    )


def test_production_as_its_own_candidate_has_no_uplift():
    evaluation = evaluate(same=PRODUCTION.as_scores())
    for estimator in ("is", "cis", "snips", "ncis", "piece_ncis", "point_ncis"):
        assert get_uplifts(evaluation, estimator)["same"] == pytest.approx(0, abs=1e-7)
    assert get_decisions(evaluation).uplift["same"] == pytest.approx(0, abs=1e-7)
    assert get_decisions(evaluation).verdict["same"] == "hold"


def test_embeddings_retrieve_the_top_items_that_are_not_excluded():
    table = BETTER.to_table()
    excluded = table.sample(150, random_state=0)
    best = table.drop(excluded.index).sort_values("score").groupby("user_id").tail(4)
    declaration = BETTER.as_embeddings(retrieve=4, exclude=excluded[["user_id", "item_id"]])
    uplifts = get_uplifts(evaluate(retrieved=declaration, listed=BETTER.as_scores(best)))
    assert uplifts["retrieved"] == pytest.approx(uplifts["listed"], rel=1e-5)


def test_unknown_users_need_a_fallback():
    table = BETTER.to_table().query("user_id >= 20")
    default = WORSE.to_table().query("user_id == 0")
    as_production = pd.concat([table, PRODUCTION.to_table().query("user_id < 20")])
    as_default = pd.concat([table, *(default.assign(user_id=user) for user in range(20))])
    with_default = pd.concat([table.astype({"user_id": str}), default.assign(user_id="cold")])
    evaluation = evaluate(
        none=BETTER.as_scores(table),
        serves_as_production=BETTER.as_scores(table, fallback="production"),
        as_production=BETTER.as_scores(as_production),
        default=BETTER.as_scores(with_default, fallback="cold"),
        as_default=BETTER.as_scores(as_default),
    )
    assert get_decisions(evaluation).verdict["none"] == "unreliable"
    assert "has nothing for the user_id" in get_decisions(evaluation).reason["none"]
    for estimator in ("is", "point_ncis", "dr"):
        values = get_uplifts(evaluation, estimator)
        assert values["serves_as_production"] == pytest.approx(values["as_production"], abs=1e-7)
        assert values["default"] == pytest.approx(values["as_default"])


def test_a_table_that_changes_by_day_or_by_a_second_key():
    days = [BETTER.to_table().assign(day="2026-02-27"), WORSE.to_table().assign(day="2026-03-03")]
    halves = [BETTER.to_table().assign(half="early"), WORSE.to_table().assign(half="late")]
    log = LOG.assign(half=np.where(LOG.timestamp < "2026-03-03", "early", "late"))
    evaluation = evaluate(
        log,
        by_day=BETTER.as_scores(pd.concat(days)),
        by_key=BETTER.as_scores(pd.concat(halves), key=["user_id", "half"]),
        late=WORSE.as_scores(trained_until="2026-03-02"),
        leaked=BETTER.as_scores(trained_until="2026-03-04"),
    )
    early, late = (
        evaluate(log.query("half == @half"), b=model.as_scores())
        for half, model in (("early", BETTER), ("late", WORSE))
    )
    both = (get_uplifts(early, "is")["b"] + get_uplifts(late, "is")["b"]) / 2
    assert get_uplifts(evaluation, "is")[["by_day", "by_key"]].tolist() == pytest.approx(
        [both, both]
    )
    assert get_uplifts(evaluation, "is")["late"] == pytest.approx(get_uplifts(late, "is")["b"])
    assert get_decisions(evaluation).code["leaked"] == "trained_on_window"


def test_each_row_is_weighted_by_the_production_policy_that_served_it():
    other = WORSE.simulate_log(seed=2).eval("request_id = request_id + 10_000")
    log = pd.concat([LOG.assign(arm="a"), other.assign(arm="b")], ignore_index=True)
    policies = {"a": PRODUCTION.as_scores(), "b": WORSE.as_scores()}
    mixed = evaluate(log, {"column": "arm", "policies": policies}, b=BETTER.as_scores())
    separate = [
        evaluate(LOG, b=BETTER.as_scores()),
        evaluate(other, policies["b"], b=BETTER.as_scores()),
    ]
    value, *values = (
        evaluation.estimates.query("estimator == 'is'").value.item()
        for evaluation in (mixed, *separate)
    )
    assert value == pytest.approx(np.mean(values))
    with pytest.raises(InputError, match="arm 'b' isn't among"):
        evaluate(log, {"column": "arm", "policies": {"a": policies["a"]}}, b=BETTER.as_scores())


def test_uniform_probabilities_and_replay():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"item_id": rng.integers(4, size=4_000)})
    log["click"] = rng.random(len(log)) < 0.1 * (1 + log.item_id)
    settings = {"columns": dict.fromkeys(["request_id", "user_id", "position"])}
    best = {
        "kind": "probabilities",
        "key": [],
        "table": pd.DataFrame({"item_id": [3], "probability": [1]}),
    }
    evaluation = evaluate(
        log, {"kind": "uniform"}, settings, best=best, two={"kind": "uniform", "items": [0, 1]}
    )
    rates = log.groupby("item_id").click.mean() - log.click.mean()
    assert get_uplifts(evaluation, "replay").to_dict() == {"best": pytest.approx(rates[3])}
    assert get_decisions(evaluation).verdict.to_dict() == {"best": "promote", "two": "reject"}


def raise_key_error(contexts, positions, rng):
    raise KeyError("no such user")


def test_a_broken_function_fails_only_its_candidate():
    functions = {
        "raises": raise_key_error,
        "hangs": lambda *_: time.sleep(600),
        "dies": lambda *_: os._exit(3),
        "repeats": lambda contexts, positions, _: np.ones((len(contexts), positions), int),
        "short": lambda *_: [[1, 2, 3]],
    }
    broken = {name: {"kind": "python", "callable": f} for name, f in functions.items()}
    broken["hangs"]["timeout_seconds"] = 2
    table = get_decisions(evaluate(good=BETTER.as_scores(), **broken))
    assert table.verdict.to_dict() == {"good": "promote"} | dict.fromkeys(broken, "unreliable")
    causes = [
        "KeyError: 'no such user'",
        "exceeded timeout_seconds",
        "status 3",
        "is repeated",
        "1 results",
    ]
    for name, cause in zip(broken, causes, strict=True):
        assert cause in table.reason[name]


def make_probability_policy(probability):
    user, position, item = np.indices((USERS, 3, ITEMS)).reshape(3, -1)
    table = {"user_id": user, "position": position + 1, "item_id": item, "probability": probability}
    return {"kind": "probabilities", "table": pd.DataFrame(table)}


TABLE = PRODUCTION.to_table()
INVALID_POLICIES = {
    "is negative, which sampling: proportional": PRODUCTION.as_scores(sampling="proportional"),
    "'score' is NaN": PRODUCTION.as_scores(TABLE.assign(score=np.inf)),
    "listed twice": PRODUCTION.as_scores(pd.concat([TABLE, TABLE.tail(1)])),
    "sums to 1.6 at position 1": make_probability_policy(0.2),
    "log-probabilities": make_probability_policy(np.log(1 / ITEMS)),
    "percentages": make_probability_policy(100 / ITEMS),
    "doesn't exist": {"kind": "scores", "path": "absent.parquet", "sampling": "top_k"},
    "has nothing for the user_id": PRODUCTION.as_scores(TABLE.eval("user_id = user_id + 1000")),
}


def test_an_invalid_table_fails_only_its_candidate():
    table = get_decisions(evaluate(good=BETTER.as_scores(), **INVALID_POLICIES))
    assert table.verdict.to_dict() == {"good": "promote"} | dict.fromkeys(
        INVALID_POLICIES, "unreliable"
    )
    assert all(cause in table.reason[cause] for cause in INVALID_POLICIES)


@pytest.mark.parametrize("cause", ["listed twice", "percentages", "has nothing for the user_id"])
def test_an_invalid_production_or_no_valid_candidate_stops_the_run(cause):
    with pytest.raises(InputError, match=cause):
        evaluate(production=INVALID_POLICIES[cause], b=BETTER.as_scores())
    with pytest.raises(InputError, match=f"No candidate .*{cause}"):
        evaluate(b=INVALID_POLICIES[cause])


def test_a_logged_row_that_production_couldnt_show_stops_the_run_whatever_epsilon():
    production = PRODUCTION.as_scores(TABLE.query("item_id != 5"))
    with pytest.raises(InputError, match=r"(?s)probability of 0 .*item_id '5'"):
        evaluate(LOG, production, {"estimators": {"epsilon": 1e-6}}, b=BETTER.as_scores())
