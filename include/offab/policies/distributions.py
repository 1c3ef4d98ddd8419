"""Samplers: the distribution over slates that a policy defines on each of its pools."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from offab.config.policies import PythonPolicy, SamplingSettings, ThompsonPolicy
from offab.errors import InputError
from offab.kernels import (
    greedy,
    hashing,
    monte_carlo,
    plackett_luce,
    slate_sampling,
    swaps,
    thompson,
)
from offab.kernels.jit import kernel
from offab.kernels.plackett_luce.prefixes import compute_prefix_log_probabilities
from offab.limits import MAX_POOL
from offab.policies.pools import Pools

# A position's probabilities may sum to slightly more than 1 in a table with rounded values.
_MAX_PROBABILITY_SUM = 1.005
# A logit difference at which a softmax always prefers the higher item.
_DETERMINISTIC_LOGIT_GAP = 100.0


class InvalidPoolError(Exception):
    """An error in one pool. The caller adds the file name and decodes the context and the item."""

    def __init__(self, pool: int, item: int | None, problem: str, remedy: str) -> None:
        self.pool, self.item, self.problem, self.remedy = pool, item, problem, remedy


class SlateDistribution(Protocol):
    """One policy's distribution over slates, for each of its pools."""

    @property
    def pools(self) -> Pools:
        """The pools, with no duplicate item in any of them."""

    @property
    def draw_counts(self) -> np.ndarray | None:
        """The number of Monte Carlo draws for each pool, or None if the marginals are exact."""

    @property
    def scores(self) -> np.ndarray:
        """The policy's preference for each entry, on a log scale. -inf means never shown."""

    def compute_marginals(self) -> np.ndarray:
        """Return P(the entry is shown at the position), of shape (entry_count, position_count)."""


