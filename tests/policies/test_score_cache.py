"""Which models' scores are reused, and what a pool's key depends on."""

import io
from datetime import date
from decimal import Decimal
from zipfile import ZipFile

import joblib
import numpy as np
import pyarrow as pa
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from offab.config.policies import ModelPolicy
from offab.policies.offab_worker import provenance
from offab.policies.offab_worker.adapter import ModelOptions
from offab.policies.offab_worker.arrays import unpack_array
from offab.policies.offab_worker.features import TEXT
from offab.policies.offab_worker.models import Ranker
from offab.policies.process import WorkerManager, pack_table
from offab.policies.score_cache import ScoreCache
from offab.policies.scorers.model_inputs import _convert_column
from tests.policies.ranking import JOINED

X, Y = JOINED[["price", "p_click"]][:200], JOINED.clicked[:200]
FEATURES = pa.table({"x": np.random.default_rng(0).random(40)})


def score_table(content, features, predict, model_digest="model"):
    """Return the scores of pools of 4 rows, the reused count, and the cache's new content."""
    sink = io.BytesIO()
    with ZipFile(sink, "w") as writer:
        cache = ScoreCache(content and ZipFile(io.BytesIO(content)), lambda: writer)
        offsets = np.arange(0, len(features) + 1, 4)
        scores = cache.compute_scores(model_digest, predict, features, offsets, (0, 9))
    return scores, cache.reused_count, sink.getvalue()


def predict_double(features):
    return features["x"].to_numpy() * 2


def predict_zero(features):
    return np.zeros(len(features))


def test_only_pools_with_the_same_model_and_rows_are_reused():
    *_, content = score_table(None, FEATURES, predict_double)
    changed = FEATURES.take([*range(8, 40), 1, 0, 2, 3, 4, 5, 6, 6])
    scores, reused_count, _ = score_table(content, changed, predict_double)
    assert reused_count == 32 and (scores == predict_double(changed)).all()
    assert score_table(content, FEATURES, predict_double, "retrained")[1] == 0


@pytest.mark.parametrize(
    "values",
    [
        pa.array([0.0, -0.0, None, np.nan, 5e-324]),
        pa.array([0, None, 1], pa.float32()),
        pa.array([0, None, 2**63], pa.uint64()),
        pa.array([False, None, True]),
        pa.array(["", None, "7", "07", "7 "]),
        pa.array([b"\xff", None, b""]),
        pa.array([2**62, None, 2**62 + 1]).dictionary_encode(),
        pa.array([date(1970, 1, 1), None]),
        pa.array([0, None, 1], pa.timestamp("ns", "UTC")),
        pa.array([Decimal("0.1"), None, Decimal("0.2")]),
    ],
    ids=lambda values: str(values.type),
)
def test_distinct_values_have_distinct_keys(values):
    table = pa.table({"x": values.take(np.repeat(range(len(values)), 4))})
    for index in range(len(values)):
        *_, content = score_table(None, table.slice(4 * index, 4), predict_zero)
        assert score_table(content, table, predict_zero)[1] == 4


@pytest.mark.parametrize("row_count", [2, 3])
def test_boolean_as_text_is_independent_of_nulls_in_other_rows(row_count):
    column = _convert_column(pa.chunked_array([[True, False, None][:row_count]]), "text")
    values = unpack_array(pack_table(pa.table({"x": column}))["columns"]["x"])
    assert TEXT.convert("x", values, "none").tolist() == ["True", "False", "none"][:row_count]


def test_model_that_depends_on_its_whole_batch_is_not_reused():
    def predict_centered(features):
        return predict_double(features) - predict_double(features).mean()

    assert not ZipFile(io.BytesIO(score_table(None, FEATURES, predict_centered)[2])).namelist()


def test_scores_that_the_model_no_longer_gives_are_discarded():
    *_, content = score_table(None, FEATURES, predict_zero)
    scores, reused_count, _ = score_table(content, FEATURES, predict_double)
    assert reused_count == 0 and (scores == predict_double(FEATURES)).all()


