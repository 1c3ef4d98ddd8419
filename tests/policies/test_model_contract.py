"""Real models over random schemas, in every format: offab's scores equal the library's own.

OFFAB_TEST_SEEDS sets the number of schemas.
"""

import os

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from threadpoolctl import threadpool_limits

from tests.policies.scoring import add_pool_keys, assert_scores, score_pool

pytestmark = [pytest.mark.services, pytest.mark.filterwarnings("ignore")]
TRAINING_ROWS, VALIDATION_ROWS, POOL_ROWS = 400, 100, 240
# The last value of each list is unseen in training.
CATEGORIES = [
    ["acme", "b b", "ünï", "zed", "new"],
    ["10", "9", "100", "25", "11"],
    ["007", "7", "070", "1.10", "1.1", "08"],
    ["Y", "N", "U"],
    ["1", "2", "3", "other", "4"],
    [10, 20, 30, 40, 50],
    [1, 2, 3, 4, 5],
    [2**60 + 1, 2**60 + 2, 2**60 + 3, 2**60 + 4],
]


@pytest.fixture(autouse=True)
def limit_threads():
    """OpenMP's threads busy-wait, which is slow on a shared machine."""
    import lightgbm  # noqa: F401
    import xgboost  # noqa: F401

    with threadpool_limits(1):
        yield


def make_rows(rng):
    """Return features in a random schema, their labels, and the categories seen in training."""
    row_count, first_pool_row = TRAINING_ROWS + POOL_ROWS, TRAINING_ROWS
    columns = {
        "price": rng.normal(size=row_count),
        "page views": rng.poisson(0.7, row_count),
        "is_new": rng.random(row_count) < 0.5,
    }
    logits = columns["price"] - (columns["page views"] == 0) + columns["is_new"]
    columns["price"][rng.random(row_count) < rng.choice([0, 0.1])] = np.nan
    vocabularies = {}
    for number, index in enumerate(rng.choice(len(CATEGORIES), 3, replace=False)):
        values, name = (
            CATEGORIES[index],
            f"category {index}" if number == 1 else f"category_{index}",
        )
        codes = rng.integers(len(values) - 1, size=row_count)
        codes[first_pool_row:][rng.random(POOL_ROWS) < 0.02] = len(values) - 1
        logits = logits + 2 * rng.normal(size=len(values))[codes]
        column = pd.Series(pd.array(values)[codes])
        column = column.astype("str") if isinstance(values[0], str) else column
        columns[name] = column.mask(rng.random(row_count) < rng.choice([0, 0.1]))
        vocabularies[name] = rng.permutation(np.array(values[:-1], object)).tolist()
    rows = pd.DataFrame(columns)[rng.permutation(list(columns))]
    labels = (rng.logistic(size=row_count) < logits - np.median(logits)).astype(int)
    return rows, labels, vocabularies


def to_categorical(rows, vocabularies, ordered_names=()):
    def convert(name):
        codes = pd.Index(vocabularies[name]).get_indexer(rows[name].astype(object))
        return pd.Categorical.from_codes(codes, vocabularies[name], name in ordered_names)

    return rows.assign(**{name: convert(name) for name in vocabularies})


