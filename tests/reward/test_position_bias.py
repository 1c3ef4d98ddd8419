"""The examination curve: declared, measured or assumed, and then held fixed."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import offab
from benchmarks.validation.trial import run_trial
from offab.reward.logging_ranks import _rank_within_contexts

USER_COUNT, ITEM_COUNT, REQUEST_COUNT = 2_000, 30, 16_000
EXAMINATION = np.arange(1, 6) ** -0.6


def make_policy(scores, **settings):
    users, items = np.indices(scores.shape).reshape(2, -1)
    table = pd.DataFrame({"user_id": users, "item_id": items, "score": scores.ravel()})
    return {"kind": "scores", "table": table, "sampling": "top_k"} | settings


class Shop:
    """Production knows more than the candidate, and its scores have another scale for each user."""

    def __init__(self, epsilon=0):
        rng = self.rng = np.random.default_rng(3)
        shared, private, noise = rng.normal(size=(3, USER_COUNT, ITEM_COUNT))
        self.click = np.minimum(0.04 * np.exp(0.4 * shared + 0.4 * private), 1)
        self.production = (shared + private) * rng.lognormal(0, 2, (USER_COUNT, 1))
        self.candidate = shared + 0.5 * noise
        self.users = rng.integers(USER_COUNT, size=REQUEST_COUNT)
        items, explores = self.serve(self.production), rng.random(REQUEST_COUNT) < epsilon
        items[explores] = rng.random((explores.sum(), ITEM_COUNT)).argsort()[:, :5]
        clicks = rng.random(items.shape) < self.compute_rates(items)
        requests, positions = np.indices(items.shape).reshape(2, -1)
        columns = {"request_id": requests, "user_id": self.users[requests]}
        self.log = pd.DataFrame(columns).assign(
            position=positions + 1, item_id=items.ravel(), click=clicks.ravel() * 1
        )

    def serve(self, scores):
        return np.argsort(-scores)[self.users, :5]

    def compute_rates(self, items):
        return self.click[self.users[:, None], items] * EXAMINATION

    def compute_true_uplift(self):
        candidate, production = map(self.serve, (self.candidate, self.production))
        return self.compute_rates(candidate).mean() - self.compute_rates(production).mean()

    def evaluate(self, production, candidates=None, **settings):
        candidates = {"new": make_policy(self.candidate)} | (candidates or {})
        return offab.evaluate(
            self.log,
            production=production,
            candidates=candidates,
            trained_until="earlier",
            **settings,
        )


def test_a_declared_curve_is_held_fixed_and_corrects_a_lone_candidates_estimate():
    shop, production = Shop(), {"kind": "unknown"}
    declared = shop.evaluate(production, position_bias=[*(3 * EXAMINATION), 0.1])
    assumed = shop.evaluate(production)
    assert declared.result.position_bias.source == "declared"
    assert declared.result.position_bias.attention == pytest.approx(EXAMINATION)
    assert assumed.result.position_bias.source == "assumed"
    assert "log.position_bias" in assumed.result.position_bias.message
    truth, (with_curve,), (without_curve,) = (
        shop.compute_true_uplift(),
        declared.result.decisions,
        assumed.result.decisions,
    )
    assert truth < -0.2 * declared.baseline["click"]
    assert with_curve.uplift == pytest.approx(truth, abs=0.1 * declared.baseline["click"])
    assert with_curve.uplift_low < truth < with_curve.uplift_high
    assert with_curve.verdict == without_curve.verdict == "hold"


def test_a_declared_curve_must_cover_every_position():
    with pytest.raises(offab.InputError, match=r"position_bias has 3 values.*from 1 to 5"):
        Shop().evaluate({"kind": "unknown"}, position_bias=[1, 0.6, 0.5])


def test_the_batch_has_no_say_in_a_measured_curve():
    shop = Shop(epsilon=0.3)
    production = make_policy(shop.production, sampling="epsilon_greedy", epsilon=0.3)
    copies = {
        f"copy-{index}": make_policy(shop.candidate + shop.rng.normal(0, 0.2, shop.click.shape))
        for index in range(3)
    }
    alone, in_batch = shop.evaluate(production), shop.evaluate(production, copies)
    assert alone.result.position_bias.source == "randomized"
    assert in_batch.result.position_bias.attention == pytest.approx(
        alone.result.position_bias.attention
    )
    first, second = (run.decisions.set_index("candidate").loc["new"] for run in (alone, in_batch))
    assert abs(first.uplift - second.uplift) < (second.uplift_high - second.uplift_low) / 4
    assert second.uplift_low < shop.compute_true_uplift() < second.uplift_high


@pytest.mark.parametrize("scenario", ["substitution", "trust-bias"])
def test_intervals_cover_the_truth_when_items_in_a_list_interact(scenario):
    rows = run_trial(f"violation/{scenario}", seed=0)
    assert rows["truth"].between(rows["low"], rows["high"]).all()
    assert not (rows["verdict"].eq("promote") & (rows["truth"] < 0)).any()


@given(st.lists(st.lists(st.sampled_from([-np.inf, 0, 1, 2.5, 7]), min_size=1), min_size=1))
def test_ranks_equal_scipys_except_that_unscored_items_are_capped(pools):
    expected = []
    for pool in map(np.array, pools):
        cap = np.where(np.isfinite(pool), np.inf, max(3 * np.isfinite(pool).sum(), 1))
        expected += np.minimum(stats.rankdata(-pool), cap).tolist()
    offsets = np.cumsum([0, *map(len, pools)])
    ranks = _rank_within_contexts(offsets, np.concatenate(pools, dtype=float), 3.0)
    assert ranks.tolist() == expected
