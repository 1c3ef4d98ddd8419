"""The settings of the estimators, the reward model and the gate. This module reads no file."""

from typing import Any, Literal

from pydantic import Field, field_validator

from offab.config.base import Settings
from offab.config.metrics import ItemGroups
from offab.errors import format_suggestion

PRODUCTION = "production"  # the logging policy's name
ASSUMPTIONS = (
    "unknown_production",
    "arms_not_random",
    "deterministic_production",
    "unseen_items",
    "rests_on_model",
    "within_chance",
    "guardrail_unproven",
    "training_undeclared",
)


class EstimatorSettings(Settings):
    cap: float = Field(10, gt=0)
    capping: Literal["max", "zero"] = "max"
    epsilon: float = Field(0, ge=0, lt=1)
    strata: str | None = None  # the log column for piece_ncis
    item_groups: ItemGroups | None = None  # for mips
    # By default the reported estimators use item_position, and the gate pools where it can.
    weights: Literal["item_position", "position_based", "cascade", "list"] | None = None


class RewardModelSettings(Settings):
    estimator: str | None = Field(None, pattern=r"^[\w.]+:[\w.]+$")
    parameters: dict[str, Any] = Field(default_factory=dict)
    features: list[str] = Field(default_factory=list)  # log columns that describe the user
    user_features: str | None = None
    item_features: str | None = None
    sample_rows: int = Field(400_000, ge=1_000)


class GateSettings(Settings):
    top: int = Field(5, ge=1)
    false_discovery_rate: float = Field(0.1, gt=0, le=0.5)
    approve: list[str] = Field(default_factory=list)  # reviews with only these codes are queued
    # The reward model's relative error where the log can't check it; default MODEL_ERROR.
    model_error: float | None = Field(None, gt=0, le=1)

    @field_validator("approve")
    @classmethod
    def _require_assumption_codes(cls, codes: list[str]) -> list[str]:
        for code in codes:
            if code not in ASSUMPTIONS:
                raise ValueError(
                    f"no review has the code '{code}'. {format_suggestion(code, ASSUMPTIONS)}"
                )
        return codes
