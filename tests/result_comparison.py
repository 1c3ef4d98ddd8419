"""Compares the whole results of two runs."""

from collections.abc import Iterator
from math import isclose
from typing import Any

_RUN_SPECIFIC_PATHS = (
    "/run_id",
    "/started_at",
    "/report",
    "/provenance/settings/store",
    "/provenance/production_digest",  # None in a run whose `store` is replaced
)


def find_differences(actual: dict[str, Any], expected: dict[str, Any]) -> dict[str, tuple]:
    """Return, by path, the values of two results' JSON that differ by over 1e-9 of their size."""
    actual_leaves, expected_leaves = dict(_iter_leaves(actual)), dict(_iter_leaves(expected))
    pairs = {
        path: (actual_leaves.get(path, "absent"), expected_leaves.get(path, "absent"))
        for path in actual_leaves | expected_leaves
    }
    return {path: pair for path, pair in pairs.items() if not _are_equal(*pair)}


def _are_equal(actual: Any, expected: Any) -> bool:
    if isinstance(actual, float) and isinstance(expected, float):
        return isclose(actual, expected, rel_tol=1e-9, abs_tol=1e-13)
    return actual == expected


def _iter_leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if path in _RUN_SPECIFIC_PATHS:
        return
    if not isinstance(tree, dict | list):
        yield path, tree
        return
    for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from _iter_leaves(branch, f"{path}/{key}")
