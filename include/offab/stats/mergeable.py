"""Field-wise merging of statistics that were computed on disjoint sets of rows."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

type MergeFunction = Callable[[Any, Any], Any]

_MERGE_KEY = "merge"


def merge_with(function: MergeFunction) -> dict[str, MergeFunction]:
    """Return field metadata that makes `Mergeable` call `function(left, right)` instead of `+`.

    In a dataclass, write `field(metadata=merge_with(max))`. In a pydantic model, write
    `Annotated[float, merge_with(max)]`.
    """
    return {_MERGE_KEY: function}


KEEP_FIRST = merge_with(lambda left, _: left)
KEEP_MAX = merge_with(max)
KEEP_MIN = merge_with(min)


class Mergeable:
    """A base class that gives a dataclass or a pydantic model a field-wise `+`.

    Fields are added with `+`, and mappings key by key, unless `merge_with` sets another function.
    None and a missing key are the identity, so a merge function never receives None.
    """

    def __add__(self, other: Self) -> Self:
        merged = {
            name: _merge_values(getattr(self, name), getattr(other, name), function)
            for name, function in _iter_merge_functions(type(self))
        }
        return copy.replace(self, **merged)  # type: ignore[arg-type]


def _iter_merge_functions(cls: Any) -> Iterator[tuple[str, MergeFunction | None]]:
    """Yield each field's name, and its `merge_with` function if it has one."""
    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            yield field.name, field.metadata.get(_MERGE_KEY)
    else:
        for name, info in cls.model_fields.items():
            functions = (entry[_MERGE_KEY] for entry in info.metadata if isinstance(entry, dict))
            yield name, next(functions, None)


def _merge_values(left: Any, right: Any, function: MergeFunction | None = None) -> Any:
    if left is None or right is None:
        return right if left is None else left
    if function:
        return function(left, right)
    if isinstance(left, Mapping):
        return {key: _merge_values(left.get(key), right.get(key)) for key in {**left, **right}}
    return left + right
