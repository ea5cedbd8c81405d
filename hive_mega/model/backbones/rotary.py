"""Rotary positions, and the ways in which they are stretched over a longer context."""

import math

import torch
from torch import Tensor

from hive_mega.config import BackboneConfig


def rotation_at(positions: Tensor, config: BackboneConfig) -> Tensor:
    """(..., tokens) -> (..., tokens, 2, head_dim / 2): the cosine and sine of each pair's angle."""
    pairs = torch.arange(0, config.head_dim, 2, device=positions.device, dtype=torch.float32)
    speeds, scaling = 1 / config.rope_base ** (pairs / config.head_dim), config.rope_scaling
    if scaling.factor != 1:
        speeds = (speeds / scaling.factor).lerp(speeds, _unslowed_share(speeds, config))
    angles = positions[..., None] * speeds
    rotation = torch.stack([angles.cos(), angles.sin()], dim=-2)
    return rotation if scaling.gain == 1 else rotation * scaling.gain


def rotate(x: Tensor, rotation: Tensor, apart: bool) -> Tensor:
    """Rotate each pair of channels, in fp32. A pair is two neighbours or, `apart`, one from each half.

    The pairs come out apart, which is faster, and which a query's product with a key cannot tell.
    """
    first, second = x.float().chunk(2, dim=-1) if apart else x.float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = rotation.split(1, dim=-2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def _unslowed_share(speeds: Tensor, config: BackboneConfig) -> Tensor:
    """A pair that turns often within the first context keeps its speed, and one that turns seldom slows."""
    scaling = config.rope_scaling
    (few, many), turns_at_full_speed = scaling.turns, scaling.context / math.tau
    if scaling.kind == "llama3":
        return ((speeds * turns_at_full_speed - few) / (many - few)).clamp(0, 1)
    if scaling.kind == "yarn":  # Its ramp is linear in the pair's index.
        first, last = (
            config.head_dim / 2 * math.log(turns_at_full_speed / turns, config.rope_base)
            for turns in (many, few)
        )
        first, last = max(math.floor(first), 0), min(math.ceil(last), config.head_dim - 1)
        pairs = torch.arange(len(speeds), device=speeds.device)
        return 1 - ((pairs - first) / (last - first or 1)).clamp(0, 1)
    return torch.zeros_like(speeds)
