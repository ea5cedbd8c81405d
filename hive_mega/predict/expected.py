"""Stands in for data that does not exist yet, by what the `plan.*` settings say of it."""

import numpy as np
from scipy.optimize import brentq

from hive_mega.config import Config
from hive_mega.errors import UserError
from hive_mega.planning.order import Lengths, SampleOrder

DRAWN = 4096
LEAST_TEXT = 2
TEXT_SIGMA = 0.6  # Of the logarithm of a sample's text tokens.
SUPERVISED_SHARE = 0.6  # Of those.
TOKEN_BYTES = 5  # In a shard: its id, and whether it is supervised.


class ExpectedCorpus:
    def __init__(self, config: Config) -> None:
        plan, per_tile, limit = config.plan, config.model.vision.tokens_per_tile, config.data.max_tokens
        if plan.samples is None:
            raise UserError(
                "this recipe does not state its data; give --data STAGE=DATA, or plan.samples and plan.tokens"
            )
        random = np.random.default_rng(0)
        tiles = np.floor(plan.tiles + random.random(DRAWN)).astype(np.int64)
        mean_text, room = plan.tokens - tiles.mean() * per_tile, limit - tiles * per_tile
        if not LEAST_TEXT < mean_text < room.mean() or room.min() < LEAST_TEXT:
            raise UserError(
                f"plan.tokens={plan.tokens:g}, plan.tiles={plan.tiles:g} and data.max_tokens={limit} do not "
                f"go together, where a tile has {per_tile} tokens and a sample needs text; set the first two"
            )
        drawn = random.lognormal(0, TEXT_SIGMA, DRAWN)
        # The mean is that of the samples as they are cut.
        scale = brentq(
            lambda scale: (scale * drawn).clip(LEAST_TEXT, room).mean() - mean_text, 0, limit / drawn.min()
        )
        text = (scale * drawn).clip(LEAST_TEXT, room).round().astype(np.int64)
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
