import subprocess
import sys
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from offab.errors import InputError
from offab.sources.tables import read_table

SCORES = {"item_id": "id", "score": "number"}


def load_table(*arguments, **options):
    return pa.concat_tables(read_table(*arguments, **options))


def test_parquet_keeps_its_fast_types_and_needs_no_pandas(tmp_path):
    pd.DataFrame({"Item_ID": np.int32([7]), "score": np.float32([np.inf])}).to_parquet(
        tmp_path / "t"
    )
    assert load_table("t", tmp_path, SCORES).schema.types == [pa.int32(), pa.float32()]
    code = (
        "import sys, pathlib; from offab.sources.tables import read_table;"
        f"list(read_table('t', pathlib.Path(), {SCORES})); sys.exit('pandas' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_renamed_optional_and_other_columns(tmp_path):
    (tmp_path / "t").write_text("Items\n;Track;genre;price\n0;007;pop;1,5\n1;7;;\n")
    columns = {"item_id": "id", "position": "number"}
    options = {
        "optional": ["position"],
        "rename": {"item_id": "track"},
        "other_columns_kind": "feature",
    }
    assert load_table("t", tmp_path, columns, **options).to_pydict() == {
        "item_id": ["007", "7"],
        "genre": ["pop", None],
        "price": [1.5, None],
    }


@pytest.mark.parametrize(
    "cell", [[0.5, -2], np.float32([0.5, -2]), "[0.5, -2]", "[ 0.5 -2. ]", "0.5 -2"]
)
def test_vectors(tmp_path, cell):
    pd.DataFrame({"v": [cell, cell]}).to_parquet(tmp_path / "t")
    assert load_table("t", tmp_path, {"v": "vector"})["v"].to_pylist() == [[0.5, -2]] * 2


def test_daily_table_reads_the_versions_in_effect(tmp_path):
    for day in (1, 2, 5, 9):
        (tmp_path / f"2026-03-0{day}.csv").write_text(f"item_id,score\na,{day}\n")
    window = [date(2026, 3, day) for day in (4, 5, 6)]
    table = load_table("{date}.csv", tmp_path, SCORES, days=window)
    assert [day.day for day in table["day"].to_pylist()] == table["score"].to_pylist() == [2, 5]
    with pytest.raises(InputError, match="no table for 2026-02-01"):
        load_table("{date}.csv", tmp_path, SCORES, days=[date(2026, 2, 1)])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("item_id,score\n", "t.csv is empty"),
        ("item_id,score", "t.csv is empty"),
        ("item_id,scores\na,1\n", "no column 'score'. Did you mean 'scores'"),
        ("item_id,score\na,1\nb,\n", "'score' is empty in row 2"),
        ("item_id,score\n ,1\n", "'item_id' is empty in row 1"),
        ("item_id,score\na,high\n", "'score' holds 'high'"),
    ],
)
def test_invalid_tables_are_rejected(tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_table("t.csv", tmp_path, SCORES)


def test_a_day_is_a_date(tmp_path):
    (tmp_path / "t").write_text("a,b,c\n2026-03-01,20260301,3\n")
    days = load_table("t", tmp_path, {"a": "day", "b": "day"}).to_pylist()
    assert days == [dict.fromkeys("ab", date(2026, 3, 1))]
    with pytest.raises(InputError, match="'c' holds 3, which isn't a date"):
        load_table("t", tmp_path, {"c": "day"})


def test_the_files_of_a_table_have_the_same_columns(tmp_path):
    (tmp_path / "a.csv").write_text("item_id,score\na,1\n")
    (tmp_path / "b.csv").write_text("item_id\nb\n")
    with pytest.raises(InputError, match=r"a\.csv and b\.csv has the column 'score'"):
        load_table("*.csv", tmp_path, SCORES, optional=["score"])
