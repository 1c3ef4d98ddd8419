"""What a model's file doesn't record is a setting: each refusal, and the remedy that it names."""

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC

from offab.policies.offab_worker.adapter import ModelOptions
from offab.policies.offab_worker.estimators import adapt_estimator
from offab.policies.offab_worker.models import Ranker
from tests.policies.scoring import add_pool_keys, assert_scores, score_pool

pytestmark = pytest.mark.slow

_rng = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "x": _rng.normal(size=400),
        "views": _rng.poisson(0.7, 400) * 1.0,
        "shop": _rng.choice([10, 20, 30, 40], 400),
    }
)
_logits = ROWS.x - 2 * (ROWS.views == 0) + ROWS.shop.map({10: 2, 20: -1, 30: 1.5, 40: 0})
LABELS = (_rng.logistic(size=400) < _logits).to_numpy() * 1
TEXT_LABELS = np.where(LABELS, "click", "no_click")
POOL = add_pool_keys(ROWS)


def assert_cases(monkeypatch, cases, pool=POOL, **settings):
    """`cases` has a candidate and its expected scores or refusal, by name."""
    candidates = {name: candidate for name, (candidate, _) in cases.items()}
    results = score_pool(monkeypatch, pool, candidates, **settings)
    assert_scores(results, {name: expected for name, (_, expected) in cases.items()})


def test_the_score_is_the_unambiguous_or_declared_output(monkeypatch):
    text = LogisticRegression().fit(ROWS, TEXT_LABELS)
    flags = LogisticRegression().fit(ROWS, LABELS == 1)
    targets = LinearRegression().fit(ROWS, np.c_[LABELS, -ROWS.x])
    forest = RandomForestClassifier(3).fit(ROWS, np.c_[LABELS, ROWS.x > 0])
    margin, text_margin = LinearSVC().fit(ROWS, LABELS), LinearSVC().fit(ROWS, TEXT_LABELS)
    hard = VotingClassifier([("a", LinearSVC())]).fit(ROWS, LABELS)
    cases = {
        "text": ({"model": text}, "outputs 'click', 'no_click'. Set `output`"),
        "click": ({"model": text, "output": "click"}, text.predict_proba(ROWS)[:, 0]),
        "typo": ({"model": text, "output": "clik"}, "no output 'clik'"),
        "flags": ({"model": flags}, flags.predict_proba(ROWS)[:, 1]),
        "false": ({"model": flags, "output": False}, flags.predict_proba(ROWS)[:, 0]),
        "targets": ({"model": targets}, "outputs '0', '1'. Set `output`"),
        "target": ({"model": targets, "output": 0}, targets.predict(ROWS)[:, 0]),
        "forest": ({"model": forest, "output": 0}, forest.predict_proba(ROWS)[0][:, 1]),
        "margin": ({"model": margin}, margin.decision_function(ROWS)),
        "reversed": (
            {"model": text_margin, "output": "click"},
            -text_margin.decision_function(ROWS),
        ),
        "labels": ({"model": hard}, "predicts labels alone"),
        "unknown": ({"model": flags, "types": {"y": "text"}}, "isn't a feature of the model"),
    }
    assert_cases(monkeypatch, cases)


class RuleModel:
    """Records no types."""

    def __init__(self, column, value):
        self.column, self.value = column, value

    def predict(self, frame):
        return (frame[self.column] == self.value) * 1.0


@pytest.mark.parametrize("items_suffix", ["csv", "parquet"])
def test_text_ids_and_codes_in_a_feature_table_reach_the_model_as_text(
    items_suffix, monkeypatch, tmp_path
):
    items = pd.DataFrame({"item_id": list(map(str, range(100, 108))), "on_sale": ["Y", "N"] * 4})
    items.to_csv(tmp_path / "items.csv", index=False)
    items.to_parquet(tmp_path / "items.parquet")
    pool = POOL.assign(item_id=(POOL.item_id + 100).astype(str))
    features = pool.merge(items, how="left")[["item_id", "on_sale"]]
    encoder = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LinearRegression())
    encoder.fit(features, ROWS.x)
    rule = {"model": RuleModel("on_sale", "Y"), "features": ["on_sale"]}
    is_on_sale = features.on_sale == "Y"
    numeric = LinearRegression().fit(features[["item_id"]].astype(int), ROWS.x)
    cases = {
        "encoder": ({"model": encoder}, encoder.predict(features)),
        "numeric": ({"model": numeric}, numeric.predict(features[["item_id"]].astype(int))),
        "id": (
            {"model": RuleModel("item_id", "101"), "features": ["item_id"]},
            pool.item_id == "101",
        ),
        "rule": (rule, "`types: {on_sale: text}`" if items_suffix == "csv" else is_on_sale),
        "typed": (rule | {"types": {"on_sale": "text"}}, is_on_sale),
    }
    reward_model = {"item_features": tmp_path / f"items.{items_suffix}"}
    assert_cases(monkeypatch, cases, pool, reward_model=reward_model)


