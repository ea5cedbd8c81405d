"""How an answer is made: how deep the core loops, and how tokens are picked."""

from typing import Any, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from hive_mega.config import Depth, ModelConfig, Settings
from hive_mega.errors import UserError

EXIT_THRESHOLD = 0.03  # Huginn's.
STEADY_FACTOR = 4  # The steady state is the one at this many times the depth.


class Decoding(Settings):
    depth: Depth | None = Field(None, description="iterations of the core; with early exit, the most")
    exit_threshold: PositiveFloat | None = Field(None, description="leave once norm_diff is below this")
    max_new_tokens: PositiveInt = Field(256, description="longest answer")
    temperature: NonNegativeFloat = Field(0.0, description="0 picks the likeliest token")
    top_k: PositiveInt | None = Field(None, description="sample among this many likeliest tokens")
    top_p: float = Field(1.0, gt=0, le=1, description="sample among the likeliest tokens of this mass")
    seed: NonNegativeInt = Field(0, description="decides the initial states and the sampled tokens")
    stop: tuple[str, ...] = Field((), description="texts that end the answer, and are left out of it")

    @classmethod
    def checked(cls, **settings: Any) -> Self:
        if "temperature" not in settings and (settings.get("top_k") or settings.get("top_p", 1) != 1):
            raise UserError("top_k and top_p have no effect on greedy decoding; give a temperature too")
        try:
            return cls(**settings)
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"{first['loc'][0]}={first['input']}: {first['msg']}") from None

    def changed(self, **settings: Any) -> Self:
        return self.checked(**self.model_dump() | settings)

    def depth_for(self, model: ModelConfig) -> int:
        return self.depth or model.depth
