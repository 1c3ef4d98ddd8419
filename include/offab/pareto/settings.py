"""How the session recommender is built and trained."""

from typing import Literal, Self

from pydantic import Field, model_validator

from offab.config.base import Settings

Objective = Literal["click", "order", "uniform"]


class Training(Settings):
    """The model's architecture and hyperparameters. docs/pareto.md describes each."""

    objectives: tuple[Objective, ...] = ("click", "order")
    concentration: float = Field(0.5, ge=0.01)  # the Dirichlet distribution's beta
    regularisation: float = Field(1, ge=0)  # lambda
    preference: tuple[float, ...] | None = None  # trains an unconditioned model for this one vector
    preferences_per_step: int = Field(16, ge=1)

    width: int = Field(32, ge=2, le=4_096)
    layers: int = Field(1, ge=1, le=48)
    heads: int = Field(2, ge=1)
    context: int = Field(50, ge=1, le=2_048)  # how many of the latest clicks the model sees
    dropout: float = Field(0, ge=0, lt=1)

    epochs: int = Field(10, ge=1)
    batch_clicks: int = Field(1_024, ge=1, le=65_536)
    negatives: int = Field(128, ge=2, le=65_536, multiple_of=2)
    learning_rate: float = Field(0.005, gt=0)
    seed: int = Field(0, ge=0, lt=2**32)
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.objectives[:1] != ("click",) or len({*self.objectives}) != len(self.objectives):
            raise ValueError("objectives must start with click, and name each loss once")
        if len(self.objectives) < 2:
            raise ValueError("objectives needs a second loss: order, or uniform for clicks alone")
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.preference is not None and (
            message := self.describe_preference_error(self.preference)
        ):
            raise ValueError(message)
        return self

    def describe_preference_error(self, preference: tuple[float, ...]) -> str | None:
        """Return why `preference` is invalid for these objectives, or None if it is valid."""
        if (
            len(preference) == len(self.objectives)
            and min(preference) >= 0
            and abs(sum(preference) - 1) < 0.002
        ):
            return None
        return (
            f"{preference} isn't a preference vector: give one weight for each of "
            f"{', '.join(self.objectives)}, none negative, that add up to 1"
        )
