"""A simulated shop with known click rates under any policy. Arrays have shape (users, items)."""

import numpy as np
import pandas as pd

import offab

K = 5
EXAMINATION = np.arange(1, K + 1) ** -0.6


class Shop:
    def __init__(self, seed, users=1000, items=30, level=-2.3):
        self.rng = rng = np.random.default_rng(seed)
        shared = 0.35 * rng.normal(size=(users, 4)) @ rng.normal(size=(4, items))
        self.relevance = 0.5 * rng.normal(size=items) + shared
        self.click_probability = 1 / (
            1 + np.exp(-level - self.relevance - 0.5 * rng.normal(size=(users, 1)))
        )
        self.shared_error = self.sample_error()

    def sample_error(self):
        item_error = 0.4 * self.rng.normal(size=self.relevance.shape[1])
        return item_error + 0.75 * self.rng.normal(size=self.relevance.shape)

    def make_scores(self, correlation, error=None):
        """Return scores with about this `correlation` with the true relevance."""
        error = self.shared_error if error is None else error
        return correlation * self.relevance + np.sqrt(1 - correlation**2) * error

    def sample_users(self, requests):
        return self.rng.integers(len(self.relevance), size=requests)

    def serve(self, scores, temperature, epsilon=0):
        lists = serve(scores, temperature, self.rng)
        if epsilon:
            explores = self.rng.random((len(scores), 1)) < epsilon
            lists = np.where(explores, serve(0 * scores, 1, self.rng), lists)
        return lists

    def compute_click_probabilities(self, users, lists):
        return self.click_probability[users[:, None], lists] * EXAMINATION

    def sample_clicks(self, users, lists):
        return self.rng.random(lists.shape) < self.compute_click_probabilities(users, lists)

    def simulate_log(self, scores, temperature, requests, epsilon=0):
        users = self.sample_users(requests)
        lists = self.serve(scores[users], temperature, epsilon)
        return make_log(users, lists, self.sample_clicks(users, lists))

    def serve_all_users(self, scores, temperature):
        """Return users and their lists, with common random numbers across policies."""
        users = np.tile(np.arange(len(scores)), 40 if temperature else 1)
        return users, serve(scores[users], temperature, np.random.default_rng(1))

    def compute_true_value(self, scores, temperature):
        return self.compute_click_probabilities(*self.serve_all_users(scores, temperature)).mean()


def serve(scores, temperature, rng):
    """Return one list for each row of `scores`. Temperature 0 gives the top k."""
    return np.argsort(-scores - temperature * rng.gumbel(size=scores.shape), 1)[:, :K]


def make_log(users, lists, clicks):
    requests, position = np.indices(lists.shape).reshape(2, -1)
    seconds = pd.to_timedelta(requests * 7 * 86_400 // len(users), "s")
    return pd.DataFrame(
        {
            "timestamp": pd.Timestamp("2026-03-01") + seconds,
            "request_id": requests,
            "user_id": users[requests],
            "position": position + 1,
            "item_id": lists.ravel(),
            "click": clicks.ravel().astype(int),
        }
    )


def make_policy(scores, temperature, **settings):
    user, item = np.indices(scores.shape).reshape(2, -1)
    table = pd.DataFrame({"user_id": user, "item_id": item, "score": scores.ravel()})
    sampling = {"sampling": "softmax", "temperature": temperature}
    return {"kind": "scores", "table": table} | (sampling if temperature else TOP_K) | settings


TOP_K = {"sampling": "top_k"}


def evaluate_batch(log, production, candidates, **settings):
    """Return the result, and its decisions by candidate name."""
    settings = {"trained_until": "earlier"} | settings
    result = offab.evaluate(log, production=production, candidates=candidates, **settings).result
    return result, {decision.candidate: decision for decision in result.decisions}


def contains_truth(estimate, truth):
    return estimate.uplift_low <= truth <= estimate.uplift_high


def get_reason_codes(reasons):
    return [reason.code for reason in reasons]
