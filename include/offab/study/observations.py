"""Joins the groups' online totals with their offline metrics, and validates the result."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from offab.config.study import MIN_GROUPS, AnalysisSettings, Kpi, OnlineResults
from offab.errors import InputError, format_suggestion
from offab.report.numbers import format_count
from offab.results import Reason
from offab.sources.tables import ColumnKind, read_table
from offab.study.analysis import GroupObservations
from offab.study.day_adjustment import adjust_for_days
from offab.study.regression import Floats, Outcomes
from offab.study.totals import (
    DEFAULT_GROUP_COLUMN,
    MISSING_COLUMN_REMEDY,
    ROW_COUNT_COLUMN,
    GroupTotals,
    aggregate_by_group,
)

ValuesByGroup = Mapping[str, float]

_LEAVE_OUT_REMEDY = "leave it out (leave_out, or --leave-out)"


def load_observations(
    source: OnlineResults,
    root: Path,
    settings: AnalysisSettings,
    design_metrics: Mapping[str, ValuesByGroup] = {},
) -> GroupObservations:
    """Read the online results in `source`, whose paths are relative to `root`.

    Each offline metric is looked up in the table `source.offline`, then in `design_metrics`, and
    then in the online results.
    """
    external_metrics = {**design_metrics, **_read_offline_metrics(source, root, settings.metrics)}
    joined_metrics = {
        name: external_metrics[name] for name in settings.metrics if name in external_metrics
    }
    if joined_metrics:
        source = source.model_copy(update={"group": source.group or DEFAULT_GROUP_COLUMN})
    attribute_columns = [
        name for name in (*settings.metrics, source.share) if name and name not in joined_metrics
    ]
    totals = aggregate_by_group(
        source, root, settings.kpis.values(), list(dict.fromkeys(attribute_columns))
    )
    names = list(totals.sums.index)
    _reject_total_row(totals.sums, source.path)
    metrics = {
        name: _align_to_groups(joined_metrics[name], names, name, source.path)
        if name in joined_metrics
        else totals.attributes[name].to_numpy()
        for name in settings.metrics
    }
    _check_comparable(metrics, totals, source.path)
    users = totals.sums[source.users] if source.users else totals.user_counts
    expected_groups = {group for by_group in joined_metrics.values() for group in by_group}
    pooled_outcomes = {
        name: _make_outcomes(kpi, totals.sums, source.path) for name, kpi in settings.kpis.items()
    }
    adjusted_outcomes = {
        name: _adjust_outcomes_for_days(kpi, pooled_outcomes[name], totals)
        for name, kpi in settings.kpis.items()
    }
    common_day_users = totals.common_day_users
    return GroupObservations(
        names=names,
        metrics=metrics,
        outcomes={
            name: adjusted_outcomes[name] or pooled_outcomes[name] for name in pooled_outcomes
        },
        unlinked_kpis=[name for name in adjusted_outcomes if adjusted_outcomes[name] is None],
        common_day_users=None if common_day_users is None else common_day_users.to_numpy(float),
        users=None if users is None else _require_positive(users[names], source.users, source.path),
        planned_shares=_require_positive(totals.attributes[source.share], source.share, source.path)
        if source.share
        else None,
        notices=_list_group_notices(
            totals, sorted(expected_groups.difference(names, source.leave_out))
        )
        + _list_day_notices(pooled_outcomes, adjusted_outcomes),
    )


def _read_offline_metrics(
    source: OnlineResults, root: Path, metrics: list[str]
) -> dict[str, ValuesByGroup]:
    if source.offline is None:
        return {}
    group = source.group or DEFAULT_GROUP_COLUMN
    kinds: dict[str, ColumnKind] = {**dict.fromkeys(metrics, "number"), group: "id"}
    batches = read_table(
        source.offline, root, kinds, optional=metrics, remedy=MISSING_COLUMN_REMEDY
    )
    table = pd.concat(batch.to_pandas() for batch in batches).drop_duplicates()
    table = table.astype({group: str}).set_index(group)
    if table.columns.empty:
        raise InputError(
            f"{source.offline} has no column for any of the metrics: {', '.join(metrics)}. "
            "Name its columns after them."
        )
    is_invalid = table.index.duplicated() | ~np.isfinite(table).all(axis=1)
    if is_invalid.any():
        raise InputError(
            f"{source.offline}: the group '{is_invalid.idxmax()}' needs one finite value of each "
            "metric. Give it one row, with numbers."
        )
    return table.to_dict()


def _align_to_groups(values: ValuesByGroup, names: list[str], metric: str, path: str) -> Floats:
    for name in names:
        if name not in values:
            raise InputError(
                f"{path} has the group '{name}', whose offline {metric} isn't known. "
                f"{format_suggestion(name, values)} Rename it, or {_LEAVE_OUT_REMEDY}."
            )
    return np.array([values[name] for name in names], float)


def _reject_total_row(sums: pd.DataFrame, path: str) -> None:
    counts = sums.drop(columns=ROW_COUNT_COLUMN)
    is_sum = (2 * counts == counts.sum()).all(axis=1)
    is_sum &= sums.index.str.contains(r"total|^all|^sum|overall", case=False)
    if is_sum.any():
        raise InputError(
            f"{path}: '{is_sum.idxmax()}' is the sum of the others. "
            f"Remove it, or {_LEAVE_OUT_REMEDY}."
        )


def _check_comparable(metrics: Mapping[str, Floats], totals: GroupTotals, path: str) -> None:
    group_count = len(totals.sums)
    # Without a group column, a constant metric merges all rows into one group. Report that cause.
    row_count = group_count if totals.has_group_column else totals.sums[ROW_COUNT_COLUMN].sum()
    for name, values in metrics.items():
        if row_count >= MIN_GROUPS and np.ptp(values) <= 1e-12 * np.abs(values).max():
            raise InputError(
                f"{path}: the metric '{name}' is constant, {values[0]:g} in every group, so it "
                "can't predict anything. Test groups that differ in it, or leave the metric out."
            )
    if group_count < MIN_GROUPS:
        merge_note = " With no `group` column, rows with equal metrics are one group." * bool(
            row_count > group_count
        )
        raise InputError(
            f"{path} has too few groups: {group_count}, and a study needs at least "
            f"{MIN_GROUPS}, since a line fits any two.{merge_note} Test 5 or more groups that "
            "differ in the metric."
        )


def _make_outcomes(kpi: Kpi, sums: pd.DataFrame, path: str) -> Outcomes:
    successes, trials, *_ = *kpi.columns, ROW_COUNT_COLUMN
    if trials == ROW_COUNT_COLUMN and (sums[ROW_COUNT_COLUMN] == 1).all():
        raise InputError(
            f"{path} has one row for each group, so '{successes}' needs the column that it is "
            f"counted over, such as {successes}/users."
        )
    return Outcomes(
        sums[successes].to_numpy(), _require_positive(sums[trials], trials, path), kpi.is_count
    )


def _adjust_outcomes_for_days(
    kpi: Kpi, pooled_outcomes: Outcomes, totals: GroupTotals
) -> Outcomes | None:
    if totals.by_day is None:
        return pooled_outcomes
    successes, trials, *_ = *kpi.columns, ROW_COUNT_COLUMN
    return adjust_for_days(
        pooled_outcomes, *(totals.by_day[name].to_numpy() for name in (successes, trials))
    )


def _list_day_notices(
    pooled_outcomes: Mapping[str, Outcomes], adjusted_outcomes: Mapping[str, Outcomes | None]
) -> list[Reason]:
    if not all(adjusted_outcomes.values()):
        notice = Reason(
            code="no_common_days",
            message="Some groups never ran on the same day as the others, so they can't be "
            "compared.",
            remedy="Run the groups at the same time, or leave those groups out. If the days "
            "don't matter, add them up with by_day: false, or --no-by-day.",
        )
        return [notice]
    if all(
        outcomes and np.allclose(outcomes.rates, pooled_outcomes[name].rates, 0.002, 0)
        for name, outcomes in adjusted_outcomes.items()
    ):
        return []
    message = (
        "The groups had different mixes of days, so they are compared within each day. Each "
        "group's KPIs are shown as they would be on an average day."
    )
    return [Reason(code="compared_within_days", message=message)]


def _require_positive(values: pd.Series, column: str | None, path: str) -> Floats:
    if values.min() <= 0:
        raise InputError(
            f"{path}: '{column}' is {values.min():g} for the group '{values.idxmin()}', and must "
            f"be above 0. Correct it, or {_LEAVE_OUT_REMEDY}."
        )
    return values.to_numpy(float)


def _list_group_notices(totals: GroupTotals, missing_groups: list[str]) -> list[Reason]:
    notices = []
    row_count = int(totals.sums[ROW_COUNT_COLUMN].sum())
    if not totals.has_group_column and row_count > len(totals.sums):
        notices.append(
            Reason(
                code="rows_merged",
                message="Rows with the same offline metrics were taken as one group: "
                f"{row_count:,} rows make {len(totals.sums):,} groups.",
                remedy="If they are separate groups, name them in a column `group`.",
            )
        )
    if missing_groups:
        missing_count = format_count(len(missing_groups), "group")
        message = f"There are no results for {missing_count}, such as '{missing_groups[0]}'."
        notices.append(Reason(code="groups_absent", message=message))
    if totals.multi_group_user_count:
        notices.append(
            Reason(
                code="users_in_several_groups",
                message=f"{format_count(totals.multi_group_user_count, 'user')} turned up in "
                "more than one group, which blurs the differences between groups.",
                remedy="Split by a stable hash of the user's id.",
            )
        )
    return notices
