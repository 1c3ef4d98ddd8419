"""Validates an online test's table, with one row per group or per event, and sums it by group."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from offab.config.study import MAX_DAYS, MAX_GROUPS, MAX_GROUPS_BY_DAY, Kpi, OnlineResults
from offab.errors import InputError
from offab.sources.parsing import Column, ColumnValueError
from offab.sources.parsing.timestamps import to_days, to_timestamps
from offab.sources.tables import ColumnKind, read_table

DEFAULT_GROUP_COLUMN = "group"
ROW_COUNT_COLUMN = "/rows"  # the default trials; a KPI's own columns can't contain a slash
MISSING_COLUMN_REMEDY = "Use the same name in the study and in the file."
_GROUP, _USER, _DAY = "/group", "/user", "/day"
# If a group column under one of these names were ignored, each day could count as a group.
_GROUP_COLUMN_ALIASES = (
    "variant",
    "arm",
    "treatment",
    "bucket",
    "test_group",
    "group_id",
    "group_name",
)
_DAY_COLUMN_ALIASES = ("day", "date", "dt", "ds", "event_date", "timestamp", "event_time", "week")
_POOL_DAYS_REMEDY = "or add the days up (by_day: false, or --no-by-day)"


@dataclass(frozen=True)
class GroupTotals:
    """The sums of an online test. Each frame has one row per group, in the file's order."""

    sums: pd.DataFrame  # the KPIs' columns, the user column and ROW_COUNT_COLUMN
    attributes: pd.DataFrame  # the columns that are constant within a group
    has_group_column: bool  # False: groups are identified by their attributes
    user_counts: pd.Series | None = None
    multi_group_user_count: int = 0
    by_day: pd.DataFrame | None = None  # `sums` with (column, day) columns; None for one day
    common_day_users: pd.Series | None = None  # users on the days when every group ran


def aggregate_by_group(
    source: OnlineResults, root: Path, kpis: Iterable[Kpi], attribute_columns: list[str]
) -> GroupTotals:
    """Sum the columns of `kpis` by group and by day, reading the table in chunks.

    `attribute_columns` must be constant within a group. Memory grows with the groups and days, and
    with the distinct users if `source.user_id` is set.
    """
    kpis = list(kpis)
    counts = [source.users, *(name for kpi in kpis for name in kpi.columns)]
    summed_columns = list(dict.fromkeys(filter(None, counts)))
    if conflicts := sorted(set(attribute_columns) & set(summed_columns)):
        raise InputError(
            f"{source.path}: '{conflicts[0]}' is counted online, so it can't be an offline metric. "
            "Name the column that holds the offline metric."
        )
    group_sums, daily_sums = pd.DataFrame(), pd.DataFrame()
    memberships = []  # distinct (group, user, day) rows
    has_group_column = False
    for rows in _read_chunks(source, root, [*attribute_columns, *summed_columns]):
        _validate_rows(rows, source, kpis, attribute_columns)
        has_group_column = _GROUP in rows
        keys = [rows[name] for name in [_GROUP] * has_group_column + attribute_columns]
        summands = rows[summed_columns].assign(**{ROW_COUNT_COLUMN: 1.0})
        group_sums = _merge_sums(group_sums, summands.groupby(keys, sort=False).sum())
        if _DAY in rows:
            daily_sums = _merge_sums(
                daily_sums, summands.groupby([*keys, rows[_DAY]], sort=False).sum()
            )
        _check_size(group_sums, daily_sums, source.path)
        if source.user_id:
            memberships.append(rows.filter([_GROUP, _USER, _DAY]).drop_duplicates())
    if group_sums.empty:
        raise InputError(f"{source.path} has no group outside leave_out={source.leave_out}.")
    attributes = group_sums.index.to_frame(index=False)
    names = attributes.pop(_GROUP) if has_group_column else _format_group_names(attributes)
    has_days = not daily_sums.empty and len(daily_sums.index.unique(_DAY)) > 1
    by_day = daily_sums.unstack(_DAY, fill_value=0).reindex(group_sums.index) if has_days else None
    group_sums.index = attributes.index = pd.Index(names)
    _check_unique_attributes(attributes, source.path)
    totals = GroupTotals(group_sums, attributes, has_group_column)
    all_memberships = pd.concat(memberships) if memberships else None
    if all_memberships is not None:
        group_user_pairs = all_memberships[[_GROUP, _USER]].drop_duplicates()
        multi_group_user_count = group_user_pairs.loc[
            group_user_pairs[_USER].duplicated(), _USER
        ].nunique()
        totals = replace(
            totals,
            user_counts=_count_users(all_memberships, names),
            multi_group_user_count=multi_group_user_count,
        )
    if by_day is None:
        return totals
    by_day.index = group_sums.index
    common_days = by_day[ROW_COUNT_COLUMN].columns[(by_day[ROW_COUNT_COLUMN] > 0).all()]
    common_day_users = by_day[source.users][common_days].sum(axis=1) if source.users else None
    if all_memberships is not None:
        common_day_users = _count_users(
            all_memberships[all_memberships[_DAY].isin(common_days)], names
        )
    return replace(totals, by_day=by_day, common_day_users=common_day_users)


