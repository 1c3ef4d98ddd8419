"""One safetensors file holds a model and its optimisers' state. Loading it runs no code."""

import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from torch import Tensor
from torch.optim import Optimizer

from offab.errors import InputError
from offab.pareto.network import Backbone, Network, select_device
from offab.pareto.recommender import Recommender
from offab.pareto.settings import Training
from offab.results import Record
from offab.storage.files import Directory

CHECKPOINT_FILE = "model.safetensors"


class Header(Record):
    """A checkpoint's metadata, stored as JSON in the tensor `header`."""

    settings: Training
    own_backbone: bool
    data: str  # a fingerprint of the training sessions
    trained_until: datetime
    steps_done: int
    steps: int


@dataclass(frozen=True)
class Checkpoint:
    path: str
    header: Header
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, directory: Directory) -> Checkpoint:
        path = directory.get_path(CHECKPOINT_FILE)
        if not directory.exists(CHECKPOINT_FILE):
            raise InputError(f"{path} doesn't exist. `offab pareto train` writes it.")
        try:
            tensors = safetensors.torch.load(directory.read(CHECKPOINT_FILE))
            return cls(path, Header.model_validate_json(_to_bytes(tensors["header"])), tensors)
        except safetensors.SafetensorError, KeyError, ValueError:
            raise InputError(
                f"{path} is corrupt, or isn't a model of offab's. Train it again with --restart."
            ) from None

    def restore_network(self, network: Network) -> None:
        try:
            network.load_state_dict(self._get_section("network"))
        except RuntimeError as error:
            raise InputError(
                f"{self.path} was trained with another backbone; pass the same one. {error}"
            ) from None

    def restore_optimisers(self, optimisers: list[Optimizer]) -> None:
        for optimiser_index, optimiser in enumerate(optimisers):
            saved = optimiser.state_dict()
            for key, value in self._get_section(f"optimiser{optimiser_index}").items():
                index, name = key.split("/")
                # SparseAdam stores its step count as a Python integer.
                is_integer_step = name == "step" and not value.is_floating_point()
                saved["state"].setdefault(int(index), {})[name] = (
                    int(value) if is_integer_step else value
                )
            optimiser.load_state_dict(saved)

    def _get_section(self, name: str) -> dict[str, Tensor]:
        return {
            key.removeprefix(f"{name}/"): tensor
            for key, tensor in self.tensors.items()
            if key.startswith(f"{name}/")
        }


def save(
    directory: Directory, header: Header, model: Recommender, optimisers: list[Optimizer]
) -> None:
    """Write the model and the optimisers' state to CHECKPOINT_FILE in `directory`."""
    tensors = {
        "header": _encode_text(header.model_dump_json()),
        "catalogue": _encode_text(json.dumps(model.catalogue.to_pylist())),
        "click_counts": torch.as_tensor(model.click_counts),
        # Copies, because safetensors refuses a backbone's tied weights.
        **{f"network/{key}": value.clone() for key, value in model.network.state_dict().items()},
    }
    for optimiser_index, optimiser in enumerate(optimisers):
        for index, state in optimiser.state_dict()["state"].items():
            for name, value in state.items():
                tensors[f"optimiser{optimiser_index}/{index}/{name}"] = torch.as_tensor(value)
    on_cpu = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
    directory.write(CHECKPOINT_FILE, safetensors.torch.save(on_cpu))


def load(
    directory: Path | str, *, backbone: Backbone | None = None, device: str = "auto"
) -> Recommender:
    """Load the model that `train` saved in `directory`. Pass a custom `backbone` again."""
    checkpoint = Checkpoint.read(Directory(str(directory)))
    header, tensors = checkpoint.header, checkpoint.tensors
    if header.steps_done < header.steps:
        raise InputError(
            f"The training of {checkpoint.path} stopped at step {header.steps_done:,} of "
            f"{header.steps:,}. Run it again to resume from that step."
        )
    if header.own_backbone and not backbone:
        raise InputError(
            f"{checkpoint.path} has a custom backbone, and a checkpoint contains no code. "
            "Pass it again: --backbone MODULE:NAME, or backbone= in Python."
        )
    catalogue = pa.array(json.loads(_to_bytes(tensors["catalogue"])), pa.string())
    with torch.random.fork_rng():
        network = Network(len(catalogue), header.settings, backbone)
    checkpoint.restore_network(network)
    network.to(select_device(device))
    click_counts = tensors["click_counts"].numpy()
    return Recommender(network, header.settings, catalogue, click_counts, header.trained_until)


def _encode_text(text: str) -> Tensor:
    return torch.tensor(np.frombuffer(text.encode(), np.uint8))


def _to_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()
