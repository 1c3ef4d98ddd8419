"""The training loop, which can resume from its last checkpoint."""

import hashlib
from collections.abc import Callable
from functools import partial
from math import inf
from pathlib import Path
from time import monotonic

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer

from offab.errors import InputError
from offab.pareto.batches import Batch, BatchSampler
from offab.pareto.checkpoint import CHECKPOINT_FILE, Checkpoint, Header, save
from offab.pareto.losses import LOSSES, SampledLogits, scalarize_losses
from offab.pareto.network import Backbone, Network, select_device
from offab.pareto.recommender import Recommender
from offab.pareto.settings import Training
from offab.sessions.clicks import Sessions, to_datetime
from offab.storage.files import Directory

CHECKPOINT_SECONDS = 60.0
_WARMUP_SHARE = 0.05  # the share of the steps over which the learning rate rises


def train(
    sessions: Sessions,
    settings: Training,
    directory: Path | str,
    *,
    backbone: Backbone | None = None,
    restart: bool = False,
    on_step: Callable[[int, int, float], None] | None = None,
) -> Recommender:
    """Train a model in `directory`, resuming from the checkpoint there unless `restart`.

    `on_step` is called with the number of completed steps, the total, and the latest loss.
    """
    _check_learnable(sessions, settings)
    store, batches = Directory(str(directory)), BatchSampler(sessions, settings)
    latest = max(
        sessions.times.max(), sessions.order_times.max(where=sessions.is_ordered, initial=0)
    )
    header = Header(
        settings=settings.model_copy(update={"device": "auto"}),  # any machine may resume
        own_backbone=backbone is not None,
        data=_compute_fingerprint(sessions),
        trained_until=to_datetime(latest),
        steps_done=0,
        steps=settings.epochs * batches.steps_per_epoch,
    )
    with torch.random.fork_rng():
        torch.manual_seed(settings.seed)
        network = Network(len(batches.catalogue), settings, backbone)
        network.to(select_device(settings.device)).train()
        model = Recommender(
            network, settings, batches.catalogue, batches.click_counts, header.trained_until
        )
        optimisers = _make_optimisers(network)
        steps_done = (
            _resume(store, header, network, optimisers)
            if store.exists(CHECKPOINT_FILE) and not restart
            else 0
        )
        saved_at = monotonic()
        for step in range(steps_done + 1, header.steps + 1):
            torch.default_generator.manual_seed(settings.seed + (step << 32) + step)  # for dropout
            learning_rate = settings.learning_rate * _compute_learning_rate_factor(
                step, header.steps
            )
            loss = _run_step(model, optimisers, batches[step - 1], learning_rate)
            if step == header.steps or monotonic() - saved_at >= CHECKPOINT_SECONDS:
                optimisers_to_save = optimisers if step < header.steps else []
                save(
                    store, header.model_copy(update={"steps_done": step}), model, optimisers_to_save
                )
                saved_at = monotonic()
            if on_step:
                on_step(step, header.steps, loss)
    return model


def _check_learnable(sessions: Sessions, settings: Training) -> None:
    if not len(sessions.next_clicks):
        raise InputError("No training session has two clicks, so there is nothing to predict.")
    if "order" in settings.objectives and not sessions.is_ordered[sessions.next_clicks].any():
        raise InputError(
            "No next click in the training sessions is followed by an order of its item. For "
            "data with clicks alone, set objectives: [click, uniform]."
        )


def _compute_fingerprint(sessions: Sessions) -> str:
    digest = hashlib.sha256(repr(sessions.catalogue.to_pylist()).encode())
    for column in (sessions.lengths, sessions.items, sessions.times, sessions.is_ordered):
        digest.update(np.ascontiguousarray(column).data)
    return digest.hexdigest()


def _resume(
    store: Directory, expected: Header, network: Network, optimisers: list[Optimizer]
) -> int:
    checkpoint = Checkpoint.read(store)
    saved = checkpoint.header
    changes = [
        f"{name}: {value}"
        for name, value in saved.settings
        if value != getattr(expected.settings, name)
    ]
    changes += ["other sessions"] * (saved.data != expected.data)
    changes += ["another backbone"] * (saved.own_backbone != expected.own_backbone)
    if changes:
        raise InputError(
            f"{checkpoint.path} was trained with {', '.join(changes)}. Train into another "
            "directory, or replace it with --restart (restart=True in Python)."
        )
    checkpoint.restore_network(network)
    checkpoint.restore_optimisers(optimisers)
    return saved.steps_done


def _make_optimisers(network: Network) -> list[Optimizer]:
    dense = [weights for weights in network.parameters() if weights is not network.items.weight]
    return [torch.optim.SparseAdam([network.items.weight]), torch.optim.Adam(dense, fused=True)]


def _compute_learning_rate_factor(step: int, steps: int) -> float:
    """Linear warmup, then linear decay."""
    return min(step / (_WARMUP_SHARE * steps), 1 - (step - 1) / steps)


def _run_step(
    model: Recommender, optimisers: list[Optimizer], batch: Batch, learning_rate: float
) -> float:
    loss = compute_batch_loss(model.network, batch, model.settings)
    if not loss.isfinite():
        raise InputError(
            f"Training diverged: the loss is {loss.item()}. Lower learning_rate from "
            f"{model.settings.learning_rate}, and restart."
        )
    loss.backward()
    for optimiser in optimisers:
        optimiser.param_groups[0]["lr"] = learning_rate
        optimiser.step()
        optimiser.zero_grad()
    return loss.item()


def compute_batch_loss(network: Network, batch: Batch, settings: Training) -> Tensor:
    """Return the objective's mean over the batch's preference vectors, weighted by their clicks."""
    device = network.items.weight.device
    preferences = torch.as_tensor(batch.preferences, dtype=torch.float32, device=device)
    preference_indices = torch.arange(len(batch.items), device=device) % len(preferences)
    sampled_logits = _compute_logits(network, batch, preferences[preference_indices])
    losses = torch.stack([LOSSES[name](sampled_logits) for name in settings.objectives], dim=1)
    is_valid = torch.as_tensor(batch.is_valid, dtype=torch.float32, device=device)
    membership = (functional.one_hot(preference_indices).T[:, :, None] * is_valid).flatten(
        1
    )  # vectors x clicks
    click_counts = membership.sum(dim=1)
    means = membership @ losses / click_counts[:, None]
    return (
        scalarize_losses(means, preferences, settings.regularisation)
        @ click_counts
        / click_counts.sum()
    )


def _compute_logits(network: Network, batch: Batch, preferences: Tensor) -> SampledLogits:
    tensor = partial(torch.as_tensor, device=preferences.device)
    # One look-up of each distinct item keeps the sparse gradient small.
    distinct, index = np.unique(np.append(batch.items, batch.negatives), return_inverse=True)
    embedded = functional.embedding(tensor(index), network.items(tensor(distinct)))
    clicked, sampled = embedded.split([batch.items.size, len(batch.negatives)])
    clicked = clicked.unflatten(0, batch.items.shape)
    states = network(clicked[:, :-1], preferences).flatten(0, 1)
    is_clicked = tensor(batch.items[:, 1:].reshape(-1, 1) == batch.negatives)
    return SampledLogits(
        positive=(states * clicked[:, 1:].flatten(0, 1)).sum(dim=1) + network.offset,
        negatives=torch.addmm(network.offset, states, sampled.T),
        correction=torch.where(is_clicked, -inf, -tensor(batch.expected_counts).float().log()),
        is_ordered=tensor(batch.is_ordered[:, 1:].ravel()).float(),
    )
