"""For a log with one row per request, infers which list was shown and which is its pool."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.config.log import UNDECIDED
from offab.scaffold.column_names import (
    AMOUNT_WORDS,
    GOAL_WORDS,
    POOL_WORDS,
    PROBABILITY_PATTERN,
    SCORE_PATTERN,
    SHOWN_WORDS,
    find_synonym,
    has_word,
)
from offab.scaffold.draft import ProjectDraft
from offab.sources.parsing import (
    Column,
    ColumnValueError,
    extract_field,
    get_list_lengths,
    is_list,
    is_text,
    replace_list_values,
    to_ids,
    to_lists,
    to_numbers,
)

type _IdLists = list[list[str]]  # the item ids of each request

_MIN_RANKING_AGREEMENT = 0.99  # the share of lists that production's score must reproduce
_MIN_POOL_OVERLAP = 0.6  # the mean share of shown items in the pool; adverts aren't in it


def flatten_list_columns(sample: Mapping[str, Column], draft: ProjectDraft) -> dict[str, Column]:
    """Return `sample` with the shown list, and the lists aligned with it, flattened.

    Records log.items, log.pool and log.chosen in `draft`.
    """
    lists = {name: column for name in sample if (column := _try_to_lists(sample[name])) is not None}
    item_lists = {
        name: ids for name in lists if (ids := _extract_item_ids(name, lists[name])) is not None
    }
    columns = {name: column for name, column in sample.items() if name not in lists}
    if not item_lists:
        return dict(sample)
    shown, *alternatives = _find_shown_lists(item_lists, lists)
    item_column = find_synonym("item_id", columns)
    if item_column and not _is_request_context(columns[item_column], shown, item_lists[shown]):
        return dict(sample)
    draft.log["items"] = UNDECIDED if alternatives else shown
    if alternatives:
        options = ", ".join([shown, *alternatives])
        draft.warnings.append(f"Set log.items to the one of {options} that lists the items shown.")
    elif len(item_lists) > 1:
        draft.warnings.append(f"'{shown}' is taken for the items that were shown.")
    pools = (
        name
        for name in item_lists
        if name != shown and _is_mostly_subset(item_lists[shown], item_lists[name])
    )
    if not alternatives and (pool := next(pools, None)):
        _add_pool(pool, lists, item_lists[pool], item_lists[shown], draft)
    for name, column in lists.items():
        if _are_aligned(column, lists[shown]):
            columns[name] = pc.list_flatten(column)
        elif has_word(name, GOAL_WORDS) and not _are_measurements(column):
            columns[name], draft.chosen[name] = pc.list_flatten(column), name
    if fields := _list_fields(lists[shown]):
        del columns[shown]
        for field in fields:
            name = f"{shown}.{field}" if field in sample or field == "id" else field
            columns[name] = pc.list_flatten(extract_field(lists[shown], field))
        if _find_id_field(fields) == "id":
            draft.columns["item_id"] = f"{shown}.id"
    elif not alternatives:
        draft.columns["item_id"] = shown
    return columns


def _is_request_context(item_ids: Column, list_name: str, id_lists: _IdLists) -> bool:
    """Return whether a scalar item column is the page's own item, and not an impression.

    It is if the list is named as the shown one, and most rows' lists don't contain their item.
    """
    with suppress(ColumnValueError):
        singletons = [[item_id] for item_id in to_ids(item_ids).to_pylist()]
        return has_word(list_name, SHOWN_WORDS) and not _is_mostly_subset(singletons, id_lists)
    return False


def _try_to_lists(column: Column) -> Column | None:
    with suppress(ColumnValueError):
        if is_list(column) or (is_text(column) and pc.all(pc.starts_with(column, "[")).as_py()):
            return to_lists(column)
    return None


def _list_fields(lists: Column) -> list[str]:
    return lists.type.value_type.names if pa.types.is_struct(lists.type.value_type) else []


def _find_id_field(fields: list[str]) -> str | None:
    return find_synonym("item_id", fields) or ("id" if "id" in fields else None)


def _flatten_numbers(lists: Column) -> np.ndarray:
    """Return the elements, with NaN for those that aren't numbers."""
    return to_numbers(pc.list_flatten(lists), lenient=True).to_numpy(zero_copy_only=False)


