"""Writes small offab projects, each of which violates one assumption of a simple estimator.

Arrays of scores and of click probabilities at the top position have the shape (users, items).
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy.special import expit

from benchmarks.worlds.make_world import DAYS, write_settings_and_truth
from benchmarks.worlds.tables import write_log, write_scores

USER_COUNT, ITEM_COUNT, POSITION_COUNT, VISIT_COUNT = 3_000, 30, 5, 8
EXAMINATION = np.arange(1, POSITION_COUNT + 1) ** -0.6
_USERS = np.tile(np.arange(USER_COUNT), VISIT_COUNT)  # by request, in the order of time


@dataclass(frozen=True)
class Scenario:
    production: np.ndarray
    candidates: dict[str, np.ndarray]
    # Maps slates, with shape (requests, positions), to their click probabilities.
    compute_clicks: Callable[[np.ndarray], np.ndarray]
    sampling: dict[str, object] = field(default_factory=dict)  # production's; empty if `unknown`
    # A candidate that is also an arm of production, and the mask of the requests that it serves.
    arm: tuple[str, np.ndarray] | None = None
    is_baseline_greedy: bool = False  # whether the truth is against a softmax production's top k


def _make_taste(rng: np.random.Generator) -> np.ndarray:
    factors = rng.normal(size=(USER_COUNT, 4)) @ rng.normal(size=(4, ITEM_COUNT))
    return 0.35 * factors + 0.5 * rng.normal(size=ITEM_COUNT)


def _make_model(taste: np.ndarray, skill: float, rng: np.random.Generator) -> np.ndarray:
    """Return scores whose correlation with `taste` is about `skill`."""
    return skill * taste + 0.85 * np.sqrt(1 - skill**2) * rng.normal(size=taste.shape)


def _make_models(taste: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    return {f"skill-{skill}": _make_model(taste, skill, rng) for skill in (0.6, 0.66, 0.74, 0.85)}


def _make_near_copies(rng: np.random.Generator) -> Scenario:
    """A sweep over the weight of one new feature, which is nearly the click probability."""
    production = rng.normal(size=(USER_COUNT, ITEM_COUNT))
    click = 0.01 + 0.3 * (rng.logistic(size=production.shape) < 0.5 * production - 2)
    candidates = {
        f"weight-{weight}": production + weight * rng.normal(click, 0.3)
        for weight in (1.4, 1.6, 1.9, 3.5)
    }
    sampling = {"sampling": "epsilon_greedy", "epsilon": 0.05}
    return Scenario(
        production, candidates, lambda items: click[_USERS[:, None], items] * EXAMINATION, sampling
    )


def _make_private_signal(rng: np.random.Generator) -> Scenario:
    """An `unknown` production ranks with a signal that no candidate has."""
    taste, signal = _make_taste(rng), 0.6 * rng.normal(size=(USER_COUNT, ITEM_COUNT))
    click = expit(taste + signal - 2.5)
    return Scenario(
        _make_model(taste, 0.7, rng) + 0.7 * signal,
        _make_models(taste, rng),
        lambda items: click[_USERS[:, None], items] * EXAMINATION,
    )


def _make_trust_bias(rng: np.random.Generator) -> Scenario:
    """The top positions get clicks whatever they hold."""
    taste = _make_taste(rng)
    click, slope = expit(taste - 2.3), EXAMINATION * [0.7, 0.8, 0.9, 0.95, 1]
    return Scenario(
        _make_model(taste, 0.7, rng),
        _make_models(taste, rng),
        lambda items: click[_USERS[:, None], items] * slope + [0.1, 0.04, 0.02, 0.01, 0.005],
        {"sampling": "epsilon_greedy", "epsilon": 0.1},
    )


def _make_substitution(rng: np.random.Generator) -> Scenario:
    """Each item of the same category above it costs an item 40% of its clicks.

    Production ranks with a diversity penalty, which the candidates lower.
    """
    categories = np.arange(ITEM_COUNT) // 5
    taste = 0.6 * rng.normal(size=(USER_COUNT, 6))[:, categories]
    taste += 0.3 * rng.normal(size=taste.shape)
    scores = taste + 0.25 * rng.normal(size=taste.shape)
    ranks = (-scores).reshape(USER_COUNT, -1, 5).argsort().argsort().reshape(scores.shape)

    def compute_clicks(items: np.ndarray) -> np.ndarray:
        is_same = categories[items][:, :, None] == categories[items][:, None]
        repeats = (is_same * np.tri(POSITION_COUNT, k=-1)).sum(axis=2)
        return expit(taste - 2.3)[_USERS[:, None], items] * 0.6**repeats * EXAMINATION

    candidates = {f"penalty-{penalty}": scores - penalty * ranks for penalty in (0, 0.1, 0.2)}
    sampling = {"sampling": "softmax", "temperature": 0.3}
    return Scenario(scores - 0.6 * ranks, candidates, compute_clicks, sampling)


def _make_fatigue(rng: np.random.Generator) -> Scenario:
    """Each earlier impression of an item costs it 10% of a user's clicks."""
    taste = _make_taste(rng)

    def compute_clicks(items: np.ndarray) -> np.ndarray:
        click, users, visits = expit(taste - 2.3), np.arange(USER_COUNT)[:, None], []
        for slates in np.split(items, VISIT_COUNT):
            visits.append(click[users, slates] * EXAMINATION)
            click[users, slates] *= 0.9
        return np.concatenate(visits)

    sampling = {"sampling": "epsilon_greedy", "epsilon": 0.1}
    return Scenario(
        _make_model(taste, 0.7, rng), _make_models(taste, rng), compute_clicks, sampling
    )


