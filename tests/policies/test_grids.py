import time

import pytest
import yaml

from offab import InputError
from offab.config.base import validate_settings
from offab.config.batch import Batch
from offab.config.policies import ExpressionPolicy, MalformedPolicy
from offab.config.yaml_files import read_yaml

BLEND = {"kind": "scores", "score": "p_click * pow(p_buy, alpha)", "sampling": "softmax"}
VALID_POLICY = {"kind": "uniform"}


def load_candidates(tmp_path, **candidates):
    file = tmp_path / "batch.yaml"
    file.write_text(yaml.safe_dump({"candidates": candidates}, sort_keys=False))
    return validate_settings(Batch, read_yaml(file), file.name)


def test_a_grid_varies_settings_and_names_in_the_expression(tmp_path):
    batch = load_candidates(
        tmp_path, blend=BLEND | {"grid": {"alpha": [0.5, 1], "temperature": [2]}}
    )
    assert list(batch.candidates) == [
        "blend[alpha=0.5,temperature=2]",
        "blend[alpha=1,temperature=2]",
    ]
    name = "blend[alpha=0.5,temperature=2]"
    policy, variant = batch.candidates[name], batch.variants[name]
    assert isinstance(policy, ExpressionPolicy)
    assert (policy.parameters, policy.temperature) == ({"alpha": 0.5}, 2)
    assert (policy.key, policy.can_leak) == (["request_id"], True)
    assert (variant.sweep, variant.parameters) == ("blend", {"alpha": 0.5, "temperature": 2})


def test_an_expanded_batch_round_trips_through_json(tmp_path):
    rule = {"kind": "python", "callable": "a:b", "pool": True, "parameters": {"top": [1, "007"]}}
    batch = load_candidates(
        tmp_path,
        blend=BLEND | {"grid": {"alpha": [0.5, 1]}},
        rule=rule | {"grid": {"mode": ["fast", True]}},
        ranker={"kind": "model", "sampling": "top_k", "grid": {"path": ["a.onnx", "b.txt"]}},
        table=BLEND | {"path": "t.parquet", "parameters": {"alpha": 2}},
        broken={"kind": "uniform", "itmes": [1]},
    )
    assert Batch.model_validate_json(batch.model_dump_json()) == batch
    assert batch.candidates["rule[mode=true]"].parameters == {"top": [1, "007"], "mode": True}
    assert batch.variants["ranker[path=b.txt]"].parameters == {"path": "b.txt"}
    assert batch.candidates["table"].can_leak


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        ({"kind": "uniform", "itmes": [1]}, "Did you mean 'items'"),
        ({"kind": "score"}, "a policy needs a kind"),
        ({"kind": "scores", "sampling": "top_k"}, "or a formula over log.pool"),
        ("models/a.parquet", "a policy needs a kind"),
        (BLEND | {"grid": {"alpah": [1]}}, "under grid. Did you mean 'alpha'"),
        (BLEND | {"grid": {"alpha": 1}}, "a list of values"),
        (BLEND | {"grid": {"alpha": []}}, "a list of values"),
        (BLEND | {"grid": {"alpha": [1, 1]}}, "twice"),
        (BLEND | {"grid": {"temperature": [-1]}}, "greater than 0"),
        (BLEND | {"key": ["user_id"]}, "is keyed by request"),
        ({"kind": "python", "callable": "a:b", "pool": "maybe"}, "boolean"),
        ({"kind": "scores", "path": "s3://me:hunter2@bucket/a"}, "holds a password"),
        (
            {"kind": "python", "callable": "a:b", "parameters": {"a": ["db://me:hunter2@host"]}},
            "holds a password",
        ),
        ({"kind": "python", "callable": "a:b", "grid": {"a": ["db://me:hunter2@h"]}}, "password"),
    ],
)
def test_a_malformed_declaration_does_not_invalidate_its_batch(tmp_path, declaration, cause):
    batch = load_candidates(tmp_path, bad=declaration, good=VALID_POLICY)
    bad, good = batch.candidates.values()
    assert isinstance(bad, MalformedPolicy) and not isinstance(good, MalformedPolicy)
    assert cause in bad.error
    assert "hunter2" not in batch.model_dump_json()
    with pytest.raises(InputError, match=f"batch.yaml: candidates.bad.*{cause}"):
        load_candidates(tmp_path, bad=declaration)


def test_a_grid_over_the_limit_is_rejected_before_it_is_expanded(tmp_path):
    grid = {name: list(range(100)) for name in "abcdef"}
    start = time.process_time()
    with pytest.raises(InputError, match="not 1,000,000,000,001, counting each point"):
        load_candidates(
            tmp_path, huge=BLEND | {"score": "a+b+c+d+e+f", "grid": grid}, good=VALID_POLICY
        )
    assert time.process_time() - start < 1
