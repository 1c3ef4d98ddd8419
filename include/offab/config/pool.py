"""The `log.pool` setting: the items that each request retrieved, with their scores and features."""

from typing import Any, Self

from pydantic import Field, model_validator

from offab.config.base import Settings


class PoolSettings(Settings):
    """`pool: scored` is short for `pool: {items: scored}`."""

    items: str | None = None  # the column that lists a request's records, or its item ids
    path: str | None = None  # a table keyed by request; default: the log's rows
    columns: dict[str, str] = Field(default_factory=dict)  # feature name: stored column name

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, raw_value: Any) -> Any:
        return {"items": raw_value} if isinstance(raw_value, str) else raw_value

    @model_validator(mode="after")
    def _require_source(self) -> Self:
        if not (self.items or self.path):
            raise ValueError(
                "name the log's column that lists each request's pool as items, or a table as path"
            )
        return self
