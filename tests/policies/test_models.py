"""Trained rankers, with the real libraries, against their own predictions given as tables."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import yaml
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from typer.testing import CliRunner

from offab.api import Evaluation
from offab.cli import app
from offab.results import RunResult
from tests.policies.ranking import (
    FEATURE_TABLES,
    JOINED,
    LOG,
    PRODUCTION,
    assert_equal_estimates,
    evaluate,
    get_estimates,
    get_reasons,
    make_formula_policy,
    make_table_policy,
)

NUMERIC_FEATURES = ["thrift", "price", "p_click", "p_buy"]
X, Y = JOINED[NUMERIC_FEATURES], JOINED.clicked


@pytest.fixture(autouse=True)
def disable_telemetry(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")


def make_model_policy(path, **overrides):
    return {"kind": "model", "path": path, "sampling": "softmax", "temperature": 0.2} | overrides


def make_softmax_table_policy(scores):
    return make_table_policy(scores, sampling="softmax", temperature=0.2)


def assert_matches_score_tables(candidates, predictions):
    tables = {
        f"{name} as a table": make_softmax_table_policy(scores)
        for name, scores in predictions.items()
    }
    evaluation = evaluate(candidates | tables, reward_model=FEATURE_TABLES)
    assert_equal_estimates(evaluation, {name: f"{name} as a table" for name in predictions})
    return evaluation


def test_scikit_learn_models_score_by_name_and_a_broken_one_fails_alone(tmp_path):
    encoder = make_column_transformer((OneHotEncoder(), ["brand"]), remainder="passthrough")
    with_text = JOINED[["brand", *NUMERIC_FEATURES]]
    classifier = make_pipeline(encoder, LogisticRegression()).fit(with_text, Y)
    unnamed = Ridge().fit(X.to_numpy(), Y)
    early, late = Ridge().fit(X, Y), Ridge().fit(X, -1.0 * Y)
    joblib.dump(early, tmp_path / "2026-02-01.joblib")
    joblib.dump(late, tmp_path / "2026-03-03.joblib")
    (tmp_path / "notes.txt").write_text("not a model")
    candidates = {
        "classifier": make_model_policy(classifier, features=sorted(with_text)),
        "unnamed": make_model_policy(unnamed, features=NUMERIC_FEATURES),
        "daily": make_model_policy(f"{tmp_path}/{{date}}.joblib"),
        "missing": make_model_policy(Ridge().fit(X.rename(columns={"price": "prize"}), Y)),
        "garbage": make_model_policy(tmp_path / "notes.txt"),
        "absent": make_model_policy("absent.joblib"),
        "no python": make_model_policy(early, interpreter="envs/none/bin/python"),
    }
    predictions = {
        "classifier": classifier.predict_proba(with_text)[:, 1],
        "unnamed": unnamed.predict(X.to_numpy()),
        "daily": np.where(JOINED.timestamp < "2026-03-03", early.predict(X), late.predict(X)),
    }
    reasons = get_reasons(assert_matches_score_tables(candidates, predictions))
    assert "needs 'prize'" in reasons["missing"] and "Did you mean 'price'" in reasons["missing"]
    assert "Save the model with joblib" in reasons["garbage"]
    assert "doesn't exist" in reasons["absent"]
    assert "envs/none/bin/python can't be run" in reasons["no python"]


def test_a_model_that_loads_only_in_another_environment(tmp_path):
    """That environment has NumPy, pandas, joblib and the model's own package, but not offab."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python, site_packages = tmp_path / "env/bin/python", Path(sysconfig.get_path("purelib"))
    [packages] = (tmp_path / "env/lib").glob("*/site-packages")
    for name in ("numpy*", "pandas*", "dateutil", "six.py", "pytz", "joblib", "cloudpickle"):
        for package in site_packages.glob(name):
            (packages / package.name).symlink_to(package)
    (packages / "inhouse.py").write_text(
        "import importlib.util\n"
        "assert not any(map(importlib.util.find_spec, ['offab', 'pyarrow']))\n"
        "class Ranker:\n"
        "    def predict(self, frame): return frame.p_click / frame.price\n"
        "def rule(contexts, positions, rng, pool): return Ranker().predict(pool)\n"
    )
    save = f"import inhouse, joblib; joblib.dump(inhouse.Ranker(), '{tmp_path}/ranker.joblib')"
    subprocess.run([python, "-I", "-c", save], check=True)
    declaration = make_model_policy(tmp_path / "ranker.joblib", features=["p_click", "price"])
    rule = declaration | {"kind": "python", "callable": "inhouse:rule", "interpreter": python}
    del rule["path"]
    candidates = {"there": declaration | {"interpreter": python}, "rule": rule, "here": declaration}
    scores = JOINED.p_click / JOINED.price
    evaluation = assert_matches_score_tables(candidates, {"there": scores, "rule": scores})
    assert "No module named 'inhouse'" in get_reasons(evaluation)["here"]
    assert "set `interpreter`" in get_reasons(evaluation)["here"]


