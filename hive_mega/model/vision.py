"""Tiles to visual tokens and cues: a timm ViT, the projector and one merger per tap."""

from typing import Any

import torch
from torch import Tensor, nn

from hive_mega.config import VisionConfig
from hive_mega.model.encoder import create_encoder
from hive_mega.model.weights import Weights, renamed

# Among the whole model's weights.
ENCODER, PROJECTOR, MERGERS = "vision.encoder", "vision.projector", "vision.mergers"


class Merger(nn.Module):
    """Joins each square of patches into one token of the backbone's width, in its family's way."""

    def __init__(self, config: VisionConfig, width: int, normed: bool = True) -> None:
        super().__init__()
        joined, hidden = config.joined_width, config.merger_hidden_width(width)
        self.grid = (config.tokens_per_side, config.merge) * 2
        self.norm = nn.LayerNorm(joined) if normed else nn.Identity()
        self.fc = nn.Linear(joined, hidden) if hidden else None
        self.proj = nn.Linear(hidden or joined, width, bias=bool(hidden))
        for layer in filter(None, (self.fc, self.proj)):  # So that visual tokens start at the text's scale.
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def forward(self, patches: Tensor) -> Tensor:
        """(tiles, patches, channels) -> (tiles * tokens per tile, width)"""
        x = self.norm(patches.unflatten(1, self.grid).transpose(2, 3).flatten(3).flatten(0, 2))
        return self.proj(nn.functional.gelu(self.fc(x)) if self.fc else x)


class VisionTower(nn.Module):
    """It has no `Projection`: it runs once a sample, and its layers have biases."""

    role = "connector"

    def __init__(self, config: VisionConfig, width: int, with_encoder: bool = True) -> None:
        """Without its encoder it serves only to draw the other weights."""
        super().__init__()
        self.config = config
        if with_encoder:
            self.encoder = create_encoder(config)
        # SmolVLM's projector relies on the encoder's final norm, which the taps do not pass.
        self.projector = Merger(config, width, normed=config.family != "smolvlm")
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
            pixels.to(self.projector.proj.weight.dtype),
            indices=[block - 1 for block in blocks],
            output_fmt="NLC",
            intermediates_only=True,
        )
        tokens = self.projector(self.encoder.norm(outputs[-1]))
        return tokens, [outputs[blocks.index(tap)] for tap in config.taps]


def with_taps(weights: Weights, old: tuple[int, ...], new: tuple[int, ...]) -> Weights:
    """Keeps the cue mergers of the `new` taps, in their order."""
    others = {name: each for name, each in weights.items() if not name.startswith(MERGERS)}
    moves = ({f"{MERGERS}.{old.index(tap)}.": f"{MERGERS}.{index}."} for index, tap in enumerate(new))
    return others | {name: each for move in moves for name, each in renamed(weights, move).items()}
