"""Finds the items, days and arms on which a metric's unmatched responses are concentrated.

A uniform loss scales every estimate alike. A concentrated one changes the ranking of policies.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd
import pyarrow as pa

from offab.kernels.hashing import encode_ids
from offab.log.impressions import encode_rows
from offab.log.match_counts import LossCluster
from offab.log.unmatched_events import UnmatchedEvents
from offab.quality.responses import MIN_EXPECTED_RESPONSES, MIN_LOST_RESPONSES

_FALSE_ALARM_RATE = 1e-4  # for each of the three dimensions
# An unknown id is an alias of an item if this share of its events follow that item's impression,
_MIN_ALIAS_SHARE = 0.98
_MAX_BASE_SHARE = 0.9  # and the item is shown in no more than this share of all contexts.
_ALL_UNKNOWN_IDS = _ITEMS_WITHOUT_RESPONSE = np.iinfo(np.int64).min  # reserved codes


@dataclass(frozen=True)
class _Log:
    """The log's shards, each of which has all the rows of its users."""

    read_shards: Callable[[], Iterable[pa.Table]]
    metric: str
    context_columns: list[str]
    arm_column: str | None

    def iter_frames(self) -> Iterator[pd.DataFrame]:
        """Yield each shard with codes for its ids, and `arm` and `day` as they are."""
        for shard in self.read_shards():
            columns = {
                "context": encode_rows(shard, self.context_columns),
                "item": encode_ids(shard["item_id"]),
                "user": encode_rows(shard, ["user_id"]),
                "attributed": shard[self.metric].to_numpy() != 0,
            }
            for name, column in (("day", "day"), ("arm", self.arm_column)):
                if column in shard.column_names:
                    columns[name] = shard[column]
            yield pa.table(columns).to_pandas(date_as_object=False)

    def find_item_id(self, code: int) -> str:
        return next(
            str(shard["item_id"][int(is_item.argmax())])
            for shard in self.read_shards()
            if (is_item := encode_ids(shard["item_id"]) == code).any()
        )


def find_loss_clusters(
    read_shards: Callable[[], Iterable[pa.Table]],
    metric: str,
    unmatched: UnmatchedEvents,
    arm_column: str | None,
    max_unmatched: float,
) -> list[LossCluster]:
    """Return at most one cluster for each dimension: its groups that lose over `max_unmatched`.

    Args:
        read_shards: Returns the extracted log's rows, with the column `metric`.
    """
    if len(unmatched.table) < MIN_LOST_RESPONSES:
        return []
    log = _Log(read_shards, metric, unmatched.context_columns, arm_column)
    events = unmatched.table.to_pandas(date_as_object=False)
    lost_events = events[events.is_lost]
    counts, lost_arms = _count_rows(log, lost_events, unmatched.has_users)

    logged_items = lost_events.item[lost_events.is_item_logged]
    losses = {"item": _estimate_excess(counts["item"], logged_items, may_be_uniform=True)}
    counts["item"], alias_losses = _count_alias_events(log, events, counts["item"])
    losses["item"] = losses["item"].combine(alias_losses, max, 0)
    if "day" in counts:
        days = counts["day"]
        days = days[days.index >= pd.Timestamp(unmatched.first_day or days.index.min())]
        losses["day"] = _estimate_excess(days, lost_events.day)
    if "arm" in counts:
        losses["arm"] = _estimate_excess(counts["arm"], lost_arms)
        # An event with an unknown request and no user id has no arm, but its arm has no response.
        expected = _compute_expected_responses(counts["arm"])[_lacks_responses(counts["arm"])]
        losses["arm"] = losses["arm"].combine(expected.clip(upper=len(lost_events)), max, 0)

    clusters = []
    for dimension, lost in losses.items():
        attributed = counts[dimension].attributed[lost.index]
        lost = lost[(lost >= MIN_LOST_RESPONSES) & (lost > max_unmatched * (lost + attributed))]
        if _ITEMS_WITHOUT_RESPONSE in lost.index.tolist() and len(lost) > 1:
            lost = lost.drop(_ITEMS_WITHOUT_RESPONSE)  # a specific item is the more useful report
        if len(lost):
            label = _format_label(log, dimension, lost.idxmax(), len(lost) - 1)
            clusters.append(
                LossCluster(label, round(lost.sum()), int(attributed[lost.index].sum()))
            )
    return clusters