def save_models(directory):
    """Save five models in four formats, and return the predictions by file name."""
    import lightgbm
    import mlflow.sklearn
    import onnxruntime
    import xgboost
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import FloatTensorType

    directory.mkdir()
    categorical_frame = JOINED[["brand", *NUMERIC_FEATURES]].astype({"brand": "category"})
    trees = lightgbm.LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1).fit(categorical_frame, Y)
    trees.booster_.save_model(directory / "trees.txt")
    boosted = xgboost.XGBClassifier(n_estimators=10, n_jobs=1, enable_categorical=True)
    joblib.dump(boosted.fit(categorical_frame, Y), directory / "boosted.joblib")
    ridge = Ridge().fit(X, Y)
    joblib.dump(ridge, directory / "ridge.joblib")
    columns = make_column_transformer(("passthrough", NUMERIC_FEATURES))
    linear = make_pipeline(columns, LogisticRegression()).fit(X, Y)
    exported = to_onnx(
        linear, initial_types=[(n, FloatTensorType([None, 1])) for n in NUMERIC_FEATURES]
    )
    (directory / "linear.onnx").write_bytes(exported.SerializeToString())
    input_feed = {name: X[[name]].to_numpy(np.float32) for name in NUMERIC_FEATURES}
    by_class = onnxruntime.InferenceSession(directory / "linear.onnx").run(None, input_feed)[1]
    mlflow.sklearn.save_model(linear, directory / "logged", pip_requirements=[])
    return {
        "trees.txt": trees.predict_proba(categorical_frame)[:, 1],
        "boosted.joblib": boosted.predict_proba(categorical_frame)[:, 1],
        "ridge.joblib": ridge.predict(X),
        "linear.onnx": [row[1] for row in by_class],
        "logged": linear.predict_proba(X)[:, 1],
    }


BATCH = """\
trained_until: earlier
candidates:
  blend:
    kind: scores
    score: pow(p_click, a) * pow(p_buy, b)
    grid: {a: [0.5, 1, 1.5, 2, 3], b: [0, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2]}
    sampling: top_k
  ranker:
    kind: model
    grid: {path: [m/trees.txt, m/boosted.joblib, m/ridge.joblib, m/linear.onnx, m/logged]}
    sampling: top_k
"""


@pytest.mark.services
def test_fifty_grid_candidates_match_fifty_score_tables(tmp_path):
    predictions = save_models(tmp_path / "m")
    pq.write_table(LOG, tmp_path / "log.parquet")
    for name, features in FEATURE_TABLES.items():
        features.to_parquet(tmp_path / f"{name}.parquet")
    settings = {
        "log": {"path": "log.parquet", "items": "shown", "pool": "scored"},
        "metrics": {"click": {"role": "goal"}},
        "production": PRODUCTION,
        "reward_model": {name: f"{name}.parquet" for name in FEATURE_TABLES},
    }
    (tmp_path / "offab.yaml").write_text(yaml.safe_dump(settings))
    (tmp_path / "batches").mkdir()
    (tmp_path / "batches/sweep.yaml").write_text(BATCH)
    assert len(BATCH.splitlines()) <= 15
    command = ["run", str(tmp_path), "--batch", "sweep", "--dry-run", "--json"]
    completed = CliRunner().invoke(app, command, catch_exceptions=False)
    actual = get_estimates(Evaluation(RunResult.model_validate_json(completed.stdout)))

    grid = yaml.safe_load(BATCH)["candidates"]["blend"]["grid"]
    tables = {
        f"ranker[path=m/{name}]": make_table_policy(scores) for name, scores in predictions.items()
    } | {
        f"blend[a={a},b={b}]": make_table_policy(JOINED.p_click**a * JOINED.p_buy**b)
        for a in grid["a"]
        for b in grid["b"]
    }
    production = make_table_policy(JOINED.p_buy, sampling="proportional")
    expected = get_estimates(evaluate(tables, production=production, reward_model=FEATURE_TABLES))
    assert len(actual) == 50
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-6)


@pytest.mark.services
@pytest.mark.filterwarnings("ignore::UserWarning:mlflow")
def test_pyfunc_lambdarank_booster_and_onnx_matrix_models(tmp_path):
    import lightgbm
    import mlflow.pyfunc
    import xgboost
    from mlflow.models import infer_signature
    from skl2onnx import to_onnx

    class Custom(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return (model_input.p_click * (model_input.item_id % 3)).to_frame("score")

    model_input = JOINED[["p_click", "item_id"]].astype({"p_click": "float32", "item_id": "int32"})
    mlflow.pyfunc.save_model(
        tmp_path / "custom",
        python_model=Custom(),
        signature=infer_signature(model_input),
        pip_requirements=[],
    )
    categorical_frame = JOINED[["item_id", *NUMERIC_FEATURES]].astype({"item_id": "category"})
    ranker = lightgbm.LGBMRanker(n_estimators=10, n_jobs=1, verbose=-1)
    ranker.fit(categorical_frame, Y, group=JOINED.groupby("request_id").size())
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(X, Y), 5)
    booster.save_model(tmp_path / "booster.json")
    matrix = X.to_numpy(np.float32)
    ridge = Ridge().fit(matrix, Y)
    (tmp_path / "ridge.onnx").write_bytes(to_onnx(ridge, matrix[:1]).SerializeToString())
    candidates = {
        "pyfunc": make_model_policy(tmp_path / "custom"),
        "lambdarank": make_model_policy(ranker),
        "booster": make_model_policy(tmp_path / "booster.json"),
        "matrix": make_model_policy(tmp_path / "ridge.onnx", features=NUMERIC_FEATURES),
        "unnamed": make_model_policy(tmp_path / "ridge.onnx"),
        "too few": make_model_policy(tmp_path / "booster.json", features=NUMERIC_FEATURES[1:]),
        "formula": make_formula_policy("p_click"),
    }
    predictions = {
        "pyfunc": model_input.p_click * (model_input.item_id % 3),
        "lambdarank": ranker.predict(categorical_frame),
        "booster": booster.inplace_predict(X),
        "matrix": ridge.predict(matrix),
    }
    reasons = get_reasons(assert_matches_score_tables(candidates, predictions))
    assert "List them under `features`" in reasons["unnamed"]
    assert "takes the feature 'thrift'" in reasons["too few"]
