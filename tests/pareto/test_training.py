import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from offab import pareto
from offab.config.base import validate_settings
from offab.errors import InputError
from offab.pareto import training
from offab.pareto.settings import Training
from offab.sessions.clicks import NEVER
from offab.sessions.shop import Shop

TINY = Training(width=8, epochs=2, batch_clicks=256, dropout=0.1)


class Recurrent(nn.Module):
    def __init__(self, settings, batch_first=True):
        super().__init__()
        self.gru = nn.GRU(settings.width, settings.width, batch_first=batch_first)

    def forward(self, clicks):
        return self.gru(clicks)[0]


class NonCausal(Recurrent):
    def forward(self, clicks):
        return super().forward(clicks.flip(1))


def has_equal_weights(first, second):
    first_state, second_state = first.network.state_dict(), second.network.state_dict()
    return all(torch.equal(first_state[name], second_state[name]) for name in first_state)


def test_a_resumed_training_ends_exactly_as_an_uninterrupted_one(
    small_sessions, tmp_path, monkeypatch
):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    steps = []

    def stop_once(step, total, loss):
        steps.append(step)
        if len(steps) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pareto.train(small_sessions, TINY, tmp_path, on_step=stop_once)
    with pytest.raises(InputError, match="stopped at step 3"):
        pareto.load(tmp_path)
    pareto.train(small_sessions, TINY, tmp_path, on_step=stop_once)
    finished = pareto.train(small_sessions, TINY, tmp_path, on_step=stop_once)

    uninterrupted = pareto.train(small_sessions, TINY, tmp_path / "uninterrupted")
    assert steps == list(range(1, len(steps) + 1))
    assert has_equal_weights(finished, uninterrupted) and has_equal_weights(
        pareto.load(tmp_path), uninterrupted
    )


def test_a_checkpoint_is_not_overwritten_without_restart(small_sessions, tmp_path):
    first = pareto.train(small_sessions, TINY, tmp_path)
    reseeded = TINY.model_copy(update={"seed": 1})
    with pytest.raises(InputError, match="trained with seed: 0"):
        pareto.train(small_sessions, reseeded, tmp_path)
    with pytest.raises(InputError, match="other sessions"):
        pareto.train(small_sessions.split(0.5)[0], TINY, tmp_path)
    assert has_equal_weights(first, pareto.load(tmp_path))
    pareto.train(small_sessions, reseeded, tmp_path, restart=True)
    assert not has_equal_weights(first, pareto.load(tmp_path))


def test_loading_runs_no_pickled_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "model.safetensors").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(InputError, match="isn't a model of offab's"):
        pareto.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_custom_backbone_learns_the_trade_off_and_loads_again(split, tmp_path):
    trained = pareto.train(split[0], Training(epochs=3), tmp_path, backbone=Recurrent)
    front = pareto.evaluate(trained, split[1], points=2)
    clicks, orders = (point.metrics for point in front.points)
    assert clicks["recall"].low > front.popularity["recall"].high
    assert orders["od"].low > clicks["od"].high
    assert has_equal_weights(trained, pareto.load(tmp_path, backbone=Recurrent))
    with pytest.raises(InputError, match="custom backbone"):
        pareto.load(tmp_path)
    with pytest.raises(InputError, match="another backbone"):
        pareto.load(tmp_path, backbone=lambda _: nn.Identity())


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (NonCausal, "isn't causal"),
        (lambda settings: Recurrent(settings, batch_first=False), "other sessions"),
        (lambda settings: nn.Linear(settings.width, 3), "shape"),
    ],
)
def test_an_invalid_backbone_is_refused(small_sessions, tmp_path, backbone, message):
    with pytest.raises(InputError, match=message):
        pareto.train(small_sessions, TINY, tmp_path, backbone=backbone)


def test_clicks_alone_trade_recall_for_the_tail(shop, tmp_path):
    sessions = shop.sessions(10_000)
    sessions.order_times[:] = NEVER
    past, held_out = sessions.split()
    with pytest.raises(InputError, match=r"objectives: \[click, uniform\]"):
        pareto.train(past, Training(), tmp_path)
    trained = pareto.train(past, Training(objectives=("click", "uniform"), epochs=4), tmp_path)
    front = pareto.evaluate(trained, held_out, points=2)
    clicks, uniform = (point.metrics for point in front.points)
    assert front.axes == ("recall", "tail")
    assert clicks["recall"].low > uniform["recall"].high
    assert uniform["tail"].low > clicks["tail"].high


def test_three_losses_give_a_surface(small_sessions, tmp_path):
    trained = pareto.train(
        small_sessions, Training(objectives=("click", "order", "uniform")), tmp_path
    )
    front = pareto.evaluate(
        trained, trained.select_held_out(Shop(items=50).sessions(300)), points=6
    )
    assert [len(point.preference) for point in front.points] == [3] * 6
    assert 0 < front.hypervolume < 1


def test_divergence_is_reported(small_sessions, tmp_path):
    with pytest.raises(InputError, match="Lower learning_rate"):
        pareto.train(small_sessions, Training(learning_rate=1e30), tmp_path)


def test_a_missing_gpu_is_reported(small_sessions, tmp_path):
    with pytest.raises(InputError, match="no device 'cuda:99'"):
        pareto.train(small_sessions, Training(device="cuda:99"), tmp_path)


@pytest.mark.parametrize(
    ("raw_settings", "message"),
    [
        ({"objectives": ["click"]}, "second loss"),
        ({"objectives": ["order", "click"]}, "start with click"),
        ({"width": 9}, "multiple of heads"),
        ({"preference": [0.5, 0.6]}, "add up to 1"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
    ],
)
def test_invalid_settings_are_refused(raw_settings, message):
    with pytest.raises(InputError, match=message):
        validate_settings(Training, raw_settings, "training.yaml")


def test_without_torch_the_command_names_the_extra():
    script = "import sys; sys.modules['torch'] = None; from offab.cli import main; main()"
    command = [sys.executable, "-c", script, "pareto", "evaluate", "s.jsonl", "--model", "m"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2
    assert "`pareto` extra" in process.stderr and "Traceback" not in process.stderr
