"""Scores as SQL expressions, whose results depend on their input columns alone.

DuckDB evaluates them in UTC, with no access to files or the network.
"""

import json
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.errors import InputError
from offab.policies.expression_functions import (
    ALLOWED_FUNCTIONS,
    NAN_PROPAGATING_FUNCTIONS,
    POWER_OPERATORS,
)

POOL_INDEX_COLUMN = "\N{SECTION SIGN}pool"  # partitions window functions by pool
_ROW_INDEX_COLUMN = "\N{SECTION SIGN}row"
_SANDBOX_CONFIG: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "memory_limit": "1GB",
    "threads": 1,  # several policies are staged at once
}
_FORBIDDEN_NODE_CLASSES = ("SUBQUERY", "STAR", "POSITIONAL_REFERENCE", "PARAMETER", "LAMBDA")
_COMPARISON_TYPES = ("COMPARE_IN", "COMPARE_NOT_IN", "COMPARE_BETWEEN")  # besides class COMPARISON
_MAX_NAN_CHECK_DEPTH = 10  # each level doubles the length of the SQL inside it
# The SQL that replaces a call, since these must recognize the NULL that stands for NaN.
_NAN_TESTS = {"isnan": "x IS NULL", "isfinite": "coalesce(isfinite(x), false)"}
_NAN_TO_NULL = "CASE WHEN isnan(TRY_CAST(x AS DOUBLE)) THEN NULL ELSE x END"
_TIME_WITH_OFFSET = re.compile(r"\d:\d\d(\.\d+)? ?[+-]\d\d")
Node = dict[str, Any]  # of DuckDB's syntax tree, in its JSON form
type _Parameters = Mapping[str, bool | int | float | str]


class ColumnInput(NamedTuple):
    """A column in the form in which DuckDB gets it."""

    name: str
    keeps_float32: bool = False  # so that a stored 0.7 equals the constant 0.7
    # For AT TIME ZONE, and for a literal with an offset, which a cast to a naive timestamp ignores.
    # Naive UTC timestamps are otherwise equivalent, and faster.
    keeps_zone: bool = False

    @property
    def alias(self) -> str:
        """Its identifier in the SQL, which stays unique although DuckDB ignores letter case."""
        checksum = "" if self.name == self.name.lower() else zlib.crc32(self.name.encode())
        suffix = f"{checksum}{'f' * self.keeps_float32}{'z' * self.keeps_zone}"
        return f"{self.name}\N{SECTION SIGN}{suffix}" if suffix else self.name


@dataclass(frozen=True)
class Expression:
    """A validated score expression."""

    text: str  # as the user wrote it
    sql: str  # with the parameters' values substituted
    columns: list[str]  # the columns that it reads
    parameters: list[str]  # the parameters that it uses
    has_window: bool
    inputs: frozenset[ColumnInput] = frozenset()

    @property
    def source(self) -> str:
        """Its description in error messages."""
        return _format_source(self.text)

    def check_name_conflicts(self, columns: Collection[str]) -> None:
        """Raise InputError if one of its parameters has the name of one of `columns`."""
        if conflicts := sorted(set(self.parameters).intersection(columns)):
            raise InputError(
                f"{self.source}: '{conflicts[0]}' is both a column and a parameter. "
                "Rename the parameter."
            )


def parse_expression(text: str, parameters: _Parameters) -> Expression:
    """Parse `text`, substitute `parameters`, and partition each window function by pool.

    Raises InputError unless it is a single unambiguous expression of allowed functions.
    """
    try:
        statement = _parse_select(text)
        uses_zones = '"function_name": "timezone"' in json.dumps(statement) or any(
            _TIME_WITH_OFFSET.search(str(value)) for value in (text, *parameters.values())
        )
        rewriter = _Rewriter(parameters, uses_zones)
        # A NaN at the root needs no check: it is returned as NULL would be.
        root = rewriter.rewrite(_get_expression_node(statement), is_nan_allowed=True)
        _get_select_node(statement)["select_list"] = [root]
        sql = _call_sql_function("json_deserialize_sql", json.dumps(statement))
    except (ValueError, RecursionError, duckdb.Error) as error:
        raise InputError(f"{_format_source(text)} isn't a valid expression: {error}.") from None
    return Expression(
        text,
        sql.removeprefix("SELECT "),
        columns=list(dict.fromkeys(column.name for column in rewriter.inputs)),
        parameters=sorted(rewriter.used_parameters),
        has_window=rewriter.has_window,
        inputs=frozenset(rewriter.inputs),
    )