def train_boosted_models(rows, labels, vocabularies, rng, directory):
    """Yield the file name and the library's scores of each LightGBM and XGBoost model."""
    import lightgbm
    import xgboost

    frame = to_categorical(rows, vocabularies)
    train, pool = frame[:TRAINING_ROWS], frame[TRAINING_ROWS:]
    split = TRAINING_ROWS - VALIDATION_ROWS
    fit_rows, validation = (train[:split], labels[:split]), (train[split:], labels[split:])
    light = {"n_estimators": 30, "verbose": -1, "n_jobs": 1, "min_data_per_group": 5}
    extreme = {"n_estimators": 30, "enable_categorical": True, "n_jobs": 1, "max_depth": 3}

    stopping = [lightgbm.early_stopping(5, verbose=False)]
    model = lightgbm.LGBMClassifier(learning_rate=0.7, **light)
    model.fit(*fit_rows, eval_set=[validation], callbacks=stopping)
    model.booster_.save_model(directory / "lightgbm.txt")
    joblib.dump(model, directory / "lightgbm.joblib")
    joblib.dump(model.booster_, directory / "lightgbm-booster.joblib")
    for name in ("lightgbm.txt", "lightgbm.joblib", "lightgbm-booster.joblib"):
        yield name, model.predict_proba(pool)[:, 1]

    ordered = to_categorical(rows, vocabularies, [rng.choice(list(vocabularies))])
    ranker = lightgbm.LGBMRanker(**light)
    ranker.fit(ordered[:TRAINING_ROWS], labels, group=[10] * (TRAINING_ROWS // 10))
    ranker.booster_.save_model(directory / "ordered.txt")
    yield "ordered.txt", ranker.predict(ordered[TRAINING_ROWS:])

    model = xgboost.XGBClassifier(early_stopping_rounds=5, learning_rate=1, **extreme)
    model.fit(*fit_rows, eval_set=[validation], verbose=False)
    joblib.dump(model, directory / "xgboost.joblib")
    model.save_model(directory / "xgboost.json")
    model.save_model(directory / "xgboost.ubj")
    for name in ("xgboost.joblib", "xgboost.json", "xgboost.ubj"):
        yield name, model.predict_proba(pool)[:, 1]

    members = [("a", lightgbm.LGBMClassifier(**light)), ("b", xgboost.XGBClassifier(**extreme))]
    for name, wrapper in {
        "integer-categories": lightgbm.LGBMClassifier(**light),
        "calibrated": CalibratedClassifierCV(members[0][1], cv=2),
        "search": GridSearchCV(members[1][1], {"max_depth": [2]}, cv=2),
        "voting": VotingClassifier(members, voting="soft"),
        "pipeline": make_pipeline(members[0][1]),
        "histogram": HistGradientBoostingClassifier(max_iter=10),
    }.items():
        indices = [i for i, column in enumerate(rows) if column in (*vocabularies, "page views")]
        options = {"categorical_feature": indices} if name == "integer-categories" else {}
        joblib.dump(wrapper.fit(train, labels, **options), directory / f"{name}.joblib")
        yield f"{name}.joblib", wrapper.predict_proba(pool)[:, 1]


def train_pipelines(rows, labels, vocabularies, directory):
    """Yield the file name and the library's scores of each scikit-learn pipeline."""
    import mlflow.sklearn

    names, numeric_names = list(vocabularies), ["price", "page views"]
    frame = rows.assign(
        **{name: rows[name].astype(object).where(rows[name].notna(), np.nan) for name in names}
    )
    train, pool = frame[:TRAINING_ROWS], frame[TRAINING_ROWS:]
    one_hot = OneHotEncoder(handle_unknown="ignore")
    ordinal = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    imputed = make_pipeline(SimpleImputer(strategy="most_frequent"), ordinal)
    scaled = (make_pipeline(SimpleImputer(), StandardScaler()), numeric_names)

    columns = make_column_transformer((one_hot, names), scaled, remainder="passthrough")
    classifier = make_pipeline(columns, LogisticRegression()).fit(train, labels)
    joblib.dump(classifier, directory / "one-hot.joblib")
    mlflow.sklearn.save_model(
        classifier, directory / "mlflow", pip_requirements=[], serialization_format="cloudpickle"
    )
    for name in ("one-hot.joblib", "mlflow"):
        yield name, classifier.predict_proba(pool)[:, 1]

    columns = make_column_transformer(*[(imputed, [name]) for name in names], scaled)
    regressor = make_pipeline(columns, Ridge()).fit(train, labels)
    joblib.dump(regressor, directory / "ordinal.joblib")
    yield "ordinal.joblib", regressor.predict(pool)


def export_onnx_models(rows, labels, vocabularies, directory):
    """Return the settings that fill nulls as in training, and ONNX Runtime's scores by file."""
    import onnxruntime
    from skl2onnx import to_onnx
    from skl2onnx.common import data_types

    # The converter alters a name with a space.
    names = [name for name in vocabularies if " " not in name]
    missing = {n: "none" if isinstance(vocabularies[n][0], str) else -1 for n in names}
    frame = rows[["price", *names]].fillna(missing | {"price": 0}).astype({"price": "float32"})
    frame = frame.astype({name: object if missing[name] == "none" else "int64" for name in names})
    tensor_types = {
        "f": data_types.FloatTensorType,
        "i": data_types.Int64TensorType,
        "O": data_types.StringTensorType,
    }
    inputs = [(name, tensor_types[frame[name].dtype.kind]([None, 1])) for name in frame]
    encoders = [(OneHotEncoder(handle_unknown="ignore"), [name]) for name in names]
    columns = make_column_transformer(*encoders, remainder="passthrough")
    model = make_pipeline(columns, LogisticRegression()).fit(frame[:TRAINING_ROWS], labels)
    feed = {name: frame[[name]][TRAINING_ROWS:].to_numpy() for name in frame}
    for name, has_zipmap in (("zipmap.onnx", True), ("tensor.onnx", False)):
        exported = to_onnx(model, initial_types=inputs, options={"zipmap": has_zipmap})
        (directory / name).write_bytes(exported.SerializeToString())
    scores = onnxruntime.InferenceSession(directory / name).run(None, feed)[1][:, 1]
    return {"missing": missing | {"price": 0}}, {"zipmap.onnx": scores, "tensor.onnx": scores}


@pytest.mark.parametrize("seed", range(int(os.environ.get("OFFAB_TEST_SEEDS", 2))))
def test_scores_equal_the_librarys_own(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    rng = np.random.default_rng(seed)
    rows, labels, vocabularies = make_rows(rng)
    labels = labels[:TRAINING_ROWS]
    expected = dict(train_boosted_models(rows, labels, vocabularies, rng, tmp_path))
    expected |= train_pipelines(rows, labels, vocabularies, tmp_path)
    candidates = {name: {"path": tmp_path / name} for name in expected}
    settings, onnx_scores = export_onnx_models(rows, labels, vocabularies, tmp_path)
    candidates |= {name: {"path": tmp_path / name, **settings} for name in onnx_scores}

    pool = add_pool_keys(rows[TRAINING_ROWS:].reset_index(drop=True))
    pool.to_parquet(tmp_path / "pool.parquet")
    pool.to_csv(tmp_path / "pool.csv", index=False)
    for file_name in ("pool.parquet", "pool.csv"):
        results = score_pool(monkeypatch, pool, candidates, tmp_path / file_name)
        assert_scores(results, expected | onnx_scores)
