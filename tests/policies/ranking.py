"""A simulated two-stage system: each request retrieves a pool, which a formula ranks."""

import numpy as np
import pandas as pd
import pyarrow as pa

import offab

USERS, ITEMS, REQUESTS, POOL, POSITIONS = 150, 40, 900, 8, 3
_rng = np.random.default_rng(0)
USER_FEATURES = pd.DataFrame({"user_id": range(USERS), "thrift": _rng.normal(size=USERS)})
ITEM_FEATURES = pd.DataFrame(
    {
        "item_id": range(ITEMS),
        "price": _rng.lognormal(size=ITEMS),
        "brand": _rng.choice(["1", "2", "acme"], ITEMS),
    }
)
REQUEST_TABLE = pd.DataFrame(
    {
        "request_id": range(REQUESTS),
        "user_id": _rng.integers(USERS, size=REQUESTS),
        "timestamp": pd.date_range("2026-03-01", "2026-03-04 23:00", REQUESTS, tz="UTC").round("s"),
        "hurry": _rng.random(REQUESTS),
    }
)
KEYS = ["user_id", "request_id"]
POOLS = (
    REQUEST_TABLE[KEYS]
    .loc[np.repeat(range(REQUESTS), POOL)]
    .assign(
        item_id=_rng.random((REQUESTS, ITEMS)).argsort(axis=1)[:, :POOL].ravel(),
        p_click=_rng.beta(2, 6, REQUESTS * POOL),
        p_buy=_rng.beta(2, 6, REQUESTS * POOL),
    )
    .reset_index(drop=True)
)
JOINED = (
    POOLS.merge(USER_FEATURES, how="left")
    .merge(ITEM_FEATURES, how="left")
    .merge(REQUEST_TABLE, how="left")
)
JOINED["clicked"] = _rng.random(len(JOINED)) < JOINED.p_click * np.where(
    JOINED.brand == "1", 1.5, 1
)
_keys = (np.log(POOLS.p_buy) + _rng.gumbel(size=len(POOLS))).to_numpy().reshape(-1, POOL)
SHOWN = JOINED.loc[
    (np.argsort(-_keys)[:, :POSITIONS] + POOL * np.arange(REQUESTS)[:, None]).ravel()
]
SHOWN = SHOWN.assign(position=np.tile(range(1, POSITIONS + 1), REQUESTS), click=SHOWN.clicked * 1)
IMPRESSIONS = SHOWN[["timestamp", *KEYS, "position", "item_id", "click"]].reset_index(drop=True)
PRODUCTION = {"kind": "scores", "score": "p_buy", "sampling": "proportional"}
FEATURE_TABLES = {"user_features": USER_FEATURES, "item_features": ITEM_FEATURES}


def group_by_request(table, columns):
    """Return a list for each request: of one column's values, or of records."""
    values = table[columns]
    values = values.tolist() if isinstance(columns, str) else values.to_dict("records")
    return pa.ListArray.from_arrays(np.arange(REQUESTS + 1) * (len(table) // REQUESTS), values)


def make_log(**columns):
    """Return a log with one row for each request."""
    table = pa.Table.from_pandas(REQUEST_TABLE)
    shown = {"shown": group_by_request(SHOWN, "item_id"), "click": group_by_request(SHOWN, "click")}
    for name, column in (shown | columns).items():
        table = table.append_column(name, column)
    return table


LOG = make_log(scored=group_by_request(POOLS, ["item_id", "p_click", "p_buy"]))


def make_formula_policy(score, **overrides):
    return {"kind": "scores", "score": score, "sampling": "top_k"} | overrides


def make_table_policy(scores, **overrides):
    table = POOLS[[*KEYS, "item_id"]].assign(score=np.asarray(scores, float))
    return {"kind": "scores", "table": table, "key": KEYS, "sampling": "top_k"} | overrides


def evaluate(candidates, log=LOG, **settings):
    defaults = {"items": "shown", "pool": "scored", "production": PRODUCTION}
    return offab.evaluate(
        log, candidates=candidates, trained_until="earlier", **defaults | settings
    )


def get_estimates(evaluation):
    """Return the click estimates, with candidates as rows and estimators as columns."""
    rows = evaluation.estimates.query("metric == 'click'")
    return rows.pivot(index="candidate", columns="estimator", values="value")


def get_reasons(evaluation):
    return evaluation.decisions.set_index("candidate")["reason"]


def assert_equal_estimates(evaluation, pairs):
    estimates = get_estimates(evaluation)
    for name, reference_name in pairs.items():
        assert name in estimates.index, get_reasons(evaluation)[name]
        assert estimates.loc[name].notna().sum() >= 4
        np.testing.assert_allclose(
            estimates.loc[name], estimates.loc[reference_name], rtol=1e-6, err_msg=name
        )
