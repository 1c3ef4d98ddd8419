"""The network: item embeddings, conditioning on the preference, and a causal backbone."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from offab.errors import InputError
from offab.pareto.settings import Training

# Builds a causal module whose input and output have shape (sessions, clicks, width).
Backbone = Callable[[Training], nn.Module]


class CausalTransformer(nn.Module):
    def __init__(self, settings: Training) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.randn(settings.context, settings.width) * 0.02)
        self.blocks = nn.Sequential(*(_Block(settings) for _ in range(settings.layers)))
        self.norm = nn.LayerNorm(settings.width)

    def forward(self, clicks: Tensor) -> Tensor:
        return self.norm(self.blocks(clicks + self.positions[: clicks.shape[1]]))


class _Block(nn.Module):
    def __init__(self, settings: Training) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(settings.dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, width),
            nn.Dropout(settings.dropout),
        )

    def forward(self, clicks: Tensor) -> Tensor:
        parts = self.project(clicks).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = parts.unbind()
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        clicks = clicks + self.merge(attended.transpose(1, 2).flatten(2))
        return clicks + self.feed_forward(clicks)


class Network(nn.Module):
    """An item's score is the dot product of its embedding and the session's state."""

    def __init__(self, item_count: int, settings: Training, backbone: Backbone | None) -> None:
        super().__init__()
        # Sparse gradients keep the cost of a step independent of the catalogue's size.
        self.items = nn.Embedding(item_count, settings.width, sparse=True)
        nn.init.normal_(self.items.weight, std=0.05)
        # Added to every logit. Orders are rare, and without it the order loss would first
        # push each clicked item away from its session, undoing the click loss.
        self.offset = nn.Parameter(torch.tensor(-2.0))
        self.condition = nn.Linear(settings.width + len(settings.objectives), settings.width)
        self.backbone = (backbone or CausalTransformer)(settings)
        if backbone:
            _check_backbone(self.backbone, settings)

    def forward(self, clicked: Tensor, preferences: Tensor) -> Tensor:
        """Return the state after each click, from item embeddings and each session's preference."""
        scaled = clicked * clicked.shape[2] ** 0.5  # or the preference would dominate the input
        appended = preferences[:, None].expand(-1, clicked.shape[1], -1)
        return self.backbone(self.condition(torch.cat([scaled, appended], dim=2)))


@torch.no_grad()
def _check_backbone(backbone: nn.Module, settings: Training) -> None:
    """Check the output's shape, causality, and independence of sessions in a batch.

    A backbone that sees later clicks leaks its targets, which inflates the offline metrics.
    """
    clicks = torch.randn(2, min(settings.context, 4), settings.width)
    changed = torch.cat([clicks[:, :-1], torch.randn(2, 1, settings.width)], dim=1)
    states = backbone.eval()(clicks)
    if not isinstance(states, Tensor) or states.shape != clicks.shape:
        raise InputError(
            "The backbone must return one tensor in the shape of its input, sessions x clicks x "
            f"width, such as {tuple(clicks.shape)}."
        )
    if not torch.allclose(states[:, :-1], backbone(changed)[:, :-1], atol=1e-5):
        raise InputError(
            "The backbone isn't causal: its state after a click changes with later clicks. Add "
            "a causal mask."
        )
    if not torch.allclose(states, backbone(clicks.flip(0)).flip(0), atol=1e-5):
        raise InputError(
            "The backbone's state for one session changes with the other sessions in a batch. "
            "Its input is sessions x clicks x width: set batch_first=True where a layer takes it."
        )


def select_device(name: str) -> torch.device:
    """Return the device `name`. "auto" is CUDA if it is available, and otherwise the CPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"PyTorch finds no device '{name}' here. Use auto or cpu.")
    return device
