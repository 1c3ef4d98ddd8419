"""The `metrics` section of offab.yaml."""

from typing import Literal, Self

from pydantic import Field, model_validator

from offab.config.base import Settings


class ItemTableSettings(Settings):
    path: str  # a table with item_id


class ItemGroups(ItemTableSettings):
    column: str  # holds each item's group


class ItemGroup(ItemGroups):
    value: str  # the group that the metric counts


class Metric(Settings):
    """By default, the mean over the items shown of the log column that has the metric's name."""

    role: Literal["goal", "guardrail", "watch"]
    margin: float = Field(0, ge=0, le=1)  # the share by which a guardrail may worsen
    direction: Literal["up", "down"] = "up"  # the direction of an improvement
    kind: Literal["binary", "count", "money"] | None = None  # adds a check of the values
    column: str | None = None  # if the column's name differs from the metric's
    per: Literal["item", "request", "user"] | None = None
    any: str | None = None  # the share of requests with a response in this column
    ratio: tuple[str, str] | None = None  # one column's total over another's
    distinct: ItemGroups | None = None  # the number of groups in a list
    coverage: ItemTableSettings | None = None  # the share of a catalogue that is shown at all
    share: ItemGroup | None = None  # one group's share of the items shown

    @model_validator(mode="after")
    def _require_one_definition(self) -> Self:
        definitions = [key for key in _DEFINITION_KEYS if getattr(self, key) is not None]
        if len(definitions) > 1:
            raise ValueError(
                f"{definitions[0]} and {definitions[1]} each define the metric; keep one"
            )
        if self.per and definitions not in ([], ["column"]):
            raise ValueError(f"per doesn't go with {definitions[0]}; remove it")
        return self

    @property
    def sign(self) -> int:
        return 1 if self.direction == "up" else -1

    @property
    def item_table(self) -> ItemTableSettings | None:
        """The table of a slate metric (`distinct`, `coverage` or `share`); None for others."""
        return self.distinct or self.coverage or self.share

    @property
    def is_per_item(self) -> bool:
        """Whether it is one column's mean over the items shown."""
        return not (self.any or self.ratio or self.item_table) and self.per in (None, "item")

    def get_response_columns(self, name: str) -> tuple[str, ...]:
        """Return the log columns from which the metric called `name` is computed."""
        if self.item_table:
            return ()
        return self.ratio or (self.any or self.column or name,)


_DEFINITION_KEYS = ("column", "any", "ratio", "distinct", "coverage", "share")
