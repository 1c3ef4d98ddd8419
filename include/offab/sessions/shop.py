"""A simulated shop with a trade-off between clicks and orders.

A visitor has a latent factor vector. The next click follows a multinomial logit in the item's click
bias, its similarity to that vector, and its similarity to the current item. The probability of an
order depends on an item effect, which is negatively correlated with the click bias, and on a user
effect.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import expit

from offab.errors import InputError, format_suggestion
from offab.sessions.clicks import NEVER, UNKNOWN, ServingFunction, Sessions, to_milliseconds
from offab.storage.files import open_atomic

_START_MS = to_milliseconds(datetime(2026, 1, 5))
_PERIOD_MS = 28 * 86_400_000
_PAGE_DURATION_MS = 30_000
_FACTOR_COUNT = 6  # of the users' and the items' latent vectors
_USER_WEIGHT, _CURRENT_ITEM_WEIGHT = 3.0, 3.0
_EXIT_PROBABILITY = 0.2  # at each page after the first
_MAX_PAGES = 30
_FIRST_POSITION_WEIGHT = 0.5  # relative to reaching the same item by browsing
_VISITORS_PER_CHUNK = 4_096


@dataclass(frozen=True)
class _Visits:
    """Arrays of shape (visitor_count, _MAX_PAGES), padded with zeros, and each visit's length."""

    lengths: np.ndarray
    items: np.ndarray
    units: np.ndarray
    from_list: np.ndarray


