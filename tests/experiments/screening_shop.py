"""A small project with a running screening test, whose contenders differ clearly."""

from functools import cache

import numpy as np

from benchmarks.screening.shop import Shop
from benchmarks.worlds.make_retrieval import Settings, World
from offab.config.project import Project
from offab.pipeline import plan_run, run_pipeline


@cache
def make_world():
    """`good` and `bad` replace production's pool with the user's best and worst items."""
    world = World(Settings(layout="tables", user_count=300, item_count=200, pool_size=8))
    world.click_probability = np.minimum(3 * world.click_probability, 0.9)
    order = np.argsort(-world.click_probability, axis=1)
    world.pools |= {"good": order[:, :8], "bad": order[:, -8:], "same": world.pools["production"]}
    return world


def make_shop(names, user_count, daily_requests):
    lists = {name: make_world().get_top_items(name) for name in ("production", *names)}
    return Shop.create(make_world(), user_count, daily_requests, seed=0, lists=lists)


def run_day(directory, day):
    return run_pipeline(plan_run(Project.load(directory), "sweep", day))
