"""The power of planned online tests, and how often A/A tests show a winner. All simulated.

python -m benchmarks.online_tests [TRIALS]
"""

import datetime as dt
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from offab.config.metrics import Metric
from offab.config.online import OnlineSettings
from offab.experiments.analysis import InterimAnalysis
from offab.experiments.arms import OnlineTestSpec
from offab.experiments.days import HOURS_PER_DAY, find_partial_days
from offab.experiments.planning import plan_tests
from offab.experiments.traffic import TrafficModel
from offab.experiments.user_days import ARM, CONTROL, OTHER, MetricValues, UserDays
from offab.results.online import OnlineProgress, OnlineTest

FIRST_DAY = dt.date(2026, 3, 1)
ITEMS = 5  # in a list
CUPED_DAYS = OnlineSettings().cuped_days
_WEEKDAYS = np.array([0.9, 0.9, 0.9, 0.9, 1, 1.2, 1.2])


class DailyCounts(NamedTuple):
    """Arrays of shape (user_count, day_count)."""

    responses: np.ndarray
    items: np.ndarray

    def select(self, index: object) -> DailyCounts:
        return DailyCounts(self.responses[index], self.items[index])


@dataclass(frozen=True)
class Shop:
    """Each user has a fixed visit rate and a fixed response rate, both lognormal."""

    users: int = 40_000  # those who may visit
    visits: float = 0.3  # of an average user in a day
    visits_log_std: float = 1.0
    rate: float = 0.05  # responses to an item shown
    rate_log_std: float = 0.5
    gain: float = 0.1  # the candidate's, relative
    log_days: int = 7
    amounts: bool = False  # each response is a sum of money
    per_user: bool = False  # the goal is each user's total
    # Crawlers make 200 requests a day. Half of them never respond, and the others do at 50%.
    crawler_share: float = 0

    def draw(
        self, rng: np.random.Generator, users: int, days: int, factors: float | np.ndarray = 1
    ) -> DailyCounts:
        """`factors` multiply the response rates, and broadcast to (users, days)."""

        def draw_lognormal(log_std: float, size: object = (users, 1)) -> np.ndarray:
            return rng.lognormal(-(log_std**2) / 2, log_std, size)

        demand = self.visits * draw_lognormal(self.visits_log_std) * np.resize(_WEEKDAYS, days)
        rates = np.minimum(self.rate * factors * draw_lognormal(self.rate_log_std), 1)
        if self.crawler_share:
            is_crawler = rng.random(users) < self.crawler_share
            demand[is_crawler] = 200
            rates[is_crawler] = rng.choice([0, 0.5], (is_crawler.sum(), 1))
        items = ITEMS * rng.poisson(demand)
        responses = rng.binomial(items, rates) * 1.0
        if self.amounts:
            responses[responses > 0] *= draw_lognormal(1, np.count_nonzero(responses))
        return DailyCounts(responses, items * 1.0)

    def draw_test(
        self, rng: np.random.Generator, groups: np.ndarray, daily_factors: float | np.ndarray = 1
    ) -> SimulatedTest:
        """Draw a test and the days before it. `groups` has shape (users, days of the test)."""
        users, days = groups.shape
        factors = np.ones((users, CUPED_DAYS + days))
        factors[:, CUPED_DAYS:] = (1 + self.gain * (groups == ARM)) * daily_factors
        log = self.draw(rng, users, CUPED_DAYS + days, factors)
        # A plan from a short log counts on no more history than that log has.
        history = np.s_[:, max(CUPED_DAYS - self.log_days, 0) : CUPED_DAYS]
        return SimulatedTest(
            log.select(np.s_[:, CUPED_DAYS:]), log.select(history), groups, self.per_user
        )

    def plan(self, rng: np.random.Generator, settings: OnlineSettings) -> OnlineTest:
        log = self.draw(rng, self.users, self.log_days)
        responses, items = log.select(log.items.any(axis=1))
        traffic = TrafficModel(responses, items, items > 0, is_per_user=self.per_user).cap_users()
        denominator = len(items) if self.per_user else traffic.denominator_total
        uplift = self.gain * traffic.numerator_total / denominator
        return plan_tests(traffic, {"candidate": uplift}, settings)["candidate"]


