"""Counts how the ids in one column of a side table match those of the log, in bounded memory."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offab.kernels.hashing import (
    BUCKET_COUNT,
    are_integers,
    assign_buckets,
    encode_ids,
    factorize,
    search_sorted_exact,
)
from offab.sources.parsing import Column

_MAX_IDS = 2**21  # of a larger table, a hash sample of the ids is matched


class IdMatcher:
    """Accumulates the matches of a table's distinct ids, which the arrays are aligned with.

    Attributes:
        is_matched: Whether the log or a pool has the id.
        is_respelled: Whether they have one that differs only in case, leading zeros or `.0`.
        respelled_rows: The number of unmatched log rows that have such an id.
        collision_share: The share of the ids that differ only in that way from another of them.
        rows, matched_rows: Counts of the log's rows: all under None, and a group's under
            (dimension, label).
        example: One of the table's ids, and one of the log's that the table lacks.
        has_integer_ids: Whether all ids are integers, in the table and in the log.
    """

    def __init__(self, id_columns: Iterable[Column], max_ids: int = _MAX_IDS) -> None:
        self._bucket_limit = BUCKET_COUNT
        self.example: dict[str, str] = {}
        self.has_integer_ids = {"table": True, "log": True}
        codes = normalized = np.empty(0, np.int64)
        for ids in id_columns:
            ids = pc.unique(ids)
            self.example.setdefault("table", str(ids[0]))
            self.has_integer_ids["table"] &= _are_integers(ids)
            codes, first_indices = np.unique(np.r_[codes, encode_ids(ids)], return_index=True)
            normalized = np.r_[normalized, _encode_normalized(ids)][first_indices]
            while self._is_sampled(normalized).sum() > max_ids:
                self._bucket_limit //= 2
            is_sampled = self._is_sampled(normalized)
            codes, normalized = codes[is_sampled], normalized[is_sampled]
        self._codes, self._normalized_order = codes, np.argsort(normalized)
        self._normalized = normalized[self._normalized_order]
        group_sizes = np.unique(normalized, return_counts=True)[1]
        self.collision_share = group_sizes[group_sizes > 1].sum() / max(len(codes), 1)
        self.is_matched, self.is_respelled = np.zeros((2, len(codes)), bool)
        self.respelled_rows = np.zeros(len(codes), np.int64)
        self.rows: Counter[tuple[str, str] | None] = Counter()
        self.matched_rows: Counter[tuple[str, str] | None] = Counter()

    def add_log_rows(self, ids: Column, groups: Mapping[str, Column]) -> None:
        """Count some rows of the log. `groups` has each row's label in each dimension."""
        if not len(ids):
            return
        codes = encode_ids(ids)
        row_indices, first_rows = factorize(codes)
        ids, row_counts = ids.take(first_rows), np.bincount(row_indices)
        normalized = _encode_normalized(ids)
        is_found, is_sampled = self._mark_matched(codes[first_rows]), self._is_sampled(normalized)
        self.has_integer_ids["log"] &= _are_integers(ids)
        if (is_missing := is_sampled & ~is_found).any():
            self.example.setdefault("log", str(ids[int(is_missing.argmax())]))
            self._mark_respelled(normalized[is_missing], row_counts[is_missing])
        for counter, is_counted in ((self.rows, is_sampled), (self.matched_rows, is_found)):
            counter[None] += int(row_counts[is_counted].sum())
            for dimension, labels in groups.items():
                for entry in pc.value_counts(labels.filter(is_counted[row_indices])).to_pylist():
                    counter[dimension, str(entry["values"])] += entry["counts"]

    def add_pool_items(self, codes: np.ndarray) -> None:
        """Count the items of some pools, of which only the codes are known."""
        codes = codes[factorize(codes)[1]]
        missing_codes = codes[~self._mark_matched(codes)]
        self._mark_respelled(missing_codes, np.zeros(len(missing_codes), np.int64))

    def _is_sampled(self, normalized: np.ndarray) -> np.ndarray:
        return assign_buckets(normalized) < self._bucket_limit

    def _mark_matched(self, codes: np.ndarray) -> np.ndarray:
        """Return whether the table has each of `codes`."""
        indices = search_sorted_exact(codes, self._codes)
        self.is_matched[indices[indices >= 0]] = True
        return indices >= 0

    def _mark_respelled(self, normalized: np.ndarray, row_counts: np.ndarray) -> None:
        sorted_indices = search_sorted_exact(normalized, self._normalized)
        indices = self._normalized_order[sorted_indices[sorted_indices >= 0]]
        self.is_respelled[indices] = True
        np.add.at(self.respelled_rows, indices, row_counts[sorted_indices >= 0])


def _are_integers(ids: Column) -> bool:
    return pa.types.is_integer(ids.type) or are_integers(
        pa.chunked_array(getattr(ids, "chunks", [ids]))
    )


def _encode_normalized(ids: Column) -> np.ndarray:
    """Return the codes of `ids` in lower case, without leading zeros or a trailing `.0`."""
    if not pa.types.is_integer(ids.type):
        ids = pc.replace_substring_regex(pc.utf8_lower(ids), r"\.0+$", "")
        ids = pc.replace_substring_regex(ids, r"(^|\D)0+(\d)", r"\1\2")
    return encode_ids(ids)