def _count_rows(
    log: _Log, lost_events: pd.DataFrame, has_users: bool
) -> tuple[dict[str, pd.DataFrame], pd.Series]:
    """Return `rows` and `attributed` by item, day and arm; and the arms of `lost_events`.

    An event has the arm of its context or else of its user, if the log gives that only one.
    """
    counts: dict[str, pd.DataFrame] = {}
    keys = ["context", "user"] if has_users else ["context"]
    arms: dict[str, list[pd.DataFrame]] = {key: [] for key in keys}
    for rows in log.iter_frames():
        for dimension in {"item", "day", "arm"}.intersection(rows):
            sums = rows.groupby(dimension).attributed.agg(rows="size", attributed="sum")
            counts[dimension] = (
                counts[dimension].add(sums, fill_value=0) if dimension in counts else sums
            )
        for key in keys if "arm" in rows else ():
            arms[key].append(
                rows.loc[rows[key].isin(lost_events[key]), [key, "arm"]].drop_duplicates()
            )
    event_arms = [
        lost_events[key]
        .map(
            pd.concat(frames)
            .drop_duplicates()
            .drop_duplicates(key, keep=False)
            .set_index(key)
            .arm.astype(object)
        )
        .astype(object)
        for key, frames in arms.items()
        if frames
    ]
    return counts, reduce(pd.Series.fillna, event_arms) if event_arms else pd.Series()


def _estimate_excess(
    counts: pd.DataFrame, event_groups: pd.Series, may_be_uniform: bool = False
) -> pd.Series:
    """Return each group's lost events beyond what the others' predict, where that is significant.

    Events of other traffic may be proportional to a group's responses or to its rows, or, with
    `may_be_uniform`, be equal for all groups. The largest prediction is used.
    """
    lost = event_groups.value_counts().reindex(counts.index, fill_value=0)
    weights = counts.assign(uniform=1) if may_be_uniform else counts
    shares = weights / (weights.sum() - weights).clip(lower=1)
    expected = shares.max(axis=1) * (lost.sum() - lost + 1)
    # Chernoff's bound on the log-probability of the Poisson tail.
    log_bound = lost - expected - lost * np.log(lost.clip(lower=1) / expected)
    is_significant = log_bound < np.log(_FALSE_ALARM_RATE / max(len(counts), 1))
    excess = (lost - expected).clip(upper=counts.rows - counts.attributed)
    return excess[is_significant & (excess > 0)]


def _compute_expected_responses(counts: pd.DataFrame) -> pd.Series:
    return counts.rows * counts.attributed.sum() / counts.rows.sum()


def _lacks_responses(counts: pd.DataFrame) -> pd.Series:
    """Return whether each group has no response, though the log's mean rate predicts many."""
    expected = _compute_expected_responses(counts)
    return (counts.attributed == 0) & (expected >= MIN_EXPECTED_RESPONSES)


