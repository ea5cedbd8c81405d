"""The arithmetic that the model needs, in FLOP without padding or recomputation."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from hive_mega.config import BackboneConfig, VisionConfig
from hive_mega.config.anatomy import BackboneCost
from hive_mega.planning.order import Lengths

Count = TypeVar("Count", float, np.ndarray)


class Slowness(NamedTuple):
    """How long a FLOP of each kind takes, against one in a block's products going forward."""

    backward: float = 1
    attention: float = 1
    vision: float = 1
    head: float = 1


EVEN = Slowness()


def matrix_sides(backbone: BackboneConfig, cost: BackboneCost, tensor: int = 1) -> float:
    """The inputs and outputs of a rank's matrices in one block, all added up."""
    return 4 * backbone.width + (2 * (cost.query_width + cost.key_width) + 3 * backbone.mlp_width) / tensor


@dataclass(frozen=True)
class CostModel:
    """Each method gives a forward pass, and each `backward` is a multiple of it."""

    backbone: BackboneConfig
    backbone_cost: BackboneCost
    vision: VisionConfig
    grad_window: int
    trains_backbone: bool
    trains_encoder: bool
    lora_rank: float = 0
    slowness: Slowness = EVEN  # Other than ones, it turns FLOP into a measure of time.

    @property
    def adapter_backward(self) -> float:
        """Frozen weights pass gradients on, and need none of their own."""
        return 2 * self.slowness.backward if self.trains_backbone else 1

    @cached_property
    def backward(self) -> float:
        """Of a block. LoRA's gradients take two products with each factor."""
        factors = self.lora_rank * matrix_sides(self.backbone, self.backbone_cost)
        return 1 + 2 * factors / self.backbone_cost.block_elements if factors else self.adapter_backward

    @property
    def head_backward(self) -> float:
        return 1 if self.lora_rank else self.backward

    @property
    def encoder_backward(self) -> int:
        return 2 if self.trains_encoder else 0

    def block(self, tokens: Count, squared_lengths: Count) -> Count:
        attention = 2 * self.backbone_cost.query_width * squared_lengths * self.slowness.attention
        return 2 * tokens * self.backbone_cost.block_elements + attention

    def entry(self, tokens: Count) -> Count:
        return 2 * tokens * self.backbone_cost.entry_elements

    def drive(self, tokens: Count) -> Count:
        return 2 * tokens * self.backbone_cost.drive_elements

    def head(self, supervised: Count) -> Count:
        return 2 * supervised * self.backbone.width * self.backbone.vocab_rows * self.slowness.head

    @cached_property
    def encoder_per_tile(self) -> float:
        width, patches = self.vision.width, (self.vision.tile_size // self.vision.patch_size) ** 2
        embedding = 2 * patches * 3 * self.vision.patch_size**2 * width
        block = 2 * patches * self.vision.block_elements + 4 * patches**2 * width
        return (embedding + self.vision.blocks * block) * self.slowness.vision

    @cached_property
    def merger_per_tile(self) -> float:
        elements = self.vision.merger_elements(self.backbone.width)
        return 2 * self.vision.tokens_per_tile * elements * self.slowness.vision

    def training(self, lengths: Lengths, depths: np.ndarray) -> np.ndarray:
        """Each sample's forward and backward pass."""
        tokens, supervised, tiles = (np.asarray(column, dtype=np.float64) for column in lengths)
        backbone, taps = self.backbone, len(self.vision.taps)
        trains = (tiles > 0) | self.trains_backbone
        block, rounds_back = self.block(tokens, tokens**2), trains * np.minimum(depths, self.grad_window)
        loop = backbone.core_blocks * block * (depths + self.backward * rounds_back)
        loop += (self.entry(tokens) + self.drive(tokens)) * (depths + self.adapter_backward * rounds_back)
        around_loop = (backbone.prelude_blocks + backbone.coda_blocks) * block * (1 + trains * self.backward)
        around_loop += self.head(supervised) * (1 + trains * self.head_backward)
        cues = np.minimum(depths, taps)
        early = 0 if self.vision.cues_persist else np.maximum(depths - self.grad_window, 0)
        trained_cues = np.maximum(cues - early, 0)
        mergers = self.merger_per_tile * (1 + cues + 2 * (1 + trained_cues))
        per_tile = self.encoder_per_tile * (1 + self.encoder_backward) + mergers
        return loop + around_loop + tiles * per_tile
