"""The small shop with returning users, whose clicks depend on their earlier impressions."""

import numpy as np

from tests.pipeline.small_shop import Shop, make_log

VISIT_COUNT = 10
CURVES = {
    "constant": lambda count: np.ones(count.shape),
    "geometric": lambda count: 0.9**count,
    "step": lambda count: np.where(count > 0, 0.65, 1),
    "rising": lambda count: 1 + 0.3 * np.log1p(count),
    "peaked": lambda count: (1 + 0.4 * np.minimum(count, 1)) * 0.85 ** (count - 2).clip(0),
}


class RepeatShop(Shop):
    """Every user visits VISIT_COUNT times. `curve` maps earlier impressions to a click factor."""

    def __init__(self, seed, curve, users=3000, items=30):
        super().__init__(seed, users, items)
        self.curve = curve

    def serve_visits(self, scores, temperature=0, epsilon=0, *, click_boost=0, visit_decay=1):
        """Return the log and its expected click rate.

        Args:
            click_boost: Is added to an item's score for a user after each click on it.
            visit_decay: Multiplies all click probabilities at each visit.
        """
        users, scores = np.arange(len(scores)), scores.copy()
        counts, visits = np.zeros(scores.shape, int), []
        for visit in range(VISIT_COUNT):
            lists = self.serve(scores, temperature, epsilon)
            shown = users[:, None], lists
            probabilities = self.compute_click_probabilities(users, lists) * visit_decay**visit
            probabilities = np.minimum(probabilities * self.curve(counts[shown]), 1)
            clicks = self.rng.random(lists.shape) < probabilities
            counts[shown] += 1
            scores[shown] += click_boost * clicks
            visits.append((users, lists, clicks, probabilities))
        *columns, probabilities = map(np.concatenate, zip(*visits, strict=True))
        return make_log(*columns), probabilities.mean()

    def compute_true_value(self, scores, temperature):
        return self.serve_visits(scores, temperature)[1]
