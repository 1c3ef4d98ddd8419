import json

import pytest
from typer.testing import CliRunner

from offab.cli import app
from offab.errors import InputError
from offab.sessions.exported import measure_lists
from offab.sessions.reading import read_sessions

EVENTS = """session_id,item_id,timestamp,type
s,a,1,click
s,b,2,click
s,c,3,click
s,b,4,order
t,a,5,click
t,c,6,click
u,d,7,click
"""
HEADER = "session_id,step,position,item_id"
# s clicks b (rank 2, ordered) and then c (rank 3); t clicks c (rank 1).
LISTS = ["s,1,1,c", "s,1,2,b", "s,2,1,a", "s,2,2,b", "s,2,3,c", "t,1,1,c", "t,1,2,c", "t,2,1,d"]


@pytest.fixture
def measure(tmp_path):
    (tmp_path / "events.csv").write_text(EVENTS)

    def measure(*files, header=HEADER, **options):
        for index, rows in enumerate(files):
            (tmp_path / f"lists{index}.csv").write_text("\n".join([header, *rows]))
        sessions = read_sessions(tmp_path / "events.csv")
        return measure_lists("lists*.csv", sessions, root=tmp_path, **options)

    return measure


def get_approximate_values(result, *names):
    return pytest.approx([result.metrics[name].value for name in names])


def test_recall_and_order_density_equal_values_calculated_manually(measure):
    assert get_approximate_values(measure(LISTS, k=1), "recall", "od") == [1 / 3, 0]
    assert get_approximate_values(measure(LISTS, k=2), "recall", "od", "product") == [
        2 / 3,
        1 / 2,
        1 / 3,
    ]
    assert get_approximate_values(measure(LISTS, k=3), "recall", "od", "mrr") == [
        1,
        1 / 3,
        (1 / 2 + 1 / 3 + 1) / 3,
    ]


def test_a_list_may_span_several_files(measure):
    assert measure(LISTS) == measure(LISTS[::-2], LISTS[::2]) == measure(LISTS[::2], LISTS[1::2])


def test_without_steps_a_list_predicts_the_last_click(measure):
    rows = ["s,0,b", "t,0,a", "t,1,c", "u,0,d"]
    result = measure(
        rows, header="session_id,rank,item_id", columns={"position": "rank"}, first_position=0
    )
    assert (result.clicks, [1 / 2, 1 / 4]) == (2, get_approximate_values(result, "recall", "mrr"))


def test_clicks_without_a_list_require_the_missing_option(measure):
    with pytest.raises(
        InputError, match="no list for 1 of 3 clicks, such as session 't' at step 1"
    ):
        measure(LISTS[:5])
    assert get_approximate_values(measure(LISTS[:5], missing="miss"), "recall") == [2 / 3]
    assert get_approximate_values(measure(LISTS[:5], missing="skip"), "recall") == [1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([[*LISTS, "s,1,2,a"]], "two rows for position 2 of session 's' at step 1"),
        ([LISTS, ["s,1,2,a"]], "two rows for position 2"),
        ([["x,1,1,a"]], "'session_id' holds 'x'"),
        ([["s,0,1,a"]], "'step' holds 0"),
        ([["s,4,1,a"]], "'step' holds 4 for the session 's', which has 3"),
        ([["s,1,0,a"]], "--first-position"),
        ([["s,1,1.5,a"]], "'position' holds 1.5"),
        ([["s,1,1,sku-b"]], "such as 'sku-b'"),
        ([["s,3,1,a"]], "has no list"),
    ],
)
def test_invalid_lists_are_refused(measure, files, message):
    with pytest.raises(InputError, match=message):
        measure(*files)


def test_the_command_prints_the_same_numbers(measure, tmp_path):
    expected = measure(LISTS, k=2)
    command = ["metrics", str(tmp_path / "events.csv"), str(tmp_path / "lists0.csv"), "--k", "2"]
    assert json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout) == expected.model_dump()
    assert "recall@2    0.6667" in CliRunner().invoke(app, command).stdout
