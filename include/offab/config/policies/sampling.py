"""The settings that turn a policy's scores into lists."""

from typing import ClassVar, Literal, Self

from pydantic import (
    Field,
    model_validator,
)

from offab.config.base import Settings
from offab.limits import MAX_DRAWS

Sampling = Literal["softmax", "proportional", "epsilon_greedy", "top_k"]


class MonteCarloSettings(Settings):
    """The number of lists to sample, where probabilities are estimated by counting."""

    draws: int | None = Field(None, ge=1, le=MAX_DRAWS)
    precision: float = Field(0.12, ge=0.001, le=1)  # the relative error that sets `draws`


class SamplingSettings(MonteCarloSettings):
    """How scores become a list."""

    REQUIRES_SAMPLING: ClassVar[bool] = True

    sampling: Sampling | None = None
    temperature: float | None = Field(None, gt=0)
    epsilon: float | None = Field(None, ge=0, le=1)
    epsilon_per: Literal["list", "slot"] = "list"  # the unit that epsilon randomizes
    # The only positions, numbered as in the log, at which epsilon applies, to each separately.
    epsilon_positions: list[int] | None = Field(None, min_length=1)
    # The share of the lists in which one uniformly chosen pair of neighbours is swapped.
    swap_probability: float | None = Field(None, ge=0, le=1)
    method: Literal["exact", "monte_carlo"] = "exact"

    @model_validator(mode="after")
    def _validate_sampling_options(self) -> Self:
        if self.sampling is None and self.REQUIRES_SAMPLING:
            raise ValueError(
                "say how scores become a list: set sampling to softmax, proportional, "
                "epsilon_greedy or top_k"
            )
        if self.temperature is not None and self.sampling != "softmax":
            raise ValueError("temperature goes with sampling: softmax alone; remove it")
        if (self.epsilon is not None) != (self.sampling == "epsilon_greedy"):
            raise ValueError("epsilon and sampling: epsilon_greedy go together; set both or none")
        if self.epsilon_per == "slot" and self.sampling != "epsilon_greedy":
            raise ValueError("epsilon_per goes with sampling: epsilon_greedy alone; remove it")
        if self.epsilon_positions and self.sampling != "epsilon_greedy":
            raise ValueError("epsilon_positions needs sampling: epsilon_greedy, and an epsilon")
        if self.swap_probability is not None and self.sampling not in ("top_k", "epsilon_greedy"):
            raise ValueError(
                "swap_probability goes with sampling: top_k or epsilon_greedy alone; remove it"
            )
        return self
