import pytest

from offab.config.base import validate_settings
from offab.config.batch import Batch
from offab.config.yaml_files import read_yaml
from offab.errors import InputError
from offab.pipeline.stage_policies import compute_policy_version


def load_policy(directory, declaration):
    file = directory / "batch.yaml"
    file.write_text(f"candidates:\n  a: {{kind: uniform, {declaration}}}\n")
    return validate_settings(Batch, read_yaml(file), str(file)).candidates["a"]


def test_tags_hold_numbers_and_ids_and_change_no_version(tmp_path):
    policy = load_policy(tmp_path, "tags: {ndcg: 0.31, k: 20, rate: 1e-3, run: 1234e5, id: 007}")
    assert policy.tags == {"ndcg": 0.31, "k": 20, "rate": 0.001, "run": "1234e5", "id": "007"}
    assert type(policy).model_validate_json(policy.model_dump_json()) == policy
    assert compute_policy_version(policy, tmp_path) == compute_policy_version(
        load_policy(tmp_path, ""), tmp_path
    )


@pytest.mark.parametrize("value", ["[1, 2]", "null", "'postgresql://ana:hunter2@db/runs'"])
def test_an_invalid_tag_is_named(tmp_path, value):
    with pytest.raises(InputError, match=r"tags\.source") as raised:
        load_policy(tmp_path, f"tags: {{source: {value}}}")
    assert "hunter2" not in str(raised.value)


def test_a_yaml_error_has_its_line_number_in_its_first_line(tmp_path):
    with pytest.raises(InputError) as raised:
        load_policy(tmp_path, "tags: [")
    assert "(line 2, column 29)" in str(raised.value).splitlines()[0]