@dataclass(frozen=True)
class SimulatedTest:
    log: DailyCounts
    history: DailyCounts  # the days before the test
    groups: np.ndarray  # each user's group on each day
    per_user: bool

    def select_users(self, users: np.ndarray) -> SimulatedTest:
        log, history = self.log.select(users), self.history.select(users)
        return replace(self, log=log, history=history, groups=self.groups[users])

    def to_user_days(self) -> UserDays:
        test = self.select_users(self.log.items.any(axis=1))
        records = np.nonzero(test.log.items)
        values, covariates = np.array(test.log)[:, *records], np.sum(test.history, axis=2)
        if self.per_user:
            values[1] = 1
        return UserDays(
            len(test.groups),
            *records,
            test.groups[records],
            {"goal": MetricValues(values, (False, self.per_user))},
            {"goal": covariates},
        )

    def iter_progress(
        self, plan: OnlineTest, settings: OnlineSettings, day_counts: range | list[int]
    ) -> Iterator[OnlineProgress]:
        """Yield what the daily run reports after each of `day_counts`."""
        identifiers = {"candidate": "candidate", "version": "1", "arm": "candidate"}
        test = OnlineTestSpec(
            **identifiers, first_day=FIRST_DAY, plan=plan, metrics={"goal": Metric(role="goal")}
        )
        shard = self.to_user_days()
        if not settings.cuped_days:
            shard = replace(shard, covariates={})
        days = [FIRST_DAY + dt.timedelta(index) for index in range(self.groups.shape[1])]
        visits = np.zeros((len(days), HOURS_PER_DAY))
        visits[:, 0] = np.count_nonzero(self.log.items, axis=0)
        for day_count in day_counts:
            today, partial_days = days[day_count - 1], find_partial_days(days, visits[:day_count])
            yield InterimAnalysis(
                test, "control", settings, today, FIRST_DAY, today, [shard], partial_days
            ).compute_progress()


def make_groups(arm_users: int, control_users: int, days: int) -> np.ndarray:
    """Return `groups` for a constant split."""
    return np.repeat([ARM, CONTROL], [arm_users, control_users])[:, None].repeat(days, axis=1)


class Power(NamedTuple):
    plan: OnlineTest
    by_share: float  # given the planned share of the traffic, for the planned days
    by_users: float  # given exactly the planned number of users, for the planned days
    variance_reduction: float  # by CUPED, on average