@dataclass(frozen=True)
class ScoreDistribution:
    """Plackett-Luce on `scores / temperature` if `epsilon` is None, else epsilon-greedy."""

    pools: Pools
    scores: np.ndarray
    position_count: int
    epsilon: float | None
    draw_counts: np.ndarray | None = None
    seed: int = 0
    temperature: float = 1.0
    # The zero-based positions to which epsilon applies separately. Empty: to the whole slate.
    epsilon_slots: tuple[int, ...] = ()
    swap_probability: float = 0.0  # of one pair of neighbours in an epsilon-greedy slate

    @property
    def is_top_k(self) -> bool:
        """Whether it never explores. Tied scores can still make it random."""
        return self.epsilon == 0 and not self.swap_probability

    @property
    def has_full_support(self) -> bool:
        """Whether each item with a finite score can be shown at each position."""
        explores_every_slot = len(self.epsilon_slots) in (0, self.position_count)
        return self.epsilon is None or (self.epsilon > 0 and explores_every_slot)

    @property
    def _slot_mask(self) -> np.ndarray:
        positions = np.arange(self.position_count if self.epsilon_slots else 0)
        return np.isin(positions, self.epsilon_slots)

    def compute_marginals(self) -> np.ndarray:
        if self.draw_counts is not None:
            return self._simulated_marginals
        # The Plackett-Luce integral is accurate to about float32, which halves the memory traffic.
        dtype = np.float32 if self.epsilon is None else np.float64
        marginals = np.zeros((len(self.scores), self.position_count), dtype)
        if not len(self.scores):
            return marginals
        offsets = self.pools.offsets
        if self.epsilon is None:
            plackett_luce.fill_marginals(offsets, self.scores, self.temperature, marginals)
        else:
            greedy.fill_marginals(offsets, self.scores, self.epsilon, self._slot_mask, marginals)
        if self.swap_probability:
            swaps.swap_marginals(offsets, self.scores, self.swap_probability, marginals)
        return marginals

    def sample_slates(self, pool_indices: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Return one slate of entries for each request: (requests, positions), -1 where empty."""
        slates = np.full((len(seeds), self.position_count), -1)
        slate_sampling.sample_from_scores(
            self.pools.offsets,
            self.pools.items,
            self.scores,
            self.temperature,
            -1.0 if self.epsilon is None else self.epsilon,
            self._slot_mask,
            pool_indices,
            seeds,
            slates,
        )
        if self.swap_probability:
            swaps.swap_slates(seeds, self.swap_probability, slates)
        return slates

    def compute_prefix_log_probabilities(
        self, request_offsets: np.ndarray, pool_indices: np.ndarray, entries: np.ndarray
    ) -> np.ndarray:
        """Return, by row, the log probability of its slate down to it. See the kernel's docs."""
        slates = request_offsets, pool_indices, entries, self.pools.offsets, self.scores
        epsilon = -1.0 if self.epsilon is None else self.epsilon
        if self.swap_probability:
            return swaps.compute_swapped_prefix_log_probabilities(
                *slates, epsilon, self._slot_mask, self.swap_probability, self.position_count
            )
        return compute_prefix_log_probabilities(*slates, self.temperature, epsilon, self._slot_mask)

    @cached_property
    def _simulated_marginals(self) -> np.ndarray:
        """Cached, because a policy with no key takes many draws and every block reuses it."""
        scores = self.scores
        marginals = np.zeros((len(scores), self.position_count))
        if not len(scores):
            return marginals
        assert self.draw_counts is not None
        if self.epsilon is not None:
            ranks = np.unique(scores, return_inverse=True)[1]
            scores = np.where(scores > -np.inf, ranks * _DETERMINISTIC_LOGIT_GAP, -np.inf)
        seeds = hashing.hash_values(hashing.hash_values(self.pools.contexts) ^ self.seed)
        monte_carlo.fill_marginals(
            self.pools.offsets,
            self.pools.items,
            scores.astype(np.float64),
            self.temperature,
            self.epsilon or 0.0,
            seeds,
            self.draw_counts,
            marginals,
        )
        return marginals

    def compute_score_std(self) -> float:
        """Return the pooled within-pool standard deviation of the finite scores."""
        return _compute_pooled_std(self.pools.offsets, self.scores)

    def to_softmax(self, relative_temperature: float) -> ScoreDistribution:
        """Return an exact softmax at `relative_temperature` standard deviations of the scores."""
        temperature = relative_temperature * self.compute_score_std() or 1.0
        return replace(self.to_top_k(), temperature=temperature, epsilon=None)

    def to_top_k(self) -> ScoreDistribution:
        """Return the exact distribution that shows the highest scores, with no exploration."""
        return replace(self, epsilon=0.0, epsilon_slots=(), swap_probability=0.0, draw_counts=None)


@kernel
def _compute_pooled_std(offsets: np.ndarray, scores: np.ndarray) -> float:
    count = sum_of_squares = 0.0
    for pool in range(len(offsets) - 1):
        pool_scores = scores[offsets[pool] : offsets[pool + 1]]
        size = total = 0.0
        for score in pool_scores:
            size, total = size + (score > -np.inf), total + (score if score > -np.inf else 0.0)
        for score in pool_scores:
            sum_of_squares += (score - total / size) ** 2 if score > -np.inf else 0.0
        count += size
    return np.sqrt(sum_of_squares / max(count, 1.0))


@dataclass(frozen=True)
class TabularDistribution:
    """A distribution of which only the item-position marginals are known."""

    pools: Pools
    marginals: np.ndarray  # (entry_count, position_count)
    draw_counts: np.ndarray | None = None
    is_complete: bool = True  # False if the policy may also show items that `pools` omits

    @property
    def scores(self) -> np.ndarray:
        """The logarithm of each entry's expected reciprocal rank."""
        with np.errstate(divide="ignore"):
            return np.log(self.marginals @ (1 / np.arange(1, self.marginals.shape[1] + 1)))

    def compute_marginals(self) -> np.ndarray:
        return self.marginals


@dataclass(frozen=True)
class DistributionOptions:
    """What a distribution depends on besides the policy's settings and pools."""

    position_count: int
    first_position: int  # the number of the top position in the policy's table: 0 or 1
    seed: int
    is_production: bool  # production gets more Monte Carlo draws than a candidate
    position_labels: Sequence[str] = ()  # the log's number for each position


def derive_policy_seed(seed: int, name: str) -> int:
    """Return a seed for the policy `name`, so that policies' Monte Carlo errors are independent."""
    return (seed << 31) ^ zlib.crc32(name.encode())


def build_score_distribution(
    pools: Pools, policy: SamplingSettings, options: DistributionOptions
) -> ScoreDistribution:
    """Apply the policy's `sampling` to the value `score` of each entry."""
    _check_pool_sizes(pools)
    scores, epsilon = pools.values["score"], None
    if policy.sampling == "proportional":
        with np.errstate(divide="ignore"):
            scores = np.log(scores, dtype=np.float64)
    elif policy.sampling != "softmax":
        epsilon = policy.epsilon or 0.0
    epsilon_slots = _select_epsilon_slots(policy, options)
    is_always_exact = epsilon_slots or policy.swap_probability
    return ScoreDistribution(
        replace(pools, values={}),
        scores,
        options.position_count,
        epsilon,
        draw_counts=None if is_always_exact else _choose_draw_counts(pools, policy, options),
        seed=options.seed,
        temperature=max(policy.temperature or 1.0, 1e-300),
        epsilon_slots=epsilon_slots,
        swap_probability=policy.swap_probability or 0.0,
    )


def _select_epsilon_slots(
    policy: SamplingSettings, options: DistributionOptions
) -> tuple[int, ...]:
    if not policy.epsilon_positions:
        return tuple(range(options.position_count)) if policy.epsilon_per == "slot" else ()
    labels = options.position_labels
    for position in policy.epsilon_positions:
        if str(position) not in labels:
            raise InputError(
                f"epsilon_positions has {position}, but the log's unpinned positions are "
                f"{', '.join(labels)}. Number them as the log's column 'position' does."
            )
    return tuple(sorted({labels.index(str(position)) for position in policy.epsilon_positions}))


def build_uniform_distribution(
    pools: Pools, _policy: object, options: DistributionOptions
) -> ScoreDistribution:
    _check_pool_sizes(pools)
    return ScoreDistribution(pools, np.zeros(len(pools.items)), options.position_count, epsilon=1.0)


def build_thompson_distribution(
    pools: Pools, policy: ThompsonPolicy, options: DistributionOptions
) -> TabularDistribution:
    """Rank each pool by a sample from Beta(`alpha`, `beta`) for each entry."""
    _check_pool_sizes(pools)
    position_count, draw_counts = (
        options.position_count,
        _choose_draw_counts(pools, policy, options),
    )
    marginals = np.zeros((len(pools.items), position_count))
    alpha, beta = (pools.values[name].astype(np.float64) for name in ("alpha", "beta"))
    for pool, context in enumerate(pools.contexts):
        start, stop = pools.offsets[pool : pool + 2]
        # Sorted by item, so that the result doesn't depend on the file's row order.
        entries = start + np.argsort(pools.items[start:stop])
        if draw_counts is None:
            marginals[entries] = thompson.integrate_marginals(
                alpha[entries], beta[entries], position_count
            )
        else:
            rng = np.random.default_rng([options.seed, int(context) % 2**64])
            marginals[entries] = thompson.simulate_marginals(
                alpha[entries], beta[entries], position_count, draw_counts[pool], rng
            )
    return TabularDistribution(pools, marginals, draw_counts)


def build_probability_distribution(
    rows: Pools, _policy: object, options: DistributionOptions
) -> TabularDistribution:
    """Build from one entry per (item, `position`), which holds its `probability`."""
    remedy = "Keep one row for each; if another column tells them apart, add it to `key`."
    columns = [rows.items, _get_positions(rows, options)]
    _require_unique(rows, columns, "is listed twice at one position", remedy)
    pools, marginals = _sum_by_item_and_position(rows, rows.values["probability"], options)
    sums = np.add.reduceat(marginals, pools.offsets[:-1])
    if sums.max() > _MAX_PROBABILITY_SUM:
        pool, position = np.unravel_index(sums.argmax(), sums.shape)
        problem = (
            f"column 'probability' sums to {sums.max():.4g} at position "
            f"{position + options.first_position}, which is more than 1"
        )
        remedy = "Normalise each position; if another column tells rows apart, add it to `key`."
        raise InvalidPoolError(int(pool), None, problem, remedy)
    _check_pool_sizes(pools)
    return TabularDistribution(pools, marginals, is_complete=False)


def build_list_distribution(
    rows: Pools, _policy: object, options: DistributionOptions
) -> TabularDistribution:
    """Build the empirical distribution of slates, from one entry per (`draw`, `position`)."""
    draws, pool_indices = rows.values["draw"], rows.entry_pool_indices
    remedy = "Give each list its own draw; if another column tells them apart, add it to `key`."
    positions = _get_positions(rows, options)
    _require_unique(rows, [draws, positions], "shares its position in a draw", remedy)
    _require_unique(rows, [draws, rows.items], "is repeated in a draw", remedy)
    first_entries = hashing.factorize(hashing.combine_codes([pool_indices, draws], len(draws)))[1]
    draw_counts = np.bincount(pool_indices[first_entries])
    return _build_from_counts(rows, np.ones(len(draws)), draw_counts, options)


def build_function_distribution(
    rows: Pools, policy: PythonPolicy, options: DistributionOptions
) -> SlateDistribution:
    """Build from a function's scores, or from the `count` of each (item, `position`) in `draws`."""
    if policy.sampling:
        return build_score_distribution(rows, policy, options)
    draw_counts = rows.values["draws"][rows.offsets[:-1]]
    return _build_from_counts(rows, rows.values["count"], draw_counts, options)


def _build_from_counts(
    rows: Pools, counts: np.ndarray, draw_counts: np.ndarray, options: DistributionOptions
) -> TabularDistribution:
    pools, totals = _sum_by_item_and_position(rows, counts, options)
    _check_pool_sizes(pools)
    marginals = totals / draw_counts[pools.entry_pool_indices, None]
    return TabularDistribution(pools, marginals, draw_counts)


def _sum_by_item_and_position(
    rows: Pools, weights: np.ndarray, options: DistributionOptions
) -> tuple[Pools, np.ndarray]:
    """Return the pools of distinct items, and sums of shape (entry_count, position_count)."""
    pools, entries = rows.deduplicate_items()
    positions, position_count = _get_positions(rows, options), options.position_count
    is_shown = positions < position_count
    flat_indices = (entries * position_count + positions)[is_shown]
    totals = np.bincount(flat_indices, weights[is_shown], len(pools.items) * position_count)
    return pools, totals.reshape(-1, position_count).astype(np.float64)


def _get_positions(rows: Pools, options: DistributionOptions) -> np.ndarray:
    """Return each entry's zero-based position."""
    return rows.values["position"].astype(np.int64) - options.first_position


def _require_unique(rows: Pools, columns: list[np.ndarray], problem: str, remedy: str) -> None:
    """Raise InvalidPoolError if two entries of one pool are equal in all `columns`."""
    pool_indices, entry_count = rows.entry_pool_indices, len(rows.items)
    codes = hashing.combine_codes([pool_indices, *columns], entry_count)
    inverse, first_entries = hashing.factorize(codes)
    if len(first_entries) < entry_count:
        entry = (first_entries[inverse] != np.arange(entry_count)).argmax()
        raise InvalidPoolError(pool_indices[entry], rows.items[entry], problem, remedy)


def _check_pool_sizes(pools: Pools) -> None:
    sizes = pools.sizes
    if sizes.max() > MAX_POOL:
        problem = f"the pool has {sizes.max():,} items, and the limit is {MAX_POOL:,}"
        remedy = "Keep only the top-ranked items."
        raise InvalidPoolError(int(sizes.argmax()), None, problem, remedy)


def _choose_draw_counts(
    pools: Pools, policy: SamplingSettings | ThompsonPolicy, options: DistributionOptions
) -> np.ndarray | None:
    if policy.method == "exact":
        return None
    is_unkeyed = not set(getattr(policy, "key", ())) - {"day"}
    return monte_carlo.choose_draw_counts(policy, pools.sizes, options.is_production, is_unkeyed)
