"""The simulated recommenders: how each scores the users' pools, and serves lists."""

from dataclasses import dataclass

import numpy as np

from offab.config.evaluation import PRODUCTION
from offab.simulator.shop import UserPools, make_rng
from offab.simulator.world import World

# Candidates are derived from production, so their errors correlate with production's.
_ERROR_CORRELATION = 0.8


@dataclass(frozen=True)
class Model:
    """A policy. `skill` is the correlation of its scores with the items' relevance."""

    name: str
    category: str
    skill: float
    top_k: bool
    temperature: float  # as served


def make_models(world: World) -> list[Model]:
    """Return production, then the candidates. Ordinary candidates are numbered in random order."""
    worst, best = world.skills
    base = world.production_skill
    skills = {
        "model": make_rng(world, 3).permutation(np.linspace(best, worst, world.ordinary_count)),
        "tie": np.full(world.ties, base),
        "clickbait": np.linspace(base, (base + best) / 2, world.clickbait),
        "explorer": np.linspace(best, base, world.explorers),
    }
    served_temperature = world.served_temperature or world.temperature
    digits = max(2, len(str(world.candidates)))
    top_k = world.deterministic_candidates
    return [Model(PRODUCTION, PRODUCTION, base, world.deterministic, served_temperature)] + [
        Model(f"{category}-{number:0{digits}}", category, float(skill), top_k, world.temperature)
        for category, category_skills in skills.items()
        for number, skill in enumerate(category_skills, start=1)
    ]


def compute_scores(
    world: World, models: list[Model], pools: UserPools, block: int
) -> list[np.ndarray]:
    """Return each model's scores, of shape (user_count, the number of slots that it may show)."""

    def draw_noise(index: int) -> np.ndarray:
        return make_rng(world, 4, block, index).standard_normal(pools.relevance.shape, np.float32)

    def predict_scores(model: Model, error: np.ndarray) -> np.ndarray:
        scores = model.skill * pools.relevance + np.sqrt(1 - model.skill**2) * error
        if model.category == "clickbait":
            scores += 2.2 * pools.is_clickbait
        if model.category == "explorer":
            scores[:, world.pool :] += 0.5
            return scores.astype(np.float32)
        return scores[:, : world.pool].astype(np.float32)

    production_error = draw_noise(0)
    production = predict_scores(models[0], production_error)
    return [production] + [
        _swap_variants(production, draw_noise(index) > 0)
        if model.category == "tie"
        else predict_scores(
            model,
            _ERROR_CORRELATION * production_error
            + np.sqrt(1 - _ERROR_CORRELATION**2) * draw_noise(index),
        )
        for index, model in enumerate(models[1:], start=1)
    ]


def _swap_variants(scores: np.ndarray, is_swapped: np.ndarray) -> np.ndarray:
    """Swap scores between a product's two variants, which changes no expected response."""
    slots = np.arange(scores.shape[1])
    other = np.minimum(slots ^ 1, slots[-1])
    return np.where(is_swapped[:, slots & ~1], scores[:, other], scores)


def serve(model: Model, scores: np.ndarray, gumbel_noise: np.ndarray, positions: int) -> np.ndarray:
    """Return each row's list of slots: the top k, or a softmax sample by the Gumbel-max trick."""
    if not model.top_k:
        scores = scores + np.float32(model.temperature) * gumbel_noise[:, : scores.shape[1]]
    return np.argsort(-scores, axis=1)[:, :positions]
