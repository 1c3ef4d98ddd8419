"""The simulated items and users, and the click model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offab.simulator.world import World

DEPARTMENT_COUNT = 8
_LOG_ORDER_SIZE_STD = 1.2  # gives revenue a heavy tail


def make_rng(world: World, *stream_key: int) -> np.random.Generator:
    """Return an independent generator for each key, so one parameter affects no other's draws."""
    return np.random.default_rng([world.seed, len(stream_key), *stream_key])


def draw_request_counts(world: World) -> np.ndarray:
    """Return each user's number of requests."""
    rng = make_rng(world, 0)
    activity = rng.lognormal(0, world.inequality, world.users)
    reserved = round(world.requests * world.top_user_share)
    if reserved and world.users > 1:
        activity[0] = 0
    counts = rng.multinomial(world.requests - reserved, activity / activity.sum())
    counts[0] += reserved
    return counts


@dataclass(frozen=True)
class UserPools:
    """A block of users' items, in arrays of shape (user_count, slot_count).

    The slots hold production's pool, then the new items. A product has two equally relevant
    variants, in adjacent slots.
    """

    item_id: np.ndarray
    relevance: np.ndarray  # the models' target, with unit variance
    is_clickbait: np.ndarray  # 1 for an item with a high click rate and a low order rate
    price: np.ndarray
    trend: np.ndarray
    log_odds: np.ndarray  # of a click given examination, at the log's midpoint
    department_effects: np.ndarray  # (user_count, DEPARTMENT_COUNT): each user's taste


class Products(NamedTuple):
    """The catalogue, by product. The first `old_count` may be in production's pools."""

    old_count: int
    quality: np.ndarray
    trend: np.ndarray
    log_price: np.ndarray
    clickbait_score: np.ndarray
    department: np.ndarray


def generate_products(world: World) -> Products:
    old_product_count = 8 * -(-world.pool // 2)
    product_count = old_product_count + 4 * world.new_item_count
    quality, trend, log_price, clickbait_score, department_key = (
        make_rng(world, 1).normal(size=(product_count, 5)).T
    )
    department = np.argsort(department_key) % DEPARTMENT_COUNT
    return Products(old_product_count, quality, trend, log_price, clickbait_score, department)


def generate_pools(world: World, block: int, user_count: int) -> UserPools:
    old_product_count, quality, trend, log_price, clickbait_score, department = generate_products(
        world
    )
    products_per_user, product_count = -(-world.pool // 2), len(quality)
    rng = make_rng(world, 2, block)
    old_products = _sample_without_replacement(
        rng, user_count, products_per_user, old_product_count
    )
    variants = 2 * old_products.repeat(2, axis=1) + np.tile([0, 1], products_per_user)
    item_id = variants[:, : world.pool]
    pair_effect = rng.normal(size=old_products.shape).repeat(2, axis=1)[:, : world.pool]
    department_effects = rng.normal(size=(user_count, DEPARTMENT_COUNT))
    user_effect, phase = rng.normal(size=(2, user_count, 1))
    if world.new_item_count:
        new_products = old_product_count + _sample_without_replacement(
            rng, user_count, world.new_item_count, product_count - old_product_count
        )
        item_id = np.hstack([item_id, 2 * new_products])
        pair_effect = np.hstack([pair_effect, rng.normal(size=new_products.shape)])

    product = item_id // 2
    department_effect = np.take_along_axis(department_effects, department[product], axis=1)
    relevance = 0.48 * quality[product] + 0.6 * department_effect + 0.64 * pair_effect
    is_clickbait = (clickbait_score[product] > 0.85).astype(float)
    # The phase differs by user, so no function of the scores alone can fit this term.
    nonlinear_term = np.sin(2.5 * relevance + phase) - 0.3 * np.maximum(relevance, 0) ** 2
    log_odds = (
        np.log(world.click_odds) + 0.5 * user_effect + 0.7 * relevance + 0.9 * (is_clickbait - 0.2)
    )
    is_new = product >= old_product_count
    log_odds += world.nonlinearity * nonlinear_term + world.new_item_appeal * is_new
    price = 25 * np.exp(0.6 * log_price[product])
    return UserPools(
        item_id, relevance, is_clickbait, price, trend[product], log_odds, department_effects
    )


def _sample_without_replacement(
    rng: np.random.Generator, user_count: int, count: int, population_size: int
) -> np.ndarray:
    return rng.random((user_count, population_size)).argpartition(count - 1, axis=1)[:, :count]


class ClickModel:
    """Responses to requests, each by one user of `pools` on one day.

    It is a position-based model, with an exit after a click at the rate `world.cascade`.
    """

    def __init__(self, world: World, pools: UserPools, user: np.ndarray, day: np.ndarray) -> None:
        self.world = world
        season = world.drift * ((day[:, None] + 0.5) / world.days - 0.5)
        log_odds = pools.log_odds[user] + season * (pools.trend[user] - 0.6)
        self._click_probability = 1 / (1 + np.exp(-log_odds))
        self._order_probability = np.where(pools.is_clickbait[user], 0.01, 0.35)  # given a click
        self._price = pools.price[user]
        self._row_offsets = np.arange(len(user))[:, None] * log_odds.shape[1]
        self._examination = 1 / np.sqrt(1 + 0.6 * np.arange(world.positions))

    def sample_responses(
        self, lists: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Sample each metric for `lists`, an array of slots of shape (requests, positions)."""
        flat_indices = self._row_offsets + lists
        click_probability = self._examination * self._click_probability.take(flat_indices)
        click = rng.random(lists.shape) < click_probability
        exits = click & (rng.random(lists.shape) < self.world.cascade)
        click &= exits.cumsum(axis=1) == exits  # no exit at an earlier position
        order = click & (rng.random(lists.shape) < self._order_probability.take(flat_indices))
        size = rng.lognormal(-(_LOG_ORDER_SIZE_STD**2) / 2, _LOG_ORDER_SIZE_STD, lists.shape)
        revenue = (order * self._price.take(flat_indices) * size).round(2)
        return {"click": click.astype(np.int8), "order": order.astype(np.int8), "revenue": revenue}

    def compute_expected_totals(self, lists: np.ndarray) -> dict[str, float]:
        """Return the expected totals of `sample_responses`."""
        flat_indices = self._row_offsets + lists
        click = self._examination * self._click_probability.take(flat_indices)
        if self.world.cascade:
            click[:, 1:] *= np.cumprod(1 - self.world.cascade * click[:, :-1], axis=1)
        order = click * self._order_probability.take(flat_indices)
        revenue = order * self._price.take(flat_indices)
        return {"click": click.sum(), "order": order.sum(), "revenue": revenue.sum()}