def _count_users(memberships: pd.DataFrame, groups: Iterable[str]) -> pd.Series:
    return memberships.groupby(_GROUP)[_USER].nunique().reindex(groups, fill_value=0)


def _read_chunks(
    source: OnlineResults, root: Path, numeric_columns: list[str]
) -> Iterator[pd.DataFrame]:
    """Yield data frames indexed by the 1-based row number in the file."""
    id_columns = {_GROUP: source.group or DEFAULT_GROUP_COLUMN} | (
        {_USER: source.user_id} if source.user_id else {}
    )
    kinds: dict[str, ColumnKind] = dict.fromkeys(id_columns.values(), "id")
    # An excluded control has no offline metric. `_validate_rows` rejects NaN in other groups.
    kinds.update(dict.fromkeys(numeric_columns, "number_or_nan" if source.leave_out else "number"))
    needs_group_column = (
        source.group
        or source.user_id
        or source.leave_out
        or DEFAULT_GROUP_COLUMN in numeric_columns
    )
    group_columns = (
        []
        if needs_group_column
        else [
            name
            for name in (DEFAULT_GROUP_COLUMN, *_GROUP_COLUMN_ALIASES)
            if name not in numeric_columns
        ]
    )
    kinds.update(dict.fromkeys(group_columns, "id"))
    day_columns = (
        [source.day] if source.day else [name for name in _DAY_COLUMN_ALIASES if name not in kinds]
    )
    day_columns = day_columns if source.by_day else []
    kinds = dict.fromkeys(day_columns, "feature") | kinds  # type: ignore[assignment]
    first_row_number, unmatched_groups = 1, set(source.leave_out)
    optional_columns = group_columns if source.day else [*group_columns, *day_columns]
    for table in read_table(
        source.path, root, kinds, optional=optional_columns, remedy=MISSING_COLUMN_REMEDY
    ):
        if day := next((name for name in day_columns if name in table.column_names), None):
            table = table.append_column(_DAY, _parse_days(table[day], day, source.path))
        rows = table.to_pandas().set_axis(
            pd.RangeIndex(first_row_number, first_row_number + len(table))
        )
        first_row_number += len(rows)
        id_columns[_GROUP] = next(
            (name for name in group_columns if name in rows), id_columns[_GROUP]
        )
        rows = rows.assign(
            **{key: rows[name].astype(str) for key, name in id_columns.items() if name in rows}
        )
        rows = rows.astype(dict.fromkeys(numeric_columns, float))
        if source.leave_out:
            is_excluded = rows[_GROUP].isin(source.leave_out)
            unmatched_groups -= set(rows.loc[is_excluded, _GROUP].unique())
            rows = rows[~is_excluded]
        yield rows
    if unmatched_groups:
        raise InputError(
            f"{source.path} has no group '{min(unmatched_groups)}' to leave out. "
            "Correct leave_out, or --leave-out."
        )


