"""Simulates the traffic in blocks of users, so that memory stays bounded."""

from collections import Counter
from collections.abc import Callable, Iterator
from datetime import date, timedelta

import numpy as np
import pyarrow as pa

from offab.config.evaluation import PRODUCTION
from offab.simulator import ranker
from offab.simulator.models import Model, compute_scores, make_models, serve
from offab.simulator.shop import (
    ClickModel,
    UserPools,
    draw_request_counts,
    generate_pools,
    make_rng,
)
from offab.simulator.training import compute_trained_scores
from offab.simulator.world import Truth, World

_MAX_SCORES_IN_MEMORY = 16_000_000
_SLOTS_PER_BLOCK = 400_000
_SLOTS_PER_STEP = 500_000
_LISTS_FOR_TRUTH = 80_000  # a smaller log's requests are served again, up to 8 times each
_DEVICES = pa.array(["phone", "desktop", "phone", "tablet", "phone"])


def simulate(world: World, last_day: date, save: Callable[[str, pa.Table], None]) -> Truth:
    """Call `save` with each chunk of each file, and return the true rates in the last window."""
    models = make_models(world)
    counts = draw_request_counts(world)
    first_day = last_day - timedelta(days=world.days - 1)
    totals: dict[str, Counter[str]] = {model.name: Counter() for model in models}
    size = max(1, min(_MAX_SCORES_IN_MEMORY // len(models), _SLOTS_PER_BLOCK) // world.pool)
    if world.retrieved:
        save(ranker.ITEM_TABLE, ranker.make_item_features(world))
    for block_index, start in enumerate(range(0, world.users, size)):
        block = _UserBlock(world, models, block_index, start, counts[start : start + size])
        for name, table in block.iter_input_tables():
            save(name, table)
        for request, user in block.iter_request_chunks(first_request=int(counts[:start].sum())):
            day = request % world.days
            for offset, rows in block.iter_daily_logs(request, user, day, first_day):
                save(f"logs/{first_day + timedelta(days=offset)}.parquet", rows)
            in_window = day >= world.days - world.window
            block.add_true_totals(user[in_window], day[in_window], totals)
    truth = {name: _compute_rates(total) for name, total in totals.items()}
    # Ties equal production by construction; serving them would only add noise.
    return truth | {model.name: truth[PRODUCTION] for model in models if model.category == "tie"}


def _compute_rates(total: Counter[str]) -> dict[str, float]:
    return {name: float(value / total["rows"]) for name, value in total.items() if name != "rows"}


def _mask_below_top(scores: np.ndarray, count: int) -> np.ndarray:
    """Return `scores` with -inf for all but each row's `count` highest."""
    ranks = np.argsort(-scores, axis=1).argsort(axis=1)
    return np.where(ranks < count, scores, -np.inf)


class _UserBlock:
    def __init__(
        self,
        world: World,
        models: list[Model],
        block_index: int,
        first_user: int,
        counts: np.ndarray,
    ) -> None:
        self.world, self.models, self.counts = world, models, counts
        self.user_id = first_user + 1 + np.arange(len(counts))
        self.pools: UserPools = generate_pools(world, block_index, len(counts))
        score = compute_trained_scores if world.trained else compute_scores
        self.exported_scores = self.scores = score(world, models, self.pools, block_index)
        if world.retrieved:
            self.affinities = ranker.estimate_affinities(world, self.pools, block_index)
            ranker_scores = ranker.compute_ranker_scores(world, self.pools, self.affinities)
            self.exported_scores = [_mask_below_top(s, world.retrieved) for s in self.scores]
            self.scores = [
                np.where(scores > -np.inf, ranker_scores[:, : scores.shape[1]], -np.inf)
                for scores in self.exported_scores
            ]
        self.log_rng = make_rng(world, 5, block_index)
        self.truth_rng = make_rng(world, 6, block_index)

    def iter_input_tables(self) -> Iterator[tuple[str, pa.Table]]:
        """Yield the name and this block's rows of each model's table, and of the users'."""
        for model, scores in zip(self.models, self.exported_scores, strict=True):
            users, slots = np.nonzero(scores > -np.inf)
            ids = {"user_id": self.user_id[users], "item_id": self.pools.item_id[users, slots]}
            yield f"models/{model.name}.parquet", pa.table(ids | {"score": scores[users, slots]})
        if self.world.retrieved:
            yield ranker.USER_TABLE, ranker.make_user_features(self.user_id, self.affinities)

    def iter_request_chunks(self, first_request: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (request indices, user indices) in chunks of bounded size."""
        ends = self.counts.cumsum()
        size = max(1, _SLOTS_PER_STEP // self.world.pool)
        for start in range(0, ends[-1], size):
            request = np.arange(start, min(start + size, ends[-1]))
            yield first_request + request, np.searchsorted(ends, request, side="right")

    def iter_daily_logs(
        self, request: np.ndarray, user: np.ndarray, day: np.ndarray, first_day: date
    ) -> Iterator[tuple[int, pa.Table]]:
        """Yield (day offset, rows) of production's impressions and responses for these requests."""
        positions, rng = self.world.positions, self.log_rng
        gumbel_noise = rng.gumbel(size=(len(user), self.world.pool))
        lists = serve(self.models[0], self.scores[0][user], gumbel_noise, positions)
        if self.world.exploration:
            explores = rng.random((len(user), 1)) < self.world.exploration
            sort_keys = np.where(self.scores[0][user] > -np.inf, gumbel_noise, np.inf)
            lists = np.where(explores, sort_keys.argsort(axis=1)[:, :positions], lists)
        responses = ClickModel(self.world, self.pools, user, day).sample_responses(lists, rng)
        time = np.datetime64(first_day, "ms") + day * 86_400_000
        time += rng.integers(86_400_000, size=len(day))
        user_id = self.user_id[user].repeat(positions)
        rows = pa.table(
            {
                "timestamp": pa.array(time.repeat(positions), pa.timestamp("ms", "UTC")),
                "request_id": (request + 1).repeat(positions),
                "user_id": user_id,
                "device": _DEVICES.take(user_id % len(_DEVICES)),
                "position": np.tile(np.arange(1, positions + 1, dtype=np.int32), len(user)),
                "item_id": self.pools.item_id[user[:, None], lists].ravel(),
                **{metric: values.ravel() for metric, values in responses.items()},
            }
        )
        for offset in np.unique(day).tolist():
            yield offset, rows.filter((day == offset).repeat(positions))

    def add_true_totals(
        self, user: np.ndarray, day: np.ndarray, totals: dict[str, Counter[str]]
    ) -> None:
        """Add each model's expected totals, with common random numbers for precise differences."""
        click_model = ClickModel(self.world, self.pools, user, day)
        shape = (len(user), self.pools.item_id.shape[1])
        for _ in range(min(8, -(-_LISTS_FOR_TRUTH // self.world.requests))):
            gumbel_noise = self.truth_rng.gumbel(size=shape).astype(np.float32)
            for model, scores in zip(self.models, self.scores, strict=True):
                if model.category != "tie":
                    lists = serve(model, scores[user], gumbel_noise, self.world.positions)
                    totals[model.name].update(
                        click_model.compute_expected_totals(lists) | {"rows": lists.size}
                    )
