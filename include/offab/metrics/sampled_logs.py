"""Checks that a sampled log can give each metric's value on the full log.

Weights restore a sum over rows. They restore a count of users, or a property of a whole request,
only if the sample kept those units whole.
"""

from collections.abc import Mapping

import numpy as np

from offab.config.log import LogSettings
from offab.config.metrics import Metric
from offab.errors import InputError
from offab.metrics.columns import Level, MetricColumns


def require_estimable_metrics(
    columns: MetricColumns, metrics: Mapping[str, Metric], log: LogSettings
) -> None:
    """Raise InputError if the weights contradict `log.sample_unit`, or can't restore a metric."""
    is_sampled = columns.rows.sample_weight != 1
    if not is_sampled.any():
        return
    if log.sample_unit != "row":
        _require_constant_weight(columns, log.sample_unit, log)
    for name, metric in metrics.items():
        if metric.coverage:
            raise InputError(
                f"Metric '{name}' counts the items that were shown at least once, and a log "
                f"sampled by column '{log.weight}' lacks some. Remove the metric, or use the full "
                "log."
            )
        unit = _find_required_unit(columns, name, metric, is_sampled)
        if unit != "item" and log.sample_unit not in (unit, "user"):
            raise InputError(
                f"Metric '{name}' needs all of a {unit}'s rows, and column '{log.weight}' says "
                f"that the log is a sample. If the sample keeps or drops each {unit} whole, set "
                f"log.sample_unit: {unit}. Otherwise remove the metric, or use the full log."
            )


def _find_required_unit(
    columns: MetricColumns, name: str, metric: Metric, is_sampled: np.ndarray
) -> Level:
    """Return the unit that the sample must keep whole. `is_sampled` is by row."""
    levels = [columns.definitions.levels[column] for column in metric.get_response_columns(name)]
    if metric.per == "user" or "user" in levels:
        return "user"
    if not columns.rows.position.any() and len(np.unique(columns.request)) == len(is_sampled):
        return "item"  # each request is one row
    # `any` counts only the rows with a response, so the others may be sampled.
    if metric.distinct or (metric.any and columns.rows.get_values(metric.any)[is_sampled].any()):
        return "request"
    return "item"


def _require_constant_weight(columns: MetricColumns, unit: Level, log: LogSettings) -> None:
    rows, indices = columns.rows, columns.get_unit_indices(unit)
    unit_weights = np.empty(indices.max() + 1)
    unit_weights[indices] = rows.sample_weight
    if (differs := rows.sample_weight != unit_weights[indices]).any():
        names = [name for name in ("user_id", "request_id") if rows.has_column(name)]
        raise InputError(
            f"log.sample_unit is {unit}, but column '{log.weight}' varies within a {unit}. Give "
            f"all of a {unit}'s rows one weight, or correct log.sample_unit."
            f"\nExample: {rows.describe_row(int(differs.argmax()), names)}"
        )
