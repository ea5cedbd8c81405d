"""An encoder that loses the dots on its way up, and the probes that show it. The cues' task freezes it."""

import json
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from hive_mega.config import VisionConfig
from hive_mega.demo.chains import Chains
from hive_mega.generate.loading import choose_device
from hive_mega.model.vision import Merger, VisionTower

ARCHITECTURE = "vit_tiny_patch16_224"
PROBES = "probes.json"
ENCODER_STEPS, PROBE_STEPS, BATCH, HELD_OUT = 600, 300, 16, 128
NO_SQUARE = -100


def make_encoder(folder: Path, like: VisionConfig, chains: Chains, scale: float) -> None:
    """A timm folder, with the percentage of held-out dots that a probe reads from each tap."""
    torch.manual_seed(0)
    config = like.model_copy(
        update={"encoder": ARCHITECTURE, "taps": tuple(sorted({*like.taps, like.blocks}))}
    )
    tower, chance = VisionTower(config, len(chains.colours)).to(choose_device()), Random("encoder")

    def scenes(count: int = BATCH) -> tuple[Tensor, ...]:
        return tuple(each.to(choose_device()) for each in labelled_scenes(chains, config, count, chance))

    _teach_to_forget(tower, scenes, max(1, round(scale * ENCODER_STEPS)))
    read = _probe(tower, scenes, max(1, round(scale * PROBE_STEPS)))
    shape = {"patch_size": config.patch_size, "embed_dim": config.width, "num_heads": config.heads}
    settings = {
        "architecture": ARCHITECTURE,
        "model_args": shape | {"depth": config.blocks, "img_size": config.tile_size},
        "pretrained_cfg": {"mean": config.mean, "std": config.std},
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tower.encoder.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings), encoding="utf-8")
    (folder / PROBES).write_text(json.dumps(dict(zip(config.taps, read, strict=True))), encoding="utf-8")


def labelled_scenes(chains: Chains, config: VisionConfig, count: int, chance: Random) -> tuple[Tensor, ...]:
    """The tiles, each patch's square, and each visual token's dot."""
    images = (chains.detail(chance)[0].resize((config.tile_size,) * 2, 0) for _ in range(count))
    tiles = torch.from_numpy(np.stack([*images])).permute(0, 3, 1, 2)
    side, palette = config.tile_size // chains.columns, torch.tensor(chains.palette)

    def colours(row: int, per_side: int) -> Tensor:
        pixels = tiles[:, :, row::side, side // 2 :: side].float()
        matches = (F.interpolate(pixels, per_side).flatten(2).mT[:, :, None] == palette).all(-1)
        return matches.int().argmax(-1).where(matches.any(-1), NO_SQUARE).flatten()

    return (
        tiles,
        colours(side // 8, config.tokens_per_side * config.merge),
        colours(side // 2, config.tokens_per_side),
    )


def _teach_to_forget(tower: VisionTower, scenes: Callable[[], tuple[Tensor, ...]], steps: int) -> None:
    """The first tap must tell the dot, while the last block must give a code of the square alone."""
    codes = torch.randn(len(tower.projector.proj.weight) + 1, tower.config.width, device=choose_device())

    def loss() -> Tensor:
        tiles, squares, dots = scenes()
        taps = tower(tiles)[1]
        missed = F.mse_loss(taps[-1].flatten(0, 1), codes[squares.clamp(min=-1)])
        return missed + F.cross_entropy(tower.mergers[0](taps[0]), dots)

    _fit(tower, loss, steps)


def _probe(tower: VisionTower, scenes: Callable[..., tuple[Tensor, ...]], steps: int) -> list[float]:
    """Each probe is a fresh cue merger, which is what would have to read the dot."""
    colours = len(tower.projector.proj.weight)
    probes = nn.ModuleList(Merger(tower.config, colours) for _ in tower.mergers).to(choose_device())

    def guesses(count: int) -> tuple[list[Tensor], Tensor]:
        tiles, _, dots = scenes(count)
        with torch.no_grad():
            taps = tower(tiles)[1]
        return [probe(tap) for probe, tap in zip(probes, taps, strict=True)], dots

    def loss() -> Any:
        by_tap, dots = guesses(BATCH)
        return sum(F.cross_entropy(logits, dots) for logits in by_tap)

    _fit(probes, loss, steps)
    by_tap, dots = guesses(HELD_OUT)
    return [100 * (logits.argmax(-1) == dots)[dots != NO_SQUARE].float().mean().item() for logits in by_tap]


def _fit(module: nn.Module, loss: Callable[[], Tensor], steps: int) -> None:
    optimizer = torch.optim.AdamW(module.parameters(), 3e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
