"""The bias of knowing production only as a function that returns lists, with default settings.

python -m benchmarks.black_box [--seeds N]

The same logs are evaluated with exact probabilities, so that their own noise cancels.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import offab
from benchmarks.validate import FIRST_SEED
from benchmarks.validation.worlds import STUDIES


class BlackBox:
    def __init__(self, table: pd.DataFrame) -> None:
        self.users = pd.Index(table["user_id"].unique())
        self.items = table["item_id"].to_numpy().reshape(len(self.users), -1)
        self.rates = np.exp(table["score"].to_numpy(np.float32)).reshape(self.items.shape)

    def __call__(
        self, contexts: pd.DataFrame, positions: int, rng: np.random.Generator
    ) -> np.ndarray:
        rows = self.users.get_indexer(contexts["user_id"])
        times = rng.standard_exponential(self.rates[rows].shape, np.float32) / self.rates[rows]
        return self.items[rows[:, None], times.argsort()[:, :positions]]


def compute_uplift_shifts(directory: Path) -> pd.Series:
    """Return each estimator's mean change in uplift, relative to the click rate."""
    policies = {
        file.stem: {"kind": "scores", "path": file, "sampling": "softmax"}
        for file in sorted(directory.glob("models/*.parquet"))
    }
    exact = policies.pop("production")
    black_box = {"kind": "python", "callable": BlackBox(pd.read_parquet(exact["path"]))}
    exact_evaluation, sampled_evaluation = (
        offab.evaluate(
            directory / "logs", production=production, candidates=policies, trained_until="earlier"
        )
        for production in (exact, black_box)
    )
    assert not sampled_evaluation.result.notices, sampled_evaluation.result.notices
    shift = (
        sampled_evaluation.estimates["uplift"] - exact_evaluation.estimates["uplift"]
    ) / exact_evaluation.production["click"]
    return shift.groupby(exact_evaluation.estimates["estimator"]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    study, results = STUDIES["world/plain"], []
    for seed in range(FIRST_SEED, FIRST_SEED + parser.parse_args().seeds):
        with tempfile.TemporaryDirectory() as directory:
            study.write(Path(directory), seed)
            results.append(compute_uplift_shifts(Path(directory)))
    print(pd.DataFrame(results).agg(["mean", "sem"]).T.to_string(float_format="{:+.2%}".format))


if __name__ == "__main__":
    main()
