"""A screening test of 19 contenders on 5% of the users, through the whole pipeline.

    python -m benchmarks.screening.whole_runs --users 40000 --requests 400000 --seeds 0 1

It compares the decisions' intervals with the truth, and with separate A/B arms on the same log.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

from benchmarks.screening.shop import DAYS_BEFORE_TEST, Shop, compute_ab_errors
from benchmarks.worlds.make_retrieval import Settings, World
from offab import Screening
from offab.config.project import Project
from offab.pipeline import plan_run, run_pipeline
from offab.stats.intervals import Z_95


def run_trial(directory: Path, shop: Shop, is_production_known: bool) -> pd.DataFrame:
    """Return one row for each contender, with relative uplifts, after a week of the test."""
    day = shop.write_project(
        directory, **{} if is_production_known else {"production": {"kind": "unknown"}}
    )
    project = Project.load(directory)
    run_pipeline(plan_run(project, "sweep", day))
    test = Screening.open(project).start("sweep", by="benchmark", top=19)
    print(test.price.summary)
    assignment = shop.assign_users(test)
    days = [shop.write_day(directory, *assignment) for _ in range(DAYS_BEFORE_TEST)]
    started_at = time.process_time()
    result = run_pipeline(plan_run(project, "sweep", days[-1]))
    print(f"{result.screening.summary} The run took {time.process_time() - started_at:.0f} CPU-s.")
    paths = (directory / f"logs/{day}.parquet" for day in days)
    log = pd.concat(pd.read_parquet(path, columns=["arm", "user_id", "click"]) for path in paths)
    ab_errors = compute_ab_errors(log, [arm.arm for arm in test.arms])
    baseline, truth = result.get_baseline_value("click"), shop.compute_uplifts()
    decisions = {decision.candidate: decision for decision in result.decisions}
    effects = {arm.arm: arm.effects[0] for arm in result.screening.arms}
    return pd.DataFrame(
        {
            "candidate": arm.candidate,
            "verdict": (decision := decisions[arm.candidate]).verdict,
            "truth": truth[arm.candidate],
            "uplift": decision.uplift / baseline,
            "half_width": (decision.uplift_high - decision.uplift_low) / 2 / baseline,
            "test_uplift": (effect := effects[arm.arm]).uplift / effect.baseline,
            "test_half_width": special.stdtrit(effect.degrees_of_freedom, 0.975)
            * effect.standard_error
            / effect.baseline,
            "ab_half_width": Z_95 * ab_errors[arm.arm] / baseline,
        }
        for arm in test.arms
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=40_000)
    parser.add_argument("--requests", type=int, default=400_000, help="in a week")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--unknown", action="store_true", help="declare production as unknown")
    arguments, trials = parser.parse_args(), []
    for seed in arguments.seeds:
        world = World(Settings(layout="tables", seed=seed))
        shop = Shop.create(world, arguments.users, arguments.requests // DAYS_BEFORE_TEST, seed)
        with tempfile.TemporaryDirectory() as directory:
            trials.append(run_trial(Path(directory), shop, not arguments.unknown))
        print(trials[-1].round(3).to_string(index=False))
    rows = pd.concat(trials)
    ab_half_width = rows.ab_half_width.mean()
    for label, prefix in (("The decisions", ""), ("The test alone", "test_")):
        half_widths, errors = rows[f"{prefix}half_width"], rows[f"{prefix}uplift"] - rows.truth
        print(
            f"{label}: half-width {half_widths.mean():.1%}, against {ab_half_width:.1%} for A/B "
            f"arms, so {(ab_half_width / half_widths.mean()) ** 2:.1f} times less traffic. "
            f"Covered {(np.abs(errors) <= half_widths).sum()} of {len(rows)}."
        )


if __name__ == "__main__":
    main()
