"""Offline metrics of a model's exported lists. The lists are streamed; only ranks are kept."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from offab.errors import InputError, format_suggestion
from offab.results import Record
from offab.sessions.clicks import Sessions
from offab.sessions.front import MetricEstimate
from offab.sessions.metrics import MISS, check_k, compute_offline_metrics
from offab.sources.tables import ColumnKind, read_table

MissingListPolicy = Literal["error", "miss", "skip"]

_COLUMNS: dict[str, ColumnKind] = {
    "session_id": "id",
    "step": "number",
    "position": "number",
    "item_id": "id",
}


class ListMetrics(Record):
    k: int
    metrics: dict[str, MetricEstimate]
    sessions: int
    clicks: int
    clicks_without_list: int


def measure_lists(
    path: str | Path,
    sessions: Sessions,
    *,
    k: int = 20,
    root: Path = Path(),
    columns: Mapping[str, str] = {},
    first_position: int = 1,
    missing: MissingListPolicy = "error",
) -> ListMetrics:
    """Evaluate a table of (session_id, step, position, item_id) against the sessions' clicks.

    The list at step n was made from a session's first n clicks, and predicts the next. Without
    `step`, a session has one list, which predicts its last click. `missing` sets how a click with
    no list is treated.
    """
    check_k(k)
    for name in columns:
        if name not in _COLUMNS:
            raise InputError(f"Lists have no column '{name}'. {format_suggestion(name, _COLUMNS)}")
    accumulator = _RankAccumulator(str(path), sessions, k, first_position)
    for table in read_table(str(path), root, _COLUMNS, optional=["step"], rename=columns):
        accumulator.add(table)
    target_clicks = (
        sessions.next_clicks
        if accumulator.has_steps
        else sessions.last_clicks[sessions.lengths > 1]
    )
    has_list = accumulator.filled[target_clicks].any(axis=1)
    accumulator.check(target_clicks, has_list, missing)
    clicks = target_clicks[has_list] if missing == "skip" else target_clicks
    session_indices = sessions.session_indices[clicks]
    return ListMetrics(
        k=k,
        metrics=compute_offline_metrics(
            accumulator.ranks[clicks], sessions.is_ordered[clicks], session_indices, k
        ),
        sessions=np.count_nonzero(np.bincount(session_indices)),
        clicks=len(clicks),
        clicks_without_list=np.count_nonzero(~has_list),
    )


class _RankAccumulator:
    """Records, for each click, the rank of its item in the list that predicts it."""

    def __init__(self, path: str, sessions: Sessions, k: int, first_position: int) -> None:
        self._path = path
        self._sessions = sessions
        self._k = k
        self._first_position = first_position
        self._ids = pd.Index(sessions.ids.to_pandas())
        self._has_known_item, self._example_item = False, ""
        self.has_steps = False
        self.ranks = np.full(len(sessions.items), MISS, np.int32)
        self.filled = np.zeros((len(sessions.items), (k + 7) // 8), np.uint8)  # a bit mask by click

    def add(self, table: pa.Table) -> None:
        sessions = self._sessions
        self.has_steps = "step" in table.column_names
        session = self._find_session_indices(table["session_id"])
        lengths = sessions.lengths[session]
        step = self._read_steps(table, session) if self.has_steps else lengths - 1
        position_index = self._read_integers(
            table, "position", self._first_position, "--first-position sets the first."
        )
        position_index -= self._first_position
        # The list after a session's last click has nothing to predict.
        is_evaluated = (position_index < self._k) & (step >= 1) & (step < lengths)
        click = (sessions.starts[session] + step)[is_evaluated]
        position_index = position_index[is_evaluated]
        self._mark_filled(click, position_index)
        items = table["item_id"].filter(is_evaluated).cast(pa.string())
        if len(items) and not self._has_known_item:
            self._has_known_item = pc.any(pc.is_in(sessions.catalogue, pc.unique(items))).as_py()
            self._example_item = items[0].as_py()
        is_hit = pc.equal(items, sessions.catalogue.take(sessions.items[click])).to_numpy()
        # A list may repeat an item, and then its best position counts.
        self.ranks[click[is_hit][self.ranks[click[is_hit]] == MISS]] = self._k
        np.minimum.at(self.ranks, click[is_hit], position_index[is_hit] + 1)

    def check(
        self, target_clicks: np.ndarray, has_list: np.ndarray, missing: MissingListPolicy
    ) -> None:
        if not has_list.any():
            raise InputError(
                f"{self._path} has no list, within the first {self._k} positions, for any click "
                "that follows another. Step n is the list made from a session's first n clicks."
            )
        if not self._has_known_item:
            raise InputError(
                f"{self._path}: no id in the column 'item_id', such as '{self._example_item}', is "
                f"among the sessions', such as '{self._sessions.catalogue[0]}'. Use the same ids."
            )
        if missing == "error" and not has_list.all():
            raise InputError(
                f"{self._path} has no list for {np.count_nonzero(~has_list):,} of "
                f"{len(target_clicks):,} clicks, such as "
                f"{self._describe_click(target_clicks[~has_list][0])}. Give --missing miss to "
                "count them as misses, or --missing skip to leave them out."
            )

    def _find_session_indices(self, ids: pa.ChunkedArray) -> np.ndarray:
        encoded = ids.combine_chunks().dictionary_encode()
        distinct = encoded.dictionary.cast(pa.string())
        indices = self._ids.get_indexer(distinct.to_pandas())
        if (indices < 0).any():
            raise InputError(
                f"{self._path}: the column 'session_id' holds '{distinct[indices.argmin()]}', "
                f"which isn't among the sessions, such as '{self._ids[0]}'. Give the sessions "
                "that the lists were made for."
            )
        return indices[encoded.indices.to_numpy()]

    def _read_steps(self, table: pa.Table, session: np.ndarray) -> np.ndarray:
        hint = "It counts the clicks that the model had seen."
        steps = self._read_integers(table, "step", 1, hint)
        lengths = self._sessions.lengths[session]
        if (steps > lengths).any():
            row = (steps > lengths).argmax()
            raise InputError(
                f"{self._path}: the column 'step' holds {steps[row]} for the session "
                f"'{self._ids[session[row]]}', which has {lengths[row]} clicks. {hint}"
            )
        return steps

    def _read_integers(self, table: pa.Table, name: str, minimum: int, hint: str) -> np.ndarray:
        values = table[name].to_numpy()
        is_valid = (values >= minimum) & (values < 2**31) & (values == np.floor(values))
        if not is_valid.all():
            raise InputError(
                f"{self._path}: the column '{name}' holds {values[is_valid.argmin()]:g}, which "
                f"isn't a whole number from {minimum} up. {hint}"
            )
        return values.astype(np.int64)

    def _mark_filled(self, click: np.ndarray, position_index: np.ndarray) -> None:
        """Set the positions' bits. Duplicates are errors, because they would inflate recall."""
        click, position_index = np.divmod(
            keys := np.sort(click * self._k + position_index), self._k
        )
        byte, bit = (click, position_index // 8), (1 << position_index % 8).astype(np.uint8)
        is_duplicate = (self.filled[byte] & bit > 0) | (np.diff(keys, prepend=-1) == 0)
        if is_duplicate.any():
            row = is_duplicate.argmax()
            raise InputError(
                f"{self._path} has two rows for position "
                f"{position_index[row] + self._first_position} of "
                f"{self._describe_click(click[row])}. Keep one model's lists in a file, and give "
                "a session's several lists a column 'step'."
            )
        np.bitwise_or.at(self.filled, byte, bit)

    def _describe_click(self, click: int) -> str:
        session = self._sessions.session_indices[click]
        return f"session '{self._ids[session]}' at step {click - self._sessions.starts[session]}"
