"""The simulated shop's parameters, and the named scenarios."""

import math
from dataclasses import dataclass, replace
from datetime import date
from typing import Literal

from offab.errors import InputError
from offab.limits import MAX_CANDIDATES

Truth = dict[str, dict[str, float]]  # policy -> metric -> mean response per shown item


@dataclass(frozen=True)
class World:
    """The parameters of a simulation. The log has `requests` x `positions` rows."""

    users: int = 4_000
    requests: int = 40_000
    pool: int = 24  # the items that production scores for each user
    positions: int = 5
    candidates: int = 50
    days: int = 7
    window_days: int | None = None  # None: all of `days`. The truth is that of the last window.
    last_day: date | None = None  # None: yesterday, in UTC
    seed: int = 0

    # Users and their responses
    inequality: float = 0.8  # standard deviation of the logarithm of a user's activity
    top_user_share: float = 0.0  # of all requests, made by one user
    click_odds: float = 0.08  # of an average item at the first position
    drift: float = (
        0.0  # the change in items' relevance and in demand from the first day to the last
    )
    cascade: float = 0.0  # the probability that a user leaves the list after a click
    nonlinearity: float = 0.0  # the weight of a term in the response that the scores cannot express
    goal: Literal["click", "revenue"] = "click"
    guardrail_margin: float | None = None  # makes orders a guardrail

    # Policies. A model's skill is the correlation of its scores with the items' relevance.
    production_skill: float = 0.55
    skills: tuple[float, float] = (0.25, 0.85)  # the worst candidate's and the best's
    temperature: float = 1.0  # of every policy; lower is sharper
    served_temperature: float | None = None  # production's actual one, if it is misdeclared
    deterministic: bool = False  # production serves its top k
    deterministic_candidates: bool = False
    exploration: float = 0.0  # the share of a deterministic production's lists that are random
    trained: bool = False  # models are trained on earlier clicks, and `skills` is unused
    # If set, each model retrieves this many items of a user's `pool`, and one ranker orders them.
    retrieved: int | None = None

    # The number of candidates in each special category, which is the prefix of their names.
    ties: int = 0  # rank differently from production, and are exactly as good
    clickbait: int = 0  # win clicks and lose orders
    explorers: int = 0  # also show new items, from outside production's pool
    new_item_appeal: float = 0.0  # changes the truth about new items, and none of the inputs

    def __post_init__(self) -> None:
        sizes = (self.users, self.requests, self.positions, self.candidates, self.days)
        all_skills = (*self.skills, self.production_skill)
        constraints = [  # (whether it holds, its description, the fields that it constrains)
            (min(sizes) >= 1, "sizes of 1 or more", "users requests positions candidates days"),
            (self.pool >= self.positions, "pool >= positions", "pool positions"),
            (self.requests >= self.days, "requests >= days", "requests days"),
            (1 <= self.window <= self.days, "1 <= window_days <= days", "window_days days"),
            (self.candidates <= MAX_CANDIDATES, f"candidates <= {MAX_CANDIDATES:,}", "candidates"),
            (
                self.retrieved is None or self.positions <= self.retrieved <= self.pool,
                "positions <= retrieved <= pool",
                "positions retrieved pool",
            ),
            (not (self.retrieved and self.ties), "no ties with retrieval", "retrieved ties"),
            (self.seed >= 0, "seed >= 0", "seed"),
            (0 <= self.top_user_share <= 1, "0 <= top_user_share <= 1", "top_user_share"),
            (
                self.deterministic or not self.exploration,
                "deterministic=True for exploration",
                "deterministic exploration",
            ),
            (max(map(abs, all_skills)) <= 1, "skills from -1 to 1", "skills production_skill"),
            (
                self.ordinary_count >= 0,
                "ties + clickbait + explorers <= candidates",
                "ties clickbait explorers candidates",
            ),
        ]
        for is_satisfied, description, names in constraints:
            if not is_satisfied:
                values = ", ".join(f"{name}={getattr(self, name)}" for name in names.split())
                raise InputError(f"A simulated world needs {description}, but has {values}.")

    def with_candidates(self, count: int) -> World:
        """Return a world with `count` candidates, and the same proportion of each category."""
        special = {"clickbait": 0, "explorers": 0, "ties": 0}
        for category in special:
            share = math.ceil(getattr(self, category) * count / self.candidates)
            special[category] = max(0, min(share, count - sum(special.values())))
        clickbait, explorers, ties = special.values()
        return replace(self, candidates=count, clickbait=clickbait, explorers=explorers, ties=ties)

    @property
    def window(self) -> int:
        return self.days if self.window_days is None else self.window_days

    @property
    def ordinary_count(self) -> int:
        return self.candidates - self.ties - self.clickbait - self.explorers

    @property
    def new_item_count(self) -> int:
        """The number of new items for each user, in addition to the pool."""
        return max(1, self.pool // 4) if self.explorers else 0


SCENARIOS = {
    "plain": World(),
    "top-k": World(
        users=20_000,
        deterministic=True,
        deterministic_candidates=True,
        exploration=0.1,
        trained=True,
    ),
    "mixed": World(clickbait=4, explorers=3, ties=3, guardrail_margin=0.05),
    "null": World(skills=(0.25, 0.5), ties=25),
    "drift": World(drift=1.0, days=14),
    "cascade": World(cascade=0.7, click_odds=0.15),
    "nonlinear": World(nonlinearity=1.0),
    "rare-clicks": World(click_odds=0.003),
    "revenue": World(goal="revenue"),
    "few-users": World(users=60),
    "heavy-users": World(inequality=2.5),
    "one-heavy-user": World(top_user_share=0.4),
    "sharp": World(temperature=0.35),
    "deterministic": World(deterministic=True, deterministic_candidates=True),
    "misdeclared": World(served_temperature=0.6),
    "new-items": World(explorers=10, new_item_appeal=0.5),
    "new-items-bad": World(explorers=10, new_item_appeal=-3.0),
    "clickbait": World(clickbait=10, guardrail_margin=0.05),
    "retrieval": World(
        pool=60, retrieved=12, candidates=12, deterministic=True, deterministic_candidates=True
    ),
}
