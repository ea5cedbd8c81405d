"""Huginn's transformer block. Tensors are (..., tokens, width); the context says who attends to whom."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hive_mega.config import BackboneConfig
from hive_mega.kernels.attention import packed_attention


class Context(Protocol):
    @property
    def rotation(self) -> Tensor:
        """The tokens' rotary factors, from `rotation_at`."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All four are (..., tokens, heads, head_dim)."""


@dataclass(frozen=True)
class DenseContext:
    """A batch of rows of one length."""

    rotation: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(-3, -2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(-3, -2)


@dataclass(frozen=True)
class PackedContext:
    """Sequences end to end, with sequence i at bounds[i]:bounds[i + 1]."""

    rotation: Tensor
    bounds: Tensor
    longest: int

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return packed_attention(q, k, v, self.bounds, self.longest)


def rotation_at(positions: Tensor, config: BackboneConfig) -> Tensor:
    """(..., tokens) -> (..., tokens, 2, head_dim / 2): the cosine and sine of each channel pair's angle."""
    pairs = torch.arange(0, config.head_dim, 2, device=positions.device, dtype=torch.float32)
    angles = positions[..., None] * (1 / config.rope_base ** (pairs / config.head_dim))
    return torch.stack([angles.cos(), angles.sin()], dim=-2)


def rotate(x: Tensor, rotation: Tensor, apart: bool = False) -> Tensor:
    """Rotate each pair of channels, in fp32. A pair is two neighbours or, `apart`, one from each half.

    The pairs come out apart, which is faster, and which a query's product with a key cannot tell.
    """
    first, second = x.float().chunk(2, dim=-1) if apart else x.float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = rotation.split(1, dim=-2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def pairs_apart(channels: Tensor) -> Tensor:
    """A head's channels, the last dimension, in the order that `rotate` calls apart."""
    return channels.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)


class Attention(nn.Module):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.Wqkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.qk_bias = nn.Parameter(torch.zeros(2, 1, config.heads, config.head_dim))
        self.proj = nn.Linear(config.width, config.width, bias=False)
        # Whether Wqkv's rows for queries and keys are ordered by `pairs_apart`, which allows wide loads.
        self.rows_apart = False

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.Wqkv(x).unflatten(-1, (3, *self.qk_bias.shape[2:])).unbind(-3)
        bias = pairs_apart(self.qk_bias) if self.rows_apart else self.qk_bias
        q = rotate(q + bias[0], context.rotation, self.rows_apart)
        k = rotate(k + bias[1], context.rotation, self.rows_apart)
        return self.proj(context.attend(q, k, v).flatten(-2))


class GatedMLP(nn.Module):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.fc = nn.Linear(config.width, 2 * config.mlp_width, bias=False)
        self.proj = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.fc(x).chunk(2, dim=-1)
        return self.proj(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.attn = Attention(config)
        self.mlp = GatedMLP(config)
        self.norm_1, self.norm_2, self.norm_3, self.norm_4 = (
            nn.RMSNorm(config.width, config.norm_eps) for _ in range(4)
        )

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self.norm_2(x + self.attn(self.norm_1(x), context))
        return self.norm_4(x + self.mlp(self.norm_3(x)))


class Blocks(nn.ModuleList):
    def forward(self, x: Tensor, context: Context) -> Tensor:
        for block in self:
            x = block(x, context)
        return x
