"""Stands in for data that does not exist yet, by what the `plan.*` settings say of it."""

import math

import numpy as np

from hive_mega.config import Config
from hive_mega.errors import UserError
from hive_mega.planning.order import Lengths, SampleOrder

DRAWN = 4096
TEXT_SIGMA = 0.6  # Of the logarithm of a sample's text tokens.
SUPERVISED_SHARE = 0.6  # Of those.
TOKEN_BYTES = 5  # In a shard: its id, and whether it is supervised.


class ExpectedCorpus:
    def __init__(self, config: Config) -> None:
        plan, per_tile, limit = config.plan, config.model.vision.tokens_per_tile, config.data.max_tokens
        if plan.samples is None:
            raise UserError("this recipe does not state its data; give data.train=DATA, or plan.samples=N")
        mean_text = plan.tokens - plan.tiles * per_tile
        if mean_text < 2 or max(plan.tokens, math.ceil(plan.tiles) * per_tile + 2) > limit:
            raise UserError(
                f"plan.tokens={plan.tokens:g} and plan.tiles={plan.tiles:g} do not go together: a tile has "
                f"{per_tile} tokens, a sample needs text too, and data.max_tokens is {limit}"
            )
        random = np.random.default_rng(0)
        tiles = np.floor(plan.tiles + random.random(DRAWN)).astype(np.int64)
        text = random.lognormal(math.log(mean_text) - TEXT_SIGMA**2 / 2, TEXT_SIGMA, DRAWN)
        text = text.round().astype(np.int64).clip(2, limit - tiles * per_tile)
        self._drawn = Lengths(text + tiles * per_tile, (SUPERVISED_SHARE * text).astype(np.int64), tiles)
        self._samples = plan.samples
        self.stored_bytes = plan.samples * (
            1024 * plan.image_kib * bool(plan.tiles) + TOKEN_BYTES * plan.tokens
        )

    def __len__(self) -> int:
        return self._samples

    def order(self, seed: int) -> SampleOrder:
        return SampleOrder([[DRAWN]], seed, DRAWN)

    def lengths(self, ids: np.ndarray) -> Lengths:
        return Lengths(*(column[ids] for column in self._drawn))
