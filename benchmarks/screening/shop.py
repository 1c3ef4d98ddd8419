"""A shop whose users get production's list, or a contender's, with known click probabilities.

Its users are copies of the users of `make_retrieval`, each with an activity of its own. A large
population therefore costs no more training.
"""

import datetime as dt
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from benchmarks.worlds.make_retrieval import World
from offab.results.screening import ScreeningTest

FIRST_DAY = dt.date(2026, 3, 1)
DAYS_BEFORE_TEST = 7
PRODUCTION = "production"


@dataclass
class Shop:
    """Call `serve_day` once for each day, in order.

    Attributes:
        profiles: By user: the user of `world` whose tastes they have.
        lists: By policy, production first: the items, with shape (profiles, positions).
        fatigue: The share by which each earlier impression of an item lowers its click probability.
    """

    world: World
    profiles: np.ndarray
    visit_rates: np.ndarray  # by user: the expected requests on a day
    lists: dict[str, np.ndarray]
    rng: np.random.Generator
    fatigue: float = 0

    def __post_init__(self) -> None:
        self._day_count = 0
        self._request_counts = np.zeros((len(self.profiles), len(self.lists)), np.int16)
        self._items = np.stack(list(self.lists.values()), axis=1)  # (profiles, policies, positions)

    @classmethod
    def create(
        cls,
        world: World,
        user_count: int,
        daily_requests: int,
        seed: int,
        *,
        lists: Mapping[str, np.ndarray] | None = None,
        fatigue: float = 0,
    ) -> Shop:
        """`lists` defaults to those of the world's policies."""
        rng = np.random.default_rng(seed)
        profiles = rng.integers(world.settings.user_count, size=user_count)
        activity = rng.lognormal(sigma=0.7, size=user_count)
        lists = lists or {name: world.get_top_items(name) for name in world.pools}
        rates = daily_requests * activity / activity.sum()
        return cls(world, profiles, rates, dict(lists), rng, fatigue)

    def compute_uplifts(self) -> dict[str, float]:
        """Return each contender's true relative uplift, without fatigue."""
        weights = np.bincount(self.profiles, self.visit_rates, self.world.settings.user_count)
        rates = {
            name: weights
            @ np.take_along_axis(self.world.click_probability, items, 1)
            @ self.world.attention
            for name, items in self.lists.items()
        }
        return {name: rates[name] / rates[PRODUCTION] - 1 for name in list(rates)[1:]}

    def serve_day(self, policies: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Serve each user with the policy of that index.

        Returns each request's user, and its items and clicks with shape (requests, positions).
        """
        visit_counts = self.rng.poisson(self.visit_rates)
        users = np.repeat(np.arange(len(policies)), visit_counts)
        profiles = self.profiles[users]
        items = self._items[profiles, policies[users]]
        probabilities = (
            self.world.click_probability[profiles[:, None], items] * self.world.attention
        )
        if self.fatigue:
            repeats = np.arange(len(users)) - (visit_counts.cumsum() - visit_counts)[users]
            repeats = np.repeat(repeats[:, None], items.shape[1], axis=1)
            rows, earlier = np.nonzero(self._request_counts[users])
            is_repeat = items[rows, :, None] == self._items[profiles[rows], earlier][:, None, :]
            counts = self._request_counts[users[rows], earlier]
            np.add.at(repeats, rows, is_repeat.any(axis=2) * counts[:, None])
            probabilities = probabilities * (1 - self.fatigue) ** repeats
            self._request_counts[np.arange(len(policies)), policies] += visit_counts.astype(
                np.int16
            )
        self._day_count += 1
        return users, items, self.rng.random(items.shape) < probabilities

    def assign_users(self, test: ScreeningTest) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's policy index and arm, by the test's own hash."""
        arms = np.array([test.assign_arm(user) for user in range(len(self.profiles))], object)
        indices = {arm.arm: list(self.lists).index(arm.candidate) for arm in test.arms}
        return np.array([indices.get(arm, 0) for arm in arms]), arms

    def write_day(
        self, directory: Path, policies: np.ndarray | None = None, arms: np.ndarray | None = None
    ) -> dt.date:
        """Serve the next day and write its log. Without `policies`, production serves everyone."""
        day = FIRST_DAY + dt.timedelta(self._day_count)
        if policies is None:
            policies = np.zeros(len(self.profiles), int)
        users, items, clicks = self.serve_day(policies)
        requests, positions = np.indices(items.shape).reshape(2, -1)
        seconds = pd.to_timedelta(self.rng.integers(86_400, size=len(users))[requests], "s")
        columns = {
            "timestamp": pd.Timestamp(day, tz="UTC") + seconds,
            "request_id": self._day_count * 10**8 + requests,
            "user_id": users[requests],
            "position": positions + 1,
            "item_id": items.ravel(),
            "click": clicks.ravel().astype(np.int8),
        }
        if arms is not None:
            columns["arm"] = pd.array(arms[users], "string")[requests]
        pd.DataFrame(columns).to_parquet(directory / f"logs/{day}.parquet", index=False)
        return day

    def write_project(
        self, directory: Path, names: Sequence[str] | None = None, **settings: object
    ) -> dt.date:
        """Write the policies `names`, and the log before a test. Returns its last day."""
        for name in ("logs", "models", "batches"):
            (directory / name).mkdir(parents=True)
        policies = {}
        for name in [PRODUCTION, *(names or list(self.lists)[1:])]:
            pool = self.world.pools[name][self.profiles]
            columns = {
                "user_id": np.arange(len(pool)).repeat(pool.shape[1]),
                "item_id": pool.ravel(),
                "score": self.world.get_final_scores(name)[self.profiles].ravel(),
            }
            pd.DataFrame(columns).to_parquet(directory / f"models/{name}.parquet", index=False)
            policies[name] = {
                "kind": "scores",
                "path": f"models/{name}.parquet",
                "sampling": "top_k",
            }
        project = {
            "log": {"path": "logs/*.parquet", "window_days": DAYS_BEFORE_TEST},
            "metrics": {"click": {"role": "goal"}},
            "production": policies.pop(PRODUCTION),
            "online": {"column": "arm"},
        }
        (directory / "offab.yaml").write_text(yaml.safe_dump(project | settings))
        batch = {"candidates": policies, "trained_until": "earlier"}
        (directory / "batches/sweep.yaml").write_text(yaml.safe_dump(batch))
        return max(self.write_day(directory) for _ in range(DAYS_BEFORE_TEST))


def compute_ab_errors(log: pd.DataFrame, arms: Sequence[str]) -> dict[str, float]:
    """Return the standard error of each arm's click rate less that of the rows with no arm."""
    users = log.fillna({"arm": ""}).groupby(["arm", "user_id"])["click"].agg(["sum", "size"])

    def compute_variance(arm: str) -> float:
        clicks, rows = users.loc[arm].to_numpy().T
        residuals = clicks - rows * clicks.sum() / rows.sum()
        return float(residuals.var(ddof=1) * len(rows) / rows.sum() ** 2)

    return {arm: (compute_variance(arm) + compute_variance("")) ** 0.5 for arm in arms}
