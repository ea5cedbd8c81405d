"""Which elements of a logical parameter each rank holds.

Tensor parallelism selects indices along one dimension, giving a shard. ZeRO-3 flattens the shard and
gives each replica an equal piece. Padding, from either, lies at the flat shard's end.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hive_mega.model.traits import ABSENT, Split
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


def shard_of(shape: tuple[int, ...], split: Split | None, rank: int, ranks: int) -> Shard:
    """Unevenly where it must be. Even a lone rank takes the entries in the split's order."""
    if split is None:
        return Shard(shape)
    own = own_units(split, rank, ranks)
    entries = split.entries[:, own.start : own.stop]
    index = entries[entries != ABSENT]
    if ranks == 1 and index.diff().eq(1).all():
        return Shard(shape)
    return Shard(shape, split.dim, index, padding_rows=len(own) - len(index) if split.padded else 0)


def own_units(split: Split, rank: int, ranks: int) -> range:
    units = split.entries.shape[1]
    if split.padded:
        size = math.ceil(units / ranks)
        return range(rank * size, (rank + 1) * size)
    group = split.multiple if units % split.multiple == 0 and units >= split.multiple * ranks else 1
    own = split_evenly(units // group, ranks)[rank]
    return range(own.start * group, own.stop * group)
