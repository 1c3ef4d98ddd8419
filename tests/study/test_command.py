import json
import sys

import pytest

from offab.cli import main
from tests.study.builders import CTR, make_five_groups


@pytest.fixture
def run_study_command(tmp_path, monkeypatch, capsys):
    def run_command(table, *options, metric="recall"):
        table.to_csv(tmp_path / "results.csv", index=False)
        arguments = ["study", tmp_path / "results.csv", "--metric", metric, "--kpi", CTR, *options]
        monkeypatch.setattr(sys, "argv", ["offab", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


def test_json_repeats_a_single_pair_at_the_top_level(run_study_command):
    status, stdout, _ = run_study_command(make_five_groups(), "--json")
    output = json.loads(stdout)
    assert (status, output["verdict"]) == (0, "predicts")
    assert output["slope"] == pytest.approx(3.0239, abs=1e-4)
    assert output["wald_p"] < 1e-100


def test_expect_option_declares_a_hypothesis(run_study_command):
    _, stdout, _ = run_study_command(make_five_groups(), "--expect", f"recall:{CTR}:down")
    assert "H1 (down): contradicted" in stdout
    assert run_study_command(make_five_groups(), "--expect", "up")[0] == 2


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (make_five_groups()[:2], "too few groups"),
        (make_five_groups(recall=0.3), "is constant"),
        (make_five_groups(impressions=10), "more successes than trials"),
    ],
)
def test_invalid_input_exits_with_status_2_and_the_cause(run_study_command, table, cause):
    status, stdout, stderr = run_study_command(table, "--json")
    assert (status, stdout) == (2, "")
    assert cause in stderr


def test_names_are_escaped_in_the_terminal_and_the_report(run_study_command, tmp_path):
    unsafe_name = "<script>alert(1)</script>"
    table = make_five_groups(group=["=1+1", "<i>", "c", "d", "[/bold]"])
    table = table.rename(columns={"recall": unsafe_name})

    _, stdout, _ = run_study_command(table, "--report", tmp_path / "r.html", metric=unsafe_name)

    page = (tmp_path / "r.html").read_text()
    assert "[/bold]" in stdout
    assert unsafe_name not in page
    assert "<i>" not in page
    assert "&lt;script&gt;alert(1)" in page


def test_report_path_cannot_overwrite_the_results(run_study_command, tmp_path):
    assert run_study_command(make_five_groups(), "--report", tmp_path / "results.csv")[0] == 2