def test_a_pool_may_mix_typed_and_untyped_files(monkeypatch, tmp_path):
    pool = POOL.assign(code=np.where(POOL.shop == 10, "007", "7"))
    pool.loc[399, "code"] = "other"
    pool[:100].to_csv(tmp_path / "a.csv", index=False)
    pool[100:200].to_parquet(tmp_path / "b.parquet")
    pool[200:].to_csv(tmp_path / "c.csv", index=False)
    linear = LinearRegression().fit(ROWS, LABELS)
    cases = {
        "numbers": ({"model": linear}, linear.predict(ROWS)),
        "text": ({"model": RuleModel("code", "007"), "features": ["code"]}, pool.code == "007"),
    }
    assert_cases(monkeypatch, cases, pool, pool_path=tmp_path)


@pytest.mark.services
@pytest.mark.filterwarnings("ignore:.*gblinear")
def test_xgboost_files_score_as_the_fitted_models(monkeypatch, tmp_path):
    import xgboost

    def save(model, **settings):
        model.save_model(path := tmp_path / f"{id(model)}.json")
        return {"path": path, **settings}

    def train_on_codes(codes):
        matrix = xgboost.DMatrix(
            np.c_[ROWS.x, codes], LABELS, feature_names=["x", "shop"], feature_types=["q", "c"]
        )
        booster = xgboost.train({"objective": "binary:logistic", "nthread": 1}, matrix, 5)
        return booster, booster.predict(matrix)

    options, names = {"n_estimators": 20, "max_depth": 3, "n_jobs": 1}, list(ROWS)
    sparse_rows = scipy.sparse.csr_matrix(ROWS)
    sparse = xgboost.XGBClassifier(**options).fit(sparse_rows, LABELS)
    dense = xgboost.XGBClassifier(**options).fit(ROWS.to_numpy(), LABELS)
    stopped = xgboost.XGBClassifier(**options, early_stopping_rounds=10, learning_rate=1)
    stopped.fit(ROWS[:300], LABELS[:300], eval_set=[(ROWS[300:], LABELS[300:])], verbose=False)
    assert stopped.best_iteration < 15
    softmax = xgboost.XGBClassifier(**options, objective="multi:softmax").fit(ROWS, ROWS.index % 3)
    linear = xgboost.train({"booster": "gblinear", "nthread": 1}, xgboost.DMatrix(ROWS, LABELS), 5)
    raw_codes, raw_scores = train_on_codes(ROWS.shop)
    coded, coded_scores = train_on_codes(ROWS.shop // 10 - 1)
    sparse_scores = sparse.predict_proba(sparse_rows)[:, 1]
    cases = {
        "sparse": (save(sparse, features=names), "Set `missing: 0`"),
        "zero": (save(sparse, features=names, missing=0), sparse_scores),
        "pickled zero": ({"model": sparse, "features": names, "missing": 0}, sparse_scores),
        "nan": (save(sparse, features=names, missing="nan"), sparse.predict_proba(ROWS)[:, 1]),
        "dense": (save(dense, features=names), dense.predict_proba(ROWS)[:, 1]),
        "best": (save(stopped), stopped.predict_proba(ROWS)[:, 1]),
        "two": (
            save(stopped, iterations=2),
            stopped.predict_proba(ROWS, iteration_range=(0, 2))[:, 1],
        ),
        "softmax": (save(softmax, output=2), softmax.predict_proba(ROWS)[:, 2]),
        "gblinear": (save(linear), linear.predict(xgboost.DMatrix(ROWS))),
        "raw codes": (save(raw_codes), raw_scores),
        "unlisted": (save(coded), "`categories: {shop: [10, 20]}`"),
        "listed": (save(coded, categories={"shop": [10, 20, 30, 40]}), coded_scores),
    }
    assert_cases(monkeypatch, cases)


@pytest.mark.services
def test_lightgbm_asks_which_feature_was_an_ordered_category(monkeypatch):
    import lightgbm

    rows = pd.DataFrame({"grade": ROWS.shop // 10 - 1, "views": ROWS.views.clip(0, 3).astype(int)})
    frame = rows.assign(grade=pd.Categorical(rows.grade, [3, 0, 2, 1], ordered=True))
    model = lightgbm.LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=-1).fit(frame, LABELS)
    cases = {
        "ambiguous": ({"model": model}, "`types: {brand: category}`"),
        "declared": ({"model": model, "types": {"grade": "category"}}, model.predict(frame)),
    }
    assert_cases(monkeypatch, cases, add_pool_keys(rows))

    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    adapt_estimator(make_pipeline(model), ModelOptions())
    assert model.get_params()["num_threads"] == 3


@pytest.mark.services
def test_onnx_batches_labels_and_null_integers(monkeypatch, tmp_path):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import FloatTensorType, Int64TensorType

    def save(model, name, tensor_type, **options):
        exported = to_onnx(model, initial_types=[(name, tensor_type)], options=options or None)
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.onnx"
        path.write_bytes(exported.SerializeToString())
        return {"path": path} | ({"features": ["x", "views"]} if name == "input" else {})

    matrix = ROWS[["x", "views"]].to_numpy()
    binary, text = (LogisticRegression().fit(matrix, y) for y in (LABELS, TEXT_LABELS))
    binary_scores, text_scores = (
        binary.predict_proba(matrix)[:, 1],
        text.predict_proba(matrix)[:, 0],
    )
    tensor = save(text, "input", FloatTensorType([None, 2]), zipmap=False)
    pool = POOL.assign(stock=ROWS.views.astype("Int64").mask(ROWS.index == 7))
    filled = pool[["stock"]].fillna(-1).to_numpy(np.int64)
    linear = LinearRegression().fit(filled, LABELS)
    integer = save(linear, "stock", Int64TensorType([None, 1]))
    cases = {
        "batch of 1": (save(binary, "input", FloatTensorType([1, 2])), binary_scores),
        "batch of 7": (save(binary, "input", FloatTensorType([7, 2]), zipmap=False), binary_scores),
        "zipmap": (save(text, "input", FloatTensorType([None, 2])), "'click', 'no_click'"),
        "tensor": (tensor, "'click', 'no_click'"),
        "click": (tensor | {"output": "click"}, text_scores),
        "null": (integer, "`missing: {stock: -1}`"),
        "filled": (integer | {"missing": {"stock": -1}}, linear.predict(filled)),
        "fraction": (save(linear, "x", Int64TensorType([None, 1])), "type int64 can't hold"),
    }
    assert_cases(monkeypatch, cases, pool)


@pytest.mark.services
@pytest.mark.parametrize("value", [0.0, -999.0])
@pytest.mark.parametrize("is_missing_to_xgboost", [False, True])
def test_xgboost_takes_the_missing_setting_as_it_did_in_training(
    tmp_path, value, is_missing_to_xgboost
):
    xgboost = pytest.importorskip("xgboost")
    rows = ROWS.mask(np.random.default_rng(1).random(ROWS.shape) < 0.2)
    filled_rows = rows.fillna(value)
    model = xgboost.XGBClassifier(
        n_estimators=10, n_jobs=1, missing=value if is_missing_to_xgboost else np.nan
    ).fit(filled_rows, LABELS)
    model.save_model(tmp_path / "model.json")
    joblib.dump(model, tmp_path / "model.joblib")
    columns = {name: rows[name].to_numpy() for name in rows}
    for file_name in ("model.json", "model.joblib"):
        ranker = Ranker(str(tmp_path / file_name), ModelOptions(missing=value))
        ranker.resolve_types(columns)
        expected = model.predict_proba(filled_rows)[:, 1]
        assert ranker.compute_scores(columns) == pytest.approx(expected, abs=1e-6)
