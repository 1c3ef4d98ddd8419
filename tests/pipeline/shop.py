"""A small two-tower shop, whose policies can be declared with every kind."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import offab

USERS, ITEMS, POSITIONS, REQUESTS = 120, 8, 3, 3_000
_rng = np.random.default_rng(0)
ITEM_VECTORS = _rng.normal(size=(ITEMS, 3)).astype(np.float32)
USER_VECTORS = _rng.normal(size=(USERS, 3))
CLICK_PROBABILITY = 1 / (1 + np.exp(1.5 - 0.7 * USER_VECTORS @ ITEM_VECTORS.T))


@dataclass(frozen=True)
class Model:
    users: np.ndarray

    @property
    def scores(self):
        return self.users @ ITEM_VECTORS.T

    def __call__(self, contexts, positions, rng):
        scores = self.scores[np.asarray(contexts["user_id"])]
        return np.argsort(-(scores + rng.gumbel(size=scores.shape)))[:, :positions]

    def to_table(self):
        user, item = np.indices((USERS, ITEMS)).reshape(2, -1)
        return pd.DataFrame({"user_id": user, "item_id": item, "score": self.scores.ravel()})

    def as_scores(self, table=None, **settings):
        table = self.to_table() if table is None else table
        return {"kind": "scores", "table": table, "sampling": "softmax"} | settings

    def as_embeddings(self, **settings):
        users = pd.DataFrame({"user_id": range(USERS), "vector": list(self.users)})
        items = pd.DataFrame(ITEM_VECTORS, columns=list("xyz")).assign(item_id=range(ITEMS))
        return {
            "kind": "embeddings",
            "users": users,
            "items": items,
            "sampling": "softmax",
        } | settings

    def as_lists(self, draws=1_000):
        table = self.serve(np.repeat(np.arange(USERS), draws), np.random.default_rng(5))
        return {"kind": "lists", "table": table.rename(columns={"request_id": "draw"})}

    def serve(self, users, rng):
        return pd.DataFrame(
            {
                "request_id": np.arange(len(users)).repeat(POSITIONS),
                "user_id": users.repeat(POSITIONS),
                "position": np.tile(np.arange(1, POSITIONS + 1), len(users)),
                "item_id": self({"user_id": users}, POSITIONS, rng).ravel(),
            }
        )

    def simulate_log(self, seed=1):
        rng = np.random.default_rng(seed)
        log = self.serve(rng.integers(USERS, size=REQUESTS), rng)
        probability = CLICK_PROBABILITY[log.user_id, log.item_id] / log.position**0.5
        start = pd.Timestamp("2026-03-01", tz="UTC")
        return log.assign(
            timestamp=start + log.request_id * pd.Timedelta(days=4) / REQUESTS,
            click=(rng.random(len(log)) < probability).astype(int),
        )


PRODUCTION = Model(
    (0.2 * USER_VECTORS + 0.4 * _rng.normal(size=USER_VECTORS.shape)).astype(np.float32)
)
BETTER = Model((0.5 * USER_VECTORS).astype(np.float32))
WORSE = Model(-BETTER.users)
LOG = PRODUCTION.simulate_log()


def evaluate(log=LOG, production=None, settings=None, **candidates):
    production = production or PRODUCTION.as_scores()
    settings = {"trained_until": "earlier"} | (settings or {})
    return offab.evaluate(log, production=production, candidates=candidates, **settings)


def get_uplifts(evaluation, estimator="snips"):
    rows = evaluation.estimates.query("estimator == @estimator and metric == 'click'")
    return rows.set_index("candidate")["uplift"]


def get_decisions(evaluation):
    return evaluation.decisions.set_index("candidate")
