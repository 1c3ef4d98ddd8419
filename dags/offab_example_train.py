"""
### Example: train a model, and hand it on only if it is promoted

Trains a ranker that blends the score tables of the simulated shop (`make airflow`), on the log's
first day. `evaluate` judges it on the later days and queues it if it is proven better, and only
then does `register` run. The task's **Report** tab says why.

Copy it, and put your own training in `train` and the call to your model registry in `register`.
"""

import logging
from typing import Any

from airflow.sdk import DAG, Param, task

from offab.config.projects import load_project
from offab.errors import InputError
from offab.operators import OffabEvaluateOperator

logger = logging.getLogger(__name__)

PROJECT = "shop"


@task
def train(params: Any = None, ti: Any = None) -> dict[str, Any]:
    """Fit a logistic regression, write its scores, and return the candidate's declaration."""
    import pandas as pd
    from sklearn.linear_model import LogisticRegression

    from offab.storage.files import to_safe_name

    root, keys = load_project(PROJECT).root, ["user_id", "item_id"]
    if not (root / "truth.json").is_file():
        raise InputError(f"This example needs `offab simulate`'s files, and {root} has none.")
    tables = sorted((root / "models").glob(f"{params['features']}.parquet"))
    features = pd.concat(
        {path.stem: pd.read_parquet(path).set_index(keys)["score"] for path in tables},
        axis=1,
        join="inner",
    )
    log = pd.read_parquet(min((root / "logs").glob("*.parquet")))
    rows = log.join(features, on=keys, how="inner")
    model = LogisticRegression().fit(rows[features.columns], rows["click"])

    path = root / "trained" / f"{to_safe_name(ti.run_id)}.parquet"
    path.parent.mkdir(exist_ok=True)
    scores = pd.DataFrame({"score": model.decision_function(features)}, index=features.index)
    scores.reset_index().to_parquet(path)
    return {
        "kind": "scores",
        "path": str(path),
        "sampling": "top_k",
        "trained_until": str(log["timestamp"].max().date()),
    }


@task
def register(decisions: Any) -> str:
    best = decisions[0]
    logger.info("Registering %s, version %s.", best["candidate"], best["version"])
    return best["version"]


with DAG(
    "offab_example_train",
    description="An example that trains a model and evaluates it with the operator.",
    doc_md=__doc__,
    params={
        "features": Param(
            "*",
            type="string",
            pattern=r"^[\w*?-]+$",
            description="The tables in models/ to blend. `production` alone gains nothing.",
        )
    },
    default_args={"owner": "offab"},
    tags={"offab", "example"},
) as dag:
    evaluate = OffabEvaluateOperator(
        task_id="evaluate", project=PROJECT, candidates={"blend": train()}, require="promote"
    )
    register(evaluate.output)