@dataclass
class _Rewriter:
    """Validates and rewrites one syntax tree, and records what it reads."""

    parameters: _Parameters
    uses_zones: bool
    inputs: list[ColumnInput] = field(default_factory=list)
    used_parameters: set[str] = field(default_factory=set)
    has_window: bool = False

    def rewrite(
        self, node: Any, depth: int = 0, *, is_nan_allowed: bool = False, is_exact: bool = False
    ) -> Any:
        """Return the rewritten `node`, or raise ValueError.

        Args:
            depth: The number of NaN checks that enclose it.
            is_nan_allowed: Whether its parent propagates NaN, and so is checked in its place.
            is_exact: Whether it is an operand in a comparison of a column with constants.
        """
        if not isinstance(node, list | dict):
            return node
        if isinstance(node, list) or "class" not in node:  # a container of expressions
            rewrite = partial(
                self.rewrite, depth=depth, is_nan_allowed=is_nan_allowed, is_exact=is_exact
            )
            if isinstance(node, list):
                return list(map(rewrite, node))
            return {key: rewrite(child) for key, child in node.items()}
        if node["class"] == "COLUMN_REF":
            return self._rewrite_name(node, is_exact)
        _validate_node(node)
        function = node.get("function_name", "").lower()
        propagates_nan = function in NAN_PROPAGATING_FUNCTIONS
        needs_check = propagates_nan and not is_nan_allowed
        if (depth := depth + needs_check) > _MAX_NAN_CHECK_DEPTH:
            raise ValueError(
                f"it nests arithmetic and conditions over {_MAX_NAN_CHECK_DEPTH} levels deep"
            )
        returns_operand = node["type"] == "OPERATOR_COALESCE" or function == "ifnull"
        is_exact = (
            is_exact and returns_operand and self._count_variables(node) == 1
        ) or self._compares_with_constants(node)
        node = {
            key: self.rewrite(child, depth, is_nan_allowed=propagates_nan, is_exact=is_exact)
            for key, child in node.items()
        }
        if node["class"] == "WINDOW":
            self.has_window = True
            node["partitions"].append(_parse_node(f'"{POOL_INDEX_COLUMN}"'))
        if function in _NAN_TESTS and len(node["arguments"]) == 1:
            return _substitute(_parse_node(_NAN_TESTS[function]), _list_operands(node)[0])
        return _substitute(_parse_node(_NAN_TO_NULL), node) if needs_check else node

    def _rewrite_name(self, node: Node, is_exact: bool) -> Node:
        if (name := ".".join(node["column_names"])) in self.parameters:
            self.used_parameters.add(name)
            return _parse_node(_to_sql_literal(self.parameters[name], is_exact))
        column = ColumnInput(name, is_exact, self.uses_zones)
        self.inputs.append(column)
        return node | {"column_names": [column.alias]}

    def _compares_with_constants(self, node: Node) -> bool:
        is_comparison = node["class"] == "COMPARISON" or node["type"] in _COMPARISON_TYPES
        return is_comparison and self._count_variables(node) == 1

    def _count_variables(self, node: Node) -> int:
        """Return the number of operands that are neither constants nor parameters."""
        return sum(
            operand["class"] != "CONSTANT"
            and ".".join(operand.get("column_names", ())) not in self.parameters
            for operand in _list_operands(node)
        )


def _validate_node(node: Node) -> None:
    if node["class"] in _FORBIDDEN_NODE_CLASSES:
        raise ValueError("it may only compute with a row's columns, and can't query anything")
    if not (function := node.get("function_name", "").lower()):
        return
    if function not in ALLOWED_FUNCTIONS:
        raise ValueError(
            f"{function}() isn't among the allowed functions, which docs/policies.md lists"
        )
    if function in POWER_OPERATORS:
        base = _list_operands(node)[0]
        # A parenthesized base starts after the power does. An inner power has no location.
        is_bare = not 0 < base["query_location"] - node["query_location"] < 2**32
        is_negation = base.get("function_name") == "-" and len(base["arguments"]) == 1
        is_negative = base.get("literal", {}).get("text", "").startswith("-")
        if is_bare and (is_negation or is_negative):
            raise ValueError(f"-x{function}y is ambiguous; write -pow(x, y) or pow(-x, y)")
        if is_bare and base.get("function_name") in POWER_OPERATORS:
            raise ValueError(f"x{function}y{function}z is ambiguous; add parentheses")


def _list_operands(node: Any) -> list[Node]:
    """Return the expressions directly below `node`."""
    operands = []
    for child in node.values() if isinstance(node, dict) else node:
        if isinstance(child, dict) and "class" in child:
            operands.append(child)
        elif isinstance(child, list | dict):
            operands += _list_operands(child)
    return operands


def _substitute(template: Any, operand: Node) -> Any:
    """Return `template` with `operand` for each column reference."""
    if isinstance(template, list):
        return [_substitute(child, operand) for child in template]
    if not isinstance(template, dict):
        return template
    if template.get("class") == "COLUMN_REF":
        return operand
    return {key: _substitute(child, operand) for key, child in template.items()}