def simulate_power(shop: Shop, trials: int, seed: int = 0, plans: int = 10) -> Power:
    """Each plan comes from a separate log, so that the result includes its sampling error."""
    rng, wins, reductions = np.random.default_rng(seed), np.zeros(2), []
    for trial in range(trials):
        if trial % (trials // plans) == 0:
            plan = shop.plan(rng, OnlineSettings())
        assert plan.is_feasible and plan.days and plan.traffic_share
        allocated_users = round(plan.traffic_share * shop.users)
        drawn_users = allocated_users * 3 // 2
        test = shop.draw_test(rng, make_groups(drawn_users, drawn_users, plan.days))
        users = np.arange(2 * drawn_users).reshape(2, -1)
        has_visited = test.log.items.any(axis=1)
        selections = (
            users[:, :allocated_users].ravel(),
            np.concatenate([group[has_visited[group]][: plan.users_per_group] for group in users]),
        )
        for index, selection in enumerate(selections):
            (progress,) = test.select_users(selection).iter_progress(
                plan, OnlineSettings(max_days=plan.days), [plan.days]
            )
            wins[index] += bool(progress.result and progress.result.status == "better")
            reductions.append(progress.effects[0].variance_reduction)
    return Power(plan, *(wins / trials), float(np.mean(reductions)))


@dataclass(frozen=True)
class NullTest:
    """An A/A test: both groups get the same policy."""

    shop: Shop
    days: int = 7
    users: tuple[int, int] = (1_000, 1_000)
    # The arm's share of its final users, for each first day. The response rate of all users is
    # 60% higher after those days.
    ramp_up: tuple[float, ...] = ()
    ramp_from: int = OTHER  # the group of the arm's users before the ramp-up reaches them
    # On these days the response rate is 60% higher, and the log lacks the arm's rows, the
    # control's rows, or all rows.
    lost_day_count: int = 0

    def draw(self, rng: np.random.Generator) -> SimulatedTest:
        day_count = self.days + self.lost_day_count
        groups, daily_factors = make_groups(*self.users, day_count), np.ones(day_count)
        for day, share in enumerate(self.ramp_up):
            groups[round(share * self.users[0]) : self.users[0], day] = self.ramp_from
        if self.ramp_up:
            daily_factors[len(self.ramp_up) :] = 1.6
        lost_days = rng.choice(np.arange(1, day_count), self.lost_day_count, replace=False)
        daily_factors[lost_days] = 1.6
        test = replace(self.shop, gain=0).draw_test(rng, groups, daily_factors)
        for day in lost_days:
            lost_groups = ([ARM], [CONTROL], [ARM, CONTROL])[rng.integers(3)]
            test.log.items[np.isin(groups[:, day], lost_groups), day] = 0
        return test


class NullRates(NamedTuple):
    false_positive: float  # the share of tests in which any daily analysis shows a winner
    recorded: float  # the share that end with a result


def simulate_null_rates(case: NullTest, trials: int, seed: int = 0) -> NullRates:
    rng, plan = np.random.default_rng(seed), OnlineTest(users_per_group=1, days=case.days)
    shares = dict(zip(("candidate", "control"), case.users, strict=True))
    settings, counts = OnlineSettings(max_days=case.days, shares=shares), np.zeros(2)
    for _ in range(trials):
        test = case.draw(rng)
        analyses = list(test.iter_progress(plan, settings, range(1, test.groups.shape[1] + 1)))
        statuses = {effect.status for progress in analyses for effect in progress.effects}
        counts += bool(statuses - {"unproven"}), analyses[-1].status == "complete"
    return NullRates(*(counts / trials))


TYPICAL = Shop()
LIGHT = replace(TYPICAL, visits=0.03, users=100_000, gain=0.25)
HEAVY = replace(TYPICAL, visits=10, users=10_000, gain=0.04)
SPARSE = replace(TYPICAL, rate=0.001, users=100_000, gain=0.5)
PER_USER = replace(TYPICAL, per_user=True, gain=0.2)
DAILY_PER_USER = replace(PER_USER, visits=1, users=10_000, gain=0.15)
REVENUE = replace(TYPICAL, rate=0.01, amounts=True, gain=0.3)
CRAWLERS = replace(TYPICAL, crawler_share=0.002, gain=0.2)
SHOPS = {
    "2 visits a week, 5% click": TYPICAL,
    "Light users: 1 visit a month": LIGHT,
    "Heavy users: 10 visits a day": HEAVY,
    "Very unequal users": replace(TYPICAL, visits_log_std=1.6, gain=0.2),
    "A sparse goal: 0.1% order": SPARSE,
    "Revenue": REVENUE,
    "Clicks per user": PER_USER,
    "Clicks per user, 1 visit a day": DAILY_PER_USER,
    "Crawlers: 0.2% of the users": CRAWLERS,
    "A log of 28 days": replace(TYPICAL, log_days=28),
    "A log of 2 days": replace(TYPICAL, log_days=2),
    "A test longer than the log": replace(TYPICAL, users=10_000, gain=0.07),
}
_RAMP_UP = (0.1, 0.1, 0.4)
NULL_TESTS = {
    "7 days": NullTest(TYPICAL),
    "14 days": NullTest(TYPICAL, days=14),
    "A ramp-up under drift, with a fixed control": NullTest(TYPICAL, ramp_up=_RAMP_UP),
    "A ramp-up under drift, out of the control": NullTest(
        TYPICAL, ramp_up=_RAMP_UP, ramp_from=CONTROL
    ),
    "A ramp-up under drift, clicks per user": NullTest(PER_USER, ramp_up=_RAMP_UP),
    "Crawlers: 0.2% of the users": NullTest(CRAWLERS),
    "2 lost days": NullTest(TYPICAL, lost_day_count=2),
    "Heavy users, 100 in each group": NullTest(HEAVY, users=(100, 100)),
    "Revenue": NullTest(REVENUE),
    "A sparse goal, split 10 to 90": NullTest(SPARSE, users=(500, 4_500)),
}


def main(trials: int = 500) -> None:
    print(
        "| Users and goal | Gain | Plan, for each group | Power, by share | Power, by users |",
        end="",
    )
    print(" Variance removed by CUPED |\n|---|---|---|---|---|---|")
    for seed, (name, shop) in enumerate(SHOPS.items()):
        plan, *rates = simulate_power(shop, trials, seed)
        size = f"{plan.users_per_group:,} users, {plan.days} days"
        cells = [name, f"{shop.gain:.0%}", size, *(f"{rate:.0%}" for rate in rates)]
        print(f"| {' | '.join(cells)} |", flush=True)
    print("\n| A/A test, looked at daily | Ever shows a winner | Has a result |\n|---|---|---|")
    for seed, (name, case) in enumerate(NULL_TESTS.items()):
        false_positive, recorded = simulate_null_rates(case, trials, seed)
        print(f"| {name} | {false_positive:.1%} | {recorded:.1%} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
