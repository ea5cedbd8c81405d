"""The arithmetic that the model needs, in FLOP without padding or recomputation, and what it keeps."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from hive_mega.config import PATCHES_PER_TOKEN_SIDE, BackboneConfig, VisionConfig
from hive_mega.schedule.order import Lengths

Count = TypeVar("Count", int, np.ndarray)


@dataclass(frozen=True)
class CostModel:
    """Each method gives a forward pass; `backward` and `encoder_backward` are multiples of it."""

    backbone: BackboneConfig
    vision: VisionConfig
    grad_window: int
    trains_backbone: bool
    trains_encoder: bool
    recompute: str = "none"
    tensor: int = 1

    @property
    def backward(self) -> int:
        """Frozen weights pass gradients on, and need none of their own."""
        return 2 if self.trains_backbone else 1

    @property
    def encoder_backward(self) -> int:
        return 2 if self.trains_encoder else 0

    def block(self, tokens: Count, squared_lengths: Count) -> Count:
        width = self.backbone.width
        return 2 * tokens * width * (4 * width + 3 * self.backbone.mlp_width) + 2 * width * squared_lengths

    def adapter_half(self, tokens: Count) -> Count:
        return 2 * tokens * self.backbone.width**2

    def head(self, supervised: Count) -> Count:
        return 2 * supervised * self.backbone.width * self.backbone.vocab_rows

    @cached_property
    def encoder_per_tile(self) -> int:
        width, patches = self.vision.width, (self.vision.tile_size // self.vision.patch_size) ** 2
        embedding = 2 * patches * 3 * self.vision.patch_size**2 * width
        return embedding + self.vision.blocks * (24 * patches * width**2 + 4 * patches**2 * width)

    @cached_property
    def merger_per_tile(self) -> int:
        joined = PATCHES_PER_TOKEN_SIDE**2 * self.vision.width
        return 2 * self.vision.tokens_per_tile * joined * (joined + self.backbone.width)

    @cached_property
    def kept_per_block_token(self) -> float:
        """Elements that a rank holds from a forward pass until its backward pass."""
        width = self.backbone.width
        attention, mlp = 7 * width + 4 * width / self.tensor, 3 * self.backbone.mlp_width / self.tensor
        return {"none": attention + mlp, "selective": attention, "full": width}[self.recompute]

    @cached_property
    def kept_per_tile(self) -> float:
        per_block = {"none": 18, "selective": 10, "full": 1}[self.recompute] * self.trains_encoder
        patches = (self.vision.tile_size // self.vision.patch_size) ** 2
        return patches * self.vision.width * (self.vision.blocks * per_block + 8)

    def most_kept(self, tokens: int) -> float:
        """By a micro-batch in the whole model."""
        backbone = self.backbone
        blocks = backbone.prelude_blocks + backbone.core_blocks * self.grad_window + backbone.coda_blocks
        return tokens * (
            blocks * self.kept_per_block_token + self.kept_per_tile / self.vision.tokens_per_tile
        )

    def training(self, lengths: Lengths, depths: np.ndarray) -> np.ndarray:
        """Each sample's forward and backward pass."""
        tokens, supervised, tiles = (np.asarray(column, dtype=np.float64) for column in lengths)
        backbone, taps = self.backbone, len(self.vision.taps)
        backward = self.backward * ((tiles > 0) | self.trains_backbone)
        block = self.block(tokens, tokens**2)
        iteration = backbone.core_blocks * block + 2 * self.adapter_half(tokens)
        loop = iteration * (depths + backward * np.minimum(depths, self.grad_window))
        around_loop = (backbone.prelude_blocks + backbone.coda_blocks) * block + self.head(supervised)
        cues = np.minimum(depths, taps)
        trained_cues = np.maximum(cues - np.maximum(depths - self.grad_window, 0), 0)
        mergers = self.merger_per_tile * (1 + cues + 2 * (1 + trained_cues))
        per_tile = self.encoder_per_tile * (1 + self.encoder_backward) + mergers
        return loop + around_loop * (1 + backward) + tiles * per_tile
