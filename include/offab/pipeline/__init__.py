"""The order of a run's steps, and what each stores. The DAG, the command and the API all call it.

Start at `steps.STEPS`. Importing this package loads no numeric library.
"""

from offab.pipeline.planning import plan_run
from offab.pipeline.run import Run, TaskShare
from offab.pipeline.steps import (
    STEPS,
    check_shards,
    compute_estimators,
    estimate_run,
    extract_logs,
    fit_reward_model,
    gate_candidates,
    load_models,
    prepare_run,
    require_quality,
    run_pipeline,
    simulate_propensities,
)

__all__ = [
    "STEPS",
    "Run",
    "TaskShare",
    "check_shards",
    "compute_estimators",
    "estimate_run",
    "extract_logs",
    "fit_reward_model",
    "gate_candidates",
    "load_models",
    "plan_run",
    "prepare_run",
    "require_quality",
    "run_pipeline",
    "simulate_propensities",
]