def describe_model(path, model=None, **options):
    if model is not None:
        joblib.dump(model, path)
    ranker = Ranker(str(path), ModelOptions(**options))
    ranker.resolve_types({name: JOINED[name].to_numpy() for name in ranker.features})
    return ranker.describe_dependencies()


def add_exchange_rate(frame):
    return frame


class CustomModel(LogisticRegression):
    pass


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "is_reusable"),
    [
        (GradientBoostingClassifier(n_estimators=2), True),
        (HistGradientBoostingClassifier(max_iter=2), True),
        (RandomForestClassifier(2), True),
        (make_pipeline(StandardScaler(), MLPClassifier(2, max_iter=1)), True),
        (make_pipeline(FunctionTransformer(np.log1p), LogisticRegression()), True),
        (
            make_pipeline(
                make_column_transformer((OneHotEncoder(), ["price"])), LogisticRegression()
            ),
            True,
        ),
        (make_pipeline(FunctionTransformer(add_exchange_rate), LogisticRegression()), False),
        (CustomModel(), False),
    ],
)
def test_model_with_user_code_is_not_reusable(tmp_path, model, is_reusable):
    assert bool(describe_model(tmp_path / "model.joblib", model.fit(X, Y))) == is_reusable


def test_dependencies_include_the_file_the_options_and_the_installed_packages(
    tmp_path, monkeypatch
):
    path, model = tmp_path / "model.joblib", LogisticRegression().fit(X, Y)
    descriptions = [describe_model(path, model), describe_model(path, output="False")]
    assert describe_model(tmp_path / "copy.joblib", model) == descriptions[0]
    descriptions.append(describe_model(path, model.fit(X, ~Y)))
    (tmp_path / "numpy-9.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    provenance.describe_environment.cache_clear()
    descriptions.append(describe_model(path))
    provenance.describe_environment.cache_clear()
    assert len(set(descriptions)) == 4


@pytest.mark.services
def test_boosting_libraries_onnx_and_mlflow_are_reusable(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import lightgbm
    import mlflow.sklearn
    import skl2onnx
    import xgboost

    models = {
        "lightgbm.txt": lightgbm.LGBMClassifier(n_estimators=2, verbose=-1).fit(X, Y),
        "xgboost.json": xgboost.XGBClassifier(n_estimators=2).fit(X, Y),
    }
    models["lightgbm.txt"].booster_.save_model(tmp_path / "lightgbm.txt")
    models["xgboost.json"].save_model(tmp_path / "xgboost.json")
    for name, model in models.items():
        assert describe_model(tmp_path / name) and describe_model(tmp_path / "m.joblib", model)
    linear = LogisticRegression().fit(X, Y)
    graph = skl2onnx.to_onnx(linear, X.to_numpy("f4"))
    (tmp_path / "linear.onnx").write_bytes(graph.SerializeToString())
    assert describe_model(tmp_path / "linear.onnx", features=list(X))
    mlflow.sklearn.save_model(
        linear, tmp_path / "saved", pip_requirements=[], serialization_format="pickle"
    )
    assert describe_model(tmp_path / "saved")

    # Whether this model needs `missing` depends on every row of the pool.
    with_nulls = X.mask(np.random.default_rng(0).random(X.shape) < 0.3).to_numpy()
    unnamed = xgboost.XGBClassifier(n_estimators=5).fit(with_nulls, Y)
    assert not describe_model(tmp_path / "m.joblib", unnamed, features=list(X))
    assert describe_model(tmp_path / "m.joblib", features=list(X), missing=np.nan)


@pytest.mark.services
def test_worker_is_leased_again_only_if_its_holder_allows_it(tmp_path):
    workers, processes = WorkerManager(), []
    policy = ModelPolicy(kind="model", path="model.joblib", sampling="top_k")
    for is_reusable in (True, False, True):
        with workers.lease_worker(tmp_path, policy, "model") as lease:
            lease.is_reusable = is_reusable
            processes.append(lease.worker.process)
    assert processes[0] is processes[1] is not processes[2]
    assert processes[1].returncode is not None and processes[2].poll() is None
    workers.stop()
    assert processes[2].returncode is not None