def _format_source(text: str) -> str:
    return f"score '{text if len(text) <= 80 else text[:77] + '...'}'"


def _to_sql_literal(value: bool | int | float | str, is_exact: bool) -> str:
    if isinstance(value, float) and not is_exact:
        return f"'{value!r}'::DOUBLE"
    return "'{}'".format(value.replace("'", "''")) if isinstance(value, str) else str(value)


def _parse_node(expression: str) -> Node:
    return _get_expression_node(_parse_select(expression))


def _parse_select(expression: str) -> Node:
    result = json.loads(_call_sql_function("json_serialize_sql", f"SELECT {expression}"))
    if result["error"]:
        raise ValueError(result["error_message"])
    return result


def _get_select_node(statement: Node) -> Node:
    return statement["statements"][0]["node"]


def _get_expression_node(statement: Node) -> Node:
    select = _get_select_node(statement)
    clauses = ("where_clause", "modifiers", "group_expressions", "having", "qualify", "sample")
    if (
        len(statement["statements"]) > 1
        or len(select.get("select_list", ())) != 1
        or select["from_table"]["type"] != "EMPTY"
        or select["select_list"][0]["alias"]
        or any(map(select.get, clauses))
    ):
        raise ValueError("write one formula, and put a name that has spaces in double quotes")
    return select["select_list"][0]


@cache
def _get_connection() -> duckdb.DuckDBPyConnection:
    """Threads share the connection, and each use opens its own cursor."""
    connection = duckdb.connect(config=_SANDBOX_CONFIG)
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'")
    return connection.execute("SET lock_configuration = true")


@lru_cache(2**12)
def _call_sql_function(function: str, argument: str) -> str:
    with _get_connection().cursor() as cursor:
        return cursor.execute(f"SELECT {function}(?)", [argument]).fetchall()[0][0]


def evaluate_expressions(expressions: Sequence[Expression], table: pa.Table) -> list[np.ndarray]:
    """Return a float64 array for each expression, with one value per row and NaN for NULL.

    They run as one query, which evaluates common subexpressions once. An InputError always names
    the first expression, so evaluate them singly to find the one that failed.
    """
    inputs = {column for expression in expressions for column in expression.inputs}
    columns = {column.alias: _convert_input(table[column.name], column) for column in inputs}
    if POOL_INDEX_COLUMN in table.column_names:
        columns[POOL_INDEX_COLUMN] = table[POOL_INDEX_COLUMN]
    table = pa.table(columns or {POOL_INDEX_COLUMN: np.zeros(len(table), np.int8)})
    selected = [
        f"CAST(({expression.sql}) AS DOUBLE) AS s{index}"
        for index, expression in enumerate(expressions)
    ]
    if has_window := any(expression.has_window for expression in expressions):
        table = table.append_column(_ROW_INDEX_COLUMN, pa.array(np.arange(len(table))))
        selected.append(f'"{_ROW_INDEX_COLUMN}"')
    source = expressions[0].source
    try:
        with _get_connection().cursor() as cursor:
            query = cursor.from_arrow(table).project(", ".join(selected))
            result = (query.order(selected[-1]) if has_window else query).to_arrow_table()
    except duckdb.Error as error:
        cause = " ".join(str(error).split("\n\n")[0].splitlines()[:2])[:300].rstrip(".")
        separator = "\n    " if isinstance(error, duckdb.DataError) else " "  # it may quote a row
        raise InputError(f"{source} can't be computed.{separator}{cause}.") from None
    if len(result) != len(table):
        raise InputError(f"{source} doesn't give one number for each item. Correct it.")
    return [column.to_numpy() for column in result.columns[: len(expressions)]]


def _convert_input(values: pa.ChunkedArray, column: ColumnInput) -> pa.ChunkedArray:
    """Widen numbers to 64 bits, replace NaN with null, and convert timestamps to UTC.

    Text is trimmed and normalized to NFC, so that it equals a literal that looks the same.
    """
    data_type = values.type
    if data_type in (pa.string(), pa.large_string()):
        text = pc.utf8_trim_whitespace(values)
        return text if pc.all(pc.string_is_ascii(text)).as_py() else pc.utf8_normalize(text, "NFC")
    if pa.types.is_timestamp(data_type):
        is_zoned = data_type.tz and column.keeps_zone
        return values.cast(pa.timestamp(data_type.unit, "UTC" if is_zoned else None))
    if pa.types.is_integer(data_type) and data_type != pa.uint64():
        return values.cast(pa.int64())
    if not pa.types.is_floating(data_type):
        return values
    if pc.any(is_nan := pc.is_nan(values)).as_py():
        values = pc.if_else(is_nan, None, values)
    return values if column.keeps_float32 else values.cast(pa.float64())
