"""Validation of the values in a policy's tables and output."""

import numpy as np
import pyarrow as pa

from offab.config.policies import Sampling
from offab.errors import InputError
from offab.policies.logged_contexts import PLACEHOLDER_COLUMN


def raise_for_invalid_rows(
    source: str, table: pa.Table, is_invalid: np.ndarray, problem: str, remedy: str
) -> None:
    """Raise InputError if any row is invalid.

    The first such row is shown on the message's second line, which reports omit.
    """
    if is_invalid.any():
        row = table.slice(int(is_invalid.argmax()), 1).to_pylist()[0]
        row.pop(PLACEHOLDER_COLUMN, None)
        example = ", ".join(f"{name} {value!r}" for name, value in row.items())
        raise InputError(f"{source}: {problem}. {remedy}\nExample: {example}")


def are_valid_scores(scores: np.ndarray, sampling: Sampling | None) -> bool:
    """Return whether no score is NaN or +inf, nor negative under `sampling: proportional`."""
    has_invalid_sign = sampling == "proportional" and scores.min(initial=0) < 0
    return bool(scores.max(initial=0) < np.inf and not has_invalid_sign)


def validate_scores(
    source: str,
    table: pa.Table,
    scores: np.ndarray,
    sampling: Sampling | None,
    subject: str = "column 'score'",
) -> None:
    """Raise InputError for an invalid score, with its row of `table` as the example."""
    if not are_valid_scores(scores, sampling):
        problem = f"{subject} is NaN, empty or infinite"
        remedy = "Give every item a number, or -inf if it must not be shown."
        raise_for_invalid_rows(source, table, ~(scores < np.inf), problem, remedy)
        problem = f"{subject} is negative, which sampling: proportional can't use"
        remedy = "For logits, use sampling: softmax."
        raise_for_invalid_rows(source, table, scores < 0, problem, remedy)
