import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from offab.cli import app

OPEN_BANDIT = Path(__file__).parents[1] / "include" / "projects" / "open-bandit"


@pytest.fixture
def project(tmp_path):
    skipped = shutil.ignore_patterns("data", ".offab")
    directory = shutil.copytree(OPEN_BANDIT, tmp_path / "open-bandit", ignore=skipped)
    (directory / "data").mkdir()
    return directory


def run(project):
    arguments = ["run", str(project), "--batch", "baselines", "--json"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return json.loads(result.stdout)


def get_estimates(result, candidate):
    return {
        estimate["estimator"]: estimate["value"]
        for estimate in result["estimates"]
        if estimate["candidate"] == candidate
    }


def get_verdicts(result):
    return {decision["candidate"]: decision["verdict"] for decision in result["decisions"]}


@pytest.mark.reference
def test_the_uniform_policy_on_the_thompson_log_as_published_and_with_no_prior(project, reference):
    published = gzip.decompress((reference / "data/open-bandit/bts/men.csv.gz").read_bytes())
    (project / "data" / "men.csv").write_bytes(published)
    result = run(project)

    assert result["rows"] == 10_000
    assert result["production"]["click"] == pytest.approx(0.0069)
    assert get_estimates(result, "uniform")["is"] == pytest.approx(0.00300863, abs=5e-9)
    assert get_estimates(result, "uniform")["snips"] == pytest.approx(0.00318942, abs=5e-9)
    assert get_verdicts(result)["uniform"] != "promote"
    assert get_verdicts(result)["thompson"] == "unreliable"


@pytest.mark.reference
def test_thompson_sampling_on_the_uniform_log(project, reference):
    for name in "random/men.csv.gz", "thompson_prior.csv":
        shutil.copy(reference / "data/open-bandit" / name, project / "data")
    result = run(project)

    assert result["production"]["click"] == pytest.approx(0.0046)
    assert get_estimates(result, "thompson")["is"] == pytest.approx(0.00454, abs=5e-6)
    assert get_estimates(result, "thompson")["snips"] == pytest.approx(0.00461, abs=5e-6)
    assert get_estimates(result, "uniform")["is"] == pytest.approx(0.0046)  # production itself
    assert "promote" not in get_verdicts(result).values()


def test_the_prior_of_one_campaign_becomes_a_table(project, tmp_path):
    prior = tmp_path / "prior_bts.yaml"
    prior.write_text(
        "all: {alpha: [9.0], beta: [9.0]}\nmen: {alpha: [1.0, 2.0], beta: [30.0, 40.0]}"
    )
    subprocess.run([sys.executable, project / "convert_prior.py", prior], check=True)

    table = (project / "data" / "thompson_prior.csv").read_text()
    assert table.split() == ["item_id,alpha,beta", "0,1.0,30.0", "1,2.0,40.0"]