def _are_aligned(lists: Column, other_lists: Column) -> bool:
    return np.array_equal(get_list_lengths(lists), get_list_lengths(other_lists))


def _are_measurements(lists: Column) -> bool:
    """Return whether the elements are binary or fractional, and so can't be ids."""
    numbers = _flatten_numbers(lists)
    return len(numbers) > 0 and bool(np.isin(numbers, [0, 1]).all() or (numbers % 1 > 0).any())


def _extract_item_ids(name: str, lists: Column) -> _IdLists | None:
    """Return None if the column can't hold lists of items."""
    if fields := _list_fields(lists):
        lists = extract_field(lists, _find_id_field(fields) or fields[0])
    elif (
        _are_measurements(lists)
        or PROBABILITY_PATTERN.search(name)
        or has_word(name, (*GOAL_WORDS, *AMOUNT_WORDS))
        or find_synonym("position", [name])
    ):
        return None
    with suppress(ColumnValueError):
        return replace_list_values(lists, to_ids(pc.list_flatten(lists))).to_pylist()
    return None


def _is_mostly_subset(inner_lists: _IdLists, outer_lists: _IdLists) -> bool:
    shares = [
        len(set(inner) & set(outer)) / len(set(inner))
        for inner, outer in zip(inner_lists, outer_lists, strict=True)
        if inner
    ]
    return sum(shares) > _MIN_POOL_OVERLAP * len(shares)


def _find_shown_lists(item_lists: Mapping[str, _IdLists], lists: Mapping[str, Column]) -> list[str]:
    """Return the columns that may be the shown list. A heuristic that matches none is skipped."""
    response_lists = [
        column
        for name, column in lists.items()
        if has_word(name, GOAL_WORDS) and _are_measurements(column)
    ]

    def has_responses(name: str) -> bool:
        return any(_are_aligned(column, lists[name]) for column in response_lists) or any(
            has_word(field, GOAL_WORDS) and not SCORE_PATTERN.search(field)
            for field in _list_fields(lists[name])
        )

    def is_drawn_from_pool(name: str) -> bool:
        return any(
            get_list_lengths(lists[pool]).sum() > get_list_lengths(lists[name]).sum()
            and has_word(pool, POOL_WORDS)
            and _is_mostly_subset(item_lists[name], item_lists[pool])
            for pool in item_lists
        )

    names = list(item_lists)
    for heuristic in (
        has_responses,
        lambda name: has_word(name, SHOWN_WORDS),
        is_drawn_from_pool,
        lambda name: not has_word(name, POOL_WORDS),
        lambda name: find_synonym("item_id", [name]),
    ):
        names = list(filter(heuristic, names)) or names
    return names


def _add_pool(
    pool_name: str,
    lists: Mapping[str, Column],
    pool_ids: _IdLists,
    shown_ids: _IdLists,
    draft: ProjectDraft,
) -> None:
    """Record log.pool and its scores. The first that reproduces the lists is production's."""
    pool = lists[pool_name]
    fields = _list_fields(pool)
    columns = {field: extract_field(pool, field) for field in fields} or {
        name: column for name, column in lists.items() if _are_aligned(column, pool)
    }
    id_field = _find_id_field(fields) or next(iter(fields), "item_id")
    draft.log["pool"] = (
        pool_name
        if id_field == "item_id"
        else {"items": pool_name, "columns": {"item_id": id_field}}
    )
    draft.warnings.append(
        f"'{pool_name}' is taken for the pool that each request's items were chosen from."
    )
    for name, column in columns.items():
        if name == pool_name or not SCORE_PATTERN.search(name):
            continue
        if np.isnan(values := _flatten_numbers(column)).all():
            continue
        scores_by_request = np.split(values, get_list_lengths(pool).cumsum()[:-1])
        is_reproduced = [
            [ids[index] for index in np.argsort(-scores, kind="stable")[: len(shown)]] == shown
            for ids, scores, shown in zip(pool_ids, scores_by_request, shown_ids, strict=True)
        ]
        if draft.ranking_score is None and np.mean(is_reproduced) >= _MIN_RANKING_AGREEMENT:
            draft.ranking_score = name
        else:
            draft.other_scores.append(name)
