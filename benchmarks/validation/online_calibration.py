"""What simulated online tests of a batch's first five candidates do for its other estimates."""

import math

import numpy as np
import pandas as pd

from benchmarks.validation.summary import PICK_COUNT
from offab.results import CalibrationTest
from offab.stats.calibration import fit_calibration
from offab.stats.intervals import Z_95

ONLINE_ERROR = 0.015  # each test's relative standard error


def compare_calibration(trials: pd.DataFrame) -> pd.DataFrame:
    """Return the accuracy on the untested candidates, before and after the calibration."""
    rng, untested = np.random.default_rng(0), []
    for _, run in trials.dropna(subset="assumed").groupby(["study", "seed"]):
        tests = [
            CalibrationTest(
                candidate=row["candidate"],
                version="",
                offline_uplift=row["uplift"],
                online_uplift=rng.normal(row["truth"], ONLINE_ERROR),
                assumed_error=row["assumed"],
                noise=math.hypot(row["other"], ONLINE_ERROR),
            )
            for _, row in run.head(PICK_COUNT).iterrows()
        ]
        calibration = fit_calibration(tests)
        untested.append(run[PICK_COUNT:].assign(shift=calibration.shift, scale=calibration.scale))
    rows = pd.concat(untested)

    def summarize(shift: pd.Series | float, scale: pd.Series | float) -> dict[str, float]:
        errors = rows["uplift"] + shift * rows["assumed"] - rows["truth"]
        half_widths = Z_95 * ((scale * rows["assumed"]) ** 2 + rows["other"] ** 2) ** 0.5
        return {
            "candidates": len(rows),
            "rmse": (errors**2).mean() ** 0.5,
            "coverage": (errors.abs() <= half_widths).mean(),
            "half-width": half_widths.mean(),
        }

    after = summarize(rows["shift"], rows["scale"])
    return pd.DataFrame({"before": summarize(0, 1), "after": after}).T
