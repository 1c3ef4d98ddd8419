"""A formula's result depends on its input columns alone."""

import os
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from offab import InputError
from offab.policies.expression_functions import ALLOWED_FUNCTIONS
from offab.policies.expressions import evaluate_expressions, parse_expression

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
TABLE = pa.table(
    {
        "timestamp": pa.array([NOON], pa.timestamp("us", "America/Lima")),
        "published": [int(NOON.timestamp()) - 3600],
        "price": [float("nan")],
        "p": pa.array([0.7], pa.float32()),
        "P": [3.0],
        "small": pa.array([100], pa.int8()),
        "unsigned": pa.array([0], pa.uint8()),
        "brand": ["Acme"],
    }
)
EXPECTED_SCORES = {
    "date_diff('hour', to_timestamp(published), timestamp)": 1,
    "hour(timestamp AT TIME ZONE 'Asia/Seoul')": 21,
    "hour((timestamp - INTERVAL 1 HOUR) AT TIME ZONE 'Asia/Seoul')": 20,
    "extract(hour FROM timestamp + INTERVAL 2 HOUR)": 14,
    "epoch(timestamp - to_timestamp(published))": 3600,
    "if(timestamp = '2026-03-01 12:00:00', 1, 0)": 1,
    "if(timestamp = '2026-03-01 21:00:00+09', 1, 0)": 1,
    "if(timestamp BETWEEN '2026-03-01T06:30:00-05:00' AND '2026-03-01T12:00:00Z', 1, 0)": 1,
    "if(coalesce(p, 0) >= 0.7, 1, 0) + if(ifnull(p, 0.5) = threshold, 2, 0)": 3,
    "MAP {'Acme': 2.5, 'Zed': 1}[brand]": 2.5,
    "if(list_has_any(split(translate(brand, 'c', '|'), '|'), ['me']), 1, 0)": 1,
    "if(price > 100, 1, 0)": 0,
    "coalesce(price, 5)": 5,
    "coalesce(unsigned / unsigned, 5)": 5,
    "greatest(1 + sqrt(-P), 2)": 2,
    "if(ln(-P) > 0, 1, 0)": 0,
    "if(isnan(price), 1, 0) + if(NOT isfinite(price), 2, 0) + if(isnan(p), 4, 0)": 3,
    "if(p >= 0.7, 1, 0) + if(p IN (0.7, 2), 2, 0) + if(p BETWEEN 0.7 AND 1, 4, 0)": 7,
    "if(p >= threshold, 1, 0)": 1,
    "p * 1e-50 * 1e50": float(np.float32(0.7)),
    "small * 2": 200,
    "unsigned - 1": -1,
    "P": 3,
    "(-P)**2 - P^2 + -(P**2)": -9,
    "(P**2)**2 + 2**-1 + (-2)**2": 85.5,
    "round(P / 7, 1 + 1)": 0.43,
    "CASE WHEN lower(brand) LIKE 'ac%' AND brand NOT IN ('x') THEN [4, 5][2] END": 5,
    "1": 1,
}


@pytest.mark.parametrize("text", EXPECTED_SCORES)
def test_a_formula_has_its_expected_score(text):
    [scores] = evaluate_expressions([parse_expression(text, {"threshold": 0.7})], TABLE)
    assert scores.tolist() == [pytest.approx(EXPECTED_SCORES[text], rel=1e-12)]


def test_columns_that_differ_in_case_stay_apart_in_one_query():
    scores = evaluate_expressions([parse_expression(name, {}) for name in "pPpP"], TABLE)
    assert np.concatenate(scores) == pytest.approx([0.7, 3, 0.7, 3])


def test_the_local_time_zone_has_no_effect():
    code = (
        "import pyarrow as pa; from offab.policies.expressions import *;"
        "expression = parse_expression('hour(to_timestamp(x))', {});"
        "print(evaluate_expressions([expression], pa.table({'x': [3600]}))[0][0])"
    )
    environment = os.environ | {"TZ": "America/New_York"}
    assert float(subprocess.check_output([sys.executable, "-c", code], env=environment)) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("exp(-distance**2)", "is ambiguous"),
        ("a * -x ^ 2", "is ambiguous"),
        ("-2**x", "is ambiguous"),
        ("-(x)**2", "is ambiguous"),
        ("a**b**c", "is ambiguous"),
        ("epoch(age(timestamp))", "age.. isn't among the allowed"),
        ("epoch(ago(INTERVAL 1 DAY))", "ago.. isn't among the allowed"),
        ("epoch(transaction_timestamp())", "isn't among the allowed"),
        ("current_setting('threads')", "isn't among the allowed"),
        ("len(printf('%10000000d', x))", "isn't among the allowed"),
        ("len(string_agg(x) OVER ())", "isn't among the allowed"),
        ("least(1 + " * 12 + "x" + ", 1)" * 12, "levels deep"),
    ],
)
def test_an_ambiguous_or_impure_formula_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        parse_expression(text, {})


def test_each_allowed_function_is_deterministic_and_documented():
    query = "SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'"
    assert not ALLOWED_FUNCTIONS & {name for (name,) in duckdb.sql(query).fetchall()}
    page = (Path(__file__).parents[2] / "docs/policies.md").read_text()
    # The parser generates these for LIKE ... ESCAPE, INTERVAL, count(*) and [a, b].
    generated = re.compile(r".*_escape|to_\w+s|count_star|list_value")
    names = {name for name in ALLOWED_FUNCTIONS if name.isidentifier()}
    assert not {name for name in names if not generated.fullmatch(name)} - set(
        re.findall(r"\w+", page)
    )


def test_text_equals_a_literal_whatever_its_padding_or_unicode_form():
    table = pa.table({"brand": ["M\u00fcller", " M\u00fcller ", "Mu\u0308ller", "Muller", None]})
    expression = parse_expression("if(brand = 'M\u00fcller', 1, 0)", {})
    assert evaluate_expressions([expression], table)[0].tolist() == [1, 1, 1, 0, 0]
