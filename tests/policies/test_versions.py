"""A candidate's version changes with what is run, and with nothing else."""

from contextlib import ExitStack
from pathlib import Path

import fsspec
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from offab.config.policies import ModelPolicy, PythonPolicy
from offab.pipeline.stage_policies import compute_policy_version
from offab.policies.model_files import fetch_model
from offab.policies.process import WorkerManager
from offab.sources.files import find_files
from offab.sources.inventory import compute_content_digest
from offab.storage.files import compute_digest
from tests.policies.ranking import JOINED, evaluate
from tests.policies.scoring import start_in_process_worker


def write_files(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def make_model_policy(path):
    return ModelPolicy(kind="model", path=str(path), sampling="top_k")


def test_a_functions_version_follows_the_modules_that_it_imports(tmp_path):
    policy = PythonPolicy(kind="python", callable="models.rerank:recommend")
    write_files(tmp_path, {"models/rerank.py": "import numpy", "models/__init__.py": '"""Doc."""'})
    # A function without helpers keeps the version that earlier releases gave it.
    settings = [("callable", policy.callable), ("kind", "python")]
    digests = [compute_content_digest("models/rerank.py", tmp_path)]
    assert compute_policy_version(policy, tmp_path) == compute_digest(settings, digests)[:10]

    source = "def recommend():\n    from . import boost"
    write_files(tmp_path, {"models/rerank.py": source, "models/boost.py": "from rules import A"})
    versions = []
    for name, content in [("rules.py", "A = 1"), ("unused.py", "A = 2"), ("rules.py", "A = 2")]:
        write_files(tmp_path, {name: content})
        versions.append(compute_policy_version(policy, tmp_path))
    assert versions[0] == versions[1] != versions[2]


def test_a_pickled_models_version_follows_the_module_of_its_class(tmp_path):
    (tmp_path / "ranker.pickle").write_bytes(b"cinhouse\nRanker\n(tR.")
    source = "class Ranker:\n    feature_names_in_ = ['x']\n    def predict(self, frame): return "
    versions = set()
    for result in ("frame.x", "-frame.x"):
        write_files(tmp_path, {"inhouse.py": source + result})
        versions.add(compute_policy_version(make_model_policy("ranker.pickle"), tmp_path))
    assert len(versions) == 2


def test_a_remote_mlflow_model_is_copied_with_its_hidden_files(tmp_path):
    write_files(tmp_path, {"m/MLmodel": "", "m/code/rules/__init__.py": "BOOST = 1"})
    url = f"memory://{tmp_path.name}/model"
    fsspec.filesystem("memory").put(str(tmp_path / "m"), url, recursive=True)
    with ExitStack() as stack:
        copy = Path(fetch_model(url, find_files(url, tmp_path), tmp_path, stack))
        assert (copy / "code/rules/__init__.py").read_text() == "BOOST = 1"


@pytest.mark.services
def test_an_onnx_models_version_follows_its_external_weights(tmp_path):
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    versions, path = set(), tmp_path / "ranker.onnx"
    for weight in (1, -1):
        graph = helper.make_graph(
            [helper.make_node("MatMul", ["x", "weight"], ["score"])],
            "ranker",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, 1])],
            [helper.make_tensor_value_info("score", TensorProto.FLOAT, [None, 1])],
            [numpy_helper.from_array(np.array([[weight]], np.float32), "weight")],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
        (tmp_path / "weights.bin").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
        versions.add(compute_policy_version(make_model_policy(path.name), tmp_path))
    assert len(versions) == 2

    url = f"memory://{tmp_path.name}/ranker.onnx"
    fsspec.filesystem("memory").put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    with ExitStack() as stack:
        copy = Path(fetch_model(url, find_files(url, tmp_path), tmp_path, stack))
        assert copy.with_name("weights.bin").exists()


@pytest.mark.services
@pytest.mark.filterwarnings("ignore")
def test_an_mlflow_alias_has_the_version_of_the_model_that_it_names(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(WorkerManager, "start_worker", start_in_process_worker)
    import mlflow.sklearn

    client = mlflow.MlflowClient(uri, uri)
    client.create_registered_model("ranker")
    for slope in (1, -1):
        model = LinearRegression().fit(JOINED[["p_click"]], slope * JOINED.p_click)
        mlflow.sklearn.save_model(model, tmp_path / f"v{slope}", pip_requirements=[])
        client.create_model_version("ranker", str(tmp_path / f"v{slope}"))
    client.set_registered_model_alias("ranker", "challenger", 1)
    policy = make_model_policy("models:/ranker@challenger")
    [decision] = evaluate({"a": policy.model_dump(exclude_defaults=True)}).result.decisions
    first, second = (
        compute_policy_version(make_model_policy(f"models:/ranker/{number}"), tmp_path)
        for number in (1, 2)
    )
    assert decision.version == first != second
    client.set_registered_model_alias("ranker", "challenger", 2)
    assert compute_policy_version(policy, tmp_path) == second