@dataclass(frozen=True)
class Shop:
    """A catalogue of `items` items, whose parameters `seed` determines."""

    items: int = 600
    seed: int = 0

    @cached_property
    def catalogue(self) -> pa.Array:
        return _make_ids(self.items)

    def sessions(self, count: int) -> Sessions:
        """Simulate `count` sessions over four weeks, with no recommender."""
        rng = np.random.default_rng([self.seed, 1])
        visits = self._simulate_visits(count, None, rng)
        arrivals = _START_MS + np.sort(rng.integers(_PERIOD_MS, size=count))
        times = arrivals[:, None] + _PAGE_DURATION_MS * np.arange(_MAX_PAGES)
        checkout = arrivals + _PAGE_DURATION_MS * visits.lengths
        # At the checkout, an order counts for every click on its item.
        keys = np.arange(count)[:, None] * self.items + visits.items
        order_times = np.where(np.isin(keys, keys[visits.units > 0]), checkout[:, None], NEVER)
        is_visited = np.arange(_MAX_PAGES) < visits.lengths[:, None]
        return self._make_sessions(
            visits.lengths, visits.items[is_visited], times[is_visited], order_times[is_visited]
        )

    def write_sessions(self, path: Path, count: int) -> None:
        """Write `sessions(count)` in OTTO's JSON Lines format."""
        with open_atomic(Path(path)) as file:
            file.writelines(_iter_json_lines(self.sessions(count)))

    def visits(
        self, groups: Mapping[str, ServingFunction], assignment: Mapping[str, str], seed: int = 0
    ) -> pd.DataFrame:
        """Simulate an online test; return one row for each user, who visits once.

        `assignment` maps each user to a key of `groups`. An impression is one list shown. Clicks,
        orders and units count only those that came from lists.
        """
        table = pd.DataFrame(assignment.items(), columns=["user_id", "group"])
        if unknown := set(table["group"]) - set(groups):
            name = str(min(unknown))
            raise InputError(
                f"No model serves the group '{name}'. {format_suggestion(name, groups)}"
            )
        counts = np.zeros((len(table), 4), np.int64)
        for group_index, (name, serve) in enumerate(groups.items()):
            if not len(members := np.flatnonzero(table["group"] == name)):
                continue
            rng = np.random.default_rng([self.seed, 2, seed, group_index])
            visits = self._simulate_visits(len(members), serve, rng)
            units = visits.units * visits.from_list
            sums = [pages.sum(axis=1) for pages in (visits.from_list, units > 0, units)]
            counts[members] = np.column_stack([visits.lengths - 1, *sums])
        table[["impressions", "clicks", "orders", "units"]] = counts
        return table

    def online_test(
        self, groups: Mapping[str, ServingFunction], assignment: Mapping[str, str], seed: int = 0
    ) -> pd.DataFrame:
        """Return the totals of `visits` for each group, in the order of `groups`."""
        visits = self.visits(groups, assignment, seed)
        visits = visits.rename(columns={"user_id": "users"}).assign(users=1)
        return visits.groupby("group").sum().reindex(list(groups), fill_value=0).reset_index()

    @cached_property
    def _item_parameters(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each item's latent factors, its click bias (a log weight), and its order logit."""
        rng = np.random.default_rng([self.seed, 0])
        item_factors = _draw_unit_vectors(self.items, rng)
        click_bias, quality = rng.standard_normal((2, self.items), dtype=np.float32)
        order_effect = 0.8 * quality - 0.6 * click_bias
        return item_factors, 0.5 * click_bias, 1.8 * order_effect - 2.0

    def _simulate_visits(
        self, visitor_count: int, serve: ServingFunction | None, rng: np.random.Generator
    ) -> _Visits:
        chunks = [
            self._simulate_chunk(min(_VISITORS_PER_CHUNK, visitor_count - start), serve, rng)
            for start in range(0, visitor_count, _VISITORS_PER_CHUNK)
        ]
        columns = zip(*(vars(chunk).values() for chunk in chunks), strict=True)
        return _Visits(*map(np.concatenate, columns))

    def _simulate_chunk(
        self, visitor_count: int, serve: ServingFunction | None, rng: np.random.Generator
    ) -> _Visits:
        item_factors, click_bias, order_logits = self._item_parameters
        user_factors = _draw_unit_vectors(visitor_count, rng)
        lengths = np.minimum(1 + rng.geometric(_EXIT_PROBABILITY, visitor_count), _MAX_PAGES)
        items = np.zeros((visitor_count, _MAX_PAGES), np.int32)
        from_list = np.zeros(items.shape, bool)
        for page in range(lengths.max()):
            active = np.flatnonzero(lengths > page)
            query = _USER_WEIGHT * user_factors[active]
            if page:
                query += _CURRENT_ITEM_WEIGHT * item_factors[items[active, page - 1]]
            click_weights = np.exp(query @ item_factors.T + click_bias)
            lists = np.empty((len(active), 0), np.int32)
            if serve and page:
                lists = serve(self._make_histories(items[active, :page]))
            items[active, page], from_list[active, page] = _sample_next_item(
                click_weights, lists, rng
            )
        user_effect = rng.normal(0, 0.5, (visitor_count, 1))
        is_ordered = rng.random(items.shape) < expit(order_logits[items] + user_effect)
        is_ordered &= np.arange(_MAX_PAGES) < lengths[:, None]
        return _Visits(lengths, items, is_ordered * (1 + rng.poisson(0.3, items.shape)), from_list)

    def _make_histories(self, items: np.ndarray) -> Sessions:
        visitor_count, pages = items.shape
        times = np.tile(
            _START_MS + _PERIOD_MS + _PAGE_DURATION_MS * np.arange(pages), visitor_count
        )
        no_orders = np.full(items.size, NEVER)
        return self._make_sessions(np.full(visitor_count, pages), items.ravel(), times, no_orders)

    def _make_sessions(
        self, lengths: np.ndarray, items: np.ndarray, times: np.ndarray, order_times: np.ndarray
    ) -> Sessions:
        ids = _make_ids(len(lengths))
        return Sessions(ids, ids, lengths, items, times, order_times, self.catalogue)


def _sample_next_item(
    click_weights: np.ndarray, lists: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the item that each visitor clicks, and whether the click came from the list.

    The alternatives are every catalogue item (by browsing) and every list position, in proportion
    to the item's click weight. Examination decays geometrically along the list.
    """
    positions = np.arange(lists.shape[1], dtype=np.float32)
    shown = np.take_along_axis(click_weights, lists, axis=1) * (lists != UNKNOWN)
    totals = np.cumsum(
        np.hstack([shown * _FIRST_POSITION_WEIGHT * 0.98**positions, click_weights]), axis=1
    )
    threshold = (1 - rng.random((len(click_weights), 1), dtype=np.float32)) * totals[:, -1:]
    choice = (totals >= threshold).argmax(axis=1)
    from_list = choice < len(positions)
    items = choice - len(positions)
    items[from_list] = lists[from_list, choice[from_list]]
    return items, from_list


def _draw_unit_vectors(count: int, rng: np.random.Generator) -> np.ndarray:
    vectors = rng.standard_normal((count, _FACTOR_COUNT), dtype=np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _make_ids(count: int) -> pa.Array:
    return pa.array(np.arange(count)).cast(pa.string())


def _iter_json_lines(sessions: Sessions) -> Iterator[bytes]:
    columns = (sessions.items, sessions.times, sessions.order_times)
    clicks = list(zip(*(column.tolist() for column in columns), strict=True))
    for session, start, length in zip(count(), sessions.starts, sessions.lengths):
        session_clicks = clicks[start : start + length]
        orders = {item: time for item, _, time in session_clicks if time != NEVER}
        events = [{"aid": item, "ts": time, "type": "clicks"} for item, time, _ in session_clicks]
        events += [{"aid": item, "ts": time, "type": "orders"} for item, time in orders.items()]
        yield json.dumps({"session": session, "events": events}).encode() + b"\n"
