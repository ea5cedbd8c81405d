"""How wide a wavefront pays, by a model of the device and the drafts accepted so far.

It reads no clock, so the same call takes the same steps, with the same rounding.
"""

import math
from typing import NamedTuple

from hive_mega.generate.kv_cache import entry_bytes
from hive_mega.kernels.decode import StreamedProducts
from hive_mega.kernels.resident import resident_layers, treats_tokens_alone
from hive_mega.model.hive import HiveModel

FIRST_CHANCE = 0.6  # Of a draft at half the depth, before any is seen.
PRIOR_DRAFTS = 5  # A width starts from the next narrower one's chance, as if it had seen so many.
HOPED_DRAFTS = 3  # The narrowest starts from so many accepted ones, or it might never be tried.
MEMORY = 0.98  # What is left of the evidence after each token, so that a width that failed is tried again.
MOST_HISTORY = 2**15  # Keys that the rows of one pass may gather.


class Device(NamedTuple):
    """Times are in bytes read from memory."""

    rows: float  # Their arithmetic takes as long as reading the weights does.
    launches: float  # Of one block.


CPU, COMPILED_CPU, GPU = Device(1.5, 6e6), Device(4, 4e6), Device(250, 2e8)


class Pacing:
    def __init__(self, model: HiveModel, widest: int) -> None:
        self._shape, weight = model.config.backbone, model.vocabulary.weight
        is_streamed = any(isinstance(each.products, StreamedProducts) for each in resident_layers(model.core))
        self._device = GPU if weight.is_cuda else COMPILED_CPU if is_streamed else CPU
        self._block_bytes = sum(each.nbytes for each in model.core.parameters()) / len(model.core)
        self._head_bytes = weight.nbytes
        self._key_bytes = entry_bytes(self._shape, weight.dtype)
        widest = widest if treats_tokens_alone(model) else 1
        widths = sorted({min(2**power, widest) for power in range(widest.bit_length() + 1)})
        self._tallies = {width: [0.0, 0.0] for width in widths}  # Drafts accepted, and made.
        self._depths = [0, 0]  # Their sum and count. With early exit they vary.

    def note_depth(self, depth: int) -> None:
        self._depths = [self._depths[0] + depth, self._depths[1] + 1]

    def note_token(self, sequences: int, width: int, was_drafted: bool) -> None:
        kept = MEMORY ** (1 / sequences)
        for each, (accepted, made) in self._tallies.items():
            self._tallies[each] = [
                accepted * kept + (each == width) * was_drafted,
                made * kept + (each == width),
            ]

    def choose(self, sequences: int, history: int) -> tuple[int, int]:
        """The tokens in flight for each sequence, and the iterations between two of them."""
        depth, chance = self._depths[0] / self._depths[1], FIRST_CHANCE
        times = {1: self._time(sequences, history, math.ceil(depth), 1, 0)}
        for width, (accepted, made) in self._tallies.items():
            if 1 < width <= depth and sequences * width * history <= MOST_HISTORY:
                chance = (accepted + PRIOR_DRAFTS * chance) / (made + PRIOR_DRAFTS)
                hope = (accepted + HOPED_DRAFTS) / (made + HOPED_DRAFTS) if width == 2 else chance
                stride = math.ceil(depth / width)
                times[width] = self._time(sequences, history, stride, math.ceil(depth / stride), hope)
        width = min(times, key=times.__getitem__)
        return width, math.ceil(depth / width)

    def _time(self, sequences: int, history: int, stride: int, width: int, chance: float) -> float:
        """For a token of each sequence. After a miss the wavefront grows again, by one token a round."""
        shape, rounds = self._shape, chance + (1 - chance) * width
        looping = sequences * width * (chance + (1 - chance) * (width + 1) / 2) / rounds
        read_out = sequences * (1 + (width > 1) / rounds)

        def reading(weight_bytes: float, rows: float) -> float:
            return self._device.launches + weight_bytes * (1 + rows / self._device.rows)

        def block(rows: float) -> float:
            return reading(self._block_bytes, rows) + rows * history * self._key_bytes

        ends = shape.prelude_blocks * block(sequences) + shape.coda_blocks * block(read_out)
        return rounds * (
            stride * shape.core_blocks * block(looping) + ends + reading(self._head_bytes, read_out)
        )
