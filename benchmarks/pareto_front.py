"""One preference-conditioned model against five ordinary ones, on a simulated shop.

    python -m benchmarks.pareto_front [--seed N] [--epochs N] [--baseline-epochs N]

All six have the same settings, and train on one thread. Exits with 1 if a target is missed.
With --million, it measures time and memory on a catalogue of a million items instead.
"""

import argparse
import resource
import sys
import time
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import torch
from scipy.stats import spearmanr

from offab import pareto
from offab.pareto.settings import Training
from offab.sessions.clicks import Sessions
from offab.sessions.front import Front, ObjectiveVector, compute_hypervolume, get_objective_vector
from offab.sessions.shop import Shop

# Spread along the front, which hardly moves until the order loss has half the weight.
VECTORS = [(1.0, 0.0), (0.5, 0.5), (0.2, 0.8), (0.1, 0.9), (0.0, 1.0)]


@dataclass(frozen=True)
class TrainingResult:
    model: pareto.Recommender
    cpu: float
    wall: float


def measure_training(sessions: Sessions, settings: Training) -> TrainingResult:
    with TemporaryDirectory() as directory:
        cpu, wall = time.process_time(), time.perf_counter()
        model = pareto.train(sessions, settings, directory)
        return TrainingResult(model, time.process_time() - cpu, time.perf_counter() - wall)


def get_objective_vectors(*fronts: Front) -> list[ObjectiveVector]:
    return [
        get_objective_vector(point.metrics, front.axes)
        for front in fronts
        for point in front.points
    ]


def report(claim: str, is_met: bool) -> bool:
    print(f"{'ok    ' if is_met else 'MISSED'} {claim}")
    return is_met


def check_trade_off(front: Front) -> list[bool]:
    correlation = spearmanr(get_objective_vectors(front)).statistic
    best, popular = front.points[0].metrics["recall"], front.popularity["recall"]
    baseline = compute_hypervolume(
        [get_objective_vector(front.popularity, front.axes)], front.reference
    )
    return [
        report(f"rank correlation of recall and OD: {correlation:.2f}", correlation <= -0.9),
        report(
            f"recall {best.value:.3f} ({best.low:.3f} to {best.high:.3f}) against popularity's "
            f"{popular.value:.3f} ({popular.low:.3f} to {popular.high:.3f}); hypervolume "
            f"{front.hypervolume:.4f} against {baseline:.4f}",
            best.low > popular.high,
        ),
    ]


def check_hypervolume(joint: list[ObjectiveVector], separate: list[ObjectiveVector]) -> list[bool]:
    worst = tuple(map(min, zip(*joint, *separate, strict=True)))
    verdicts = []
    for name, reference in (("the origin", (0.0, 0.0)), ("the worst values", worst)):
        joint_volume = compute_hypervolume(joint, reference)
        separate_volume = compute_hypervolume(separate, reference)
        claim = (
            f"hypervolume from {name} ({reference[0]:.3f}, {reference[1]:.3f}): "
            f"{joint_volume:.4f} against {separate_volume:.4f}, "
            f"{joint_volume / separate_volume:.1%}"
        )
        verdicts.append(report(claim, joint_volume >= 0.95 * separate_volume))
    return verdicts


def check_training_time(joint: TrainingResult, separate: list[TrainingResult]) -> bool:
    cpu, wall = sum(result.cpu for result in separate), sum(result.wall for result in separate)
    claim = (
        f"training: CPU {joint.cpu:.1f} s against {cpu:.1f} s, {joint.cpu / cpu:.1%}; "
        f"wall {joint.wall:.1f} s against {wall:.1f} s, {joint.wall / wall:.1%}"
    )
    return report(claim, joint.cpu <= cpu / 3)


def compare(seed: int, epochs: int, baseline_epochs: int) -> list[bool]:
    past, held_out = Shop(seed=seed).sessions(60_000).split(0.2)
    measure_training(held_out, Training(epochs=1))  # so that no side pays for PyTorch's first use
    joint = measure_training(past, Training(seed=seed, epochs=epochs))
    separate = [
        measure_training(past, Training(seed=seed, epochs=baseline_epochs, preference=vector))
        for vector in VECTORS
    ]
    front = pareto.evaluate(joint.model, held_out, preferences=VECTORS)
    separate_vectors = get_objective_vectors(
        *(pareto.evaluate(result.model, held_out) for result in separate)
    )

    print(f"Simulated: {len(past):,} sessions to train on, {len(held_out):,} held out.")
    print("click, order   one model: Recall@20, OD@20   five models: Recall@20, OD@20")
    for vector, joint_point, separate_point in zip(
        VECTORS, get_objective_vectors(front), separate_vectors, strict=True
    ):
        print(
            f"{vector!s:<15}{joint_point[0]:>20.4f}{joint_point[1]:>7.4f}"
            f"{separate_point[0]:>25.4f}{separate_point[1]:>7.4f}"
        )
    return [
        *check_trade_off(front),
        *check_hypervolume(get_objective_vectors(front), separate_vectors),
        check_training_time(joint, separate),
    ]


def measure_million_items() -> None:
    """Measure time and memory, with the shop's clicks reassigned to a million items."""
    sessions, size = Shop(items=10).sessions(200_000), 1_000_000
    items = np.arange(len(sessions.items), dtype=np.int32) % size
    catalogue = pa.array(np.arange(size)).cast(pa.string())
    past, held_out = replace(sessions, items=items, catalogue=catalogue).split(0.01)
    trained = measure_training(past, Training(epochs=1))
    print(f"One epoch of {len(past.items):,} clicks: CPU {trained.cpu:.1f} s")
    start = time.process_time()
    front = pareto.evaluate(trained.model, held_out, preferences=VECTORS[:1])
    print(
        f"{front.clicks:,} clicks ranked against {len(trained.model.catalogue):,} items: "
        f"CPU {time.process_time() - start:.1f} s"
    )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--epochs", type=int, default=Training().epochs)
    parser.add_argument("--baseline-epochs", type=int, help="default: the same as --epochs")
    parser.add_argument("--million", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.million:
        measure_million_items()
    elif not all(compare(options.seed, options.epochs, options.baseline_epochs or options.epochs)):
        sys.exit(1)


if __name__ == "__main__":
    main()
