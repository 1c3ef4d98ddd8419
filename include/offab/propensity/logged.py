"""Policies of kind `logged`, whose propensities are a column of the log."""

from dataclasses import dataclass

import numpy as np

from offab.errors import InputError
from offab.propensity.contexts import Contexts
from offab.propensity.fallback import BaselineFallback
from offab.propensity.policy import PolicyPropensities

_MAX_ROUNDED_PROBABILITY = 1 + 1e-6


@dataclass(frozen=True, eq=False)
class LoggedPropensities:
    """A policy that is known on the logged rows only."""

    row_propensities: np.ndarray
    is_random: bool  # some propensity is neither 0 nor 1
    fallback: BaselineFallback

    @classmethod
    def from_values(cls, contexts: Contexts, row_propensities: np.ndarray) -> LoggedPropensities:
        is_random = bool((row_propensities % 1).any())
        return cls(row_propensities, is_random, BaselineFallback.make_unused(len(contexts)))

    def compute_row_propensities(self) -> np.ndarray:
        return self.row_propensities


type TargetPolicy = PolicyPropensities | LoggedPropensities
"""A candidate on a block."""


def get_logged_propensities(contexts: Contexts, column: str, is_required: np.ndarray) -> np.ndarray:
    """Return a log column's values on the rows of the contexts in `is_required`, and 0 elsewhere.

    Raises:
        InputError: The column is missing, or a required value isn't a probability.
    """
    rows = contexts.rows
    if not rows.has_column(column):
        raise InputError(f"The log has no column '{column}'. Correct the policy's `column`.")
    values, is_used = rows.get_values(column), is_required[contexts.index_by_row]
    if values.dtype.kind != "f":
        raise InputError(
            f"Column '{column}' holds no probabilities. Correct the policy's `column`."
        )
    if (is_invalid := is_used & ~((values >= 0) & (values <= _MAX_ROUNDED_PROBABILITY))).any():
        row = int(is_invalid.argmax())
        if np.isnan(values[row]):
            cause = "is empty or isn't a number. Fill it on every row"
        elif values[row] < 0:
            cause = "is negative. If these are log-probabilities, take exp"
        else:
            cause = "is above 1. If these are percentages, divide by 100"
        example = rows.describe_row(row, [column, "position", "item_id"])
        source = rows.table["_source"][row]
        raise InputError(f"{source}: column '{column}' {cause}.\nExample: {example}")
    return np.where(is_used, values, 0)
