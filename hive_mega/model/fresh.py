"""Fresh weights. Each depends on the seed and its name alone, so every layout starts from the same model."""

import zlib
from functools import cache, partial

import torch
from torch import Tensor

from hive_mega.config import ModelConfig
from hive_mega.model.hive import HiveModel
from hive_mega.model.vision import VisionTower
from hive_mega.model.weights import LazyTensor, Weights, truncated_normal
from hive_mega.seeds import Stream, derive_seed


def fresh_weights(config: ModelConfig, mean_depth: float, seed: int, device: torch.device) -> Weights:
    backbone = config.backbone
    unrolled_blocks = backbone.prelude_blocks + backbone.coda_blocks + backbone.core_blocks * mean_depth

    @cache
    def vision_tower() -> dict[str, Tensor]:
        assert config.vision is not None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, Stream.WEIGHTS))
            return VisionTower(config.vision, backbone.width).state_dict(prefix="vision.")

    def draw(name: str, shape: tuple[int, ...], rows: slice) -> Tensor:
        if name.startswith("vision."):
            return vision_tower()[name][rows]
        if "norm" in name:
            return torch.ones(shape)[rows]
        if name.endswith("qk_bias"):
            return torch.zeros(shape)[rows]
        std = backbone.init_std / ((2 * unrolled_blocks) ** 0.5 if name.endswith("proj.weight") else 1)
        generator = torch.Generator(device).manual_seed(
            derive_seed(seed, Stream.WEIGHTS, zlib.crc32(name.encode()))
        )
        return truncated_normal(shape, std, device, generator)[rows]

    shapes = {name: tuple(tensor.shape) for name, tensor in HiveModel.on_meta(config).named_parameters()}
    return {name: LazyTensor(shape, partial(draw, name, shape)) for name, shape in shapes.items()}