def _make_softmax_baseline(rng: np.random.Generator) -> Scenario:
    """Worse models beat a softmax production only because they don't explore.

    The truth is against production's own top k, and so is the estimate `ranking_uplift`.
    """
    taste = _make_taste(rng)
    click = expit(taste - 2.3)
    return Scenario(
        _make_model(taste, 0.8, rng),
        {f"skill-{skill}": _make_model(taste, skill, rng) for skill in (0.7, 0.73, 0.76)},
        lambda items: click[_USERS[:, None], items] * EXAMINATION,
        {"sampling": "softmax", "temperature": 0.5},
        is_baseline_greedy=True,
    )


def _make_arms_by_country(rng: np.random.Generator) -> Scenario:
    """A worse model serves a country whose users click 30% more often."""
    taste, is_in_country = _make_taste(rng), rng.random(USER_COUNT) < 0.3
    click = (expit(taste - 2.3) * np.where(is_in_country, 1.3, 1)[:, None]).clip(max=1)
    other = _make_model(taste, 0.62, rng)
    return Scenario(
        _make_model(taste, 0.7, rng),
        {"other": other, "retrained": other + 0.2 * rng.normal(size=taste.shape)},
        lambda items: click[_USERS[:, None], items] * EXAMINATION,
        {"sampling": "epsilon_greedy", "epsilon": 0.02},
        arm=("other", is_in_country[_USERS]),
    )


def _make_randomized_arms(rng: np.random.Generator) -> Scenario:
    """A better model serves its top k to a random fifth of the requests, and nothing explores."""
    taste = _make_taste(rng)
    click = expit(taste - 2.3)
    return Scenario(
        _make_model(taste, 0.6, rng),
        {"better": _make_model(taste, 0.9, rng)},
        lambda items: click[_USERS[:, None], items] * EXAMINATION,
        {"sampling": "top_k"},
        arm=("better", rng.random(len(_USERS)) < 0.2),
    )


SCENARIOS = {
    "near-copies": _make_near_copies,
    "private-signal": _make_private_signal,
    "trust-bias": _make_trust_bias,
    "substitution": _make_substitution,
    "fatigue": _make_fatigue,
    "softmax-baseline": _make_softmax_baseline,
    "arms-by-country": _make_arms_by_country,
    "randomized-arms": _make_randomized_arms,
}


def _serve(
    scores: np.ndarray, rng: np.random.Generator, temperature: float = 0, epsilon: float = 0
) -> np.ndarray:
    keys = scores[_USERS] + temperature * rng.gumbel(size=(len(_USERS), ITEM_COUNT))
    keys = np.where(rng.random((len(_USERS), 1)) < epsilon, rng.random(keys.shape), keys)
    return np.argsort(-keys)[:, :POSITION_COUNT]


def make_project(directory: Path, scenario: str, seed: int) -> None:
    rng = np.random.default_rng(seed)
    world, items = SCENARIOS[scenario](rng), np.tile(np.arange(ITEM_COUNT), (USER_COUNT, 1))
    temperature, epsilon = (world.sampling.get(key, 0) for key in ("temperature", "epsilon"))
    (directory / "batches").mkdir(parents=True, exist_ok=True)
    policies, truth = {}, {}
    for name, scores in ({"production": world.production} | world.candidates).items():
        policies[name] = write_scores(directory / f"{name}.parquet", items, scores)
        explores = name == "production" and not world.is_baseline_greedy
        slates = _serve(scores, rng, temperature if explores else 0)
        truth[name] = {"click": float(world.compute_clicks(slates).mean())}
    slates = _serve(world.production, rng, temperature, epsilon)
    declared, arms = policies.pop("production") | world.sampling, None
    if world.arm:
        name, is_served = world.arm
        slates[is_served] = _serve(world.candidates[name], rng)[is_served]
        arms = np.where(is_served, name, "main")
        declared = {"column": "arm", "policies": {"main": declared, name: policies[name]}}
    clicks = rng.random(slates.shape) < world.compute_clicks(slates)
    write_log(directory / "log.parquet", _USERS, slates, clicks, arms)
    settings = {
        "log": {"path": "log.parquet", "window_days": DAYS},
        "metrics": {"click": {"role": "goal"}},
        "production": declared if world.sampling else {"kind": "unknown"},
    }
    write_settings_and_truth(directory, settings, policies, truth)
