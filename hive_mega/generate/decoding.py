"""How an answer is made: how deep the core loops, and how tokens are picked."""

from typing import Any, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from hive_mega.config import Depth, ModelConfig
from hive_mega.config.options import Options, Share, option
from hive_mega.errors import UserError

EXIT_THRESHOLD = 0.03  # Huginn's.
STEADY_FACTOR = 4  # The steady state is the one at this many times the depth.


class Decoding(Options):
    depth: Depth | None = option(
        None, "iterations of the core; with early exit, the most (default: as trained)"
    )
    exit_threshold: PositiveFloat | None = option(None, "leave once norm_diff is below this")
    max_new_tokens: PositiveInt = option(256, "longest answer (default: {default})")
    temperature: NonNegativeFloat = option(0.0, "0 picks the likeliest token (default: {default})")
    top_k: PositiveInt | None = option(None, "sample among this many likeliest tokens (default: {default})")
    top_p: Share = option(1.0, "sample among the likeliest tokens of this mass (default: {default})", gt=0)
    seed: NonNegativeInt = option(0, "of the initial states and of sampling (default: {default})")
    wavefront: PositiveInt = option(
        8, "most tokens of an answer in the loop at once; 1 drafts none (default: {default})", "N", le=64
    )
    stop: tuple[str, ...] = option((), "texts that end the answer, and are left out of it")

    @classmethod
    def checked(cls, **settings: Any) -> Self:
        decoding = super().checked(**settings)
        if settings.get("temperature") is None and (decoding.top_k or decoding.top_p != 1):
            raise UserError("top_k and top_p have no effect on greedy decoding; give a temperature too")
        return decoding

    def changed(self, **settings: Any) -> Self:
        return self.checked(**self.model_dump() | settings)

    def depth_for(self, model: ModelConfig) -> int:
        return self.depth or model.depth