def _parse_days(column: Column, name: str, path: str) -> Column:
    """Return day labels: the UTC date of a timestamp, or any other value as a string."""
    if pa.types.is_floating(column.type):
        has_timestamps = (pc.max(column).as_py() or 0) >= 1e9
    else:
        has_timestamps = pc.any(pc.match_substring_regex(column, r"\d:\d\d")).as_py()
    try:
        days = to_days(to_timestamps(column)) if has_timestamps else column
    except ColumnValueError:
        raise InputError(
            f"{path}: the times in '{name}' can't be read. Write them such as "
            f"2026-03-01T09:30:00Z, name a column of days (day, or --day), {_POOL_DAYS_REMEDY}."
        ) from None
    return days.cast(pa.string()).fill_null("")


def _validate_rows(
    rows: pd.DataFrame, source: OnlineResults, kpis: list[Kpi], attribute_columns: list[str]
) -> None:
    def reject_rows(name: str, is_invalid: pd.Series, problem: str) -> None:
        if is_invalid.any():
            row = is_invalid.idxmax()
            value = f"{rows.at[row, name]:,.10g}"
            raise InputError(f"{source.path}: '{name}' is {value} in row {row:,}, {problem}")

    def require_counts(name: str, is_integer: bool = True) -> None:
        values = rows[name]
        is_invalid = (
            ~np.isfinite(values) | (values < 0) | (is_integer & (values != np.floor(values)))
        )
        reject_rows(
            name, is_invalid, "which isn't a count. Give whole numbers from 0 up, and no rates."
        )

    for name in attribute_columns:
        reject_rows(name, ~(rows[name].abs() < 1e100), "which can't be used. Give a finite number.")
    if source.users:
        require_counts(source.users)
    for kpi in kpis:
        successes, *trials = kpi.columns
        require_counts(successes)
        if trials:
            require_counts(trials[0], is_integer=not kpi.is_count)
        if kpi.is_count:
            continue
        limit = f"'{trials[0]}'" if trials else "the one trial that a row stands for"
        reject_rows(
            successes,
            rows[successes] > (rows[trials[0]] if trials else 1),
            f"more than {limit}. A rate can't have more successes than trials: write it as "
            "SUCCESSES/TRIALS, or as a count (--count) if one trial can give several.",
        )


def _merge_sums(running_sums: pd.DataFrame, chunk_sums: pd.DataFrame) -> pd.DataFrame:
    if running_sums.empty:
        return chunk_sums
    return (
        pd.concat([running_sums, chunk_sums])
        .groupby(level=chunk_sums.index.names, sort=False)
        .sum()
    )


def _check_size(group_sums: pd.DataFrame, daily_sums: pd.DataFrame, path: str) -> None:
    if len(group_sums) > MAX_GROUPS:
        raise InputError(
            f"{path} has over {MAX_GROUPS:,} groups, or values of the offline metrics. "
            "Give all rows of one test group the same name and the same offline metrics."
        )
    day_count = 0 if daily_sums.empty else len(daily_sums.index.unique(_DAY))
    if day_count > MAX_DAYS or (day_count > 1 and len(group_sums) > MAX_GROUPS_BY_DAY):
        raise InputError(
            f"{path} has {len(group_sums):,} groups on {day_count:,} days, and at most "
            f"{MAX_GROUPS_BY_DAY:,} groups can be compared within {MAX_DAYS:,} days. Name the "
            f"right column of days (day, or --day), {_POOL_DAYS_REMEDY}."
        )


def _format_group_names(attributes: pd.DataFrame) -> list[str]:
    rows: list[Mapping] = attributes.to_dict("records")
    return [", ".join(f"{name} = {value}" for name, value in row.items()) for row in rows]


def _check_unique_attributes(attributes: pd.DataFrame, path: str) -> None:
    duplicates = attributes.index[attributes.index.duplicated()]
    if len(duplicates) == 0:
        return
    values = attributes.loc[duplicates[0]]
    name = values.nunique().idxmax()
    raise InputError(
        f"{path}: the group '{duplicates[0]}' has more than one value of '{name}', such as "
        f"{values[name].min()} and {values[name].max()}. A group is one model, with one value; "
        "give different groups different names."
    )
