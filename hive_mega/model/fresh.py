"""Fresh weights. Each depends on the seed and its name alone, so every layout starts from the same model."""

import zlib
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

from hive_mega.config import ModelConfig
from hive_mega.model.hive import HiveModel
from hive_mega.model.rules import find_rule
from hive_mega.model.vision import VisionTower
from hive_mega.model.weights import LazyTensor, Weights, shapes_of
from hive_mega.seeds import Stream, derive_seed


def fresh_weights(config: ModelConfig, mean_depth: float, seed: int, device: torch.device) -> Weights:
    model, width = HiveModel.on_meta(config), config.backbone.width
    # These modules draw their own weights, and the backbone draws the rest.
    makers: dict[str, Callable[..., nn.Module]] = {
        "vision": VisionTower,
        "rule": lambda name, width: find_rule(name)(width),
    }

    @cache
    def drawn_by(child: str) -> dict[str, Tensor]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, Stream.WEIGHTS))
            return makers[child](getattr(config, child), width).state_dict(prefix=f"{child}.")

    def draw(name: str, shape: tuple[int, ...], rows: slice) -> Tensor:
        if (child := name.partition(".")[0]) in makers:
            return drawn_by(child)[name][rows]
        generator = torch.Generator(device)
        generator.manual_seed(derive_seed(seed, Stream.WEIGHTS, zlib.crc32(name.encode())))
        return model.backbone.draw_weight(name, shape, mean_depth, generator)[rows]

    shapes = shapes_of(model.state_dict())
    return {name: LazyTensor(shape, partial(draw, name, shape)) for name, shape in shapes.items()}
