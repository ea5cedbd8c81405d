"""Which elements of a logical parameter each rank holds.

Tensor parallelism selects indices along one dimension, giving a shard. ZeRO-3 flattens the shard and
gives each replica an equal piece. Padding, from either, lies at the flat shard's end.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hive_mega.config import FP8_ALIGNMENT, BackboneConfig
from hive_mega.model.blocks import pairs_apart
from hive_mega.model.weights import LazyTensor
from hive_mega.planning.placement import split_evenly


@dataclass(frozen=True)
class Shard:
    logical_shape: tuple[int, ...]
    dim: int = 0
    index: Tensor | None = None  # None is the whole parameter.
    padding_rows: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        """Without padding."""
        if self.index is None:
            return self.logical_shape
        return (*self.logical_shape[: self.dim], len(self.index), *self.logical_shape[self.dim + 1 :])

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return (self.shape[0] + self.padding_rows, *self.shape[1:])

    def piece(self, replica: int, replicas: int) -> slice:
        """A replica's real elements in the flat shard."""
        size, real = math.ceil(math.prod(self.padded_shape) / replicas), math.prod(self.shape)
        return slice(min(replica * size, real), min((replica + 1) * size, real))

    def read_piece(self, logical: LazyTensor, replica: int, replicas: int) -> Tensor:
        """Reads only the rows that the piece touches."""
        piece, row = self.piece(replica, replicas), math.prod(self.shape[1:])
        if piece.start == piece.stop:
            return torch.empty(0)
        rows = slice(piece.start // row, math.ceil(piece.stop / row))
        if self.index is None:
            block = logical.read(rows)
        elif self.dim == 0:
            index = self.index[rows]
            first = int(index.min())
            block = logical.read(slice(first, int(index.max()) + 1))[index - first]
        else:
            block = logical.read(rows)
            block = block.index_select(self.dim, self.index.to(block.device))
        return block.flatten()[piece.start - rows.start * row : piece.stop - rows.start * row]


def shard_of(name: str, shape: tuple[int, ...], backbone: BackboneConfig, rank: int, ranks: int) -> Shard:
    """Attention splits by whole heads and the MLP by FP8-aligned units, unevenly where they must.

    Even on one rank, the rows for queries and keys are reordered, as `Attention.rows_apart` says.
    """
    if name.startswith("vision.") or (ranks == 1 and not name.endswith("Wqkv.weight")):
        return Shard(shape)

    def share(count: int, unit: int, copies: int = 1) -> Tensor:
        own = split_evenly(count // unit, ranks)[rank]
        return (
            torch.arange(copies)[:, None] * count + torch.arange(own.start * unit, own.stop * unit)
        ).flatten()

    aligned = backbone.mlp_width % FP8_ALIGNMENT == 0 and backbone.mlp_width >= FP8_ALIGNMENT * ranks
    mlp_unit = FP8_ALIGNMENT if aligned else 1
    match name.split(".")[-3:]:
        case ["attn", "Wqkv", "weight"]:
            heads = share(backbone.width, backbone.head_dim, copies=3).view(3, -1, backbone.head_dim)
            return Shard(shape, 0, torch.cat([pairs_apart(heads[:2]), heads[2:]]).flatten())
        case [_, "attn", "qk_bias"]:
            return Shard(shape, 2, share(backbone.heads, 1))
        case ["attn", "proj", "weight"]:
            return Shard(shape, 1, share(backbone.width, backbone.head_dim))
        case ["mlp", "fc", "weight"]:
            return Shard(shape, 0, share(backbone.mlp_width, mlp_unit, copies=2))
        case ["mlp", "proj", "weight"]:
            return Shard(shape, 1, share(backbone.mlp_width, mlp_unit))
        case ["vocabulary", "weight"]:  # Megatron's loss needs equal shards.
            rows = math.ceil(shape[0] / ranks)
            index = torch.arange(shape[0])[rank * rows : (rank + 1) * rows]
            return Shard(shape, 0, index, padding_rows=rows - len(index))
    return Shard(shape)
