"""Screening tests that are analyzed every day, in memory, by the daily run's own analysis.

    python -m benchmarks.screening.daily_looks null --tests 100 [--fatigue 0.1] [--ramp]
    python -m benchmarks.screening.daily_looks gains --tests 5 --users 400000 --requests 60000

In a `null` test every contender is as good as production, so any promotion is false.
"""

import argparse
import copy
import datetime as dt
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from scipy import sparse, special

from benchmarks.screening.shop import DAYS_BEFORE_TEST, FIRST_DAY, Shop, compute_ab_errors
from benchmarks.worlds.make_retrieval import Settings, World
from offab.config.evaluation import GateSettings
from offab.config.metrics import Metric
from offab.experiments.screening.blocks import ResponseColumn, RowPolicy, ScreeningBlock
from offab.experiments.screening.progress import ScreeningAnalysis, make_initial_progress
from offab.metrics.responses import Response
from offab.results.screening import ScreeningArm, ScreeningProgress, ScreeningTest
from offab.stats.intervals import Z_95

TRAFFIC, MAX_DAYS = 0.05, 35
_USERS_PER_BLOCK = 20_000


def make_null_world(world: World, seed: int) -> World:
    """Return `world` with each user's click probabilities shuffled, so that no policy is better."""
    shuffled = copy.copy(world)
    shuffled.click_probability = np.random.default_rng(seed).permuted(
        world.click_probability, axis=1
    )
    return shuffled


