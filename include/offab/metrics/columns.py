"""Expresses each metric as the ratio of two sums over the log's rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np

from offab.config.metrics import Metric
from offab.kernels import hashing
from offab.log.impressions import Impressions, encode_rows, get_request_columns
from offab.metrics.items import ItemTable

type Level = Literal["item", "request", "user"]
LEVELS: tuple[Level, ...] = ("item", "request", "user")  # from the finest unit to the coarsest


@dataclass(frozen=True)
class MetricDefinitions:
    """The parts of the metrics' definitions that come from data, not from settings."""

    levels: Mapping[str, Level]  # by response column: the unit that has one value of it
    item_tables: Mapping[str, ItemTable]  # by metric


class MetricColumns:
    """Computes arrays with one value for each of `rows`, before the rows' sample weights."""

    def __init__(self, rows: Impressions, definitions: MetricDefinitions) -> None:
        self.rows, self.definitions = rows, definitions

    @cached_property
    def user(self) -> np.ndarray:
        """Each row's user index, from 0."""
        row_counts = np.diff(self.rows.unit_offsets)
        return np.repeat(np.arange(len(row_counts)), row_counts)

    @cached_property
    def request(self) -> np.ndarray:
        """Each row's request index, from 0. Without request_id, a user's timestamp defines one."""
        rows = self.rows
        names = [name for name in get_request_columns(rows.table.column_names) if name != "user_id"]
        if not names:
            return np.arange(len(rows))
        keys = hashing.combine_codes([self.user, encode_rows(rows.table, names)], len(rows))
        return hashing.factorize(keys)[0]

    def get_unit_indices(self, level: Level) -> np.ndarray:
        """Return the index of each row's impression, request or user."""
        if level == "item":
            return np.arange(len(self.rows))
        return self.request if level == "request" else self.user

    def compute_unit_shares(self, level: Level) -> np.ndarray:
        """Return each row's share of its unit, so that the weighted sum counts the units."""
        if level == "item":
            return np.ones(len(self.rows))
        if level == "request" and self.rows.has_column("_weight"):
            return (self.rows.position == 0) * 1.0  # a sampled request lacks some of its rows
        unit = self.get_unit_indices(level)
        return 1 / np.bincount(unit)[unit]

    def compute_row_values(self, column: str) -> np.ndarray:
        """Return `column`, with a value that a request or a user repeats divided among its rows."""
        shares = self.compute_unit_shares(self.definitions.levels[column])
        return self.rows.get_values(column) * shares

    def count_responses(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each row has a response, and how many rows of its request have one."""
        has_response = (self.rows.get_values(column) != 0) * 1.0
        return has_response, np.bincount(self.request, has_response)[self.request]

    def compute_ratio_columns(
        self, name: str, metric: Metric
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the numerator and denominator columns; None for `coverage`, which isn't a sum."""
        if metric.item_table:
            return self._compute_slate_columns(self.definitions.item_tables[name], metric)
        if metric.ratio:
            numerator, denominator = map(self.compute_row_values, metric.ratio)
            return numerator, denominator
        (column,) = metric.get_response_columns(name)
        if metric.any:
            has_response, response_counts = self.count_responses(column)
            numerator = has_response / np.maximum(response_counts, 1)
            return numerator, self.compute_unit_shares("request")
        level = metric.per or self.definitions.levels[column]
        return self.compute_row_values(column), self.compute_unit_shares(level)

    def _compute_slate_columns(
        self, table: ItemTable, metric: Metric
    ) -> tuple[np.ndarray, np.ndarray] | None:
        group = table.lookup_groups(self.rows.get_codes("item_id"))
        if metric.share:
            return (group == table.selected_group) * 1.0, self.compute_unit_shares("item")
        if metric.distinct:
            pair = hashing.factorize(self.request * table.group_count + group)[0]
            return 1 / np.bincount(pair)[pair], self.compute_unit_shares("request")
        return None

    def infer_level(self, column: str) -> Level | None:
        """Return the coarsest unit within which `column` is constant; None if undetermined.

        A constant column is no evidence, and nor are the zeros that fill most requests, or
        requests that have one row.
        """
        values = self.rows.get_values(column)
        if values.min() == values.max():
            return None
        inferred: Level | None = None
        for finer_level, level in pairwise(LEVELS):
            unit = self.get_unit_indices(level)
            unit_values = np.empty(unit.max() + 1)
            unit_values[unit] = values
            if (values != unit_values[unit]).any():
                return inferred or "item"
            first_rows = hashing.factorize(self.get_unit_indices(finer_level))[1]
            if unit_values[np.bincount(unit[first_rows]) > 1].any():
                inferred = level
        return inferred
