"""The responses that were attributed to no impression, as the quality checks need them."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from offab.log.impressions import encode_rows, get_request_columns
from offab.storage.partitioning import UNMATCHED_COLUMN_PREFIX


@dataclass(frozen=True)
class UnmatchedEvents:
    """One metric's unmatched events that are lost, or that name an item which the log never shows.

    Attributes:
        table: A row for each distinct key. `context`, `item` and `user` are int64 codes, of which
            the last two are 0 if the events have no such column. `day` is a date32. `is_lost` is
            whether it counts against log.max_unmatched, and `is_item_logged` whether the log has
            its item.
        context_columns: The log's columns that `context` encodes: the request's or the user's.
        has_users: Whether `user` is known.
        first_day: The first day on which an event can count as lost, if earlier days exist.
    """

    table: pa.Table
    context_columns: list[str]
    has_users: bool = False
    first_day: date | None = None

    @classmethod
    def from_chosen(cls, shards: Iterable[pa.Table], metric: str) -> UnmatchedEvents:
        """Return an event for each request that has an unmatched id under log.chosen."""
        frames, context_columns = [], []
        for shard in shards:
            rows = shard.filter(pc.greater(shard[UNMATCHED_COLUMN_PREFIX + metric], 0))
            context_columns = get_request_columns(rows.column_names)
            days = rows["day"] if "day" in rows.column_names else pa.nulls(len(rows), pa.date32())
            columns = {"context": encode_rows(rows, context_columns), "day": days}
            frames.append(pa.table(columns).to_pandas().drop_duplicates("context"))
        frame = pd.concat(frames).assign(
            item=np.int64(0), user=np.int64(0), is_lost=True, is_item_logged=False
        )
        return cls(pa.Table.from_pandas(frame, preserve_index=False), context_columns)