class SimulatedTest:
    """A test of all the shop's contenders, after a week in which production served everyone."""

    def __init__(self, shop: Shop, planned_days: int) -> None:
        self.shop, user_count = shop, len(shop.profiles)
        self.earlier_totals = np.zeros((2, user_count))
        # Items that tired before the test would give every contender a true gain from novelty.
        fatigue, shop.fatigue = shop.fatigue, 0
        for _ in range(DAYS_BEFORE_TEST):
            users, items, clicks = shop.serve_day(np.zeros(user_count, int))
            self.earlier_totals[0] += np.bincount(users, clicks.sum(axis=1), user_count)
            self.earlier_totals[1] += np.bincount(users, minlength=user_count) * items.shape[1]
        shop.fatigue = fatigue
        self.hashes = shop.rng.random(user_count)
        self._days: list[tuple[np.ndarray, ...]] = []
        arms = [
            ScreeningArm.model_construct(arm=name, candidate=name, version="1")
            for name in list(shop.lists)[1:]
        ]
        self.test = ScreeningTest.model_construct(
            number=1, days=planned_days, max_days=MAX_DAYS, arms=arms
        )

    def assign_policies(self, traffic: float = TRAFFIC, served_share: float = 1) -> np.ndarray:
        """Return each user's policy index. Each arm serves `served_share` of its users."""
        slots = self.hashes / traffic * len(self.test.arms)
        return np.where((self.hashes < traffic) & (slots % 1 < served_share), slots + 1, 0).astype(
            int
        )

    def serve_day(self, policies: np.ndarray) -> None:
        users, items, clicks = self.shop.serve_day(policies)
        self._days.append(
            (users, np.full(len(users), len(self._days)), policies[users], items, clicks)
        )

    def iter_blocks(self) -> Iterator[ScreeningBlock]:
        requests = list(map(np.concatenate, zip(*self._days, strict=True)))
        order = np.argsort(requests[0], kind="stable")
        starts = np.arange(0, len(self.hashes), _USERS_PER_BLOCK)
        parts = np.split(order, requests[0][order].searchsorted(starts[1:]))
        for start, part in zip(starts, parts, strict=True):
            users, days, arms, items, clicks = (values[part] for values in requests)
            position_count, is_filled = items.shape[1], np.ones(items.size, bool)
            served, item_count = [], self.shop.world.settings.item_count
            keys, pairs = np.unique(
                self.shop.profiles[users][:, None] * item_count + items, return_inverse=True
            )
            lengths = np.full(items.size, position_count)
            for lists in self.shop.lists.values():
                matches = (keys % item_count)[:, None] == lists[keys // item_count]
                marginals = sparse.csr_array(matches, dtype=np.float32)[pairs.ravel()]
                served.append(RowPolicy(marginals, lengths, ~is_filled))
            yield ScreeningBlock(
                user=(users - start).repeat(position_count),
                day=days.repeat(position_count),
                position=np.tile(np.arange(position_count), len(users)),
                arm=arms.repeat(position_count),
                sample_weight=None,
                request_shares=is_filled / position_count,
                responses={"click": ResponseColumn(clicks.ravel() * 1.0, is_filled * 1.0)},
                counts={"click": is_filled * 1.0},
                earlier_totals={"click": self.earlier_totals[:, start : start + _USERS_PER_BLOCK]},
                served=served,
                baseline=served[0],
                references={},
            )

    def analyze_days(
        self, edit_block: Callable[[ScreeningBlock], ScreeningBlock] = lambda block: block
    ) -> ScreeningProgress:
        """Analyze the days that were served, and store the progress as the queue would."""
        days = [FIRST_DAY + dt.timedelta(index) for index in range(len(self._days))]
        analysis = ScreeningAnalysis(
            self.test,
            days,
            len(self.shop.world.attention),
            {"click": Metric(role="goal")},
            {"click": [Response("click", "item")]},
            GateSettings().false_discovery_rate,
        )
        progress = make_initial_progress(self.test, days[-1], {})
        progress = analysis.update_progress(progress, list(map(edit_block, self.iter_blocks())))
        self.test = self.test.model_copy(update={"progress": progress})
        return progress

    def compute_ab_errors(self) -> dict[str, float]:
        users, _, arms, _, clicks = map(np.concatenate, zip(*self._days, strict=True))
        columns = {
            "user_id": users,
            "arm": np.array(["", *list(self.shop.lists)[1:]], object)[arms],
        }
        log = pd.DataFrame(columns | {"click": clicks.mean(axis=1)})
        return compute_ab_errors(log, list(self.shop.lists)[1:])


def run_test(world: World, arguments: argparse.Namespace, seed: int) -> pd.DataFrame:
    """Return a row for each contender, with relative uplifts."""
    is_null = arguments.kind == "null"
    names = list(world.pools)
    if arguments.contenders < len(names) - 1:
        names[1:] = np.random.default_rng(seed).permutation(names[1:])[: arguments.contenders]
    shop = Shop.create(
        make_null_world(world, seed) if is_null else world,
        arguments.users,
        arguments.requests,
        seed,
        lists={name: world.get_top_items(name) for name in names},
        fatigue=arguments.fatigue,
    )
    test, attention = SimulatedTest(shop, arguments.days), shop.world.attention
    for day in range(arguments.days):
        is_early = arguments.ramp and day < arguments.days // 2
        shop.world = copy.copy(shop.world)
        shop.world.attention = attention * (0.6 if is_early else 1)
        test.serve_day(test.assign_policies(served_share=0.3 if is_early else 1))
        if is_null or day == arguments.days - 1:
            progress = test.analyze_days()
    truth, ab_errors = shop.compute_uplifts(), test.compute_ab_errors()
    return pd.DataFrame(
        {
            "seed": seed,
            "status": arm.status,
            "has_alert": bool(progress.alerts),
            "truth": truth[arm.candidate],
            "uplift": (effect := arm.effects[0]).uplift / effect.baseline,
            "half_width": special.stdtrit(effect.degrees_of_freedom, 0.975)
            * effect.standard_error
            / effect.baseline,
            "has_few_responses": effect.has_few_responses,
            "ab_half_width": Z_95 * ab_errors[arm.arm] / effect.baseline,
        }
        for arm in progress.arms
        if arm.effects
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["null", "gains"])
    parser.add_argument("--tests", type=int, default=100)
    parser.add_argument("--worlds", type=int, default=1, help="among which the tests are divided")
    parser.add_argument("--contenders", type=int, default=19)
    parser.add_argument("--users", type=int, default=20_000)
    parser.add_argument("--requests", type=int, default=3_000, help="on a day")
    parser.add_argument("--days", type=int, default=7)
    parser.add_argument("--click-factor", type=float, default=1, help="for fewer rows per click")
    parser.add_argument("--fatigue", type=float, default=0)
    parser.add_argument("--ramp", action="store_true", help="shares and clicks rise halfway")
    arguments, tests = parser.parse_args(), []
    for index, seeds in enumerate(np.array_split(range(arguments.tests), arguments.worlds)):
        world = World(Settings(layout="tables", user_count=1_000, item_count=800, seed=index))
        world.click_probability = np.minimum(arguments.click_factor * world.click_probability, 1)
        tests += [run_test(world, arguments, int(seed)) for seed in seeds]
    rows = pd.concat(tests, ignore_index=True)
    is_proven, errors = rows.status == "proven", rows.uplift - rows.truth
    half_width, ab_half_width = rows.half_width.mean(), rows.ab_half_width.mean()
    print(
        f"Half-width {half_width:.1%}, against {ab_half_width:.1%} for A/B arms: "
        f"{(ab_half_width / half_width) ** 2:.1f} times less traffic.\n"
        f"Bias {errors.mean():+.2%}; coverage {(errors.abs() <= rows.half_width).mean():.1%} of "
        f"{len(rows)}; tests with an alert: {rows[rows.has_alert].seed.nunique()}.\n"
        f"Tests with a promotion: {rows[is_proven].seed.nunique()} of {len(tests)}. "
        f"Contenders dropped: {(rows.status == 'worse').sum()}; with too few responses for a "
        f"decision: {rows.has_few_responses.sum()}."
    )
    if arguments.kind == "gains":
        is_good = rows.truth > 0.05
        print(
            f"Promoted {(is_proven & is_good).sum()} of the {is_good.sum()} over 5% better, and "
            f"{(is_proven & (rows.truth <= 0)).sum()} that aren't better."
        )


if __name__ == "__main__":
    main()
