"""The `depth.*` settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from hive_mega.config.base import Settings

PAPER_DEPTH = 32
MAX_DEPTH = 4096
Depth = Annotated[PositiveInt, Field(le=MAX_DEPTH)]


class DepthConfig(Settings):
    """How many times a sample loops through the core: 1 + Poisson(a log-normal rate)."""

    mean: PositiveFloat = Field(
        32.0, le=1024, description="Mean of the Poisson rate; the mean depth is one more."
    )
    sigma: PositiveFloat = Field(0.5, le=1, description="Deviation of the rate's logarithm.")
    fixed: Depth | None = Field(None, description="One depth for all samples; 1 is the paper's ablation.")
    least: Depth = Field(1, description="A shallower draw is raised to this.")
    ramp: float = Field(
        0, ge=0, le=1, description="Share of the steps over which the mean depth rises from 1."
    )
    grad_window: Depth = Field(8, description="How many of the last iterations carry gradient.")
    draw: Literal["per_sample", "per_step"] = Field(
        "per_sample", description="Stratify depths over the batch, or share one draw among the deep samples."
    )

    @model_validator(mode="after")
    def _least_fits(self) -> Self:
        if self.fixed and self.fixed < self.least:
            raise ValueError(f"fixed={self.fixed} is below least={self.least}")
        return self
