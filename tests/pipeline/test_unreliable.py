"""Each check that makes a candidate unreliable, on a log that fails it."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import offab
from tests.pipeline.exact_propensities import LOG_WITH_PROPENSITIES, make_logged_policy
from tests.pipeline.shop import BETTER, LOG, Model, evaluate

SCORES = BETTER.as_scores()
FIRST_CLICKS = LOG.click * (LOG.click.cumsum() <= 20)
CASES = {
    "few_users": lambda: evaluate(LOG.query("user_id < 8"), b=SCORES),
    "few_responses": lambda: evaluate(LOG.assign(click=FIRST_CLICKS), b=SCORES),
    "no_overlap": lambda: evaluate(
        b=BETTER.as_scores(BETTER.to_table().eval("item_id = item_id + 8"))
    ),
    "trained_on_window": lambda: evaluate(b=SCORES | {"trained_until": "2026-03-09"}, c=SCORES),
    "low_effective_sample_size": lambda: evaluate(LOG[:240], b=SCORES | {"sampling": "top_k"}),
    "heavy_tail": lambda: evaluate(
        LOG_WITH_PROPENSITIES.assign(a=LOG_WITH_PROPENSITIES.a.where(LOG.index > 0, 1e-5)),
        make_logged_policy("a"),
        b=make_logged_policy("b"),
    ),
    "rests_on_few_rows": lambda: evaluate(
        LOG.assign(click=LOG.click.where(LOG.index > 0, 10**5)), b=SCORES
    ),
    "out_of_range": lambda: evaluate(
        LOG_WITH_PROPENSITIES.assign(a=0.1, b=LOG.click),
        make_logged_policy("a"),
        b=make_logged_policy("b"),
    ),
}


@pytest.mark.parametrize("code", CASES)
def test_the_check_fails(code):
    (decision,) = (entry for entry in CASES[code]().result.decisions if entry.candidate == "b")
    assert decision.verdict == "unreliable"
    assert code in [reason.code for reason in decision.reasons]


def test_one_id_with_most_of_the_rows_is_named_and_can_be_declared():
    log = Model(0 * BETTER.users).simulate_log()
    log["user_id"] = log.user_id.astype(str).where(log.request_id % 5 > 2, "guest")
    everyone = SCORES | {"key": [], "table": BETTER.to_table().query("user_id == 0")}
    reason = evaluate(log, {"kind": "uniform"}, b=everyone).result.decisions[0].reasons[0]
    assert "The id 'guest' has 60% of the rows" in reason.message
    assert "log.anonymous_users" in reason.remedy
    declared = evaluate(log, {"kind": "uniform"}, {"anonymous_users": ["guest"]}, b=everyone)
    assert declared.result.decisions[0].verdict != "unreliable"


def test_too_few_rows_are_distinguished_from_too_little_randomness():
    rng = np.random.default_rng(0)
    items = rng.random((100, 300)).argsort(axis=1)[:, :16]
    user, position = np.indices(items.shape).reshape(2, -1)
    log = pd.DataFrame({"user_id": user, "request_id": user, "position": position + 1})
    log = log.assign(item_id=items.ravel(), click=rng.random(len(log)) < 0.2)
    user, item = np.indices((100, 300)).reshape(2, -1)
    table = pd.DataFrame({"user_id": user, "item_id": item, "score": rng.random(len(item))})
    top_k = {"kind": "scores", "table": table, "sampling": "top_k"}
    evaluation = evaluate(log, {"kind": "uniform", "items": list(range(300))}, b=top_k)
    reason = evaluation.result.decisions[0].reasons[0]
    assert "the log is too short" in reason.message
    assert "Randomise" not in reason.remedy


def test_every_reason_code_is_expected_by_some_test_and_documented():
    package, checkout = Path(offab.__file__).parent, Path(__file__).parents[2]
    source = "".join(
        path.read_text()
        for name in ("gate", "estimation")
        for path in (package / name).rglob("*.py")
    )
    tests = "".join(
        path.read_text()
        for name in ("gate", "pipeline")
        for path in (checkout / "tests" / name).glob("*.py")
    )
    codes, documentation = (
        set(re.findall(r'code="(\w+)"', source)),
        (checkout / "docs/gate.md").read_text(),
    )
    assert len(codes) > 25
    assert {code for code in codes if f'"{code}"' not in tests} == set()
    assert {code for code in codes if f"`{code}`" not in documentation} == set()
