"""The responses whose changes determine each metric's uplift."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from offab.config.metrics import Metric
from offab.metrics.columns import Level, MetricColumns, MetricDefinitions


@dataclass(frozen=True)
class Response:
    """A reward that is modelled and weighted: one log column, or its indicator."""

    column: str
    level: Level  # the unit that has one value of the column
    is_indicator: bool = False  # 1 where the column isn't 0, for an `any` metric

    @property
    def name(self) -> str:
        return f"any {self.column}" if self.is_indicator else self.column

    def get_values(self, columns: MetricColumns) -> np.ndarray:
        """Return the response on each row, as a new float64 array."""
        values = columns.rows.get_values(self.column)
        return np.array(values != 0 if self.is_indicator else values, np.float64)


def list_metric_responses(
    name: str, metric: Metric, definitions: MetricDefinitions
) -> list[Response]:
    """Return two responses for a ratio, none for a slate metric, and otherwise one."""
    return [
        Response(column, definitions.levels[column], bool(metric.any))
        for column in metric.get_response_columns(name)
    ]


def collect_responses(
    metrics: Mapping[str, Metric], definitions: MetricDefinitions
) -> dict[str, Response]:
    """Return the distinct responses of `metrics`, by name."""
    return {
        response.name: response
        for name, metric in metrics.items()
        for response in list_metric_responses(name, metric, definitions)
    }
