"""A trained model, and its best items for a session and a preference."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from offab.errors import InputError
from offab.pareto.network import Network
from offab.pareto.settings import Training
from offab.sessions.clicks import (
    UNKNOWN,
    ServingFunction,
    Sessions,
    find_item_indices,
    to_milliseconds,
)
from offab.sessions.front import Preference

# Scores are computed in blocks, so memory does not grow with the catalogue's size.
_LISTS_PER_BLOCK = 1_024
_ITEMS_PER_BLOCK = 1_024


@dataclass(frozen=True)
class TopKBlock:
    rows: np.ndarray  # indices into the requested lists
    items: np.ndarray  # (list, position), by descending score; indices into the model's catalogue
    scores: np.ndarray


@dataclass(frozen=True, eq=False)
class Recommender:
    """A trained network, with the settings and the catalogue of its training."""

    network: Network
    settings: Training
    catalogue: pa.Array
    click_counts: np.ndarray  # in training, by item
    trained_until: datetime  # the latest event that training saw

    def select_held_out(self, sessions: Sessions) -> Sessions:
        """Return the sessions that start after the model's training data."""
        return sessions.select_since(to_milliseconds(self.trained_until) + 1)

    def check_preference(self, preference: Preference) -> None:
        if message := self.settings.describe_preference_error(preference):
            raise InputError(f"{message}.")

    def iter_top_k(
        self,
        sessions: Sessions,
        last_clicks: np.ndarray,
        preference: Preference,
        k: int,
        allowed_items: np.ndarray | None = None,
    ) -> Iterator[TopKBlock]:
        """Yield the top `k` items after each click in `last_clicks`, in blocks of lists.

        `allowed_items` restricts the result to those indices into the model's catalogue.
        """
        self.check_preference(preference)
        embeddings = self.network.eval().items.weight.detach()
        allowed_embeddings = embeddings if allowed_items is None else embeddings[allowed_items]
        model_indices = find_item_indices(self.catalogue, sessions.catalogue)
        session = sessions.session_indices[last_clicks]
        first_clicks = np.maximum(sessions.starts[session], last_clicks + 1 - self.settings.context)
        by_length = np.argsort(sessions.lengths[session], kind="stable")  # for less padding
        for block_start in range(0, len(last_clicks), _LISTS_PER_BLOCK):
            rows = by_length[block_start : block_start + _LISTS_PER_BLOCK]
            # Lists whose histories start at the same click share one pass of the backbone.
            starts, window = np.unique(first_clicks[rows], return_inverse=True)
            offsets = last_clicks[rows] - first_clicks[rows]
            clicks = np.minimum(
                starts[:, None] + np.arange(offsets.max() + 1), last_clicks[rows].max()
            )
            states = self._compute_states(model_indices[sessions.items[clicks]], preference)
            scores, items = find_top_k(states[window, offsets], allowed_embeddings, k)
            indices = items.cpu().numpy()
            yield TopKBlock(
                rows,
                indices if allowed_items is None else allowed_items[indices],
                scores.cpu().numpy(),
            )

    def serving(self, preference: Preference, k: int = 20) -> ServingFunction:
        """Return a function from sessions to their next lists, at one preference vector."""

        def serve(sessions: Sessions) -> np.ndarray:
            served = np.empty((len(sessions), min(k, len(self.catalogue))), np.int64)
            for block in self.iter_top_k(sessions, sessions.last_clicks, preference, k):
                served[block.rows] = block.items
            return find_item_indices(sessions.catalogue, self.catalogue)[served]

        return serve

    @torch.no_grad()
    def _compute_states(self, windows: np.ndarray, preference: Preference) -> Tensor:
        device = self.network.items.weight.device
        items = torch.as_tensor(windows, device=device)
        # An unknown item has a zero embedding, and keeps its position in the history.
        clicked = self.network.items(items.clamp(min=0)) * (items != UNKNOWN)[..., None]
        vector = torch.tensor(preference, dtype=clicked.dtype, device=device)
        return self.network(clicked, vector.expand(len(items), -1))


def find_top_k(states: Tensor, embeddings: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the scores and indices of the exact top `k` of states @ embeddings.T, descending."""
    block_size = max(k, _ITEMS_PER_BLOCK)
    scores, items = (states @ embeddings[:block_size].T).topk(min(k, len(embeddings)))
    for block_start in range(block_size, len(embeddings), block_size):
        block = states @ embeddings[block_start : block_start + block_size].T
        # A top-k costs far more than a maximum, and most blocks change few lists.
        rows = (block.amax(dim=1) > scores[:, -1]).nonzero()[:, 0]
        scores[rows], top_indices = torch.cat([scores[rows], block[rows]], dim=1).topk(k)
        previous_items = items[rows].gather(1, top_indices.clamp(max=k - 1))
        items[rows] = torch.where(top_indices < k, previous_items, block_start + top_indices - k)
    return scores, items
