"""Fresh weights. Each depends on the seed and its name alone, so every layout starts from the same model."""

import zlib
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

from hive_mega.config import ModelConfig
from hive_mega.model.encoder import create_encoder
from hive_mega.model.hive import HiveModel
from hive_mega.model.rules import find_rule
from hive_mega.model.vision import ENCODER, VisionTower
from hive_mega.model.weights import LazyTensor, Weights, shapes_of
from hive_mega.seeds import Stream, derive_seed


def fresh_weights(config: ModelConfig, mean_depth: float, seed: int, device: torch.device) -> Weights:
    model, makers = HiveModel.on_meta(config), _makers(config)

    @cache
    def drawn_by(module: str) -> dict[str, Tensor]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, Stream.WEIGHTS))
            return makers[module]().state_dict(prefix=f"{module}.")

    def draw(name: str, shape: tuple[int, ...], rows: slice) -> Tensor:
        if module := next((each for each in makers if name.startswith(f"{each}.")), None):
            return drawn_by(module)[name][rows]
        generator = torch.Generator(device)
        generator.manual_seed(derive_seed(seed, Stream.WEIGHTS, zlib.crc32(name.encode())))
        return model.backbone.draw_weight(name, shape, mean_depth, generator)[rows]

    shapes = shapes_of(model.state_dict())
    return {name: LazyTensor(shape, partial(draw, name, shape)) for name, shape in shapes.items()}


def _makers(config: ModelConfig) -> dict[str, Callable[[], nn.Module]]:
    """These modules draw their own weights, and the backbone draws the rest. The first that fits counts."""
    makers, vision, width = dict[str, Callable[[], nn.Module]](), config.vision, config.backbone.width
    if vision:
        # A VLM's encoder, the kind whose MLP is spelled out, comes pretrained and takes long to draw.
        apart = vision.mlp_width is not None
        makers |= {ENCODER: partial(create_encoder, vision)} if apart else {}
        makers["vision"] = partial(VisionTower, vision, width, with_encoder=not apart)
    if config.rule:
        makers["rule"] = partial(find_rule(config.rule), width)
    return makers
