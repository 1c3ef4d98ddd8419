"""Users' rows and secrets are shown to whoever runs a batch, and aren't stored with its result."""

import json

import pandas as pd
import pytest

from offab import InputError
from offab.config.parameters import mask_secrets, resolve_parameters
from offab.config.policies import PythonPolicy
from offab.pipeline.stage_policies import compute_policy_version
from tests.dags.builders import edit_yaml
from tests.pipeline.shop import LOG
from tests.pipeline.shop_project import DAY, make_command_runner, write_shop_project

USER, LITERAL_KEY, VARIABLE_KEY = "private-user", "literal-secret", "variable-secret"
FUNCTIONS = """
import pandas as pd

def score(contexts, positions, rng, api_key, headers, scale):
    assert api_key.startswith("literal") and scale == 0.5
    assert headers["Authorization"].startswith("Bearer variable")
    return pd.read_parquet("b.parquet").merge(contexts)

def look_up(contexts, positions, rng, api_key):
    raise KeyError((api_key, max(contexts["user_id"])))
"""


@pytest.fixture
def run_offab(monkeypatch, capsys):
    return make_command_runner(monkeypatch, capsys)


@pytest.fixture
def shop(tmp_path):
    """User 0 has the id USER everywhere but in the table of the candidate `w`."""
    write_shop_project(tmp_path)
    for name in ("log", "a", "b"):
        table = pd.read_parquet(path := tmp_path / f"{name}.parquet")
        table.assign(user_id=table.user_id.astype(str).replace("0", USER)).to_parquet(path)
    edit_yaml(tmp_path / "offab.yaml", {"store": {"keep_work_days": 0}})
    return tmp_path


def read_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_store_and_export_hold_no_user_id_or_secret(shop, run_offab, monkeypatch):
    monkeypatch.setenv("RANKER_KEY", VARIABLE_KEY)
    monkeypatch.setenv("SCALE", "0.5")
    (shop / "ranker.py").write_text(FUNCTIONS)
    function = {"kind": "python", "sampling": "softmax"}
    parameters = {
        "api_key": LITERAL_KEY,
        "headers": {"Authorization": "Bearer ${RANKER_KEY}"},
        "scale": "${SCALE}",
    }
    candidates = {
        "remote": function | {"callable": "ranker:score", "parameters": parameters},
        "raises": function
        | {"callable": "ranker:look_up", "parameters": {"api_key": "${RANKER_KEY}"}},
        "w": {"kind": "scores", "path": "w.parquet", "sampling": "softmax"},
    }
    batch = {"trained_until": "earlier", "candidates": candidates}
    (shop / "batches/x.yaml").write_text(json.dumps(batch))
    output = run_offab("run", shop, "--batch", "x", "--date", DAY, "--json")
    result = json.loads(output)
    messages = {row["candidate"]: row["reasons"][0]["message"] for row in result["decisions"]}
    assert USER in messages["w"] and f"('***', '{USER}')" in messages["raises"]
    assert result["queue"]["queued"] == ["remote"]
    assert LITERAL_KEY not in output and VARIABLE_KEY not in output

    run_offab("export", shop, "--out", shop / ".offab/export", "--format", "csv")
    stored = read_files(shop / ".offab")
    assert b"it raised KeyError (ranker.py, line" in stored and b"${SCALE}" in stored
    assert [text for text in (USER, LITERAL_KEY, VARIABLE_KEY) if text.encode() in stored] == []


def test_failure_record_holds_no_sample_row(shop, run_offab):
    LOG.iloc[[*range(len(LOG)), 0]].assign(user_id=USER).to_parquet(shop / "log.parquet")
    assert USER in run_offab("run", shop, "--batch", "x", "--date", DAY, status=2)
    stored = read_files(shop / ".offab")
    assert b"are duplicates" in stored and USER.encode() not in stored


def test_variables_are_parsed_like_yaml_unless_they_are_secrets(monkeypatch):
    monkeypatch.setenv("VALUE", "123456")
    parameters = {"size": ["${VALUE}"], "token": "${VALUE}", "template": "$${user} ${VALUE}"}
    expected = {"size": [123456], "token": "123456", "template": "${user} 123456"}
    assert resolve_parameters(parameters) == expected
    with pytest.raises(InputError, match="variable UNSET_NAME, which isn't set"):
        resolve_parameters({"size": "${UNSET_NAME}"})


def test_only_secrets_are_masked():
    public = {"max_tokens": 5, "author": "x", "key": "price", "use_auth": True, "token": "${NAME}"}
    secret = {"apiKey": "a", "credentials": {"user": "b"}, "url": "https://host/?q=1&token=c"}
    masked = {"apiKey": "***", "credentials": {"user": "***"}, "url": "https://host/?q=1&token=***"}
    settings = {"secret": {"kind": "python", "parameters": public | secret}}
    assert mask_secrets(settings) == {"secret": {"kind": "python", "parameters": public | masked}}


def test_version_follows_a_variable_unless_it_is_a_secret(tmp_path, monkeypatch):
    parameters = {"scale": "${SCALE}", "api_key": "${KEY}"}
    policy = PythonPolicy(kind="python", callable="ranker:score", parameters=parameters)
    versions = []
    for scale, key in (("1", "old"), ("1", "rotated"), ("2", "rotated")):
        monkeypatch.setenv("SCALE", scale)
        monkeypatch.setenv("KEY", key)
        versions.append(compute_policy_version(policy, tmp_path))
    assert versions[0] == versions[1] != versions[2]
