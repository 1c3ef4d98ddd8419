"""The setting `production`: one logging policy, several, or an unknown one."""

from typing import Annotated, Any, Self

from pydantic import (
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from offab.config.base import Settings
from offab.config.policies.kinds import Policy, UnknownPolicy, get_policy_tag
from offab.errors import format_suggestion


class MultiPolicyProduction(Settings):
    """Several logging policies. The log's `column` names the one that served each row."""

    column: str
    policies: dict[str, Policy] = Field(min_length=1)
    baseline: str | None = None  # default: the one that served the most rows

    @model_validator(mode="after")
    def _validate_baseline(self) -> Self:
        if self.baseline is not None and self.baseline not in self.policies:
            hint = format_suggestion(self.baseline, self.policies)
            raise ValueError(f"baseline '{self.baseline}' isn't among the policies. {hint}")
        return self


def _get_production_tag(raw_value: Any) -> str:
    has_several_policies = isinstance(raw_value, MultiPolicyProduction) or (
        isinstance(raw_value, dict) and "policies" in raw_value
    )
    return (
        "<several>"
        if has_several_policies
        else "<unknown>"
        if get_policy_tag(raw_value) == "<unknown>"
        else "<one>"
    )


ProductionSettings = Annotated[
    Annotated[Policy, Tag("<one>")]
    | Annotated[MultiPolicyProduction, Tag("<several>")]
    | Annotated[UnknownPolicy, Tag("<unknown>")],
    Discriminator(_get_production_tag),
]
