"""Tiles to visual tokens and cues: a timm ViT, the projector and one merger per tap."""

from typing import Any

import timm
import torch
from torch import Tensor, nn

from hive_mega.config import VisionConfig
from hive_mega.errors import UserError
from hive_mega.model.weights import Weights, renamed

ENCODER, MERGERS = "vision.encoder", "vision.mergers"  # Among the whole model's weights.


class Merger(nn.Module):
    """Joins each 2x2 block of patches into one token of the backbone's width."""

    def __init__(self, config: VisionConfig, width: int) -> None:
        super().__init__()
        joined = config.merge**2 * config.width
        self.merge, self.side = config.merge, config.tile_size // (config.patch_size * config.merge)
        self.norm = nn.LayerNorm(joined)
        self.fc = nn.Linear(joined, joined)
        self.proj = nn.Linear(joined, width)
        for layer in (self.fc, self.proj):  # So that visual tokens start at the scale of the text's.
            nn.init.normal_(layer.weight, std=joined**-0.5)
            nn.init.zeros_(layer.bias)

    def forward(self, patches: Tensor) -> Tensor:
        """(tiles, patches, channels) -> (tiles * tokens per tile, width)"""
        grid = patches.unflatten(1, (self.side, self.merge, self.side, self.merge))
        joined = grid.transpose(2, 3).flatten(3).flatten(0, 2)
        return self.proj(nn.functional.gelu(self.fc(self.norm(joined))))


class VisionTower(nn.Module):
    """It has no `Projection`: it runs once a sample, and its layers have biases."""

    role = "connector"

    def __init__(self, config: VisionConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.encoder = create_encoder(config)
        self.projector = Merger(config, width)
        cue_mergers = [Merger(config, width) for _ in config.taps]
        for merger in cue_mergers:  # An untrained cue changes nothing.
            nn.init.zeros_(merger.proj.weight)
        self.mergers = nn.ModuleList(cue_mergers)

    def forward(self, tiles: Tensor) -> tuple[Tensor, list[Tensor]]:
        """uint8 (tiles, 3, side, side) -> the visual tokens, and each tap's patches for its merger."""
        config = self.config
        channels = zip(tiles.unbind(1), config.mean, config.std, strict=True)
        pixels = torch.stack([(channel / 255 - mean) / std for channel, mean, std in channels], dim=1)
        blocks = sorted({*config.taps, config.blocks})
        outputs: Any = self.encoder.forward_intermediates(
            pixels.to(self.projector.fc.weight.dtype),
            indices=[block - 1 for block in blocks],
            output_fmt="NLC",
            intermediates_only=True,
        )
        return self.projector(outputs[-1]), [outputs[blocks.index(tap)] for tap in config.taps]


def create_encoder(config: VisionConfig) -> timm.models.VisionTransformer:
    if not timm.is_model(config.encoder):
        raise UserError(f"model.vision.encoder={config.encoder}: timm has no such architecture")
    try:
        encoder = timm.create_model(
            config.encoder,
            img_size=config.tile_size,
            patch_size=config.patch_size,
            embed_dim=config.width,
            num_heads=config.heads,
            depth=config.blocks,
            num_classes=0,
        )
    except TypeError:
        encoder = None
    if not isinstance(encoder, timm.models.VisionTransformer):
        raise UserError(f"model.vision.encoder={config.encoder} is not one of timm's plain ViTs")
    # Only the blocks' outputs are read, so what follows them would be dead weight.
    for name in ("norm", "fc_norm", "attn_pool"):
        setattr(encoder, name, nn.Identity())
    encoder.role = "encoder"  # type: ignore[assignment]
    return encoder


def with_taps(weights: Weights, old: tuple[int, ...], new: tuple[int, ...]) -> Weights:
    """Keeps the cue mergers of the `new` taps, in their order."""
    others = {name: each for name, each in weights.items() if not name.startswith(MERGERS)}
    moves = ({f"{MERGERS}.{old.index(tap)}.": f"{MERGERS}.{index}."} for index, tap in enumerate(new))
    return others | {name: each for move in moves for name, each in renamed(weights, move).items()}