def _count_alias_events(
    log: _Log, events: pd.DataFrame, item_counts: pd.DataFrame
) -> tuple[pd.DataFrame, pd.Series]:
    """Count, by logged item, the events whose unknown id is another spelling of that item.

    Such an id occurs only in contexts that showed the item, which an advert's id doesn't. Rare
    aliases are tested together, against all the items that have no response.

    Returns:
        `item_counts` with a row for _ITEMS_WITHOUT_RESPONSE, and the counts.
    """
    unknown = events.loc[~events.is_item_logged, ["context", "item"]]
    if len(unknown) < MIN_LOST_RESPONSES or not log.context_columns:
        return item_counts, pd.Series()
    unknown = unknown.rename(columns={"item": "alias"})
    aliases = unknown[unknown.groupby("alias").alias.transform("size") >= MIN_LOST_RESPONSES]
    is_by_request = log.context_columns != ["user_id"]
    if is_by_request:
        aliases = pd.concat([aliases, unknown.assign(alias=_ALL_UNKNOWN_IDS).drop_duplicates()])
    pairs, base_shares = _count_cooccurrences(log, aliases, item_counts)
    pairs = pairs[pairs.together >= np.maximum(_MIN_ALIAS_SHARE * pairs.total, MIN_LOST_RESPONSES)]
    pairs = pairs.assign(base=pairs.item.map(base_shares))

    lacks_responses = pairs.item.isin(item_counts.index[_lacks_responses(item_counts)])
    is_significant = (pairs.base <= _MAX_BASE_SHARE) & (
        pairs.together * np.log(pairs.base) < np.log(_FALSE_ALARM_RATE / len(item_counts))
    )
    # A user's other purchases correlate with the items shown, so both signs are required then.
    pairs = pairs[
        lacks_responses | is_significant if is_by_request else lacks_responses & is_significant
    ]
    pairs = pairs.assign(
        is_pooled=pairs.item == _ITEMS_WITHOUT_RESPONSE, lacks_responses=lacks_responses
    )
    pairs = pairs.sort_values(
        ["is_pooled", "lacks_responses", "base"], ascending=[True, False, True]
    )
    pairs = pairs.drop_duplicates("alias")
    is_total = pairs.alias == _ALL_UNKNOWN_IDS
    by_alias, totals = (
        pairs[mask].groupby("item").together.sum() for mask in (~is_total, is_total)
    )
    item_counts = item_counts.reindex([*item_counts.index, _ITEMS_WITHOUT_RESPONSE], fill_value=0)
    return item_counts, by_alias.combine(totals, max, 0)


def _count_cooccurrences(
    log: _Log, aliases: pd.DataFrame, item_counts: pd.DataFrame
) -> tuple[pd.DataFrame, pd.Series]:
    """Return the pairs of `alias` and `item`, and the share of contexts that show each item.

    A pair's `total` is the alias's number of logged contexts, of which `together` show the item.
    """
    items_without_response = item_counts.index[item_counts.attributed == 0]
    context_count = 0
    sums: list[pd.Series] = []
    for rows in log.iter_frames():
        shown = rows[["context", "item"]]
        pooled = shown[shown.item.isin(items_without_response)].assign(item=_ITEMS_WITHOUT_RESPONSE)
        shown = pd.concat([shown, pooled]).drop_duplicates()
        logged_aliases = aliases[aliases.context.isin(shown.context)]
        shard_sums = [
            logged_aliases.merge(shown).value_counts(["alias", "item"]),
            logged_aliases.alias.value_counts(),
            shown.item.value_counts(),
        ]
        sums = [
            old.add(new, fill_value=0) for old, new in zip(sums, shard_sums, strict=False)
        ] or shard_sums
        context_count += shown.context.nunique()
    together, totals, item_contexts = sums
    pairs = together.reset_index(name="together")
    return pairs.assign(total=pairs.alias.map(totals)), item_contexts / context_count


def _format_label(log: _Log, dimension: str, group: object, other_count: int) -> str:
    if dimension == "day":
        name = f"{group:%Y-%m-%d}"
    elif dimension == "arm":
        name = f"the arm '{group}'"
    elif group == _ITEMS_WITHOUT_RESPONSE:
        name = "items that have no matched response"
    else:
        name = f"the item '{log.find_item_id(int(str(group)))[:60]}'"
    return f"{name} and {other_count:,} more" if other_count else name
