"""One run of the product on one world, compared with the truth and the usual recipe."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.validation.worlds import LAST_DAY, STUDIES
from offab.config.batch import Batch, load_batch
from offab.config.project import Project
from offab.pipeline.propensities import write_propensities
from offab.pipeline.scratch import prepare_scratch_run
from offab.pipeline.steps import estimate_run
from offab.results import RunResult

DRAWS, CAP, EPSILON = 1_000, 10, 1e-6


def run_trial(name: str, seed: int, cache_directory: Path | None = None) -> pd.DataFrame:
    """Return one row for each candidate. Worlds in `cache_directory` are reused."""
    study = STUDIES[name]
    with tempfile.TemporaryDirectory() as scratch:
        directory = (cache_directory or Path(scratch)) / name / str(seed)
        truth, project = study.write(directory, seed), Project.load(directory)
        with prepare_scratch_run(project, "sweep", LAST_DAY) as run:
            result = estimate_run(run)
        if study.is_ranking_truth:
            result = _select_ranking_uplifts(result, truth)
        table = compare_with_truth(result, truth)
        if study.has_recipe:
            table["recipe"] = (
                _estimate_with_recipe(project).reindex(table.index) / result.baseline[result.goal]
            )
    return table.assign(study=name, seed=seed).reset_index()


def _select_ranking_uplifts(result: RunResult, truth: dict[str, dict[str, float]]) -> RunResult:
    """Return `result` with its uplifts and their scale taken from production's own top k."""
    decisions = [
        decision.model_copy(update=dict(decision.ranking_uplift or {}))
        for decision in result.decisions
    ]
    return result.model_copy(update={"decisions": decisions, "baseline": truth["production"]})


def compare_with_truth(result: RunResult, truth: dict[str, dict[str, float]]) -> pd.DataFrame:
    """Uplifts are relative: the estimates to the estimated baseline, and the truth to the true."""

    def compute_true_uplift(candidate: str, metric: str) -> float:
        return truth[candidate][metric] / truth["production"][metric] - 1

    rows = [
        {
            "candidate": decision.candidate,
            "verdict": decision.verdict,
            "code": decision.reasons[0].code,
            "estimator": decision.estimator,
            "truth": compute_true_uplift(decision.candidate, result.goal),
            "uplift": decision.uplift,
            "expected": decision.expected_uplift,
            "low": decision.uplift_low,
            "high": decision.uplift_high,
            "assumed": decision.uncalibrated and decision.uncalibrated.assumed_error,
            "other": decision.uncalibrated and decision.uncalibrated.other_error,
            "chance": decision.chance_better,
            "unseen": decision.support.unseen_share if decision.support else 0,
            "breaks_guardrail": any(
                compute_true_uplift(decision.candidate, guardrail.metric)
                < guardrail.limit / result.baseline[guardrail.metric]
                for guardrail in decision.guardrails
            ),
        }
        for decision in result.decisions
    ]
    uplifts = ["uplift", "expected", "low", "high", "assumed", "other"]
    table = pd.DataFrame(rows).astype(dict.fromkeys([*uplifts, "chance"], float))
    table[uplifts] /= result.baseline[result.goal]
    return table.set_index("candidate")


def _estimate_with_recipe(project: Project) -> pd.Series:
    """NCIS with cap 10, on the plain share of 1,000 draws. The product only makes the draws."""
    cache_file = project.root / "recipe.csv"
    if not cache_file.exists():
        sampling = {"method": "monte_carlo", "draws": DRAWS}
        declared = load_batch(project, "sweep").candidates
        batch = Batch(
            candidates={
                name: policy.model_copy(update=sampling) for name, policy in declared.items()
            }
        )
        production = project.settings.production.model_copy(update=sampling)
        settings = project.settings.model_copy(update={"production": production})
        with prepare_scratch_run(
            replace(project, settings=settings), "sweep", LAST_DAY, batch
        ) as run:
            write_propensities(run, Path(run.url, "drawn.parquet"))
            rows = pd.read_parquet(Path(run.url, "drawn.parquet"))
        # The product counts the logged list as one more draw, and the recipe doesn't.
        propensity = (np.rint(rows["production"] * (DRAWS + 1)) - 1) / DRAWS
        weights = rows[list(declared)].div(propensity + EPSILON, axis=0).clip(upper=CAP)
        reward = rows[settings.goal]
        (weights.mul(reward, axis=0).sum() / weights.sum() - reward.mean()).rename("uplift").to_csv(
            cache_file
        )
    return pd.read_csv(cache_file, index_col=0)["uplift"]
