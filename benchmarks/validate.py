"""`make validate`: runs the product, with default settings, on worlds whose truth is known."""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.validation.online_calibration import compare_calibration
from benchmarks.validation.summary import compute_calibration, summarize_studies
from benchmarks.validation.trial import run_trial
from benchmarks.validation.worlds import STUDIES

FIRST_SEED = 2_200  # the method's constants were chosen on lower seeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "studies", nargs="*", default=["*"], help=f"patterns of: {', '.join(STUDIES)}"
    )
    parser.add_argument("--seeds", type=int, help="default: each study's own, 1 to 30")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--keep", type=Path, help="a directory in which to cache the worlds")
    parser.add_argument("--rows", type=Path, help="a CSV file for every candidate's figures")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    jobs = [
        (name, options.first_seed + seed_offset, options.keep)
        for name, study in STUDIES.items()
        if any(fnmatch(name, pattern) for pattern in options.studies) and study.can_run
        for seed_offset in range(options.seeds or study.seeds)
    ]
    os.environ["OFFAB_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    trial_tables = []
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        for rows in pool.map(run_trial, *zip(*jobs, strict=True)):
            trial_tables.append(rows)
            print(f"\r{len(trial_tables)} of {len(jobs)} runs", end="", file=sys.stderr)
    trials = pd.concat(trial_tables, ignore_index=True)
    if options.rows:
        trials.to_csv(options.rows, index=False)
    print_summary(trials)
    if skipped := [name for name, study in STUDIES.items() if not study.can_run]:
        print(f"Set OFFAB_JESTER and OFFAB_MOVIELENS to run {', '.join(skipped)}.")


def print_summary(trials: pd.DataFrame) -> None:
    """Print the figures of `trials`, which has one row for each candidate of each run."""
    summary = summarize_studies(trials)
    print("\n" + summary.to_string(float_format="{:.3g}".format, na_rep="-"))
    if len(ratios := summary.dropna(subset="mse/recipe")):
        print(f"Geometric mean of mse/recipe: {np.exp(np.log(ratios['mse/recipe']).mean()):.3f}")
    for family in ("real/", "field/"):
        if len(rows := trials[trials["study"].str.startswith(family)]):
            print(f"\n{family}*")
            print(compute_calibration(rows).to_string(float_format="{:.2f}".format))
    if len(rows := trials[trials["study"].str.fullmatch("real/.*-12")]):
        print("\nreal/*-12, with online results for the first five of each batch")
        print(compare_calibration(rows).to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
