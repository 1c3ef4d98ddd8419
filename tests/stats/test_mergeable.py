"""Field-wise merging, for dataclasses and for pydantic models."""

from dataclasses import dataclass, field
from typing import Annotated

import pytest
from pydantic import BaseModel

from offab.stats.mergeable import KEEP_MAX, Mergeable


@dataclass(frozen=True)
class DataclassCounts(Mergeable):
    total: int
    by_key: dict[str, dict[str, int]]
    maximum: int | None = field(metadata=KEEP_MAX)


class ModelCounts(Mergeable, BaseModel):
    total: int
    by_key: dict[str, dict[str, int]]
    maximum: Annotated[int | None, KEEP_MAX]


@pytest.mark.parametrize("cls", [DataclassCounts, ModelCounts])
def test_fields_merge_by_sum_by_key_or_by_their_own_function(cls):
    first = cls(total=1, by_key={"a": {"x": 1}}, maximum=5)
    second = cls(total=2, by_key={"a": {"x": 2, "y": 1}, "b": {}}, maximum=3)
    assert first + second == cls(total=3, by_key={"a": {"x": 3, "y": 1}, "b": {}}, maximum=5)
    empty = cls(total=0, by_key={}, maximum=None)
    assert empty + first == first + empty == first
