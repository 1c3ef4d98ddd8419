"""Routing of log rows to the logging policies that served them, while online tests run."""

import datetime as dt
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from offab.config.policies import MultiPolicyProduction, ProductionSettings
from offab.experiments.arms import ASSIGNED_ARM_COLUMN, PRODUCTION_ARM, OnlineTestSpec
from offab.sources.parsing import with_columns


def get_arms(rows: pa.Table, arm_column: str) -> pa.ChunkedArray:
    """Return each row's arm as a string, which is empty for a null or a missing column."""
    return _get_strings(rows, arm_column).fill_null("")


def set_assigned_arms(rows: pa.Table, arms: pa.Array, production: ProductionSettings) -> pa.Table:
    """Return `rows` with ASSIGNED_ARM_COLUMN, given the arm of each row's user or null.

    If that column names production's own policies, a row with no assignment keeps its logged
    value, or else gets the baseline.
    """
    if (
        isinstance(production, MultiPolicyProduction)
        and production.column == ASSIGNED_ARM_COLUMN
        and PRODUCTION_ARM not in production.policies
    ):
        baseline = pa.scalar(production.baseline, pa.string())
        arms = pc.coalesce(arms, _get_strings(rows, ASSIGNED_ARM_COLUMN), baseline)
    return with_columns(rows, **{ASSIGNED_ARM_COLUMN: arms})


def route_rows(
    rows: pa.Table,
    arm_column: str,
    production: ProductionSettings,
    tests: Sequence[OnlineTestSpec],
) -> pa.Table:
    """Return `rows` with `production.column` set to the name of each row's logging policy.

    A row of an undeclared arm is dropped unless a test's policy is known to have served it.
    `production` must already include the tests' policies; see `add_test_arms`.
    """
    arms = get_arms(rows, arm_column)
    policy_names = pa.repeat(PRODUCTION_ARM, len(rows))
    if isinstance(production, MultiPolicyProduction) and PRODUCTION_ARM not in production.policies:
        policy_names = _get_strings(rows, production.column)
    undeclared_tests = [test for test in tests if not test.is_declared]
    undeclared_arms = pa.array([test.arm for test in undeclared_tests], pa.string())
    is_kept = pc.invert(pc.is_in(arms, undeclared_arms))
    for test in undeclared_tests:
        if test.policy_name:
            is_in_test = _match_test_rows(rows, arms, test)
            policy_names = pc.if_else(is_in_test, test.policy_name, policy_names)
            is_kept = pc.or_(is_kept, is_in_test)
    if isinstance(production, MultiPolicyProduction):
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        rows = pa.table(columns | {production.column: policy_names})
    return rows if pc.all(is_kept).as_py() else rows.filter(is_kept)


def _match_test_rows(
    rows: pa.Table, arms: pa.ChunkedArray, test: OnlineTestSpec
) -> pa.ChunkedArray:
    mask = pc.equal(arms, test.arm)
    if "day" in rows.column_names:
        mask = pc.and_(mask, pc.greater_equal(rows["day"], test.first_day))
        mask = pc.and_(mask, pc.less(rows["day"], test.arm_reused_on or dt.date.max))
    return mask.fill_null(False)


def _get_strings(rows: pa.Table, name: str) -> pa.ChunkedArray:
    column = rows[name] if name in rows.column_names else pa.nulls(len(rows))
    return column.cast(pa.string())
